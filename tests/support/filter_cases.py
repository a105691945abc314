"""Every filter beside its reference in PyTorch, and how a row is checked."""

from collections.abc import Callable
from dataclasses import dataclass

import index_cases
import numpy as np
import torch
from comparing import assert_close
from onnx_models import random, run
from PIL import Image
from torch.nn import functional as F

import tilery as ty
from tilery.dsl.graph import Graph

IMAGE = (2, 6, 7, 10)


@dataclass(frozen=True)
class Case:
    """`filter(*inputs, *arguments, **keywords)` must equal `expected(*inputs)`."""

    filter: Callable
    expected: Callable
    arguments: tuple = ()
    keywords: dict | None = None
    shapes: tuple = (IMAGE,)
    values: Callable = lambda x: x * 3
    """Makes an input from normal random numbers."""

    def inputs(self):
        return {
            f"x{i}": np.asarray(self.values(random(*shape, seed=i))) for i, shape in enumerate(self.shapes)
        }

    def graph(self):
        """Batch, height and width are left open."""
        nodes = [
            ty.tensor(name, [None, x.shape[1], None, None] if x.ndim == 4 else x.shape, x.dtype)
            for name, x in self.inputs().items()
        ]
        made = self.filter(
            *([nodes] if self.filter is ty.concat else nodes), *self.arguments, **self.keywords or {}
        )
        return Graph(*made) if isinstance(made, list) else Graph(made)


def case(function, expected, *arguments, shapes=(IMAGE,), values=Case.values, **keywords):
    return Case(function, expected, arguments, keywords, shapes, values)


LEAVES = []
"""Each float tensor that `t` has made, so that a parameter's gradient can be found by its values."""


def t(array):
    if array.dtype.kind != "f":
        return torch.tensor(array)
    LEAVES.append(torch.tensor(array, dtype=torch.float64, requires_grad=True))
    return LEAVES[-1]


def positive(x):
    return np.abs(x) + np.float32(0.1)


def whole(x):
    return np.rint(x * 2)


def integers(x):
    return np.rint(x * 9).astype(np.int64) * 2 + 1


def truths(x):
    return x > 0


def lanczos(height, width):
    def matrix(old, new):
        identity = Image.fromarray(np.eye(old, dtype=np.float32))
        return torch.tensor(np.array(identity.resize((new, old), Image.Resampling.LANCZOS))).double()

    return lambda x: matrix(x.shape[2], height).T @ x @ matrix(x.shape[3], width)


def local_contrast(x):
    mean, squares = (F.avg_pool2d(v, 3, 1, 1, count_include_pad=False) for v in (x, x * x))
    return 1 + 2 * (x - 0.5 * mean) / (1 / 1024 + squares - mean**2).sqrt()


W, B, G = random(4, 6, 3, 3), random(4), [positive(random(6, seed=seed)) for seed in range(4)]
PAIR = (IMAGE, (6, 1, 10))

