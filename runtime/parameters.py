"""A session's parameters, and the folded and packed weights made from them."""

import dataclasses
import hashlib
import math
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilery.dsl import formats, mapped
from tilery.dsl.data_sources import DataSource, ParameterSlot
from tilery.dsl.errors import DTypeError, UnknownNameError, about
from tilery.dsl.filters.norms.instance import GammaAndBeta, InstanceNormState
from tilery.dsl.snapshot import Role, Snapshot
from tilery.dsl.symbolic import dims
from tilery.runtime.memory.blocks import aligned_empty, allocate_block, require_memory
from tilery.runtime.planning.executable import arguments_of, core_arguments, scratch_sizes
from tilery.runtime.planning.planned import HostKernels, Planned
from tilery.runtime.system.native import Pool, Steps, Table, address_of
from tilery.schedules.program import Program, Step

_TRIM_FROM = 1 << 20
"""Packing fewer bytes leaves too little behind to repay a walk over the heap."""


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """How a weight is made. Recipes nest to any depth, so they are compared by a digest.

    It keeps its ingredients alive, so that the id of each array among them stays that array's own.
    """

    digest: bytes
    ingredients: object = dataclasses.field(compare=False)

    @staticmethod
    def of(array: np.ndarray) -> "_Recipe":
        return _Recipe(b"%032d" % id(array), array)

    @staticmethod
    def following(kernel: str, parts: "list[_Recipe]") -> "_Recipe":
        """`kernel` is a hash of the code that makes it."""
        text = b"".join([*(part.digest for part in parts), kernel.encode()])
        return _Recipe(hashlib.sha256(text).digest(), parts)


_prepared = weakref.WeakValueDictionary[_Recipe, np.ndarray]()
"""The weights that some plan of some session holds, by the recipe that made them."""


class Parameters:
    """Arrays by handle. A reload makes a new one. Only kernels write any, and only the variables."""

    def __init__(
        self, snapshot: Snapshot, arrays: Mapping[str, np.ndarray], sources: Mapping[str, DataSource]
    ) -> None:
        self._snapshot, self._sources = snapshot, sources
        # A variable that is writable is this session's already. Others may be the graph's.
        self._arrays = {
            name: array.copy() if name in snapshot.variables and not array.flags.writeable else array
            for name, array in arrays.items()
        }
        mapped.evict(array for name, array in arrays.items() if array is not self._arrays[name])

    def having(self, *roles: Role) -> dict[str, np.ndarray]:
        """Read-only arrays, which later training steps do not change."""
        return {
            name: formats.read_only_copy(array) if name in self._snapshot.variables else array.view()
            for name, array in self._arrays.items()
            if self._snapshot.records[name].role in roles
        }

    def changed_since(self, older: "Parameters") -> dict[str, np.ndarray]:
        return {name: array for name, array in self._arrays.items() if array is not older._arrays[name]}

    def setting(self, name: str) -> np.ndarray | None:
        return self._arrays.get(name)

    def detached(self) -> "Parameters":
        """With variables of its own, and all else shared."""
        if not self._snapshot.variables:
            return self
        return self._with(
            {name: self._arrays[name].copy() for name in self._snapshot.variables}, self._sources
        )

    def _with(self, arrays: Mapping[str, np.ndarray], sources: Mapping[str, DataSource]) -> "Parameters":
        return Parameters(self._snapshot, {**self._arrays, **arrays}, sources)

    def nbytes_with(self, program: Program) -> int:
        """The bytes of the arrays, and of the weights that `program` makes from them."""
        given = set(program.arrays.values())
        made = sum(dims.evaluate(slot.storage.nbytes, {}) for slot in program.weights if slot not in given)
        return made + sum(array.nbytes for array in self._arrays.values())

    def _unread_by(self, program: Program) -> list[np.ndarray]:
        """The mapped arrays that no run reads, since it has them packed or folded."""
        weights = set(program.weights)
        read = {address_of(self._arrays[h]) for h, slot in program.arrays.items() if slot in weights}
        return [a for a in self._arrays.values() if mapped.is_mapped(a) and address_of(a) not in read]

    def accounted(self, planned: Planned) -> Planned:
        """With a plan that says what its `parameter_bytes` are made of, and how large its code is."""
        plan = dataclasses.replace(
            planned.plan,
            packed_bytes=planned.plan.parameter_bytes - sum(array.nbytes for array in self._arrays.values()),
            mapped_bytes=sum(array.nbytes for array in self._unread_by(planned.program)),
            code_bytes=planned.library.host.nbytes,
        )
        return dataclasses.replace(planned, executable=dataclasses.replace(planned.executable, plan=plan))

    def reloaded(self, changes: Mapping[str, Any] | None) -> "Parameters":
        """With `changes`, or with every data source read again. A failure changes nothing."""
        if changes is not None and not isinstance(changes, Mapping):
            raise DTypeError(
                "reload takes a dict by parameter or filter name, a session or a PyTorch module, "
                f"and got {type(changes).__name__}"
            )
        arrays, sources = dict(self._arrays), dict(self._sources)
        if changes is None:
            for source in sources.values():
                arrays.update(source.read())
        roles = {name: self._snapshot.records[name].role for name in arrays}
        reloadable = [name for name, role in roles.items() if role is not Role.CONSTANT]
        for name, new in (changes or {}).items():
            if name in roles and roles[name] is not Role.CONSTANT:
                arrays[name] = ParameterSlot(name, arrays[name].shape, roles[name] is Role.SETTING).checked(
                    new
                )
            elif name in sources:
                with about(f"filter {name!r}"):
                    source = _replaced(sources[name], new)
                    arrays.update(source.read())
                if not isinstance(source.source, GammaAndBeta):  # values, rather than a source to read again
                    sources[name] = source
            else:
                raise UnknownNameError.among("parameter or filter", name, [*reloadable, *sources])
        mapped.evict(old for name, old in self._arrays.items() if old is not arrays[name])  # the graph's
        return self._with(arrays, sources)

    def weights(self, program: Program, library: HostKernels, pool: Pool) -> list[np.ndarray]:
        """What the program's `main` reads. Only weights that no plan holds already are computed."""
        values = {slot: self._arrays[handle] for handle, slot in program.arrays.items()}
        values.update(program.constants)
        recipes = {slot: _Recipe.of(array) for slot, array in values.items()}
        for step in program.prepare:
            parts = [recipes[slot] for slot in step.inputs]
            recipes[step.output] = _Recipe.following(library.symbols[step.code], parts)
        wanted, pending = set(program.weights), []
        for step in reversed(program.prepare):
            if step.output in wanted:
                held = _prepared.get(recipes[step.output])
                if held is None:
                    wanted.update(step.inputs)
                    pending.append(step)
                else:
                    values[step.output] = held
        kept = set(program.weights)
        last_use = {slot: step for step in reversed(pending) for slot in step.inputs}
        for step in reversed(pending):
            made = _compute(step, library, pool, [values[slot] for slot in step.inputs])
            values[step.output] = _prepared[recipes[step.output]] = made
            for slot in set(step.inputs) - kept:
                if last_use[slot] is step:
                    mapped.evict([values.pop(slot)])
        mapped.evict(self._unread_by(program))
        if sum(dims.evaluate(step.output.storage.nbytes, {}) for step in pending) >= _TRIM_FROM:
            mapped.trim_heap()
        return [values[slot] for slot in program.weights]


