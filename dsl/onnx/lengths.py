"""Shapes that a model computes from its data, such as the size of a box, as counts."""

from tilery.dsl import filters
from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.composite import number
from tilery.dsl.filters.counting import Check, measured
from tilery.dsl.filters.logic import Cast
from tilery.dsl.filters.reshaping import Concat, Identity
from tilery.dsl.filters.sizes import Sizes
from tilery.dsl.limits import MAX_RANK, require_at_most
from tilery.dsl.nodes import ConstantNode, ImageNode
from tilery.dsl.onnx.call import Call
from tilery.dsl.onnx.intervals import interval_of
from tilery.dsl.onnx.known import Known
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Size


def lengths(call: Call, position: int) -> list[Size]:
    """As `call.sizes`, of an input that is a shape. Each entry that depends on data becomes a count."""
    if isinstance(call.value(position), Known):
        return call.sizes(position)
    entries = _entries(call, filters.cast(call[position], "int64"))
    return [_counted(call, position, entry) if isinstance(entry, ImageNode) else entry for entry in entries]


def _entries(call: Call, vector: ImageNode) -> list[Size | ImageNode]:
    """Exporters join known sizes and computed ones, and the known ones must stay known."""
    if isinstance(vector, ConstantNode):
        return list(vector.value.reshape(-1).tolist())
    op, sources = (vector.filter.op, vector.filter.sources) if vector.filter else (None, ())
    if isinstance(op, Sizes):
        return list(op.values)
    if isinstance(op, Concat | Identity | Cast) and len(vector.shape) == 1 and sources[0].dtype == "int64":
        return [entry for source in sources for entry in _entries(call, source)]
    count = call.fixed(dims.volume(call.scope.open_shape(vector)))
    require_at_most(count, MAX_RANK, "axes")
    return [filters.gather(filters.reshape(vector, [-1]), index) for index in range(count)]


def _counted(call: Call, position: int, value: ImageNode) -> Size:
    most = interval_of(value).above
    if most is None:
        raise UnsupportedError(
            f"the input {call.proto.input[position]!r} must be a constant, follow from shapes or have a "
            "bound, and is computed in each run with none. Clip the values that it comes from"
        )
    # A count is clamped to its bound, which here would change the result.
    is_outside = filters.logical_or(value < 0, value > number(most))
    excess = measured(filters.cast(is_outside, "int64"), most=1)
    refusal = f"{call.title} got a size that is negative, or above the bound that memory is planned for"
    return measured(apply(Check((excess,), refusal), value), most=most)
