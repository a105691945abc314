"""Losses: a term for each element, weighted and reduced."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from tilery.dsl import checks, formats
from tilery.dsl.checks import checked_epsilon, number
from tilery.dsl.errors import ArgumentError, DTypeError, GraphError, ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Values, apply, filter_function
from tilery.dsl.filters.classes import NegativeZeros, OneHot, OneHotIgnoring, WithoutClass
from tilery.dsl.filters.indexing import Expand
from tilery.dsl.filters.neurons import Relu, Softplus
from tilery.dsl.filters.reduction import Reduce, Softmax, summed_to
from tilery.dsl.filters.reshaping import reshaped
from tilery.dsl.filters.sizes import Filled
from tilery.dsl.nodes import ConstantNode, Filter, ImageNode, LabelsNode
from tilery.dsl.operation import Emit, Op, Part, broadcast, divided, expect_rank, expect_shape, pointwise
from tilery.dsl.symbolic import derivatives, dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, select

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


def _product(first: Expr, *others: Expr) -> Expr:
    return math.prod(others, start=first)


@dataclass(frozen=True)
class Loss(Op, stored_as="Loss"):
    """Reads predictions, labels and any weights, which multiply."""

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
            terms = pointwise(emit, _product, terms, *weights)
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
                return _product(g * term, *w[1:])
            return derivatives.tangent(term, (p, t)[source], _product(g, *w), guarded=False)

        full = pointwise(emit, slope, predictions, labels, seed, *weights)
        if source == 0 and predictions is not y:
            return Softmax((1,), log=True).backward(emit, 0, full, predictions, y)
        return summed_to(emit, full, inputs[source].shape)


@dataclass(frozen=True)
class ClassLoss(Loss, stored_as="ClassLoss"):
    """A cross entropy that weighs or ignores classes. Its last input has a weight for each, or one for all.

    As in PyTorch, the mean of classes divides by the sum of their weights, and that of probabilities
    by their number. Class weights get no gradient.
    """

    ignore_index: int | None
    labels: str
    """One of "classes", "probabilities", or "either" if each run says which; see `Labels.marks_classes`."""

    @property
    def kind(self) -> str:
        return "loss"

    def shape(self, *shapes: Shape) -> Shape:
        *others, class_weights = shapes
        shape, y = super().shape(*others), others[0]
        if class_weights:
            expect_shape("class_weights", class_weights, y[1:2])
        if self.labels != "probabilities":
            expect_shape("the labels", others[1], y)
        return shape

    @property
    def _undivided(self) -> Loss:
        reduction = "none" if self.reduction == "none" else "sum"
        return Loss(self.how, reduction, self.weight, self.smoothing, self.epsilon, self.delta)

    def _of_pixels(self, emit: Emit, y: Shape, labels: Part, *factors: Part) -> Part:
        """For a class, the product of its `factors`, or 0 if it is ignored. For probabilities, 1."""
        if self.labels == "probabilities":
            return emit(Filled((y[0], 1, *y[2:]), 1.0))
        rows = labels
        if self.ignore_index is not None and self.ignore_index >= 0:
            rows = emit(WithoutClass(self.ignore_index), labels)
        chosen = emit(Reduce("sum", (1,), keepdims=True), pointwise(emit, _product, rows, *factors))
        if self.labels == "classes":
            return chosen
        marks = emit(Reduce("sum", (1,), keepdims=True), emit(NegativeZeros(), labels))
        return pointwise(emit, lambda x, marks: select(marks > 0, x, 1), chosen, marks)

    def _weighted(self, emit: Emit, *inputs: Part) -> list[Part]:
        """The inputs of `_undivided`. The last two are the class weights, and 0 or 1 for each pixel."""
        y, labels, *weights, class_weights = inputs
        counted = self._of_pixels(emit, y.shape, labels)
        # An ignored pixel may hold anything, and zero times an infinity or a NaN would spoil the sum.
        y, *weights = (
            pointwise(emit, lambda x, n: select(n == 0, 1, x), part, counted) for part in (y, *weights)
        )
        per_channel = reshaped(
            emit, class_weights, (dims.volume(class_weights.shape), *(1,) * len(y.shape[2:]))
        )
        return [y, labels, *weights, per_channel, counted]

    def _divided(self, emit: Emit, part: Part, *weighted: Part) -> Part:
        if self.reduction in ("none", "sum"):
            return part
        y, labels, *weights, class_weights, _ = weighted
        shares = self._of_pixels(emit, y.shape, labels, class_weights)
        total = Reduce("sum", self._axes(y.shape), keepdims=False)
        if self.reduction == "mean":
            return pointwise(emit, tensors.ratio, part, emit(total, shares))
        used = pointwise(
            emit,
            lambda *w: tensors.converted(tensors.every([x != 0 for x in w]), "float32"),
            shares,
            *weights,
        )
        count = emit(total, emit(Reduce("max", (1,), keepdims=True), used))
        return pointwise(emit, lambda x, n: x / tensors.at_least(n, 1), part, count)

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        weighted = self._weighted(emit, *inputs)
        return self._divided(emit, self._undivided.parts(emit, *weighted), *weighted)

    def has_zero_gradient(self, source: int, count: int) -> bool:
        return source == count - 1

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        weighted = self._weighted(emit, *inputs)
        seed = self._divided(emit, incoming, *weighted)
        full = self._undivided.backward(emit, source, seed, result, *weighted)
        if source != 1:  # with every pixel ignored, a mean's seed is infinite
            full = pointwise(emit, lambda g, n: select(n == 0, 0, g), full, weighted[-1])
        return summed_to(emit, full, inputs[source].shape)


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


class LossFilter(Filter, stored_as="LossFilter"):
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


def _one_hot(classes: ImageNode, y: ImageNode, ignore_index: int | None) -> ImageNode:
    if isinstance(classes, ConstantNode):
        counted = classes.value[classes.value != ignore_index]
        if counted.size and (counted.min() < 0 or dims.below(y.shape[1] - 1, int(counted.max()))):
            raise ArgumentError(
                f"classes must be from 0 to {y.shape[1] - 1}, and run from {counted.min()} to {counted.max()}"
            )
    return apply(OneHot() if ignore_index is None else OneHotIgnoring(ignore_index), classes, y)


def _labels(y: ImageNode, labels: Values, takes_classes: bool, ignore_index: int | None) -> ImageNode:
    if isinstance(labels, str):
        return LabelsNode.shaped_like(y, labels, takes_classes)
    node = labels if isinstance(labels, ImageNode) else ConstantNode(formats.frozen_array(labels))
    if takes_classes and node.dtype not in ("float32", "bool"):
        if len(node.shape) == len(y.shape) - 1:
            return _one_hot(node, y, ignore_index)
        if node.shape[1:2] == (1,) != y.shape[1:2]:  # each would broadcast, as if it were a probability
            raise ShapeError(f"integer classes have no channel axis, and got shape {dims.show(node.shape)}")
    if isinstance(labels, ImageNode) and labels.dtype != "float32":
        raise DTypeError(f"the labels must be floating-point, and are {labels.dtype}; see ty.cast")
    if len(node.shape) not in (0, len(y.shape)):  # (n,) against (n, 1) would broadcast to nonsense
        raise ShapeError(f"labels of shape {dims.show(node.shape)} do not match {dims.show(y.shape)}")
    return node if node is labels else ConstantNode(formats.frozen_array(labels, "float32"))


def _form_of(labels: ImageNode, ignore_index: int | None) -> str:
    """What `ClassLoss.labels` is for these. As in PyTorch, probabilities allow only a negative index."""
    needs_classes = ignore_index is not None and ignore_index >= 0
    if isinstance(labels, LabelsNode) and labels.takes_classes:
        return "classes" if needs_classes else "either"
    if labels.filter and isinstance(labels.filter.op, OneHot):
        return "classes"
    if needs_classes:
        raise ArgumentError(
            f"ignore_index={ignore_index} needs integer classes, and the labels are probabilities"
        )
    return "probabilities"


def _class_weights(values: Values, y: ImageNode) -> ImageNode:
    if values is None:
        return ConstantNode(formats.frozen_array(1, "float32"))
    if isinstance(values, str):
        raise ArgumentError("class_weights must be an array or a node; to feed them, give a ty.tensor")
    node = arguments.operands(y, values)[1]
    expect_shape("class_weights", node.shape, y.shape[1:2])
    return node


@filter_function
def loss(
    y: ImageNode,
    kind: str,
    *,
    labels: str | ImageNode | np.ndarray | float,
    weights: str | ImageNode | np.ndarray | None = None,
    weight: float = 1.0,
    class_weights: Values = None,
    ignore_index: int | None = None,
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
        class_weights: For the softmax and categorical cross entropies, one for each class, as an array
            or a node. It is PyTorch's `weight`: the mean of classes divides by the weights that it used.
        ignore_index: For the same two, a class number whose pixels add nothing and are not counted.
        reduction: "none", "sum", "mean" or "sum_by_nonzero_weights".
        label_smoothing: For the three cross entropies, the share of each label that is spread evenly.
        epsilon: What "log" adds inside its logarithms.
        delta: Where "huber" turns from a square to a line.

    Example:
        >>> loss = ty.loss(logits, "softmax_cross_entropy", labels="classes", name="loss")
    """
    if np.ndim(weight):
        raise ArgumentError("weight is one factor for the whole loss; PyTorch's `weight` is class_weights")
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
    for what, value in {"class_weights": class_weights, "ignore_index": ignore_index}.items():
        if value is not None and kind not in _OF_CLASSES:
            raise ArgumentError(
                f"{what} applies to the softmax and categorical cross entropies, and not to {kind!r}; "
                "`weights` scales or masks each element"
            )
    if ignore_index is not None:
        ignore_index = checks.integer("ignore_index", ignore_index)
        if abs(ignore_index) >= 2**63:
            raise ArgumentError(f"ignore_index must fit in 64 bits, and got {ignore_index}")
    if kind in _OVER_CHANNELS:
        expect_rank(arguments.node(y).shape, 2, "batch, channels, ...")
    sources = [arguments.node(y), _labels(y, labels, kind in _OF_CLASSES, ignore_index)]
    if isinstance(weights, str):
        sources.append(LabelsNode.shaped_like(y, weights))
    elif weights is not None:
        sources.append(arguments.operands(y, weights)[1])
    if class_weights is not None or ignore_index is not None:
        op = ClassLoss(**vars(op), ignore_index=ignore_index, labels=_form_of(sources[1], ignore_index))
        sources.append(_class_weights(class_weights, y))
    result = LossFilter(op, sources, name).result
    assert isinstance(result, LossNode)
    return result
