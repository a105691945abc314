"""Comparing an ONNX model's values, node by node, with ONNX Runtime's."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilery.compiler import compile
from tilery.dsl.checks import checked_epsilon
from tilery.dsl.errors import ToolchainError, UnsupportedError, brief_when_interrupted
from tilery.dsl.filters.quantization import Quantize
from tilery.dsl.nodes import ImageNode
from tilery.dsl.onnx import ModelSource, from_onnx
from tilery.runtime.feeding.arrays import by_handle

if TYPE_CHECKING:
    from onnx import ModelProto

TOLERANCE = 1e-4
HALF_TOLERANCE = 1e-2
"""For float16 values, whose own rounding is 5e-4 at each node."""
QUANTIZED_TOLERANCE = 5e-2
"""A value on the border between two codes may take either, and later layers then differ by a few steps."""


@dataclass(frozen=True)
class Comparison:
    """One node's value in both engines.

    Attributes:
        error: The largest difference, relative to ONNX Runtime's largest finite value. It is
            infinite if the shapes, integers, infinities or NaNs differ.
    """

    handle: str
    operator: str
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        """Whether the error is within the tolerance."""
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return f"{self.operator} {self.handle!r}, with a relative error of {self.error:.1e}"


@dataclass(frozen=True, repr=False)
class CheckReport:
    """What `check` found. It is true if every node agrees.

    Attributes:
        nodes: Each node's value, computed without fusion, in the model's order.
        outputs: The model's outputs, computed as `compile` does by default.
    """

    nodes: tuple[Comparison, ...]
    outputs: tuple[Comparison, ...]

    @property
    def first_difference(self) -> Comparison | None:
        """The first value that is beyond the tolerance, in the model's order."""
        return next((item for item in (*self.nodes, *self.outputs) if not item.ok), None)

    @property
    def ok(self) -> bool:
        """Whether every value agrees."""
        return self.first_difference is None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if first := self.first_difference:
            when = "" if any(first is item for item in self.nodes) else ", and only once nodes are fused"
            return f"The first node to differ from ONNX Runtime is {first}{when}."
        worst = max((*self.nodes, *self.outputs), key=lambda item: item.error)
        return f"All {len(self.nodes)} values match ONNX Runtime. The furthest is {worst}."


@brief_when_interrupted
def check(model: ModelSource, inputs: Any, *, tolerance: float | None = None) -> CheckReport:
    """Run an ONNX model here and in ONNX Runtime, and name the first node whose values differ.

    Args:
        model: A path, a `ModelProto` or its bytes.
        inputs: Arrays by name. A lone array serves for a lone input.
        tolerance: The largest error to accept, relative to a node's largest value. By default it
            is 1e-4, or 1e-2 in a model with float16 values, or 5e-2 in a quantized one.

    Example:
        >>> ty.check("mnist.onnx", np.zeros((1, 1, 28, 28), np.float32))
    """
    from tilery.dsl.onnx import files

    tolerance = None if tolerance is None else checked_epsilon(tolerance, "tolerance")
    runtime, proto = _onnxruntime(), files.read_model(model)
    graph = from_onnx(proto)
    inputs = by_handle(inputs, {node.handle: node for node in graph.inputs}, "input")
    operators = {
        name: node.op_type
        for node in proto.graph.node
        for name in node.output
        if name in graph and graph[name].filter
    }
    shapes = {name: np.shape(array) for name, array in inputs.items()}
    with compile(graph, shapes) as session:
        fused = session.run(inputs)
    for name in operators:
        graph[name].export = True
    with compile(graph, shapes) as session:
        apart = session.run(inputs)
    feeds = {node.handle: np.asarray(inputs[node.handle], node.format or node.dtype) for node in graph.inputs}
    expected = _reference(runtime, proto, list(apart), feeds)
    images = [node for node in graph.nodes() if isinstance(node, ImageNode)]
    is_quantized = any(node.filter and isinstance(node.filter.op, Quantize) for node in images)
    if tolerance is None:
        has_halves = any(node.format == "float16" for node in images)
        tolerance = QUANTIZED_TOLERANCE if is_quantized else HALF_TOLERANCE if has_halves else TOLERANCE

    def compared(values: Mapping[str, Any], name: str) -> Comparison:
        pair = [values[name], expected[name]]
        if is_quantized and expected[name].dtype.kind in "iu" and expected[name].itemsize < 8:
            pair = [array.astype(np.float64) for array in pair]  # codes, and their sums
        return Comparison(name, operators.get(name, "output"), relative_error(*pair), tolerance)

    return CheckReport(
        tuple(compared(apart, name) for name in operators), tuple(compared(fused, name) for name in fused)
    )


def _onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        raise ToolchainError("ty.check needs ONNX Runtime. Run: pip install onnxruntime") from None
    return onnxruntime


def _reference(runtime: Any, model: "ModelProto", names: list[str], feeds: dict[str, Any]) -> dict[str, Any]:
    exposed = type(model)()
    exposed.CopyFrom(model)
    del exposed.graph.output[:]
    for name in names:
        exposed.graph.output.add().name = name
    for info in exposed.graph.input:  # the arrays may override the declared sizes
        for size in info.type.tensor_type.shape.dim if info.name in feeds else ():
            size.Clear()
    del exposed.graph.value_info[:]
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        session = runtime.InferenceSession(exposed.SerializeToString(), options, ["CPUExecutionProvider"])
        return dict(zip(names, session.run(names, feeds), strict=True))
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise UnsupportedError(f"ONNX Runtime cannot run this model: {error}") from None


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    if found.shape != expected.shape:
        return np.inf
    exact = ~np.isfinite(expected) if expected.dtype.kind == "f" else np.ones(expected.shape, bool)
    if (
        not np.array_equal(found[exact], expected[exact], equal_nan=True)
        or not np.isfinite(found[~exact]).all()
    ):
        return np.inf
    a, b = found[~exact].astype(np.float64), expected[~exact].astype(np.float64)
    return float(np.abs(a - b).max(initial=0) / max(np.abs(b).max(initial=0), np.finfo(np.float32).tiny))
