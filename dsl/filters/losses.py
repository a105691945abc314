"""Losses: a term for each element, weighted and reduced."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from tilery.dsl import checks, formats
from tilery.dsl.checks import checked_epsilon, number
from tilery.dsl.errors import ArgumentError, DTypeError, GraphError, ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Values, apply, filter_function
from tilery.dsl.filters.backward import divided, pointwise
from tilery.dsl.filters.indexing import Expand
from tilery.dsl.filters.neurons import Relu, Softplus
from tilery.dsl.filters.reduction import Reduce, Softmax, summed_to
from tilery.dsl.filters.reshaping import reshaped
from tilery.dsl.nodes import ConstantNode, Filter, ImageNode, LabelsNode
from tilery.dsl.operation import Emit, Move, Op, Part, broadcast, expect_rank, expect_shape
from tilery.dsl.symbolic import derivatives, dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor, select

KINDS = (
    "mae",
    "mse",
    "softmax_cross_entropy",
    "sigmoid_cross_entropy",
    "categorical_cross_entropy",
    "hinge",
    "huber",
    "cosine_distance",
    "log",
    "kl_divergence",
)
REDUCTIONS = ("none", "sum", "mean", "sum_by_nonzero_weights")

_OF_CLASSES = ("softmax_cross_entropy", "categorical_cross_entropy")
_OVER_CHANNELS = (*_OF_CLASSES, "cosine_distance")
"""These give one value for each pixel."""
_SMOOTHED = (*_OF_CLASSES, "sigmoid_cross_entropy")


def _times(t: Expr, logarithm: Expr) -> Expr:
    """A label of zero gives zero, even against an infinite logarithm."""
    return select(tirx.all(t == 0, logarithm == tensors.constant(-math.inf)), 0, t * logarithm)


@dataclass(frozen=True)
class Loss(Op):
    """Reads predictions, labels and optionally weights."""

    how: str
    reduction: str
    weight: float
    smoothing: float
    epsilon: float
    delta: float

    def shape(self, *shapes: Shape) -> Shape:
        y, labels, *weights = shapes
        if self.how in _OVER_CHANNELS:
            expect_rank(y, 2, "batch, channels, ...")
        expect_shape("the labels, once broadcast,", broadcast(y, labels), y)
        expect_shape("the weights, once broadcast,", broadcast(y, *weights), y)
        return Reduce("sum", self._axes(y), keepdims=False).shape(y)

    def _axes(self, y: Shape) -> tuple[int, ...]:
        if self.reduction != "none":
            return tuple(range(len(y)))
        return (1,) if self.how in _OVER_CHANNELS else ()

    def term(self, shape: Shape, y: Expr, t: Expr) -> Expr:
        """For "softmax_cross_entropy", `y` has been through `log_softmax`."""
        if self.smoothing:
            classes = shape[1] if self.how in _OF_CLASSES else 2
            t = t * (1 - self.smoothing) + tensors.constant(self.smoothing) / tensors.real(classes)
        d, delta, epsilon = y - t, self.delta, self.epsilon
        terms: dict[str, Callable[[], Expr]] = {
            "mae": lambda: tirx.abs(d),
            "mse": lambda: d * d,
            "softmax_cross_entropy": lambda: -_times(t, y),
            "sigmoid_cross_entropy": lambda: Softplus().function(y) - y * t,
            "categorical_cross_entropy": lambda: -t * tirx.log(select(tirx.all(t == 0, y == 0), 1, y)),
            "hinge": lambda: Relu().in_kernel(1 - (t * 2 - 1) * y),
            "huber": lambda: select(tirx.abs(d) <= delta, d * d * 0.5, (tirx.abs(d) - delta / 2) * delta),
            "cosine_distance": lambda: 1 / tensors.real(shape[1]) - y * t,
            "log": lambda: -t * tirx.log(y + epsilon) - (1 - t) * tirx.log(1 - y + epsilon),
            "kl_divergence": lambda: t * tirx.log(select(t == 0, 1, t)) - _times(t, y),
        }
        return terms[self.how]()

    def _predictions(self, emit: Emit, y: Part) -> Part:
        return emit(Softmax((1,), log=True), y) if self.how == "softmax_cross_entropy" else y

    def _scaled(self, emit: Emit, part: Part, y: Shape, weights: list[Part]) -> Part:
        """`part` times the loss's weight, over what the reduction divides by."""
        if self.reduction == "sum_by_nonzero_weights" and weights:
            used = emit(Expand(y), pointwise(emit, lambda w: tensors.converted(w != 0, "float32"), *weights))
            if self.how in _OVER_CHANNELS:
                used = emit(Reduce("max", (1,), keepdims=True), used)
            total = emit(Reduce("sum", tuple(range(len(y))), keepdims=False), used)
            return pointwise(emit, lambda x, n: x * self.weight / tensors.at_least(n, 1), part, total)
        count: Size = dims.volume((y[0], *y[2:]) if self.how in _OVER_CHANNELS else y)
        return divided(emit, part, 1 if self.reduction in ("none", "sum") else count, self.weight)

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        y, labels, *weights = inputs
        terms = pointwise(emit, functools.partial(self.term, y.shape), self._predictions(emit, y), labels)
        if weights:
            terms = pointwise(emit, operator.mul, terms, *weights)
        if axes := self._axes(y.shape):
            terms = emit(Reduce("sum", axes, keepdims=False), terms)
        return self._scaled(emit, terms, y.shape, weights)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        y, labels, *weights = inputs
        predictions = self._predictions(emit, y)
        seed = self._scaled(emit, incoming, y.shape, weights)
        if seed.shape:
            seed = reshaped(emit, seed, Reduce("sum", self._axes(y.shape), keepdims=True).shape(y.shape))

        def slope(p: Expr, t: Expr, g: Expr, *w: Expr) -> Expr:
            term = self.term(y.shape, p, t)
            if source == 2:
                return g * term
            return derivatives.tangent(term, (p, t)[source], math.prod(w, start=g), guarded=False)

        full = pointwise(emit, slope, predictions, labels, seed, *weights)
        if source == 0 and predictions is not y:
            return Softmax((1,), log=True).backward(emit, 0, full, predictions, y)
        return summed_to(emit, full, inputs[source].shape)


