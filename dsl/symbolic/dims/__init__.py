"""Sizes that may be open, which is to say symbolic. A `Size` is an int, or a `Dim` over the inputs' axes.

Shape rules are written once, over `Size`. They run on symbols when a node is made, on integers
when a session is sized, and on a mixture for kernels that leave batch, height or width open.
"""

from tilery.dsl.symbolic.dims.constraints import assumptions, falls_short, unify
from tilery.dsl.symbolic.dims.intervals import (
    below,
    counted,
    evaluate,
    evaluate_shape,
    extremes,
    largest,
    never_negative,
)
from tilery.dsl.symbolic.dims.polynomials import (
    TOO_INVOLVED,
    Atom,
    Counted,
    Dim,
    Maximum,
    Quotient,
    Rounded,
    Shape,
    Size,
    Symbol,
    abridged,
    ceil_div,
    counted_in,
    is_long,
    maximum,
    minimum,
    rounded,
    substitute,
    volume,
)
from tilery.dsl.symbolic.dims.scaling import scaled_in_float32, scaled_in_float64
from tilery.dsl.symbolic.dims.shapes import TYPICAL_SIZE, fixed, show, typical, typical_volume

__all__ = [
    "TOO_INVOLVED",
    "TYPICAL_SIZE",
    "Atom",
    "Counted",
    "Dim",
    "Maximum",
    "Quotient",
    "Rounded",
    "Shape",
    "Size",
    "Symbol",
    "abridged",
    "assumptions",
    "below",
    "ceil_div",
    "counted",
    "counted_in",
    "evaluate",
    "evaluate_shape",
    "extremes",
    "falls_short",
    "fixed",
    "is_long",
    "largest",
    "maximum",
    "minimum",
    "never_negative",
    "rounded",
    "scaled_in_float32",
    "scaled_in_float64",
    "show",
    "substitute",
    "typical",
    "typical_volume",
    "unify",
    "volume",
]
