"""Group normalization. It finds the mean first, so a large offset costs no precision."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

from tilery.dsl import checks
from tilery.dsl.checks import checked_epsilon
from tilery.dsl.errors import ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Values, apply, filter_function, unrounded
from tilery.dsl.filters.indexing import Expand
from tilery.dsl.filters.norms.coefficients import DEFAULT_EPSILON, ROWS, parameter_boxes, table_box
from tilery.dsl.filters.norms.layer import gamma_and_beta
from tilery.dsl.filters.reduction import Reduce, reduced, summed_to
from tilery.dsl.filters.reshaping import Concat, Row, reshaped
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Access, Emit, Op, Part, expect_rank, expect_shape, pointwise
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


@dataclass(frozen=True)
class GroupStatistics(Op, stored_as="GroupStatistics"):
    """Two rows: the mean and `1 / sqrt(variance + epsilon)` of the group that each channel is in."""

    groups: int
    epsilon: float
    spatial = True

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        if dims.unify(x[1] % self.groups, 0) is None or dims.falls_short(x[1], 1):
            raise ShapeError(f"{x[1]} channels cannot be split into {self.groups} groups")
        return (2, *x[:2], *(1,) * (len(x) - 2))

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        (x,) = shapes
        width = x[1] // self.groups
        return ((box[1], boxes.scaled(boxes.quotients(box[2], width), width), *boxes.whole(x[2:])),)

    def _group_mean(self, x: Tensor) -> Tensor:
        """Summing each channel first keeps the long loop free of group boundaries."""
        width = x.shape[1] // self.groups
        sums = reduced(x, tuple(range(2, len(x.shape))), tensors.sum_over)
        count = tensors.real(width * dims.volume(x.shape[2:]))

        def term(i: Index, k: Index) -> Expr:
            first = tensors.divide(i[1], width)[0] * tensors.size(width)
            return tensors.ratio(sums[(i[0], first + k[0], *i[2:])], count)

        return tensors.compute(sums.shape, lambda i: tensors.sum_over((width,), lambda k: term(i, k)))

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        mean = self._group_mean(x)
        centred = tensors.compute(x.shape, lambda i: x[i] - mean.broadcast(i))
        variance = self._group_mean(tensors.compute(x.shape, lambda i: centred[i] * centred[i]))
        return tensors.compute(
            shape,
            lambda i: tensors.select(i[0] == 0, mean[i[1:]], 1 / tirx.sqrt(variance[i[1:]] + self.epsilon)),
        )

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 4 * dims.volume(shapes[0])

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        (x,) = inputs
        grouped = (*result.shape[:2], self.groups, x.shape[1] // self.groups)
        sums = emit(Reduce("sum", (3,), keepdims=True), reshaped(emit, incoming, grouped))
        sums = reshaped(emit, emit(Expand(grouped), sums), result.shape)
        count = grouped[3] * dims.volume(x.shape[2:])

        def element(v: Expr, mean: Expr, inv_std: Expr, of_mean: Expr, of_inv_std: Expr) -> Expr:
            return (of_mean - of_inv_std * inv_std * inv_std * inv_std * (v - mean)) / tensors.real(count)

        return pointwise(
            emit, element, x, *(emit(Row(row), table) for table in (result, sums) for row in range(2))
        )


@dataclass(frozen=True)
class PooledStatistics(Op, stored_as="PooledStatistics"):
    """The rows of `GroupStatistics`, from each channel's own table of coefficients and from epsilon."""

    groups: int

    def shape(self, *shapes: Shape) -> Shape:
        return (2, *shapes[0][1:])

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        width = shapes[0][2] // self.groups
        rows = 0, 1 + (box[0][1] - 1) * ROWS.index("variance")  # the first row reads the means alone
        return (rows, box[1], boxes.scaled(boxes.quotients(box[2], width), width), *box[3:]), ()

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        table, epsilon = inputs
        width = shape[2] // self.groups

        def member(row: str, i: Index, k: Expr) -> Expr:
            first = tensors.divide(i[1], width)[0] * tensors.size(width)
            return table[(ROWS.index(row), i[0], first + k, *i[2:])]

        def offset(i: Index, k: Expr) -> Expr:
            return member("mean", i, k) - member("mean", i, 0)

        def average(term: Callable[[Index, Expr], Expr]) -> Tensor:
            sums = tensors.compute(shape[1:], lambda i: tensors.sum_over((width,), lambda k: term(i, k[0])))
            return tensors.compute(shape[1:], lambda i: sums[i] / tensors.real(width))

        def spread(i: Index, k: Expr) -> Expr:
            apart = offset(i, k) - centre[i]
            return member("variance", i, k) + apart * apart

        def element(index: Index) -> Expr:
            at = index[1:]
            inv_std = 1 / tirx.sqrt(variance[at] + epsilon[()])
            return tensors.select(index[0] == 0, member("mean", at, 0) + centre[at], inv_std)

        centre = average(offset)
        variance = average(spread)
        return tensors.compute(shape, element)


