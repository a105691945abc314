"""Views: reshapes, slices and transpositions that copy nothing."""

from collections import defaultdict
from dataclasses import replace

from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.indexing import Slice, Split, Transpose
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.reshaping import Crop, Identity, Reshaping
from tilery.dsl.operation import Op
from tilery.dsl.symbolic.dims import Shape
from tilery.schedules.passes.graph import Graph, Region, Role
from tilery.schedules.passes.tensor import Id, Tensor
from tilery.schedules.storage import Storage


def _sharing_bytes(graph: Graph) -> set[Id]:
    """The tensors whose bytes are shared already, in a concatenation or with an update."""
    joins = (region for region in graph.regions if region.role is Role.IN_PLACE_CONCAT)
    inside = {id for region in joins for id in (*region.results, *graph.inputs_of(region))}
    return {*inside, *graph.updates, *graph.updates.values()}


def reshape_in_place(graph: Graph) -> Graph:
    """A reshape between two row-major arrays is the same bytes as its input."""
    storage, taken, regions = graph.storage, _sharing_bytes(graph), []
    family: dict[Id, list[Id]] = {}
    for region in graph.regions:
        tensor = graph[region.results[0]]
        if len(region.members) == 1 and isinstance(tensor.op, Reshaping | Identity):
            (source,) = tensor.sources
            relatives = family.setdefault(source, [source])
            if (
                _is_reshapable(storage[source], storage[tensor.id])
                and not graph.facts[tensor.id].static
                and not {source, tensor.id} & taken
                and not (graph.is_pinned(tensor.id) and any(map(graph.is_pinned, relatives)))
            ):
                region = replace(region, role=Role.RESHAPE)
                relatives.append(tensor.id)
                family[tensor.id] = relatives
        regions.append(region)
    return replace(graph, regions=tuple(regions))


def _is_reshapable(old: Storage, new: Storage) -> bool:
    is_empty = 0 in new.shape  # Relax takes a 0 to mean the size that the axis had
    return old.is_row_major and new.is_row_major and old.encoding == new.encoding and not is_empty


def read_through_strides(graph: Graph) -> Graph:
    """A slice, split or transposition becomes an offset and strides, where every reader can follow those."""
    storage, taken, regions = dict(graph.storage), _sharing_bytes(graph), list[Region]()
    readers: dict[Id, list[Region]] = defaultdict(list)
    for region in graph.regions:
        for id in graph.inputs_of(region):
            readers[id].append(region)
    strided: set[Id] = set()
    for region in graph.regions:
        result = region.results[0]
        chain = _as_views(graph, region, storage, strided, taken)
        if chain and all(_can_follow(graph, reader, result, chain[-1][1]) for reader in readers[result]):
            for view, own in chain:
                regions.append(view)
                storage[view.results[0]] = own
                strided.update(view.results if view.role is Role.STRIDED_VIEW else ())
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
    if (
        facts.static or facts.is_weight or not members[0].sources
    ):  # weights are packed for their readers anyway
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
            current, role = dense, Role.RESHAPE
        elif view := _strided(tensor.op, tensor.shape, current):
            current, role, is_strided = view, Role.STRIDED_VIEW, True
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
    """A product gathers its operands into panels anyway. Others need the same axis to stay contiguous."""
    if reader.role is not Role.KERNEL:
        return False
    uses: list[Tensor] = [graph[member] for member in reader.members if id in graph[member].sources]
    if all(isinstance(use.op, Dense | Matmul) for use in uses):
        return True
    copied = graph.storage[id]
    return not copied.long_axes or view.is_contiguous_along(copied.long_axes[-1])
