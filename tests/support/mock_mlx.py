"""As much of MLX as `benchmarks.mlx_twin` calls, on PyTorch, with MLX's layouts and orders of arguments."""

import sys
import types

import torch
import torch.nn.functional as F


def channels_last(function):
    return lambda x: function(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def conv2d(x, weight, stride=1, padding=0, dilation=1, groups=1):
    """The weight is (outputs, height, width, inputs), here and below."""
    w = weight.permute(0, 3, 1, 2)
    return channels_last(lambda x: F.conv2d(x, w, None, stride, padding, dilation, groups))(x)


def conv_transpose2d(x, weight, stride=1, padding=0):
    return channels_last(lambda x: F.conv_transpose2d(x, weight.permute(3, 0, 1, 2), None, stride, padding))(
        x
    )


class InstanceNorm:
    def __init__(self, dims, eps=1e-5, affine=False):
        self.eps, self.weight, self.bias = eps, None, None

    def __call__(self, x):
        return channels_last(lambda x: F.instance_norm(x, weight=self.weight, bias=self.bias, eps=self.eps))(
            x
        )


CORE = {
    "array": torch.tensor,
    "compile": lambda function: lambda x: function(x).numpy(),
    "transpose": torch.permute,
    "maximum": torch.clamp_min,
    "clip": torch.clamp,
    "concatenate": torch.concatenate,
    "mean": torch.mean,
    "flatten": torch.flatten,
    "take": lambda x, indices, axis: x.index_select(axis, indices),
    "conv2d": conv2d,
    "conv_transpose2d": conv_transpose2d,
}
NN = {
    "InstanceNorm": InstanceNorm,
    "MaxPool2d": lambda *window: channels_last(torch.nn.MaxPool2d(*window)),
    "Upsample": lambda factor: channels_last(torch.nn.Upsample(scale_factor=factor)),
}


def install(monkeypatch):
    for name, members in (("mlx.core", CORE), ("mlx.nn", NN)):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**members))
