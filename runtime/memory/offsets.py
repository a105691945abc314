"""A second opinion on the offsets of every memory plan. It shares no logic with the planner."""

from bisect import bisect_left, insort
from collections import defaultdict

from tilery.runtime.memory.plan import Buffer, Plan
from tilery.runtime.memory.planner import ALIGNMENT


class InvalidPlan(AssertionError):
    """A plan would corrupt values or misreport its size. This is a bug in Tilery, not a user's error."""


def verify(plan: Plan) -> None:
    """Raise InvalidPlan unless each buffer is aligned, inside its block, and alone there while it lives."""
    blocks = {block.name: block for block in plan.blocks}
    if len(blocks) != len(plan.blocks):
        raise InvalidPlan("two blocks have one name")
    tenants: defaultdict[str, list[Buffer]] = defaultdict(list)
    for buffer in plan.buffers:
        if buffer.workspace not in blocks:
            raise InvalidPlan(f"{buffer.name!r} is in {buffer.workspace!r}, which the plan does not have")
        if buffer.first_step > buffer.last_step:
            raise InvalidPlan(f"{buffer.name!r} dies before it is made")
        if buffer.offset % ALIGNMENT or buffer.size % ALIGNMENT:
            raise InvalidPlan(f"{buffer.name!r} is not aligned to {ALIGNMENT} bytes")
        if not 0 <= buffer.offset <= buffer.offset + buffer.size <= blocks[buffer.workspace].size:
            raise InvalidPlan(f"{buffer.name!r} lies outside {buffer.workspace!r}")
        tenants[buffer.workspace].append(buffer)

    bound = 0
    for name, buffers in tenants.items():
        if len(buffers) > 1 and not blocks[name].shared:
            raise InvalidPlan(f"{name!r} is for one buffer, and holds {len(buffers)}")
        bound += _replay(buffers)
    if plan.lower_bound_bytes != bound:
        raise InvalidPlan(f"the lower bound is {bound} bytes, and the plan says {plan.lower_bound_bytes}")
    if plan.total_bytes != sum(block.size for block in plan.blocks):
        raise InvalidPlan(f"the blocks do not add up to the total of {plan.total_bytes} bytes")


def _replay(buffers: list[Buffer]) -> int:
    """Claim and free one block's bytes step by step, and return the most that were claimed at once."""
    # Within a step, claims sort before frees, since a last step is inclusive.
    events = sorted(
        (step, frees, index)
        for index, buffer in enumerate(buffers)
        if buffer.size
        for step, frees in ((buffer.first_step, False), (buffer.last_step, True))
    )
    claimed: list[tuple[int, int, int]] = []  # disjoint and in order, so only two can touch a newcomer
    in_use = most = 0
    for step, frees, index in events:
        buffer = buffers[index]
        span = (buffer.offset, buffer.offset + buffer.size, index)
        position = bisect_left(claimed, span)
        if frees:
            del claimed[position]
            in_use -= buffer.size
            continue
        for start, end, other in claimed[max(0, position - 1) : position + 1]:
            if start < span[1] and span[0] < end:
                raise InvalidPlan(
                    f"{buffer.name!r} and {buffers[other].name!r} overlap "
                    f"in {buffer.workspace!r} at step {step}"
                )
        insort(claimed, span)
        in_use += buffer.size
        most = max(most, in_use)
    return most
