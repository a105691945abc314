"""ONNX's sequences, which exist only at import: their lengths and positions must follow from shapes."""

import numpy as np

from tilery.dsl import filters
from tilery.dsl.errors import GraphError
from tilery.dsl.filters import arguments
from tilery.dsl.nodes import ImageNode
from tilery.dsl.onnx.call import Call, Operator
from tilery.dsl.onnx.known import Known
from tilery.dsl.onnx.scope import TensorSequence


def _items(call: Call) -> list[ImageNode | Known]:
    if not isinstance(sequence := call.scope.values[call.proto.input[0]], TensorSequence):
        raise GraphError("needs a sequence, and got a tensor")
    return list(sequence.items)


def _position(call: Call, number: int, room: int, default: int) -> int:
    length = len(_items(call))
    at = int(call.array(number).item()) if call.has(number) else default
    if not -length <= at < length + room:
        raise GraphError(f"a sequence of {length} has no position {at}")
    return at + length * (at < 0)


def _empty(call: Call) -> TensorSequence:
    call.ignore("dtype")
    return TensorSequence(())


def _insert(call: Call) -> TensorSequence:
    items = _items(call)
    items.insert(_position(call, 2, 1, len(items)), call.value(1))
    return TensorSequence(tuple(items))


def _erase(call: Call) -> TensorSequence:
    items = _items(call)
    del items[_position(call, 1, 0, -1)]
    return TensorSequence(tuple(items))


def _split(call: Call) -> TensorSequence:
    axis, keeps = arguments.axis_of(call[0], call.attribute("axis", 0)), call.attribute("keepdims", 1)
    if call.has(1) and call.shape(1):
        return TensorSequence(tuple(filters.split(call[0], call.sizes(1), axis)))
    size, each = call.shape(0)[axis], call.sizes(1)[0] if call.has(1) else 1
    count = call.fixed((size + each - 1) // each)
    pieces = filters.split(call[0], [*[each] * (count - 1), size - each * (count - 1)], axis) if count else []
    return TensorSequence(
        tuple(piece if keeps or call.has(1) else filters.squeeze(piece, axis) for piece in pieces)
    )


def _concat(call: Call) -> ImageNode | Known:
    items, axis, stacks = _items(call), call.attribute("axis"), call.attribute("new_axis", 0)
    known = [item for item in items if isinstance(item, Known)]
    if known and len(known) == len(items):
        return Known.of(
            (np.stack if stacks else np.concatenate)([item.array for item in known], axis), known[0].dtype
        )
    nodes = map(call.scope.node_of, items)
    return filters.concat([filters.unsqueeze(node, axis) if stacks else node for node in nodes], axis)


OPERATORS = {
    "ConcatFromSequence": Operator(_concat, "concat"),
    "OptionalGetElement": Operator(lambda call: filters.identity(call[0]), "identity"),
    "OptionalHasElement": Operator(lambda call: Known.of(call.has(0)), ""),
    "SequenceAt": Operator(lambda call: _items(call)[_position(call, 1, 0, 0)], "", (1,)),
    "SequenceConstruct": Operator(
        lambda call: TensorSequence(tuple(map(call.value, range(len(call.proto.input))))), ""
    ),
    "SequenceEmpty": Operator(_empty, ""),
    "SequenceErase": Operator(_erase, "", (1,)),
    "SequenceInsert": Operator(_insert, "", (2,)),
    "SequenceLength": Operator(lambda call: Known.of(len(_items(call)), np.int64), ""),
    "SplitToSequence": Operator(_split, "split", (1,)),
}
