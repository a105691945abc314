"""Writing a listing of calls as one IRModule."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tvm import relax

from tilery.dsl.symbolic import dims, tensors
from tilery.schedules.calls import Call, Listing
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.encodings import element_type
from tilery.schedules.module.kernels import fingerprint
from tilery.schedules.module.notes import ATTRIBUTE, CallNote, ControlNote, KernelNote, Notes, TensorNote
from tilery.schedules.program import NO_CONTROL, Control, Slot
from tilery.schedules.storage import Storage

_NOT_IN_IDENTIFIER = re.compile(r"\W|^(?=\d)", re.ASCII)
LONGEST_NAME = 48
"""The most characters in a kernel's name, which lists its ops."""


def write(listing: Listing) -> Any:
    """The module with `prepare`, `main`, their kernels and the notes."""
    writer = _Writer(listing.counts)
    results = [*listing.outputs.values(), *listing.updates.values()]
    writer.function("prepare", list(listing.arrays.values()), listing.prepare, listing.weights)
    writer.function("main", [*listing.inputs.values(), *listing.weights], listing.main, results)
    return writer.builder.get().with_attr(ATTRIBUTE, writer.notes(listing).to_json())


def _identifier(name: str) -> str:
    return _NOT_IN_IDENTIFIER.sub("_", name)


