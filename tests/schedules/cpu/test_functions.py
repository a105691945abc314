"""The vectorized transcendental functions, over the whole range of float32."""

import numpy as np
import pytest
import torch

import tilery as ty

MAGNITUDES = np.concatenate(
    [np.geomspace(1e-30, 3e38, 4000), np.linspace(0, 110, 20000), np.linspace(0, 2, 9000)]
)
VALUES = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.nan, np.inf, -np.inf]]).astype(np.float32)


@pytest.mark.parametrize("name", ["exp", "log", "sigmoid", "tanh", "atanh", "erf"])
def test_function_is_within_a_few_roundings(name):
    got = ty.compile(ty.Graph(getattr(ty, name)(ty.tensor("x", VALUES.shape), name="y"))).run(VALUES)["y"]
    wanted = getattr(torch, name)(torch.tensor(VALUES).double()).float().numpy()
    np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=2e-38)  # results that would be denormal are 0


def test_erf_reaches_one_and_stays_there():
    x = np.linspace(-9, 9, 200_001, dtype=np.float32)
    got = ty.compile(ty.Graph(ty.erf(ty.tensor("x", x.shape), name="y"))).run(x)["y"]
    np.testing.assert_allclose(got, torch.erf(torch.tensor(x).double()), rtol=1e-6)
    assert np.abs(got).max() == np.abs(got[np.abs(x) > 4.5]).min() == 1
