"""The keys of version 1 of the tuning records, which hashed the `repr` of a kernel's definition.

This spells that text out, from stored names. It must never change.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from tilery.dsl.filters.resizing import Resize
from tilery.dsl.snapshot import Snapshot
from tilery.dsl.stored import stored_fields
from tilery.dsl.symbolic.dims import Dim
from tilery.schedules.definition import Definition
from tilery.schedules.passes.defining import definition_of
from tilery.schedules.passes.graph import Graph, Region, RegionRole
from tilery.schedules.passes.pipeline import after_all, pipeline
from tilery.schedules.storage import Storage
from tilery.schedules.tuning.keys import digest, network_facts

_LATER_PASSES = (
    "rewrite_activations",
    "rewrite_convolutions",
    "rewrite_moves",
    "bypass_empty_reshapes",
    "claim_readers",
    "read_through_strides",
)
"""Without these, the pipeline gives the kernels that version 1 was written for."""

_SPELLINGS = {
    "pack_panels": "PackPanels",
    "pack_depth": "PackDepth",
    "regroup": "Regroup",
    "transform_weights": "TransformWeights",
    "": "Axis",  # of a polyphase decomposition: the one dataclass in those keys that has no stored name
}
"""What version 1 called the classes that it did not call by their stored names."""


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        items = ", ".join(map(_text, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, Dim) or not dataclasses.is_dataclass(value):
        return repr(value)
    kind: Any = Resize if isinstance(value, Resize) else type(value)  # its subclasses came later
    names = {field.name for field in stored_fields(value)}
    kept = (field for field in dataclasses.fields(kind) if field.name in names)
    fields = (f"{field.name}={_text(getattr(value, field.name))}" for field in kept)
    name = getattr(kind, "stored_name", "")
    return f"{_SPELLINGS.get(name, name)}({', '.join(fields)})"


def _storage(s: Storage) -> str:
    fields = ("shape", "dtype", "encoding", "order", "whole", "start")
    return f"Storage({', '.join(f'{name}={_text(getattr(s, name))}' for name in fields)})"


def _joined(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def workload_of(definition: Definition) -> str:
    d = definition.leading()
    inputs = _joined([_storage(storage) for storage in d.inputs])
    stages = _joined(
        [
            f"Stage(op={_text(s.op)}, sources={s.sources}, shape={s.shape}, rounding={s.rounding!r})"
            for s in d.stages
        ]
    )
    return digest(
        f"Definition(inputs={inputs}, stages={stages}, output={_storage(d.output)}, repacks={d.repacks})"
    )


def network_of(snapshot: Snapshot, shapes: Mapping[str, tuple[int, ...]]) -> str:
    return digest(_text(network_facts(snapshot, shapes)))


def counterparts(built: Graph, lowered: Graph, fused: bool) -> Iterator[tuple[Definition, str]]:
    """Each kernel of `lowered`, with the key that the kernel for the same layer had in version 1."""
    old = after_all(built, {name: run for name, run in pipeline(fused).items() if name not in _LATER_PASSES})

    def layer(graph: Graph, region: Region) -> tuple[str, str]:
        tensor = graph.anchor(region.leading) or graph[region.results[0]]
        return tensor.name, graph[region.results[0]].name

    keys = {layer(old, region): workload_of(definition_of(old, region)) for region in old.regions}
    for region in lowered.regions:
        if region.role is RegionRole.KERNEL and layer(lowered, region) in keys:
            yield definition_of(lowered, region), keys[layer(lowered, region)]
