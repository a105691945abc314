"""Import of ONNX models. The onnx package is imported only when a model is."""

import os
from typing import TYPE_CHECKING, TypeAlias

from tilery.dsl.graph import Graph

if TYPE_CHECKING:
    from onnx import ModelProto

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | ModelProto"


def from_onnx(model: ModelSource) -> Graph:
    """The graph of an ONNX model, given as a path, a `ModelProto` or its bytes.

    ONNX value names are the handles, and floating-point initializers are the parameters, of
    which constants such as an epsilon are not `trainable`. What cannot be computed exactly as ONNX
    defines it is refused by name.

    Example:
        >>> session = ty.compile(ty.from_onnx("resnet18.onnx"), {"input": (1, 3, 224, 224)})
    """
    from tilery.dsl.onnx import files, importer

    return importer.convert(files.read_model(model))
