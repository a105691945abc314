"""The networks that the onnx package ships without weights, filled with seeded random ones."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

_FOLDER = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


def light_models() -> list[str]:
    """Their names, such as "squeezenet"."""
    return sorted(path.stem.removeprefix("light_") for path in _FOLDER.glob("light_*.onnx"))


def seeded(name: str, seed: int = 0) -> onnx.ModelProto:
    """The model with an initializer in place of each ConstantOfShape that stands for a weight."""
    model = onnx.load(_FOLDER / f"light_{name}.onnx")
    graph, random = model.graph, np.random.default_rng(seed)
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    readers = {source: (node, position) for node in nodes for position, source in enumerate(node.input)}
    summed = {source for node in nodes if node.op_type == "Sum" for source in node.input}
    shapes = {n.output[0]: tuple(arrays[n.input[0]]) for n in graph.node if n.op_type == "ConstantOfShape"}
    shapes.update((key, array.shape) for key, array in arrays.items() if array.dtype == np.float32)
    for key, shape in shapes.items():
        if key in readers:
            node, position = readers[key]
            while node.op_type in ("Unsqueeze", "Reshape"):
                node, position = readers[node.output[0]]
            arrays[key] = _weights(random, shape, node.op_type, position)
            if node.op_type == "BatchNormalization" and position == 1 and node.output[0] in summed:
                arrays[key] *= np.float32(0.25)  # or each residual block would double the variance
    inputs = [info for info in graph.input if info.name not in arrays]
    weights = [numpy_helper.from_array(array, key) for key, array in arrays.items() if key in readers]
    filled = helper.make_graph(nodes, name, inputs, graph.output, weights)
    # From IR version 4 on, initializers need not be inputs, which lets every engine treat them as constant.
    return helper.make_model(filled, opset_imports=model.opset_import, ir_version=4)


def _weights(random: np.random.Generator, shape: tuple[int, ...], operator: str, position: int) -> np.ndarray:
    """Values that keep activations near 1 at any depth, so that the softmax does not saturate."""
    values = random.random(shape, np.float32) * 2 - 1
    if operator in ("Conv", "Gemm") and position == 1:
        fan_in = math.prod(shape[1:]) if operator == "Conv" else shape[-1]
        return values * np.float32(math.sqrt((4.5 if operator == "Conv" else 3) / fan_in))
    is_factor = operator == "Mul" or (operator == "BatchNormalization" and position in (1, 4))
    return values * np.float32(0.1) + np.float32(0.8 if is_factor else 0)
