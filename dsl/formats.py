"""Element types, and the narrower formats in which floating-point values can be stored."""

from typing import Any

import numpy as np

from tilery.dsl.errors import ArgumentError, DTypeError
from tilery.dsl.mapped import mapped_copy

DTYPES = ("float32", "int64", "int32", "uint8", "bool", "int8", "int16", "uint16", "uint32", "uint64")
"""What arithmetic is done in."""
_KEPT_AS_GIVEN = DTYPES[:6]
"""An array of other integers becomes int64, unless it meets a node of their type."""

FORMATS = {
    "float32": "float32",
    "float16": "float16",
    "unorm8": "uint8",
    "unorm16": "uint16",
    "float64": "float64",
}
"""Each format, and the type of the arrays that hold it."""

BFLOAT16 = "bfloat16"
"""How activations are stored at "16bit": the high half of a float32. No node can ask for it."""

UNORM_ONE = {"unorm8": 255, "unorm16": 65535}
"""The code that stands for 1.0."""


def checked_format(name: object) -> str:
    if not isinstance(name, str) or name not in FORMATS:
        raise ArgumentError(f"format must be one of {', '.join(FORMATS)}, and got {name!r}")
    return name


def checked_dtype(dtype: Any) -> str:
    try:
        name: str = np.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in DTYPES:
        raise DTypeError(f"dtype must be one of {', '.join(DTYPES)}, and got {name}")
    return name


def array_dtype(encoding: str) -> np.dtype[Any]:
    """The NumPy type for an encoding: a format for a floating-point value, else its dtype."""
    return np.dtype("uint16" if encoding == BFLOAT16 else FORMATS.get(encoding, encoding))


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


def to_bfloat16(values: np.ndarray) -> np.ndarray:
    """The bits, rounded as the kernels round them."""
    power = np.asarray(values.view(np.uint32) & np.uint32(0xFF800000)).view(np.float32)
    with np.errstate(all="ignore"):
        return (np.asarray(power * np.float32(2**-8) + values).view(np.uint32) >> 16).astype(np.uint16)


def encode_unorm(values: np.ndarray, name: str) -> np.ndarray:
    """Round and clamp to a unorm format as the kernels do. NaN becomes 0."""
    clamped = np.fmin(np.fmax(values.astype(np.float32), 0), 1)
    codes: np.ndarray = np.rint(clamped * np.float32(UNORM_ONE[name])).astype(FORMATS[name])
    return codes


def require_within(integers: np.ndarray, dtype: np.dtype[Any]) -> None:
    """Refuse values outside the type's range, which a cast would silently wrap around."""
    if integers.size and not np.can_cast(integers.dtype, dtype):
        low, high = int(integers.min()), int(integers.max())
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if low < least or high > most:
            found = low if low == high else f"values from {low} to {high}"
            raise DTypeError(f"{dtype} cannot hold {found}")


def frozen_array(values: Any, dtype: str | None = None) -> np.ndarray:
    """A read-only, contiguous copy, which graphs and sessions can share safely. A large one is mapped."""
    if hasattr(values, "detach"):  # a PyTorch parameter refuses to convert while it tracks gradients
        values = values.detach()
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise DTypeError(f"expected an array of numbers: {error}") from None
    if array.dtype.kind not in "fiub":
        found = array.dtype if isinstance(values, np.ndarray) else type(values).__name__
        raise DTypeError(f"expected an array of real numbers, and got {found}")
    if dtype is None:
        natural = "float32" if array.dtype.kind == "f" else "int64"
        dtype = array.dtype.name if array.dtype.name in _KEPT_AS_GIVEN else natural
    elif dtype != "float32" and array.dtype.kind == "f":
        raise DTypeError(f"expected {dtype} values, and got {array.dtype}")
    if dtype != "float32":
        require_within(array, np.dtype(dtype))
    mapped = mapped_copy(array, dtype)
    return read_only_copy(array, dtype) if mapped is None else mapped


def read_only_copy(array: np.ndarray, dtype: str | None = None) -> np.ndarray:
    """In ordinary memory, for values that no graph or session will keep."""
    copy = np.array(array, dtype=dtype, order="C")
    copy.flags.writeable = False
    return copy.view()  # a view of a read-only array cannot be made writable again
