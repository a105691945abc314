"""Kernel selection: from the graph's regions to calls of kernels, with those that pack their operands."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilery.dsl.errors import compiling
from tilery.dsl.filters.weighted import Weighted
from tilery.dsl.operation import Op
from tilery.dsl.snapshot import Role
from tilery.dsl.symbolic.dims import Size
from tilery.dsl.symbolic.lazy_tvm import interruptible
from tilery.schedules.calls import Call, Listing
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.common.knobs import Choice
from tilery.schedules.definition import Definition
from tilery.schedules.passes.defining import define
from tilery.schedules.passes.graph import Graph, Maker, Region, RegionRole
from tilery.schedules.passes.tensor import Id, Tensor, facts_of
from tilery.schedules.program import Slot, describe_nodes
from tilery.schedules.storage import Storage

WriteKernel: TypeAlias = Callable[[Definition, bool, Choice], KernelCode]
"""A function that gives a definition's code, given whether it is static and any knobs to prefer."""

_PACKING_KNOBS = ("algorithm", "form", "side", "scaled", "tile")
"""The knobs that decide how a weight is packed."""


def select_kernels(graph: Graph, write: WriteKernel, assumptions: frozenset[tuple[Size, Size]]) -> Listing:
    """The calls for a graph's regions, split into those ahead of the runs and those of each run."""
    selection = _Selection(graph, write)
    for region in graph.regions:
        selection.add(region)
    slot, calls = selection.slot, selection.calls
    arrays = [tensor.id for tensor in graph if tensor.op is None and graph.facts[tensor.id].is_weight]
    prepare = tuple(call for call, is_static in calls if is_static)
    main = tuple(call for call, is_static in calls if not is_static)
    ahead = {*map(slot, arrays), *(output for call in prepare for output in call.outputs)}
    weights = [given for call in main for given in call.inputs if given in ahead]
    return Listing(
        arrays={graph[id].name: slot(id) for id in arrays},
        prepare=prepare,
        weights=tuple(dict.fromkeys([*weights, *map(slot, graph.updates)])),
        inputs={handle: slot(id) for handle, id in graph.inputs.items()},
        main=main,
        outputs={handle: slot(id) for handle, id in graph.outputs.items()},
        updates={slot(old): slot(new) for old, new in graph.updates.items()},
        assumptions=assumptions,
        counts={symbol: slot(id) for symbol, id in graph.counts.items()},
    )


