"""Graphs within a node: the branches and bodies of control flow, and the functions that define operators."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto

from tilery.dsl.errors import GraphError, UnsupportedError
from tilery.dsl.onnx.call import Call
from tilery.dsl.onnx.known import Known
from tilery.dsl.onnx.scope import TensorSequence, Value

CAPTURED = "tilery.captured"
"""An attribute that says what a node's graphs call its last inputs."""


def graphs_of(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def with_inner(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in graphs_of(node):
            yield from with_inner(graph.node)


def captured_by(node: NodeProto) -> list[str]:
    return [name.decode() for a in node.attribute if a.name == CAPTURED for name in a.strings]


def with_captures(node: NodeProto) -> NodeProto:
    """The node with whatever its graphs read from outside as further inputs, so that it hides no edge."""
    if not graphs_of(node):
        return node
    node, free = copy.deepcopy(node), dict[str, None]()
    for graph in graphs_of(node):
        own = {"", *(value.name for value in (*graph.input, *graph.initializer))}
        own.update(name for inner in graph.node for name in inner.output)
        for inner in graph.node:
            inner.CopyFrom(with_captures(inner))
        read = (
            *(name for inner in graph.node for name in inner.input),
            *(info.name for info in graph.output),
        )
        free.update((name, None) for name in read if name not in own)
    node.input.extend(free)
    node.attribute.add(name=CAPTURED, type=AttributeProto.STRINGS, strings=[name.encode() for name in free])
    return node


def run_graph(call: Call, graph: GraphProto, inputs: Sequence[Value] = ()) -> list[Value]:
    """Import one of the node's graphs, once more, for these inputs."""
    if len(inputs) != len(graph.input):
        raise GraphError(
            f"its graph {graph.name!r} takes {len(graph.input)} inputs, and is given {len(inputs)}"
        )
    prefix, outer = call.scope.new_prefix(call.output_name), captured_by(call.proto)
    names = dict(zip(outer, call.proto.input[len(call.proto.input) - len(outer) :], strict=True))
    for info, value in zip(graph.input, inputs, strict=True):
        names[info.name] = prefix + info.name
        call.scope.values[names[info.name]] = value
        call.scope.varying.update([] if isinstance(value, Known) else [names[info.name]])
    constants = [onnx.helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer]
    return _inlined(call, [*constants, *graph.node], names, prefix, [info.name for info in graph.output])


def _inlined(
    call: Call, nodes: Sequence[NodeProto], given: Mapping[str, str], prefix: str, outputs: Sequence[str]
) -> list[Value]:
    names = {**given, **{name: prefix + name for node in nodes for name in node.output}, "": ""}
    renamed = list(map(copy.deepcopy, nodes))
    for node in renamed:
        node.input[:] = [names.get(name, prefix + name) for name in node.input]
        node.output[:] = [names[name] for name in node.output]
    results = [names.get(name, prefix + name) for name in outputs]
    call.scope.import_nodes(renamed, results)
    return [call.scope.values[name] for name in results]


def has_function(node: NodeProto, opset: int) -> bool:
    """Whether ONNX defines the operator in terms of others."""
    if not onnx.defs.has(str(node.op_type), opset, str(node.domain)):  # a damaged name comes as bytes
        return False
    schema: Any = onnx.defs.get_schema(node.op_type, opset, node.domain)
    return bool(schema.has_function or schema.has_context_dependent_function)


def by_function(call: Call) -> list[Value]:
    """The node's results, by ONNX's own definition of its operator."""
    node, scope = call.proto, call.scope
    schema: Any = onnx.defs.get_schema(node.op_type, call.opset, node.domain)
    if schema.has_context_dependent_function:
        types = [_type_of(call, position).SerializeToString() for position in range(len(node.input))]
        version = _version(schema.context_dependent_function_opset_versions, call.opset)
        text = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    else:
        text = schema.get_function_with_opset_version(_version(schema.function_opset_versions, call.opset))
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise UnsupportedError("ONNX gives no definition for these attributes and inputs")
    attributes = {
        name: own.default_value for name, own in schema.attributes.items() if own.default_value.type
    }
    attributes |= {attribute.name: attribute for attribute in node.attribute}
    for inner in with_inner(function.node):
        for attribute in [attribute for attribute in inner.attribute if attribute.ref_attr_name]:
            name, wanted = attribute.name, attributes.get(attribute.ref_attr_name)
            inner.attribute.remove(attribute)
            if wanted is not None:
                inner.attribute.append(wanted)
                inner.attribute[-1].name = name
    call.ignore(*attributes)
    given = dict.fromkeys(function.input, "") | dict(zip(function.input, node.input, strict=False))
    wanted_outputs = [name for position, name in enumerate(function.output) if call.wants(position)]
    scope.opset = next((entry.version for entry in function.opset_import if not entry.domain), call.opset)
    try:
        nodes = list(map(with_captures, function.node))
        values = iter(_inlined(call, nodes, given, scope.new_prefix(call.output_name), wanted_outputs))
    finally:
        scope.opset = call.opset
    return [next(values) if name else TensorSequence(()) for name in node.output]


def _version(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(call: Call, position: int) -> onnx.TypeProto:
    if not call.has(position):
        return onnx.TypeProto()
    name, value = call.proto.input[position], call.value(position)
    element = onnx.helper.np_dtype_to_tensor_dtype(call.scope.type_of(name))
    shape = value.array.shape if isinstance(value, Known) else value.shape
    return onnx.helper.make_tensor_type_proto(
        TensorProto.BFLOAT16 if name in call.scope.bfloat16s else element,
        [size if isinstance(size, int) else None for size in shape],
    )
