"""Stencil pipelines from image processing. One text serves both Tilery and Halide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn import functional

Image = Callable[..., Any]
"""An element, from its indices."""
GAUSSIAN = (0.0044, 0.054, 0.242, 0.3992, 0.242, 0.054, 0.0044)


class Language(Protocol):
    """What a pipeline needs beyond arithmetic."""

    def stage(self, shape: Sequence[int], element: Image) -> Image: ...
    def clamped(self, image: Image, shape: Sequence[int]) -> Image: ...
    def total(self, shape: Sequence[int], window: Sequence[int], term: Image) -> Image: ...
    def exp(self, x: Any) -> Any: ...
    def sqrt(self, x: Any) -> Any: ...
    def real(self, x: Any) -> Any: ...
    def minimum(self, a: Any, b: Any) -> Any: ...
    def maximum(self, a: Any, b: Any) -> Any: ...


@dataclass(frozen=True)
class Stencil:
    """A pipeline from one image to another of the same shape, and the ways to compose it in PyTorch."""

    shape: tuple[int, ...]
    pipeline: Callable[[Language, Image, tuple[int, ...]], Image]
    eager: Sequence[Callable[[torch.Tensor], torch.Tensor]]


def _edges(x: torch.Tensor, radius: int) -> torch.Tensor:
    return functional.pad(x[None], (radius,) * 4, "replicate")[0]


def _shifts(x: torch.Tensor, radius: int) -> list[torch.Tensor]:
    padded, (height, width), side = _edges(x, radius), x.shape[-2:], range(2 * radius + 1)
    return [padded[..., i : i + height, j : j + width] for i in side for j in side]


def _filtered(x: torch.Tensor, taps: Any) -> torch.Tensor:
    weight = torch.tensor(np.array(taps, np.float32)).expand(len(x), 1, -1, -1)
    return functional.conv2d(x[None], weight, groups=len(x))[0]


def _blurred(lang: Language, x: Image, shape: tuple[int, ...], taps: Sequence[float]) -> Image:
    wide, radius = lang.clamped(x, shape), len(taps) // 2
    down = lang.stage(shape, lambda c, i, j: sum(w * wide(c, i + k - radius, j) for k, w in enumerate(taps)))
    wider = lang.clamped(down, shape)
    return lang.stage(shape, lambda c, i, j: sum(w * wider(c, i, j + k - radius) for k, w in enumerate(taps)))


def unsharp(lang: Language, x: Image, shape: tuple[int, ...]) -> Image:
    blurred = _blurred(lang, x, shape, GAUSSIAN)
    return lang.stage(shape, lambda c, i, j: 2.0 * x(c, i, j) - blurred(c, i, j))


def _unsharp_by_convolution(x: torch.Tensor) -> torch.Tensor:
    return 2 * x - _filtered(_filtered(_edges(x, 3), np.array([GAUSSIAN]).T), [GAUSSIAN])


def _unsharp_by_shifts(x: torch.Tensor) -> torch.Tensor:
    padded, (height, width) = _edges(x, 3), x.shape[1:]
    down, result = padded[:, :height] * GAUSSIAN[0], 2 * x
    for k, weight in enumerate(GAUSSIAN[1:], 1):
        down.add_(padded[:, k : k + height], alpha=weight)
    for k, weight in enumerate(GAUSSIAN):
        result.sub_(down[:, :, k : k + width], alpha=weight)
    return result


def _gradients(lang: Language, x: Image, shape: tuple[int, ...]) -> tuple[Image, Image]:
    wide, taps = lang.clamped(x, shape), ((-1, 1.0), (0, 2.0), (1, 1.0))
    across = lang.stage(
        shape, lambda c, i, j: sum(w * (wide(c, i + k, j + 1) - wide(c, i + k, j - 1)) for k, w in taps)
    )
    down = lang.stage(
        shape, lambda c, i, j: sum(w * (wide(c, i + 1, j + k) - wide(c, i - 1, j + k)) for k, w in taps)
    )
    return across, down


def _eager_gradients(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    padded = _edges(x, 1)
    across, down = padded[:, :, 2:] - padded[:, :, :-2], padded[:, 2:] - padded[:, :-2]
    across = (across[:, 2:] + across[:, :-2]).add_(across[:, 1:-1], alpha=2)
    return across, (down[:, :, 2:] + down[:, :, :-2]).add_(down[:, :, 1:-1], alpha=2)


def sobel(lang: Language, x: Image, shape: tuple[int, ...]) -> Image:
    gx, gy = _gradients(lang, x, shape)
    return lang.stage(shape, lambda *at: lang.sqrt(gx(*at) * gx(*at) + gy(*at) * gy(*at)))


def _eager_sobel(x: torch.Tensor) -> torch.Tensor:
    gx, gy = _eager_gradients(x)
    return gx.mul_(gx).addcmul_(gy, gy).sqrt_()


def harris(lang: Language, x: Image, shape: tuple[int, ...]) -> Image:
    gx, gy = _gradients(lang, x, shape)

    def window(a: Image, b: Image) -> Image:
        product = lang.clamped(lang.stage(shape, lambda *at: a(*at) * b(*at)), shape)
        return lang.stage(
            shape, lambda c, i, j: sum(product(c, i + r, j + s) for r in (-1, 0, 1) for s in (-1, 0, 1))
        )

    xx, yy, xy = window(gx, gx), window(gy, gy), window(gx, gy)

    def response(*at: Any) -> Any:
        trace = xx(*at) + yy(*at)
        return xx(*at) * yy(*at) - xy(*at) * xy(*at) - 0.04 * trace * trace

    return lang.stage(shape, response)


def _eager_harris(x: torch.Tensor) -> torch.Tensor:
    def window(product: torch.Tensor) -> torch.Tensor:
        padded = _edges(product, 1)
        rows = (padded[:, 2:] + padded[:, :-2]).add_(padded[:, 1:-1])
        return (rows[:, :, 2:] + rows[:, :, :-2]).add_(rows[:, :, 1:-1])

    gx, gy = _eager_gradients(x)
    xx, yy, xy = window(gx * gx), window(gy * gy), window(gx * gy)
    trace = xx + yy
    return xx.mul_(yy).addcmul_(xy, xy, value=-1).addcmul_(trace, trace, value=-0.04)


def opening(lang: Language, x: Image, shape: tuple[int, ...]) -> Image:
    """Erosion and then dilation, by a 5×5 square."""

    def along(image: Image, choose: Callable[[Any, Any], Any], down: int) -> Image:
        wide = lang.clamped(image, shape)

        def element(c: Any, i: Any, j: Any) -> Any:
            result, *others = (wide(c, i + k * down, j + k * (1 - down)) for k in range(-2, 3))
            for other in others:
                result = choose(result, other)
            return result

        return lang.stage(shape, element)

    for choose in (lang.minimum, lang.maximum):
        x = along(along(x, choose, 1), choose, 0)
    return x


def _eager_opening(x: torch.Tensor) -> torch.Tensor:
    for choose in (torch.minimum, torch.maximum):
        padded = _edges(x, 2)
        for axis in (1, 2):
            first, second, *others = (padded.narrow(axis, k, x.shape[axis]) for k in range(5))
            padded = choose(first, second)
            for other in others:
                choose(padded, other, out=padded)
        x = padded
    return x


def _opening_by_pooling(x: torch.Tensor) -> torch.Tensor:
    return functional.max_pool2d(-functional.max_pool2d(-x, 5, 1, 2), 5, 1, 2)


def bilateral(lang: Language, x: Image, shape: tuple[int, ...]) -> Image:
    wide = lang.clamped(x, shape)

    def weight(c: Any, i: Any, j: Any, r: Any, s: Any) -> Any:
        difference = wide(c, i + r - 2, j + s - 2) - x(c, i, j)
        return lang.exp(
            difference * difference * -2.0 - lang.real((r - 2) * (r - 2) + (s - 2) * (s - 2)) * 0.125
        )

    above = lang.total(
        shape, (5, 5), lambda c, i, j, r, s: weight(c, i, j, r, s) * wide(c, i + r - 2, j + s - 2)
    )
    below = lang.total(shape, (5, 5), weight)
    return lang.stage(shape, lambda *at: above(*at) / below(*at))


def _eager_bilateral(x: torch.Tensor) -> torch.Tensor:
    above, below = torch.zeros_like(x), torch.zeros_like(x)
    for tap, other in enumerate(_shifts(x, 2)):
        weight = (
            (other - x).square_().mul_(-2).sub_(((tap // 5 - 2) ** 2 + (tap % 5 - 2) ** 2) * 0.125).exp_()
        )
        above.addcmul_(weight, other)
        below.add_(weight)
    return above.div_(below)


def diffusion(lang: Language, x: Image, shape: tuple[int, ...]) -> Image:
    """Six steps of the heat equation."""

    def step(u: Image) -> Image:
        return lang.stage(
            shape,
            lambda c, i, j: (
                0.2 * (u(c, i, j) + u(c, i - 1, j) + u(c, i + 1, j) + u(c, i, j - 1) + u(c, i, j + 1))
            ),
        )

    for _ in range(6):
        x = step(lang.clamped(x, shape))
    return x


def _eager_diffusion(x: torch.Tensor) -> torch.Tensor:
    for _ in range(6):
        _, up, _, left, middle, right, _, down, _ = _shifts(x, 1)
        x = (up + down).add_(left).add_(right).add_(middle).mul_(0.2)
    return x


STENCILS = {
    "unsharp": Stencil((3, 720, 1280), unsharp, (_unsharp_by_convolution, _unsharp_by_shifts)),
    "sobel": Stencil((1, 1080, 1920), sobel, (_eager_sobel,)),
    "harris": Stencil((1, 1080, 1920), harris, (_eager_harris,)),
    "opening": Stencil((1, 1080, 1920), opening, (_eager_opening, _opening_by_pooling)),
    "bilateral": Stencil((1, 480, 640), bilateral, (_eager_bilateral,)),
    "diffusion": Stencil((1, 1000, 1000), diffusion, (_eager_diffusion,)),
}
