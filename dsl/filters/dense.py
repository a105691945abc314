"""Fully connected layers."""

from tilery.dsl.errors import ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Values, filter_function
from tilery.dsl.filters.indexing import Transpose
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.reshaping import Flatten
from tilery.dsl.filters.weighted import Weighted, given_weight, output_count, weighted_layer
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Emit, Op, Part, expect_rank, expect_shape
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.tensors import Tensor


class Dense(Weighted, stored_as="Dense"):
    @property
    def channel_axis(self) -> int:
        return -1

    def product_shape(self, x: Shape, weight: Shape) -> Shape:
        expect_rank(x, 1, "..., features")
        if len(weight) != 2 or dims.unify(x[-1], weight[1]) is None:
            raise ShapeError(
                f"an input of shape {dims.show(x)} needs a weight of shape (out features, {x[-1]}), "
                f"and got {dims.show(weight)}"
            )
        return (*x[:-1], weight[0])

    def product_box(self, box: Box, x: Shape, weight: Shape) -> tuple[Box, Box]:
        return (*box[:-1], (0, x[-1])), (box[-1], (0, weight[1]))

    def products(self, shape: Shape, x: Tensor, weight: Tensor) -> Tensor:
        return tensors.compute(
            shape,
            lambda i: tensors.sum_over(weight.shape[1:], lambda k: x[(*i[:-1], *k)] * weight[(i[-1], *k)]),
        )

    def product_gradient(self, emit: Emit, source: int, incoming: Part, x: Part, weight: Part) -> Part:
        if source == 0:
            return emit(Dense(), incoming, emit(Transpose((1, 0)), weight))
        return emit(DenseWeightGradient(), x, incoming)


class DenseWeightGradient(Op, stored_as="DenseWeightGradient"):
    """From a dense layer's input and its result's gradient."""

    def shape(self, *shapes: Shape) -> Shape:
        x, incoming = shapes
        expect_shape("the incoming gradient", incoming, (*x[:-1], incoming[-1]))
        return (incoming[-1], x[-1])

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        rows = boxes.whole(shapes[0][:-1])
        return (*rows, box[1]), (*rows, box[0])

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        x, incoming = (emit(Flatten((len(part.shape) - 1, 1)), part) for part in inputs)
        return emit(Matmul(), emit(Transpose((1, 0)), incoming), x)


@filter_function
def dense(
    x: ImageNode,
    features: int | None = None,
    bias: Values = True,
    *,
    weight: Values = None,
    data_source: object | None = None,
    seed: int | None = None,
    trainable: bool = True,
    name: str | None = None,
) -> ImageNode:
    """A fully connected layer over the last axis, as PyTorch's `Linear`: `y = x @ weight.T + bias`.

    The weight has shape (features, in features). The other arguments are those of `conv`.

    Example:
        >>> logits = ty.dense(ty.flatten(ty.global_avg_pool(ty.image("x", channels=64))), 10)
    """
    expect_rank(arguments.node(x).shape, 1, "..., features")
    weight, known = given_weight(weight, data_source, 2)
    out = output_count("features", features, known[0] if known else None)
    return weighted_layer(
        Dense(), x, weight, (out, x.shape[-1]), bias, out, data_source, seed, trainable, name
    )
