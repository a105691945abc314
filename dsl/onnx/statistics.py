"""ONNX's reductions and normalizations."""

import dataclasses
from collections.abc import Callable, Sequence

from tilery.dsl import checks, filters
from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.norms.batch import BatchNormFilter, TrainingBatchNorm
from tilery.dsl.filters.reduction import FirstExtreme, Reduce, ReducingFilter, Softmax
from tilery.dsl.nodes import ImageNode
from tilery.dsl.onnx import torch_metadata
from tilery.dsl.onnx.call import Call, Operator, Outputs

Step = Callable[[ImageNode], ImageNode]


def _square(x: ImageNode) -> ImageNode:
    return x * x


def _reduction(
    reduce: ReducingFilter, names: str, before: Step | None = None, after: Step | None = None
) -> Operator:
    def convert(call: Call) -> ImageNode:
        x, axes = call[0], call.integers(1, "axes")
        axes = axes or ([] if call.attribute("noop_with_empty_axes", 0) else None)
        call.ignore("noop_with_empty_axes")
        if x.dtype == "bool":
            return filters.cast(reduce(filters.cast(x, "uint8"), axes, call.attribute("keepdims", 1)), "bool")
        y = reduce(before(x) if before else x, axes, call.attribute("keepdims", 1))
        return after(y) if after else y

    return Operator(convert, names, (1,))


def _extreme(how: str, reduce: ReducingFilter) -> Operator:
    """`amax` shares a gradient among ties. `max(dim)` and pools give it to the first."""
    plain = _reduction(reduce, f"reduce_{how}")

    def convert(call: Call) -> Outputs:
        y = plain.convert(call)
        is_pool = "AdaptiveMaxPool" in torch_metadata.module_classes(call.proto)
        if (
            isinstance(y, ImageNode)
            and y.filter
            and isinstance(op := y.filter.op, Reduce)
            and (is_pool or torch_metadata.function(call.proto) == f"{how}.dim")
        ):
            y.filter.op = FirstExtreme(how, op.axes, op.keepdims)
        return y

    return dataclasses.replace(plain, convert=convert)


def _position(function: Callable[..., ImageNode]) -> Operator:
    def convert(call: Call) -> ImageNode:
        axis, keepdims = call.attribute("axis", 0), call.attribute("keepdims", 1)
        return function(call[0], axis, keepdims, last=call.attribute("select_last_index", 0))

    return Operator(convert, function.__name__)


def _softmax(call: Call) -> ImageNode:
    x, flattens = call[0], call.opset < 13
    axis = arguments.axis_of(x, call.attribute("axis", 1 if flattens else -1))
    axes = tuple(range(axis, len(x.shape))) if flattens else (axis,)
    return apply(Softmax(axes, log=call.proto.op_type == "LogSoftmax"), x)


def _moments(x: ImageNode, axes: Sequence[int]) -> tuple[ImageNode, ImageNode]:
    mean = filters.reduce_mean(x, axes, keepdims=True)
    return mean, filters.reduce_mean(_square(x - mean), axes, keepdims=True)


def _batch_norm(call: Call) -> Outputs:
    x, gamma, beta, *stored = call.inputs()
    epsilon = call.attribute("epsilon", 1e-5)
    momentum = call.attribute("momentum", 0.9)
    if not call.attribute("spatial", 1) and len(gamma.shape) > 1:
        return (x - stored[0]) * (gamma / filters.sqrt(stored[1] + epsilon)) + beta
    # ONNX's momentum is the share that is kept. As a float32, 0.9 would leave 0.10000002.
    y = filters.batch_norm(x, gamma, beta, *stored, epsilon=epsilon, momentum=round(1 - momentum, 7))
    if not call.attribute("training_mode", 0):
        if any(map(call.wants, range(1, 5))):
            raise UnsupportedError(
                "the outputs of training are supported only with training_mode, from opset 14"
            )
        return y
    assert isinstance(y.filter, BatchNormFilter)
    y.filter.op = TrainingBatchNorm(unbiased=False)
    found = [filters.reshape(n, [-1]) for n in _moments(x, [0, *range(2, len(x.shape))])]
    running = (old * momentum + new * (1 - momentum) for old, new in zip(stored, found, strict=True))
    return y, *running


