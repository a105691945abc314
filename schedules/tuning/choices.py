"""The knobs that tuning records give each kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilery.schedules.common.knobs import Choice
from tilery.schedules.definition import Definition
from tilery.schedules.passes.graph import Graph
from tilery.schedules.precision import mixes_values
from tilery.schedules.tuning import keys, version_1

VERSION_1 = "1:"
"""What a key from a record of version 1 starts with, once it is read."""


@dataclass(frozen=True)
class Choices:
    by_workload: Mapping[str, Choice]

    def __call__(self, definition: Definition) -> Choice:
        if not self.by_workload:
            return ()
        if (own := self.by_workload.get(keys.workload_of(definition))) is not None:
            return own
        # A record from before a layer needed plain sums still serves, unless it is for Winograd.
        ordinary = definition.plain_sums and keys.workload_of(replace(definition, plain_sums=""))
        older = self.by_workload.get(ordinary) or self.by_workload.get(
            VERSION_1 + version_1.workload_of(definition), ()
        )
        return older if _suits(older, definition) else ()

    def migrated(self, built: Graph, lowered: Graph, fused: bool) -> "Choices":
        """With the records of version 1 carried over to the kernels of `lowered` that new passes changed."""
        if not any(key.startswith(VERSION_1) for key in self.by_workload):
            return self
        carried = {
            keys.workload_of(definition): choice
            for definition, key in version_1.counterparts(built, lowered, fused)
            if (choice := self.by_workload.get(VERSION_1 + key)) and _suits(choice, definition)
        }
        return Choices({**carried, **self.by_workload})


def _suits(choice: Choice, definition: Definition) -> bool:
    return not (definition.plain_sums and mixes_values(choice))
