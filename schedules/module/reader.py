"""Reading the program from a module: its kernels, their order, and the tensors that they share."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from tvm import relax, tirx

from tilery.dsl.errors import GraphError, UnsupportedError, about
from tilery.dsl.nodes import TrainingPhase
from tilery.dsl.snapshot import Record
from tilery.dsl.symbolic import dims
from tilery.schedules.definition import Definition
from tilery.schedules.encodings import element_type
from tilery.schedules.machine import Machine
from tilery.schedules.module.dataflow import Dataflow, Operation, RelaxType, Value
from tilery.schedules.module.kernels import CalledKernel, KernelReader
from tilery.schedules.module.notes import Notes
from tilery.schedules.module.sharing import Candidate, share_bytes
from tilery.schedules.module.sizes import roundings_in, same_shape, size_scope, symbol_of
from tilery.schedules.program import Control, Origin, Program, Slot, Step
from tilery.schedules.storage import Storage

_PHASES = {phase.value: phase for phase in TrainingPhase}


def read(
    module: Any, machine: Machine, records: Mapping[str, Record], origins: Sequence[Origin] = ()
) -> Program:
    """The program that a module describes, or an error that says why it cannot run.

    Args:
        records: The graph's nodes by handle, for the user's own objects, such as allocator functions.
        origins: What the kernels were scheduled from, in the order of their notes. Only the tuner and
            listings for another target use it.
    """
    reader = _Reader(module, records, origins)
    notes, names = reader.notes, {variable.name_hint for variable in module.get_global_vars()}
    if "main" not in names:
        raise GraphError("the module has no function 'main'")
    with dims.assumptions() as assumed:
        arrays, prepare, prepared = dict[str, Slot](), list[Step](), dict[str, Slot]()
        if "prepare" in names:
            with reader.function("prepare", machine.preparer()) as function:
                given = function.take_parameters(list(notes.arrays.values()), {})
                arrays = dict(zip(notes.arrays, given, strict=True))
                prepared = dict(zip(notes.weights, function.take_results(notes.weights), strict=True))
                prepare = [c.step or function.copy(*c.inputs, *c.outputs) for c in function.calls()]
                if any(len(step.outputs) > 1 for step in prepare):
                    raise UnsupportedError("a kernel that prepares weights must have one result")
        with reader.function("main", machine) as function:
            given = function.take_parameters(list(notes.inputs.values()), prepared)
            results = function.take_results([*notes.outputs.values(), *notes.updates.values()])
            weights, new_values = given[len(notes.inputs) :], results[len(notes.outputs) :]
            if missing := [name for name in notes.updates if prepared.get(name) not in weights]:
                raise GraphError(f"it must take {missing[0]!r}, which training changes")
            updates = {prepared[name]: new for name, new in zip(notes.updates, new_values, strict=True)}
            steps, aliases = share_bytes(function.calls(), updates, function.copy)
    return Program(
        module=module,
        machine=machine,
        arrays=arrays,
        constants=reader.constants,
        prepare=tuple(prepare),
        weights=(*weights, *function.constants),
        inputs=dict(zip(notes.inputs, given, strict=False)),
        steps=function.controlled(steps),
        outputs=dict(zip(notes.outputs, results, strict=False)),
        aliases=tuple(aliases),
        # What is assumed of a count is checked by a step.
        assumptions=frozenset(pair for pair in (*notes.assumptions, *assumed) if not dims.counted_in(pair)),
        counts={symbol: function.slots_by_name[name] for symbol, name in notes.counts},
        origins=tuple(origins),
    )


class _Reader:
    """What the two functions of a module have in common."""

    def __init__(self, module: Any, records: Mapping[str, Record], origins: Sequence[Origin]) -> None:
        self._module, self._records = module, records
        self.notes = notes = Notes.of(module)
        self.types = list(map(_type_of, notes.storages))
        self._roundings = roundings_in([*notes.extents, *(n for t in self.types for n in t.shape)])
        self.kernels = KernelReader(module, notes.kernels, origins, self._roundings)
        self.constants: dict[Slot, np.ndarray] = {}
        self._names = {note.name for note in notes.tensors.values()}

    @contextmanager
    def function(self, name: str, machine: Machine) -> Iterator["_Function"]:
        function = self._module[name]
        with about(f"function {name!r}"):
            if not isinstance(function, relax.Function):
                raise GraphError("it must be a Relax function")
            with size_scope(self._size_variables(function) if name == "main" else {}, self._roundings):
                yield _Function(self, Dataflow(function, bool(self.notes.counts)), machine)

    def _size_variables(self, main: Any) -> dict[dims.Symbol, Any]:
        """Each open size is an axis of an input, or a count."""
        variables: dict[dims.Symbol, Any] = {}
        if self.notes.counts:
            casts = (
                b for block in main.body.blocks for b in block.bindings if isinstance(b, relax.MatchCast)
            )
            for (count, _), cast in zip(self.notes.counts, casts, strict=True):
                variables[count] = cast.ty.values[0]
        for parameter, name in zip(main.params, self.notes.inputs.values(), strict=False):
            extents = getattr(getattr(parameter.ty, "shape", None), "values", ())
            for extent, size in zip(extents, self.type_of(name).shape, strict=False):
                if (symbol := symbol_of(size)) and isinstance(extent, tirx.Var):
                    variables.setdefault(symbol, extent)
        return variables

    def type_of(self, name: str) -> RelaxType:
        return self.types[self.notes.tensors[name].storage]

    def noted_slot(self, name: str) -> Slot:
        """The slot that the note of this name describes."""
        note = self.notes.tensors[name]
        record = None if note.record is None else self._records[note.record]
        if record and note.is_temporary and record.allocator != "temporary":
            record = dataclasses.replace(record, allocator="temporary")
        storage, phase = self.notes.storages[note.storage], _PHASES[note.phase]
        return Slot(note.name, note.handle, storage, record, note.pinned, phase, note.is_state)

    def new_slot(self, value: Value, phase: TrainingPhase) -> Slot:
        """A slot for a tensor that a pass added. It holds no node of the graph."""
        name = value.name or "unused"
        while name in self._names:
            name += "'"
        self._names.add(name)
        shape, dtype = value.type
        storage = Storage.dense(shape, "float32" if dtype == "float16" else dtype, dtype)
        slot = Slot(name, name, storage, None, value.array is not None, phase, False)
        if value.array is not None:
            self.constants[slot] = value.array
        return slot


class _Function:
    """Gives each value of a function its slot. Take its parameters, then its results, and then its calls."""

    def __init__(self, reader: _Reader, flow: Dataflow, machine: Machine) -> None:
        self._reader, self._notes, self._flow, self._machine = reader, reader.notes, flow, machine
        self._slots = {value: reader.new_slot(value, TrainingPhase.FORWARD) for value in flow.constants}
        self.constants = list(self._slots.values())
        self._names: dict[Value, str] = {}
        """For each value that has a note, the name under which it has it."""

    def _fits(self, value: Value, name: str) -> bool:
        wanted = self._reader.type_of(name)
        return value.type == wanted or (
            value.type.dtype == wanted.dtype and same_shape(value.type.shape, wanted.shape)
        )

    def _require_fit(self, what: str, value: Any, name: str) -> None:
        if not isinstance(value, Value) or not self._fits(value, name):
            got = value.type if isinstance(value, Value) else "not a tensor"
            handle, wanted = self._notes.tensors[name].name, self._reader.type_of(name)
            raise GraphError(f"its {what} for {handle!r} must stay {wanted}, and is {got}")

    def _assign(self, value: Value, name: str, slot: Slot | None = None) -> None:
        self._names[value], self._slots[value] = name, slot or self._reader.noted_slot(name)

    def take_parameters(self, leading: Sequence[str], weights: Mapping[str, Slot]) -> list[Slot]:
        """The slots of the parameters.

        The `leading` ones are matched by position, and any `weights` by name.
        """
        parameters = self._flow.parameters
        others = [value.name for value in parameters[len(leading) :]]
        if len(parameters) < len(leading) or len(weights.keys() & set(others)) < len(others):
            got = ", ".join(value.name for value in parameters)
            raise GraphError(
                f"its signature has changed: it must take ({', '.join(leading)}), and takes ({got})"
            )
        for value, name in zip(parameters, [*leading, *others], strict=True):
            self._require_fit("parameter", value, name)
            self._assign(value, name, weights.get(name))
        return [self._slots[value] for value in parameters]

    def take_results(self, names: Sequence[str]) -> list[Slot]:
        """The slots of the results, which must have the types of the notes `names`."""
        result = self._flow.result
        results = list(result) if isinstance(result, list) else [result]
        if len(results) != len(names):
            raise GraphError(f"it must return {len(names)} tensor(s), and returns {len(results)}")
        for number, (value, name) in enumerate(zip(results, names, strict=True)):
            self._require_fit("result", value, name)
            if self._names.get(value) == name:
                continue
            if value in self._slots or (value.name != name and value.name in self._notes.tensors):
                # A pass returns a tensor that has another role already, so the result is a copy of it.
                results[number] = Value("", value.type)
                self._flow.operations.append(Operation(None, None, [value], [value], [results[number]]))
            self._assign(results[number], name)
        return [self._slots[value] for value in results]

    def calls(self) -> Iterator[Candidate]:
        """The operations in order, each with whatever its note still permits."""
        slots, noted = self._slots, self._notes.tensors
        taken, phase = set(self._names.values()), TrainingPhase.FORWARD
        for operation in self._flow.operations:
            for value in operation.outputs:
                if value in slots:
                    continue
                if value.name in noted and value.name not in taken and self._fits(value, value.name):
                    self._assign(value, value.name)
                    taken.add(value.name)
                else:
                    slots[value] = self._reader.new_slot(value, phase)
            inputs = tuple(map(slots.__getitem__, operation.inputs))
            outputs = tuple(map(slots.__getitem__, operation.outputs))
            phase = outputs[0].phase
            if operation.callee:
                yield self._kernel_call(operation, inputs, outputs)
            else:
                yield Candidate(
                    inputs, outputs, self.copy(*inputs, *outputs) if operation.binding is None else None
                )

    def _kernel_call(
        self, operation: Operation, inputs: tuple[Slot, ...], outputs: tuple[Slot, ...]
    ) -> Candidate:
        first, calls = operation.outputs[0], self._notes.calls
        own = calls.get(self._names.get(first, ""))
        # A call whose result has lost its role to another tensor still computes the same nodes.
        note = calls.get(first.name, own)
        kernel = self._reader.kernels.called_by(operation, note.kernel if note else None, self._machine)
        if note is None:
            return Candidate(inputs, outputs, _step(kernel, inputs, outputs, operation))
        names = tuple(note.nodes), (str(operation.callee),) if kernel.is_added else tuple(note.filters)
        if not kernel.is_as_written or note is not own:
            return Candidate(inputs, outputs, _step(kernel, inputs, outputs, operation, names))
        step = _step(kernel, inputs, outputs, operation, names, note.overwritable)
        has_written_inputs = list(map(self._names.get, operation.inputs)) == note.inputs
        return Candidate(inputs, outputs, step, True, has_written_inputs, note.in_place_concat)

    @cached_property
    def slots_by_name(self) -> dict[str, Slot]:
        return {name: self._slots[value] for value, name in self._names.items()}

    def controlled(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        """The steps with their flags and jumps."""
        controls = {}
        for name, (only_if, unless, target, refusal) in self._notes.controls.items():
            slot = self.slots_by_name.__getitem__
            flags = tuple(map(slot, only_if)), tuple(map(slot, unless))
            controls[slot(name)] = Control(*flags, slot(target) if target else None, refusal)
        return tuple(
            dataclasses.replace(step, control=controls[step.output]) if step.output in controls else step
            for step in steps
        )

    def copy(self, source: Slot, result: Slot) -> Step:
        """A step that copies one tensor to another."""
        given, made = (Value("", _type_of(slot.storage)) for slot in (source, result))
        operation = Operation(None, None, [given], [given], [made])
        kernel = self._reader.kernels.called_by(operation, None, self._machine)
        return _step(kernel, (source,), (result,), operation)


def _type_of(storage: Storage) -> RelaxType:
    return RelaxType(storage.array_shape, element_type(storage.encoding))


def _step(
    kernel: CalledKernel,
    inputs: tuple[Slot, ...],
    outputs: tuple[Slot, ...],
    operation: Operation,
    names: tuple[tuple[str, ...], tuple[str, ...]] | None = None,
    overwritable: Sequence[int] = (),
) -> Step:
    """The step for a call.

    `names` are its nodes and their filters, and `overwritable` positions of inputs.
    """
    free: tuple[Slot, ...] = ()
    if overwritable:
        kept = [slot for position, slot in enumerate(inputs) if position not in overwritable]
        free = tuple(slot for slot in inputs if slot not in kept and slot.storage == outputs[0].storage)
    definition = kernel.origin.definition if kernel.origin else _opaque(inputs, outputs)
    nodes, filters = names or ((), (operation.callee or "copy",))
    return Step(
        kernel.code, inputs, outputs, definition, nodes, filters, free, operation.binding, kernel.flops
    )


def _opaque(inputs: Sequence[Slot], outputs: Sequence[Slot]) -> Definition:
    """The definition of a kernel whose TIR is all that is known of it."""
    return Definition(tuple(slot.storage for slot in inputs), (), tuple(slot.storage for slot in outputs), ())
