"""Which converter takes a node: a user's, Tilery's, or ONNX's own definition."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from onnx import NodeProto, TensorProto

from tilery.dsl import filters
from tilery.dsl.errors import DTypeError, UnsupportedError
from tilery.dsl.nodes import ImageNode
from tilery.dsl.onnx import (
    control,
    files,
    indices,
    layers,
    moves,
    pointwise,
    quantized,
    regions,
    resizes,
    sequence_layers,
    sequences,
    statistics,
    subgraphs,
)
from tilery.dsl.onnx.call import Call, Operator, Outputs
from tilery.dsl.onnx.registry import SUPPLIED

_FAMILIES = (
    control,
    indices,
    layers,
    moves,
    pointwise,
    quantized,
    regions,
    resizes,
    sequence_layers,
    sequences,
    statistics,
)
OPERATORS: dict[str, Operator] = {
    name: operator for family in _FAMILIES for name, operator in family.OPERATORS.items()
}
STANDARD = ("", "ai.onnx")
MOST_NAMED = 3


def kind_of(node: NodeProto) -> str:
    return str(node.op_type if node.domain in STANDARD else f"{node.domain}.{node.op_type}")


def operator_for(node: NodeProto, opset: int) -> Operator | None:
    kind = kind_of(node)
    if kind in SUPPLIED:
        return Operator(partial(_supplied, SUPPLIED[kind]), "")
    if kind in OPERATORS:
        return OPERATORS[kind]
    return Operator(subgraphs.by_function, "") if subgraphs.has_function(node, opset) else None


def _supplied(function: Callable[..., Any], call: Call) -> Outputs:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        if isinstance(value, TensorProto):
            return files.array_of(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    inputs = [call[n] if call.has(n) else None for n in range(len(call.proto.input))]
    made = function(*inputs, **{name: plain(call.attribute(name)) for name in sorted(call.unread)})
    nodes = list(made) if isinstance(made, list | tuple) else [made]
    if not all(isinstance(node, ImageNode) for node in nodes):
        raise DTypeError(f"its function must return nodes, and gave {made!r}")
    return [filters.identity(node) if any(node is given for given in inputs) else node for node in nodes]


def refuse_unsupported(nodes: Sequence[NodeProto], opset: int) -> None:
    """One error for all that a model has."""
    places: dict[str, list[str]] = {}
    for node in subgraphs.with_inner(nodes):
        if operator_for(node, opset) is None:
            places.setdefault(kind_of(node), []).append(next(filter(None, node.output), node.name))
    if not places:
        return

    def described(kind: str, names: list[str]) -> str:
        more = f" and {len(names) - MOST_NAMED} more" if names[MOST_NAMED:] else ""
        return f"{kind} (at {', '.join(map(repr, names[:MOST_NAMED]))}{more})"

    first = next(
        node for node in nodes if any(operator_for(n, opset) is None for n in subgraphs.with_inner([node]))
    )
    listed = ", ".join(described(*item) for item in sorted(places.items()))
    raise UnsupportedError(
        f"the model has operators that are not supported: {listed}. "
        f"Supply each with @ty.onnx_operator, or cut the graph before them, as in "
        f"from_onnx(model, outputs={list(first.input[:1])})"
    )
