"""ONNX operators that make, move or measure tensors."""

from typing import Any

import numpy as np

from tilery.dsl import filters
from tilery.dsl.errors import GraphError, UnsupportedError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.composite import number
from tilery.dsl.filters.counting import measured
from tilery.dsl.filters.padding import Pad
from tilery.dsl.filters.reshaping import Flatten
from tilery.dsl.filters.sizes import Count
from tilery.dsl.nodes import ImageNode
from tilery.dsl.onnx import files
from tilery.dsl.onnx.call import Call, Operator, Outputs
from tilery.dsl.onnx.known import Known, Ratio
from tilery.dsl.onnx.lengths import lengths
from tilery.dsl.onnx.scope import declared
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Size

_ENDLESS = 2**63 - 2
"""Exporters write an open end of a slice as about the largest or smallest int64."""


def _constant(call: Call) -> Known:
    for name in ("value", "sparse_value"):
        if (tensor := call.attribute(name, None)) is not None:
            return Known.of(files.array_of(tensor))
    for name in ("value_float", "value_floats", "value_int", "value_ints"):
        if (value := call.attribute(name, None)) is not None:
            return Known.of(value, np.float32 if "float" in name else np.int64)
    raise UnsupportedError(f"needs a numeric value, and has {', '.join(call.unread) or 'none'}")


def _filled(call: Call) -> ImageNode:
    value = call.attribute("value", None)
    array = np.zeros((), np.float32) if value is None else files.array_of(value).reshape(())
    return filters.expand(call.scope.node_of(Known.of(array)), lengths(call, 0))


def _range(call: Call) -> ImageNode:
    call.ignore("stash_type")
    start, limit, step = (Ratio.of(call.sizes(position)[0]) for position in range(3))
    if call.known(0).dtype == np.float32:  # 7 / 0.7 is a hair above 10, and so gives 11 values
        start, limit, step = start.as_float32(), limit.as_float32(), step.as_float32()
    count = apply(Count(-((start - limit) / step).reduced().floor()))
    return filters.cast(count, call[0].dtype) * call[2] + call[0]


def _shape(call: Call) -> Known:
    sizes = call.shape(0)[call.attribute("start", 0) : call.attribute("end", None)]
    return Known.of(np.array(sizes, dtype=object), np.int64)


def _dropout(call: Call) -> Outputs:
    seed = call.attribute("seed", None)
    rate = call.number(1) if call.has(1) else call.attribute("ratio", 0.5)
    if call.has(2) and call.array(2).item() and rate != 0:
        raise UnsupportedError("training_mode is not supported: its random mask cannot be reproduced")
    y = (
        filters.identity(call[0])
        if rate is None or rate >= 1
        else filters.dropout(call[0], rate, seed=seed and seed % 2**32)
    )
    if not call.wants(1):
        return y
    return y, filters.expand(filters.constant(True if call.opset >= 10 else 1.0), call.shape(0))


def _reshape(call: Call) -> ImageNode:
    literal = call.attribute("allowzero", 0)
    return filters.reshape(call[0], [None if size == 0 and not literal else size for size in call.sizes(1)])


def _flatten(call: Call) -> ImageNode:
    rank, axis = len(call[0].shape), call.attribute("axis", 1)
    first = rank if axis == rank else arguments.axis_of(call[0], axis)
    return apply(Flatten((first, rank - first)), call[0])


def _squeeze(call: Call) -> ImageNode:
    axes = call.integers(1, "axes")
    if not axes:  # which sizes are 1 decides the rank
        axes = [axis for axis, size in enumerate(call.shape(0)) if declared(size) == 1]
        for axis, size in enumerate(call.shape(0)):  # and one that is open is taken not to be
            if isinstance(size, dims.Dim):
                is_one = 1 - dims.minimum(dims.maximum(size - 1, 1 - size), 1)
                call.scope.conditions.setdefault((is_one, int(axis in axes)), call.title)
    return filters.squeeze(call[0], axes)


