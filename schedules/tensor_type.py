"""The type of a tensor: which values it can hold. How it lies in memory is a `Storage`, chosen later."""

from dataclasses import dataclass

from tilery.dsl import formats
from tilery.dsl.symbolic.dims import Shape


@dataclass(frozen=True)
class Quantization:
    """The integer `q` stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int = 0


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    element: str
    """A NumPy type name. Values are rounded to it, even where they never reach memory."""
    quantization: Quantization | None = None

    @staticmethod
    def of_format(shape: Shape, format: str) -> "TensorType":
        """The type of a node with one of the formats."""
        one = formats.UNORM_ONE.get(format)
        return TensorType(shape, formats.FORMATS[format], Quantization(1 / one) if one else None)

    @property
    def dtype(self) -> str:
        """The type in which ops compute with it."""
        return "float32" if self.quantization or self.element in ("float16", "float64") else self.element

    @property
    def rounding(self) -> str | None:
        """The format that narrows its values, if one does."""
        if self.element == self.dtype:
            return None
        return next(name for name in formats.FORMATS if TensorType.of_format(self.shape, name) == self)

    def __str__(self) -> str:
        q = self.quantization
        scaling = f"(scale={q.scale:.3g}, zero_point={q.zero_point})" if q else ""
        return f"{self.element}{scaling}[{', '.join(map(str, self.shape))}]"
