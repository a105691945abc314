"""ONNX operators that sort, select or scatter, or whose results follow from positions."""

from collections.abc import Callable

from tilery.dsl import filters
from tilery.dsl.filters import arguments
from tilery.dsl.filters.composite import counting, number
from tilery.dsl.filters.counting import measured
from tilery.dsl.nodes import ImageNode
from tilery.dsl.onnx import files
from tilery.dsl.onnx.call import Call, Operator, Outputs
from tilery.dsl.onnx.known import Known
from tilery.dsl.onnx.scope import computed_type
from tilery.dsl.symbolic import dims

_REDUCTIONS = {"none": "replace", "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _scattered(call: Call, scatter: Callable[[ImageNode, ImageNode, str], ImageNode]) -> ImageNode:
    how = call.option("reduction", [*_REDUCTIONS, "mean"])
    if how != "mean":
        return scatter(call[0], call[2], _REDUCTIONS[how])
    one = filters.cast(filters.constant(1), call[0].dtype)
    total, counts = scatter(call[0], call[2], "sum"), scatter(filters.expand(one, call.shape(0)), one, "sum")
    return (total if total.dtype == "float32" else total - total % counts) / counts  # integers round down


def _scatter_nd(call: Call) -> ImageNode:
    return _scattered(call, lambda x, new, how: filters.scatter_nd(x, call[1], new, how))


def _scatter_elements(call: Call) -> ImageNode:
    axis = call.attribute("axis", 0)
    return _scattered(call, lambda x, new, how: filters.scatter_elements(x, call[1], new, axis, how))


def _top_k(call: Call) -> Outputs:
    axis = arguments.axis_of(call[0], call.attribute("axis", -1))
    call.ignore("sorted")
    if call.has(1) and not isinstance(call.value(1), Known):
        k = measured(filters.reshape(call[1], ()), call[0], axis=axis)
    else:
        k = call.sizes(1)[0] if call.has(1) else call.attribute("k")
    return filters.top_k(call[0], k, axis, bool(call.attribute("largest", 1)))


def _scan(function: Callable[..., ImageNode]) -> Operator:
    def convert(call: Call) -> ImageNode:
        flags = {name: bool(call.attribute(name, 0)) for name in ("reverse", "exclusive")}
        return function(call[0], call.integers(1)[0], **flags)

    return Operator(convert, function.__name__, (1,))


def _triangle(call: Call) -> ImageNode:
    diagonal = filters.reshape(call[1], ()) if call.has(1) else 0
    return (filters.triu if call.attribute("upper", 1) else filters.tril)(call[0], diagonal)


def _one_hot(call: Call) -> ImageNode:
    depth = call.sizes(1)[0]
    indices = filters.cast(call[0], "int64")
    indices = indices if call.opset >= 11 else filters.where(indices < 0, 2**62, indices)
    ones = filters.one_hot(
        indices, depth if isinstance(depth, dims.Dim) else int(depth), call.attribute("axis", -1)
    )
    return filters.where(ones > 0, filters.gather(call[2], 1), filters.gather(call[2], 0))


def _hardmax(call: Call) -> ImageNode:
    x, shape, flattens = call[0], call.shape(0), call.opset < 13
    axis = arguments.axis_of(x, call.attribute("axis", 1 if flattens else -1))
    rows = filters.flatten(x, axis) if flattens else x
    size = dims.volume(shape[axis:]) if flattens else shape[axis]
    return filters.reshape(filters.one_hot(filters.argmax(rows, axis), size, axis), shape)


def _eye(call: Call) -> ImageNode:
    shape, element = call.shape(0), call.attribute("dtype", None)
    dtype = call.scope.type_of(call.proto.input[0]) if element is None else files.numpy_type(element)
    is_one = filters.equal(counting(shape, 1) - counting(shape, 0), call.attribute("k", 0))
    return filters.cast(is_one, computed_type(dtype))


def _reverse_sequence(call: Call) -> ImageNode:
    shape, time, batch = call.shape(0), call.attribute("time_axis", 0), call.attribute("batch_axis", 1)
    steps = counting(shape, time)
    lengths = filters.reshape(call[1], [-1 if axis == batch else 1 for axis in range(len(shape))])
    places = filters.where(steps < lengths, lengths - 1 - steps, steps)
    return filters.gather_elements(call[0], filters.expand(places, shape), time)


def _tensor_scatter(call: Call) -> ImageNode:
    shape, axis = call.shape(1), arguments.axis_of(call[0], call.attribute("axis", -2))
    places = counting(shape, axis)
    if call.has(2):
        places += filters.reshape(call[2], [-1, *[1] * (len(shape) - 1)])
    if call.option("mode", ("linear", "circular")) == "circular":
        places %= number(call.shape(0)[axis])
    return filters.scatter_elements(call[0], filters.expand(places, shape), call[1], axis)


def _nonzero(call: Call) -> ImageNode:
    return filters.transpose(call.scope.once("NonZero", call[0], filters.nonzero))


def _compress(call: Call) -> ImageNode:
    return filters.compress(call[0], call[1], call.attribute("axis", None))


OPERATORS = {
    "Compress": Operator(_compress, "compress"),
    "CumProd": _scan(filters.cumprod),
    "CumSum": _scan(filters.cumsum),
    "Einsum": Operator(lambda call: filters.einsum(call.attribute("equation"), *call.inputs()), "einsum"),
    "EyeLike": Operator(_eye, "equal"),
    "GatherElements": Operator(
        lambda call: filters.gather_elements(call[0], call[1], call.attribute("axis", 0)), "gather_elements"
    ),
    "GatherND": Operator(
        lambda call: filters.gather_nd(call[0], call[1], call.attribute("batch_dims", 0)), "gather_nd"
    ),
    "Hardmax": Operator(_hardmax, "argmax one_hot"),
    "LogCumSumExp": Operator(
        lambda call: filters.log_cumsum_exp(call[0], call.attribute("axis", 0)), "log_cumsum_exp"
    ),
    "NonZero": Operator(_nonzero, "nonzero"),
    "OneHot": Operator(_one_hot, "one_hot", (1,)),
    "ReverseSequence": Operator(_reverse_sequence, "gather_elements"),
    "Scatter": Operator(_scatter_elements, "scatter_elements"),
    "ScatterElements": Operator(_scatter_elements, "scatter_elements"),
    "ScatterND": Operator(_scatter_nd, "scatter_nd"),
    "TensorScatter": Operator(_tensor_scatter, "scatter_elements"),
    "TopK": Operator(_top_k, "top_k", (1,)),
    "Trilu": Operator(_triangle, "tril triu"),
    "Unique": Operator(
        lambda call: filters.unique(
            call[0], call.attribute("axis", None), sorted=bool(call.attribute("sorted", 1))
        ),
        "unique",
    ),
}
