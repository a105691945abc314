"""Fusion: which values share a kernel.

A group has one stored result and at most one heavy op, its anchor. Pointwise ops after the anchor
are applied as it writes. Cheap ops before it, such as padding or a norm, are applied as it reads.
"""

from dataclasses import dataclass

from tilery.dsl.filters.blocks import Upsample
from tilery.dsl.filters.convolution import ConvWeightGradient
from tilery.dsl.filters.padding import Pad
from tilery.dsl.filters.pooling import Pool
from tilery.dsl.filters.reduction import Reduce
from tilery.dsl.filters.reshaping import Concat, Reshaping
from tilery.dsl.filters.weighted import Weighted
from tilery.dsl.operation import Access, Op, StateOp
from tilery.dsl.symbolic import dims
from tilery.schedules.passes.values import Value

MAX_MEMBERS = 24
"""Bounds a kernel's arguments, and the depth of its expression."""
MAX_MOVES = 4
"""Index arithmetic nests with each move, and would soon cost more than a copy."""


@dataclass(eq=False)
class Group:
    members: list[Value]
    """Each after its sources. The last is the result."""

    @property
    def result(self) -> Value:
        return self.members[-1]

    @property
    def anchor(self) -> Value | None:
        return next((value for value in self.members if _access(value) is Access.HEAVY), None)

    @property
    def inputs(self) -> list[Value]:
        read = dict.fromkeys(source for value in self.members for source in value.sources)
        return [source for source in read if source not in self.members]

    def overwritable(self) -> list[Value]:
        """The inputs of which each element is read only to compute the result's own."""
        aligned = {self.result}
        for value in reversed([*self.inputs, *self.members[:-1]]):
            readers = [reader for reader in self.members if value in reader.sources]
            if value.shape == self.result.shape and all(
                reader in aligned and _access(reader) is Access.POINTWISE for reader in readers
            ):
                aligned.add(value)
        return [value for value in self.inputs if value in aligned]


def _access(value: Value) -> Access | None:
    return value.op.access if value.op else None


def fuse(values: list[Value], enabled: bool) -> list[Group]:
    """The groups in an order in which they can run."""
    computed = [value for value in values if value.op]
    if not enabled:
        return [Group([value]) for value in computed]
    group_of: dict[Value, Group] = {}
    for value in reversed(computed):
        group = _sole_reader(value, group_of)
        if group and _joins_epilogue(value, group):
            group.members.insert(0, value)
            group_of[value] = group
        else:
            group_of[value] = Group([value])
    position = {value: number for number, value in enumerate(computed)}
    for value in reversed(computed):
        own, reader = group_of[value], _sole_reader(value, group_of)
        if reader and reader is not own and _is_read_through(own, reader):
            reader.members = sorted(own.members + reader.members, key=position.__getitem__)
            group_of.update(dict.fromkeys(own.members, reader))
    return [group_of[value] for value in computed if group_of[value].result is value]


def _sole_reader(value: Value, group_of: dict[Value, Group]) -> Group | None:
    """The one group that reads `value`, if it may take it in."""
    groups = {group_of[reader] for reader in value.readers}
    if value.stored or len(groups) != 1:
        return None
    (group,) = groups
    return group if group.result.static == value.static and len(group.members) < MAX_MEMBERS else None


def _joins_epilogue(value: Value, group: Group) -> bool:
    if value.shape != group.result.shape or any(_access(r) is not Access.POINTWISE for r in value.readers):
        return False
    if _access(value) is Access.HEAVY:
        # A weight's gradient is written out of order, which is no way to stream an update.
        return group.anchor is None and not isinstance(value.op, Concat | StateOp | ConvWeightGradient)
    return _access(value) is Access.POINTWISE


def _is_read_through(own: Group, reader: Group) -> bool:
    """Whether `reader` should compute `own`'s elements where it needs them."""
    ops = [value.op for value in own.members if value.op]
    moves = [v.op for v in own.members + reader.members if v.op and _access(v) is Access.MOVE]
    if own.anchor or len(own.members) + len(reader.members) > MAX_MEMBERS or len(moves) > MAX_MOVES:
        return False
    if (anchor := reader.anchor) is not None:
        return (
            isinstance(anchor.op, Weighted | ConvWeightGradient | Pool | Reduce)
            and own.result not in anchor.sources[1:]
            and all(map(_repeats_cheaply, ops))
        )
    others = [op for op in moves if not isinstance(op, Reshaping) and not op.cheap]
    if len(others) > 1:  # each may read several elements, and the counts would multiply
        return False
    if any(isinstance(op, Reshaping) for op in moves) and not others:
        return False  # a reshape alone is usually a view, which is free
    if all(op.cheap or isinstance(op, Reshaping) for op in ops):
        return True
    read_once = all(_access(r) is Access.POINTWISE or isinstance(r.op, Reshaping) for r in reader.members)
    return read_once and dims.volume(own.result.shape) == dims.volume(reader.result.shape)


def _repeats_cheaply(op: Op) -> bool:
    """Cheap, and leaves channels side by side so that they still load as vectors."""
    if isinstance(op, Pad):
        return all(pad == (0, 0) for pad in op.pads[:2])
    if isinstance(op, Upsample):
        return all(factor == 1 for factor in op.factors[:2])
    return op.cheap and op.access is Access.POINTWISE