def _instance_norm(call: Call) -> ImageNode:
    return filters.instance_norm(call[0], call[1], call[2], epsilon=call.attribute("epsilon", 1e-5))


def _group_norm(call: Call) -> ImageNode:
    call.option("stash_type", (1,))
    x, *affine = call.inputs()
    groups = checks.integer("num_groups", call.attribute("num_groups"), 1)
    if call.opset < 21 and affine[0].shape == (groups,):  # one for each group, and not for each channel
        shape = (groups, call.shape(0)[1] // groups)
        affine = [filters.reshape(filters.expand(filters.unsqueeze(n, 1), shape), [-1]) for n in affine]
    return filters.group_norm(x, groups, *affine, epsilon=call.attribute("epsilon", 1e-5))


def _layer_norm(call: Call) -> Outputs:
    call.option("stash_type", (1,))
    x = call[0]
    axis = call.attribute("axis", -1)
    epsilon = call.attribute("epsilon", 1e-5)
    y = filters.layer_norm(x, call[1], call[2] if call.has(2) else False, axis=axis, epsilon=epsilon)
    if not (call.wants(1) or call.wants(2)):
        return y
    mean, variance = _moments(x, range(arguments.axis_of(x, axis), len(x.shape)))
    return y, mean, 1 / filters.sqrt(variance + epsilon)


def _local_response(call: Call) -> ImageNode:
    settings = call.attribute("alpha", 1e-4), call.attribute("beta", 0.75), call.attribute("bias", 1.0)
    return filters.local_response_norm(call[0], call.attribute("size"), *settings)


def _lp_norm(call: Call) -> ImageNode:
    x, p = call[0], call.option("p", (2, 1))
    total = filters.reduce_sum(
        filters.power(filters.absolute(x), p), call.attribute("axis", -1), keepdims=True
    )
    is_zero = filters.equal(total, 0)  # the divisor is guarded too, or its gradient would be NaN there
    return filters.where(is_zero, 0, x / filters.power(filters.where(is_zero, 1, total), 1 / p))


OPERATORS = {
    "ArgMax": _position(filters.argmax),
    "ArgMin": _position(filters.argmin),
    "BatchNormalization": Operator(_batch_norm, "batch_norm"),
    "GroupNormalization": Operator(_group_norm, "group_norm"),
    "InstanceNormalization": Operator(_instance_norm, "instance_norm"),
    "LayerNormalization": Operator(_layer_norm, "layer_norm"),
    "LogSoftmax": Operator(_softmax, "log_softmax"),
    "LpNormalization": Operator(_lp_norm, "reduce_sum power divide"),
    "LRN": Operator(_local_response, "local_response_norm"),
    "ReduceL1": _reduction(filters.reduce_sum, "absolute reduce_sum", filters.absolute),
    "ReduceL2": _reduction(filters.reduce_sum, "reduce_sum sqrt", _square, filters.sqrt),
    "ReduceLogSum": _reduction(filters.reduce_sum, "reduce_sum log", after=filters.log),
    "ReduceLogSumExp": _reduction(filters.reduce_log_sum_exp, "reduce_log_sum_exp"),
    "ReduceMax": _extreme("max", filters.reduce_max),
    "ReduceMean": _reduction(filters.reduce_mean, "reduce_mean"),
    "ReduceMin": _extreme("min", filters.reduce_min),
    "ReduceProd": _reduction(filters.reduce_prod, "reduce_prod"),
    "ReduceSum": _reduction(filters.reduce_sum, "reduce_sum"),
    "ReduceSumSquare": _reduction(filters.reduce_sum, "multiply reduce_sum", _square),
    "Softmax": Operator(_softmax, "softmax"),
}
