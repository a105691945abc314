"""Kernels with several results, above all a convolution that also computes a norm's statistics."""

import ctypes
import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close

import tilery as ty
from tilery.dsl.filters.norms.batch import BatchStatistics
from tilery.dsl.filters.norms.instance import ROWS, InstanceStatistics
from tilery.dsl.symbolic import dims
from tilery.runtime.cpu.library import write_objects
from tilery.runtime.system import cache, native, toolchain
from tilery.schedules.common.kernel import write_kernel
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.cpu import direct, replay, statistics
from tilery.schedules.cpu.entry import symbol_for
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.machine import host
from tilery.schedules.definition import Definition, Stage
from tilery.schedules.rules import choose_schedule, schedule_kernel
from tilery.schedules.storage import Storage, channels_last

MACHINE = dataclasses.replace(host(2), lanes=8, registers=16, cache_bytes=8192)
EPSILON = np.float32(1e-5)
GUARD = 256


def dense(shape, encoding="float32"):
    return Storage.dense(tuple(shape), "float32", encoding, channels_last(4) if len(shape) == 4 else ())


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def run(definition, arrays, choice=(), sizes=None, seed=0, machine=MACHINE):
    """A kernel's results. Its tasks run in a random order on random workers, over memory full of NaN."""
    code, sizes, blocks = schedule_kernel(definition, machine, choice), sizes or {}, []

    def memory(nbytes):
        blocks.append(np.full(dims.evaluate(nbytes, sizes) + 2 * GUARD, 0xFF, np.uint8))
        return blocks[-1][GUARD:-GUARD]

    def stored(storage, array):
        storage.view(block := memory(storage.nbytes), sizes)[...] = array
        return block

    reads = [stored(definition.inputs[n], arrays[n]) for n in code.inputs]
    for position, ops in code.schedule.packing.items():
        array = arrays[position]
        for op in ops:
            before, after = (
                Storage.dense(s, "float32", "float32") for s in (array.shape, op.shape(array.shape))
            )
            (array,) = run(Definition((before,), (Stage(op, (0,), after.shape),), (after,), (1,)), [array])
        reads.append(stored(after, array))
    writes = [memory(storage.nbytes) for storage in definition.outputs]
    scratch = [memory(nbytes) for nbytes in (*code.shared_scratch, code.worker_scratch * machine.threads)]
    words = [b.ctypes.data for b in reads] + [sizes[symbol] for symbol in code.symbols]
    arguments = np.array(words + [b.ctypes.data for b in writes + scratch], np.int64)

    symbol = symbol_for(code.function, machine)
    with cache.working_folder() as folder:
        objects = write_objects({symbol: code}, machine, folder, lambda: None)
        kernel = native.open_library(toolchain.link(objects, folder))[symbol]
    kernel.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 4, ctypes.c_void_p]
    order = np.random.default_rng(seed)
    for loop in range(8):
        tasks = ctypes.c_int64(0)
        kernel(arguments.ctypes.data, loop, -1, 0, 0, ctypes.byref(tasks))
        for task in order.permutation(tasks.value).tolist():
            kernel(arguments.ctypes.data, loop, task, task + 1, int(order.integers(machine.threads)), None)
    assert all((b[:GUARD] == 0xFF).all() and (b[-GUARD:] == 0xFF).all() for b in blocks)
    return [storage.view(block, sizes) for storage, block in zip(definition.outputs, writes, strict=True)]


def op_of(node):
    return node.filter.op


def with_statistics(x_shape, weight, norm, encoding="float32", convolve=ty.conv, **layer):
    """relu(conv(x) + bias) and its statistics. The inputs are x, weight, bias, gamma, beta and epsilon."""
    node = convolve(ty.image("x", x_shape[1]), weight=weight, **layer)
    bias = (node.shape[1],)
    shape = op_of(node).shape(x_shape, weight.shape, bias)
    table = norm.shape(shape, bias, bias, ())
    stages = (
        Stage(op_of(node), (0, 1, 2), shape),
        Stage(op_of(ty.relu(node)), (6,), shape),
        Stage(norm, (7, 3, 4, 5), table),
    )
    inputs = (
        dense(x_shape),
        Storage.dense(weight.shape, "float32", "float32"),
        *[dense(bias)] * 3,
        dense(()),
    )
    return Definition(inputs, stages, (dense(shape, encoding), dense(table)), (7, 8))


