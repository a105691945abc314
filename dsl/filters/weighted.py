"""What convolutions and dense layers share: a weight, an optional bias, and the arguments that give them."""

import math

import numpy as np

from tilery.dsl import checks, formats
from tilery.dsl.errors import ArgumentError, ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Values
from tilery.dsl.filters.reduction import Reduce
from tilery.dsl.nodes import Filter, ImageNode
from tilery.dsl.operation import Emit, Op, Part, expect_shape
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Tensor


class Weighted(Op, stored_as="Weighted"):
    """Sums of products of an input and a weight, plus an optional bias for each output channel."""

    roles = ("weight", "bias")

    @property
    def channel_axis(self) -> int:
        return 1

    def product_shape(self, x: Shape, weight: Shape) -> Shape:
        raise NotImplementedError

    def product_box(self, box: Box, x: Shape, weight: Shape) -> tuple[Box, Box]:
        raise NotImplementedError

    def products(self, shape: Shape, x: Tensor, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def shape(self, *shapes: Shape) -> Shape:
        x, weight, *bias = shapes
        shape = self.product_shape(x, weight)
        if bias:
            expect_shape("bias", bias[0], (shape[self.channel_axis],))
        return shape

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        x, weight, *bias = shapes
        return (*self.product_box(box, x, weight), *((box[self.channel_axis],) for _ in bias))

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, weight, *bias = inputs
        sums = self.products(shape, x, weight)
        if not bias:
            return sums
        return tensors.compute(shape, lambda index: sums[index] + bias[0][(index[self.channel_axis],)])

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 2 * dims.volume(shape) * dims.volume(shapes[1][1:])

    def gradient(self, emit: Emit, source: int, incoming: Part, *inputs: Part) -> Part:
        if source < 2:
            return self.product_gradient(emit, source, incoming, *inputs[:2])
        rank = len(incoming.shape)
        others = tuple(axis for axis in range(rank) if axis != self.channel_axis % rank)
        return emit(Reduce("sum", others, keepdims=False), incoming)

    def product_gradient(self, emit: Emit, source: int, incoming: Part, x: Part, weight: Part) -> Part:
        raise NotImplementedError


def given_weight(weight: Values, source: object | None, rank: int) -> tuple[Values, Shape]:
    """The weight if there is one, and its shape, which is empty if not."""
    weight = arguments.given("weight", weight, source)
    if weight is None:
        return None, ()
    if not isinstance(weight, ImageNode | np.ndarray):
        weight = formats.frozen_array(weight, "float32")
    if len(weight.shape) != rank or rank < 2 or any(dims.below(size, 1) for size in weight.shape):
        raise ShapeError(
            f"the weight must have {rank} axes, none empty, and has shape {dims.show(weight.shape)}"
        )
    return weight, weight.shape


def output_count(what: str, asked: int | None, from_weight: Size | None) -> Size:
    if asked is None and from_weight is None:
        raise ArgumentError(f"needs the number of {what} or a weight")
    if from_weight is None:
        return checks.integer(what, asked, 1)
    if asked is not None and dims.unify(checks.integer(what, asked, 1), from_weight) is None:
        raise ShapeError(f"was asked for {asked} {what}, and the weight gives {from_weight}")
    return from_weight


def weighted_layer(
    op: Weighted,
    x: ImageNode,
    weight: Values,
    shape: Shape,
    bias: Values,
    out: Size,
    source: object | None,
    seed: int | None,
    trainable: bool,
    name: str | None,
) -> ImageNode:
    fan_in = math.prod(map(dims.typical, shape[1:]))
    sources = [
        x,
        arguments.parameter_node("weight", weight, shape, arguments.uniform("weight", fan_in, seed)),
    ]
    if bias is not False and bias is not None:
        values = arguments.given("bias", bias, source)
        sources.append(
            arguments.parameter_node("bias", values, (out,), arguments.uniform("bias", fan_in, seed))
        )
    made = Filter(op, sources, name, trainable)
    made.data_source = source
    return made.result
