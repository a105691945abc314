"""From what the caller passes to `run`, to checked arrays and a plan that fits them."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from tilery.dsl import formats
from tilery.dsl.errors import ArgumentError, SessionError
from tilery.dsl.modes import SessionMode
from tilery.dsl.snapshot import Labels
from tilery.runtime.feeding import arrays
from tilery.runtime.feeding.labels import checked_labels
from tilery.runtime.feeding.ports import Ports


class Fed(Protocol):
    """What a compiled engine and a loaded one have in common."""

    @property
    def feeds(self) -> Mapping[str, str]: ...
    @property
    def labels(self) -> Mapping[str, Labels]: ...
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...
    @property
    def modes(self) -> frozenset[SessionMode]: ...
    @property
    def execution(self) -> Ports | None: ...
    def current(self) -> Ports: ...
    def resize(self, shapes: Mapping[str, tuple[int, ...]]) -> Ports: ...


def called_with(positional: tuple[Any, ...], keywords: dict[str, Any], handles: tuple[str, ...]) -> Any:
    """What `run` takes, for `session(...)`. Several inputs need names, as an order is easily mistaken."""
    if len(positional) > 1 or (positional and keywords):
        named = ", ".join(f"{handle}=..." for handle in handles)
        raise ArgumentError(f"a session takes a lone input, or all by handle: write session({named})")
    return positional[0] if positional else keywords or None


def accept(engine: Fed, inputs: Any) -> tuple[Ports, dict[str, np.ndarray]]:
    """Check a run's inputs, and resize for them if need be."""
    # The usual run needs nothing converted. The full checks would take longer than a small graph does.
    if (ready := engine.execution) is not None and not engine.labels and ready.takes_as_they_are(inputs):
        return engine.current(), dict(inputs)
    given = arrays.by_handle({} if inputs is None else inputs, engine.feeds, "input")
    labels, checked, resized = engine.labels, {}, False
    for handle, value in given.items():
        if handle not in labels:
            array = checked[handle] = _array_for(engine, handle, value)
            resized |= array.shape != engine.shapes.get(handle)
    deferred = SessionMode.RESIZE_DEFER in engine.modes
    keeps_plan = not resized and (engine.execution is not None or deferred)
    if len(given) < len(engine.feeds):
        _require_filled(engine, given, keeps_plan)
    if keeps_plan:
        execution: Ports = engine.current()
    else:
        shapes = {**engine.shapes, **{handle: array.shape for handle, array in checked.items()}}
        if deferred:
            engine.current()  # which says so if there has been no resize at all
            raise SessionError(
                f"the session is sized for {dict(engine.shapes)}, and got {shapes}; "
                "under RESIZE_DEFER, call resize first"
            )
        execution = engine.resize(shapes)
    for handle in labels:
        if handle in given:
            value = checked_labels(handle, given[handle], labels[handle], execution.inputs[handle].shape)
            checked[handle] = _array_for(engine, handle, value)
    return execution, checked


def _array_for(engine: Fed, handle: str, value: Any) -> np.ndarray:
    encoding = engine.feeds[handle]
    if encoding == "float64":
        arrays.require_float32_range(handle, arrays.as_array(handle, value))
    if SessionMode.INPUT_USER in engine.modes:
        fix = "; INPUT_USER reads it in place, and INPUT_INSIDE would copy it"
        array: np.ndarray = arrays.as_array(handle, value) if hasattr(value, "__dlpack__") else value
        arrays.require_direct(f"input {handle!r}", array, formats.array_dtype(encoding), False, fix)
        return array
    array = value if type(value) is np.ndarray else arrays.as_array(handle, value)
    return array if array.dtype == formats.array_dtype(encoding) else arrays.castable(handle, array, encoding)


def _require_filled(engine: Fed, given: Mapping[str, Any], keeps_plan: bool) -> None:
    ready: set[str] = set()
    if keeps_plan:  # an input left out of a dict is more likely forgotten than meant to repeat
        ready = engine.current().lent if given else engine.current().filled
    if missing := [handle for handle in engine.feeds if handle not in given and handle not in ready]:
        inside = SessionMode.INPUT_INSIDE in engine.modes
        hint = ", or fill session.input(handle) after the last resize or change of mode" if inside else ""
        raise ArgumentError(f"no value for input {', '.join(map(repr, missing))}; pass it{hint}")
