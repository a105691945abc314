"""Reading a model and its tensors, with a message that names the cause when that fails."""

import copy
import graphlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto, TensorProto, numpy_helper

from tilery.dsl.errors import DTypeError, FileError, GraphError, UnsupportedError
from tilery.dsl.files import checked_path, require_readable
from tilery.dsl.formats import DTYPES
from tilery.dsl.limits import MAX_EXPANDED_BYTES, MAX_NODES, require_at_most
from tilery.dsl.mapped import mapped_copy

MAX_MODEL_BYTES = 2**31
"""Protobuf's own limit."""
FIRST_OPSET = 7
"""Older files are upgraded to it."""
ALIGNED_AT = "tilery.aligned_at"
"""An attribute from an upgrade: the axis of the first input at which the second one's axes begin."""
BFLOAT16 = onnx.helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    b"\x89HDF": "an HDF5 file",
    b"\x80": "a pickle",
    b"<": "a web page",
}


def read_model(source: object) -> ModelProto:
    """The model, with its external data loaded and its local functions inlined."""
    if isinstance(source, ModelProto):
        model, folder = source, None
    elif isinstance(source, bytes | bytearray | memoryview):
        model, folder = _parse(bytes(source), "the data"), None
    elif isinstance(source, str | os.PathLike):
        path = require_readable(checked_path(source))
        try:
            require_at_most(
                path.stat().st_size, MAX_MODEL_BYTES, "bytes in an ONNX file, its external data apart"
            )
            data = path.read_bytes()
        except OSError as error:
            raise FileError(f"cannot read {path}: {error.strerror}") from None
        model, folder = _parse(data, str(path)), path.parent
    else:
        raise DTypeError(f"expected a path, a ModelProto or bytes, and got {type(source).__name__}")
    if not model.graph.output:
        raise GraphError("the model has no outputs")
    require_at_most(_node_count(model), MAX_NODES, "nodes in a graph")
    if model.functions:
        from onnx import inliner

        try:
            model = inliner.inline_local_functions(model)
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            raise GraphError(f"cannot inline the model's functions: {error}") from None
    unread: dict[Path, int] = {}
    for tensor in _tensors(model.graph):
        if tensor.data_location == TensorProto.EXTERNAL:
            _load_external(tensor, folder, unread)
    return _upgraded(model) if 0 < opset_of(model) < FIRST_OPSET else model