def slice_bounds(call: Call) -> tuple[list[Any], list[Any], list[int], list[int]]:
    """Starts, stops, axes and steps, as Python's slices take them."""
    count = call.fixed(dims.volume(call.shape(1))) if call.has(1) else len(call.attribute("starts"))
    axes, steps = call.integers(3, "axes", list(range(count))), call.integers(4, default=[1] * count)

    def bounds(position: int, attribute: str) -> list[Any]:
        if not call.has(position) or isinstance(call.value(position), Known) or min(steps, default=1) < 0:
            return call.sizes(position, attribute)
        found = []
        for i, axis in enumerate(arguments.axes_of(call[0], axes)):
            at = filters.cast(filters.gather(call[position], i), "int64")
            found.append(
                measured(filters.where(at < 0, at + number(call.shape(0)[axis]), at), call[0], axis=axis)
            )
        return found

    starts, stops = bounds(1, "starts"), bounds(2, "ends")
    for i, step in enumerate(steps):
        far = _ENDLESS if step > 0 else -_ENDLESS
        if isinstance(stops[i], int) and stops[i] / far >= 1:
            stops[i] = None
        if step < 0 and dims.below(starts[i], -1):  # ONNX moves it to the front, where Python gives nothing
            starts[i] = dims.maximum(starts[i], -call.shape(0)[axes[i]])
    return starts, stops, axes, steps


def _split(call: Call) -> list[ImageNode]:
    count = call.attribute("num_outputs", len(call.proto.output))
    return filters.split(call[0], call.sizes(1, "split", None) or count, call.attribute("axis", 0))


def _pad(call: Call) -> ImageNode:
    x, amounts = call[0], arguments.sizes("pads", call.sizes(1, "pads"), None)
    axes = arguments.axes_of(x, call.integers(3))
    if len(amounts) != 2 * len(axes):
        raise GraphError(f"needs two pads for each of {len(axes)} axes, and has {len(amounts)}")
    pairs = {axis: (amounts[i], amounts[i + len(axes)]) for i, axis in enumerate(axes)}
    pads = tuple(pairs.get(axis, (0, 0)) for axis in range(len(x.shape)))
    mode = call.option("mode", ("constant", "reflect", "edge", "wrap"))
    if call.has(2) and mode == "constant" and call.number(2) is None and 0 not in call.shape(2):
        inside = apply(Pad(pads, mode), filters.expand(filters.constant(True), call.shape(0)))
        return filters.where(inside, apply(Pad(pads, mode), x), filters.reshape(call[2], ()))
    value = call.number(2) if call.has(2) else call.attribute("value", 0.0)
    return apply(Pad(pads, mode, value or 0.0), x)


def _crop(call: Call) -> ImageNode:
    left, top, right, bottom = call.attribute("border")
    stops: list[Size | None] = [-bottom or None, -right or None]
    if scale := call.attribute("scale", None):
        stops = [top + scale[0], left + scale[1]]
    return filters.strided_slice(call[0], [top, left], stops, axes=[2, 3])


def _blocks(call: Call) -> tuple[ImageNode, int, str]:
    return call[0], call.attribute("blocksize"), call.option("mode", ("DCR", "CRD"))


OPERATORS = {
    "Concat": Operator(lambda call: filters.concat(call.inputs(), call.attribute("axis")), "concat"),
    "Constant": Operator(_constant, "constant"),
    "ConstantOfShape": Operator(_filled, "expand", (0,)),
    "Crop": Operator(_crop, "strided_slice"),
    "DepthToSpace": Operator(lambda call: filters.depth_to_space(*_blocks(call)), "depth_to_space"),
    "Dropout": Operator(_dropout, "dropout", (1, 2)),
    "Expand": Operator(lambda call: filters.expand(call[0], call.sizes(1)), "expand", (1,)),
    "Flatten": Operator(_flatten, "flatten"),
    "Gather": Operator(lambda call: filters.gather(call[0], call[1], call.attribute("axis", 0)), "gather"),
    "Identity": Operator(lambda call: filters.identity(call[0]), "identity"),
    "Pad": Operator(_pad, "pad", (1, 2, 3)),
    "Range": Operator(_range, "", (0, 1, 2)),
    "Reshape": Operator(_reshape, "reshape", (1,)),
    "Shape": Operator(_shape, ""),
    "Size": Operator(lambda call: Known.of(np.array(dims.volume(call.shape(0)), dtype=object), np.int64), ""),
    "Slice": Operator(
        lambda call: filters.strided_slice(call[0], *slice_bounds(call)), "strided_slice", (1, 2, 3, 4)
    ),
    "SpaceToDepth": Operator(lambda call: filters.space_to_depth(*_blocks(call)), "space_to_depth"),
    "Split": Operator(_split, "split", (1,)),
    "Squeeze": Operator(_squeeze, "squeeze", (1,)),
    "Tile": Operator(lambda call: filters.tile(call[0], call.sizes(1)), "tile", (1,)),
    "Transpose": Operator(lambda call: filters.transpose(call[0], call.attribute("perm", None)), "transpose"),
    "Unsqueeze": Operator(
        lambda call: filters.unsqueeze(call[0], call.integers(1, "axes")), "unsqueeze", (1,)
    ),
}
