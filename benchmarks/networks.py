"""Twins of the zoo's networks in plain PyTorch, with the same layer names.

They are the float64 reference, and their ONNX exports are what every engine is given.
"""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import tilery as ty
from tilery import zoo


def named(**layers: nn.Module | None) -> nn.Sequential:
    return nn.Sequential(OrderedDict((name, layer) for name, layer in layers.items() if layer is not None))


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def conv_bn(layer: nn.Conv2d, activation: nn.Module | None = None) -> nn.Sequential:
    return named(conv=layer, bn=nn.BatchNorm2d(layer.out_channels), act=activation)


class Residual(nn.Sequential):
    """Its layers, plus its input."""

    def forward(self, input: Tensor) -> Tensor:
        h = input
        for layer in self:
            h = layer(h)
        return h + input


class ResNetBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        if bottleneck:
            layers = [conv(inputs, width, 1), conv(width, width, 3, stride), conv(width, 4 * width, 1)]
        else:
            layers = [conv(inputs, width, 3, stride), conv(width, width, 3)]
        self.depth, self.outputs = len(layers), layers[-1].out_channels
        for number, layer in enumerate(layers, start=1):
            self.add_module(f"conv{number}", layer)
            self.add_module(f"bn{number}", nn.BatchNorm2d(layer.out_channels))
        self.downsample = nn.Sequential()
        if stride != 1 or inputs != self.outputs:
            self.downsample.extend(conv_bn(conv(inputs, self.outputs, 1, stride)))

    def forward(self, x: Tensor) -> Tensor:
        h = x
        for number in range(1, self.depth + 1):
            h = self.get_submodule(f"conv{number}")(h if number == 1 else h.relu())
            h = self.get_submodule(f"bn{number}")(h)
        return functional.relu(h + self.downsample(x))


def resnet(depths: Sequence[int], bottleneck: bool) -> nn.Module:
    channels, stages = 64, {}
    for stage, depth in enumerate(depths):
        blocks = []
        for number in range(depth):
            blocks.append(ResNetBlock(channels, 64 << stage, 2 if stage and not number else 1, bottleneck))
            channels = blocks[-1].outputs
        stages[f"layer{stage + 1}"] = nn.Sequential(*blocks)
    stem = {"conv1": conv(3, 64, 7, 2), "bn1": nn.BatchNorm2d(64), "act1": nn.ReLU()}
    return named(**stem, maxpool=nn.MaxPool2d(3, 2, 1), **stages, **classifier(channels))


def classifier(channels: int) -> dict[str, nn.Module]:
    return {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(channels, 1000)}


def mobilenet_v2() -> nn.Module:
    widths = [16] + [24] * 2 + [32] * 3 + [64] * 4 + [96] * 3 + [160] * 3 + [320]
    blocks = nn.Sequential()
    for number, (inputs, outputs) in enumerate(zip([32, *widths], widths, strict=False)):
        wide = inputs * (6 if number else 1)
        stride = 2 if number in (1, 3, 6, 13) else 1
        block = named(
            expand=conv_bn(conv(inputs, wide, 1), nn.ReLU6()) if number else None,
            depthwise=conv_bn(conv(wide, wide, 3, stride, groups=wide), nn.ReLU6()),
            project=conv_bn(conv(wide, outputs, 1)),
        )
        blocks.append(Residual(OrderedDict(block.named_children())) if inputs == outputs else block)
    stem = conv_bn(conv(3, 32, 3, 2), nn.ReLU6())
    head = conv_bn(conv(320, 1280, 1), nn.ReLU6())
    return named(stem=stem, blocks=blocks, head=head, **classifier(1280))


def style() -> nn.Module:
    def layer(
        inputs: int, outputs: int, kernel: int = 3, stride: int = 1, *, up: bool = False, relu: bool = True
    ) -> nn.Module:
        return named(
            upsample=nn.Upsample(scale_factor=2) if up else None,
            pad=nn.ReflectionPad2d(kernel // 2),
            conv=nn.Conv2d(inputs, outputs, kernel, stride),
            norm=nn.InstanceNorm2d(outputs, affine=True),
            act=nn.ReLU() if relu else None,
        )

    return named(
        stem=layer(3, 32, 9),
        down=nn.Sequential(layer(32, 64, stride=2), layer(64, 128, stride=2)),
        blocks=nn.Sequential(*(Residual(layer(128, 128), layer(128, 128, relu=False)) for _ in range(5))),
        up=nn.Sequential(layer(128, 64, up=True), layer(64, 32, up=True)),
        head=named(pad=nn.ReflectionPad2d(4), conv=nn.Conv2d(32, 3, 9)),
    )


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = (16, 32, 64, 128)
        self.down = nn.ModuleList(map(self.level, (3, *widths), widths))
        self.bottom = self.level(128, 256)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths)
        self.up = nn.ModuleList(self.level(2 * width, width) for width in widths)
        self.head = nn.Conv2d(16, 2, 1)

    @staticmethod
    def level(inputs: int, width: int) -> nn.Module:
        return nn.Sequential(*(conv_bn(conv(channels, width, 3), nn.ReLU()) for channels in (inputs, width)))

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level in self.down:
            skips.append(level(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for depth in reversed(range(len(skips))):
            x = self.up[depth](torch.cat([skips[depth], self.grow[depth](x)], dim=1))
        scores: Tensor = self.head(x)
        return scores


TWINS: dict[str, Callable[[], nn.Module]] = {
    "resnet18": lambda: resnet((2, 2, 2, 2), bottleneck=False),
    "resnet50": lambda: resnet((3, 4, 6, 3), bottleneck=True),
    "mobilenet_v2": mobilenet_v2,
    "style": style,
    "unet": UNet,
}


def twin(name: str, seed: int = 0) -> nn.Module:
    """A zoo network's twin, ready for inference, in which no norm is close to the identity."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = TWINS[name]()
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d | nn.InstanceNorm2d):
                layer.weight.uniform_(0.5, 1.0)
                layer.bias.normal_(0.2, 0.2)
                layer.momentum = 1.0
        # Measured statistics keep the signal alive to the last layer, as in a trained network.
        model.train()(torch.randn(4, 3, 96, 96))
    return model.eval()


def zoo_graph(name: str, model: nn.Module) -> ty.Graph:
    """The zoo's network with the weights of its twin."""
    graph = zoo.network(name).build()
    zoo.load_state_dict(graph, {key: value.numpy() for key, value in model.state_dict().items()})
    return graph


def reference(model: nn.Module, x: np.ndarray) -> np.ndarray:
    """The model's result, computed in float64."""
    with torch.no_grad():
        result: Tensor = copy.deepcopy(model).double()(torch.tensor(x, dtype=torch.float64))
    return result.numpy()


def export(model: nn.Module, shape: Sequence[int], path: Path) -> Path:
    """Write the model as ONNX, from "x" of this shape to "y"."""
    with warnings.catch_warnings():
        # The tracing exporter is deprecated, but every peer reads what it writes.
        warnings.simplefilter("ignore")
        example = (torch.zeros(*shape),)
        torch.onnx.export(
            model, example, path, input_names=["x"], output_names=["y"], opset_version=17, dynamo=False
        )
    return path