class OneHot(Op):
    """Classes, laid out like the second input. One that is out of range gives NaN."""

    def dtype(self, *dtypes: str) -> str:
        return "float32"

    def shape(self, *shapes: Shape) -> Shape:
        classes, y = shapes
        expect_rank(y, 2, "batch, channels, ...")
        expect_shape("the classes", classes, (y[0], *y[2:]))
        return y

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        return emit(Indicators(inputs[1].shape), inputs[0])

    def gradient(self, source: int, incoming: ImageNode, forward: Filter) -> None:
        return None


@dataclass(frozen=True)
class Indicators(Move):
    target: Shape

    def dtype(self, *dtypes: str) -> str:
        return "float32"

    def shape(self, *shapes: Shape) -> Shape:
        return self.target

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        def element(i: Index) -> Expr:
            chosen = inputs[0][(i[0], *i[2:])].astype("int64")
            return select(
                tensors.within(chosen, shape[1]), tensors.converted(chosen == i[1], "float32"), math.nan
            )

        return tensors.compute(shape, element)


class LossNode(ImageNode):
    """The value of a loss. It repeats its filter's two properties."""

    __slots__ = ()
    filter: "LossFilter"

    @property
    def input_labels(self) -> ImageNode:
        """The node that gives its labels."""
        return self.filter.input_labels

    @property
    def gradient_image(self) -> ImageNode:
        """Its gradient by the predictions, from which a backward pass built by hand starts."""
        return self.filter.gradient_image


