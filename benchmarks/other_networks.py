"""Networks unlike the zoo's, so that no default is fitted to those five. Each has its input shape."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.networks import Residual, classifier, conv, conv_bn, resnet


def _block(inputs: int, outputs: int, stride: int, *layers: nn.Module) -> nn.Module:
    return (Residual if stride == 1 and inputs == outputs else nn.Sequential)(*layers)


def grouped() -> nn.Module:
    """ResNeXt's blocks: 32 groups, of 4 to 32 channels."""
    layers: list[nn.Module] = [conv_bn(conv(3, 64, 7, 2), nn.ReLU()), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for stage, width in enumerate((128, 256, 512, 1024)):
        for stride in (2 if stage else 1, 1):
            narrow = conv_bn(conv(inputs, width, 1), nn.ReLU())
            middle = conv_bn(conv(width, width, 3, stride, groups=32), nn.ReLU())
            layers += [
                _block(inputs, 2 * width, stride, narrow, middle, conv_bn(conv(width, 2 * width, 1))),
                nn.ReLU(),
            ]
            inputs = 2 * width
    return nn.Sequential(*layers, *classifier(inputs).values())


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, squeezed, 1),
            nn.SiLU(),
            nn.Conv2d(squeezed, channels, 1),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        gate: Tensor = self.gate(x)
        return x * gate


def excited() -> nn.Module:
    """EfficientNet-B0's blocks: 3×3 and 5×5 depthwise, squeeze-and-excite, and SiLU."""
    # expansion, kernel, stride, channels, blocks
    stages = [
        (1, 3, 1, 16, 1),
        (6, 3, 2, 24, 2),
        (6, 5, 2, 40, 2),
        (6, 3, 2, 80, 3),
        (6, 5, 1, 112, 3),
        (6, 5, 2, 192, 4),
    ]
    layers: list[nn.Module] = [conv_bn(conv(3, 32, 3, 2), nn.SiLU())]
    inputs = 32
    for expansion, kernel, first_stride, outputs, count in stages:
        for stride in (first_stride, *(1,) * (count - 1)):
            wide = inputs * expansion
            parts = [
                conv_bn(conv(inputs, wide, 1), nn.SiLU()),
                conv_bn(conv(wide, wide, kernel, stride, groups=wide), nn.SiLU()),
                SqueezeExcite(wide, inputs // 4),
                conv_bn(conv(wide, outputs, 1)),
            ]
            layers.append(_block(inputs, outputs, stride, *parts[expansion == 1 :]))
            inputs = outputs
    return nn.Sequential(*layers, conv_bn(conv(inputs, 1280, 1), nn.SiLU()), *classifier(1280).values())


def transposed() -> nn.Module:
    """A DCGAN-like decoder."""
    layers: list[nn.Module] = []
    for width in (256, 128, 64, 32):
        layers += [
            nn.ConvTranspose2d(2 * width, width, 4, 2, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh())


def odd() -> nn.Module:
    """Sizes and channel counts that fit no vector, and a dilated layer."""
    shapes = [
        (3, 21, 5, 2),
        (21, 37, 3, 1),
        (37, 53, 3, 2),
        (53, 75, 1, 1),
        (75, 75, 3, 1),
        (75, 99, 5, 2),
        (99, 131, 3, 1),
    ]
    layers = [conv_bn(conv(*shape), nn.LeakyReLU(0.1)) for shape in shapes]
    return nn.Sequential(*layers, nn.Conv2d(131, 67, 3, padding=6, dilation=6), *classifier(67).values())


class Attention(nn.Module):
    """Among an image's pixels, with four heads."""

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        queries, keys, values = x.reshape(batch, 3, 4, channels // 12, height * width).unbind(1)
        shares = (queries.transpose(2, 3) @ keys * 0.2).softmax(-1)
        return (values @ shares.transpose(2, 3)).reshape(batch, channels // 3, height, width)


def denoiser() -> nn.Module:
    """A diffusion model's blocks: group norm, SiLU, and attention at the lowest resolution."""

    def block(width: int) -> nn.Module:
        halves = ([nn.GroupNorm(8, width), nn.SiLU(), conv(width, width, 3)] for _ in range(2))
        return _block(width, width, 1, *(layer for half in halves for layer in half))

    attention = _block(128, 128, 1, nn.GroupNorm(8, 128), conv(128, 384, 1), Attention(), conv(128, 128, 1))
    down = [conv(3, 32, 3), block(32), conv(32, 64, 3, 2), block(64), conv(64, 128, 3, 2), block(128)]
    up = ([nn.Upsample(scale_factor=2), conv(2 * width, width, 3), block(width)] for width in (64, 32))
    return nn.Sequential(*down, attention, *(layer for level in up for layer in level), conv(32, 3, 3))


OTHERS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "grouped": (grouped, (1, 3, 224, 224)),
    "excited": (excited, (1, 3, 224, 224)),
    "transposed": (transposed, (1, 512, 8, 8)),
    "odd": (odd, (1, 3, 211, 173)),
    "denoiser": (denoiser, (1, 3, 96, 96)),
    "batch6": (lambda: resnet((2, 2, 2, 2), bottleneck=False), (6, 3, 128, 128)),
}


def other(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    """A seeded network, with batch statistics measured so that the signal reaches its output."""
    build, shape = OTHERS[name]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = build()
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
        model.train()(torch.randn(2, *shape[1:]))
    return model.eval(), shape