def opset_of(model: ModelProto) -> int:
    versions = (entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    return int(max(versions, default=FIRST_OPSET))


def _upgraded(model: ModelProto) -> ModelProto:
    """Before opset 7, an operator said along which axis it broadcasts, and whether it was being tested."""
    model = copy.deepcopy(model)
    graph = model.graph
    if opset_of(model) < FIRST_OPSET - 1 and any(_changed_by_opset_6(node, model) for node in graph.node):
        raise UnsupportedError(
            f"opset {opset_of(model)} is not supported, only from 6; see onnx.version_converter"
        )
    for node in graph.node:
        old = {attribute.name: attribute.i for attribute in node.attribute}
        if node.op_type in ("BatchNormalization", "Dropout") and not old.get("is_test"):
            raise UnsupportedError(
                f"{node.op_type} {node.output[0]!r} is in training mode, since is_test is 0"
            )
        kept = [
            a
            for a in node.attribute
            if a.name not in ("is_test", "broadcast") and not (a.name == "axis" and "broadcast" in old)
        ]
        node.ClearField("attribute")
        node.attribute.extend(kept)
        if node.op_type == "PRelu" or (old.get("broadcast") and "axis" in old):
            node.attribute.add(name=ALIGNED_AT, type=onnx.AttributeProto.INT, i=old.get("axis", 1))
    for entry in model.opset_import:
        entry.version = FIRST_OPSET if entry.domain in ("", "ai.onnx") else entry.version
    return model


def _changed_by_opset_6(node: onnx.NodeProto, model: ModelProto) -> bool:
    return not onnx.defs.has(node.op_type, 6) or onnx.defs.get_schema(
        node.op_type, 6
    ).since_version > opset_of(model)


def _node_count(model: ModelProto) -> int:
    """With its functions inlined, which could multiply them at every level."""

    def calls(nodes: Iterable[onnx.NodeProto]) -> Iterator[tuple[str, str]]:
        for node in nodes:
            yield node.domain, node.op_type
            for attribute in node.attribute:
                yield from calls(inner for graph in (attribute.g, *attribute.graphs) for inner in graph.node)

    if not model.functions:
        return len(model.graph.node)
    bodies = defaultdict[tuple[str, str], list[tuple[str, str]]](list)
    counts = dict[tuple[str, str], int]()
    for function in model.functions:
        bodies[function.domain, function.name] += calls(function.node)
    try:
        for key in graphlib.TopologicalSorter(bodies).static_order():
            counts[key] = min(max(sum(counts[called] for called in bodies.get(key, ())), 1), 10**18)
    except graphlib.CycleError as error:
        raise GraphError(f"the function {error.args[1][0][1]!r} calls itself") from None
    return sum(counts.get(key, 1) for key in calls(model.graph.node))


def _parse(data: bytes, what: str) -> ModelProto:
    model = ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError:
        model.Clear()
    if model.HasField("graph") and model.opset_import:
        return model
    if data[:1] == b"\x08":  # a model starts with the tag of its IR version
        raise GraphError(f"{what} is truncated or damaged: its {len(data)} bytes are not a whole ONNX model")
    known = (name for start, name in _SIGNATURES.items() if data.startswith(start))
    found = next(known, None) if data else "empty"
    raise GraphError(f"{what} is not an ONNX model" + (f": it is {found}" if found else ""))


def _tensors(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    sparse = list(graph.sparse_initializer)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield attribute.t
        sparse.append(attribute.sparse_tensor)
        if attribute.HasField("g"):
            yield from _tensors(attribute.g)
    dense = sum(8 * abs(math.prod(tensor.dims)) for tensor in sparse if tensor.dims)
    require_at_most(dense, MAX_EXPANDED_BYTES, "bytes in sparse tensors, at 8 for each element")
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def _load_external(tensor: TensorProto, folder: Path | None, unread: dict[Path, int]) -> None:
    """`unread` counts down each file's bytes."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f"the external data of {tensor.name!r}, {location!r},"
    if folder is None:
        raise FileError(f"{subject} is not loaded; pass the model's path, so that it can be found")
    try:
        path = (folder / location).resolve()
        if not path.is_relative_to(folder.resolve()):
            raise FileError(f"{subject} lies outside the model's folder, and is refused")
        if not path.is_file():
            raise FileError(f"{subject} is missing from {folder.resolve()}")
        size, offset = path.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if min(offset, length) < 0 or offset + length > size:
            raise FileError(f"{subject} is truncated: it has {size} bytes, and needs {offset + length}")
        unread[path] = unread.get(path, size) - length
        require_at_most(-unread[path], MAX_EXPANDED_BYTES, "bytes of external data that tensors read twice")
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
    except FileError:
        raise
    except (OSError, ValueError) as error:
        raise FileError(f"{subject} cannot be read: {error}") from None
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def type_name(code: int) -> str:
    """ONNX's name for an element type, in lower case."""
    return (
        TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"type {code}"
    )


def numpy_type(code: int) -> np.dtype[np.generic]:
    """For bfloat16, which NumPy lacks, it is float32."""
    dtype = np.dtype(object)
    code = TensorProto.FLOAT if code == TensorProto.BFLOAT16 else code
    if code in onnx.helper.get_all_tensor_dtypes():
        dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
    if dtype.kind not in "fiub" or dtype.type.__module__ != "numpy":
        raise UnsupportedError(f"tensors of {type_name(code)} are not supported")
    return dtype


def widened_type(code: int) -> np.dtype[np.generic] | None:
    """For a type that can only be read, the one that holds its values exactly."""
    name = type_name(code)
    if re.fullmatch(r"u?int[24]", name):
        return np.dtype(np.uint8 if name.startswith("u") else np.int8)
    return np.dtype(np.float32) if re.fullmatch(r"float[468]e\w+", name) else None


def array_of(tensor: TensorProto | onnx.SparseTensorProto, widens: bool = False) -> np.ndarray:
    try:
        if isinstance(tensor, TensorProto):
            dtype = (widens and widened_type(tensor.data_type)) or numpy_type(tensor.data_type)
            array = numpy_helper.to_array(tensor).astype(dtype, copy=False)
            # A parameter or a constant then takes it over with no copy.
            mapped = mapped_copy(array, dtype) if dtype.name in DTYPES else None
            return array if mapped is None else mapped
        values, indices = array_of(tensor.values), array_of(tensor.indices)
        dense = np.zeros(math.prod(tensor.dims), values.dtype)
        dense[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), tensor.dims)] = values
        return dense.reshape(tensor.dims)
    except (ValueError, IndexError, MemoryError) as error:
        raise GraphError(f"a tensor of shape {tuple(tensor.dims)} is damaged: {error}") from None
