"""A sized value, which is what the passes work on."""

from dataclasses import dataclass, field

from tilery.dsl.filters.convolution import ConvWeightGradient
from tilery.dsl.filters.reshaping import Identity
from tilery.dsl.nodes import TrainingPhase
from tilery.dsl.operation import Op, StateOp
from tilery.dsl.snapshot import Record
from tilery.dsl.symbolic.dims import Shape


@dataclass(eq=False)
class Value:
    name: str
    shape: Shape
    dtype: str
    encoding: str
    op: Op | None = None
    sources: tuple["Value", ...] = ()
    record: Record | None = None
    """The node that it is, if it is one."""
    original: "Value | None" = None
    """What it is a copy of."""
    static: bool = False
    """It depends on parameters and constants alone, and so is computed before any run."""
    stored: bool = False
    """It is never fused away."""
    visible: bool = False
    """The user sees its bytes, so it has the graph's layout."""
    phase: TrainingPhase = TrainingPhase.FORWARD
    is_weight: bool = False
    """It is a parameter or its gradient, or comes from those alone, and so is no image."""
    plain_sums: str = ""
    """As for a `Record`."""
    readers: list["Value"] = field(default_factory=list, repr=False)

    @property
    def handle(self) -> str:
        """What the user knows it by."""
        return self.original.handle if self.original else self.name

    @property
    def is_state(self) -> bool:
        return isinstance(self.op, StateOp)

    @property
    def is_on_the_way(self) -> bool:
        """Whether it is neither kept nor rounded, so that a pass may compute its readers without it."""
        return not self.stored and not (self.record and self.record.rounds)

    @property
    def pinned(self) -> bool:
        """Whether its bytes must stay its own."""
        persistent = self.record is not None and self.record.allocator != "temporary"
        return self.visible or self.static or persistent


def derive(name: str, op: Op, *sources: Value) -> Value:
    """A value that is no node of the user's."""
    shape = op.shape(*(s.shape for s in sources))
    dtype = op.dtype(*(s.dtype for s in sources))
    # An op that mentions an open size changes with it, whatever it reads.
    static = all(s.static for s in sources) and op.with_sizes(lambda _: 1) == op
    value = Value(name, shape, dtype, dtype, op, sources, static=static)
    value.phase = max((source.phase for source in sources), default=TrainingPhase.FORWARD)
    value.is_weight = isinstance(op, ConvWeightGradient) or (
        not op.spatial and {source.is_weight for source in sources} == {True}
    )
    return value


def copy_of(source: Value, name: str) -> Value:
    """A stored copy, made in every run."""
    copy = derive(name, Identity(), source)
    copy.encoding, copy.original, copy.static, copy.stored = source.encoding, source, False, True
    return copy


def link_readers(values: list[Value]) -> None:
    for value in values:
        value.readers = []
        for source in dict.fromkeys(value.sources):
            source.readers.append(value)
