"""The graph file: safetensors for the arrays, with the nodes as JSON in its metadata."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from tilery.dsl import formats, mapped
from tilery.dsl.checks import integer
from tilery.dsl.errors import FileError, GraphError, UnsupportedError, about
from tilery.dsl.files import checked_path, require_known_version, require_readable, write_atomically
from tilery.dsl.filters.counting import Measure
from tilery.dsl.filters.losses import LossFilter
from tilery.dsl.filters.norms.batch import BatchNormFilter
from tilery.dsl.filters.norms.instance import NormalizationFilter
from tilery.dsl.graph import Graph, Training
from tilery.dsl.limits import MAX_NODES, require_at_most
from tilery.dsl.module_state import Entry, ModuleState
from tilery.dsl.names import AutomaticName
from tilery.dsl.nodes import (
    ConstantNode,
    Filter,
    ImageNode,
    InputNode,
    LabelsNode,
    Node,
    ParameterNode,
    TrainingPhase,
    is_listed,
)
from tilery.dsl.operation import Op
from tilery.dsl.saving.attributes import decode, encode, stored_classes
from tilery.dsl.saving.vetting import vet
from tilery.dsl.snapshot import take_snapshot
from tilery.dsl.symbolic import dims

Renamed = dict[dims.Symbol, dims.Size]
"""For each data-dependent symbol in a file, the one that replaces it in the loaded graph."""

FORMAT_VERSION = 1
_MOST_VERSION_DIGITS = 9

_NODE_FLAGS = ("export", "synchronize")
_IMAGE_FLAGS = (*_NODE_FLAGS, "stop_gradient", "format", "allocator")
_FILTERS = {kind.stored_name: kind for kind in (Filter, NormalizationFilter, BatchNormFilter, LossFilter)}


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    write(path, describe(graph), _arrays(graph))


def copied(graph: Graph) -> Graph:
    """What saving and loading would give: the same graph, sharing no node with it."""
    arrays = {_array_key(handle): array for handle, array in _arrays(graph).items()}
    return _build_graph(json.loads(describe(graph)), arrays)


def _arrays(graph: Graph) -> dict[str, np.ndarray]:
    return take_snapshot(graph)[1] | _module_arrays(graph)


def _module_arrays(graph: Graph) -> dict[str, np.ndarray]:
    """The entries of its PyTorch modules' `state_dict`s that are not parameters of the graph."""
    return {
        _module_key(number, name): array
        for number, state in enumerate(graph.module_states())
        for name, array in state.arrays.items()
        if name not in state.handles
    }


def _module_key(module: int, name: str) -> str:
    return f"tilery.module{module}:{name}"


def _restore_module(
    number: int, described: dict[str, Any], nodes: dict[str, Any], arrays: dict[str, np.ndarray]
) -> None:
    """Link the nodes to the `state_dict` of one PyTorch module again."""
    state = ModuleState()
    for handle in (*described["unlisted"], *filter(None, described["handles"].values())):
        nodes[handle].entry = Entry(
            state, [name for name, own in described["handles"].items() if own == handle]
        )
    for name, handle in described["handles"].items():
        state.arrays[name] = nodes[handle].value if handle else arrays[_module_key(number, name)]


def describe(graph: Graph) -> str:
    """The graph without its arrays, as JSON."""
    images = [node for node in graph.by_handle().values() if isinstance(node, ImageNode)]
    allowed = set(stored_classes().values())
    class_labels = {
        node.handle for node in graph.nodes() if isinstance(node, LabelsNode) and node.takes_classes
    }
    description: dict[str, Any] = {
        "format": graph.format,
        "inputs": [node.handle for node in graph.inputs],
        "results": [node.handle for node in graph.results],
        "nodes": [_describe_node(node, allowed, class_labels) for node in images],
    }
    if states := graph.module_states():
        description["modules"] = [
            {"handles": {name: state.handles.get(name) for name in state.arrays}, "unlisted": state.unlisted}
            for state in states
        ]
    if graph.training.nodes:
        description["training"] = _describe_training(graph.training, allowed)
    return json.dumps(description, default=bool)  # a flag may be any truth value, such as NumPy's


def write(path: str | os.PathLike[str], description: str, values: Mapping[str, np.ndarray]) -> None:
    metadata = {"tilery.version": str(FORMAT_VERSION), "tilery.graph": description}
    arrays = {_array_key(handle): array for handle, array in values.items()}
    write_atomically({checked_path(path): safetensors.numpy.save(arrays, metadata)})
    mapped.evict(arrays.values())


