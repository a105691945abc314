"""A measured figure and its target."""

from dataclasses import dataclass

MIB = 2**20


@dataclass(frozen=True)
class Reading:
    what: str
    value: float
    most: float
    """The target: `value` should be no larger."""
    unit: str = ""

    @property
    def met(self) -> bool:
        return self.value <= self.most

    def __str__(self) -> str:
        value, most = f"{self.value:.4g} {self.unit}", f"{self.most:.4g} {self.unit}"
        return f"{self.what:<62} {value:>12}   at most {most:<11} {'ok' if self.met else 'MISSED'}"