def _replaced(old: DataSource, new: object) -> DataSource:
    if new is None or isinstance(new, np.ndarray | list | tuple | float | int):
        names = ", ".join(repr(slot.handle) for slot in old.slots.values())
        raise DTypeError(f"a filter takes a data source or a state; an array goes under one of {names}")
    return dataclasses.replace(old, source=new.gamma_and_beta if isinstance(new, InstanceNormState) else new)


def _compute(step: Step, library: HostKernels, pool: Pool, inputs: list[np.ndarray]) -> np.ndarray:
    storage = step.output.storage
    shape, dtype = dims.evaluate_shape(storage.array_shape, {}), formats.array_dtype(storage.encoding)
    nbytes, what = math.prod(shape) * dtype.itemsize, f"the weight {step.output.name!r}"
    require_memory(nbytes, what)
    # Not from the heap, which would keep the bytes after a reload or a resize has replaced the weight.
    output = allocate_block(nbytes, what).view(dtype).reshape(shape)
    table, _scratch = table_for(step, library, pool, [*inputs, output])
    table.run(0, 1)
    return output


def table_for(
    step: Step, library: HostKernels, pool: Pool, arrays: list[np.ndarray]
) -> tuple[Table, list[np.ndarray]]:
    """A table for one step of fixed size on its inputs and outputs, and the scratch that it points at."""
    scratch = [aligned_empty((size,), np.uint8) for size in scratch_sizes(step.code, {}, pool.threads)]
    buffers, count = [*arrays, *scratch], len(step.inputs)
    spans = [(number, 0, array.nbytes) for number, array in enumerate(buffers)]
    arguments = arguments_of(step.code, spans[:count], spans[count : len(arrays)], spans[len(arrays) :], {})
    steps = Steps([(library.addresses[step.code], core_arguments(arguments))])
    return Table(steps, [0, *map(address_of, buffers)], pool), scratch