def saver(graph: Graph) -> Callable[[str | os.PathLike[str], Mapping[str, np.ndarray]], None]:
    """A function that writes the graph's present structure to a path, with the values that it is given.

    If the graph cannot be stored, it is that function that raises the error.
    """
    try:
        description, problem = describe(graph), None
    except UnsupportedError as error:
        description, problem = "", str(error)

    others = _module_arrays(graph)

    def save_with(path: str | os.PathLike[str], values: Mapping[str, np.ndarray]) -> None:
        if problem:
            raise UnsupportedError(problem)
        write(path, description, {**values, **others})

    return save_with


def _describe_training(training: Training, allowed: set[type]) -> dict[str, Any]:
    return {
        "updates": {old.handle: new.handle for old, new in training.updates.items()},
        "variants": {
            node.handle: {"op": encode(maker.op, allowed), "sources": [s.handle for s in maker.sources]}
            for node, maker in training.variants.items()
        },
    }


def _op_and_sources(
    entry: dict[str, Any], nodes: dict[str, Any], renamed: Renamed
) -> tuple[Op, list[ImageNode]]:
    """Decode and validate the op of a filter's entry, and look up its source nodes."""
    op = decode(entry["op"], stored_classes())
    if isinstance(op, Op) and dims.counted_in(op.open_sizes()):
        op = op.with_sizes(renamed.get)
    sources = [nodes[source] for source in entry["sources"]]
    vet(op, [source.shape for source in sources])
    return op, sources


def _build_training(entry: dict[str, Any], nodes: dict[str, Any], renamed: Renamed) -> Training:
    variants, order = {}, {handle: number for number, handle in enumerate(nodes)}
    for handle, variant in entry["variants"].items():
        node, maker = nodes[handle], Filter(*_op_and_sources(variant, nodes, renamed))
        is_like = (maker.result.shape, maker.result.dtype) == (node.shape, node.dtype)
        if not is_like or any(order[source] >= order[handle] for source in variant["sources"]):
            raise GraphError(f"a {maker.kind} cannot stand in for {handle!r}")
        variants[node] = node.filter.variant(maker.op, maker.sources)
    updates = {nodes[old]: nodes[new] for old, new in entry["updates"].items()}
    for old, new in updates.items():
        is_variable = isinstance(old, ParameterNode) or is_listed(old)
        if not is_variable or (old.shape, old.dtype) != (new.shape, new.dtype):
            raise GraphError(f"{new.handle!r} cannot be the next value of {old.handle!r}")
    return Training(tuple(node for node in nodes.values() if isinstance(node, ImageNode)), updates, variants)


def _array_key(handle: str) -> str:
    """An array's key in the file: its handle, escaped if it could clash with safetensors' "__metadata__"."""
    return f"_{handle}" if handle.lstrip("_") == "metadata__" else handle


def _flags(node: Node) -> dict[str, Any]:
    return {
        flag: getattr(node, flag) for flag in (_IMAGE_FLAGS if isinstance(node, ImageNode) else _NODE_FLAGS)
    }


def _describe_node(node: ImageNode, allowed: set[type], class_labels: set[str]) -> dict[str, Any]:
    if callable(node.allocator):
        raise UnsupportedError(f"node {node.handle!r}: an allocator that is a function cannot be stored")
    entry: dict[str, Any] = {"handle": node.handle, "flags": _flags(node)}
    if isinstance(node, LabelsNode):
        takes_classes = node.handle in class_labels
        return {**entry, "kind": "labels", "like": node.like.handle, "takes_classes": takes_classes}
    if isinstance(node, ParameterNode | ConstantNode):
        entry["trainable"] = bool(node.trainable)
    if isinstance(node, InputNode):
        return {**entry, "kind": "input", "dtype": node.dtype, "axes": encode(node.axes, allowed)}
    if isinstance(node, ParameterNode):
        owner = node.owner.name if node.owner else None
        return {**entry, "kind": "parameter", "role": node.role, "listed": node.listed, "owner": owner}
    if node.filter is None:
        return {**entry, "kind": "constant"}
    maker = node.filter
    with about(f"node {node.handle!r}"):
        op = encode(maker.op, allowed)
    state = maker.state and {"handle": maker.state.handle, "flags": _flags(maker.state)}
    sources = [source.handle for source in maker.sources]
    kind = next(name for base in type(maker).__mro__ for name, known in _FILTERS.items() if known is base)
    entry |= {"phase": int(maker.phase), "settings": {name: getattr(maker, name) for name in maker.settings}}
    return {**entry, "kind": kind, "name": maker.name, "op": op, "sources": sources, "state": state}