class _Selection:
    """The calls so far, each with whether it is static. Packed operands join the graph's own tensors."""

    def __init__(self, graph: Graph, write: WriteKernel) -> None:
        self.calls: list[tuple[Call, bool]] = []
        self._graph, self._write, self._maker = graph, write, Maker(graph)
        self._tensors = dict(graph.tensors)
        self._storage = dict(graph.storage)
        self._facts = dict(graph.facts)
        self._slots: dict[Id, Slot] = {}
        self._packed: dict[tuple[Id, Op, Id | None], Id] = {}
        self._packings: dict[Id, Choice] = {}
        self._last: Region | None = None

    def slot(self, id: Id) -> Slot:
        if id not in self._slots:
            tensor, facts = self._tensors[id], self._facts[id]
            pinned = self._graph.is_pinned(id) if id in self._graph.tensors else facts.static
            self._slots[id] = Slot(
                tensor.name,
                tensor.handle,
                self._storage[id],
                tensor.record,
                pinned,
                facts.phase,
                tensor.is_state,
            )
        return self._slots[id]

    def add(self, region: Region) -> None:
        members, result = [self._tensors[id] for id in region.members], region.results[0]
        if region.role is RegionRole.STRIDED_VIEW:  # its readers are passed its input
            self._slots[result] = self.slot(members[0].sources[0])
            return
        definition, inputs = define(members, region.results, self._storage, lambda id: self._facts[id].static)
        is_static, code, arguments = self._facts[result].static, None, inputs
        if region.role is not RegionRole.RESHAPE:
            anchor = next((t for t in members[len(region.leading) - 1 :: -1] if t.is_heavy), None)
            with compiling(describe_nodes(tensor.name for tensor in members)), interruptible():
                code = self._written(definition, is_static, anchor)
            packed = [self._pack(inputs[n], ops, members) for n, ops in code.schedule.packed]
            arguments = [*(inputs[number] for number in code.inputs), *packed]
        records = [tensor.record for tensor in members if tensor.record and tensor.origin is None]
        kinds = [record.op.kind for record in records if record.op and record.role is Role.IMAGE]
        made = [
            t.op.kind
            for t in members
            if not t.record and isinstance(t.op, Weighted) and t.op.kind not in kinds
        ]
        kinds += made if kinds else []  # a rewrite's layers belong to no node
        call = Call(
            code,
            definition,
            tuple(map(self.slot, arguments)),
            tuple(map(self.slot, region.results)),
            tuple(record.handle for record in records),
            tuple(kinds or [stage.op.kind for stage in definition.stages]),
            () if code and code.schedule.stores_twice else self._overwritable(region, inputs),
            in_place_concat=region.role is RegionRole.IN_PLACE_CONCAT,
        )
        self.calls.append((call, is_static))
        self._last = region

    def _written(self, definition: Definition, is_static: bool, anchor: Tensor | None) -> KernelCode:
        """A region's code.

        All tiles of one layer get the same packing knobs, so they share one packed weight.
        """
        if not (self._graph.savings.tiled and anchor and isinstance(anchor.op, Weighted)):
            return self._write(definition, is_static, ())
        code = self._write(definition, is_static, self._packings.get(anchor.sources[1], ()))
        knobs = tuple(knob for knob in code.schedule.choice if knob[0] in _PACKING_KNOBS)
        self._packings.setdefault(anchor.sources[1], knobs)
        return code

    def _overwritable(self, region: Region, inputs: Sequence[Id]) -> tuple[Slot, ...]:
        """The inputs that a region's result may overwrite. None may also be read through a view."""
        if region.results[0] not in self._graph.tensors:  # packing moves every element
            return ()
        output, slots = self._storage[region.results[0]], list(map(self.slot, inputs))
        aligned = (id for id in self._graph.overwritable(region) if self._storage[id] == output)
        return tuple(
            slot for slot in map(self.slot, aligned) if slot.storage == output and slots.count(slot) == 1
        )

    def _pack(self, id: Id, ops: Sequence[Op], readers: Sequence[Tensor]) -> Id:
        """The id of the tensor `id` after `ops`.

        Their calls are added, unless an earlier reader has done so.
        """
        # A repeat of a layer packs again, or the first packing would be held all the while.
        repeats = (t.id for t in readers if t.is_heavy and t.origin and not self._facts[id].static)
        repeat = next(repeats, None)
        for op in ops:
            if (id, op, repeat) not in self._packed:
                source = self._tensors[id]
                tensor = self._maker.apply(f"{source.name}.packed", op, source)
                tensor = self._tensors[tensor.id] = replace(tensor, phase=self._facts[readers[-1].id].phase)
                self._facts[tensor.id] = facts_of(tensor, [self._facts[id]])
                self._storage[tensor.id] = Storage.dense(tensor.shape, tensor.dtype, tensor.type.element)
                self._packed[id, op, repeat] = tensor.id
                self.add(Region.of(*self._taken_over(source, readers), tensor.id))
            id = self._packed[id, op, repeat]
        return id

    def _taken_over(self, weight: Tensor, readers: Sequence[Tensor]) -> tuple[Id, ...]:
        """The members of the last call, if it only rearranges `weight` for `readers`.

        That call is then dropped, and the packing kernel does its work on the way.
        """
        last, uses = self._last, sum(reader.sources.count(weight.id) for reader in readers)
        if (
            last is None
            or last.results != (weight.id,)
            or uses != 1
            or len(self._graph.readers[weight.id]) != 1
        ):
            return ()
        if (
            self._graph.anchor(last.members)
            or weight.materialized
            or self._facts[weight.id].encoding != weight.dtype
        ):
            return ()
        self.calls.pop()
        return last.members
