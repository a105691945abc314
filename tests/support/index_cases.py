"""The rows of `CASES` for the filters that index, sort, sample or recur."""

import numpy as np
import torch
from onnx_models import random
from torch.nn import functional as F

import tilery as ty

ROWS = (5, 7)
AT = np.int64([[0, 4, 4, 1], [3, 0, 4, 2]])
POINTS = np.int64([[0, 1], [4, -1], [2, 2]])
BOXES = np.float32([[0.5, 1, 8, 6], [-3, -2, 4.5, 3.2], [6, 4, 14, 9], [2, 2, 2.2, 2.1]])
OF_IMAGE = np.int64([1, 0, 1, 0])


def put(x, updates, accumulate=False):
    return x.index_put(tuple(torch.tensor(POINTS).T), updates, accumulate)


def roi_align(size, scale, samples, aligned):
    """From the definition in the Mask R-CNN paper, as matrices that average each bin's bilinear samples."""

    def matrix(low, high, bins, length):
        low, high = low * scale - aligned / 2, high * scale - aligned / 2
        step = (high - low if aligned else max(high - low, 1)) / bins
        count, weights = samples or int(np.ceil(step)), np.zeros((bins, length))
        for row, k in np.ndindex(bins, count):
            at = low + (row + (k + 0.5) / count) * step
            if -1 <= at <= length:
                weights[row] += np.maximum(1 - abs(np.arange(length) - np.clip(at, 0, length - 1)), 0) / count
        return torch.tensor(weights)

    def expected(x):
        return torch.stack(
            [
                matrix(y1, y2, size, x.shape[2]) @ x[image] @ matrix(x1, x2, size, x.shape[3]).T
                for (x1, y1, x2, y2), image in zip(BOXES.tolist(), OF_IMAGE, strict=True)
            ]
        )

    return expected


def sums_of_later_channels(x):
    return torch.cat([x[:, 1:], torch.zeros_like(x[:, :1])], 1).flip(1).cumsum(1).flip(1)


def greedy_nms(boxes, scores, most_overlap):
    kept, (low, high) = [], np.sort(np.reshape(boxes, (-1, 2, 2)), 1).transpose(1, 0, 2)
    areas = (high - low).prod(1)
    for n in np.argsort(-np.asarray(scores), kind="stable"):
        common = np.maximum(np.minimum(high[n], high[kept]) - np.maximum(low[n], low[kept]), 0).prod(1)
        if not (common > most_overlap * (areas[n] + areas[kept] - common)).any():
            kept.append(n)
    return np.int64(kept)


def deformed(weight, groups):
    """Each tap is a `grid_sample` of its own."""

    def expected(x, offsets):
        height, width = x.shape[2:]
        down, across = torch.meshgrid(*(torch.arange(n - 1.0) for n in (height, width)), indexing="ij")
        shifts, taps = offsets.unflatten(1, (2, 4, 2)), []
        for tap in range(4):
            grids = [
                torch.stack(
                    [
                        (across + tap % 2 + s[:, tap, 1]) / (width - 1),
                        (down + tap // 2 + s[:, tap, 0]) / (height - 1),
                    ],
                    -1,
                )
                for s in shifts.unbind(1)
            ]
            halves = zip(x.chunk(2, 1), grids, strict=True)
            taps.append(
                torch.cat([F.grid_sample(half, 2 * grid - 1, align_corners=True) for half, grid in halves], 1)
            )
        return F.conv2d(
            torch.stack(taps, 2).flatten(1, 2), weight().flatten(1)[..., None, None], groups=groups
        )

    return expected


def recurrent(case, t, function, gates, reverse=False, **options):
    shapes = (gates * 4, 3), (gates * 4, 4), (gates * 4,), (gates * 4,)
    weights = [random(*shape, seed=seed) / 2 for seed, shape in enumerate(shapes)]
    kernel = getattr(torch, f"rnn_{options.get('activation', 'tanh')}" if gates == 1 else function.__name__)

    def expected(x):
        zeros = torch.zeros(1, x.shape[1], 4, dtype=torch.float64)
        flip = (lambda v: v.flip(0)) if reverse else (lambda v: v)
        state = [zeros, zeros] if gates == 4 else zeros
        y, *lasts = kernel(flip(x), state, [*map(t, weights)], True, 1, 0.0, False, False, False)
        return flip(y), *(last[0] for last in lasts)

    return case(
        function,
        expected,
        shapes=[(5, 2, 3)],
        weights=weights,
        reverse=reverse,
        values=lambda x: x,
        **options,
    )


def rotated(x, cos, sin):
    a, b, rest = x.split([2, 2, 3], -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], -1)


def distinct(x):
    values, *others = np.unique(x, return_index=True, return_inverse=True, return_counts=True)
    return tuple(torch.tensor(array.reshape(-1)) for array in (values, *others))


