"""NaN, infinity, denormals, and the smallest shapes, against PyTorch."""

import math

import numpy as np
import pytest
import torch
from comparing import assert_close
from filter_cases import CASES, t
from networks import noise, small_graph
from torch.nn import functional as F

import tilery as ty
from tilery import zoo

SPECIAL = np.float32([math.nan, math.inf, -math.inf])
EXCEPTIONS = {ty.conv, ty.conv_transpose, ty.resize, ty.roi_align, ty.sign}
"""The first four, or their references, mix in neighbours at a weight of zero. `sign` keeps a NaN."""


def assert_same_specials(found, wanted):
    found, wanted = np.asarray(found, np.float64), np.asarray(wanted, np.float64)
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(np.where(finite, 0, found), np.where(finite, 0, wanted))
    assert_close(found[finite], wanted[finite], 1e-4)


@pytest.mark.parametrize(
    "row", [r for r in CASES if r.filter not in EXCEPTIONS], ids=lambda r: r.filter.__name__
)
def test_every_filter_propagates_them_as_pytorch_does(row):
    inputs = row.inputs()
    session = ty.compile(row.graph(), {handle: array.shape for handle, array in inputs.items()})
    for special in SPECIAL if inputs["x0"].dtype.kind == "f" else ():
        inputs["x0"].flat[inputs["x0"].size // 3] = special
        wanted = row.expected(*map(t, inputs.values()))
        wanted = wanted if isinstance(wanted, list | tuple) else [wanted]
        for found, expected in zip(session.run(inputs).values(), wanted, strict=True):
            assert_same_specials(found, expected.detach().numpy())


@pytest.mark.parametrize("storage", ["float32", "float16"])
@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "groups"), [(3, 3, 1, 1), (32, 1, 1, 1), (32, 3, 2, 32), (32, 3, 1, 1)]
)
def test_they_pass_through_fused_convolution_relu_and_pooling(channels, kernel, stride, groups, storage):
    h = ty.conv(
        ty.image("x", channels), 32, kernel, stride=stride, padding=kernel // 2, groups=groups, name="c"
    )
    session = ty.compile(
        ty.Graph(ty.max_pool(ty.relu(h), 2, name="y"), format=storage), (1, channels, 48, 48)
    )
    weight, bias = (torch.tensor(session.parameters[name]) for name in ("c.weight", "c.bias"))
    is_tiled = any("Winograd" in step.schedule for step in session.kernels)
    for special in SPECIAL:
        x = noise(1, channels, 48, 48)
        x[0, 1, 0, 1] = x[0, 2, 9, 8] = special
        convolved = F.conv2d(
            torch.tensor(x).double(), weight.double(), bias.double(), stride, kernel // 2, 1, groups
        )
        found, wanted = session.run(x)["y"], F.max_pool2d(F.relu(convolved), 2).numpy()
        if is_tiled:  # over the tiles that hold it, and no further
            assert not np.isfinite(found[np.isnan(wanted)]).any() and np.isfinite(found[..., 9:, :]).all()
            assert not np.isfinite(found[np.isinf(wanted)]).any()
        else:
            assert np.array_equal(np.isnan(found), np.isnan(wanted))
            assert np.array_equal(np.isposinf(found), np.isposinf(wanted))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing_keeps_them_near_where_they_were(mode):
    x = noise(1, 2, 16, 16)
    x[0, 0, 2, 2] = math.nan
    y = ty.compile(ty.Graph(ty.resize(ty.image("x", 2), scale=2, mode=mode, name="y"))).run(x)["y"]
    assert (
        np.isnan(y[0, 0, 4:6, 4:6]).all() and np.isfinite(y[0, 0, 10:]).all() and np.isfinite(y[0, 1]).all()
    )


def test_denormals_are_zero_on_every_thread_and_for_the_run_alone():
    """Flushing them is what keeps them from being slow."""
    x = np.full((1, 4, 256, 256), 1e-40, np.float32)
    session = ty.compile(ty.Graph(ty.multiply(ty.image("x", 4), 1e30, name="y")), threads=3)
    assert not session.run(x)["y"].any()
    assert (x * np.float32(1e30)).all()


@pytest.mark.parametrize("name", ["resnet18", "unet"])
def test_an_empty_batch(name, target):
    session = ty.compile(zoo.network(name).build(), target=target)
    assert len(session.run(np.zeros((0, 3, 32, 32), np.float32))["y"]) == 0


def test_images_of_one_pixel(target):
    session = ty.compile(small_graph(), target=target)
    assert_close(session.run(noise(2, 3, 1, 1))["y"][:, :, 0, 0], [session.parameters["y.bias"]] * 2)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "wrap",
    [
        np.ndarray.tolist,
        torch.tensor,
        lambda x: torch.tensor(x, requires_grad=True),
        OnlyDlpack,
        lambda x: torch.tensor(x).bfloat16(),
    ],
)
def test_inputs_of_other_types(wrap):
    x, session = np.rint(noise(1, 3, 12, 12) * 8), ty.compile(small_graph())
    assert np.array_equal(session.run({"x": wrap(x)})["y"], session.run(x)["y"])


def test_an_nhwc_array_gets_a_hint():
    with pytest.raises(ty.ShapeError, match=r"looks like NHWC.*transpose\(0, 3, 1, 2\)"):
        ty.compile(small_graph()).run(noise(1, 12, 12, 3))
