"""The three transforms of Winograd's F(m, r): m outputs of r taps, for a product at m + r - 1 points."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial

from tilery.dsl.operation import Move
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor
from tilery.schedules.common.loops import bind

SIDES = {4: (1.0,), 6: (0.625, 1.5), 8: (1.0, 2.0, 0.5)}
"""For each count of points, polynomials are evaluated at 0, at plus and minus these, and at infinity.

F(4, 3) has half the rounding error on these points that it has on the usual 1 and 2. Beyond 8 points,
errors grow faster than the savings.
"""


@dataclass(frozen=True)
class Transforms:
    data: np.ndarray
    weight: np.ndarray
    result: np.ndarray


@functools.cache
def transforms(side: int, taps: int) -> Transforms:
    """The Toom-Cook matrices."""
    if side == 1:
        return Transforms(np.eye(1), np.eye(1), np.eye(1))
    m = side - taps + 1
    points = np.array([0, *(sign * point for point in SIDES[side] for sign in (1, -1))])
    bases = [polynomial.polyfromroots(np.delete(points, i)) for i in range(len(points))]
    scales = np.array([polynomial.polyval(point, basis) for point, basis in zip(points, bases, strict=True)])
    data = np.array([*(np.append(basis, 0) for basis in bases), polynomial.polyfromroots(points)])
    weight = np.vstack([np.vander(points, taps, increasing=True) / scales[:, None], np.eye(taps)[-1]])
    result = np.vstack([np.vander(points, m, increasing=True), np.eye(m)[-1]]).T
    return Transforms(data.round(12), weight, result)


@functools.cache
def noise_gain(side: int, taps: int) -> float:
    """By how much one axis magnifies a relative error in the products, for uncorrelated operands."""
    matrices = transforms(side, taps)
    variances = (matrices.data**2).sum(1) * (matrices.weight**2).sum(1)
    return float(np.sqrt((matrices.result**2 @ variances).mean() / taps))


def _combination(factors: np.ndarray, values: Sequence[Expr]) -> Expr:
    # A term with a factor of 1 goes first, so that each of the others is one multiply-add.
    terms = sorted(
        ((float(f), v) for f, v in zip(factors, values, strict=True) if f), key=lambda t: t[0] != 1
    )
    total = None
    for factor, value in terms:
        term = value if factor == 1 else value * factor
        total = term if total is None else term + total
    return total


def on_both_axes(matrix: np.ndarray, square: Sequence[Sequence[Expr]]) -> list[list[Expr]]:
    """`matrix @ square @ matrix.T`."""
    half = [
        [bind(_combination(factors, column)) for column in zip(*square, strict=True)] for factors in matrix
    ]
    return [[_combination(factors, row) for factors in matrix] for row in half]


def transform_data(values: Sequence[Expr]) -> list[Expr]:
    """The rows for a point and its negative share their even and odd halves."""
    if len(values) == 1:
        return list(values)
    matrix = transforms(len(values), 2).data  # the same for any taps
    rows = [_combination(matrix[0], values)]
    for row in matrix[1:-1:2]:
        even, odd = (bind(_combination(row[parity::2], values[parity::2])) for parity in (0, 1))
        rows += [even + odd, even - odd]
    return [*rows, _combination(matrix[-1], values)]


def transform_result(m: int, values: Sequence[Expr]) -> list[Expr]:
    """Even outputs need only the sum for a point and its negative, and odd ones the difference."""
    if len(values) == 1:
        return list(values)
    pairs = list(zip(values[1:-1:2], values[2::2], strict=True))
    halves = [bind(a + b) for a, b in pairs], [bind(a - b) for a, b in pairs]
    return [
        _combination(np.array([row[0], *row[1:-1:2], row[-1]]), [values[0], *halves[i % 2], values[-1]])
        for i, row in enumerate(transforms(len(values), len(values) - m + 1).result)
    ]


@dataclass(frozen=True)
class TransformWeights(Move, stored_as="transform_weights"):
    """Turns the taps of packed panels into points."""

    height: int
    width: int

    def shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:2], self.height, self.width, *shapes[0][4:])

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (panels,) = inputs
        rows, columns = map(dims.typical, panels.shape[2:4])

        def mix(side: int, row: Expr, values: list[Expr]) -> Expr:
            total = tensors.constant(0)
            for column, value in zip(transforms(side, len(values)).weight.T, values, strict=True):
                factor = tensors.constant(column[0])
                for number in range(1, len(column)):
                    factor = tensors.select(row == number, column[number], factor)
                total = factor * value + total
            return total

        def element(index: Index) -> Expr:
            taps = [
                [panels[tensors.replaced(index, (2, 3), (y, x))] for x in range(columns)] for y in range(rows)
            ]
            return mix(self.height, index[2], [mix(self.width, index[3], row) for row in taps])

        return tensors.compute(shape, element)
