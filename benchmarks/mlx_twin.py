"""A network of `benchmarks.networks` in MLX, whose images are channels-last.

PyTorch's tracer gives the layers in order, and each becomes a call of MLX with the same weights.
"""

import importlib
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.nn import functional

Layer = Callable[..., Any]


def _reflected(size: int, before: int, after: int) -> np.ndarray:
    return np.pad(np.arange(size, dtype=np.int32), (before, after), "reflect")


class Twin:
    """Raises `ImportError` without MLX, and `NotImplementedError` for a layer that the zoo does not have."""

    def __init__(self, model: nn.Module) -> None:
        self._mx, self._nn = importlib.import_module("mlx.core"), importlib.import_module("mlx.nn")
        self._graph = fx.symbolic_trace(model).graph
        self._layers = {
            node: self._layer(model.get_submodule(node.target))
            if node.op == "call_module"
            else self._call(node)
            for node in self._graph.nodes
            if node.op.startswith("call_")
        }
        self._compiled = self._mx.compile(self._forward)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.array(self._compiled(self._mx.array(x)))  # which waits for the result

    def _forward(self, x: Any) -> Any:
        first, *calls, last = self._graph.nodes
        values = {first: self._mx.transpose(x, (0, 2, 3, 1))}
        for node in calls:
            values[node] = self._layers[node](*fx.node.map_arg(node.args, values.__getitem__))
        y = values[last.args[0]]
        return self._mx.transpose(y, (0, 3, 1, 2)) if y.ndim == 4 else y

    def _array(self, tensor: Any, *axes: int) -> Any:
        return self._mx.array(np.ascontiguousarray(tensor.detach().numpy().transpose(axes or None)))

    def _call(self, node: fx.Node) -> Layer:
        if node.target in ("relu", functional.relu):
            return lambda x: self._mx.maximum(x, 0)
        if node.target is operator.add:
            return operator.add
        if node.target is functional.max_pool2d:
            pool = self._nn.MaxPool2d(node.args[1])
            return lambda x, _: pool(x)
        if node.target is torch.cat and node.kwargs == {"dim": 1}:
            return lambda parts: self._mx.concatenate(list(parts), axis=-1)
        raise NotImplementedError(f"{node.target} has no twin in MLX")

    def _biased(self, product: Layer, bias: Any) -> Layer:
        if bias is None:
            return product
        shift = self._array(bias)
        return lambda x: product(x) + shift

    def _layer(self, m: nn.Module) -> Layer:
        mx = self._mx
        match m:
            case nn.Conv2d():
                w = self._array(m.weight, 0, 2, 3, 1)
                return self._biased(lambda x: mx.conv2d(x, w, m.stride, m.padding, groups=m.groups), m.bias)
            case nn.ConvTranspose2d():
                w = self._array(m.weight, 1, 2, 3, 0)
                return self._biased(lambda x: mx.conv_transpose2d(x, w, m.stride, m.padding), m.bias)
            case nn.Linear():
                w = self._array(m.weight, 1, 0)
                return self._biased(lambda x: x @ w, m.bias)
            case nn.BatchNorm2d(running_mean=torch.Tensor() as mean, running_var=torch.Tensor() as variance):
                scale = m.weight / (variance + m.eps).sqrt()
                factor = self._array(scale)
                return self._biased(lambda x: x * factor, m.bias - mean * scale)
            case nn.InstanceNorm2d():
                norm = self._nn.InstanceNorm(m.num_features, m.eps, affine=True)
                norm.weight, norm.bias = self._array(m.weight), self._array(m.bias)
                return lambda x: norm(x)
            case nn.ReLU():
                return lambda x: mx.maximum(x, 0)
            case nn.ReLU6():
                return lambda x: mx.clip(x, 0, 6)
            case nn.MaxPool2d():
                pool = self._nn.MaxPool2d(m.kernel_size, m.stride, m.padding)
                return lambda x: pool(x)
            case nn.AdaptiveAvgPool2d(output_size=1):
                return lambda x: mx.mean(x, (1, 2), keepdims=True)
            case nn.Flatten():
                return lambda x: mx.flatten(mx.transpose(x, (0, 3, 1, 2)), 1)
            case nn.Upsample(mode="nearest"):
                upsample = self._nn.Upsample(m.scale_factor)
                return lambda x: upsample(x)
            case nn.ReflectionPad2d(padding=(left, right, top, bottom)):

                def pad(x: Any) -> Any:
                    rows = mx.take(x, mx.array(_reflected(x.shape[1], top, bottom)), axis=1)
                    return mx.take(rows, mx.array(_reflected(x.shape[2], left, right)), axis=2)

                return pad
        raise NotImplementedError(f"{m} has no twin in MLX")
