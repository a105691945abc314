"""What the emulator counts in each dispatch, against counts that are known."""

import math

import pytest
from networks import noise

import tilery as ty
from benchmarks import metal_launches


def profile_of(make, *shapes):
    inputs = {f"x{n}": noise(*shape) for n, shape in enumerate(shapes)}
    graph = ty.Graph(make(*(ty.tensor(name, array.shape) for name, array in inputs.items())))
    return ty.compile(graph, target="metal-emulated").profile(inputs)


def test_a_pointwise_kernel_moves_each_byte_once():
    (d,) = profile_of(ty.add, (64, 512), (64, 512)).dispatches
    assert (d.groups * d.threads, d.threadgroup_bytes) == (64 * 512 // 4, 0)
    assert (d.bytes_read, d.bytes_written, d.coalescing) == (2 * 64 * 512 * 4, 64 * 512 * 4, 1)


def test_loads_that_lie_apart_use_one_float_of_each_line():
    (d,) = profile_of(lambda x: ty.transpose(x, (1, 0)), (256, 64)).dispatches
    assert d.coalescing == 4 / 64


def test_a_product_counts_its_matrices_and_is_labelled_an_estimate(tmp_path):
    profile = profile_of(ty.matmul, (512, 32), (32, 512))
    (d,) = profile.dispatches
    assert (d.groups, d.multiply_adds, d.threadgroup_bytes) == (64, 512 * 512 * 32, 64 * 68 * 4)
    assert d.bytes_read == 64 * 2 * 64 * 32 * 4
    base, large = profile.estimated_seconds.values()
    assert base == pytest.approx(3e-6 + (d.bytes_read + d.bytes_written) / 68e9) and large < base
    assert math.isnan(profile.seconds)
    for text in (str(profile), profile._repr_html_()):
        assert "roofline estimate, not a measurement" in text and "8,388,608" in text
    with pytest.raises(ty.SessionError, match="say nothing about a GPU"):
        profile.save_trace(tmp_path / "trace.json")


def test_the_benchmark_counts_launches_and_loads():
    graph, shapes = ty.Graph(ty.conv(ty.image("x", 4), 64, 1, bias=False)), {"x": (1, 4, 64, 64)}
    assert metal_launches.filled(graph, shapes) == [True]
    assert metal_launches.filled(graph, {"x": (1, 4, 4, 4)}) == [False]
    reuse, error = map(float, metal_launches.emulated(graph, shapes))
    assert reuse == 32 and error < 1e-6  # a tile of 64×64 loads 128 floats for each step of the depth
