"""ONNX operators on boxes, patches and sampled images."""

import math

from tilery.dsl import checks, filters
from tilery.dsl.errors import GraphError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.counting import measured
from tilery.dsl.filters.detection import RoiAlign, Suppression, threshold
from tilery.dsl.filters.sampling import DeformConv
from tilery.dsl.nodes import ImageNode
from tilery.dsl.onnx import layers
from tilery.dsl.onnx.call import Call, Operator
from tilery.dsl.onnx.known import Known
from tilery.dsl.symbolic import dims


def _suppression(call: Call) -> ImageNode:
    most: dims.Size = 0
    if call.has(2):
        is_known = isinstance(call.value(2), Known)
        most = call.sizes(2)[0] if is_known else measured(filters.reshape(call[2], ()), call[0], axis=1)
    op = Suppression(
        None if isinstance(most, int) and most >= 2**31 - 1 else most,
        bool(call.attribute("center_point_box", 0)),
    )
    thresholds = (threshold(call[n] if call.has(n) else default) for n, default in ((3, 0.0), (4, -math.inf)))
    kept = apply(op, call[0], call[1], *thresholds)
    places = filters.nonzero(kept >= 0)
    image_and_class = filters.strided_slice(places, [0], [2], 1)
    return filters.concat([image_and_class, filters.unsqueeze(filters.gather_nd(kept, places), 1)], 1)


def _roi_align(call: Call) -> ImageNode:
    modes = ("half_pixel", "output_half_pixel")[:: 1 if call.opset >= 16 else -1]
    op = RoiAlign(
        arguments.per_axis(
            "the output's size", [call.attribute(f"output_{side}", 1) for side in ("height", "width")], 2
        ),
        call.attribute("spatial_scale", 1.0),
        arguments.per_axis("sampling_ratio", max(call.attribute("sampling_ratio", 0), 0), 1, 0)[0],
        aligned=call.option("coordinate_transformation_mode", modes) == "half_pixel",
        how={"avg": "mean", "max": "max"}[call.option("mode", ("avg", "max"))],
    )
    return apply(op, *call.inputs())


def _grid_sample(call: Call) -> ImageNode:
    mode, border = call.attribute("mode", "linear"), call.attribute("padding_mode", "zeros")
    return filters.grid_sample(call[0], call[1], mode, border, bool(call.attribute("align_corners", 0)))


def _deform_conv(call: Call) -> ImageNode:
    window, groups = layers.sliding(call, 1)
    taps = dims.volume(window.kernel) * len(window.kernel)
    if (
        dims.unify(
            call[2].shape[1], taps * checks.integer("offset_group", call.attribute("offset_group", 1), 1)
        )
        is None
    ):
        raise GraphError(f"offsets of shape {dims.show(call[2].shape)} do not fit offset_group")
    return apply(DeformConv(window, groups, call.has(4)), *(call[n] for n in (0, 1, 2, 4, 3) if call.has(n)))


def _pairs(call: Call, rank: int) -> list[tuple[int, int]]:
    pads = call.attribute("pads", None) or [0] * 2 * rank
    return list(zip(pads[:rank], pads[rank:], strict=True))


def _col2im(call: Call) -> ImageNode:
    dilation, stride = (call.attribute(name, None) or 1 for name in ("dilations", "strides"))
    return filters.fold(
        call[0], call.sizes(1), call.integers(2), dilation, _pairs(call, len(call.sizes(1))), stride
    )


def _max_unpool(call: Call) -> ImageNode:
    x, kernel = call.shape(0), call.attribute("kernel_shape")
    axes = zip(
        x[2:],
        kernel,
        call.attribute("strides", None) or [1] * len(kernel),
        _pairs(call, len(kernel)),
        strict=True,
    )
    shape = (*x[:2], *((size - 1) * stride + width - sum(pad) for size, width, stride, pad in axes))
    shape = tuple(call.sizes(2)) if call.has(2) else shape
    zeros = filters.expand(filters.constant(0.0), [dims.volume(shape)])
    return filters.reshape(filters.scatter(zeros, call[1], call[0]), shape)


OPERATORS = {
    "Col2Im": Operator(_col2im, "fold", (1, 2)),
    "DeformConv": Operator(_deform_conv, "deform_conv"),
    "GridSample": Operator(_grid_sample, "grid_sample"),
    "MaxUnpool": Operator(_max_unpool, "scatter", (2,)),
    "NonMaxSuppression": Operator(_suppression, "nms", (2, 3, 4)),
    "RoiAlign": Operator(_roi_align, "roi_align"),
}
