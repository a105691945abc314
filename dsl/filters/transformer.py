"""Attention and rotary embeddings. They are spelled out, so that they fuse as an exporter's spelling does."""

import math
from dataclasses import dataclass

from tilery.dsl import checks
from tilery.dsl.errors import DTypeError, ShapeError
from tilery.dsl.filters.arguments import apply, filter_function, operands
from tilery.dsl.filters.composite import Composite, counting, number
from tilery.dsl.filters.indexing import expand, split, transpose
from tilery.dsl.filters.logic import cast, greater, less_equal, where
from tilery.dsl.filters.mathematics import sqrt
from tilery.dsl.filters.matrices import Matmul, matmul
from tilery.dsl.filters.reduction import reduce_max, softmax
from tilery.dsl.filters.reshaping import concat, reshape, unsqueeze
from tilery.dsl.nodes import ImageNode, Operand
from tilery.dsl.operation import broadcast, expect_rank, expect_shape
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape, Size


def _heads_shared(queries: Shape, keys: Shape) -> Size:
    """How many heads of the queries use each of the keys'."""
    if min(len(queries), len(keys)) < 3 or keys[-3] == 1 or not dims.below(keys[-3], queries[-3]):
        return 1
    if dims.unify(queries[-3] % keys[-3], 0) is None:
        raise ShapeError(f"{queries[-3]} heads of queries cannot share {keys[-3]} of keys")
    return queries[-3] // keys[-3]


def _for_each_head(shape: Shape, queries: Shape) -> Shape:
    return shape if _heads_shared(queries, shape) == 1 else (*shape[:-3], queries[-3], *shape[-2:])


@dataclass(frozen=True)
class Attention(Composite, stored_as="Attention"):
    scale: float | None
    causal: bool

    def dtype(self, *dtypes: str) -> str:
        if dtypes[3:] not in ((), ("bool",), ("float32",)):
            raise DTypeError(f"a mask must be bool or float32, and is {dtypes[3]}")
        return super().dtype(*dtypes[:3])

    def shape(self, *shapes: Shape) -> Shape:
        for shape in shapes[:3]:
            expect_rank(shape, 2, "..., tokens, features")
        queries, keys, values = shapes[0], *(_for_each_head(shape, shapes[0]) for shape in shapes[1:3])
        scores = Matmul().shape(queries, (*keys[:-2], keys[-1], keys[-2]))
        return Matmul().shape(broadcast(scores, *shapes[3:]), values)

    def compose(self, *inputs: ImageNode) -> ImageNode:
        queries, keys, values, *masks = inputs

        def repeated(x: ImageNode) -> ImageNode:
            if (count := _heads_shared(queries.shape, x.shape)) == 1:
                return x
            return reshape(expand(unsqueeze(x, -3), (count, 1, 1)), _for_each_head(x.shape, queries.shape))

        *batch, rows, columns = range(len(keys.shape))
        scale = 1 / sqrt(number(queries.shape[-1], "float32")) if self.scale is None else self.scale
        scores = matmul(queries * scale, transpose(repeated(keys), (*batch, columns, rows)))
        if self.causal:
            masks.append(less_equal(counting(scores.shape[-2:], 1), counting(scores.shape[-2:], 0)))
        if not masks:
            return matmul(softmax(scores, -1), repeated(values))
        biases = [
            where(mask, cast(number(0), "float32"), -math.inf) if mask.dtype == "bool" else mask
            for mask in masks
        ]
        bias = sum(biases[1:], biases[0])
        bias = bias if bias.shape else unsqueeze(bias, 0)
        sees_any = greater(reduce_max(bias, -1, keepdims=True), -math.inf)  # or its row is zeros, and not NaN
        return where(sees_any, matmul(softmax(scores + where(sees_any, bias, 0), -1), repeated(values)), 0)


@filter_function
def attention(
    queries: ImageNode,
    keys: ImageNode,
    values: ImageNode,
    mask: "Operand | None" = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    name: str | None = None,
) -> ImageNode:
    """`softmax(scale * queries @ keys.T + mask) @ values`, as PyTorch's `scaled_dot_product_attention`.

    Each is (..., heads, tokens, features), and several heads of queries may share one of keys and values.
    A bool mask is true where a query may look. The scale defaults to one over the root of the features.
    """
    op = Attention(None if scale is None else checks.number("scale", scale), checks.flag("causal", causal))
    return apply(op, queries, keys, values, *([] if mask is None else operands(mask)), name=name)


@dataclass(frozen=True)
class RotaryEmbedding(Composite, stored_as="RotaryEmbedding"):
    interleaved: bool

    def shape(self, *shapes: Shape) -> Shape:
        x, cos, sin = shapes
        expect_shape("sin", sin, cos)
        if not x or not cos or dims.falls_short(x[-1], 2 * cos[-1]):
            raise ShapeError(f"angles of shape {dims.show(cos)} do not fit {dims.show(x)}")
        expect_shape("the angles, once broadcast,", broadcast(x[:-1], cos[:-1]), x[:-1])
        return x

    def compose(self, *inputs: ImageNode) -> ImageNode:
        x, cos, sin = inputs
        half = cos.shape[-1]
        rest = [] if x.shape[-1] == 2 * half else [x.shape[-1] - 2 * half]
        turned, *kept = split(x, [2 * half, *rest], -1) if rest else [x]
        shape = turned.shape
        if self.interleaved:
            turned, cos, sin = reshape(turned, (*shape[:-1], half, 2)), unsqueeze(cos, -1), unsqueeze(sin, -1)
        a, b = split(turned, 2, -1)
        turned = reshape(concat([a * cos - b * sin, a * sin + b * cos], -1), shape)
        return concat([turned, *kept], -1) if kept else turned


@filter_function
def rotary_embedding(
    x: ImageNode, cos: Operand, sin: Operand, *, interleaved: bool = False, name: str | None = None
) -> ImageNode:
    """Turn pairs of features, one for each angle: the two halves of those, or if `interleaved` neighbours."""
    return apply(RotaryEmbedding(checks.flag("interleaved", interleaved)), *operands(x, cos, sin), name=name)
