"""What identifies a layer that has no name of its own, and which layer of another graph is the same one.

An automatic name does not: two heads may each be "dense_3", and an inserted filter shifts those after it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilery.dsl.filters.reshaping import Identity
from tilery.dsl.graph import Graph
from tilery.dsl.names import AutomaticName, base_of, note_ties
from tilery.dsl.nodes import ImageNode, InputNode, TrainingPhase, is_listed
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape


class Place(NamedTuple):
    """Hashes of what lies upstream of a node. None stands for nothing.

    Attributes:
        filters: The kinds of all filters, but those such as dropout that do nothing in inference.
        weights: Just the weights, by name if they have their own and else by shape.
        handles: The handles that the user gave, those of the inputs included.
    """

    filters: int | None = None
    weights: int | None = None
    handles: int | None = None


@dataclass(frozen=True, eq=False)
class Layer:
    """A filter with parameters, or a trainable constant, whose name is automatic.

    Attributes:
        name: As it was at `compile`. It is the prefix of its parameters' names.
        naming: Its name now. Two layers are one node if they share this.
        form: Its kind, and the shape of its largest parameter. Layers of one form could be confused.
        ties: How many nodes of its graph have its stem.
    """

    name: str
    naming: AutomaticName
    form: Hashable
    place: Place
    ties: int


@dataclass(frozen=True, eq=False)
class Layers:
    """A session's layers, as of `compile`.

    Attributes:
        named: The prefixes of the other parameters' names.
        nodes: All parameter nodes.
        last: The places of the layers that no other follows, by form or name. None with no graph.
    """

    automatic: Mapping[str, Layer]
    named: frozenset[str]
    nodes: frozenset[ImageNode] = frozenset()
    last: Mapping[Hashable, set[int | None]] | None = None

    @staticmethod
    def of(graph: Graph) -> "Layers":
        images = [node for node in graph.nodes() if isinstance(node, ImageNode)]
        forward = [node for node in images if not node.filter or node.filter.phase is TrainingPhase.FORWARD]
        parameters = [node for node in forward if is_listed(node)]
        owned: defaultdict[AutomaticName, list[ImageNode]] = defaultdict(list)
        for parameter in parameters:
            if base := base_of(parameter.naming):
                owned[base].append(parameter)
        named = frozenset(prefix(p.handle) for p in parameters if not base_of(p.naming))
        places = _places(forward if owned else ())
        readers = {s: node for node in reversed(places) if node.filter for s in node.filter.sources}
        ties = Counter(
            name.stem for name in {base_of((node.filter or node).naming) for node in forward} if name
        )
        automatic, keys = {}, dict[ImageNode, Hashable]()
        for name, own in owned.items():
            form, place = _form(name, (p.shape for p in own)), places[readers.get(own[0], own[0])]
            automatic[str(name)] = Layer(str(name), name, form, place, ties[name.stem])
            keys |= dict.fromkeys(own, form)
        last, followed = defaultdict[Hashable, set[int | None]](set), set[ImageNode]()
        for node in reversed(places):
            sources = node.filter.sources if node.filter else ()
            weights = [source for source in sources if is_listed(source)]
            if weights and node not in followed:
                last[keys.get(weights[0], weights[0].handle)].add(places[node].weights)
            if weights or node in followed:
                followed.update(sources)
        return Layers(automatic, named, frozenset(parameters), dict(last))

    @staticmethod
    def from_shapes(shapes: Mapping[str, Shape]) -> "Layers":
        """For an export, which has only its parameters' names and shapes."""
        grouped = defaultdict[str, list[Shape]](list)
        for handle, shape in shapes.items():
            grouped[prefix(handle)].append(shape)
        names = {text: name for text in grouped if (name := AutomaticName.parse(text))}
        note_ties(list(names.values()))
        ties = Counter(name.stem for name in names.values())
        automatic = {t: Layer(t, n, _form(n, grouped[t]), Place(), ties[n.stem]) for t, n in names.items()}
        return Layers(automatic, frozenset(grouped.keys() - names.keys()))


def prefix(handle: str) -> str:
    """The layer's name within that of a parameter, or of an optimizer's state for it."""
    return handle.partition(".")[0]


def _form(name: AutomaticName, shapes: Iterable[Shape]) -> Hashable:
    fixed = (dims.evaluate_shape(shape, {}) for shape in shapes)
    return name.stem.rpartition("_")[0], max(fixed, key=lambda shape: (math.prod(shape), len(shape)))


def _places(nodes: Sequence[ImageNode]) -> dict[ImageNode, Place]:
    def merged(*parts: int | None) -> int | None:
        distinct = frozenset(parts) - {None}
        return hash(distinct) if len(distinct) > 1 else next(iter(distinct), None)

    places: dict[ImageNode, Place] = {}
    for node in nodes:
        given = None if AutomaticName.parse(prefix(node.handle)) else hash(node.handle)
        if is_listed(node):
            places[node] = Place(weight := given or hash(node.shape), weight)
        elif node.filter is None:
            places[node] = Place(handles=given if isinstance(node, InputNode) else None)
        else:
            sources = [places.get(source, Place()) for source in node.filter.sources]
            filters, weights, handles = ([place[n] for place in sources] for n in range(len(Place._fields)))
            is_identity = isinstance(node.filter.op, Identity)
            kinds = filters[0] if is_identity else hash((node.filter.kind, *filters))
            places[node] = Place(kinds, merged(*weights), merged(given, *handles))
    return places


