"""The self-test of a Metal device: every family of kernels against the CPU, and both forms of export."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tilery as ty
from tilery.runtime.metal.apple_tools import why_no_compiler

SHAPE, TOLERANCE = (2, 16, 20, 24), 1e-4
Node = ty.ImageNode
Maker = Callable[[Node], Node | list[Node]]


def _noise(shape: tuple[int, ...] = SHAPE) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _network(x: Node) -> Node:
    """Its steps take one arena as several of their arguments."""
    h = ty.relu(ty.instance_norm(ty.conv(ty.pad(x, 1, "reflect"), 32, 3, bias=False)))
    h = ty.concat([h, ty.upsample(ty.conv(ty.max_pool(h, 2), 8, 1), 2)])
    return ty.dense(ty.dropout(ty.flatten(ty.global_avg_pool(ty.batch_norm(h))), 0.25), 10)


def _mathematics(x: Node) -> list[Node]:
    functions = ty.exp, ty.tanh, ty.erf, ty.sigmoid, ty.sin, ty.cos, ty.atan, ty.asinh, ty.rint, ty.floor
    positive = ty.absolute(x) + 0.5
    return [*(f(x) for f in functions), ty.log(positive), ty.sqrt(positive), positive**x, ty.tanh(x * 50)]


def _stored_as(name: str, x: Node) -> Node:
    h = ty.sigmoid(ty.conv(x, 16, 3))
    h.format = name
    return ty.reduce_mean(ty.conv(h, 8, 3), (2, 3))


def _attention(x: Node) -> Node:
    tokens = ty.reshape(x, (2, 4, 80, 24))
    return ty.softmax(tokens @ ty.transpose(tokens, (0, 1, 3, 2)) * 0.05, 3) @ tokens


def _quantized(x: Node) -> Node:
    codes = ty.constant(np.random.default_rng(0).integers(0, 256, (8, SHAPE[1], 3, 3), np.uint8))
    values = ty.dequantize_linear(ty.quantize_linear(x, 1 / 32, 128), 1 / 32, 128)
    return ty.conv(values, weight=ty.dequantize_linear(codes, 0.01, 100))


def _gate(x: Node) -> Node:
    h = ty.silu(ty.group_norm(ty.conv(x, 32, 1), 8))
    return ty.sigmoid(ty.conv(ty.silu(ty.conv(ty.global_avg_pool(h), 8, 1)), 32, 1))


_FAMILIES: dict[str, Maker] = {
    "elementwise": lambda x: ty.clip(x * x - x, 0, 3),
    "mathematics": _mathematics,
    "integers": lambda x: ty.argmax(x, 1) * 2**33 % 7 + ty.reduce_sum(ty.cast(ty.greater(x, 0), "int64"), 1),
    "convolution": lambda x: ty.relu(ty.conv(ty.conv(x, 80, 3, padding=1), 19, 5, 2)),
    "grouped convolution": lambda x: ty.conv(x, 24, 3, dilation=2, groups=2),
    "depthwise convolution": lambda x: ty.conv(ty.conv(x, 16, 5, 2, 2, groups=16), 16, 3, groups=16),
    "transposed convolution": lambda x: ty.conv_transpose(x, 12, 3, 2, 1),
    "matrix products": lambda x: ty.gram_matrix(ty.dense(x, weight=_noise((40, SHAPE[3]))) @ _noise((40, 9))),
    "norms": lambda x: ty.layer_norm(ty.group_norm(ty.instance_norm(x + 100), 4), _noise(SHAPE[3:]), False),
    "softmax": lambda x: ty.softmax(x, 1) + ty.reshape(ty.softmax(ty.reshape(x, (2, -1)), 1), SHAPE) * 100,
    "attention": _attention,
    "Winograd": lambda x: ty.conv(ty.conv(ty.resize(x, (46, 46)), 128, 1), 128, 3, padding=1),
    "pooling": lambda x: ty.global_max_pool(ty.avg_pool(ty.max_pool(x, 3, 2, 1), 2)),
    "resizing": lambda x: ty.resize(x, (31, 17)),
    "float16 storage": partial(_stored_as, "float16"),
    "unorm8 storage": partial(_stored_as, "unorm8"),
    "8-bit weights": _quantized,
    "group norm and gate": _gate,
    "a network in one arena": _network,
}


def _error(got: dict[str, Any], wanted: dict[str, Any]) -> float:
    """NaN if there is one."""
    errors = [np.abs(got[h] - array).max() / (np.abs(array).max() or 1) for h, array in wanted.items()]
    return float(np.max(errors))


def _graph(make: Maker) -> ty.Graph:
    made = make(ty.image("x", SHAPE[1]))
    return ty.Graph(*made) if isinstance(made, list) else ty.Graph(made)


def _family(make: Maker, options: dict[str, Any]) -> float:
    graph = _graph(make)
    return _error(ty.compile(graph, **options).run(_noise()), ty.compile(graph).run(_noise()))


def _not_a_number(options: dict[str, Any]) -> float:
    """Fast-math lets Apple's compiler drop a test for NaN, if it recognizes one."""

    def tests(x: Node) -> list[Node]:
        kept = ty.relu(x), ty.maximum(x, 0.5), ty.clip(x, 0, 1), ty.max_pool(x, 2), x * x, x - x, x * 0.0
        found = *map(ty.isnan, kept), ty.not_equal(x, x), ty.less_equal(x, 0), ty.greater(x, 0)
        return [ty.cast(node, "float32") for node in found]

    graph, x = _graph(tests), _noise()
    x.flat[::7], x.flat[::11] = np.nan, -np.nan
    return _error(ty.compile(graph, **options).run(x), ty.compile(graph).run(x))


