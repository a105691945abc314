"""Taking parameters from another session, so that each reaches its own layer whatever that is called here."""

import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tilery.dsl.errors import ArgumentError
from tilery.dsl.layers import Layers, Matching, match, prefix

_ADVICE = "Give the layers names, as in ty.dense(..., name='head')"
_origins: dict[int, tuple[str, Layers, object]] = {}
"""By the id of each array that a session gave out: its name there, that session's layers, and a weakref."""


def given_out(arrays: dict[str, np.ndarray], layers: Layers) -> dict[str, np.ndarray]:
    """Remember whose these are, since they may come back in any dict."""
    for handle, array in arrays.items():
        if prefix(handle) in layers.automatic:
            forget = functools.partial(_origins.pop, id(array))
            _origins[id(array)] = handle, layers, weakref.ref(array, forget)
    return arrays


def in_common(
    handles: Iterable[str], ours: Layers, arrays: Mapping[str, np.ndarray], theirs: Layers
) -> dict[str, np.ndarray]:
    """Another session's `arrays` for those of our `handles` that it has too."""
    matching = match(ours, theirs)
    _require_certain(matching)
    pairs, common = matching.same_nodes | matching.rebuilt, {}
    paired = set(pairs.values())
    for handle in handles:
        layer = prefix(handle)
        if layer in pairs:
            source = pairs[layer] + handle.removeprefix(layer)
        elif layer in paired or (layer in ours.automatic and _is_other_node(layer, ours, theirs)):
            continue
        else:
            source = handle
        if source in arrays:
            common[handle] = arrays[source]
    if not common:
        hint = f". If unnamed layers are meant to match: {_ADVICE}" if ours.automatic else ""
        raise ArgumentError(f"the two sessions have no parameter name in common{hint}")
    return common


def _is_other_node(name: str, ours: Layers, theirs: Layers) -> bool:
    """Whether their layer of that name is known not to be ours. Otherwise its shapes get it refused."""
    other = theirs.automatic.get(name)
    is_related = not ours.nodes.isdisjoint(theirs.nodes)
    return other is not None and (is_related or other.form == ours.automatic[name].form)


def under_our_names(changes: Mapping[str, Any], ours: Layers) -> dict[str, Any]:
    """`changes`, with each array that still has another session's automatic name moved to ours."""

    @functools.cache
    def matched(theirs: Layers) -> tuple[Matching, dict[str, str]]:
        matching = match(ours, theirs)
        return matching, {other: own for own, other in (matching.same_nodes | matching.rebuilt).items()}

    renamed: dict[str, Any] = {}
    for key, value in changes.items():
        handle, theirs, _ = _origins.get(id(value), (key, ours, None))
        target = key
        if handle == key and theirs is not ours:
            (matching, own_names), layer = matched(theirs), prefix(key)
            if own_names.get(layer) not in matching.same_nodes and layer not in ours.named:
                _require_certain(matching)
            if layer in own_names:
                target = own_names[layer] + key.removeprefix(layer)
            elif layer in ours.automatic and _is_other_node(layer, ours, theirs):
                raise ArgumentError(
                    f"{key!r} is from another layer, which has the same automatic name. {_ADVICE}; "
                    "or to load it all the same, pass a copy of the array"
                )
        if target in renamed:
            raise ArgumentError(f"two arrays are for {target!r}, one by another session's name. {_ADVICE}")
        renamed[target] = value
    return renamed


def _require_certain(matching: Matching) -> None:
    if matching.doubts:
        own, others = (" or ".join(repr(layer.name) for layer in side[:4]) for side in matching.doubts[0])
        raise ArgumentError(
            f"cannot tell whether the unnamed layer {own} is the other session's {others}: automatic "
            f"names follow depth, so they collide and shift. {_ADVICE}"
        )
