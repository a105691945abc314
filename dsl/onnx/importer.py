"""The walk over an ONNX graph that turns each of its nodes into filters."""

import contextlib
import graphlib
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto

from tilery.dsl import filters, formats
from tilery.dsl.errors import (
    GraphError,
    ShapeError,
    TileryError,
    UnknownNameError,
    UnsupportedError,
    about,
    warn,
)
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.sizes import Require
from tilery.dsl.graph import Graph
from tilery.dsl.nodes import ConstantNode, ImageNode, InputNode, Node, ParameterNode
from tilery.dsl.onnx import files, folding, pointwise, subgraphs
from tilery.dsl.onnx.call import Call, Outputs
from tilery.dsl.onnx.known import Known
from tilery.dsl.onnx.operators import STANDARD, kind_of, operator_for, refuse_unsupported
from tilery.dsl.onnx.registry import SUPPLIED
from tilery.dsl.onnx.scope import Scope, TensorSequence, Value, computed_type
from tilery.dsl.onnx.weights import Weights
from tilery.dsl.symbolic import dims

LAST_OPSET = 29
"""A later one is accepted for operators that the installed onnx package knows to be unchanged."""
MOST_RETRIES = 8
"""Of the guesses at branches, so many are reversed in turn. Each costs a whole import."""
_WIDENING = {("Cast", 0), ("CastLike", 0), ("DequantizeLinear", 0), ("DequantizeLinear", 2)}

Shapes = Mapping[str, tuple[int | None, ...]]


def convert(model: ModelProto, shapes: Shapes | None = None, outputs: Sequence[str] | None = None) -> Graph:
    """If the import fails after guessing at branches, it is tried again with each guess reversed."""
    opset = files.opset_of(model)
    if not files.FIRST_OPSET <= opset <= max(LAST_OPSET, onnx.defs.onnx_opset_version()):
        raise UnsupportedError(
            f"opset {opset} is not supported, only 6 to {LAST_OPSET}; see onnx.version_converter"
        )
    new_scope = partial(Scope, opset, _walk, shapes is not None)
    scope = new_scope(None)
    try:
        return _converted(model, scope, shapes, outputs)
    except (GraphError, ShapeError, UnsupportedError):
        for wrong in reversed(range(scope.guesses)[-MOST_RETRIES:]):
            with contextlib.suppress(TileryError):
                return _converted(model, new_scope(wrong), shapes, outputs)
        raise


def _converted(model: ModelProto, scope: Scope, shapes: Shapes | None, cut_at: Sequence[str] | None) -> Graph:
    graph = model.graph
    tensors: dict[str, TensorProto | onnx.SparseTensorProto] = {t.name: t for t in graph.initializer}
    tensors.update((tensor.values.name, tensor) for tensor in graph.sparse_initializer)
    fed = {info.name: info for info in graph.input if info.name not in tensors}
    for name in (shapes or {}).keys() - fed.keys():
        raise UnknownNameError.among("input", name, fed)
    outputs = [info.name for info in graph.output] if cut_at is None else list(cut_at)
    for name in set(cut_at or ()) - (known := {*fed, *(name for node in graph.node for name in node.output)}):
        raise UnknownNameError.among("value", name, known)
    nodes = _in_order(list(map(subgraphs.with_captures, graph.node)), {*tensors, *fed}, outputs)
    refuse_unsupported(nodes, scope.opset)
    weights = Weights(model, nodes, tensors, outputs)
    nodes = weights.nodes
    scope.varying = _varying(nodes, set(fed))
    scope.only_cast_to_float = _only_cast_to_float(nodes, outputs)
    scope.bfloat16s = {t.name for t in graph.initializer if t.data_type == TensorProto.BFLOAT16}
    scope.bfloat16s.update(n for n, i in fed.items() if i.type.tensor_type.elem_type == TensorProto.BFLOAT16)
    elements = [(t.name, t.data_type) for t in graph.initializer] + [
        (n, i.type.tensor_type.elem_type) for n, i in fed.items()
    ]
    scope.widened = {name: files.type_name(code) for name, code in elements if files.widened_type(code)}
    scope.settings = _settings(nodes, scope.varying, scope.opset)

    inputs = tuple(_input(info, scope, shapes) for info in fed.values())
    read = {*outputs, *(name for node in nodes for name in node.input)}
    _add_initializers(scope, weights, [name for name in weights.stored_as if name in read])
    for node in nodes:
        _add(Call(node, scope))

    types = {info.name: info.type.tensor_type.elem_type for info in graph.output}
    results = {name: _result(name, types.get(name), scope) for name in outputs}
    if scope.conditions:
        conditions = tuple((*pair, user) for pair, user in scope.conditions.items())
        _guard(results, Require(conditions))
    _name_nodes(scope, results, weights.stored_as)
    made = Graph(*results.values())
    made.declare_inputs(inputs)
    if doubles := [name for name in scope.varying if scope.float_types.get(name) == "float64"]:
        warn(UserWarning(f"the model's float64 values, such as {min(doubles)!r}, are computed in float32"))
    return made


