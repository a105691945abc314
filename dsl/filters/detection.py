"""Filters for boxes: non-maximum suppression, and sampling each box's features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilery.dsl import checks, formats
from tilery.dsl.errors import ShapeError, UnsupportedError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Ints, apply, filter_function, operands
from tilery.dsl.filters.indexing import gather, require_indices
from tilery.dsl.filters.logic import greater_equal
from tilery.dsl.filters.reshaping import reshape, unsqueeze
from tilery.dsl.filters.selection import true_places
from tilery.dsl.nodes import ConstantNode, ImageNode, Operand
from tilery.dsl.operation import Emit, Indexing, Op, Part, expect_shape
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Tensor


class _Procedure(Op, stored_as="Procedure"):
    """No tensor expression gives its result."""

    sequential = True

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.placeholder(shape, self.dtype(*(x.dtype for x in inputs)), "result")


@dataclass(frozen=True)
class Suppression(_Procedure, stored_as="Suppression"):
    """For each image and class, the numbers of the boxes that are kept, best first, and then -1s.

    It reads (images, boxes, 4), scores (images, classes, boxes), the most overlap and the score to pass.
    """

    most: Size | None
    centred: bool = False

    def dtype(self, *dtypes: str) -> str:
        super().dtype(*dtypes)
        return "int64"

    def shape(self, *shapes: Shape) -> Shape:
        boxes, scores, *thresholds = shapes
        if len(scores) != 3 or any(thresholds):
            raise ShapeError("needs a score for each box, and one number for each threshold")
        expect_shape("the boxes", boxes, (scores[0], scores[2], 4))
        room = scores[2] if self.most is None else dims.minimum(scores[2], dims.maximum(self.most, 0))
        return (*scores[:2], room)

    def corners(self, box: Sequence[Expr]) -> list[Expr]:
        """The two low coordinates, and then the two high ones."""
        if self.centred:
            return [box[n] + box[n + 2] * half for half in (-0.5, 0.5) for n in range(2)]
        return [end(box[n], box[n + 2]) for end in (tirx.Min, tirx.Max) for n in range(2)]


def threshold(value: Operand) -> ImageNode:
    return (
        reshape(value, ())
        if isinstance(value, ImageNode)
        else ConstantNode(formats.frozen_array(value, "float32"))
    )


@filter_function
def nms(
    boxes: ImageNode,
    scores: ImageNode,
    iou_threshold: Operand,
    *,
    score_threshold: Operand = -math.inf,
    most: int | None = None,
    name: str | None = None,
) -> ImageNode:
    """The indices of the boxes that overlap no better one by over the threshold, best first.

    Args:
        boxes: A row of two opposite corners for each.
        score_threshold: Only boxes with a higher score count.
        most: Stop after keeping so many.
    """
    expect_shape("the boxes", arguments.node(boxes).shape, (*arguments.node(scores).shape[:1], 4))
    op = Suppression(None if most is None else checks.integer("most", most, 0))
    thresholds = map(threshold, (iou_threshold, score_threshold))
    kept = reshape(apply(op, unsqueeze(boxes, 0), unsqueeze(scores, (0, 1)), *thresholds), [-1])
    return gather(kept, true_places(greater_equal(kept, 0)), name=name)


@dataclass(frozen=True)
class RoiAlign(_Procedure, stored_as="RoiAlign"):
    """From images, boxes, and the number of each box's image.

    Attributes:
        samples: Along each side of a bin, or 0 for one in each pixel.
        how: "mean", or as in ONNX Runtime "max", the largest of the samples' weighted taps.
    """

    bins: tuple[int, ...]
    scale: float
    samples: int
    aligned: bool
    how: str = "mean"
    spatial = True

    def dtype(self, *dtypes: str) -> str:
        require_indices(dtypes[2])
        return super().dtype(*dtypes[:2])

    def shape(self, *shapes: Shape) -> Shape:
        x, boxes, images = shapes
        if len(x) != 4 or len(images) != 1 or any(dims.falls_short(n, 1) for n in (x[0], *x[2:])):
            raise ShapeError(
                f"needs images, and a number for each box; got {dims.show(x)}, {dims.show(images)}"
            )
        expect_shape("the boxes", boxes, (*images, 4))
        return (boxes[0], x[1], *self.bins)

    def indexing(self, *shapes: Shape) -> Sequence[Indexing]:
        return [Indexing(2, shapes[0][0])]

    def has_zero_gradient(self, source: int, count: int) -> bool:
        return source > 0

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        if self.how != "mean":
            raise UnsupportedError("has no gradient in the mode 'max'")
        return emit(RoiAlignGradient(self, inputs[0].shape), incoming, *inputs[1:])


@dataclass(frozen=True)
class RoiAlignGradient(_Procedure, stored_as="RoiAlignGradient"):
    forward: RoiAlign
    target: Shape
    spatial = True

    def dtype(self, *dtypes: str) -> str:
        return "float32"

    def shape(self, *shapes: Shape) -> Shape:
        return self.target


@filter_function
def roi_align(
    x: ImageNode,
    boxes: Operand,
    images: Operand,
    size: Ints,
    scale: float = 1.0,
    samples: int = 0,
    aligned: bool = False,
    *,
    name: str | None = None,
) -> ImageNode:
    """Each box's features, as the means of bilinear samples in `size` bins, as torchvision's `roi_align`.

    Args:
        boxes: A row (x1, y1, x2, y2) for each, which `scale` turns into pixels of `x`.
        images: The number of each box's image in the batch.
        samples: Along each side of a bin. By default, one for each pixel.
        aligned: Whether pixels' centres lie at halves.
    """
    bins = arguments.per_axis("size", size, 2)
    (count,) = arguments.per_axis("samples", max(checks.integer("samples", samples), 0), 1, 0)
    op = RoiAlign(bins, checks.number("scale", scale), count, checks.flag("aligned", aligned))
    return apply(op, *operands(x, boxes), *operands(images), name=name)