def check_table(table, y, norm, gamma, beta):
    """Against float64 statistics of `y` as it was stored."""
    y, axes = y.astype(np.float64), (0, 2, 3) if norm.across_batch else (2, 3)
    mean, variance = y.mean(axes, keepdims=True), y.var(axes, keepdims=True)
    rows = dict(zip(ROWS, table.astype(np.float64), strict=True))
    np.testing.assert_allclose(rows["variance"], variance, rtol=2e-7, atol=1e-30)
    wanted = (y - mean) / np.sqrt(variance + EPSILON) * gamma[:, None, None] + beta[:, None, None]
    centre, scale, shift = table[:3].astype(np.float64)
    assert_close((y - centre) * scale + shift, wanted, 1e-6)


LAYERS = {
    "winograd": ((19, 9, 3, 3), {"padding": 1}),
    "direct": ((22, 3, 3, 2), {"stride": (2, 1), "groups": 2}),
    "matmul": ((16, 7, 1, 1), {}),
    "depthwise": ((11, 1, 3, 3), {"groups": 11, "padding": 1}),
    "narrow": ((3, 17, 3, 3), {}),
    "transposed": ((5, 9, 3, 3), {"stride": 2}),
    "generic": ((9, 2, 3, 3), {}),
}


@pytest.mark.parametrize(
    ("algorithm", "norm", "encoding", "is_open"),
    [
        ("winograd", InstanceStatistics(), "float32", False),
        ("winograd", BatchStatistics(), "float16", True),
        ("direct", InstanceStatistics(), "float16", True),
        ("matmul", InstanceStatistics(), "unorm8", False),
        ("depthwise", BatchStatistics(), "float32", False),
        ("narrow", InstanceStatistics(), "float32", False),
        ("transposed", InstanceStatistics(), "float32", False),
        ("generic", InstanceStatistics(), "float16", False),
    ],
)
def test_a_convolution_gives_its_statistics(algorithm, norm, encoding, is_open):
    weight_shape, layer = LAYERS[algorithm]
    is_transposed, weight = algorithm == "transposed", random(*weight_shape) / 4
    x = random(3, weight_shape[0] if is_transposed else weight_shape[1] * layer.get("groups", 1), 21, 23)
    symbols = {axis: dims.Symbol(f"x{axis}") for axis in (0, 2, 3) if is_open}
    shape = tuple(dims.Dim.of(symbols[axis]) if axis in symbols else n for axis, n in enumerate(x.shape))
    convolve, reference = (ty.conv_transpose, F.conv_transpose2d) if is_transposed else (ty.conv, F.conv2d)
    definition = with_statistics(shape, weight, norm, encoding, convolve, **layer)
    bias, gamma, beta = random(3, definition.output.shape[1])
    sizes = {symbol: x.shape[axis] for axis, symbol in symbols.items()}
    choice, arrays = (("algorithm", algorithm),), [x, weight, bias, gamma, beta, EPSILON]

    schedule, _ = choose_schedule(definition, MACHINE, choice)
    assert dict(schedule.choice)["algorithm"] == algorithm
    y, table = run(definition, arrays, choice, sizes)
    assert np.array_equal(table, run(definition, arrays, choice, sizes, seed=1)[1])
    wanted = F.relu(reference(*(torch.tensor(a).double() for a in (x, weight, bias)), **layer)).numpy()
    if encoding == "unorm8":
        y, wanted = y / np.float32(255), np.minimum(wanted, 1)
    assert_close(y.astype(np.float32), wanted, {"float32": 2e-5, "float16": 1e-3, "unorm8": 2e-3}[encoding])
    if algorithm == "generic":  # its sums are float32
        assert_close(table[ROWS.index("variance")], y.astype(np.float64).var((2, 3), keepdims=True), 1e-5)
    else:
        check_table(table, y, norm, gamma, beta)


