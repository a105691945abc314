"""Views: concatenations, reshapes, slices and transpositions that copy nothing."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.indexing import Slice, Split, Transpose
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.reshaping import Concat, Crop, Identity, Reshaping
from tilery.dsl.operation import Op
from tilery.dsl.symbolic.dims import Shape
from tilery.schedules.passes.graph import Graph, Maker, Region, RegionRole
from tilery.schedules.passes.tensor import Id, Tensor
from tilery.schedules.permutations import Order, follow_order, is_permutation
from tilery.schedules.storage import Storage


def concatenate_in_place(graph: Graph, pays: Callable[[Graph, Tensor], bool]) -> Graph:
    """Place the inputs of each concatenation inside its result. An input that cannot move is copied there."""
    maker, storage, regions = Maker(graph), dict(graph.storage), list[Region]()
    placed: set[Id] = set()
    changed: dict[Id, list[Tensor]] = {}

    def can_move(piece: Id, joined: Id) -> bool:
        is_alike = (storage[piece].encoding, storage[piece].order) == (
            storage[joined].encoding,
            storage[joined].order,
        )
        return is_alike and piece not in placed and not graph.is_pinned(piece)

    for region in reversed(graph.regions):  # outer concatenations first, so that inner ones nest in them
        joined = graph[region.results[0]]
        outer = storage[joined.id]
        if (
            not isinstance(joined.op, Concat)
            or graph.is_pinned(joined.id)
            or any(storage[piece].encoding not in (outer.encoding, "float32") for piece in joined.sources)
            or not any(can_move(piece, joined.id) for piece in joined.sources)
            or not pays(graph, joined)
        ):
            regions.append(region)
            continue
        regions.append(replace(region, role=RegionRole.IN_PLACE_CONCAT))
        sources, pieces, copies = graph.sources(joined), list[Id](), list[Tensor]()
        for piece, start in zip(sources, joined.op.starts(*(piece.shape for piece in sources)), strict=True):
            if not can_move(piece.id, joined.id):
                piece = maker.copy(f"{joined.name}.part{len(pieces)}", piece, outer.encoding)
                copies.append(piece)
                regions.append(Region.of(piece.id))
            storage[piece.id] = outer.part(joined.op.axis, start, piece.shape)
            placed.add(piece.id)
            pieces.append(piece.id)
        changed[joined.id] = [*copies, replace(joined, sources=tuple(pieces))]
    if not changed:
        return graph
    tensors = (new for tensor in graph for new in changed.get(tensor.id, [tensor]))
    return replace(graph.having(tensors), regions=tuple(reversed(regions)), storage=storage)


def _already_aliased(graph: Graph) -> set[Id]:
    """The tensors whose bytes are shared already, in a concatenation or with an update."""
    joins = (region for region in graph.regions if region.role is RegionRole.IN_PLACE_CONCAT)
    inside = {id for region in joins for id in (*region.results, *graph.inputs_of(region))}
    return {*inside, *graph.updates, *graph.updates.values()}


def reshape_in_place(graph: Graph) -> Graph:
    """Mark as views the reshapes and transpositions that leave the elements in the same order in memory."""
    taken, regions = _already_aliased(graph), []
    family: dict[Id, list[Id]] = {}
    for region in graph.regions:
        tensor = graph[region.results[0]]
        if _keeps_bytes(graph, region):
            (source,) = graph.inputs_of(region)
            relatives = family.setdefault(source, [source])
            if (
                not graph.facts[tensor.id].static
                and not {source, tensor.id} & taken
                and not (graph.is_pinned(tensor.id) and any(map(graph.is_pinned, relatives)))
            ):
                region = replace(region, role=RegionRole.RESHAPE)
                relatives.append(tensor.id)
                family[tensor.id] = relatives
        regions.append(region)
    return replace(graph, regions=tuple(regions))


def order_after(chain: Sequence[Tensor], order: Order, shape: Shape) -> Order | None:
    """The order of axes in which the last of `chain` is the same bytes as its source, or None if none is.

    The source has that `shape`, and lies in that `order`.
    """
    for tensor in chain:
        if is_permutation(tensor.op):
            order, is_exact = follow_order(tensor.op, order, shape, tensor.shape)
        else:
            is_exact = isinstance(tensor.op, Identity)
        if not is_exact:
            return None
        shape = tensor.shape
    return order


def _keeps_bytes(graph: Graph, region: Region) -> bool:
    """Whether a region's result, as it is to be stored, is the same bytes as its one input."""
    members = [graph[id] for id in region.members]
    if not all(len(tensor.sources) == 1 for tensor in members):
        return False
    old, new = graph.storage[members[0].sources[0]], graph.storage[region.results[0]]
    if (order := order_after(members, old.order, old.shape)) is None:
        return False
    is_alike = old.encoding == new.encoding and all(tensor.can_be_elided for tensor in members[:-1])
    is_in_order = replace(new, order=order).long_axes == new.long_axes
    # Relax takes a 0 to mean the size that the axis had.
    return is_alike and is_in_order and old.is_whole and new.is_whole and 0 not in new.shape


