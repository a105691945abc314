"""Random definitions for `ty.compute`. Each also runs on NumPy's arrays of indices, in float64."""

import functools
import types

import numpy as np
from tvm import te


def _te_fold(how, shape, extents, term):
    steps = [te.reduce_axis((0, n)) for n in extents]
    return te.compute(shape, lambda *at: getattr(te, how)(term(*at, *(k.var for k in steps)), axis=steps))


def _numpy_stage(shape, element):
    array = np.broadcast_to(element(*np.indices(shape, sparse=True)), shape)
    return _Array(array)


class _Array:
    def __init__(self, values):
        self.values, self.shape = np.asarray(values, np.float64), np.shape(values)

    def __call__(self, *index):
        # Both sides of a `where` are read, so an index that is out of bounds gives a NaN to discard.
        is_inside = functools.reduce(
            np.logical_and, ((i >= 0) & (i < n) for i, n in zip(index, self.shape, strict=True)), True
        )
        return np.where(
            is_inside, self.values[tuple(i % n for i, n in zip(index, self.shape, strict=True))], np.nan
        )


def _numpy_fold(how, shape, extents, term):
    axes = tuple(range(len(shape), len(shape) + len(extents)))
    return _Array(getattr(np, how)(_numpy_stage((*shape, *extents), term).values, axes))


TE = types.SimpleNamespace(
    stage=lambda shape, element: te.compute(shape, lambda *at: element(*at)),
    fold=_te_fold,
    where=te.if_then_else,
    minimum=te.min,
    maximum=te.max,
    tanh=te.tanh,
    whole=lambda x: x.astype("int64"),
    real=lambda x: x.astype("float32"),
)
NUMPY = types.SimpleNamespace(
    stage=_numpy_stage,
    fold=_numpy_fold,
    where=np.where,
    minimum=np.minimum,
    maximum=np.maximum,
    tanh=np.tanh,
    whole=lambda x: x.astype(np.int64),
    real=lambda x: x,
)


def evaluated(definition, *arrays):
    return definition(NUMPY, *map(_Array, arrays)).values


def bordered(lang, x, mode):
    """`x` over all indices of its last two axes. A mirror reaches as far as the axis is long."""

    def moved(i, n):
        if mode == "mirror":
            i = lang.where(i < 0, -1 - i, lang.where(i >= n, 2 * n - 1 - i, i))
        return i % n if mode == "wrap" else lang.maximum(lang.minimum(i, n - 1), 0)

    def element(*at):
        (*front, i, j), (*_, height, width) = at, x.shape
        if mode == "zero":
            return lang.where((i >= 0) & (i < height) & (j >= 0) & (j < width), x(*at), 0.0)
        return x(*front, moved(i, height), moved(j, width))

    return element


def _next_stage(lang, random, x, earlier):
    """A stage over an image `x` of three axes."""

    def number(low, high):
        return int(random.integers(low, high + 1))

    wide = bordered(lang, x, random.choice(["edge", "edge", "zero", "mirror", "wrap"]))
    channels, height, width = x.shape
    how = str(random.choice(["sum", "sum", "max", "min"]))
    match random.choice(
        ["stencil"] * 3
        + ["window", "join"] * 2
        + ["down", "up", "flip", "turn", "rows", "pairs", "shifts", "warp", "all"]
    ):
        case "stencil":
            taps = [(number(-3, 3), number(-3, 3), number(-9, 9) / 8) for _ in range(number(1, 5))]
            return lang.stage(
                x.shape, lambda c, i, j: lang.tanh(sum(wide(c, i + r, j + s) * w for r, s, w in taps) + 0.5)
            )
        case "window":
            window, gap = (number(1, 5), number(1, 6)), number(1, 2)
            return lang.fold(
                how,
                x.shape,
                window,
                lambda c, i, j, r, s: wide(c, i + r - 2, j - s * gap + 1) * (lang.real(r - s) * 0.125),
            )
        case "join":
            other = bordered(lang, earlier[number(0, len(earlier) - 1)], "edge")
            return lang.stage(x.shape, lambda c, i, j: x(c, i, j) - other(c, i, j) * 0.5)
        case "down":
            n = number(2, 3)
            shape = channels, (height + 1) // 2, (width + n - 1) // n
            return lang.stage(shape, lambda c, i, j: wide(c, 2 * i - 1, n * j) + wide(c, 2 * i, n * j + 1))
        case "up":
            n = number(2, 4)
            return lang.stage(
                (channels, height, width * n - 1),
                lambda c, i, j: wide(c, i, j // n) - wide(c, i + 1, (j + 1) // n + 1),
            )
        case "flip":
            return lang.stage(x.shape, lambda c, i, j: x(c, i, width - 1 - j) + x(c, height - 1 - i, j))
        case "turn":
            return lang.stage((channels, width, height), lambda c, i, j: x(c, j, i) * 0.75)
        case "rows":
            rows = lang.fold(how, (channels, height), [width], lambda c, i, k: x(c, i, k) * 0.125)
            columns = lang.fold(how, (height, width), [channels], lambda i, j, k: x(k, i, j) * 0.25)
            return lang.stage(x.shape, lambda c, i, j: x(c, i, j) - rows(c, i) + columns(i, j))
        case "pairs":
            return lang.fold(
                how,
                (channels, height, height),
                [width],
                lambda c, i, j, k: abs(x(c, i, k) - wide(c, j - 1, k)) * 0.0625,
            )
        case "shifts":
            return lang.fold(
                how,
                x.shape,
                [channels],
                lambda d, i, j, k: x(k, i, j) * wide(k, i + d // 3 - 1, j + d % 3 - 1) * 0.25,
            )
        case "warp":
            edge, start = bordered(lang, x, "edge"), bordered(lang, earlier[0], "edge")
            return lang.stage(x.shape, lambda c, i, j: edge(c, i, j + lang.whole(start(c, i, j) * 4.0)))
    total = lang.fold(how, (1,), x.shape, lambda _, c, i, j: x(c, i, j) * (1 / 1024))
    return lang.stage(x.shape, lambda c, i, j: x(c, i, j) - total(0))


def pipeline(seed):
    """A definition, which takes a language and an image of three axes."""

    def definition(lang, x):
        random, stages = np.random.default_rng(seed), [x]
        for _ in range(random.integers(1, 6)):
            stages.append(_next_stage(lang, random, stages[-1], stages))
        return lang.stage(stages[-1].shape, lambda *at: stages[-1](*at) + 0.25)  # never all zero

    return definition
