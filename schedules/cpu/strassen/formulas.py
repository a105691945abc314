"""Strassen's formulas as tables of signed sums, and the packing of the weight's sums.

Four of the seven sums of weights are packed, and the other three are derived from those in each run. The
packed weight is therefore no larger than the plain one.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tilery.dsl.operation import Move
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.dims import Shape, ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor

Terms = dict[int, int]
"""A signed sum, as the sign of each term by its number.

A matrix's quarters are numbered 0 and 1 above, and 2 and 3 below.
"""
LEFT: tuple[Terms, ...] = (
    {2: 1, 3: 1},
    {0: 1, 1: 1},
    {0: 1},
    {3: 1},
    {0: 1, 3: 1},
    {2: 1, 0: -1},
    {1: 1, 3: -1},
)
"""The left operand of each product, from the input's quarters."""
PACKED: tuple[Terms, ...] = ({0: 1}, {3: 1}, {1: 1, 3: -1}, {2: 1, 0: -1})
"""The right operands of the first four, from the weight's quarters."""
DERIVED: tuple[Terms, ...] = ({0: 1, 1: 1}, {0: 1, 1: 1, 2: 1}, {0: 1, 1: 1, 3: 1})
"""The right operands of the other three products, from the four packed ones."""
UNPACKED: tuple[Terms, ...] = ({0: 1}, {2: 1, 1: 1}, {3: 1, 0: 1}, {1: 1})
"""The weight's quarters, recovered from the four packed operands."""
RESULT: tuple[Terms, ...] = ({4: 1, 3: 1, 1: -1, 6: 1}, {2: 1, 1: 1}, {0: 1, 3: 1}, {4: 1, 0: -1, 2: 1, 5: 1})
"""Each quarter of the result, from the seven products."""


def signed_sum(terms: Terms, value: Callable[[int], Expr]) -> Expr:
    """The sum that `terms` describes, given each term's value. The first term must be positive."""
    first, *others = terms
    total = value(first)
    for number in others:
        total = total + value(number) if terms[number] > 0 else total - value(number)
    return total


@dataclass(frozen=True)
class PackOperands(Move, stored_as="PackOperands"):
    """From panels to (pairs of panels, `PACKED`, half the depth, width). A last panel's partner is zero."""

    def shape(self, *shapes: Shape) -> Shape:
        _, panels, *_, depth, width = shapes[0]
        return ceil_div(panels, 2), len(PACKED), depth // 2, width

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (panels,), count = inputs, inputs[0].shape[1]

        def element(index: Index) -> Expr:
            pair, operand, k, column = index

            def quarter(number: int) -> Expr:
                panel, row = pair * 2 + number % 2, k + tensors.size(number // 2 * shape[2])
                value = panels[(0, tensors.clamp(panel, count), *[0] * (len(panels.shape) - 4), row, column)]
                return tensors.select(panel < tensors.size(count), value, 0)

            value, *others = (signed_sum(terms, quarter) for terms in PACKED)
            for number, other in enumerate(others, start=1):
                value = tensors.select(operand == number, other, value)
            return value

        return tensors.compute(shape, element)
