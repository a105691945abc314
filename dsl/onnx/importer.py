"""The walk over an ONNX graph that turns each of its nodes into filters."""

import graphlib
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto

from tilery.dsl import filters, formats
from tilery.dsl.errors import GraphError, TileryError, UnsupportedError, about
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.sizes import Require
from tilery.dsl.graph import Graph
from tilery.dsl.nodes import ConstantNode, ImageNode, InputNode, Node, ParameterNode
from tilery.dsl.onnx import files, folding, layers, moves, pointwise, quantized, resizes, statistics
from tilery.dsl.onnx.call import Call, Operator, Outputs
from tilery.dsl.onnx.known import Known
from tilery.dsl.onnx.scope import Scope, computed_type
from tilery.dsl.onnx.weights import Weights
from tilery.dsl.symbolic import dims

OPERATORS: dict[str, Operator] = {
    name: operator
    for family in (layers, moves, pointwise, quantized, resizes, statistics)
    for name, operator in family.OPERATORS.items()
}

OPSETS = range(7, 30)
"""A later opset is accepted for operators that the installed onnx package knows to be unchanged."""

_STANDARD = ("", "ai.onnx")


def convert(model: ModelProto) -> Graph:
    graph = model.graph
    tensors: dict[str, TensorProto | onnx.SparseTensorProto] = {t.name: t for t in graph.initializer}
    tensors.update((tensor.values.name, tensor) for tensor in graph.sparse_initializer)
    fed = [info for info in graph.input if info.name not in tensors]
    outputs = [info.name for info in graph.output]
    nodes = _in_order(graph.node, {*tensors, *(info.name for info in fed)}, outputs)
    _refuse_unsupported(nodes)
    scope = Scope(_opset(model))
    weights = Weights(model, nodes, tensors)
    nodes = weights.nodes
    scope.varying = _varying(nodes, {info.name for info in fed})
    scope.only_cast_to_float = _only_cast_to_float(nodes, outputs)
    scope.bfloat16s = {t.name for t in graph.initializer if t.data_type == TensorProto.BFLOAT16}
    scope.bfloat16s.update(i.name for i in fed if i.type.tensor_type.elem_type == TensorProto.BFLOAT16)
    settings = _settings(nodes, scope.varying)

    inputs = tuple(_input(info, scope) for info in fed)
    read = {*outputs, *(name for node in nodes for name in node.input)}
    _add_initializers(scope, weights, [name for name in weights.stored_as if name in read], settings)
    for node in nodes:
        _add(Call(node, scope), settings)

    results = {info.name: _result(info, scope) for info in graph.output}
    if scope.conditions:
        conditions = tuple((*pair, user) for pair, user in scope.conditions.items())
        _guard(results, Require(conditions))
    _name_nodes(scope, results, weights.stored_as)
    made = Graph(*results.values())
    made.declare_inputs(inputs)
    return made


def _opset(model: ModelProto) -> int:
    opset = max(
        (entry.version for entry in model.opset_import if entry.domain in _STANDARD), default=OPSETS[0]
    )
    if not OPSETS[0] <= opset <= max(OPSETS[-1], onnx.defs.onnx_opset_version()):
        raise UnsupportedError(
            f"opset {opset} is not supported, only {OPSETS[0]} to {OPSETS[-1]}; see onnx.version_converter"
        )
    return int(opset)


def _in_order(nodes: Sequence[NodeProto], given: set[str], outputs: list[str]) -> list[NodeProto]:
    """The nodes that the outputs depend on, each after its sources."""
    makers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in given or name in makers:
                raise GraphError(f"the value {name!r} is defined twice")
            makers[name] = number
    sources: dict[int, list[int]] = {}
    waiting = [(name, "the model's output list") for name in outputs]
    while waiting:
        name, reader = waiting.pop()
        if name not in given and name not in makers:
            raise GraphError(f"{reader} reads {name!r}, which nothing defines")
        if name in makers and makers[name] not in sources:
            node = nodes[makers[name]]
            sources[makers[name]] = [makers[source] for source in node.input if source in makers]
            waiting += [(source, f"{node.op_type} {name!r}") for source in node.input if source]
    try:
        order = list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        names = " -> ".join(repr(nodes[number].output[0]) for number in error.args[1])
        raise GraphError(f"the graph has a cycle: {names}") from None
    is_sorted = all(source < number for number in sources for source in sources[number])
    return [nodes[number] for number in (sorted(order) if is_sorted else order)]


