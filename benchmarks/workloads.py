"""What the engines are compared on: an ONNX file, its inputs, and the outputs that are right."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from benchmarks import library_networks, networks
from benchmarks.library_networks import LIBRARIES, MODERN, library_network
from benchmarks.light_models import light_models, seeded
from benchmarks.measure import random_input
from benchmarks.other_networks import OTHERS, other
from tilery import zoo


@dataclass(frozen=True)
class Workload:
    name: str
    path: Path
    inputs: dict[str, np.ndarray]
    outputs: list[str]
    expected: list[np.ndarray] | None
    """From float64 PyTorch. None for a network that has no twin."""
    precision: str = "float32"


def expand(names: list[str]) -> list[str]:
    """Replace each group by its members, and refuse what names no workload."""
    groups = {"zoo": [*zoo.NETWORKS], "modern": [*MODERN], "other": [*OTHERS], "light": [*light_models()]}
    known = [*groups, *groups["zoo"], *MODERN, *OTHERS, *(f"light/{name}" for name in groups["light"])]
    for name in names:
        is_file = name.endswith(".onnx") and Path(name).is_file()
        if name not in known and not is_file and not _is_from_library(name):
            raise ValueError(f"{name!r} is neither an .onnx file nor one of {', '.join(known)}")
    groups["light"] = [f"light/{name}" for name in groups["light"]]  # both groups have a resnet50
    return [member for name in names for member in groups.get(name, [name])]


def _is_from_library(name: str) -> bool:
    return name in MODERN or name.rpartition("/")[0] in LIBRARIES


def prepare(name: str, folder: Path, open_size: int) -> Workload:
    """Write a workload's model into `folder`. Open dimensions but the batch become `open_size`."""
    path = folder / "model.onnx"
    if name in zoo.NETWORKS or name in OTHERS:
        twin, shape = other(name) if name in OTHERS else (networks.twin(name), zoo.NETWORKS[name].shape)
        x = random_input(shape)
        networks.export(twin, x.shape, path)
        return Workload(name, path, {"x": x}, ["y"], [networks.reference(twin, x)])
    if _is_from_library(name):
        twin, shape = library_network(name, open_size)
        return Workload(
            name, library_networks.export(twin, shape, path), {"x": random_input(shape)}, ["y"], None
        )
    if name.endswith(".onnx"):
        name, model = Path(name).name, onnx.load(name)
    else:
        model = seeded(name.removeprefix("light/"))
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = {v.name: _fix_input(v, open_size) for v in model.graph.input if v.name not in constants}
    onnx.save(model, path)
    return Workload(name, path, inputs, [value.name for value in model.graph.output], None)


def _fix_input(value: onnx.ValueInfoProto, open_size: int) -> np.ndarray:
    """Close the input's open dimensions, so that every engine may specialize, and make up its values."""
    tensor = value.type.tensor_type
    for axis, dimension in enumerate(tensor.shape.dim):
        if dimension.dim_value <= 0:
            dimension.dim_value = open_size if axis else 1
    values = random_input([dimension.dim_value for dimension in tensor.shape.dim])
    return values.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
