"""What Relax cannot express, kept as JSON in one attribute of the module.

A pass may change the functions and leave the notes behind. So a note only names things, or grants a
permission that the reader checks against the code before using it.
"""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from tilery.dsl.errors import GraphError
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Size
from tilery.schedules.storage import Storage

ATTRIBUTE = "tilery.notes"


class TensorNote(NamedTuple):
    """The fields of a `Slot`. `storage` is a position in `Notes.storages`, and `record` a node's handle.

    Attributes:
        is_temporary: It does not use its node's allocator, if that has one. A copy of it does.
    """

    name: str
    handle: str
    storage: int
    record: str | None
    pinned: bool
    phase: int
    is_state: bool
    is_temporary: bool


class CallNote(NamedTuple):
    """A call as it was written. `kernel` is a position in `Notes.kernels`, or None for a reshape."""

    kernel: int | None
    inputs: Sequence[str]
    nodes: Sequence[str]
    filters: Sequence[str]
    overwritable: Sequence[int]
    in_place_concat: bool


class ControlNote(NamedTuple):
    """The fields of a `Control`."""

    only_if: Sequence[str]
    unless: Sequence[str]
    jumps_to: str | None
    refusal: str


@dataclass(frozen=True)
class KernelNote:
    """A kernel as it was scheduled. The fingerprint tells whether a pass has edited it since."""

    name: str
    fingerprint: int
    description: str
    choice: tuple[tuple[str, int | str], ...]
    inputs: tuple[int, ...]
    packed: tuple[int, ...]
    flops: Size


@dataclass(frozen=True)
class Notes:
    """All the notes of a module. Tensors are known by the names of their Relax variables.

    Attributes:
        calls: By the call's first result.
        arrays: By handle, the parameters of `prepare`, in order.
        weights: The results of `prepare`, in order. `main` takes them after its inputs.
        inputs: By handle, the first parameters of `main`, in order.
        outputs: By handle, the first results of `main`, in order.
        updates: Each weight that training changes, and its new value. Those are the remaining results.
        assumptions: Pairs of open sizes that the kernels take to be equal.
        extents: The open sizes in kernels' allocations and grids. They let the reader recognize a size that
            is computed in floating point.
        counts: Each size that depends on data and its tensor, in the order of their `match_cast`s.
        controls: By a call's first result, the flags that it waits for and where it jumps.
    """

    tensors: dict[str, TensorNote]
    calls: dict[str, CallNote]
    storages: tuple[Storage, ...]
    kernels: tuple[KernelNote, ...]
    arrays: dict[str, str]
    weights: tuple[str, ...]
    inputs: dict[str, str]
    outputs: dict[str, str]
    updates: dict[str, str]
    assumptions: tuple[tuple[Size, Size], ...]
    extents: tuple[Size, ...]
    counts: tuple[tuple[dims.Counted, str], ...]
    controls: dict[str, ControlNote]

    def to_json(self) -> str:
        return json.dumps(vars(self), default=_encoded, separators=(",", ":"), check_circular=False)

    @staticmethod
    def of(module: Any) -> "Notes":
        if not module.attrs or ATTRIBUTE not in module.attrs:
            raise GraphError(f"the module has no attribute {ATTRIBUTE!r}, which names its inputs and results")
        fields = json.loads(str(module.attrs[ATTRIBUTE]))
        return Notes(
            tensors={name: TensorNote(*row) for name, row in fields.pop("tensors").items()},
            calls={name: CallNote(*row) for name, row in fields.pop("calls").items()},
            controls={name: ControlNote(*row) for name, row in fields.pop("controls").items()},
            **{name: _decoded(value) if isinstance(value, list) else value for name, value in fields.items()},
        )


_CLASSES = {kind.__name__: kind for kind in (Storage, KernelNote, dims.Dim, *get_args(dims.Atom))}


def _encoded(value: Any) -> dict[str, list[Any]]:
    return {type(value).__name__: [getattr(value, field.name) for field in dataclasses.fields(value)]}


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decoded, value))
    if isinstance(value, dict):
        ((kind, fields),) = value.items()
        return _CLASSES[kind](*_decoded(fields))
    return value