def test_a_large_mean_loses_no_precision_and_nan_stays_in_its_channel():
    means = np.array([0, 3, 63, 65, 1000.1, 8e4, 1e7, 1e30, 0, 1, 2, 3, 4, 5, 60, 7, 12345.678], np.float32)
    weight, x = np.ones((17, 1, 1, 1), np.float32), random(3, 1, 150, 150)
    x[1], x[2] = 0.3, np.arange(150) % 4
    definition, (gamma, beta) = with_statistics(x.shape, weight, InstanceStatistics()), random(2, 17)
    y, table = run(definition, [x, weight, means, gamma, beta, EPSILON])
    check_table(table, y, InstanceStatistics(), gamma, beta)
    assert not table[ROWS.index("variance"), 1].any()

    means[[3, 9]] = np.nan, np.inf
    _, spoilt = run(definition, [x, weight, means, gamma, beta, EPSILON])
    assert np.isnan(spoilt[ROWS.index("variance"), :, [3, 9]]).all()
    np.testing.assert_allclose(np.delete(spoilt, [3, 9], 2), np.delete(table, [3, 9], 2), rtol=1e-6)


def test_the_knobs_are_those_of_the_convolution_alone():
    both = with_statistics((1, 32, 40, 40), random(32, 32, 3, 3), InstanceStatistics())
    stages = (both.stages[0], dataclasses.replace(both.stages[1], sources=(3,)))
    alone = Definition(both.inputs[:3], stages, both.outputs[:1], (4,))
    for choice in ((), (("algorithm", "direct"), ("patch", 16))):
        one, two = (choose_schedule(definition, MACHINE, choice)[0] for definition in (alone, both))
        assert (one.choice, one.space, one.packing) == (two.choice, two.space, two.packing)
        assert two.description == f"{one.description}, with statistics"


def test_only_the_generic_rule_takes_other_results():
    x, weight, bias = random(1, 4, 9, 9), random(8, 4, 3, 3), random(8)
    like = with_statistics(x.shape, weight, InstanceStatistics())
    conv, relu = like.stages[0], dataclasses.replace(like.stages[1], sources=(3,))
    definition = Definition(like.inputs[:3], (conv, relu), (like.output, like.output), (3, 4))
    schedule, declined = choose_schedule(definition, MACHINE, (("algorithm", "direct"),))
    assert schedule.space["algorithm"] == ("generic",)
    assert "several results" in declined["direct"]
    assert replay.workload(definition) is None
    y, rectified = run(definition, [x, weight, bias])
    assert_close(y, F.conv2d(*(torch.tensor(a).double() for a in (x, weight, bias))).numpy(), 1e-5)
    assert np.array_equal(rectified, np.maximum(y, 0))
    with pytest.raises(AssertionError, match="only the first of several results"):
        write_kernel(Kernel, definition, MACHINE, direct.rule(definition, MACHINE, Knobs()))


def test_statistics_are_claimed_where_they_pay():
    x = ty.image("x", 8)
    conv, instance = op_of(ty.conv(x, 8, 3)), InstanceStatistics()
    assert statistics.claims(conv, (1, 8, 64, 64), instance)
    assert statistics.claims(conv, x.shape, instance)
    assert statistics.claims(conv, (256, 8, 7, 7), BatchStatistics())
    assert not statistics.claims(conv, (256, 8, 7, 7), instance)
    assert not statistics.claims(op_of(ty.max_pool(x, 2)), (1, 8, 64, 64), instance)
    assert statistics.claims(op_of(ty.conv_transpose(x, 8, 3, groups=8)), (1, 8, 64, 64), instance)
