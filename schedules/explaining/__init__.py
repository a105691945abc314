"""A kernel for people to read: why it has its rule, its loops in short, and what in them is slow."""

from tilery.schedules.explaining.choice import declined, rule_of
from tilery.schedules.explaining.diagnosis import findings
from tilery.schedules.explaining.outline import loop_nest

__all__ = ["declined", "findings", "loop_nest", "rule_of"]