def _is_reshapable(old: Storage, new: Storage) -> bool:
    return old.is_row_major and new.is_row_major and old.encoding == new.encoding and 0 not in new.shape


def read_through_strides(graph: Graph, pays: Callable[[Graph, Tensor], bool]) -> Graph:
    """A slice, split or transposition becomes an offset and strides, where every reader can follow those."""
    storage, taken, regions = dict(graph.storage), _already_aliased(graph), list[Region]()
    readers = graph.reading_regions
    strided: set[Id] = set()
    for region in graph.regions:
        result = region.results[0]
        chain = region.role is RegionRole.KERNEL and _as_views(graph, region, storage, strided, taken)
        if (
            chain
            and all(_can_follow(graph, reader, result, chain[-1][1]) for reader in readers[result])
            and pays(graph, graph[result])
        ):
            for view, own in chain:
                regions.append(view)
                storage[view.results[0]] = own
                strided.update(view.results if view.role is RegionRole.STRIDED_VIEW else ())
        else:
            regions.append(region)
    return replace(graph, regions=tuple(regions), storage=storage) if strided else graph


def _as_views(
    graph: Graph, region: Region, storage: dict[Id, Storage], strided: set[Id], taken: set[Id]
) -> list[tuple[Region, Storage]] | None:
    """Each member as a view of the one before, if the region is a chain of moves that ends in strides."""
    members, facts = [graph[id] for id in region.members], graph.facts[region.results[0]]
    last = members[-1]
    if not isinstance(last.op, Slice | Split | Crop | Transpose) or last.id in taken or 0 in last.shape:
        return None
    # Weights are packed for their readers anyway.
    if facts.static or facts.is_weight or not members[0].sources:
        return None
    previous = members[0].sources[0]
    current, is_strided, chain = storage[previous], previous in strided, []
    if current.encoding != facts.encoding:
        return None
    for tensor in members:
        if tensor.sources != (previous,) or not tensor.can_be_elided:
            return None
        if isinstance(tensor.op, Reshaping):
            dense = Storage.dense(tensor.shape, tensor.dtype, current.encoding)
            if is_strided or previous in taken or not _is_reshapable(current, dense):
                return None
            current, role = dense, RegionRole.RESHAPE
        elif view := _strided(tensor.op, tensor.shape, current):
            current, role, is_strided = view, RegionRole.STRIDED_VIEW, True
        else:
            return None
        chain.append((Region.of(tensor.id, role=role), current))
        previous = tensor.id
    return chain


def _strided(op: Op | None, shape: Shape, source: Storage) -> Storage | None:
    match op:
        case Transpose():
            return source.transposed(op.order)
        case Split():
            return source.part(op.axis, op.bounds(source.shape[op.axis])[0], shape)
        case Crop():
            return source.part(op.axis, op.start, shape)
        case Slice():
            view = source
            for axis, size in enumerate(source.shape):
                view = view.part(axis, op.first_and_count(axis, size)[0], shape, op.ranges[axis][2])
            return view
    return None


def _can_follow(graph: Graph, reader: Region, id: Id, view: Storage) -> bool:
    """Whether a region can read the tensor `id` through `view`, in place of a dense copy.

    A product gathers its operands into panels anyway. Others need the same axis to stay contiguous.
    """
    if reader.role is not RegionRole.KERNEL:
        return False
    uses: list[Tensor] = [graph[member] for member in reader.members if id in graph[member].sources]
    if all(isinstance(use.op, Dense | Matmul) for use in uses):
        return True
    copied = graph.storage[id]
    return not copied.long_axes or view.is_contiguous_along(copied.long_axes[-1])