def _kind(node: NodeProto) -> str:
    return str(node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}")


def _only_cast_to_float(nodes: list[NodeProto], outputs: list[str]) -> set[str]:
    def is_cast(node: NodeProto) -> bool:
        return node.op_type == "Cast" and any(
            a.name == "to" and a.i == TensorProto.FLOAT for a in node.attribute
        )

    others = {name for node in nodes if not is_cast(node) for name in node.input}
    return {name for node in filter(is_cast, nodes) for name in node.input} - others - {*outputs}


def _refuse_unsupported(nodes: list[NodeProto]) -> None:
    places: dict[str, list[str]] = {}
    for node in nodes:
        if (kind := _kind(node)) not in OPERATORS:
            places.setdefault(kind, []).append(node.output[0])
    if places:
        items = (
            f"{kind} (at {names[0]!r}{f' and {len(names) - 1} more' if names[1:] else ''})"
            for kind, names in sorted(places.items())
        )
        raise UnsupportedError(f"the model has operators that are not supported: {', '.join(items)}")


def _values_read(node: NodeProto) -> Sequence[str]:
    """The inputs whose elements matter, and not just their shape or type."""
    count = {"Shape": 0, "Size": 0, "CastLike": 1}.get(node.op_type)
    return [name for name in node.input[:count] if name]


def _varying(nodes: list[NodeProto], names: set[str]) -> set[str]:
    for node in nodes:
        if names.intersection(_values_read(node)):
            names.update(filter(None, node.output))
    return names


def _settings(nodes: list[NodeProto], varying: set[str]) -> set[str]:
    """The names that are built into filters, with all that they are computed from."""
    names: set[str] = set()
    for node in reversed(nodes):
        built_in = (name for i, name in enumerate(node.input) if i in OPERATORS[_kind(node)].settings)
        names.update(name for name in built_in if name and name not in varying)
        if names.intersection(node.output):
            names.update(_values_read(node))
    return names


def _add_initializers(scope: Scope, weights: Weights, names: list[str], settings: set[str]) -> None:
    shared: dict[str, np.ndarray] = {}  # equal weights need no more memory until they are changed
    for name in names:
        array, stored = weights.array(name), weights.stored_as[name]
        if array.dtype == np.float16:
            scope.halves.add(name)
        if array.dtype not in (np.float32, np.float16) or name in settings:
            scope.values[name] = Known.of(array)
            continue
        if stored not in shared:
            shared[stored] = formats.frozen_array(array, "float32")
        with about(f"initializer {name!r}"):
            parameter = scope.values[name] = ParameterNode(shared[stored], array.shape, handle=name)
        parameter.trainable = weights.trains(name)
        if axes := weights.repeated_axes(name):
            scope.values[name] = _tied_along(parameter, axes)


def _tied_along(copies: ParameterNode, axes: tuple[int, ...]) -> ImageNode:
    """The same values. Each copy gets the sum of all their gradients, and so they train as one."""
    total = filters.reduce_sum(copies, axes, keepdims=True)
    values, constant_total = filters.identity(copies), filters.identity(total)
    values.stop_gradient = constant_total.stop_gradient = True
    return values + (total - constant_total)


def _input(info: onnx.ValueInfoProto, scope: Scope) -> InputNode:
    with about(f"input {info.name!r}"):
        tensor = info.type.tensor_type
        if not info.type.HasField("tensor_type"):
            raise UnsupportedError(
                f"only tensors are supported, and this is a {info.type.WhichOneof('value')}"
            )
        if not tensor.HasField("shape"):
            raise UnsupportedError("has no declared rank; give it a shape, whose sizes may all be open")
        dtype = files.numpy_type(tensor.elem_type)
        sizes = [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in tensor.shape.dim
        ]
        node = InputNode(info.name, sizes, computed_type(dtype))
    if dtype == np.float16:
        node.format = "float16"
        scope.halves.add(info.name)
    scope.values[info.name] = node
    return node


