"""Plain numbers and text for sizes and shapes that may be open."""

import math

from tilery.dsl.symbolic.dims.polynomials import Shape, Size

TYPICAL_SIZE = 64
"""The guess at an open size: a middling height or width of a feature map."""


def typical(size: Size, stand_in: int = TYPICAL_SIZE) -> int:
    """The size itself, or `stand_in` if it is open. Cost models and tile sizes go by this guess."""
    return size if isinstance(size, int) else stand_in


def typical_volume(shape: Shape) -> int:
    return math.prod(map(typical, shape))


def fixed(shape: Shape) -> tuple[int, ...] | None:
    """The shape as integers, or None if any of it is open."""
    sizes = tuple(size for size in shape if isinstance(size, int))
    return sizes if len(sizes) == len(shape) else None


def show(shape: Shape) -> str:
    """A shape as error messages print it."""
    return "(" + ", ".join(str(size) if isinstance(size, int) else "?" for size in shape) + ")"
