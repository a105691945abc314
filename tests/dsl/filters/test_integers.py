"""Integers wrap around as NumPy's do, wherever the result goes next."""

import numpy as np
import pytest
from comparing import assert_close
from tvm import te

import tilery as ty

FORMULAS = {
    "add": lambda x, m: x + 4 > x,
    "subtract": lambda x, m: x - 4 < x,
    "multiply": lambda x, m: x * 2 > x,
    "square": lambda x, m: x**2 >= 0,
    "absolute": lambda x, m: abs(x) >= 0,
    "maximum": lambda x, m: m.maximum(x + 4, x),
    "remainder": lambda x, m: (m.maximum(x, 0) + 100) % 7,
}


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array(
        [limits.max, limits.min, limits.max - 3, limits.min + 3, limits.max // 2 + 1, 5, 0] * 5, dtype
    )


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_arithmetic_wraps(dtype, target):
    x, node = extremes(dtype), ty.tensor("x", (35,), dtype)
    nodes = {name: formula(node, ty) for name, formula in FORMULAS.items()}
    wanted = {name: formula(x, np) for name, formula in FORMULAS.items()}
    nodes["custom"], wanted["custom"] = ty.elementwise(lambda v: (v + 4) // 3, node), (x + 4) // 3
    nodes["wide"], wanted["wide"] = ty.cast(node * 3, "float32"), (x * 3).astype(np.float32)
    positive, kept = ty.maximum(node, 1), np.maximum(x, 1)
    nodes["sum"], wanted["sum"] = ty.reduce_sum(positive) > 0, kept.sum(dtype=dtype) > 0
    nodes["product"], wanted["product"] = ty.reduce_prod(node + 3), (x + 3).prod(dtype=dtype)
    nodes["matmul"], wanted["matmul"] = positive @ positive, kept @ kept
    found = ty.compile(ty.Graph(*nodes.values()), target=target).run(x)
    for name, node in nodes.items():
        np.testing.assert_array_equal(found[node.handle], wanted[name], name)


def test_a_hash_of_the_index_wraps(target):
    def hashes(x):
        return te.compute(x.shape, lambda i: (i * te.const(6364136223846793005, "int64") + 1) % 1000 + x[i])

    y = ty.compute(hashes, ty.tensor("x", (37,), "int64"), name="y")
    found = ty.compile(ty.Graph(y), target=target).run(np.zeros(37, np.int64))["y"]
    assert_close(found, (np.arange(37) * 6364136223846793005 + 1) % 1000)
