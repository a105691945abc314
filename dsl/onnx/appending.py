"""A loop's carried values that only grow at their end, as a list does. They are rows in all but name."""

from onnx import GraphProto, NodeProto

from tilery.dsl import filters
from tilery.dsl.nodes import ImageNode
from tilery.dsl.onnx.registry import SUPPLIED


def appending_axis(body: GraphProto, position: int, element: int) -> int | None:
    """The axis on which a turn appends to a carried value, if it does nothing else with it.

    Args:
        position: Among the carried values, of which the condition is the first.
        element: The value's ONNX type. Exporters cast it to that again.
    """
    name, axis = body.input[position + 1].name, None
    results = [info.name for info in body.output]
    for _ in range(len(body.node) + 1):
        readers = [node for node in body.node for source in node.input if source == name]
        if not readers and results.count(name) == 1 and results[position : position + 1] == [name]:
            return axis
        if len(readers) != 1 or name in results or readers[0].input[0] != name or not readers[0].output:
            return None
        (node,) = readers
        if node.domain or node.op_type in SUPPLIED:
            return None
        if node.op_type == "Concat" and axis is None:
            axis = _attribute(node, "axis")
        elif not _passes_on(node, element):
            return None
        name = node.output[0]
    return None


def _attribute(node: NodeProto, name: str) -> int | None:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), None)


def _passes_on(node: NodeProto, element: int) -> bool:
    is_same_type = node.op_type == "Cast" and _attribute(node, "to") == element
    return node.op_type == "Identity" or is_same_type


def joined(rows: ImageNode, axis: int) -> ImageNode:
    """The entries of the first axis, one after another along `axis` of each."""
    order = list(range(1, len(rows.shape)))
    order.insert(axis, 0)
    return filters.flatten(filters.transpose(rows, order) if axis else rows, axis, axis + 1)