def _walk(scope: Scope, nodes: Sequence[NodeProto], results: Sequence[str]) -> None:
    """Import the nodes of an inner graph."""
    made = {name for node in nodes for name in node.output}
    given = {
        name for name in (*results, *(n for node in nodes for n in node.input)) if name in scope.values
    } - made
    ordered = _in_order(nodes, given, list(results))
    refuse_unsupported(ordered, scope.opset)
    _varying(ordered, scope.varying)
    scope.settings |= _settings(ordered, scope.varying, scope.opset)
    for node in ordered:
        _add(Call(node, scope))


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


def _only_cast_to_float(nodes: list[NodeProto], outputs: list[str]) -> set[str]:
    def is_cast(node: NodeProto) -> bool:
        return node.op_type == "Cast" and any(
            a.name == "to" and a.i == TensorProto.FLOAT for a in node.attribute
        )

    others = {name for node in nodes if not is_cast(node) for name in node.input}
    return {name for node in filter(is_cast, nodes) for name in node.input} - others - {*outputs}


def _values_read(node: NodeProto) -> Sequence[str]:
    """The inputs whose elements matter, and not just their shape or type."""
    count = {"Shape": 0, "Size": 0, "CastLike": 1}.get(node.op_type)
    return [name for name in node.input[:count] if name]


def _varying(nodes: list[NodeProto], names: set[str]) -> set[str]:
    for node in nodes:
        if names.intersection(_values_read(node)):
            names.update(filter(None, node.output))
    return names


def _settings(nodes: Sequence[NodeProto], varying: set[str], opset: int) -> set[str]:
    """The names that are built into filters, with all that they are computed from."""
    names: set[str] = set()
    for node in reversed(nodes):
        operator, captured = operator_for(node, opset), subgraphs.captured_by(node)
        built_in = [name for i, name in enumerate(node.input) if operator and i in operator.settings]
        for graph in subgraphs.graphs_of(node):
            outer = dict(zip(reversed(captured), reversed(node.input), strict=False))
            built_in += [outer[name] for name in _settings(graph.node, set(), opset) if name in outer]
        names.update(name for name in built_in if name and name not in varying)
        if names.intersection(node.output):
            names.update(_values_read(node))
    return names


def _add_initializers(scope: Scope, weights: Weights, names: list[str]) -> None:
    shared: dict[str, np.ndarray] = {}  # equal weights need no more memory until they are changed
    for name in names:
        array, stored = weights.array(name), weights.stored_as[name]
        if array.dtype in (np.float16, np.float64):
            scope.float_types[name] = array.dtype.name
        if array.dtype not in (np.float32, np.float16) or name in scope.settings or name in scope.widened:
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


def _input(info: onnx.ValueInfoProto, scope: Scope, shapes: Shapes | None) -> InputNode:
    with about(f"input {info.name!r}"):
        tensor = info.type.tensor_type
        if not info.type.HasField("tensor_type"):
            raise UnsupportedError(
                f"only tensors are supported, and this is a {info.type.WhichOneof('value')}"
            )
        given = (shapes or {}).get(info.name)
        if not tensor.HasField("shape") and given is None:
            raise UnsupportedError("has no declared rank; give from_onnx its shape, whose sizes may be None")
        dtype = files.widened_type(tensor.elem_type) or files.numpy_type(tensor.elem_type)
        sizes = [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in tensor.shape.dim
        ]
        if given is not None and tensor.HasField("shape") and len(given) != len(sizes):
            raise ShapeError(f"has {len(sizes)} axes, and got shape {given}")
        node = InputNode(info.name, sizes if given is None else given, computed_type(dtype))
    if dtype in (np.float16, np.float64):
        node.format = scope.float_types[info.name] = dtype.name
    for axis in node.axes if shapes is not None else ():
        if axis.declared is not None:
            scope.conditions[dims.Dim.of(axis), axis.declared] = "a graph from from_onnx(shapes=)"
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
    if node.domain not in STANDARD or kind_of(node) in SUPPLIED or not onnx.defs.has(node.op_type):
        return
    try:
        schema = onnx.defs.get_schema(node.op_type, call.opset)
    except onnx.defs.SchemaError:
        raise GraphError(f"does not exist in opset {call.opset}") from None
    if schema.since_version > LAST_OPSET:
        raise UnsupportedError(
            f"changed in opset {schema.since_version}, and {LAST_OPSET} is the last supported"
        )
    if not schema.min_input <= len(node.input) - len(subgraphs.captured_by(node)) <= schema.max_input:
        raise GraphError(f"cannot take {len(node.input)} inputs in opset {call.opset}")
    for attribute in (attribute for attribute in node.attribute if attribute.name in call.unread):
        if attribute.name not in schema.attributes:
            raise UnsupportedError(f"the attribute {attribute.name!r} is not supported in opset {call.opset}")
        if attribute.type != int(schema.attributes[attribute.name].type):  # type: ignore[call-overload]
            raise GraphError(f"the attribute {attribute.name!r} has the wrong type")


