"""Import of ONNX models. The onnx package is imported only when a model is."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from tilery.dsl import checks, mapped, readers
from tilery.dsl.errors import ArgumentError
from tilery.dsl.graph import Graph

if TYPE_CHECKING:
    from onnx import ModelProto

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | ModelProto"


def from_onnx(model: ModelSource, shapes: Any = None, *, outputs: Sequence[str] | None = None) -> Graph:
    """The graph of an ONNX model, given as a path, a `ModelProto` or its bytes.

    ONNX value names are the handles, and floating-point initializers are the parameters, of
    which constants such as an epsilon are not `trainable`. What cannot be computed exactly as ONNX
    defines it is refused by name.

    Args:
        shapes: Sizes to fix before anything is folded, by input name. A lone shape serves for a lone
            input, and None leaves a size open. The graph then takes no others.
        outputs: The names of the values to cut the graph at, in place of its own outputs.

    Example:
        >>> session = ty.compile(ty.from_onnx("resnet18.onnx"), {"input": (1, 3, 224, 224)})
    """
    from tilery.dsl.onnx import files, importer

    if outputs is not None and not (
        checks.listed(outputs) and all(isinstance(name, str) for name in outputs)
    ):
        raise ArgumentError(f"outputs must be a list of names, and got {outputs!r}")
    with readers.opening(model, "ty.from_onnx"):
        proto = files.read_model(model)
    if shapes is not None and not isinstance(shapes, Mapping):
        stored = {tensor.name for tensor in proto.graph.initializer}
        fed = [info.name for info in proto.graph.input if info.name not in stored]
        if len(fed) != 1:
            raise ArgumentError(f"shapes must be a dict by name, since the model's inputs are {fed}")
        shapes = {fed[0]: shapes}
    graph = importer.convert(
        proto, shapes and {name: _checked(name, shapes[name]) for name in shapes}, outputs
    )
    del proto
    mapped.trim_heap()
    return graph


def _checked(name: str, shape: object) -> tuple[int | None, ...]:
    if (sizes := checks.listed(shape)) is None:
        raise ArgumentError(
            f"the shape of {name!r} must be a sequence of integers and None, and got {shape!r}"
        )
    return tuple(None if size is None else checks.integer("a size", size, 0) for size in sizes)
