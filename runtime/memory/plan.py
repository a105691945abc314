"""A finished memory plan, and how it explains itself as data and as text."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

from tilery.dsl.display import Viewable, show_bytes, views
from tilery.dsl.workspaces import ArrayType
from tilery.runtime.memory.planner import Lifetime, live_bytes, lower_bound
from tilery.schedules.savings import NO_SAVINGS, Savings

BlockKind: TypeAlias = Literal["arena", "helper", "scoped out", "persistent", "spilled"]

_ROWS = 10  # of any one list in the text, so that a deep network's plan fits on a screen


@dataclass(frozen=True)
class Buffer:
    """A range of bytes, and the steps (inclusive) in which it is in use.

    Attributes:
        workspace: The name of its block. Buffers with the same one share an address space.
        size: A multiple of the alignment.
        handles: The nodes that live in it.
    """

    name: str
    array_type: ArrayType
    workspace: str
    offset: int
    size: int
    first_step: int
    last_step: int
    handles: tuple[str, ...] = ()

    @property
    def lifetime(self) -> Lifetime:
        """What the planner sees of it."""
        return self.size, self.first_step, self.last_step


@dataclass(frozen=True)
class Block:
    """One allocation: a workspace's arena, the caller's convolution scratch, or one buffer's own block."""

    name: str
    kind: BlockKind
    size: int

    @property
    def shared(self) -> bool:
        """Whether it may hold more than one buffer."""
        return self.kind in ("arena", "helper")


@dataclass(frozen=True)
class Peak:
    """The first step at which the most bytes are alive, and those buffers, largest first."""

    step: int
    step_name: str | None
    live_bytes: int
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class ExportCost:
    """What one export costs.

    Attributes:
        size: The bytes of its array.
        added_bytes: How much the plan's lower bound would fall if this export alone were recycled.
        buffer: The name of its buffer, or None if it is written to the caller's array.
    """

    handle: str
    size: int
    added_bytes: int
    buffer: str | None


