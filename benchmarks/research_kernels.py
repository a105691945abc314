"""Layers from vision research that no library has, as tensor expressions and as eager PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from tvm import te


@dataclass(frozen=True)
class Kernel:
    """The last `weights` of its inputs are parameters."""

    shapes: Sequence[tuple[int, ...]]
    definition: Callable[..., Any]
    eager: Sequence[Callable[..., torch.Tensor]]
    weights: int = 0


def _axes(*extents: Any) -> list[Any]:
    return [te.reduce_axis((0, extent)) for extent in extents]


def _padded(x: Any, radius: int) -> Any:
    *front, height, width = x.shape

    def element(*at: Any) -> Any:
        i, j = at[-2] - radius, at[-1] - radius
        return te.if_then_else(te.all(i >= 0, i < height, j >= 0, j < width), x[(*at[:-2], i, j)], 0.0)

    return te.compute((*front, height + 2 * radius, width + 2 * radius), element)


def product(a: Any, b: Any) -> Any:
    (k,) = _axes(a.shape[1])
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))


def _window(x: Any, weight: Any, term: Callable[[Any, Any], Any]) -> Any:
    padded, (c, r, s) = _padded(x, 1), _axes(*weight.shape[1:])
    shape = x.shape[0], weight.shape[0], *x.shape[2:]
    return te.compute(
        shape, lambda n, o, i, j: te.sum(term(padded[n, c, i + r, j + s], weight[o, c, r, s]), axis=[c, r, s])
    )


def convolution(x: Any, weight: Any) -> Any:
    return _window(x, weight, lambda a, b: a * b)


def adder(x: Any, weight: Any) -> Any:
    """AdderNet's layer, which has distances in place of products."""
    return _window(x, weight, lambda a, b: te.abs(a - b))


def _eager_adder(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    patches = functional.unfold(x, 3, padding=1).transpose(1, 2).contiguous()
    return torch.cdist(weight.flatten(1)[None], patches, p=1).reshape(len(x), len(weight), *x.shape[2:])


def min_plus(a: Any, b: Any) -> Any:
    (k,) = _axes(a.shape[1])
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.min(a[i, k] + b[k, j], axis=k))


def _eager_min_plus(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.cat([(rows[:, :, None] + b).amin(1) for rows in torch.split(a, 2)])


def chamfer(a: Any, b: Any) -> Any:
    """For each point of `a`, the squared distance to the nearest of `b`."""
    (k,) = _axes(b.shape[0])
    return te.compute(a.shape[:1], lambda i: te.min(sum((a[i, d] - b[k, d]) ** 2 for d in range(3)), axis=k))


def _eager_chamfer(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    squares = b.square().sum(1)
    nearest = [torch.addmm(squares, rows, b.T, alpha=-2).amin(1) for rows in torch.split(a, 64)]
    return torch.cat(nearest) + a.square().sum(1)


def correlation(a: Any, b: Any) -> Any:
    """FlowNet's cost volume, over displacements of up to four pixels."""
    padded, (c,) = _padded(b, 4), _axes(a.shape[0])
    return te.compute(
        (81, *a.shape[1:]), lambda d, i, j: te.sum(a[c, i, j] * padded[c, i + d // 9, j + d % 9], axis=c)
    )


def _eager_correlation(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    padded, (height, width) = functional.pad(b, (4,) * 4), a.shape[1:]
    return torch.stack(
        [(a * padded[:, i : i + height, j : j + width]).sum(0) for i in range(9) for j in range(9)]
    )


def involution(x: Any, filters: Any) -> Any:
    """Each pixel has a 7×7 filter of its own, which all channels share."""
    padded, (r, s) = _padded(x, 3), _axes(7, 7)
    return te.compute(
        x.shape, lambda c, i, j: te.sum(padded[c, i + r, j + s] * filters[r, s, i, j], axis=[r, s])
    )


def _eager_involution(x: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
    padded, (height, width), result = functional.pad(x, (3,) * 4), x.shape[1:], torch.zeros_like(x)
    for i in range(7):
        for j in range(7):
            result.addcmul_(padded[:, i : i + height, j : j + width], filters[i, j])
    return result


def response_norm(x: Any) -> Any:
    """ConvNeXt V2's global response normalization."""
    (i, j), (c,) = _axes(*x.shape[2:]), _axes(x.shape[1])
    squares = te.compute(x.shape[:2], lambda n, c: te.sum(x[n, c, i, j] ** 2, axis=[i, j]))
    total = te.compute(x.shape[:1], lambda n: te.sum(te.sqrt(squares[n, c]), axis=c))
    gain = te.compute(x.shape[:2], lambda n, c: 1 + te.sqrt(squares[n, c]) / (total[n] / x.shape[1] + 1e-6))
    return te.compute(x.shape, lambda n, c, i, j: x[n, c, i, j] * gain[n, c])


def _eager_response_norm(x: torch.Tensor) -> torch.Tensor:
    norms = torch.linalg.vector_norm(x, dim=(2, 3), keepdim=True)
    return x.mul(1 + norms / (norms.mean(1, keepdim=True) + 1e-6))


def soft_argmax(cost: Any) -> Any:
    """The expected disparity under a softmax over the first axis, as stereo networks end."""

    def over_depth(reduce: Any, term: Callable[..., Any]) -> Any:
        (d,) = _axes(cost.shape[0])
        return te.compute(cost.shape[1:], lambda i, j: reduce(term(d, i, j), axis=d))

    top = over_depth(te.max, lambda d, i, j: cost[d, i, j])
    below = over_depth(te.sum, lambda d, i, j: te.exp(cost[d, i, j] - top[i, j]))
    above = over_depth(te.sum, lambda d, i, j: te.exp(cost[d, i, j] - top[i, j]) * d.var.astype("float32"))
    return te.compute(top.shape, lambda i, j: above[i, j] / below[i, j])


def _eager_soft_argmax(cost: torch.Tensor) -> torch.Tensor:
    return (torch.arange(len(cost), dtype=cost.dtype) @ cost.softmax(0).flatten(1)).reshape(cost.shape[1:])


KERNELS = {
    "product": Kernel([(512, 512), (512, 512)], product, [torch.matmul]),
    "convolution": Kernel(
        [(1, 64, 56, 56), (64, 64, 3, 3)], convolution, [lambda x, w: functional.conv2d(x, w, padding=1)], 1
    ),
    "adder": Kernel([(1, 32, 28, 28), (64, 32, 3, 3)], adder, [_eager_adder], 1),
    "min-plus": Kernel([(256, 256), (256, 256)], min_plus, [_eager_min_plus]),
    "chamfer": Kernel([(2048, 3), (2048, 3)], chamfer, [_eager_chamfer]),
    "correlation": Kernel([(64, 48, 64), (64, 48, 64)], correlation, [_eager_correlation]),
    "involution": Kernel([(64, 56, 56), (7, 7, 56, 56)], involution, [_eager_involution]),
    "response-norm": Kernel([(4, 192, 28, 28)], response_norm, [_eager_response_norm]),
    "soft-argmax": Kernel([(48, 128, 256)], soft_argmax, [_eager_soft_argmax]),
}