CASES = [
    *(
        case(getattr(ty, name), getattr(torch, name))
        for name in (
            "relu",
            "sigmoid",
            "tanh",
            "exp",
            "erf",
            "sin",
            "cos",
            "atan",
            "sinh",
            "cosh",
            "asinh",
            "floor",
            "ceil",
            "absolute",
            "negative",
        )
    ),
    *(
        case(getattr(ty, name), getattr(torch, name), values=positive)
        for name in ("log", "sqrt", "reciprocal")
    ),
    *(
        case(getattr(ty, name), getattr(torch, name), values=lambda x: np.tanh(x) * np.float32(0.9))
        for name in ("asin", "acos", "atanh", "tan")
    ),
    *(
        case(getattr(ty, name), getattr(F, name))
        for name in ("leaky_relu", "elu", "silu", "softplus", "softsign", "gelu", "mish")
    ),
    case(ty.acosh, torch.acosh, values=lambda x: positive(x) + 1),
    case(ty.sign, torch.sign, values=whole),
    case(ty.rint, torch.round, values=lambda x: whole(x * 3) / 2),
    case(ty.softplus, F.softplus, values=lambda x: x - 30),
    case(ty.softplus, F.softplus, values=lambda x: x * 100),
    case(ty.gelu, lambda x: F.gelu(x, approximate="tanh"), "tanh"),
    case(ty.hard_sigmoid, F.hardsigmoid),
    case(ty.hard_swish, F.hardswish),
    case(ty.clip, lambda x: x.clamp(-1, 2), -1, 2),
    case(ty.linear, lambda x: 2 * x - 3, 2, -3),
    case(ty.capped_relu, F.relu6),
    case(ty.capped_relu, lambda x: F.leaky_relu(x, 0.1).clamp(max=2), 2, 0.1),
    case(ty.prelu, lambda x: F.prelu(x, t(G[0])), G[0]),
    *(case(ty.power, lambda x, p=p: x**p, p, values=positive) for p in (0, 0.5, -0.75, 1.3, 11)),
    case(ty.power, lambda x: (2 * x + 1) ** 3, 3, scale=2, shift=1),
    case(ty.power, torch.pow, shapes=PAIR, values=positive),
    case(ty.exponential, lambda x: 3 ** (0.5 * x - 1), 3, scale=0.5, shift=-1),
    case(ty.logarithm, lambda x: (2 * x + 1).log10(), 10, scale=2, shift=1, values=positive),
    *(
        case(getattr(ty, name), getattr(torch, name), shapes=PAIR, values=positive)
        for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")
    ),
    case(ty.add, torch.add, shapes=((), ())),
    case(ty.multiply, torch.multiply, shapes=((2, 1, 3, 1, 2, 5), (4, 1, 2, 1, 1))),
    case(ty.divide, lambda a, b: a.div(b, rounding_mode="trunc"), shapes=PAIR, values=integers),
    case(ty.remainder, torch.remainder, shapes=PAIR, values=integers),
    case(ty.remainder, torch.fmod, shapes=PAIR, truncated=True),
    *(
        case(
            getattr(ty, name),
            getattr(torch, name),
            shapes=PAIR,
            values=lambda x: np.where(x > 1, np.nan, whole(x)),
        )
        for name in ("not_equal", "less", "less_equal", "greater", "greater_equal", "maximum")
    ),
    case(ty.minimum, torch.minimum, shapes=PAIR, values=whole),
    case(ty.reduce_max, lambda x: x.amax((0, 3)), (0, 3), values=whole),
    case(ty.reduce_prod, lambda x: x.prod(1), 1, values=whole),
    case(ty.max_pool, lambda x: F.max_pool2d(x, 2), 2, values=whole),
    case(ty.equal, torch.eq, shapes=PAIR, values=whole),
    *(
        case(getattr(ty, name), getattr(torch, name), shapes=PAIR, values=truths)
        for name in ("logical_and", "logical_or", "logical_xor")
    ),
    case(ty.logical_not, torch.logical_not, values=truths),
    case(ty.isnan, torch.isnan, values=lambda x: np.where(x > 1, np.nan, x)),
    case(
        ty.where,
        lambda c: torch.where(c, 2.0, t(G[0]).view(6, 1, 1)),
        2.0,
        G[0].reshape(6, 1, 1),
        values=truths,
    ),
    case(ty.cast, lambda x: x.int(), "int32"),
    case(ty.cast, lambda x: x.bool(), bool, values=whole),
    case(ty.conv, lambda x: F.conv2d(x, t(W), t(B), 2, 1), stride=2, padding=1, weight=W, bias=B),
    case(
        ty.conv,
        lambda x: F.conv2d(x, t(W[:, :3]), None, 1, 2, 2, 2),
        padding=2,
        dilation=2,
        groups=2,
        weight=W[:, :3],
        bias=False,
    ),
    case(
        ty.conv_transpose,
        lambda x: F.conv_transpose2d(x, t(W), t(G[0]), 2, 1, 1),
        stride=2,
        padding=1,
        output_padding=1,
        weight=W,
        bias=G[0],
        shapes=((2, 4, 5, 3),),
    ),
    case(
        ty.dense,
        lambda x: F.linear(x, t(W[..., 0, 0]), t(B)),
        weight=W[..., 0, 0],
        bias=B,
        shapes=((3, 5, 6),),
    ),
    case(ty.matmul, torch.matmul, shapes=((2, 3, 4, 5), (3, 5, 9))),
    case(ty.matmul, torch.matmul, shapes=((5,), (3, 5, 9))),
    case(ty.gram_matrix, lambda x: torch.einsum("nahw,nbhw->nab", x, x) * 2 / 420, 2, normalize=True),
    case(ty.max_pool, lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), 3, 2, 1, ceil_mode=True),
    case(ty.avg_pool, lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), 3, 2, 1, ceil_mode=True),
    case(
        ty.avg_pool,
        lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        3,
        1,
        1,
        count_include_pad=False,
    ),
    case(ty.l2_pool, lambda x: F.lp_pool2d(x, 2, 3, 2), 3, 2),
    case(ty.global_avg_pool, lambda x: x.mean((2, 3), keepdim=True)),
    case(ty.global_max_pool, lambda x: x.amax((2, 3), keepdim=True)),
    case(ty.instance_norm, lambda x: F.instance_norm(x, weight=t(G[0]), bias=t(G[1])), *G[:2]),
    case(ty.batch_norm, lambda x: F.batch_norm(x, *(t(g).detach() for g in G[2:]), *map(t, G[:2])), *G),
    case(ty.group_norm, lambda x: F.group_norm(x, 2, t(G[0]), t(G[1])), 2, *G[:2]),
    case(ty.group_norm, lambda x: F.group_norm(x, 3), 3, values=lambda x: x + 30),
    case(ty.layer_norm, lambda x: F.layer_norm(x, [6], t(G[0]), t(G[1])), *G[:2], shapes=((2, 5, 6),)),
    case(ty.layer_norm, lambda x: F.layer_norm(x, [5, 6]), axis=1, shapes=((2, 5, 6),)),
    case(
        ty.local_response_norm,
        lambda x: F.local_response_norm(x, 5, 0.1, k=2),
        5,
        0.1,
        k=2,
        shapes=((1, 37, 5, 4),),
    ),
    case(ty.spatial_norm, lambda x: x / (1 + 2 * F.avg_pool2d(x * x, 3, 1, 1)).sqrt(), 3, 2),
    case(ty.local_contrast_norm, local_contrast, 3, p0=0.5, pm=1, ps=2),
    case(ty.softmax, lambda x: x.softmax(-1), -1, shapes=((3, 70),)),
    case(ty.softmax, lambda x: x.softmax(1), values=lambda x: x + 200),
    case(ty.log_softmax, lambda x: x.log_softmax(-1), -1, values=lambda x: x * 100),
    case(ty.reduce_sum, torch.sum, values=positive),
    case(ty.reduce_mean, lambda x: x.mean((0, 2), keepdim=True), (2, 0), True),
    case(ty.reduce_prod, lambda x: x.prod(1), 1),
    case(ty.reduce_max, lambda x: x.amax(-1), -1, values=integers),
    case(ty.reduce_min, lambda x: x.amin((1, 2)), (1, 2)),
    case(ty.reduce_log_sum_exp, lambda x: x.logsumexp(2), 2, values=lambda x: x * 100),
    case(ty.argmax, lambda x: x.argmax(1), values=whole),
    case(ty.argmin, lambda x: 9 - x.flip(3).argmin(3, keepdim=True), 3, True, last=True, values=whole),
    case(ty.identity, lambda x: x),
    case(ty.dropout, lambda x: x),
    case(ty.reshape, lambda x: x.reshape(2, 3, -1), (None, 3, -1)),
    case(ty.flatten, lambda x: x.flatten(1)),
    case(ty.squeeze, torch.squeeze, shapes=((1, 3, 1),)),
    case(ty.unsqueeze, lambda x: x[:, None, ..., None], (1, -1)),
    case(ty.transpose, lambda x: x.permute(0, 2, 3, 1), (0, 2, 3, 1)),
    case(ty.concat, lambda a, b: torch.cat([a, b], 1), shapes=(IMAGE, (2, 3, 7, 10))),
    case(ty.split, lambda x: x.chunk(3, 2), 3, 2),
    case(ty.split, lambda x: x.split([1, 5], 1), [1, 5]),
    case(
        ty.strided_slice, lambda x: x[:, :, 1:-1:2].flip(3)[..., 1::3], [1, -2], [-1, None], (2, 3), (2, -3)
    ),
    case(ty.gather, lambda x: x[:, torch.tensor([[0, -1], [2, 2]])], [[0, -1], [2, 2]], 1),
    case(ty.expand, lambda x: x.expand(2, 3, 4), (2, 1, 4), shapes=((3, 1),)),
    case(ty.tile, lambda x: x.tile(1, 2, 1, 3), (1, 2, 1, 3)),
    case(ty.depth_to_space, lambda x: F.pixel_shuffle(x, 2), 2, shapes=((2, 12, 3, 5),)),
    case(ty.space_to_depth, lambda x: F.pixel_unshuffle(x, 2), 2, shapes=((2, 3, 4, 6),)),
    *(
        case(ty.pad, lambda x, mode=mode: F.pad(x, (1, 2, 3, 0), mode), (1, 2, 3, 0), mode)
        for mode in ("constant", "reflect", "replicate", "circular")
    ),
    case(ty.upsample, lambda x: F.interpolate(x, scale_factor=(2, 3)), (2, 3)),
    *(
        case(ty.resize, lambda x, k=k: F.interpolate(x, (5, 23), **k), (5, 23), **k)
        for k in (
            {"mode": "nearest"},
            {"mode": "bilinear"},
            {"mode": "bicubic"},
            {"mode": "bilinear", "align_corners": True},
            {"mode": "bilinear", "antialias": True},
            {"mode": "bicubic", "antialias": True},
        )
    ),
    case(ty.resize, lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), scale=1.5),
    case(ty.resize, lanczos(3, 17), (3, 17), mode="lanczos"),
    case(ty.quantize_linear, lambda x: (torch.round(x / 0.03125) + 100).clamp(0, 255).byte(), 0.03125, 100),
    case(
        ty.dequantize_linear,
        lambda x: (x.double() + 3) * 0.25,
        0.25,
        -3,
        values=lambda x: np.rint(x * 20).astype(np.int8),
    ),
    *index_cases.rows(case, t, whole, integers),
]