class _Writer:
    def __init__(self, counts: Mapping[dims.Counted, Slot]) -> None:
        self._symbols = {slot: symbol for symbol, slot in counts.items()}
        self.builder = relax.BlockBuilder()
        self._names: dict[Slot, str] = {}
        self._taken: dict[str, int] = {}
        self._calls: dict[str, CallNote] = {}
        self._kernels: dict[KernelCode, tuple[int, Any]] = {}
        self._kernel_notes: list[KernelNote] = []
        self._types: dict[Storage, Any] = {}

    def function(
        self, name: str, parameters: Sequence[Slot], calls: Sequence[Call], results: Sequence[Slot]
    ) -> None:
        with tensors.size_variables():
            self._types = {}  # each function has size variables of its own
            variables = {slot: relax.Var(self._name(slot), self._type(slot)) for slot in parameters}
            arguments = list(variables.values())
            bindings = [binding for call in calls for binding in self._bindings(call, variables)]
        returned = [variables[slot] for slot in results]
        lone = name == "main" and len(returned) == 1
        result = self.builder.normalize(returned[0] if lone else relax.Tuple(returned))
        output = relax.VarBinding(relax.Var(self._unique("gv"), result.ty), result)
        # Not `builder.function`, whose stack of open functions is shared by all threads.
        self.builder.begin_scope(arguments)
        body = self.builder.normalize(relax.SeqExpr([relax.DataflowBlock([*bindings, output])], output.var))
        self.builder.end_scope()
        self.builder.add_func(relax.Function(arguments, body).with_attr("global_symbol", name), name)

    def _bindings(self, call: Call, variables: dict[Slot, Any]) -> list[Any]:
        """The bindings for one call. `variables` gains its results."""
        arguments, types = [variables[slot] for slot in call.inputs], [self._type(s) for s in call.outputs]
        if call.code is None:
            number, expression = None, relax.op.reshape(arguments[0], types[0].shape)
        else:
            number, kernel = self._kernel(call.code, call)
            sizes = [tensors.size(dims.Dim.of(symbol)) for symbol in call.code.symbols]
            expression = relax.call_tir(kernel, relax.Tuple([*arguments, *sizes]), types)
        names = list(map(self._name, call.outputs))
        self._calls[names[0]] = CallNote(
            number,
            tuple(map(self._names.__getitem__, call.inputs)),
            call.nodes,
            call.filters,
            tuple(map(call.inputs.index, call.overwritable)),
            call.in_place_concat,
        )
        results = list(map(relax.DataflowVar, names, types))
        variables.update(zip(call.outputs, results, strict=True))
        if symbol := self._symbols.get(call.output):
            size = relax.ShapeType([tensors.size(dims.Dim.of(symbol))])
            shape = relax.DataflowVar(self._unique("shape"), relax.ShapeType(ndim=1))
            return [
                relax.VarBinding(results[0], expression),
                relax.VarBinding(shape, relax.op.tensor_to_shape(results[0])),
                relax.MatchCast(relax.DataflowVar(self._unique("count"), size), shape, size),
            ]
        if len(results) == 1:
            return [relax.VarBinding(results[0], expression)]
        whole = relax.DataflowVar(self._unique("results"), relax.TupleType(types))
        items = [relax.VarBinding(result, relax.TupleGetItem(whole, n)) for n, result in enumerate(results)]
        return [relax.VarBinding(whole, expression), *items]

    def _kernel(self, code: KernelCode, call: Call) -> tuple[int, Any]:
        """A kernel's position among the notes, and its global variable. It is added at its first call."""
        if code not in self._kernels:
            name = "_".join(dict.fromkeys(stage.op.kind for stage in call.definition.stages))[:LONGEST_NAME]
            variable = self.builder.add_func(code.function, _identifier(name))
            self._kernels[code] = len(self._kernels), variable
            schedule = code.schedule
            self._kernel_notes.append(
                KernelNote(
                    variable.name_hint,
                    fingerprint(code.function),
                    schedule.description,
                    schedule.choice,
                    code.inputs,
                    tuple(schedule.packing),
                    call.definition.flops,
                )
            )
        return self._kernels[code]

    def _type(self, slot: Slot) -> Any:
        if (known := self._types.get(storage := slot.storage)) is None:
            shape = [tensors.size(n) for n in storage.array_shape]
            known = self._types[storage] = relax.TensorType(shape, element_type(storage.encoding))
        return known

    def _name(self, slot: Slot) -> str:
        if slot not in self._names:
            self._names[slot] = self._unique(_identifier(slot.name))
        return self._names[slot]

    def _unique(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._taken[stem] += 1
            name = f"{stem}_{self._taken[stem]}"
        self._taken[name] = 0
        return name

    def notes(self, listing: Listing) -> Notes:
        names, storages = self._names, dict[Storage, int]()

        def note(slot: Slot) -> TensorNote:
            storage = storages.setdefault(slot.storage, len(storages))
            record = slot.record.handle if slot.record else None
            is_temporary = slot.record is None or slot.record.allocator == "temporary"
            facts = slot.pinned, slot.phase, slot.is_state, is_temporary
            return TensorNote(slot.name, slot.handle, storage, record, *facts)

        def by_handle(slots: Mapping[str, Slot]) -> dict[str, str]:
            return {handle: names[slot] for handle, slot in slots.items()}

        def control(own: Control) -> ControlNote:
            flags = ([names[slot] for slot in slots] for slots in (own.only_if, own.unless))
            return ControlNote(
                next(flags), next(flags), names[own.jumps_to] if own.jumps_to else None, own.refusal
            )

        noted = {name: note(slot) for slot, name in names.items()}
        extents = (n for code in self._kernels for n in (*code.shared_scratch, *dict(code.launches)))
        return Notes(
            tensors=noted,
            calls=self._calls,
            storages=tuple(storages),
            kernels=tuple(self._kernel_notes),
            arrays=by_handle(listing.arrays),
            weights=tuple(names[slot] for slot in listing.weights),
            inputs=by_handle(listing.inputs),
            outputs=by_handle(listing.outputs),
            updates={names[old]: names[new] for old, new in listing.updates.items()},
            assumptions=tuple(sorted(listing.assumptions, key=str)),
            extents=tuple(dict.fromkeys(n for n in extents if not isinstance(n, int))),
            counts=tuple(
                (self._symbols[c.output], names[c.output]) for c in listing.main if c.output in self._symbols
            ),
            controls={names[c.output]: control(c.control) for c in listing.main if c.control != NO_CONTROL},
        )
