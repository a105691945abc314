"""Products of two computed tensors. For a product with a weight, see `dense`."""

from dataclasses import dataclass

from tilery.dsl.checks import number
from tilery.dsl.errors import ShapeError
from tilery.dsl.filters.arguments import apply, filter_function, operands
from tilery.dsl.filters.indexing import Transpose
from tilery.dsl.filters.reduction import summed_to
from tilery.dsl.filters.reshaping import reshaped
from tilery.dsl.nodes import ImageNode, Operand
from tilery.dsl.operation import Emit, Op, Part, broadcast, divided, expect_rank, pointwise, same_number_type
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


def _transposed(emit: Emit, part: Part) -> Part:
    *batch, rows, columns = range(len(part.shape))
    return emit(Transpose((*batch, columns, rows)), part)


class Matmul(Op, stored_as="Matmul"):
    def dtype(self, *dtypes: str) -> str:
        return same_number_type(*dtypes)

    def shape(self, *shapes: Shape) -> Shape:
        a, b = shapes
        if not a or not b or dims.unify(a[-1], b[-2:][0]) is None:
            raise ShapeError(f"cannot multiply matrices of shapes {dims.show(a)} and {dims.show(b)}")
        return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        a, b = shapes
        batch = max(len(a), len(b), 2) - 2
        rows, depth = batch + (len(a) > 1), (0, a[-1])
        return boxes.broadcast((*box[:rows], depth), a), boxes.broadcast(
            (*box[:batch], depth, *box[rows:]), b
        )

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        a, b = inputs
        batch = max(len(a.shape), len(b.shape), 2) - 2
        rows = batch + (len(a.shape) > 1)

        def term(i: Index, k: Index) -> Expr:
            return a.broadcast((*i[:rows], *k)) * b.broadcast((*i[:batch], *k, *i[rows:]))

        return tensors.compute(shape, lambda i: tensors.sum_over(a.shape[-1:], lambda k: term(i, k)))

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 2 * dims.volume(shape) * shapes[0][-1]

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        a, b = inputs
        a = reshaped(emit, a, (1, *a.shape)) if len(a.shape) == 1 else a
        b = reshaped(emit, b, (*b.shape, 1)) if len(b.shape) == 1 else b
        incoming = reshaped(emit, incoming, self.shape(a.shape, b.shape))
        factors = (_transposed(emit, a), incoming) if source else (incoming, _transposed(emit, b))
        return reshaped(
            emit, summed_to(emit, emit(self, *factors), (a, b)[source].shape), inputs[source].shape
        )


@filter_function
def matmul(a: Operand, b: Operand, *, name: str | None = None) -> ImageNode:
    """The matrix product `a @ b`, with NumPy's rules for vectors and leading axes."""
    return apply(Matmul(), *operands(a, b), name=name)


@dataclass(frozen=True)
class GramMatrix(Op, stored_as="GramMatrix"):
    scale: float
    normalize: bool

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        expect_rank(x, 3, "batch, channels, height, width")
        return (x[0], x[1], x[1])

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        images, rows, columns = box
        channels = dims.minimum(rows[0], columns[0]), dims.maximum(rows[1], columns[1])
        return ((images, channels, *boxes.whole(shapes[0][2:])),)

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        (x,) = inputs
        rows = reshaped(emit, x, (*x.shape[:2], dims.volume(x.shape[2:])))
        sums = emit(Matmul(), rows, _transposed(emit, rows))
        return divided(emit, sums, dims.volume(x.shape[1:]) if self.normalize else 1, self.scale)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        (x,) = inputs
        both = pointwise(emit, lambda a, b: a + b, incoming, _transposed(emit, incoming))
        both = divided(emit, both, dims.volume(x.shape[1:]) if self.normalize else 1, self.scale)
        rows = reshaped(emit, x, (*x.shape[:2], dims.volume(x.shape[2:])))
        return reshaped(emit, emit(Matmul(), both, rows), x.shape)


@filter_function
def gram_matrix(
    x: ImageNode, scale: float = 1.0, *, normalize: bool = False, name: str | None = None
) -> ImageNode:
    """`y[n, a, b] = scale * Σ x[n, a] * x[n, b]` over the pixels.

    With `normalize` it is also divided by channels × height × width, as style losses do.
    """
    return apply(GramMatrix(number("scale", scale), bool(normalize)), x, name=name)