def check_values(row, target):
    inputs = row.inputs()
    expected = row.expected(*map(t, inputs.values()))
    found = run(row.graph(), inputs, target).values()
    for array, wanted in zip(found, expected if isinstance(expected, tuple) else [expected], strict=True):
        assert_close(array, wanted.detach(), nans=True)


def check_gradients(row, target):
    LEAVES.clear()
    inputs, forward = row.inputs(), row.graph()
    leaves = {name: t(array) for name, array in inputs.items()}
    expected = row.expected(*leaves.values())
    expected = expected[-1] if isinstance(expected, tuple) else expected
    incoming = np.asarray(random(*expected.shape, seed=9))
    expected.backward(torch.tensor(incoming).double())
    for name, node in forward.parameters.items():
        equal = [leaf for leaf in LEAVES if np.array_equal(leaf.detach(), node.value)]
        if equal and node.role not in ("mean", "variance"):
            (leaves[name],) = equal

    graph = ty.training_graph(forward.results[-1], source_gradient="dy", freeze_batch_norm=True)
    wanted = Graph(*(graph[f"{name}.grad"] for name in leaves))
    with ty.compile(wanted, {name: array.shape for name, array in inputs.items()}, target=target) as session:
        found = session.run({**inputs, "dy": incoming} if "dy" in session.feeds else inputs)
    for name, leaf in leaves.items():
        assert_close(found[f"{name}.grad"], torch.zeros_like(leaf) if leaf.grad is None else leaf.grad, 1e-4)


NEED_A_CPU = {ty.compress, ty.nms, ty.nonzero, ty.unique}
