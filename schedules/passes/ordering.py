"""The order of a training step's groups: safe for updates in place, and quick to free gradients."""

from collections import defaultdict
from graphlib import TopologicalSorter

from tilery.dsl.nodes import TrainingPhase
from tilery.schedules.passes.fusion import Group
from tilery.schedules.passes.values import Value, copy_of

Needs = dict[Group, list[Group]]


def order_for_training(groups: list[Group], updates: dict[Value, Value]) -> list[Group]:
    """The forward pass as it is. Then each parameter's gradient and update, as early as they can be.

    An update that cannot safely overwrite its variable gets a copy that does, which replaces it in `updates`.
    """
    maker = {group.result: group for group in groups}
    needs = {group: [maker[value] for value in group.inputs if value in maker] for group in groups}
    _wait_for_readers(needs, maker, updates)
    depth: dict[Group, int] = {}
    for group in TopologicalSorter(needs).static_order():
        depth[group] = 1 + max((depth[needed] for needed in needs[group]), default=0)

    # A state is made when a gradient asks for it, but runs right after what it is taken from.
    forward: dict[Group, float] = {}
    for number, group in enumerate(groups):
        if group.result.phase is TrainingPhase.FORWARD:
            latest = max((forward.get(needed, number) for needed in needs[group]), default=number)
            forward[group] = min(number, latest + 1e-3) if group.result.is_state else number
    needed_by_some = {needed for group in needs for needed in needs[group]}
    last = sorted((group for group in needs if group not in needed_by_some), key=depth.__getitem__)

    ordered: dict[Group, None] = {}
    stack = [(group, False) for group in reversed([*sorted(forward, key=forward.__getitem__), *last])]
    while stack:
        group, ready = stack.pop()
        if ready:
            ordered[group] = None
        elif group not in ordered:
            stack.append((group, True))
            # Shallow needs go first, except that a weight is rearranged just before its use.
            turns = sorted(needs[group], key=lambda g: (_rearranges_weight(g), depth[g]), reverse=True)
            stack += [(needed, False) for needed in turns]
    return list(ordered)


def _rearranges_weight(group: Group) -> bool:
    return group.result.is_weight and group.anchor is None and group.result.phase is TrainingPhase.BACKWARD


def _wait_for_readers(needs: Needs, maker: dict[Value, Group], updates: dict[Value, Value]) -> None:
    """Make each update wait for all that read the value that it overwrites."""
    readers: dict[Value, list[Group]] = defaultdict(list)
    followers: Needs = defaultdict(list)
    for group, needed in needs.items():
        for value in group.inputs:
            readers[value].append(group)
        for earlier in needed:
            followers[earlier].append(group)
    for variable, new in list(updates.items()):
        writer = maker[new]
        others = [group for group in readers[variable] if group is not writer]
        later, seen = [writer], {writer}
        for group in later:
            later += [follower for follower in followers[group] if follower not in seen]
            seen.update(followers[group])
        if seen.intersection(others) or (variable in writer.inputs and variable not in writer.overwritable()):
            new.visible = False
            copy = updates[variable] = copy_of(new, f"{variable.name}.next")
            copy.visible = True
            others, writer = [*others, writer], Group([copy])
            needs[writer] = []
        needs[writer] += others
        for group in others:
            followers[group].append(writer)