def _overflow(options: dict[str, Any]) -> float:
    """The share of wrong answers."""
    n, values = ty.tensor("n", (8,), "int32"), np.int32(2**31 - 1) - np.arange(8, dtype=np.int32)
    found = ty.compile(ty.Graph(ty.greater(n + 4, n, name="y")), **options).run(values)["y"]
    return float(np.mean(found != (values + 4 > values)))


def _repeatable(options: dict[str, Any]) -> float:
    """1 if a sum that is split among threadgroups ever gives other bits."""
    session = ty.compile(_graph(lambda x: ty.conv(x, 32, 9, 4)), **options)
    return float(len({array.tobytes() for _ in range(5) for array in session.run(_noise()).values()}) > 1)


def _basic_kernels(options: dict[str, Any]) -> float:
    return _family(_network, options | {"target": {"kind": options["target"], "thread_warp_size": 1}})


def _halves(options: dict[str, Any]) -> float:
    """A float matrix times one of halves. The values are whole numbers that 16 bits hold exactly."""

    def layers(x: Node) -> Node:
        signs = ty.conv(ty.sign(x), weight=np.sign(_noise((24, SHAPE[1], 3, 3))), bias=False)
        return ty.conv(signs, weight=np.rint(_noise((8, 24, 1, 1)) * 9) * 2.0**40, bias=False)

    found = ty.compile(_graph(layers), precision="16bit", **options).run(_noise())
    return _error(found, ty.compile(_graph(layers)).run(_noise()))


def _tiles(options: dict[str, Any]) -> float:
    graph = _graph(lambda x: ty.conv(ty.relu(ty.conv(x, 256, 1)), 4, 3))
    limit = ty.compile(graph, SHAPE, **options).plan.total_bytes // 2
    found = ty.compile(graph, SHAPE, memory_limit=limit, **options).run(_noise())
    return _error(found, ty.compile(graph).run(_noise()))


def _open_sizes(options: dict[str, Any]) -> float:
    session = ty.compile(_graph(_network), {"x": SHAPE}, modes=["RESIZE_CHECK"], **options)
    session.resize({"x": (1, 16, 4, 6)})
    session.set_mode("RESIZE_FIX")
    x = _noise((3, 16, 14, 10))
    return _error(session.run(x), ty.compile(_graph(_network)).run(x))


def _training(options: dict[str, Any]) -> float:
    loss = ty.loss(_network(ty.image("x", SHAPE[1])), "softmax_cross_entropy", labels="t", name="loss")
    graph = ty.training_graph(loss, ty.SGD(0.1, momentum=0.9))
    gpu, cpu = ty.compile(graph, **options), ty.compile(graph)
    for session in (gpu, cpu):
        ty.fit(session, [(_noise(), np.array([3, 7]))] * 2, progress=False)
    got, wanted = (np.concatenate([a.ravel() for a in s.parameters.values()]) for s in (gpu, cpu))
    return _error({"": got}, {"": wanted})


def _export(suffix: str, options: dict[str, Any]) -> float | str:
    """The error, or why it cannot be tried."""
    if suffix == ".metallib" and (missing := why_no_compiler()):
        return missing
    session = ty.compile(_graph(_network), {"x": SHAPE})
    with tempfile.TemporaryDirectory() as folder:
        session.export(Path(folder, "model" + suffix))
        return _error(ty.load(Path(folder, "model" + suffix), **options).run(_noise()), session.run(_noise()))


def examine(options: dict[str, Any]) -> Iterator[tuple[str, str, bool]]:
    """Each check's name, its outcome in words, and whether it did not fail. `options` name the device."""
    checks: dict[str, Callable[[dict[str, Any]], float | str]] = {
        **{name: partial(_family, make) for name, make in _FAMILIES.items()},
        "NaN": _not_a_number,
        "integer overflow": _overflow,
        "repeatable sums": _repeatable,
        "basic kernels": _basic_kernels,
        "16 bits": _halves,
        "tiles": _tiles,
        "open sizes": _open_sizes,
        "training": _training,
        "exported source": partial(_export, ".metal"),
        "exported .metallib": partial(_export, ".metallib"),
    }
    for name, check in checks.items():
        try:
            error = check(options)
        except Exception as problem:  # a device that is at fault fails in any way, and the rest must be told
            yield name, f"FAILED: {type(problem).__name__}: {problem}", False
            continue
        if isinstance(error, str):
            yield name, f"not tried, since {error}", True
        else:
            yield name, f"{'ok' if error <= TOLERANCE else 'FAILED'}, error {error:.1e}", error <= TOLERANCE
