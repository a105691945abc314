"""What the engines are compared on: an ONNX file, its inputs, and the outputs that are right."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from benchmarks import networks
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


def expand(names: list[str]) -> list[str]:
    """Replace the groups "zoo", "other" and "light" by their members, and refuse what names no workload."""
    groups = {"zoo": list(zoo.NETWORKS), "other": list(OTHERS), "light": list(light_models())}
    known = [*groups, *groups["zoo"], *OTHERS, *(f"light/{name}" for name in groups["light"])]
    for name in names:
        if name not in known and not (name.endswith(".onnx") and Path(name).is_file()):
            raise ValueError(f"{name!r} is neither an .onnx file nor one of {', '.join(known)}")
    groups["light"] = [f"light/{name}" for name in groups["light"]]  # both groups have a resnet50
    return [member for name in names for member in groups.get(name, [name])]


def prepare(name: str, folder: Path, open_size: int) -> Workload:
    """Write a workload's model into `folder`. Open dimensions but the batch become `open_size`."""
    path = folder / "model.onnx"
    if name in zoo.NETWORKS or name in OTHERS:
        twin, shape = other(name) if name in OTHERS else (networks.twin(name), zoo.NETWORKS[name].shape)
        x = random_input(shape)
        networks.export(twin, x.shape, path)
        return Workload(name, path, {"x": x}, ["y"], [networks.reference(twin, x)])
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
