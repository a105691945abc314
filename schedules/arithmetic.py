"""What a product's operands allow it to multiply in. Every product is still defined over float32 values."""

import enum

LARGEST_PAIR = 128
"""Times any unsigned byte, it fits int16. So do two int8 weights whose sum is no larger in size."""


class Arithmetic(enum.Enum):
    FLOAT32 = "float32"
    HALF = "16bit"
    """The operands may be rounded to 16 bits, with no more error than bfloat16's."""
    CENTRED = "centred"
    """Both operands are 8-bit codes less their zero points, and so are whole numbers from -255 to 255.

    The weights of one output channel share a zero point.
    """
    BYTES = "bytes"
    """As `CENTRED`, but the input has one zero point for all its codes, and the weights fit int8."""
    PAIRED_BYTES = "paired bytes"
    """As `BYTES`, and the weights of input channels 2i and 2i + 1 add up to at most ±`LARGEST_PAIR`."""
    CODED_WEIGHT = "coded weight"
    """The weight is as in `CENTRED`, and the input is any float."""

    @property
    def has_whole_weights(self) -> bool:
        return self.is_integer or self is Arithmetic.CODED_WEIGHT

    @property
    def is_integer(self) -> bool:
        return self.has_bytes or self is Arithmetic.CENTRED

    @property
    def has_bytes(self) -> bool:
        return self in (Arithmetic.BYTES, Arithmetic.PAIRED_BYTES)
