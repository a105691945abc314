"""The vectorized transcendental functions, over the whole range of float32."""

from functools import partial

import numpy as np
import pytest
import torch
from tvm import te, tirx

import tilery as ty

MAGNITUDES = np.concatenate(
    [np.geomspace(1e-30, 3e38, 4000), np.linspace(0, 110, 20000), np.linspace(0, 2, 9000)]
)
VALUES = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.nan, np.inf, -np.inf]]).astype(np.float32)


@pytest.mark.parametrize(
    "name", ["exp", "log", "sigmoid", "tanh", "atanh", "erf", "sin", "cos", "atan", "log2", "rsqrt"]
)
def test_function_is_within_a_few_roundings(name):
    function = (
        partial(ty.elementwise, getattr(tirx, name)) if name in ("log2", "rsqrt") else getattr(ty, name)
    )
    got = ty.compile(ty.Graph(function(ty.tensor("x", VALUES.shape), name="y"))).run(VALUES)["y"]
    wanted = getattr(torch, name)(torch.tensor(VALUES).double()).float().numpy()
    np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=2e-38)  # results that would be denormal are 0


@pytest.mark.parametrize(("ours", "theirs"), [(te.power, np.power), (tirx.atan2, np.arctan2)])
def test_function_of_two_values_with_all_its_special_cases(ours, theirs):
    sizes = [
        0,
        0.5,
        1,
        2,
        3,
        7,
        2**24 + 2,
        3e38,
        np.inf,
        np.nan,
        *np.geomspace(1e-9, 1e9, 150),
        *np.linspace(0.9, 9, 99),
    ]
    values = np.float32([*sizes, *np.negative(sizes)])
    a, b = ty.tensor("a", (len(values), 1)), ty.tensor("b", values.shape)
    got = ty.compile(ty.Graph(ty.elementwise(ours, a, b, name="y"))).run({"a": values[:, None], "b": values})[
        "y"
    ]
    with np.errstate(all="ignore"):
        wanted = theirs(values[:, None].astype(np.float64), values).astype(np.float32)
    np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=2e-38)
    assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()
    assert ours is not te.power or (got[3:6, 3:6] == wanted[3:6, 3:6]).all()


def test_erf_reaches_one_and_stays_there():
    x = np.linspace(-9, 9, 200_001, dtype=np.float32)
    got = ty.compile(ty.Graph(ty.erf(ty.tensor("x", x.shape), name="y"))).run(x)["y"]
    np.testing.assert_allclose(got, torch.erf(torch.tensor(x).double()), rtol=1e-6)
    assert np.abs(got).max() == np.abs(got[np.abs(x) > 4.5]).min() == 1
