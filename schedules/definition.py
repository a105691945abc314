"""What one kernel computes, free of names, so that equal layers share a kernel."""

from dataclasses import dataclass, replace
from functools import cached_property

from tilery.dsl.filters.custom import Compute
from tilery.dsl.operation import Access, Op
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Tensor
from tilery.schedules.arithmetic import Arithmetic
from tilery.schedules.encodings import decode, encode
from tilery.schedules.permutations import is_permutation
from tilery.schedules.storage import Storage


@dataclass(frozen=True)
class Stage:
    """One op of a kernel."""

    op: Op
    sources: tuple[int, ...]
    """Positions among the kernel's inputs followed by its stages."""
    shape: Shape
    rounding: str | None = None
    """The format that the value passes through although it is not stored."""
    arithmetic: Arithmetic = Arithmetic.FLOAT32


@dataclass(frozen=True)
class Definition:
    """A kernel's ops, and the storage of its inputs and outputs.

    A *position* numbers the inputs first, and then the stages.
    """

    inputs: tuple[Storage, ...]
    stages: tuple[Stage, ...]
    outputs: tuple[Storage, ...]
    results: tuple[int, ...]
    """The position of the stage that each output holds."""
    repacks: bool = False
    """Whether its weight changes from run to run, so that packing it is part of the cost."""
    plain_sums: str = ""
    """Why its convolution cannot use Winograd's algorithm, if it cannot."""

    def leading(self) -> "Definition":
        """The definition of just the first result.

        Inputs that only later results read come last, and are dropped.
        """
        if len(self.results) == 1:
            return self
        count, stages = len(self.inputs), self.stages[: self.results[0] - len(self.inputs) + 1]
        kept = 1 + max((source for stage in stages for source in stage.sources if source < count), default=-1)
        renumbered = (
            replace(stage, sources=tuple(n if n < count else n - count + kept for n in stage.sources))
            for stage in stages
        )
        results = (kept + len(stages) - 1,)
        return replace(
            self,
            inputs=self.inputs[:kept],
            stages=tuple(renumbered),
            outputs=self.outputs[:1],
            results=results,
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
        """The last heavy op before the first result, which the loops are built around."""
        return self.stage_at(self.heavy[-1]) if self.heavy else None

    @property
    def has_manual_schedule(self) -> bool:
        """Whether its anchor is a custom kernel that was given `schedule=`."""
        return bool(self.anchor and is_scheduled(self.anchor.op))

    @property
    def arithmetic(self) -> Arithmetic:
        """What the anchor may multiply in."""
        return self.anchor.arithmetic if self.anchor else Arithmetic.FLOAT32

    @cached_property
    def heavy(self) -> tuple[int, ...]:
        """The positions of the anchor and, before it, of the heavy producers that a rule claimed."""
        stages = zip(range(len(self.inputs), min(self.results, default=0) + 1), self.stages, strict=False)
        return tuple(position for position, stage in stages if stage.op.access is Access.HEAVY)

    def permutations_between(self, first: int, last: int) -> list[int]:
        """The positions of the reshapes and transpositions on the way from one stage to a later one."""
        after, before = {first}, {last}
        stages = {n: self.stages[n - len(self.inputs)] for n in range(first + 1, last + 1)}
        for position, stage in stages.items():
            after.update([position] if after.intersection(stage.sources) else ())
        for position, stage in reversed(stages.items()):
            before.update(stage.sources if position in before else ())
        return [n for n, stage in stages.items() if n in after & before and is_permutation(stage.op)]

    def stage_at(self, position: int) -> Stage | None:
        """The stage at a position, or None if that is an input."""
        return self.stages[position - len(self.inputs)] if position >= len(self.inputs) else None

    def shape_at(self, position: int) -> Shape:
        return (self.stage_at(position) or self.inputs[position]).shape

    def input_behind(self, position: int) -> Storage:
        """The input at `position`, or the one reached through first sources, such as a decoder's codes."""
        stage = self.stage_at(position)
        return self.input_behind(stage.sources[0]) if stage else self.inputs[position]

    def dtype_at(self, position: int) -> str:
        stage = self.stage_at(position)
        return stage.op.dtype(*map(self.dtype_at, stage.sources)) if stage else self.inputs[position].dtype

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


def is_scheduled(op: Op | None) -> bool:
    """Whether it is a custom kernel that was given `schedule=`."""
    return isinstance(op, Compute) and bool(op.schedule)


def _rounded(x: Tensor, encoding: str) -> Tensor:
    return tensors.compute(x.shape, lambda index: decode(encode(x[index], encoding), encoding))
