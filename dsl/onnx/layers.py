"""ONNX's convolutions, pools and matrix products."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tilery.dsl import checks, filters
from tilery.dsl.errors import GraphError, ShapeError, UnsupportedError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.convolution import Conv, ConvTranspose
from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.pooling import AvgPool, LpPool, MaxIndices, MaxPool
from tilery.dsl.filters.quantization import CODE_RANGES
from tilery.dsl.filters.window import Window, spatial_rank, window_of
from tilery.dsl.nodes import ImageNode
from tilery.dsl.onnx.call import Call, Operator, Outputs
from tilery.dsl.symbolic import dims


def _window(call: Call, kernel: Sequence[int]) -> Window:
    rank = spatial_rank(call[0])
    automatic = call.attribute("auto_pad", "") and call.option(
        "auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    )
    pads = call.attribute("pads", None) or [0] * 2 * rank
    if len(pads) != 2 * rank:
        raise GraphError(f"needs two pads for each of {rank} spatial axes, and has {pads}")
    padding: Any = list(zip(pads[:rank], pads[rank:], strict=True))
    if automatic not in ("", "NOTSET"):
        padding = automatic.lower()
    stride, dilation = (call.attribute(name, None) or 1 for name in ("strides", "dilations"))
    rounds_up = call.proto.op_type.endswith("Pool") and call.attribute("ceil_mode", 0)
    return window_of(call[0], kernel, stride, dilation, padding, rounds_up)


def sliding(call: Call, position: int) -> tuple[Window, int]:
    """The window and the groups of a convolution whose weight is at `position`."""
    weight = call[position].shape
    if len(weight) != len(call[0].shape) or 0 in weight:
        raise ShapeError(
            f"a weight of {dims.show(weight)} does not fit an input of {dims.show(call[0].shape)}"
        )
    window = _window(call, call.attribute("kernel_shape", None) or weight[2:])  # type: ignore[arg-type]
    return window, checks.integer("group", call.attribute("group", 1), 1)


def _weighted(call: Call) -> tuple[Window, int, list[ImageNode]]:
    return *sliding(call, 1), [call[position] for position in range(3 if call.has(2) else 2)]


def _conv(call: Call) -> ImageNode:
    window, groups, sources = _weighted(call)
    return apply(Conv(window, groups), *sources)


def _conv_transpose(call: Call) -> ImageNode:
    window, groups, sources = _weighted(call)
    rank = len(window.kernel)
    extra = arguments.per_axis("output_padding", call.attribute("output_padding", None) or 0, rank, least=0)
    size = None
    if wanted := call.attribute("output_shape", None):
        size = arguments.per_axis("output_shape", wanted[-rank:], rank)
        if window.padding != "same_upper":
            window = dataclasses.replace(window, padding="same_lower")
    elif isinstance(window.padding, str) and any(
        span + more < stride for span, more, stride in zip(window.span, extra, window.stride, strict=True)
    ):
        raise UnsupportedError(
            "auto_pad with a kernel narrower than its stride is not supported: it needs negative padding, "
            "on which ONNX and ONNX Runtime disagree"
        )
    return apply(ConvTranspose(window, groups, extra, size), *sources)


def _max_pool(call: Call) -> Outputs:
    window, dtype = _window(call, call.attribute("kernel_shape")), call[0].dtype
    column_major = bool(call.attribute("storage_order", 0))
    x = filters.cast(call[0], "float32") if dtype in CODE_RANGES else call[0]
    y = apply(MaxPool(window), x)
    y = filters.cast(y, dtype) if dtype in CODE_RANGES else y
    return (y, apply(MaxIndices(window, column_major), x)) if call.wants(1) else y


def average_pool(call: Call, x: ImageNode) -> ImageNode:
    window = _window(call, call.attribute("kernel_shape"))
    counts_padding = bool(call.attribute("count_include_pad", 0))
    if counts_padding and window.ceil_mode and max(window.dilation) > 1:
        raise UnsupportedError(
            "dilations together with ceil_mode and count_include_pad are not supported: ONNX's own test "
            "and ONNX Runtime divide an overhanging window by different counts"
        )
    return apply(AvgPool(window, counts_padding), x)


def _lp_pool(call: Call) -> ImageNode:
    p = checks.integer("p", call.attribute("p", 2), 1)
    return apply(LpPool(_window(call, call.attribute("kernel_shape")), float(p)), call[0])


def _global_lp_pool(call: Call) -> ImageNode:
    p = checks.integer("p", call.attribute("p", 2), 1)
    axes = range(2, len(call[0].shape))
    return filters.power(filters.reduce_sum(filters.power(filters.absolute(call[0]), p), axes, True), 1 / p)


def is_matrix_weight(call: Call, position: int) -> bool:
    """Whether that input is a matrix that stays the same from run to run."""
    shape = dims.fixed(call[position].shape) or ()
    return len(shape) == 2 and 0 not in shape and not call.varies(position)


def _has_weight(call: Call) -> bool:
    return is_matrix_weight(call, 1) and call[1].dtype == "float32"


def _matmul(call: Call) -> ImageNode:
    if _has_weight(call):
        return apply(Dense(), call[0], filters.transpose(call[1]))
    return filters.matmul(call[0], call[1])


def _swapped(x: ImageNode) -> ImageNode:
    rank = len(x.shape)
    return filters.transpose(x, [*range(rank - 2), rank - 1, rank - 2]) if rank > 1 else x


def _gemm(call: Call) -> ImageNode:
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    a = _swapped(call[0]) if call.attribute("transA", 0) else call[0]
    by_rows = call.attribute("transB", 0)
    bias = call[2] if call.has(2) and beta != 0 else None
    if _has_weight(call):
        weight = call[1] if by_rows else _swapped(call[1])
        if bias and alpha == beta == 1 and bias.shape in (weight.shape[:1], (1, weight.shape[0])):
            return apply(Dense(), a, weight, bias if len(bias.shape) == 1 else filters.squeeze(bias, 0))
        y = apply(Dense(), a, weight)
    else:
        y = filters.matmul(a, _swapped(call[1]) if by_rows else call[1])
    y = y if alpha == 1 else y * alpha
    return y + (bias if beta == 1 else bias * beta) if bias else y


OPERATORS = {
    "AveragePool": Operator(lambda call: average_pool(call, call[0]), "avg_pool"),
    "Conv": Operator(_conv, "conv"),
    "ConvTranspose": Operator(_conv_transpose, "conv_transpose"),
    "Gemm": Operator(_gemm, "dense matmul"),
    "GlobalAveragePool": Operator(lambda call: filters.global_avg_pool(call[0]), "global_avg_pool"),
    "GlobalLpPool": Operator(_global_lp_pool, "reduce_sum power"),
    "GlobalMaxPool": Operator(lambda call: filters.global_max_pool(call[0]), "global_max_pool"),
    "LpPool": Operator(_lp_pool, "l2_pool"),
    "MatMul": Operator(_matmul, "dense matmul"),
    "MaxPool": Operator(_max_pool, "max_pool"),
}