def load(path: str | os.PathLike[str]) -> Graph:
    path = require_readable(checked_path(path))
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata)
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise FileError(f"cannot read {path}: {error}") from None
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise GraphError(f"{path} is truncated, or is not a Tilery graph file: {error}") from None
    try:
        return _build_graph(json.loads(metadata["tilery.graph"]), arrays)
    except UnsupportedError:
        raise
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise GraphError(f"{path} is damaged: {type(error).__name__}: {error}") from error


def _check_version(path: object, metadata: dict[str, str]) -> None:
    version = metadata.get("tilery.version", "")
    if not version.isdecimal() or len(version) > _MOST_VERSION_DIGITS:
        raise GraphError(f"{path} is a safetensors file, but holds no Tilery graph")
    require_known_version(path, int(version), FORMAT_VERSION)


def _build_graph(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Graph:
    nodes: dict[str, Any] = {}
    renamed: Renamed = {}
    require_at_most(len(description["nodes"]), MAX_NODES, "nodes in a graph")
    for entry in description["nodes"]:
        node = nodes[entry["handle"]] = _build_node(entry, nodes, arrays, renamed)
        _set_flags(node, entry)
        if isinstance(node, ParameterNode | ConstantNode) and "trainable" in entry:
            node.trainable = bool(entry["trainable"])
        if node.filter and node.filter.state and entry["state"]:
            state = nodes[entry["state"]["handle"]] = node.filter.state
            _set_flags(state, entry["state"])
    filters = {node.filter.name: node.filter for node in nodes.values() if node.filter}
    for entry in description["nodes"]:
        node = nodes[entry["handle"]]
        if isinstance(node, ParameterNode):  # one that is shared keeps its first owner
            node.owner = filters.get(entry["owner"])
    for handle, node in nodes.items():
        if node.handle != handle:  # a default handle goes on following its filter's name
            node.handle = handle
        _recognize_automatic_name(node)
    for number, module in enumerate(description.get("modules", ())):
        _restore_module(number, module, nodes, arrays)
    training = _build_training(description["training"], nodes, renamed) if "training" in description else None
    results = [nodes[handle] for handle in description["results"]]
    graph = Graph.assembled(results, description["format"], training)
    inputs = tuple(nodes[handle] for handle in description["inputs"])
    if not set(graph.inputs) <= set(inputs) or not all(isinstance(node, InputNode) for node in inputs):
        raise GraphError("its list of inputs does not match its nodes")
    graph.declare_inputs(inputs)
    return graph


def _recognize_automatic_name(node: Node) -> None:
    """Mark a name that has the form of an automatic one as such, so that `reload` does not match by it."""
    maker = node.filter
    name = AutomaticName.parse(maker.name if maker else node.handle)
    if name and maker and node is maker.result and name.stem == f"{maker.kind}_{maker.depth}":
        maker.naming = name
    elif name and isinstance(node, ConstantNode) and name.stem == node.label.stem:
        node.naming = name


def _set_flags(node: Node, entry: dict[str, Any]) -> None:
    for flag in _flags(node):
        setattr(node, flag, entry["flags"][flag])


def _build_node(
    entry: dict[str, Any], nodes: dict[str, Any], arrays: dict[str, np.ndarray], renamed: Renamed
) -> ImageNode:
    handle, kind = entry["handle"], entry["kind"]
    if kind == "input":
        axes = decode(entry["axes"], stored_classes())
        for axis in axes:
            integer("a size", axis.declared or 0, 0)
        # The symbols are named after the handle that the input had when it was made.
        first_handle = axes[0].name.rpartition("[")[0] if axes else handle
        return InputNode(
            first_handle, [axis.declared for axis in axes], formats.checked_dtype(entry["dtype"])
        )
    if kind == "labels":
        return LabelsNode.shaped_like(nodes[entry["like"]], handle, bool(entry["takes_classes"]))
    if kind == "constant":
        array = arrays[_array_key(handle)]
        return ConstantNode(formats.frozen_array(array, formats.checked_dtype(array.dtype)), handle)
    if kind == "parameter":
        value = formats.frozen_array(arrays[_array_key(handle)], "float32")
        parameter = ParameterNode(value, value.shape, entry["role"], None if entry["role"] else handle)
        parameter.listed = entry["listed"]
        return parameter
    op, sources = _op_and_sources(entry, nodes, renamed)
    if isinstance(op, Measure):  # another graph's count may have the same name
        maker, renamed[op.symbol] = op.applied(sources, entry["name"], op.symbol.declared)
    else:
        maker = _FILTERS[kind](op, sources, entry["name"])
    maker.phase = TrainingPhase(entry.get("phase", TrainingPhase.FORWARD))
    for name in maker.settings:
        setattr(maker, name, entry.get("settings", {}).get(name, getattr(maker, name)))
    return maker.result
