"""The ordered rules for GPUs. The first that does not decline schedules the kernel."""

from collections.abc import Callable

from tilery.schedules.common.kernel import Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.stages import concatenation
from tilery.schedules.definition import Definition
from tilery.schedules.gpu import depthwise, generic, tiled
from tilery.schedules.machine import Machine

RULES: dict[str, Callable[[Definition, Machine, Knobs], Schedule]] = {
    "depthwise": depthwise.rule,
    "tiled": tiled.rule,
    "concat": lambda definition, *_: concatenation(definition, generic.emit_stage, generic.Grain()),
    "generic": generic.rule,
}