@contextmanager
def _blaming(call: Call) -> Iterator[None]:
    """Errors name the ONNX node. NumPy's and Python's own come from values that make no sense."""
    try:
        yield
    except TileryError as error:
        error.subject = call.title
        raise
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        raise GraphError(f"{call.title} is malformed: {error}") from error


def _check_schema(call: Call) -> None:
    node = call.proto
    if not onnx.defs.has(node.op_type):  # one of the retired operators
        return
    try:
        schema = onnx.defs.get_schema(node.op_type, call.opset)
    except onnx.defs.SchemaError:
        raise GraphError(f"does not exist in opset {call.opset}") from None
    if schema.since_version > OPSETS[-1]:
        raise UnsupportedError(
            f"changed in opset {schema.since_version}, and {OPSETS[-1]} is the last supported"
        )
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise GraphError(f"cannot take {len(node.input)} inputs in opset {call.opset}")
    for attribute in node.attribute:
        if attribute.name not in schema.attributes:
            raise UnsupportedError(f"the attribute {attribute.name!r} is not supported in opset {call.opset}")
        if attribute.type != int(schema.attributes[attribute.name].type):  # type: ignore[call-overload]
            raise GraphError(f"the attribute {attribute.name!r} has the wrong type")


def _add(call: Call, settings: set[str]) -> None:
    node, scope = call.proto, call.scope
    with _blaming(call):
        _check_schema(call)
        is_known = all(isinstance(scope.values[name], Known) for name in node.input if name)
        outputs = folding.fold(call) if is_known else None
        if outputs is None:
            outputs = _listed(OPERATORS[_kind(node)].convert(call))
            if is_known and settings.intersection(node.output) and all(map(_is_small_node, outputs)):
                outputs = folding.evaluate(call)
        if call.unread:
            raise UnsupportedError(f"the attribute {min(call.unread)!r} is not supported")
        values = _listed(outputs)
        if any(node.output[len(values) :]):
            raise GraphError(f"has {len(node.output)} outputs, and gives only {len(values)}")
    for name, value in zip(node.output, values, strict=False):
        scope.values[name] = value
        if isinstance(value, Known):
            is_half = value.dtype == np.float16
        else:
            inherits = not node.op_type.startswith("Cast") and bool(scope.halves.intersection(node.input))
            is_half = value.format == "float16" or (inherits and value.dtype == "float32")
        if is_half:
            scope.halves.add(name)
        if value.dtype == np.float32 and pointwise.gives_bfloat16(call):
            scope.bfloat16s.add(name)


def _listed(outputs: Outputs) -> Sequence[ImageNode | Known]:
    return [outputs] if isinstance(outputs, ImageNode | Known) else outputs


def _is_small_node(value: ImageNode | Known) -> bool:
    return isinstance(value, ImageNode) and dims.below(dims.volume(value.shape), folding.FOLD_LIMIT)


def _result(info: onnx.ValueInfoProto, scope: Scope) -> ImageNode:
    with about(f"output {info.name!r}"):
        node = scope.node(info.name)
    if isinstance(node, ConstantNode):
        node = filters.identity(node)
    if node.filter and node.dtype == "float32" and info.type.tensor_type.elem_type == TensorProto.FLOAT16:
        node.format = "float16"
    return node


def _guard(results: dict[str, ImageNode], condition: Require) -> None:
    """Put the condition on a result, where no pruning can remove it."""
    for name, node in results.items():
        if node.filter:
            results[name] = apply(condition, node)
            results[name].format = node.format
            return


def _name_nodes(scope: Scope, results: dict[str, ImageNode], initializers: Container[str]) -> None:
    named: set[Node] = set()
    computed = {name: value for name, value in scope.values.items() if name not in initializers}
    for name, node in {**computed, **scope.nodes, **results}.items():
        if isinstance(node, Known) or node in named:
            continue
        named.add(node)
        if node.filter:
            node.filter.name, node.filter.named = name, True
        elif isinstance(node, ConstantNode):
            node.handle = name
