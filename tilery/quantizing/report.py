"""What `quantize` did to each layer, and the graph that carries that."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilery.dsl.display import Viewable, aligned_lines
from tilery.dsl.graph import Graph


@dataclass(frozen=True)
class LayerReport:
    """One convolution, dense layer or matmul.

    Attributes:
        bits: 8, or 32 if it stays in floating point.
        harm: The relative RMS error that quantizing it alone gives the worst result. None if not tried.
    """

    name: str
    kind: str
    bits: int
    harm: float | None
    reason: str

    @property
    def cells(self) -> tuple[str, ...]:
        """As a row of a table."""
        return (
            self.name,
            self.kind,
            str(self.bits),
            "" if self.harm is None else f"{self.harm:.4f}",
            self.reason,
        )


@dataclass(frozen=True, repr=False)
class QuantizationReport(Viewable):
    """What each layer got and why.

    Attributes:
        layers: In the graph's order.
        errors: Each result's relative RMS error over all the batches.
    """

    layers: tuple[LayerReport, ...]
    errors: Mapping[str, float]
    tolerance: float

    HEADS = ("layer", "kind", "bits", "harm", "why")

    @property
    def summary(self) -> str:
        """One line."""
        count = sum(layer.bits == 8 for layer in self.layers)
        errors = ", ".join(f"{error:.4f} in {handle!r}" for handle, error in self.errors.items())
        return f"{count} of {len(self.layers)} layers in 8 bits; error {errors}; tolerance {self.tolerance:g}"

    def __repr__(self) -> str:
        rows = [self.HEADS, *(layer.cells for layer in self.layers)]
        return "\n".join([self.summary, *aligned_lines(rows)])


class QuantizedGraph(Graph):
    """What `quantize` returns. Its `report` is not saved with it."""

    report: QuantizationReport
