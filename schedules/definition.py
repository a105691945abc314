"""What one kernel computes, free of names, so that equal layers share a kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilery.dsl import formats
from tilery.dsl.filters.weighted import Weighted
from tilery.dsl.operation import Access, Op
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Tensor
from tilery.schedules.passes.fusion import Group
from tilery.schedules.passes.values import Value
from tilery.schedules.storage import Storage


@dataclass(frozen=True)
class Stage:
    op: Op
    sources: tuple[int, ...]
    """Positions among the kernel's inputs followed by its stages."""
    shape: Shape
    rounding: str | None = None
    """The format that the value passes through although it is not stored."""


@dataclass(frozen=True)
class Definition:
    inputs: tuple[Storage, ...]
    stages: tuple[Stage, ...]
    outputs: tuple[Storage, ...]
    results: tuple[int, ...]
    """The position of the stage that each output holds."""
    repacks: bool = False
    """Whether its weight changes from run to run, so that packing it is part of the cost."""
    plain_sums: str = field(default="", repr=False)
    """Why its convolution cannot use Winograd's algorithm, if it cannot. The repr keys tuning records."""

    @staticmethod
    def of(group: Group, storage: Mapping[Value, Storage]) -> "Definition":
        inputs = group.inputs
        position = {value: number for number, value in enumerate(inputs + group.members)}
        stages = []
        for value in group.members:
            assert value.op is not None
            rounds = value is not group.result and value.record is not None and value.record.rounds
            sources = tuple(position[source] for source in value.sources)
            stages.append(Stage(value.op, sources, value.shape, value.encoding if rounds else None))
        anchor = group.anchor
        repacks = anchor is not None and isinstance(anchor.op, Weighted) and not anchor.sources[1].static
        plain_sums = anchor.plain_sums if anchor else ""
        return Definition(
            tuple(storage[v] for v in inputs),
            tuple(stages),
            (storage[group.result],),
            (len(position) - 1,),
            repacks,
            plain_sums,
        )

    @property
    def output(self) -> Storage:
        """The first output, which the anchor leads to."""
        return self.outputs[0]

    @property
    def weight(self) -> int:
        """The position of the anchor's weight."""
        assert self.anchor is not None
        return self.anchor.sources[1]

    @property
    def anchor(self) -> Stage | None:
        """The first heavy op, which the loops are built around."""
        return next((stage for stage in self.stages if stage.op.access is Access.HEAVY), None)

    def stage_at(self, position: int) -> Stage | None:
        return self.stages[position - len(self.inputs)] if position >= len(self.inputs) else None

    def shape_at(self, position: int) -> Shape:
        return (self.stage_at(position) or self.inputs[position]).shape

    @property
    def flops(self) -> Size:
        total: Size = 0
        for stage in self.stages:
            total += stage.op.flops(stage.shape, *map(self.shape_at, stage.sources))
        return total

    def tensors(self) -> list[Tensor]:
        """The tensor expression of each input and stage."""
        made = [tensors.placeholder(s.shape, s.dtype, f"input{i}") for i, s in enumerate(self.inputs)]
        for stage in self.stages:
            tensor = stage.op.define(stage.shape, *(made[source] for source in stage.sources))
            made.append(_rounded(tensor, stage.rounding) if stage.rounding else tensor)
        return made


def _rounded(x: Tensor, encoding: str) -> Tensor:
    return tensors.compute(x.shape, lambda index: decode(encode(x[index], encoding), encoding))


def element_type(encoding: str) -> str:
    """The TIR type of a stored element. Booleans are bytes, as in NumPy."""
    return "uint8" if encoding == "bool" else formats.array_dtype(encoding).name


def encode(value: Expr, encoding: str) -> Expr:
    if encoding in formats.UNORM_ONE:
        # This operand order sends NaN to 0.
        unit = tirx.Min(tirx.Max(value, tensors.constant(0)), tensors.constant(1))
        value = tirx.round(unit * formats.UNORM_ONE[encoding]).astype("int32")
    return value.astype(element_type(encoding))


def decode(stored: Expr, encoding: str) -> Expr:
    if encoding in formats.UNORM_ONE:
        return stored.astype("float32") / formats.UNORM_ONE[encoding]
    if encoding == "bool":
        return tirx.NE(stored, tensors.constant(0, "uint8"))
    return stored.astype("float32") if encoding == "float16" else stored