def _add(call: Call) -> None:
    node, scope = call.proto, call.scope
    with _blaming(call):
        call.ignore(subgraphs.CAPTURED)
        if (axis := call.attribute(files.ALIGNED_AT, None)) is not None:
            _align(call, axis)
        _check_schema(call)
        for position, name in enumerate(node.input):
            if name in scope.widened and (node.op_type, position) not in _WIDENING:
                raise UnsupportedError(
                    f"tensors of {scope.widened[name]} are not supported, but to cast or dequantize"
                )
        operator = operator_for(node, scope.opset)
        is_own = node.domain in STANDARD and kind_of(node) not in SUPPLIED
        assert operator is not None
        is_known = is_own and all(isinstance(scope.values[name], Known) for name in _values_read(node))
        outputs = folding.fold(call) if is_known else None
        if outputs is None:
            outputs = _listed(operator.convert(call))
            is_setting = scope.settings.intersection(node.output) and not subgraphs.graphs_of(node)
            if is_known and is_setting and all(map(_is_small_node, outputs)):
                outputs = folding.evaluate(call)
        if call.unread:
            raise UnsupportedError(f"the attribute {min(call.unread)!r} is not supported")
        values = _listed(outputs)
        if any(node.output[len(values) :]):
            raise GraphError(f"has {len(node.output)} outputs, and gives only {len(values)}")
    inherited = next(filter(None, map(scope.float_types.get, node.input)), None)
    for name, value in zip(node.output, values, strict=False):
        scope.values[name] = value
        if isinstance(value, TensorSequence):
            continue
        if isinstance(value, Known):
            own: str | None = value.dtype.name
        else:
            inherits = value.dtype == "float32" and not node.op_type.startswith("Cast")
            own = value.format if value.format == "float16" else inherited if inherits else None
        if own in ("float16", "float64"):
            scope.float_types[name] = own
        if value.dtype == np.float32 and pointwise.gives_bfloat16(call):
            scope.bfloat16s.add(name)


def _align(call: Call, axis: int) -> None:
    """Give the second input the trailing axes that make NumPy's broadcasting right."""
    rank, own = len(call.shape(0)), len(call.shape(1))
    if own and (missing := rank - axis % max(rank, 1) - own) > 0:
        name = call.scope.new_prefix(call.output_name) + "aligned"
        call.scope.values[name] = filters.unsqueeze(call[1], range(own, own + missing))
        call.proto.input[1] = name


def _listed(outputs: Outputs) -> Sequence[Value]:
    return [outputs] if isinstance(outputs, ImageNode | Known | TensorSequence) else outputs


def _is_small_node(value: Value) -> bool:
    return isinstance(value, ImageNode) and dims.below(dims.volume(value.shape), folding.FOLD_LIMIT)


def _result(name: str, element: int | None, scope: Scope) -> ImageNode:
    with about(f"output {name!r}"):
        node = scope.node(name)
        if name in scope.widened:
            raise UnsupportedError(f"tensors of {scope.widened[name]} are not supported")
    # An operator that only passes a value on, as an If does, gives a node that has another name already.
    if isinstance(node, ConstantNode) or any(
        other is node for key, other in scope.values.items() if key != name
    ):
        node = filters.identity(node)
    if node.filter and node.dtype == "float32" and element in (TensorProto.FLOAT16, TensorProto.DOUBLE):
        node.format = files.numpy_type(element).name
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
        if not isinstance(node, ImageNode) or node in named:
            continue
        named.add(node)
        if node.filter:
            node.filter.name, node.filter.named = name, True
        elif isinstance(node, ConstantNode):
            node.handle = name