def rows(case, t, whole, integers):
    def small(x):
        return x * 0.7

    def with_zeros(x):
        return np.where(abs(x) < 0.3, np.float32(0), x)

    heads, indices = [(2, 4, 5, 6), (2, 2, 7, 6), (2, 2, 7, 3)], torch.tensor(AT)
    mask = np.tril(np.ones((5, 7), bool), -1)
    weight = random(4, 3, 2, 2), random(4, 6, 2, 2)
    yield from (
        case(getattr(ty, name), getattr(torch, name), values=lambda x: abs(x) ** 2 - 0.1)
        for name in ("log1p", "expm1")
    )
    for name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
        yield case(getattr(ty, name), getattr(torch, name), shapes=[ROWS, ROWS], values=integers)
    yield case(ty.shift_left, lambda x: x << 3, 3, values=integers)
    yield case(ty.shift_right, lambda x: x >> 63, 70, values=integers)
    yield case(ty.cumsum, lambda x: x.cumsum(2), 2)
    yield case(ty.cumsum, sums_of_later_channels, 1, reverse=True, exclusive=True)
    yield case(ty.cumprod, lambda x: x.cumprod(1), 1, shapes=[ROWS], values=with_zeros)
    yield case(ty.log_cumsum_exp, lambda x: x.logcumsumexp(-1), -1)
    yield case(ty.argsort, lambda x: x.argsort(dim=1, descending=True, stable=True), 1, True, values=whole)
    yield case(ty.sort, lambda x: x.sort(2)[0], 2)
    yield case(ty.top_k, lambda x: tuple(x.topk(3)), 3)
    yield case(ty.top_k, lambda x: tuple(x.topk(2, 1, False)), 2, 1, False)
    yield case(ty.gather_elements, lambda x: x.gather(0, indices), AT, 0, shapes=[ROWS])
    yield case(ty.gather_nd, lambda x: x[tuple(torch.tensor(POINTS).T)], POINTS, shapes=[(*ROWS, 3)])
    yield case(
        ty.scatter,
        lambda x: x.index_fill(1, torch.tensor([2, 0]), 1.5),
        [2, 0],
        np.full((5, 2), 1.5),
        1,
        shapes=[ROWS],
    )

    def given_indices(function, at):
        def filter_(x, updates, *arguments):
            return function(x, at, updates, *arguments)

        filter_.__name__, filter_.__wrapped__ = function.__name__, function
        return filter_

    for ours, theirs in {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}.items():
        reference = lambda x, new, how=theirs: x.scatter_reduce(0, indices, new, how)  # noqa: E731
        yield case(
            given_indices(ty.scatter_elements, AT), reference, 0, ours, shapes=[ROWS, AT.shape], values=whole
        )
    yield case(given_indices(ty.scatter_nd, POINTS), put, shapes=[(*ROWS, 3), (3, 3)])
    yield case(
        given_indices(ty.scatter_nd, POINTS), lambda x, new: put(x, new, True), "sum", shapes=[ROWS, ()]
    )
    yield case(ty.triu, lambda x: x.triu(2), 2)
    yield case(ty.tril, lambda x: x.tril(-1), -1)
    yield case(ty.one_hot, lambda x: F.one_hot(x, 4).double(), 4, values=lambda x: integers(x) % 4)
    yield case(ty.unfold, lambda x: F.unfold(x, 3, 2, 1, 2), 3, 2, 1, 2)
    yield case(ty.fold, lambda x: F.fold(x, (4, 5), 2, 1, 1, 2), (4, 5), 2, 1, 1, 2, shapes=[(2, 12, 9)])
    for mode, border, corners in [
        ("bilinear", "zeros", False),
        ("bilinear", "reflection", True),
        ("bicubic", "border", False),
        ("nearest", "reflection", False),
    ]:
        reference = lambda x, grid, a=(mode, border, corners): F.grid_sample(x, grid, *a)  # noqa: E731
        yield case(
            ty.grid_sample,
            reference,
            mode,
            border,
            corners,
            shapes=[(2, 6, 7, 10), (2, 3, 4, 2)],
            values=small,
        )
    for groups, own in zip((2, 1), weight, strict=True):
        reference = deformed(lambda own=own: t(own), groups)
        yield case(
            ty.deform_conv,
            reference,
            shapes=[(2, 6, 5, 6), (2, 16, 4, 5)],
            weight=own,
            bias=False,
            groups=groups,
            values=small,
        )
    for settings in [(3, 1.0, 2, False), (2, 0.75, 0, True)]:
        yield case(ty.roi_align, roi_align(*settings), BOXES, OF_IMAGE, *settings)
    yield case(
        ty.nms,
        lambda b, s: torch.tensor(greedy_nms(b.detach().numpy(), s.detach().numpy(), 0.3)),
        0.3,
        shapes=[(200, 4), (200,)],
    )
    yield case(ty.nonzero, torch.nonzero, values=whole)
    yield case(ty.compress, lambda x: x[:, [0, 3, 4]], np.int64([1, 0, 0, 1, 1, 0]) > 0, 1)
    yield case(ty.unique, distinct, values=integers)
    yield case(
        ty.attention,
        lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True),
        shapes=heads,
        values=small,
    )
    yield case(
        ty.attention,
        lambda *x: F.scaled_dot_product_attention(*x, torch.tensor(mask), enable_gqa=True, scale=0.3),
        mask,
        scale=0.3,
        shapes=heads,
        values=small,
    )
    yield case(
        ty.attention,
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
        causal=True,
        shapes=[(2, 5, 4)] * 3,
        values=small,
    )
    yield case(ty.rotary_embedding, rotated, shapes=[(2, 5, 7), (5, 2), (5, 2)])

    def einsum(*values, equation):
        return ty.einsum(equation, *values)

    einsum.__wrapped__ = ty.einsum
    for equation, shapes in {
        "...ij,...kj->...ki": [(2, 1, 3, 5), (4, 6, 5)],
        "bii,ij,c->jb": [(2, 3, 3), (3, 4), (5,)],
        "i,j": [(3,), (4,)],
    }.items():
        yield case(einsum, lambda *x, own=equation: torch.einsum(own, *x), shapes=shapes, equation=equation)
    yield recurrent(case, t, ty.lstm, 4)
    yield recurrent(case, t, ty.gru, 3, reverse=True)
    yield recurrent(case, t, ty.rnn, 1, activation="relu")
