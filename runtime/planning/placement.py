"""From what the steps need and what the workspaces allow, to a verified memory plan."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilery.dsl.workspaces import CONVOLUTION_WORKSPACE_KEY, ArrayType, Workspace
from tilery.runtime.memory.offsets import verify
from tilery.runtime.memory.plan import Block, BlockKind, Buffer, Plan
from tilery.runtime.memory.planner import Lifetime, aligned, extent, lower_bound, plan_offsets
from tilery.runtime.workspaces.arenas import overflow_error
from tilery.runtime.workspaces.manager import WorkspaceManager


@dataclass(frozen=True)
class Request:
    """Bytes that a run needs from `first_step` to `last_step`, inclusive.

    Attributes:
        size: In bytes. It need not be aligned, and may be 0.
        handles: The nodes that live in it.
        persistent: It gets a block of its own, which is never reused and keeps its contents.
        convolution_scratch: It goes in the caller's buffer, if the manager has one for convolutions.
    """

    name: str
    array_type: ArrayType
    size: int
    first_step: int
    last_step: int
    handles: tuple[str, ...] = ()
    persistent: bool = False
    convolution_scratch: bool = False

    @property
    def lifetime(self) -> Lifetime:
        """What the planner sees of it."""
        return aligned(int(self.size)), self.first_step, self.last_step


def make_plan(
    requests: Sequence[Request],
    manager: WorkspaceManager,
    *,
    step_names: Sequence[str],
    parameter_bytes: int,
    exports: Mapping[str, int],
    natural_last_step: Mapping[str, int] | None = None,
) -> Plan:
    """Place each request as `manager` directs. The plan's buffers are in the order of the requests.

    Args:
        step_names: Names for the explanation. May be empty.
        exports: The bytes of each exported array. One that is in no request is in the caller's array.
        natural_last_step: The step after which each export would have been recycled.

    Raises:
        MemoryLimitError: A workspace whose policy is "fail" is too small.
    """
    workspaces = {array_type: manager.get_configuration(array_type) for array_type in ArrayType}
    has_helper = manager.helper_workspace(CONVOLUTION_WORKSPACE_KEY) is not None
    builder = _PlanBuilder(requests, {workspace.name for workspace in workspaces.values() if workspace})
    arenas: defaultdict[Workspace, list[int]] = defaultdict(list)
    in_helper = []
    for index, request in enumerate(requests):
        if request.persistent:
            builder.add_alone("persistent", index)
        elif request.convolution_scratch and has_helper:
            in_helper.append(index)
        elif workspace := workspaces[request.array_type]:
            arenas[workspace].append(index)
        else:
            builder.add_alone("scoped out", index)
    for workspace, indices in arenas.items():
        builder.add_arena(workspace, indices)
    if in_helper:
        builder.add_helper(in_helper)

    plan = Plan(
        total_bytes=sum(block.size for block in builder.blocks),
        lower_bound_bytes=builder.bound,
        parameter_bytes=parameter_bytes,
        buffers=tuple(builder.buffers[index] for index in range(len(requests))),
        blocks=tuple(sorted(builder.blocks, key=lambda block: not block.shared)),
        step_names=tuple(step_names),
        exports=dict(exports),
        natural_last_step=dict(natural_last_step or {}),
    )
    verify(plan)
    return plan


class _PlanBuilder:
    """The blocks and buffers of a plan in the making. Requests are known by their index."""

    def __init__(self, requests: Sequence[Request], workspace_names: set[str]) -> None:
        self.requests = requests
        self.lifetimes = [request.lifetime for request in requests]
        self.blocks: list[Block] = []
        self.buffers: dict[int, Buffer] = {}
        self.bound = 0
        self._taken = set(workspace_names)

    def add_alone(self, kind: BlockKind, index: int) -> None:
        name = self._unique(f"{kind}: {self.requests[index].name}")
        self._add(Block(name, kind, self.lifetimes[index][0]), {index: 0})

    def add_helper(self, indices: list[int]) -> None:
        offsets, needed = self._place(indices)
        self._add(Block(self._unique(f"helper: {CONVOLUTION_WORKSPACE_KEY}"), "helper", needed), offsets)

    def add_arena(self, workspace: Workspace, indices: list[int]) -> None:
        limit = None if workspace.spill == "reallocate" else workspace.max_bytes
        offsets, needed = self._place(indices, limit)
        if limit is not None and needed > limit:
            if workspace.spill == "fail":
                sizes = [(self.requests[index].name, self.lifetimes[index][0]) for index in indices]
                raise overflow_error(workspace, needed, limit, sizes)
            # Those that can never fit go first, so that they push no others over the limit.
            offsets, _ = self._place([i for i in indices if self.lifetimes[i][0] <= limit], limit)
            offsets = {i: at for i, at in offsets.items() if at + self.lifetimes[i][0] <= limit}
            needed = extent([self.lifetimes[index] for index in offsets], list(offsets.values()))
            for index in indices:
                if index not in offsets:
                    self.add_alone("spilled", index)
        self._add(Block(workspace.name, "arena", workspace.size_for(needed)), offsets)

    def _place(self, indices: list[int], limit: int | None = None) -> tuple[dict[int, int], int]:
        lifetimes = [self.lifetimes[index] for index in indices]
        offsets = plan_offsets(lifetimes, limit)
        return dict(zip(indices, offsets, strict=True)), extent(lifetimes, offsets)

    def _add(self, block: Block, offsets: dict[int, int]) -> None:
        self.blocks.append(block)
        self.bound += lower_bound([self.lifetimes[index] for index in offsets])
        for index, offset in offsets.items():
            request = self.requests[index]
            self.buffers[index] = Buffer(
                request.name, request.array_type, block.name, offset, *self.lifetimes[index], request.handles
            )

    def _unique(self, name: str) -> str:
        """Requests may share a name, and a user may call a workspace anything."""
        if name in self._taken:
            return self._unique(f"{name} #{len(self._taken)}")
        self._taken.add(name)
        return name