@dataclass(frozen=True, repr=False)
class Plan(Viewable):
    """Where each buffer of a run lives. It prints as a summary, and in a notebook draws itself.

    Attributes:
        total_bytes: All blocks together, parameters apart.
        lower_bound_bytes: The most bytes alive at once in each block, summed over the blocks.
        parameter_bytes: The weights, which live outside the blocks.
        step_names: Empty if the session keeps no information about its steps.
        exports: The bytes of each exported array.
        natural_last_step: The step after which each export would have been recycled.
        savings: What was tiled or recomputed for `memory_limit` or the cache, and the expected time.
        packed_bytes: The part of `parameter_bytes` that is packed or folded for the kernels.
        mapped_bytes: The part that no run reads, and that lies in files rather than in memory.
        code_bytes: The kernels' machine code.
    """

    total_bytes: int
    lower_bound_bytes: int
    parameter_bytes: int
    buffers: tuple[Buffer, ...]
    blocks: tuple[Block, ...]
    step_names: tuple[str, ...]
    exports: Mapping[str, int] = field(hash=False)
    natural_last_step: Mapping[str, int] = field(hash=False)
    savings: Savings = field(default=NO_SAVINGS, kw_only=True)
    packed_bytes: int = field(default=0, kw_only=True)
    mapped_bytes: int = field(default=0, kw_only=True, compare=False)
    code_bytes: int = field(default=0, kw_only=True, compare=False)

    @property
    def resident_bytes(self) -> int:
        """What a run keeps in memory: the blocks, the weights that are not left in files, and the code."""
        return self.total_bytes + self.parameter_bytes - self.mapped_bytes + self.code_bytes

    @property
    def bytes_by_workspace(self) -> dict[str, int]:
        """The size of each block. They add up to `total_bytes`."""
        return {block.name: block.size for block in self.blocks}

    @property
    def bytes_by_array_type(self) -> dict[ArrayType, int]:
        """The most bytes of each type alive at once. Types peak at different steps, so these do not add."""
        found = {kind: [b.lifetime for b in self.buffers if b.array_type is kind] for kind in ArrayType}
        return {kind: lower_bound(lifetimes) for kind, lifetimes in found.items() if lifetimes}

    @property
    def spills(self) -> tuple[Buffer, ...]:
        """The buffers that did not fit in their workspace, and have blocks of their own."""
        spilled = {block.name for block in self.blocks if block.kind == "spilled"}
        return tuple(buffer for buffer in self.buffers if buffer.workspace in spilled)

    @cached_property
    def peak(self) -> Peak:
        """The step at which the most bytes are alive."""
        load = live_bytes([buffer.lifetime for buffer in self.buffers])
        step = max(load, key=load.__getitem__, default=0)
        alive = _largest_first(b for b in self.buffers if b.size and b.first_step <= step <= b.last_step)
        name = self.step_names[step] if 0 <= step < len(self.step_names) else None
        return Peak(step, name, load.get(step, 0), tuple(alive))

    @cached_property
    def export_costs(self) -> dict[str, ExportCost]:
        """What each export costs, by handle."""
        homes = {handle: buffer for buffer in self.buffers for handle in buffer.handles}
        tenants = defaultdict(list)
        for buffer in self.buffers:
            tenants[buffer.workspace].append(buffer.lifetime)
        loads = {name: live_bytes(lifetimes) for name, lifetimes in tenants.items()}
        costs = {}
        for handle, size in self.exports.items():
            home = homes.get(handle)
            added = self._added_by(handle, home, loads[home.workspace]) if home else 0
            costs[handle] = ExportCost(handle, size, added, home.name if home else None)
        return costs

    def plot(self) -> Any:
        """A matplotlib figure: steps across, offsets up, and a rectangle for each buffer."""
        return views("figures").plan(self)

    def _added_by(self, handle: str, home: Buffer, load: dict[int, int]) -> int:
        if any(other != handle and other in self.exports for other in home.handles):
            return 0  # another export would hold the buffer anyway
        last = max(home.first_step, self.natural_last_step.get(handle, home.last_step))
        without = max(held - home.size * (last < step <= home.last_step) for step, held in load.items())
        return max(load.values()) - without

    def __repr__(self) -> str:
        ratio = f" ({self.total_bytes / self.lower_bound_bytes:.2f}×)" if self.lower_bound_bytes else ""
        peak = self.peak
        where = f"step {peak.step}" + (f" ({peak.step_name})" if peak.step_name else "")
        exports = sorted(self.export_costs.values(), key=lambda cost: (-cost.added_bytes, -cost.size))
        lines = [
            f"Memory plan: {show_bytes(self.total_bytes)} for {_count(len(self.buffers))}; "
            f"lower bound {show_bytes(self.lower_bound_bytes)}{ratio}; "
            f"parameters {show_bytes(self.parameter_bytes)}",
            *str(self.savings).splitlines(),
            *_section("By workspace", self._workspace_rows()),
            *_section(
                "By array type, the most alive at once",
                [(kind.name, size, "") for kind, size in self.bytes_by_array_type.items()],
            ),
            *_section(f"Peak at {where}: {show_bytes(peak.live_bytes)} alive", _buffer_rows(peak.buffers)),
            *_section("Exports", [(cost.handle, cost.size, _export_note(cost)) for cost in exports]),
            *_section("Spilled", _buffer_rows(_largest_first(self.spills))),
            *_section(f"Resident: {show_bytes(self.resident_bytes)}", self._resident_rows()),
        ]
        return "\n".join(lines)

    def _resident_rows(self) -> list[tuple[str, int, str]]:
        """None for a plan whose kernels are not built."""
        plain = self.parameter_bytes - self.packed_bytes - self.mapped_bytes
        in_files = f"and {show_bytes(self.mapped_bytes)} left in files" if self.mapped_bytes else ""
        rows = [
            ("blocks", self.total_bytes, ""),
            ("packed weights", self.packed_bytes, ""),
            ("plain weights", plain, in_files),
            ("code", self.code_bytes, ""),
        ]
        return rows if self.code_bytes else []

    def _workspace_rows(self) -> list[tuple[str, int, str]]:
        """A row for each shared block, and one for each kind of the others."""
        labels = {block.name: block.name if block.shared else f"({block.kind})" for block in self.blocks}
        sizes: defaultdict[str, int] = defaultdict(int)
        counts: defaultdict[str, int] = defaultdict(int)
        for block in self.blocks:
            sizes[labels[block.name]] += block.size
        for buffer in self.buffers:
            counts[labels[buffer.workspace]] += 1
        return [(label, size, _count(counts[label])) for label, size in sizes.items()]


def _largest_first(buffers: Iterable[Buffer]) -> list[Buffer]:
    return sorted(buffers, key=lambda buffer: -buffer.size)


def _count(buffers: int) -> str:
    return f"{buffers} buffer{'' if buffers == 1 else 's'}"


def _buffer_rows(buffers: Iterable[Buffer]) -> list[tuple[str, int, str]]:
    return [(b.name, b.size, f"{b.array_type.name}, steps {b.first_step} to {b.last_step}") for b in buffers]


def _export_note(cost: ExportCost) -> str:
    if cost.buffer is None:
        return "in the caller's array"
    return f"keeping it adds {show_bytes(cost.added_bytes)} to the arenas"


def _section(title: str, rows: Sequence[tuple[str, int, str]]) -> list[str]:
    if not rows:
        return []
    shown, rest = list(rows[:_ROWS]), rows[_ROWS:]
    if rest:
        shown.append((f"and {len(rest)} more", sum(size for _, size, _ in rest), ""))
    width = max(len(name) for name, _, _ in shown)
    return [title, *(f"  {name:{width}}  {show_bytes(n):>11}  {note}".rstrip() for name, n, note in shown)]
