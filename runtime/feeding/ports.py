"""A run's inputs and outputs: checking the caller's arrays, and pointing the kernels at them."""

import abc
import ctypes
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.dsl.errors import ArgumentError, MemoryLimitError, SessionError
from tilery.dsl.modes import SessionMode
from tilery.runtime.feeding import arrays
from tilery.runtime.feeding.indices import IndexCheck
from tilery.runtime.feeding.results import Results
from tilery.runtime.memory.plan import Plan
from tilery.runtime.system.native import address_of


@dataclass(slots=True)
class Port:
    """An input or an output."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    base: int
    inside: np.ndarray | None
    """Its slot, if the session holds one."""
    allocator: Callable[..., np.ndarray] | None = None
    unpack: Callable[[np.ndarray], object] | None = None
    """For a state, what turns its array into the value that a run returns."""
    found: Callable[[], tuple[int, ...]] | None = None
    """If its shape depends on data, what gives that of the last run. `shape` is then the bound."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Ports(abc.ABC):
    """Something that runs, at one set of shapes and modes.

    Args:
        bases: Where native code looks for each port's address.
        own: The session's memory, which the caller's arrays must not overlap.
    """

    index_checks: tuple[IndexCheck, ...] = ()

    def __init__(
        self,
        inputs: dict[str, Port],
        outputs: dict[str, Port],
        returned: tuple[str, ...],
        modes: frozenset[SessionMode],
        bases: "ctypes.Array[ctypes.c_int64]",
        own: list[np.ndarray],
    ) -> None:
        self.inputs, self.outputs, self._returned, self._bases = inputs, outputs, returned, bases
        self._inputs_inside = SessionMode.INPUT_INSIDE in modes
        self._outputs_inside = SessionMode.OUTPUT_INSIDE in modes
        self._own = [("the session's own memory", block) for block in own]
        self.filled: set[str] = set()
        """The inputs whose slots hold a value."""
        self.lent: set[str] = set()
        """Those that the caller fills by itself."""
        for port in (*inputs.values(), *outputs.values()):
            if port.inside is not None:
                bases[port.base] = address_of(port.inside)

    @abc.abstractmethod
    def run(self) -> None:
        """Run every step on the arrays of the last `bind`."""

    @property
    @abc.abstractmethod
    def plan(self) -> Plan: ...

    @property
    @abc.abstractmethod
    def flops(self) -> int: ...

    def bind(self, inputs: Mapping[str, np.ndarray], out: Any, clear: bool = False) -> dict[str, np.ndarray]:
        """Point the table at a run's arrays, and return the destination of each output.

        Nothing is written until every array has passed its checks.
        """
        bases, destinations = self._bases, {}
        for check in self.index_checks:
            fed = inputs.get(check.handle, self.inputs[check.handle].inside)
            assert fed is not None
            check.require(fed)
        given = {} if out is None else self._checked_out(out)
        in_use = self._own
        if not self._inputs_inside:
            for handle, array in inputs.items():
                if in_use:
                    arrays.require_apart(f"input {handle!r}, under INPUT_USER,", array, in_use)
                bases[self.inputs[handle].base] = address_of(array)
            in_use = [*in_use, *((f"input {handle!r}", array) for handle, array in inputs.items())]
        for handle, port in self.outputs.items():
            if handle in given or port.allocator:
                what, array = _callers_array(handle, port, given)
                arrays.require_destination(what, array, port.shape, port.dtype)
                arrays.require_apart(what, array, in_use)
                in_use = [*in_use, (what, array)]
            elif port.inside is not None and self._outputs_inside:
                array = port.inside.view()
                array.flags.writeable = False
            else:
                try:
                    array = (np.zeros if clear else np.empty)(port.shape, port.dtype)
                except MemoryError as error:
                    raise MemoryLimitError(f"no memory is left for output {handle!r}: {error}") from None
            if port.inside is None:
                bases[port.base] = address_of(array)
            destinations[handle] = array
        if self._inputs_inside:
            self._copy_in(inputs)
        return destinations

    def _checked_out(self, out: Any) -> Mapping[str, Any]:
        if self._outputs_inside:
            raise SessionError("out= needs the mode OUTPUT_USER; under OUTPUT_INSIDE, results are views")
        given = arrays.by_handle(out, dict.fromkeys(self._returned), "output")
        for handle in given:
            if self.outputs[handle].unpack:
                raise ArgumentError(f"out= takes arrays for images, and {handle!r} is a state")
            if self.outputs[handle].found:
                raise ArgumentError(f"out= cannot take {handle!r}, whose shape depends on data")
        return given

    def _copy_in(self, inputs: Mapping[str, np.ndarray]) -> None:
        if len(inputs) > 1:  # one may be a view of the slot that another is about to fill
            aliased = [
                h for h, a in inputs.items() if any(np.may_share_memory(a, own) for _, own in self._own)
            ]
            inputs = {**inputs, **{handle: inputs[handle].copy() for handle in aliased}}
            # One native call fills them all, so an interrupt cannot mix the inputs of two runs.
            slots: list[Any] = [self.inputs[handle].inside for handle in inputs]
            list(map(operator.setitem, slots, itertools.repeat(...), inputs.values()))
        else:
            for handle, array in inputs.items():
                slot = self.inputs[handle].inside
                assert slot is not None
                slot[...] = array
        self.filled.update(inputs)

    def results(self, destinations: dict[str, np.ndarray]) -> dict[str, Any]:
        results = Results()
        for handle in filter(destinations.__contains__, self._returned):
            port = self.outputs[handle]
            array = results[handle] = destinations[handle]
            if port.inside is not None and not self._outputs_inside:  # a persistent node
                array[...] = port.inside
            if port.found:
                shape = port.found()
                array = array.reshape(-1)[: math.prod(shape)].reshape(shape)
                results[handle] = array = array if self._outputs_inside or port.allocator else array.copy()
            if port.unpack:
                results[handle] = port.unpack(array)
        return results


def _callers_array(handle: str, port: Port, given: Mapping[str, Any]) -> tuple[str, Any]:
    """An output's array from `out=` or else from its allocator, and what a message calls it."""
    if handle in given or port.allocator is None:
        return f"out[{handle!r}]", given[handle]
    return f"the array from the allocator of {handle!r}", port.allocator(port.shape, port.dtype)
