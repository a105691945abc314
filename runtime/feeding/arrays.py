"""Checking the caller's arrays. Kernels check nothing, so nothing reaches them unchecked."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilery.dsl import formats
from tilery.dsl.errors import ArgumentError, DTypeError, ShapeError, UnknownNameError, about
from tilery.dsl.nodes import Node


def by_handle(given: Any, handles: Mapping[str, object], what: str) -> Mapping[str, Any]:
    """A dict whose keys are all known. A lone value serves for a lone handle."""
    if type(given) is dict or isinstance(given, Mapping):
        for handle in given:
            if handle not in handles:
                raise UnknownNameError.among(what, handle, handles)
        return given
    if len(handles) != 1:
        listed = ", ".join(map(repr, handles)) or "none"
        raise ArgumentError(f"expected a dict by handle, since the graph's {what}s are {listed}")
    return {next(iter(handles)): given}


def as_array(handle: str, value: Any) -> np.ndarray:
    """An ndarray over the same memory if possible, from a list, a PyTorch tensor or a DLPack object."""
    if hasattr(value, "requires_grad"):
        value = value.detach()
        value = value.float() if str(value.dtype).endswith("bfloat16") else value  # which NumPy lacks
    try:
        only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        return np.from_dlpack(value) if only_dlpack else np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        if isinstance(value, list | tuple) and len({getattr(item, "shape", None) for item in value}) > 1:
            raise DTypeError(
                f"input {handle!r} is not an array, as its items differ in shape; "
                "resize them to one shape, or run each alone"
            ) from None
        raise DTypeError(f"input {handle!r} is not an array: {error}") from error


def castable(handle: str, array: np.ndarray, encoding: str) -> np.ndarray:
    """An array that can be copied into a slot of that encoding without changing its meaning."""
    if array.dtype.type.__module__ == "ml_dtypes":  # bfloat16 and narrower types, which NumPy has no kind for
        array = array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    kind, dtype = array.dtype.kind, formats.array_dtype(encoding)
    if kind == "f" and encoding in formats.UNORM_ONE:
        return formats.encode_unorm(array, encoding)
    accepted = {"f": "fiu", "b": "b"}.get(dtype.kind, "iu")
    if kind not in accepted:
        wanted = {"f": "floats or integers", "b": "booleans"}.get(dtype.kind, "integers")
        hint = _hint_for_item(array.flat[0]) if array.size else ""
        raise DTypeError(f"input {handle!r} is {encoding} and takes {wanted}, but got {array.dtype}{hint}")
    if accepted == "iu":
        with about(f"input {handle!r}"):
            formats.require_within(array, dtype)
    return array


def _hint_for_item(item: object) -> str:
    if isinstance(item, str | os.PathLike):
        return "; ty.load_image(path) reads a picture"
    return "; a node has no values, so pass a NumPy array" if isinstance(item, Node) else ""


def require_float32_range(handle: str, array: np.ndarray) -> None:
    if array.dtype.kind == "f" and (np.isfinite(array) & (np.abs(array) > np.finfo(np.float32).max)).any():
        raise DTypeError(f"input {handle!r} has values beyond the range of float32, in which it is computed")


def require_direct(what: str, array: Any, dtype: np.dtype[Any], writable: bool, fix: str = "") -> None:
    """Raise unless a kernel can use the array's memory as it is."""
    if not isinstance(array, np.ndarray):
        raise DTypeError(f"{what} must be an ndarray, and is a {type(array).__name__}{fix}")
    if array.dtype != dtype:
        order = "" if array.dtype.isnative else " in the other byte order"
        raise DTypeError(f"{what} must be {dtype}, and is {array.dtype.name}{order}{fix}")
    flags = array.flags
    if not flags.c_contiguous:
        raise ArgumentError(f"{what} must be C-contiguous, and has strides {array.strides}{fix}")
    if not flags.aligned:
        raise ArgumentError(f"{what} must be aligned to its {dtype.itemsize}-byte elements{fix}")
    if writable and not flags.writeable:
        raise ArgumentError(f"{what} is read-only{fix}")


def require_destination(what: str, array: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    require_direct(what, array, dtype, writable=True)
    if array.shape != shape:
        raise ShapeError(f"{what} must have shape {shape}, and has {array.shape}")


def require_apart(what: str, array: np.ndarray, others: Sequence[tuple[str, np.ndarray]]) -> None:
    """The arrays are contiguous, so comparing their bounds is exact."""
    for name, other in others:
        if np.may_share_memory(array, other):
            raise ArgumentError(
                f"{what} overlaps {name}, which would be overwritten while it is in use; copy one"
            )
