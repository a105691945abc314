"""A tensor of the typed graph, and what follows about it from its sources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from tilery.dsl.filters.convolution import ConvWeightGradient
from tilery.dsl.nodes import TrainingPhase
from tilery.dsl.operation import Access, Op, StateOp
from tilery.dsl.snapshot import Record, Role
from tilery.dsl.symbolic.dims import Shape
from tilery.schedules.arithmetic import Arithmetic
from tilery.schedules.tensor_type import TensorType

Id: TypeAlias = int
"""A tensor's key in a graph. It is kept from pass to pass, so replacing a tensor leaves its readers alone."""


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    """The result of an op on other tensors or, with no op, an input, a parameter or a constant.

    Attributes:
        record: The user's node that it is, if it is one.
        origin: For a copy, the handle of what it copies.
        materialized: It is written to memory, and never fused away.
        varies: It is computed in every run, even if all its sources are weights.
        phase: The part of a training step that it was made for. None follows its sources.
        encoding: The encoding that it must have in memory. None follows its node, or what it copies.
        plain_sums: Why a convolution cannot use Winograd's algorithm, if it cannot.
        arithmetic: What a product may multiply in.
    """

    id: Id
    name: str
    type: TensorType
    op: Op | None = None
    sources: tuple[Id, ...] = ()
    record: Record | None = None
    origin: str | None = None
    materialized: bool = False
    varies: bool = False
    phase: TrainingPhase | None = None
    encoding: str | None = None
    plain_sums: str = ""
    arithmetic: Arithmetic = Arithmetic.FLOAT32

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def handle(self) -> str:
        """The name by which the user knows it. A copy has that of its original."""
        return self.origin or self.name

    @property
    def is_heavy(self) -> bool:
        return self.op is not None and self.op.access is Access.HEAVY

    @property
    def is_pointwise(self) -> bool:
        return self.op is not None and self.op.access is Access.POINTWISE

    @property
    def rounds(self) -> bool:
        """Whether its node was given a format, to which its values are rounded even if never stored."""
        return self.record is not None and self.record.rounds

    @property
    def is_state(self) -> bool:
        """Whether it is a value that the forward pass saves for the backward pass."""
        return isinstance(self.op, StateOp)

    @property
    def can_be_elided(self) -> bool:
        """Whether a pass may compute its readers without it: it is neither kept nor given a format."""
        return not self.materialized and not self.rounds

    def reading(self, replacements: Mapping[Id, Id]) -> "Tensor":
        """The same tensor, with its sources replaced as the mapping says."""
        if replacements.keys().isdisjoint(self.sources):
            return self
        return replace(self, sources=tuple(replacements.get(id, id) for id in self.sources))


class Facts(NamedTuple):
    """What the forward analysis finds for one tensor.

    Attributes:
        static: It depends only on weights that no run changes, and so is computed ahead of the runs.
        is_weight: It is a parameter or its gradient, or comes from those alone, and so is no image.
        encoding: What it would be stored as: a format if it is floating-point, and else its dtype.
    """

    static: bool
    is_weight: bool
    phase: TrainingPhase
    encoding: str


def facts_of(tensor: Tensor, sources: Sequence[Facts]) -> Facts:
    op, record = tensor.op, tensor.record
    static = not tensor.varies and all(source.static for source in sources)
    if op is None:
        is_weight = record is not None and record.role is not Role.INPUT
    else:
        follows_weights = not op.spatial and bool(sources) and all(source.is_weight for source in sources)
        is_weight = follows_weights or isinstance(op, ConvWeightGradient)
    phase = tensor.phase
    if phase is None:
        phase = max((source.phase for source in sources), default=TrainingPhase.FORWARD)
    if tensor.encoding:
        encoding = tensor.encoding
    elif record:
        # The graph's format is for images, and not for weights or gradients.
        is_image = not static and not is_weight and record.phase is TrainingPhase.FORWARD
        encoding = record.encoding if is_image or record.rounds else tensor.dtype
    else:
        encoding = sources[0].encoding if tensor.origin and tensor.materialized else tensor.dtype
    return Facts(static, is_weight, phase, encoding)
