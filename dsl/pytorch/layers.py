"""PyTorch's layers: convolutions, products, pools, norms, resizing, attention and recurrence."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilery.dsl import filters
from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.composite import counting, number
from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.pooling import MaxPositions
from tilery.dsl.filters.window import window_of
from tilery.dsl.nodes import ImageNode, ParameterNode
from tilery.dsl.pytorch.call import Call, Converter
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape, Size

Ints = Sequence[int]


def _each(values: Ints) -> Any:
    """One value stands for every axis."""
    return values[0] if len(values) == 1 else values


def _batched(rank: int, convert: Converter) -> Converter:
    """For an operator over `rank` spatial axes, which also takes a lone image."""

    def batched(call: Call, x: ImageNode, *arguments: Any) -> Any:
        if len(x.shape) == rank + 2:
            return convert(call, x, *arguments)
        y = convert(call, filters.unsqueeze(x, 0), *arguments)
        return [filters.squeeze(one, 0) for one in y] if isinstance(y, list) else filters.squeeze(y, 0)

    return batched


def _convolution(
    call: Call,
    x: ImageNode,
    weight: ImageNode,
    bias: Any,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    extra: Ints,
    groups: int,
) -> ImageNode:
    settings = {
        "stride": _each(stride),
        "padding": _each(padding),
        "dilation": _each(dilation),
        "groups": groups,
    }
    if transposed:
        return filters.conv_transpose(x, weight=weight, bias=bias, output_padding=_each(extra), **settings)
    return filters.conv(x, weight=weight, bias=bias, **settings)


def _is_stored(x: ImageNode) -> bool:
    return isinstance(x, ParameterNode) or bool(
        x.filter and x.filter.kind == "transpose" and _is_stored(x.filter.sources[0])
    )


def _matmul(call: Call, a: ImageNode, b: ImageNode) -> ImageNode:
    return (
        apply(Dense(), a, filters.transpose(b))
        if len(b.shape) == 2 and _is_stored(b)
        else filters.matmul(a, b)
    )


def _addmm(call: Call, bias: ImageNode, a: ImageNode, b: ImageNode, beta: Any, alpha: Any) -> ImageNode:
    product = _matmul(call, a, b) if alpha == 1 else _matmul(call, a, b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def _linear(call: Call, x: ImageNode, weight: ImageNode, bias: ImageNode | None) -> ImageNode:
    if len(weight.shape) == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return apply(Dense(), x, weight, *([] if bias is None else [bias]))
    product = filters.matmul(x, filters.transpose(weight))
    return product if bias is None else product + bias


def _max_pool(
    call: Call, x: ImageNode, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> list[ImageNode]:
    kernel, stride, padding, dilation = map(_each, (kernel, stride or kernel, padding, dilation))
    y = filters.max_pool(x, kernel, stride, padding, dilation, ceil_mode=ceil_mode)
    if not call.wants(1):
        return [y]
    return [
        y,
        filters.cast(
            apply(MaxPositions(window_of(x, kernel, stride, dilation, padding, ceil_mode)), x), "int64"
        ),
    ]


def _avg_pool(
    call: Call,
    x: ImageNode,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> ImageNode:
    if divisor and ceil_mode:
        raise UnsupportedError("divisor_override is not supported with ceil_mode")
    sizes = map(_each, (kernel, stride or kernel, padding))
    y = filters.avg_pool(x, *sizes, ceil_mode=ceil_mode, count_include_pad=bool(counts_padding or divisor))
    return y * float(np.prod(np.broadcast_to(kernel, len(x.shape) - 2)) / divisor) if divisor else y


def _even_kernel(x: ImageNode, sizes: Sequence[Size]) -> list[int] | None:
    old, new = dims.fixed(x.shape[2:]), dims.fixed(tuple(sizes))
    if old is None or new is None or any(m % n for m, n in zip(old, new, strict=True)):
        return None
    return [m // n for m, n in zip(old, new, strict=True)]


def _bins(old: Size, new: Size) -> ImageNode:
    """Whether each old position, down, lies in each new one, across."""
    at, first = counting((old, new), 0), counting((old, new), 1) * number(old)
    return filters.logical_and((at + 1) * number(new) > first, at * number(new) < first + number(old))


def _adaptive(how: str, call: Call, x: ImageNode, sizes: Sequence[Size]) -> Any:
    if how == "max" and call.wants(1):
        raise UnsupportedError("return_indices is not supported")
    if all(size == 1 for size in sizes):
        x = (filters.global_max_pool if how == "max" else filters.global_avg_pool)(x)
    elif kernel := _even_kernel(x, sizes):
        x = filters.max_pool(x, kernel) if how == "max" else filters.avg_pool(x, kernel)
    else:
        turn = [0, 1, len(x.shape) - 1, *range(2, len(x.shape) - 1)]
        for size in reversed(sizes):
            bins = _bins(x.shape[-1], size)
            if how == "max":
                x = filters.reduce_max(filters.where(bins, filters.unsqueeze(x, -1), -np.inf), -2)
            else:
                x = filters.matmul(
                    x, (shares := filters.cast(bins, "float32")) / filters.reduce_sum(shares, 0)
                )
            x = filters.transpose(x, turn)
    return [x] if how == "max" else x


def _or_filled(node: ImageNode | None, shape: Shape, value: float) -> ImageNode:
    return filters.expand(filters.constant(value), shape) if node is None else node


def _affine(shape: Shape, gamma: ImageNode | None, beta: ImageNode | None) -> tuple[ImageNode, ImageNode]:
    return _or_filled(gamma, shape, 1.0), _or_filled(beta, shape, 0.0)


def _batch_norm(
    call: Call,
    x: ImageNode,
    gamma: Any,
    beta: Any,
    mean: ImageNode,
    variance: ImageNode,
    momentum: float,
    epsilon: float,
) -> list[ImageNode]:
    # A module passes a momentum of 0 for None, a running mean of all its batches, which is not supported.
    is_frozen = call.is_frozen or not isinstance(mean, ParameterNode)
    for statistic in (mean, variance):
        if isinstance(statistic, ParameterNode) and not is_frozen:
            statistic.trainable = True
    weights = *_affine(mean.shape, gamma, beta), mean, variance
    return [filters.batch_norm(x, *weights, epsilon=epsilon, momentum=momentum, frozen=is_frozen)]


def _norm_by_batch(
    call: Call, x: ImageNode, gamma: Any, beta: Any, training: bool, momentum: float, epsilon: float
) -> list[ImageNode]:
    order = [1, 0, *range(2, len(x.shape))]
    channels = filters.transpose(x, order)
    y = filters.instance_norm(
        filters.reshape(channels, (1, x.shape[1], -1)), *_affine(x.shape[1:2], gamma, beta), epsilon=epsilon
    )
    return [filters.transpose(filters.reshape(y, channels.shape), order)]


def _instance_norm(
    call: Call,
    x: ImageNode,
    gamma: Any,
    beta: Any,
    mean: Any,
    variance: Any,
    uses_input: bool,
    momentum: float,
    epsilon: float,
    _: bool,
) -> ImageNode:
    weights = _affine(x.shape[1:2], gamma, beta)
    if uses_input:
        return filters.instance_norm(x, *weights, epsilon=epsilon)
    return filters.batch_norm(x, *weights, mean, variance, epsilon=epsilon, frozen=True)


def _layer_norm(
    call: Call, x: ImageNode, shape: Sequence[Size], gamma: Any, beta: Any, epsilon: float
) -> list[ImageNode]:
    gamma = _or_filled(gamma, tuple(shape), 1.0)
    return [filters.layer_norm(x, gamma, False if beta is None else beta, axis=-len(shape), epsilon=epsilon)]


def _group_norm(call: Call, x: ImageNode, gamma: Any, beta: Any, *sizes_and_epsilon: Any) -> list[ImageNode]:
    *_, groups, epsilon = sizes_and_epsilon
    images = x if len(x.shape) > 2 else filters.unsqueeze(x, 2)
    y = filters.group_norm(images, groups, *_affine(x.shape[1:2], gamma, beta), epsilon=epsilon)
    return [y if images is x else filters.squeeze(y, 2)]


def _resize(
    mode: str, call: Call, x: ImageNode, size: Any, *others: Any, antialias: bool = False
) -> ImageNode:
    corners, scales = len(others) == 2 and others[0], others[-1]
    if mode == "nearest" and scales and all(scale == int(scale) for scale in scales):
        return filters.upsample(x, list(map(int, scales)))
    if corners and antialias:
        raise UnsupportedError("align_corners is not supported with antialias")
    return filters.resize(x, size, None if size else scales, mode, align_corners=corners, antialias=antialias)


def _blocks(function: Callable[..., ImageNode], call: Call, x: ImageNode, block: int) -> ImageNode:
    if len(x.shape) == 4:
        return function(x, block, "CRD")
    y = function(filters.reshape(x, (-1, *x.shape[-3:])), block, "CRD")
    return filters.reshape(y, (*x.shape[:-3], *y.shape[1:]))


def _grid_sample(
    call: Call, x: ImageNode, grid: ImageNode, mode: int, border: int, corners: bool
) -> ImageNode:
    return filters.grid_sample(
        x, grid, ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[border], corners
    )


def _attention(
    call: Call,
    queries: ImageNode,
    keys: ImageNode,
    values: ImageNode,
    mask: Any,
    dropout: float,
    causal: bool,
    scale: Any,
    **_: Any,
) -> ImageNode:
    if dropout:
        raise UnsupportedError("draws a random mask even for inference; call module.eval() first")
    return filters.attention(queries, keys, values, mask, causal=causal, scale=scale)


def _recurrent(
    layer: Callable[..., list[ImageNode]],
    call: Call,
    x: ImageNode,
    state: Any,
    weights: list[Any],
    *flags: Any,
) -> list[ImageNode]:
    has_biases, depth, dropout, training, is_bidirectional, batch_first = flags
    sides, each = 1 + is_bidirectional, 2 + 2 * has_biases
    states = state if isinstance(state, list) else [state]
    if len(weights) != depth * sides * each or (training and dropout):
        raise UnsupportedError("proj_size is not supported, nor is dropout for inference")
    x, lasts = filters.transpose(x, (1, 0, 2)) if batch_first else x, []
    for level in range(depth):
        x, outputs = filters.dropout(x, dropout) if level and dropout and not call.is_frozen else x, []
        for side, position in enumerate(range(level * sides, (level + 1) * sides)):
            own = weights[position * each : (position + 1) * each]
            own += [_or_filled(None, own[0].shape[:1], 0.0)] * (4 - each)
            firsts = [filters.gather(whole, position) for whole in states]
            y, *last = layer(x, state=firsts if firsts[1:] else firsts[0], reverse=bool(side), weights=own)
            outputs.append(y)
            lasts.append([filters.unsqueeze(node, 0) for node in last])
        x = filters.concat(outputs, 2) if is_bidirectional else outputs[0]
    return [
        filters.transpose(x, (1, 0, 2)) if batch_first else x,
        *(filters.concat(own, 0) for own in zip(*lasts, strict=True)),
    ]


def _roi_align(
    call: Call,
    x: ImageNode,
    rois: ImageNode,
    scale: float,
    height: int,
    width: int,
    samples: int,
    aligned: bool,
) -> ImageNode:
    images = filters.cast(filters.gather(rois, 0, 1), "int64")
    boxes = filters.strided_slice(rois, [1], [None], 1)
    return filters.roi_align(x, boxes, images, (height, width), scale, samples, aligned)


def _deform_conv(
    call: Call,
    x: ImageNode,
    weight: ImageNode,
    offsets: ImageNode,
    mask: ImageNode,
    bias: ImageNode,
    *settings: Any,
) -> ImageNode:
    stride, padding, dilation, (groups, _, masked) = settings[:2], settings[2:4], settings[4:6], settings[6:]
    return filters.deform_conv(
        x,
        offsets,
        None,
        None,
        stride,
        padding,
        dilation,
        groups,
        bias,
        weight=weight,
        mask=mask if masked else None,
    )


CONVERTERS: dict[str, Converter] = {
    **{f"_adaptive_avg_pool{n}d": _batched(n, partial(_adaptive, "mean")) for n in (2, 3)},
    **{f"adaptive_avg_pool{n}d": _batched(n, partial(_adaptive, "mean")) for n in (1, 2, 3)},
    **{f"adaptive_max_pool{n}d": _batched(n, partial(_adaptive, "max")) for n in (2, 3)},
    **{f"avg_pool{n}d": _batched(n, _avg_pool) for n in (2, 3)},
    **{f"max_pool{n}d_with_indices": _batched(n, _max_pool) for n in (2, 3)},
    **{f"upsample_nearest{n}d.vec": partial(_resize, "nearest") for n in (1, 2, 3)},
    **{
        f"upsample_{name}.vec": partial(_resize, "linear")
        for name in ("linear1d", "bilinear2d", "trilinear3d")
    },
    **{
        f"_upsample_bi{mode}2d_aa.vec": partial(_resize, mode, antialias=True) for mode in ("linear", "cubic")
    },
    **dict.fromkeys(("bmm", "matmul", "mm"), _matmul),
    **dict.fromkeys(("grid_sampler_2d", "grid_sampler_3d"), _grid_sample),
    "_native_batch_norm_legit.no_stats": _norm_by_batch,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "addmm": _addmm,
    "convolution": _convolution,
    "einsum": lambda call, equation, values, **_: filters.einsum(equation, *values),
    "gru.input": partial(_recurrent, filters.gru),
    "instance_norm": _instance_norm,
    "linear": _linear,
    "lstm.input": partial(_recurrent, filters.lstm),
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    "pixel_shuffle": partial(_blocks, filters.depth_to_space),
    "pixel_unshuffle": partial(_blocks, filters.space_to_depth),
    "rnn_relu.input": partial(_recurrent, partial(filters.rnn, activation="relu")),
    "rnn_tanh.input": partial(_recurrent, filters.rnn),
    "scaled_dot_product_attention": _attention,
    "torchvision.deform_conv2d": _deform_conv,
    "torchvision.nms": lambda call, boxes, scores, threshold: filters.nms(boxes, scores, threshold),
    "torchvision.roi_align": _roi_align,
    "upsample_bicubic2d.vec": partial(_resize, "cubic"),
}
