"""How the tests compare a result with its reference."""

import numpy as np


def assert_close(found, wanted, tolerance=1e-5, nans=False):
    """Equal shapes, equal integers, and floats that agree relative to the largest finite one."""
    found, wanted = np.asarray(found), np.asarray(wanted)
    assert found.shape == wanted.shape
    if wanted.dtype.kind != "f":
        np.testing.assert_array_equal(found, wanted)
        return
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * largest, equal_nan=nans)


def relative_rms(found, wanted):
    wanted = np.asarray(wanted, np.float64)
    assert np.shape(found) == wanted.shape
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
