"""Choosing each stored value's layout, and the steps that need no kernel."""

from tilery.dsl.filters.reshaping import Concat, Identity, Reshaping
from tilery.schedules.passes.fusion import Group
from tilery.schedules.passes.values import Value, copy_of
from tilery.schedules.storage import CHANNELS_LAST, Storage


def choose_layouts(values: list[Value], groups: list[Group]) -> dict[Value, Storage]:
    """Images that spatial filters write or read are channels-last, and so is what follows from them."""
    storage = {v: Storage.dense(v.shape, v.dtype, v.encoding) for v in values if v.op is None}
    is_spatial = {group: any(v.op and v.op.spatial for v in group.members) for group in groups}
    wanted = {value for group in groups if is_spatial[group] for value in group.inputs}
    for group in groups:
        value = group.result
        inherits = any(storage[source].order == CHANNELS_LAST for source in group.inputs)
        free = len(value.shape) == 4 and not (value.visible or value.static or value.is_weight)
        channels_last = free and (is_spatial[group] or inherits or value in wanted)
        storage[value] = Storage.dense(value.shape, value.dtype, value.encoding, channels_last)
    return storage


def write_into_concatenations(
    groups: list[Group], storage: dict[Value, Storage]
) -> tuple[list[Group], set[Group]]:
    """Place the inputs of each concatenation inside its result, so that it has nothing left to do.

    Returns the groups, with a copy added for each input that cannot move, and those left idle.
    """
    arranged: list[Group] = []
    idle: set[Group] = set()
    placed: set[Value] = set()
    for group in reversed(groups):  # outer concatenations first, so that inner ones nest in them
        arranged.append(group)
        joined = group.result
        if not isinstance(joined.op, Concat) or joined.pinned or _rounds_twice(joined):
            continue
        if not any(_can_move(piece, joined, storage) and piece not in placed for piece in joined.sources):
            continue
        outer, axis, pieces = storage[joined], joined.op.axis, list[Value]()
        starts = joined.op.starts(*(piece.shape for piece in joined.sources))
        for piece, start in zip(joined.sources, starts, strict=True):
            if piece in placed or not _can_move(piece, joined, storage):
                piece = copy_of(piece, f"{joined.name}.part{len(pieces)}")
                piece.encoding = joined.encoding
                arranged.append(Group([piece]))
            storage[piece] = outer.part(axis, start, piece.shape)
            placed.add(piece)
            pieces.append(piece)
        joined.sources = tuple(pieces)
        idle.add(group)
    return arranged[::-1], idle


def _rounds_twice(joined: Value) -> bool:
    return any(piece.encoding not in (joined.encoding, "float32") for piece in joined.sources)


def _can_move(piece: Value, joined: Value, storage: dict[Value, Storage]) -> bool:
    same_form = piece.encoding == joined.encoding and storage[piece].order == storage[joined].order
    return same_form and not piece.pinned


def find_views(groups: list[Group], storage: dict[Value, Storage], inside: set[Value]) -> set[Group]:
    """The reshapes whose result is the same bytes as their input.

    Args:
        inside: Values whose bytes are shared already, in a concatenation or with an update.
    """
    views: set[Group] = set()
    family: dict[Value, list[Value]] = {}
    for group in groups:
        value = group.result
        if len(group.members) > 1 or not isinstance(value.op, Reshaping | Identity) or value.static:
            continue
        (source,) = value.sources
        relatives = family.setdefault(source, [source])
        if (
            storage[source].is_row_major
            and storage[value].is_row_major
            and source.encoding == value.encoding
            and 0 not in value.shape  # Relax takes a 0 to mean the size that the axis had
            and not {source, value} & inside
            and not (value.pinned and any(relative.pinned for relative in relatives))
        ):
            views.add(group)
            relatives.append(value)
            family[value] = relatives
    return views
