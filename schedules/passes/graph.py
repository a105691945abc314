"""The typed graph. It is immutable: a pass returns a new one, whose analyses are computed on demand."""

import enum
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tilery.dsl.filters.control import Enter
from tilery.dsl.filters.counting import Measure
from tilery.dsl.filters.reshaping import Identity
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims
from tilery.schedules.passes.tensor import Facts, Id, Tensor, facts_of
from tilery.schedules.savings import NO_SAVINGS, Savings
from tilery.schedules.storage import Storage
from tilery.schedules.tensor_type import TensorType


class RegionRole(enum.Enum):
    """What a region does at run time."""

    KERNEL = "kernel"
    RESHAPE = "reshape"
    """Its result is the same bytes as its input, so nothing runs."""
    IN_PLACE_CONCAT = "in-place concat"
    """The producers write straight into the result, so nothing runs."""
    STRIDED_VIEW = "strided view"
    """Its readers read its input in its place, through an offset and strides."""


@dataclass(frozen=True, eq=False)
class Region:
    """The tensors that one kernel computes, each after its sources. Only the results reach memory."""

    members: tuple[Id, ...]
    results: tuple[Id, ...]
    role: RegionRole = RegionRole.KERNEL

    @staticmethod
    def of(*members: Id, role: RegionRole = RegionRole.KERNEL) -> "Region":
        """With the last member as its only result."""
        return Region(members, members[-1:], role)

    @property
    def leading(self) -> tuple[Id, ...]:
        """The members up to the first result."""
        return self.members[: self.members.index(self.results[0]) + 1]


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Tensors by id, each after its sources.

    Attributes:
        outputs: By handle, what the user sees: results, exports, and nodes with an allocator function.
        updates: Each parameter that training changes, and the tensor that overwrites it.
        regions: From fusion on, in the order in which they run.
        storage: From the choice of layouts on, for each tensor that reaches memory.
        savings: What was done to meet a memory limit.
    """

    tensors: Mapping[Id, Tensor]
    inputs: Mapping[str, Id]
    outputs: Mapping[str, Id]
    updates: Mapping[Id, Id]
    regions: tuple[Region, ...] = ()
    storage: Mapping[Id, Storage] = field(default_factory=dict)
    precision: str = "float32"
    savings: Savings = NO_SAVINGS

    def __getitem__(self, id: Id) -> Tensor:
        return self.tensors[id]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.tensors.values())

    def having(self, tensors: Iterable[Tensor]) -> "Graph":
        """The graph with these tensors in place of all its own."""
        return replace(self, tensors={tensor.id: tensor for tensor in tensors})

    def sources(self, tensor: Tensor) -> list[Tensor]:
        return [self.tensors[id] for id in tensor.sources]

    @cached_property
    def readers(self) -> Mapping[Id, list[Tensor]]:
        """For each tensor, the tensors that read it, without repeats."""
        readers: dict[Id, list[Tensor]] = {id: [] for id in self.tensors}
        for tensor in self:
            for id in dict.fromkeys(tensor.sources):
                readers[id].append(tensor)
        return readers

    @cached_property
    def reading_regions(self) -> Mapping[Id, list[Region]]:
        """The regions that have each tensor as an input."""
        readers: dict[Id, list[Region]] = {id: [] for id in self.tensors}
        for region in self.regions:
            for id in self.inputs_of(region):
                readers[id].append(region)
        return readers

    @cached_property
    def positions(self) -> Mapping[Id, int]:
        """Each tensor's place in the graph's topological order."""
        return {id: number for number, id in enumerate(self.tensors)}

    @cached_property
    def facts(self) -> Mapping[Id, Facts]:
        """What is known of each tensor from its sources."""
        facts: dict[Id, Facts] = {}
        for tensor in self:
            facts[tensor.id] = facts_of(tensor, [facts[id] for id in tensor.sources])
        return facts

    @cached_property
    def counts(self) -> Mapping[dims.Counted, Id]:
        """The tensor that holds each size which depends on data."""
        return {tensor.op.symbol: tensor.id for tensor in self if type(tensor.op) is Measure}

    @cached_property
    def visible(self) -> frozenset[Id]:
        """The tensors that code outside the kernels reads or writes, and which are therefore row-major.

        They are the inputs, outputs, counts, trained parameters and their updates.
        """
        ports = *self.inputs.values(), *self.outputs.values()
        return frozenset((*ports, *self.counts.values(), *self.updates, *self.updates.values()))

    def is_pinned(self, id: Id) -> bool:
        """Whether a tensor outlives the step that last reads it, so that no other may overwrite it."""
        tensor = self[id]
        is_persistent = tensor.record is not None and tensor.record.allocator != "temporary"
        return id in self.visible or tensor.op is None or self.facts[id].static or is_persistent

    def anchor(self, members: Sequence[Id]) -> Tensor | None:
        """The last heavy op among some members of a region, which its loops are built around."""
        return next((self[id] for id in reversed(members) if self[id].is_heavy), None)

    def inputs_of(self, region: Region) -> list[Id]:
        """The tensors outside a region that it reads, in the order of their first use."""
        read = dict.fromkeys(source for id in region.members for source in self[id].sources)
        return [source for source in read if source not in region.members]

    def overwritable(self, region: Region) -> list[Id]:
        """The inputs that the first result may overwrite: each element is read only for the same one."""
        result, inputs = self[region.results[0]], self.inputs_of(region)
        members, aligned = [self[id] for id in region.members], {result.id}
        for id in reversed([*inputs, *region.members]):
            readers = [reader for reader in members if id in reader.sources]
            if self[id].shape == result.shape and all(
                reader.id in aligned and reader.is_pointwise for reader in readers
            ):
                aligned.add(id)
        return [id for id in inputs if id in aligned]


class Maker:
    """Makes tensors that are no nodes of the user's, with ids that the graph does not have yet."""

    def __init__(self, graph: Graph) -> None:
        self._ids = itertools.count(max(graph.tensors, default=-1) + 1)

    def new_id(self) -> Id:
        return next(self._ids)

    def apply(self, name: str, op: Op, *sources: Tensor) -> Tensor:
        """A new tensor for `op` on these sources. The caller adds it to the graph."""
        shape = op.shape(*(source.shape for source in sources))
        kind = TensorType(shape, op.dtype(*(source.dtype for source in sources)))
        # An op that mentions an open size changes with it, whatever it reads.
        varies = dims.fixed(shape) is None or any(op.open_sizes()) or isinstance(op, Enter)
        return Tensor(self.new_id(), name, kind, op, tuple(source.id for source in sources), varies=varies)

    def copy(self, name: str, source: Tensor, encoding: str | None = None) -> Tensor:
        """A copy in memory, made in every run."""
        kind = TensorType(source.shape, source.dtype)
        return Tensor(
            self.new_id(),
            name,
            kind,
            Identity(),
            (source.id,),
            origin=source.handle,
            materialized=True,
            varies=True,
            encoding=encoding,
        )
