"""The keys of tuning records. They hash stored names and values, so no rename or `repr` can change one."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from tilery.dsl.snapshot import Snapshot
from tilery.dsl.stored import Stored, stored_fields
from tilery.schedules.arithmetic import Arithmetic
from tilery.schedules.definition import Definition
from tilery.schedules.storage import Storage


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _data(value: Any) -> Any:
    """What JSON cannot write by itself: an op or a size, as its stored name and its fields' values.

    A dataclass with no stored name is known by its values alone.
    """
    if not dataclasses.is_dataclass(value):
        return None if callable(value) else str(value)  # a function's text holds its address
    name = value.stored_name if isinstance(value, Stored) else ""
    return {name: [getattr(value, field.name) for field in stored_fields(value) if field.compare]}


def _storage(s: Storage) -> list[Any]:
    return [s.shape, s.dtype, s.encoding, s.order, s.whole, s.start, s.step]


def workload_of(definition: Definition) -> str:
    """A kernel's key. Results after the first take no part in it, since they add no knobs."""
    d = definition.leading()
    stages = [[stage.op, stage.sources, stage.shape, stage.rounding] for stage in d.stages]
    facts = [[*map(_storage, d.inputs)], stages, _storage(d.output), d.repacks, bool(d.plain_sums)]
    narrow = [stage.arithmetic.value for stage in d.stages if stage.arithmetic is not Arithmetic.FLOAT32]
    return digest(json.dumps(facts + narrow, default=_data))


def site_of(claim: str, facts: Any) -> str:
    """The key of a site of fusion, from the ops and shapes that meet there."""
    return digest(json.dumps(["site", claim, facts], default=_data))


def network_facts(snapshot: Snapshot, shapes: Mapping[str, tuple[int, ...]]) -> list[tuple[Any, ...]]:
    """What a run computes, free of names."""
    needed, inferred = snapshot.needed(), snapshot.infer(shapes)
    numbers = {record.handle: number for number, record in enumerate(needed)}
    return [(r.op, r.encoding, inferred[r.handle], [numbers[source] for source in r.sources]) for r in needed]


def network_of(snapshot: Snapshot, shapes: Mapping[str, tuple[int, ...]]) -> str:
    narrow = [(snapshot.precision,)] * (snapshot.precision == Arithmetic.HALF.value)
    return digest(json.dumps(network_facts(snapshot, shapes) + narrow, default=_data))