class LossFilter(Filter):
    """A loss, which is also its own gradient filter."""

    result_type = LossNode

    @property
    def input_labels(self) -> ImageNode:
        """A `LabelsNode` if the labels are fed by handle, and otherwise the node that gives them."""
        return self.sources[1]

    @functools.cached_property
    def gradient_image(self) -> ImageNode:
        """The gradient of the loss, or of its sum, by the predictions. A backward pass starts from it."""
        one = ConstantNode(formats.frozen_array(1.0), f"{self.name}.seed")
        return super().gradient(one, name=f"{self.name}.gradient_image")

    def gradient(
        self, source_gradient: ImageNode | None = None, source: int | str = 0, *, name: str | None = None
    ) -> NoReturn:
        raise GraphError(f"loss {self.name!r} is its own gradient filter; start from its gradient_image")


def _labels(y: ImageNode, labels: Values, takes_classes: bool) -> ImageNode:
    if isinstance(labels, str):
        return LabelsNode.shaped_like(y, labels, takes_classes)
    node = labels if isinstance(labels, ImageNode) else ConstantNode(formats.frozen_array(labels))
    if takes_classes and node.dtype not in ("float32", "bool") and len(node.shape) == len(y.shape) - 1:
        if isinstance(node, ConstantNode) and node.value.size:
            lowest, highest = int(node.value.min()), int(node.value.max())
            if lowest < 0 or dims.below(y.shape[1] - 1, highest):
                raise ArgumentError(
                    f"classes must be from 0 to {y.shape[1] - 1}, and run from {lowest} to {highest}"
                )
        return apply(OneHot(), node, y)
    if isinstance(labels, ImageNode) and labels.dtype != "float32":
        raise DTypeError(f"the labels must be floating-point, and are {labels.dtype}; see ty.cast")
    if len(node.shape) not in (0, len(y.shape)):  # (n,) against (n, 1) would broadcast to nonsense
        raise ShapeError(f"labels of shape {dims.show(node.shape)} do not match {dims.show(y.shape)}")
    return node if node is labels else ConstantNode(formats.frozen_array(labels, "float32"))


@filter_function
def loss(
    y: ImageNode,
    kind: str,
    *,
    labels: str | ImageNode | np.ndarray | float,
    weights: str | ImageNode | np.ndarray | None = None,
    weight: float = 1.0,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    epsilon: float = 1e-7,
    delta: float = 1.0,
    name: str | None = None,
) -> LossNode:
    """How far `y` is from its labels. Losses add and scale like any other node.

    Args:
        kind: "mae", "mse", "softmax_cross_entropy", "sigmoid_cross_entropy",
            "categorical_cross_entropy", "hinge", "huber", "cosine_distance", "log" or "kl_divergence".
        labels: The handle under which each run gives them, or a node, or an array. The softmax and
            categorical cross entropies also take integer classes, with no channel axis.
        weights: One for each element of `y`, in the same three forms. Nodes and arrays broadcast.
        weight: A factor for the whole loss.
        reduction: "none", "sum", "mean" or "sum_by_nonzero_weights".
        label_smoothing: For the three cross entropies, the share of each label that is spread evenly.
        epsilon: What "log" adds inside its logarithms.
        delta: Where "huber" turns from a square to a line.

    Example:
        >>> loss = ty.loss(logits, "softmax_cross_entropy", labels="classes", name="loss")
    """
    op = Loss(
        checks.choice("kind", kind, KINDS),
        checks.choice("reduction", reduction, REDUCTIONS),
        number("weight", weight),
        number("label_smoothing", label_smoothing),
        checked_epsilon(epsilon),
        number("delta", delta),
    )
    if not 0 <= op.smoothing <= 1:
        raise ArgumentError(f"label_smoothing must be from 0 to 1, and got {label_smoothing}")
    if op.smoothing and kind not in _SMOOTHED:
        raise ArgumentError(f"label_smoothing applies to the cross entropies, and not to {kind!r}")
    if not 0 < op.delta < math.inf:
        raise ArgumentError(f"delta must be positive and finite, and got {delta}")
    sources = [arguments.node(y), _labels(y, labels, kind in _OF_CLASSES)]
    if isinstance(weights, str):
        sources.append(LabelsNode.shaped_like(y, weights))
    elif weights is not None:
        sources.append(arguments.operands(y, weights)[1])
    result = LossFilter(op, sources, name).result
    assert isinstance(result, LossNode)
    return result