@dataclass
class Matching:
    """Which automatically named layers of two sessions are the same.

    Attributes:
        same_nodes: Their name for each of our layers that both graphs hold.
        rebuilt: Likewise for those that were built again, or came through a file.
        doubts: Our layers that could be any of several of theirs, or none.
    """

    same_nodes: dict[str, str] = field(default_factory=dict)
    rebuilt: dict[str, str] = field(default_factory=dict)
    doubts: list[tuple[Sequence[Layer], Sequence[Layer]]] = field(default_factory=list)


def match(ours: Layers, theirs: Layers) -> Matching:
    found, by_node = Matching(), {layer.naming: layer for layer in theirs.automatic.values()}
    for layer in ours.automatic.values():
        if same := by_node.pop(layer.naming, None):
            found.same_nodes[layer.name] = same.name
    # A layer that the user has given the name of one of the other's goes by that name.
    own = [o for n, o in ours.automatic.items() if n not in found.same_nodes and n not in theirs.named]
    others = [layer for layer in by_node.values() if layer.name not in ours.named]
    for mine, alike in _grouped(own, others, lambda layer: layer.form)[0]:
        if ours.nodes.isdisjoint(theirs.nodes):
            _match_rebuilt(mine, alike, ours, theirs, found)
        else:  # graphs that share layers and differ in one: it is a second head, or the first built again
            found.doubts += [([a], [b]) for a in mine for b in alike if _may_be_rebuilt(a, b)]
    return found


def _may_be_rebuilt(a: Layer, b: Layer) -> bool:
    if a.naming.stem == b.naming.stem:
        return a.naming.suffix == b.naming.suffix  # which differ once a graph has held both
    return a.place.filters == b.place.filters


def _grouped(
    ours: Sequence[Layer], theirs: Sequence[Layer], key: Callable[[Layer], Hashable]
) -> tuple[list[tuple[list[Layer], list[Layer]]], list[Layer], list[Layer]]:
    """The groups of equal key that both sides have, and each side's other layers."""
    groups = defaultdict[Hashable, tuple[list[Layer], list[Layer]]](lambda: ([], []))
    for side, layers in enumerate((ours, theirs)):
        for layer in layers:
            groups[key(layer)][side].append(layer)
    own, others = ([layer for layer in layers if not all(groups[key(layer)])] for layers in (ours, theirs))
    return [group for group in groups.values() if all(group)], own, others


def _match_rebuilt(
    mine: list[Layer], alike: list[Layer], ours: Layers, theirs: Layers, found: Matching
) -> None:
    """Pair layers of one form by their place, and failing that by their name."""
    if ours.last is None or theirs.last is None:
        groups, own, others = _grouped(mine, alike, lambda layer: layer.naming.stem)
        has_shifted = True
    else:
        groups, own, others = _grouped(mine, alike, lambda layer: layer.place.filters)
        named, own, others = _grouped(own, others, lambda layer: (layer.naming.stem, layer.place.weights))
        groups += named
        # Layers left over are harmless if one graph is the start of the other, and not if both end alike.
        has_shifted = any(
            ours.last[key].isdisjoint(theirs.last[key]) for key in ours.last.keys() & theirs.last
        )
    if (own and others) or ((own or others) and has_shifted):
        found.doubts.append((own or mine, alike))
        return
    for group in groups:
        by_handles, own, others = _grouped(*group, lambda layer: layer.place.handles)
        for twins, other_twins in [group] if own and others else by_handles:
            if pairs := _paired_twins(twins, other_twins):
                found.rebuilt |= {a.name: b.name for a, b in pairs}
            else:
                found.doubts.append((twins, other_twins))


def _paired_twins(ours: list[Layer], theirs: list[Layer]) -> list[tuple[Layer, Layer]]:
    """Layers in one place, which only suffixes tell apart. Empty if those cannot be trusted."""
    sees_all_ties = all(layer.ties >= layer.naming.highest for layer in (*ours, *theirs))
    if len(ours) == len(theirs) == 1 and sees_all_ties:
        return [(ours[0], theirs[0])]
    by_name = {str(layer.naming): layer for layer in theirs}
    pairs = [(layer, by_name[str(layer.naming)]) for layer in ours if str(layer.naming) in by_name]
    if len(pairs) < min(len(ours), len(theirs)):
        return []
    if len(ours) == len(theirs) > 1:
        # Suffixes follow the order of a graph's results, which may differ where the layers do not.
        serials = [(a.naming.serial, b.naming.serial) for a, b in pairs]
        order = [b for _, b in sorted((a, b) for a, b in serials if a is not None and b is not None)]
        return pairs if order == sorted(order) else []
    # One side lacks some twins. Its suffixes count only if they were settled among all of them.
    is_one_tie = len({(layer.naming.stem, layer.naming.highest) for layer in (*ours, *theirs)}) == 1
    return pairs if is_one_tie else []
