"""ONNX's Resize and Upsample."""

from fractions import Fraction
from typing import Any

import numpy as np

from tilery.dsl.errors import GraphError, UnsupportedError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.blocks import Upsample
from tilery.dsl.filters.resizing import (
    COORDINATES,
    ROUNDINGS,
    Rational,
    Resize,
)
from tilery.dsl.filters.scaling import OnnxResize, simplest_fraction
from tilery.dsl.nodes import ImageNode
from tilery.dsl.onnx.call import Call, Operator
from tilery.dsl.onnx.known import Known, Ratio
from tilery.dsl.onnx.lengths import lengths
from tilery.dsl.onnx.scope import declared
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Size

Target = tuple[tuple[Size | None, ...], tuple[Rational | None, ...]]


def _spread(
    call: Call, what: str, axes: tuple[int, ...], values: list[Any], rest: Any = None
) -> tuple[Any, ...]:
    if len(values) != len(axes):
        raise GraphError(f"needs {what} for {len(axes)} axes, and has {len(values)}")
    given = dict(zip(axes, values, strict=True))
    return tuple(given.get(axis, rest) for axis in range(len(call[0].shape)))


def _by_scales(call: Call, axes: tuple[int, ...], scales: list[Any]) -> Target:
    sizes: list[Size | None] = []
    fractions: list[Rational | None] = []
    for axis, scale in enumerate(_spread(call, "scales", axes, scales)):
        if isinstance(scale, Ratio):  # exporters for old opsets divide the wanted size by the present one
            wanted = scale * Ratio(call.shape(0)[axis])
            if wanted.floor() * wanted.denominator == wanted.numerator:
                sizes, fractions = [*sizes, wanted.floor()], [*fractions, None]
                continue
            scale = call.scope.pinned(Known.of(np.array(scale), np.float32), call.title).item()
        if scale is not None and not scale > 0:
            raise GraphError(f"scales must be positive, and are {scales}")
        sizes = [*sizes, None]
        fractions = [*fractions, scale and simplest_fraction(scale)]
    return tuple(sizes), tuple(fractions)


def _by_sizes(call: Call, axes: tuple[int, ...], policy: str) -> Target:
    if policy == "stretch":
        sizes = list(arguments.sizes("sizes", lengths(call, 3)))
        return _spread(call, "sizes", axes, sizes), (None,) * len(call[0].shape)
    present = Known.of(np.array([call.shape(0)[axis] for axis in axes], dtype=object), np.int64)
    old = call.scope.pinned(present, call.title).tolist()
    scale = (min if policy == "not_larger" else max)(map(Fraction, call.integers(3), old))
    products = np.array(old, np.float32) * np.float32(scale)  # as ONNX Runtime rounds them
    return (
        _spread(call, "sizes", axes, [int(n + 0.5) for n in products.tolist()]),
        _spread(call, "sizes", axes, [scale.as_integer_ratio()] * len(axes)),
    )


def _repetition(call: Call, op: Resize) -> Upsample | None:
    """The faster op that gives the same result, if `op` only repeats pixels."""
    if op.coordinates in ("asymmetric", "tf_half_pixel_for_nn"):
        repeats = op.rounding in ("floor", "outward")
    else:
        repeats = "half_pixel" in op.coordinates and op.rounding.startswith("round")
    if op.mode != "nearest" or not repeats:
        return None
    factors, assumed = [], {}
    for axis, (size, scale) in enumerate(zip(op.sizes, op.scales, strict=True)):
        factor: Size = scale[0] if scale else 1
        if scale and scale[1] != 1:
            return None
        if size is not None:
            old = call.shape(0)[axis]
            factor = (
                declared(size) // dims.maximum(declared(old), 1)
                if isinstance(declared(old), int)
                else size // old
            )
            if declared(old * factor) != declared(size):
                return None
            if old * factor != size:
                assumed[old * factor, size] = call.title
        if not isinstance(factor, int) or factor < 1:
            return None
        factors.append(factor)
    # Sizes that are computed could follow an overridden input, and the general op lets them.
    if any(not isinstance(size, int) for _, size in assumed):
        return None
    call.scope.conditions.update(assumed)
    return Upsample(tuple(factors))


def _upsample(call: Call) -> ImageNode:
    mode = call.option("mode", ("nearest", "linear", "bilinear")).removeprefix("bi")
    target = _by_scales(call, arguments.axes_of(call[0], None), call.sizes(1, "scales"))
    op = OnnxResize(*target, mode, "asymmetric", "outward")
    return apply(_repetition(call, op) or op, call[0])


def _resize(call: Call) -> ImageNode:
    if call.opset < 11:
        return _upsample(call)
    axes = arguments.axes_of(call[0], call.attribute("axes", None))
    policy = call.option("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
    scales = call.sizes(2, default=[])
    if bool(scales) == (call.has(3) and 0 not in call.shape(3)):
        raise GraphError("needs either scales or sizes")
    coordinates = call.option("coordinate_transformation_mode", COORDINATES)
    region = ()
    if coordinates == "tf_crop_and_resize":
        ends = [simplest_fraction(end) for end in call.array(1).tolist()]
        pairs = list(zip(ends[: len(axes)], ends[len(axes) :], strict=False))
        region = _spread(call, "roi", axes, pairs, ((0, 1), (1, 1)))
    op = (OnnxResize if scales else Resize)(
        *(_by_scales(call, axes, scales) if scales else _by_sizes(call, axes, policy)),
        call.option("mode", ("nearest", "linear", "cubic")),
        coordinates,
        call.option("nearest_mode", ROUNDINGS),
        bool(call.attribute("antialias", 0)),
        bool(call.attribute("exclude_outside", 0)),
        call.attribute("cubic_coeff_a", -0.75),
        region,
        call.attribute("extrapolation_value", 0.0),
    )
    if op.antialias and op.mode == "nearest":
        raise UnsupportedError("antialias=1 is not supported with mode='nearest'")
    return apply(_repetition(call, op) or op, call[0])


OPERATORS = {
    "Resize": Operator(_resize, "resize upsample", (1, 2, 3)),
    "Upsample": Operator(_upsample, "resize upsample", (1,)),
}
