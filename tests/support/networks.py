"""Small graphs and inputs that several test files use."""

import numpy as np
import torch
import torch.nn.functional as F
from comparing import assert_close

import tilery as ty


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def row(*values):
    return np.array(values, np.float32).reshape(1, 1, 1, -1)


def leaf(array):
    return torch.tensor(array, dtype=torch.float64, requires_grad=True)


def small_graph(export=False):
    x = ty.image("x", channels=3)
    h = ty.conv(x, 16, kernel=3, padding=1, name="c1")
    h = ty.relu(ty.instance_norm(h, name="norm1"), name="features")
    h.export = export
    return ty.Graph(ty.conv(h, 3, kernel=3, padding=1, name="y"))


def small_reference(parameters, x):
    """Every node of `small_graph`, by float64 PyTorch."""
    p = {name: torch.tensor(np.array(array, np.float64)) for name, array in parameters.items()}
    c1 = F.conv2d(torch.tensor(np.array(x, np.float64)), p["c1.weight"], p["c1.bias"], padding=1)
    norm1 = F.instance_norm(c1, weight=p["norm1.gamma"], bias=p["norm1.beta"])
    y = F.conv2d(F.relu(norm1), p["y.weight"], p["y.bias"], padding=1)
    return {"c1": c1.numpy(), "norm1": norm1.numpy(), "features": F.relu(norm1).numpy(), "y": y.numpy()}


def too_many_buffers():
    x = ty.tensor("x", (4,))
    h = x
    for number in range(20):
        h = ty.elementwise(lambda a, b, c: a * b + c, h, noise(4, seed=number), noise(4, seed=-number % 99))
    return ty.Graph(h)


def assert_runs_right(session, x):
    for handle, value in session.run(x).items():
        assert_close(value, small_reference(session.parameters, x)[handle])
