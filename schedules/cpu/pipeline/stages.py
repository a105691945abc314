"""A definition as stages: arrays, each of which is a term over its axes that loads from earlier ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilery.dsl.symbolic import dims, indices
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.schedules.cpu.pipeline import terms
from tilery.schedules.cpu.pipeline.terms import Folding, Term
from tilery.schedules.storage import Storage

LIKELY_SIZE = 256
"""What an open size is taken to be, to compare costs."""


def likely(size: Size) -> int:
    """A size as a positive number for the cost model, with a guess for each open size in it."""
    return max(indices.typical(size, LIKELY_SIZE), 1)


@dataclass(eq=False)
class Stage:
    """An array of the pipeline: an input, or a term over its own axes.

    Attributes:
        value: None for an input.
        storage: Only for an input or the output. The others are laid out as suits their loops.
        order: Its axes in memory, from the outermost, once that is decided.
        needs: Open sizes that must all be positive for it to be computed.
    """

    axes: tuple[Term, ...]
    dtype: str
    value: Term | None = None
    storage: Storage | None = None
    order: tuple[Term, ...] = ()
    needs: Shape = ()

    @staticmethod
    def stored_as(storage: Storage) -> "Stage":
        axes = tuple(map(terms.axis, storage.shape))
        return Stage(axes, storage.dtype, None, storage, tuple(axes[axis] for axis in storage.order))

    @property
    def term(self) -> Term:
        assert self.value is not None
        return self.value

    @property
    def shape(self) -> Shape:
        return tuple(axis.extent for axis in self.axes)

    @property
    def volume(self) -> int:
        return math.prod(map(likely, self.shape))

    @property
    def folds(self) -> list[Term]:
        return [part for part in terms.outside_folds(self.term) if part.kind == "fold"]

    @property
    def loads(self) -> list[Term]:
        return [part for part in terms.parts_of(self.term) if part.kind == "load"]

    def at(self, index: Sequence[Term]) -> Term:
        """A load of one element."""
        return terms.make("load", self.dtype, *index, detail=self)

    def inlined_in(self, term: Term) -> Term:
        """`term` with each load of this stage replaced by the stage's value."""

        def revise(part: Term) -> Term:
            is_read = part.kind == "load" and part.detail is self
            return (
                terms.rewritten(self.term, dict(zip(self.axes, part.operands, strict=True)))
                if is_read
                else part
            )

        return terms.rewritten(term, {}, revise)

    def stride(self, number: int) -> int | None:
        """The elements between neighbours on an axis, if that is known before tiles are chosen."""
        if self.storage is None:
            long = [axis for axis in self.order if axis.extent != 1]
            return 1 if long[-1:] == [self.axes[number]] else None
        inner = self.storage.order[self.storage.order.index(number) + 1 :]
        sizes = dims.fixed(tuple(self.storage.whole[axis] for axis in inner))
        return None if sizes is None else math.prod(sizes) * self.storage.step[number]


def length_of(fold: Term) -> int:
    """How many terms a fold is likely to have."""
    return math.prod(likely(step.extent) for step in fold.detail.steps)


def is_sum(folding: Folding) -> bool:
    """Whether a fold adds its terms up from zero."""
    sides = {terms.given(name, folding.start.dtype) for name in ("total", "new")}
    is_zero = folding.start is terms.constant(0.0, folding.start.dtype)
    return is_zero and folding.combiner.kind == "Add" and {*folding.combiner.operands} == sides