class GroupNorm(Op, stored_as="GroupNorm"):
    """Applies gamma, beta and, last among its inputs, the group statistics."""

    access = Access.POINTWISE
    cheap = True
    roles = ("gamma", "beta")

    def shape(self, *shapes: Shape) -> Shape:
        for role, shape in zip(self.roles, shapes[1:-1], strict=False):
            expect_shape(role, shape, shapes[0][1:2])
        expect_shape("the statistics", shapes[-1], (2, *shapes[0][:2], *(1,) * (len(shapes[0]) - 2)))
        return shapes[0]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (box, *parameter_boxes(box[1], shapes[1:-1]), table_box(box, shapes[-1]))

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, gamma, *beta, table = inputs

        def element(i: Index) -> Expr:
            value = (x[i] - table.broadcast((0, *i))) * (table.broadcast((1, *i)) * gamma[i[1:2]])
            return value + beta[0][i[1:2]] if beta else value

        return tensors.compute(shape, element)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        x, gamma, *_, table = inputs
        mean, inv_std = (emit(Row(row), table) for row in range(2))
        gamma = reshaped(emit, gamma, (1, *mean.shape[1:]))
        if source == 0:
            return pointwise(emit, lambda g, s, k: g * (s * k), incoming, inv_std, gamma)
        plain = summed_to(emit, incoming, mean.shape)
        moment = summed_to(emit, pointwise(emit, lambda g, v, m: g * (v - m), incoming, x, mean), mean.shape)
        if source < len(inputs) - 1:
            each = pointwise(emit, operator.mul, moment, inv_std) if source == 1 else plain
            return reshaped(emit, summed_to(emit, each, gamma.shape), inputs[source].shape)
        rows = (
            pointwise(emit, lambda g, s, k: g * s * k * -1, plain, inv_std, gamma),
            pointwise(emit, operator.mul, moment, gamma),
        )
        return emit(Concat(0), *(reshaped(emit, row, (1, *mean.shape)) for row in rows))


@filter_function
def group_norm(
    x: ImageNode,
    groups: int,
    gamma: Values = None,
    beta: Values = None,
    *,
    epsilon: float = DEFAULT_EPSILON,
    trainable: bool = True,
    name: str | None = None,
) -> ImageNode:
    """As `instance_norm`, but each of `groups` runs of channels shares one mean and variance."""
    expect_rank(arguments.node(x).shape, 2, "batch, channels, ...")
    statistics = GroupStatistics(checks.integer("groups", groups, 1), checked_epsilon(epsilon))
    statistics.shape(x.shape)  # so that a misfit is reported under this filter's name
    table = unrounded(apply(statistics, x, name=name and f"{name}.statistics"))
    return apply(
        GroupNorm(), x, *gamma_and_beta(gamma, beta, x.shape[1:2]), table, name=name, trainable=trainable
    )
