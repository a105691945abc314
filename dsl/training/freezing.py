"""Which sources of a filter get no gradient. Freezing applies to one use of a parameter, not to all."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from tilery.dsl.filters.logic import Cast
from tilery.dsl.filters.losses import ClassLoss
from tilery.dsl.filters.norms.batch import BatchNorm, TrainingBatchNorm
from tilery.dsl.filters.reshaping import Identity
from tilery.dsl.nodes import ConstantNode, Filter, ImageNode, InputNode, LabelsNode, ParameterNode
from tilery.dsl.operation import Move

STATISTICS = {"mean": 3, "variance": 4}
"""Their places among a batch norm's sources."""

FrozenUses: TypeAlias = Mapping[ImageNode, Collection[int]]
"""For each filter's result, the positions of the sources that get no gradient from that filter."""


def frozen_uses(forward: Sequence[ImageNode]) -> FrozenUses:
    stored = _stored(forward)
    images = _images(forward, stored)
    return {node: _frozen_positions(node.filter, stored, images) for node in forward if node.filter}


def live_sources(node: ImageNode, frozen: FrozenUses) -> list[ImageNode]:
    """The sources that the gradient of `node` passes to."""
    if node.filter is None or node.stop_gradient:
        return []
    return [source for position, source in enumerate(node.filter.sources) if position not in frozen[node]]


def _frozen_positions(maker: Filter, stored: set[ImageNode], images: set[ImageNode]) -> list[int]:
    sources = maker.sources
    if maker.trainable:
        if isinstance(maker.op, ClassLoss):
            return [len(sources) - 1]
        is_norm = isinstance(maker.op, BatchNorm | TrainingBatchNorm)
        return [position for position in STATISTICS.values() if is_norm and sources[position] in stored]
    if maker.op.roles:  # a weight may also be computed from parameters, as a pruned or normalized one is
        return [n for n, source in enumerate(sources) if n and (source in stored or source not in images)]
    # Among operands, the first is the image unless another one can be.
    first = int(stored.issuperset(sources[1:]))
    return [n for n, source in enumerate(sources) if n >= first and source in stored and source not in images]


def _stored(forward: Sequence[ImageNode]) -> set[ImageNode]:
    """Parameters, constants and their rearrangements, through which imported weights are often read."""
    found: set[ImageNode] = {node for node in forward if isinstance(node, ParameterNode | ConstantNode)}
    for node in forward:
        maker = node.filter
        if maker and isinstance(maker.op, Move | Identity | Cast) and found.issuperset(maker.sources):
            found.add(node)
    return found


def _images(forward: Sequence[ImageNode], stored: set[ImageNode]) -> set[ImageNode]:
    """What depends on an input, or on a parameter that layers take for one, as in style transfer."""
    found: set[ImageNode] = {node for node in forward if isinstance(node, InputNode | LabelsNode)}
    for node in reversed(forward):
        maker = node.filter
        if (
            maker
            and maker.sources
            and (maker.op.roles or (node in found and stored.issuperset(maker.sources[1:])))
        ):
            found.add(maker.sources[0])
    for node in forward:
        if node.filter and found.intersection(node.filter.sources):
            found.add(node)
    return found
