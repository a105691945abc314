"""Random single layers of every family, at the sizes that vision models have, as ONNX models."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

MOST_VALUES, MOST_PRODUCTS = 2**22, 2**29
"""In a tensor, and in a layer. Larger ones take long and show nothing new."""
LEAST_VALUES = 2**14
"""With fewer in all, a run measures only the call."""
CHANNELS = (3, 8, 16, 24, 32, 48, 64, 96, 100, 128, 192, 256, 384, 512)
SIDES = {1: (100, 500, 1024, 4000), 2: (7, 14, 20, 28, 33, 56, 64, 112, 128), 3: (4, 8, 14, 16, 28)}


@dataclass
class Layer:
    """A few ONNX nodes, of which the last gives the result.

    Attributes:
        open_axes: Those of each input that a model may leave open.
    """

    nodes: list[onnx.NodeProto] = field(default_factory=list)
    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    open_axes: dict[str, Sequence[int]] = field(default_factory=dict)
    constants: list[onnx.TensorProto] = field(default_factory=list)
    words: list[str] = field(default_factory=list)
    products: int = 0

    def input(self, shape: Sequence[int], open_axes: Sequence[int]) -> str:
        name = f"x{len(self.inputs)}"
        self.inputs[name], self.open_axes[name] = tuple(shape), open_axes
        self.words.append("×".join(map(str, shape)))
        return name

    def constant(self, values: Any, dtype: type = np.int64) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weight(self, *shape: int) -> str:
        self.words.append(f"weight {'×'.join(map(str, shape))}" * (len(shape) > 1))
        return self.constant(np.random.default_rng(0).standard_normal(shape, np.float32) / 8, np.float32)

    def apply(self, operator: str, *sources: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, sources, [f"y{len(self.nodes)}"], **attributes))
        self.words += [operator, *(f"{name}={value}".replace(" ", "") for name, value in attributes.items())]
        return str(self.nodes[-1].output[0])

    def model(self, is_open: bool = False) -> onnx.ModelProto:
        inputs = []
        for name, shape in self.inputs.items():
            sizes = [f"size{a}" if is_open and a in self.open_axes[name] else n for a, n in enumerate(shape)]
            inputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, sizes))
        output = helper.make_empty_tensor_value_info(self.nodes[-1].output[0])
        graph = helper.make_graph(self.nodes, "layer", inputs, [output], self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
        return onnx.shape_inference.infer_shapes(model)

    def __str__(self) -> str:
        return " ".join(filter(None, self.words))


def _image(
    layer: Layer, chance: random.Random, rank: int = 2, channels: int = 0
) -> tuple[str, tuple[int, ...]]:
    side = chance.choice(SIDES[rank])
    sizes = (chance.choice((4, 8, 16)), side, side) if rank == 3 else (side,) * rank
    shape = (chance.choice((1, 1, 1, 2, 4)), channels or chance.choice(CHANNELS), *sizes)
    return layer.input(shape, range(2, len(shape))), shape


def _tokens(layer: Layer, chance: random.Random) -> tuple[str, int, int]:
    rows = chance.choice((1, 2, 5, 16, 49, 197, 577, 1024, 3136))
    width = chance.choice((32, 96, 192, 384, 768, 1000, 2048))
    return layer.input((1, rows, width), [1]), rows, width


def _convolution(
    layer: Layer, chance: random.Random, rank: int, form: str = "", operator: str = "Conv"
) -> None:
    inputs, outputs, groups = chance.choice(CHANNELS), chance.choice((1, 2, *CHANNELS)), 1
    kernel, stride, dilation = chance.choice((1, 3, 3, 3, 5, 7)), chance.choice((1, 1, 2)), 1
    if form == "depthwise":
        groups, outputs = inputs, inputs * chance.choice((1, 1, 1, 2))
        kernel = chance.choice((3, 3, 5, 7, 9, 13, 31) if rank < 3 else (3, 5))
    elif form == "grouped":
        groups, width = chance.choice((2, 3, 4, 8, 32)), chance.choice((2, 4, 8, 16, 24, 64))
        inputs = outputs = groups * width
    elif form == "dilated":
        kernel, stride, dilation = 3, 1, chance.choice((2, 3, 4, 6, 12, 24))
        groups, outputs = chance.choice(((1, outputs), (1, outputs), (inputs, inputs)))
    front, pad = (outputs, inputs // groups), kernel // 2 * dilation
    if operator == "ConvTranspose":
        kernel, stride, pad = chance.choice(((2, 2, 0), (3, 2, 1), (4, 2, 1), (3, 1, 1), (8, 4, 2)))
        front = (inputs, outputs // groups)
    x, shape = _image(layer, chance, rank, inputs)
    layer.products = math.prod(front) * kernel**rank * math.prod(shape) // inputs
    if layer.products <= MOST_PRODUCTS:
        window = {"strides": [stride] * rank, "pads": [pad] * 2 * rank, "dilations": [dilation] * rank}
        weights = layer.weight(*front, *[kernel] * rank), layer.weight(outputs)
        layer.apply(operator, x, *weights, group=groups, **window)


def _pooling(layer: Layer, chance: random.Random) -> None:
    rank = chance.choice((1, 2, 2, 2, 3))
    kernel, stride, pad = chance.choice(((2, 2, 0), (3, 2, 1), (3, 1, 1), (4, 4, 0), (5, 1, 2), (13, 1, 6)))
    window = {"kernel_shape": [kernel] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}
    x, shape = _image(layer, chance, rank)
    layer.products = 8 * math.prod(shape) * (kernel // stride) ** rank
    layer.apply(chance.choice(("MaxPool", "AveragePool")), x, **window)


def _dense(layer: Layer, chance: random.Random) -> None:
    (x, rows, width), features = _tokens(layer, chance), chance.choice((1, 10, 96, 384, 1000, 3072))
    layer.products = rows * width * features
    layer.apply("Add", layer.apply("MatMul", x, layer.weight(width, features)), layer.weight(features))


def _product(layer: Layer, chance: random.Random) -> None:
    batch, (rows, depth, columns) = chance.choice((1, 4, 12)), chance.choices((1, 16, 49, 64, 197, 1024), k=3)
    layer.products = batch * rows * depth * columns
    layer.apply("MatMul", layer.input((batch, rows, depth), [1]), layer.input((batch, depth, columns), [2]))


def _attention(layer: Layer, chance: random.Random) -> None:
    heads, tokens, width = (
        chance.choice((1, 6, 48)),
        chance.choice((16, 49, 197, 1024)),
        chance.choice((32, 64, 80)),
    )
    q, k, v = (layer.input((1, heads, tokens, width), [2]) for _ in range(3))
    layer.products = 2 * heads * tokens * tokens * width
    scores = layer.apply("MatMul", q, layer.apply("Transpose", k, perm=[0, 1, 3, 2]))
    scaled = layer.apply("Mul", scores, layer.constant(width**-0.5, np.float32))
    layer.apply("MatMul", layer.apply("Softmax", scaled), v)


def _norm(layer: Layer, chance: random.Random) -> None:
    if (operator := chance.choice(("LayerNormalization", "InstanceNormalization"))) == "LayerNormalization":
        x, _, channels = _tokens(layer, chance)
    else:
        x, (_, channels, *_) = _image(layer, chance)
    layer.apply(operator, x, layer.weight(channels), layer.weight(channels))


def _softmax(layer: Layer, chance: random.Random) -> None:
    x, axis = (_tokens(layer, chance)[0], -1) if chance.random() < 0.6 else (_image(layer, chance)[0], 1)
    layer.apply(chance.choice(("Softmax", "LogSoftmax")), x, axis=axis)


def _reduction(layer: Layer, chance: random.Random) -> None:
    x, axes = _image(layer, chance)[0], chance.choice(([1], [2, 3], [3], [2]))
    layer.words.append(f"axes={axes}")
    layer.apply(chance.choice(("ReduceMean", "ReduceMax", "ReduceSum")), x, layer.constant(axes))


def _resize(layer: Layer, chance: random.Random) -> None:
    x, scale = _image(layer, chance)[0], chance.choice((0.5, 1.5, 2, 2, 4))
    scales = layer.constant([1, 1, scale, scale], np.float32)
    layer.words.append(f"scale={scale}")
    layer.apply("Resize", x, "", scales, mode=chance.choice(("nearest", "linear", "linear", "cubic")))


def _shuffle(layer: Layer, chance: random.Random) -> None:
    x, (batch, channels, height, width) = _image(layer, chance, 2, chance.choice((16, 48, 64, 116, 256)))
    match chance.choice(("transpose", "channels", "pixels", "pad", "concat")):
        case "transpose":
            layer.apply(
                "Transpose", x, perm=chance.choice(([0, 2, 3, 1], [0, 3, 1, 2], [0, 1, 3, 2], [0, 2, 1, 3]))
            )
        case "channels":
            groups, layer.open_axes[x] = chance.choice((2, 4)), []
            split = layer.apply("Reshape", x, layer.constant([batch, groups, -1, height, width]))
            moved = layer.apply("Transpose", split, perm=[0, 2, 1, 3, 4])
            layer.apply("Reshape", moved, layer.constant([batch, channels, height, width]))
        case "pixels":
            layer.apply("DepthToSpace", x, blocksize=2, mode=chance.choice(("CRD", "DCR")))
        case "pad":
            layer.apply(
                "Pad", x, layer.constant([0, 0, 1, 2] * 2), mode=chance.choice(("constant", "reflect"))
            )
        case "concat":
            layer.apply("Concat", x, layer.input(layer.inputs[x], [2, 3]), axis=chance.choice((1, 3)))


def _gather(layer: Layer, chance: random.Random) -> None:
    (x, shape), axis = _image(layer, chance), chance.choice((1, 2, 3))
    layer.open_axes[x] = [other for other in (2, 3) if other != axis]
    layer.apply("Gather", x, layer.constant(chance.sample(range(shape[axis]), shape[axis])), axis=axis)


def _pointwise(layer: Layer, chance: random.Random) -> None:
    x, shape = _image(layer, chance)
    operator = chance.choice(("Relu", "Sigmoid", "Tanh", "Gelu", "HardSwish", "Add", "Mul"))
    other = [layer.input((*shape[:2], 1, 1), [])] if operator in ("Add", "Mul") else []
    layer.apply(operator, x, *other)


FAMILIES: dict[str, Callable[[Layer, random.Random], None]] = {
    **{f"conv{rank}d": partial(_convolution, rank=rank) for rank in (1, 2, 3)},
    **{form: partial(_convolution, rank=2, form=form) for form in ("depthwise", "grouped", "dilated")},
    "depthwise_nd": lambda layer, chance: _convolution(layer, chance, chance.choice((1, 3)), "depthwise"),
    "transposed": lambda layer, chance: _convolution(
        layer, chance, chance.choice((1, 2, 2, 3)), chance.choice(("", "", "depthwise")), "ConvTranspose"
    ),
    "pooling": _pooling,
    "dense": _dense,
    "product": _product,
    "attention": _attention,
    "norm": _norm,
    "softmax": _softmax,
    "reduction": _reduction,
    "resize": _resize,
    "shuffle": _shuffle,
    "gather": _gather,
    "pointwise": _pointwise,
}


def draw(family: str, seed: int) -> Layer:
    """The first of a seed's layers that is of a useful size."""
    chance = random.Random(f"{family} {seed}")
    while True:
        FAMILIES[family](layer := Layer(), chance)
        if layer.products <= MOST_PRODUCTS:
            result = [axis.dim_value for axis in layer.model().graph.output[0].type.tensor_type.shape.dim]
            sizes = [math.prod(shape) for shape in (*layer.inputs.values(), result)]
            if (
                min(sizes) > 0
                and max(sizes) <= MOST_VALUES
                and sum(sizes) + layer.products // 8 >= LEAST_VALUES
            ):
                return layer
