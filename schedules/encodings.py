"""Encodings: converting between the value that ops compute with and the element that is stored."""

from tilery.dsl import formats
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr


def element_type(encoding: str) -> str:
    """The TIR type of a stored element. Booleans are bytes, as in NumPy."""
    return "uint8" if encoding == "bool" else formats.array_dtype(encoding).name


def encode(value: Expr, encoding: str) -> Expr:
    """A value as the element that is stored for it, rounded to the nearest."""
    if encoding == formats.BFLOAT16:
        # Half a unit is added as a float, since as an integer it could carry a NaN over into zero.
        power = tirx.reinterpret("float32", tirx.reinterpret("int32", value) & -(2**23))
        return (tirx.reinterpret("uint32", power * 2**-8 + value) >> 16).astype("uint16")
    if encoding in formats.UNORM_ONE:
        # This operand order sends NaN to 0.
        unit = tirx.Min(tirx.Max(value, tensors.constant(0)), tensors.constant(1))
        value = tirx.round(unit * formats.UNORM_ONE[encoding]).astype("int32")
    return value.astype(element_type(encoding))


def decode(stored: Expr, encoding: str, dtype: str = "float32") -> Expr:
    """A stored element as the value that ops compute with."""
    if encoding == dtype == "float64":  # a kernel's own sum, and not a node's format
        return stored
    if encoding in formats.UNORM_ONE:
        return stored.astype("float32") / formats.UNORM_ONE[encoding]
    if encoding == formats.BFLOAT16:
        return tirx.reinterpret("float32", stored.astype("uint32") << 16)
    if encoding == "bool":
        return tirx.NE(stored, tensors.constant(0, "uint8"))
    return stored.astype("float32") if encoding in ("float16", "float64") else stored
