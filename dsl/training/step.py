"""`training_graph`: forward pass, backward pass and update as one graph."""

import zlib
from collections.abc import Sequence
from typing import Any

from tilery.dsl import checks
from tilery.dsl.errors import DTypeError, GraphError, ShapeError, about
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.losses import LossFilter
from tilery.dsl.filters.norms.batch import BatchMoment, BatchNorm, BatchNormFilter, TrainingBatchNorm
from tilery.dsl.filters.randomness import Dropout, TrainingDropout
from tilery.dsl.filters.reduction import reduce_sum
from tilery.dsl.graph import Graph, Training
from tilery.dsl.module_state import BATCHES_TRACKED
from tilery.dsl.nodes import (
    Filter,
    ImageNode,
    LabelsNode,
    Node,
    ParameterNode,
    TrainingPhase,
    is_listed,
    upstream,
)
from tilery.dsl.operation import expect_shape
from tilery.dsl.symbolic import dims
from tilery.dsl.training.freezing import STATISTICS, FrozenUses, frozen_uses, live_sources
from tilery.dsl.training.gradients import BackwardPass, Namer, NodeHandler, given_gradient
from tilery.dsl.training.optimizers import Optimizer
from tilery.dsl.training.updates import Average, CountSteps, Updates


def training_graph(
    loss: ImageNode,
    optimizer: Optimizer | None = None,
    *,
    source_gradient: Any = None,
    node_handler: NodeHandler | None = None,
    freeze_batch_norm: bool = False,
    seed: int = 0,
) -> Graph:
    """The graph of one training step. The nodes given to it compute what they did in other graphs.

    A run returns the loss. The gradient of node `h` is the node `h.grad`, to export or peek at.

    Args:
        loss: A loss, any node with one element, or with `source_gradient` any node at all.
        optimizer: With one, a run updates the parameters. With none, it returns `<parameter>.grad`
            for each.
        source_gradient: The gradient of `loss`: a node, an array, or a handle to feed it by.
        node_handler: Called with each gradient node, and with the node whose gradient it is, or
            None if it sums the gradients from several readers.
        freeze_batch_norm: Treat every batch norm as if it were `frozen`.
        seed: Changes the masks of every dropout.

    Example:
        >>> loss = ty.loss(y, "mse", labels="target", name="loss")
        >>> trainer = ty.compile(ty.training_graph(loss, ty.Adam(1e-3)))
        >>> trainer.run({"x": batch, "target": wanted})["loss"]
    """
    with about("training_graph"):
        _check_arguments(loss, optimizer, source_gradient, node_handler)
        given = [source_gradient] if isinstance(source_gradient, ImageNode) else []
        Graph(loss, *given)  # settles the names that the new nodes are named after
        forward, namer = upstream([loss]), Namer(upstream([loss, *given]))
        counter = Updates.setting("dropout.step", ())
        variants = _variants(forward, counter, freeze_batch_norm, checks.integer("seed", seed, 0))
        frozen = frozen_uses(forward)
        trained = _trained(loss, forward, frozen)
        if optimizer is not None and not trained:
            raise GraphError(f"{loss.handle!r} depends on no trainable parameter")
        backward = BackwardPass(forward, trained, frozen, variants, namer, node_handler)
        backward.walk(loss, _seed(loss, source_gradient, namer))

        measure = loss if source_gradient is None else loss * backward.gradients[loss]
        if measure.shape:
            measure = reduce_sum(measure)
        if measure is not loss:
            namer(measure, f"{loss.handle}.total", TrainingPhase.BACKWARD)
        updates = Updates(measure, namer)
        _update_statistics(updates, variants)
        early = list(updates.next.values())
        gradients = {node: gradient for node, gradient in backward.gradients.items() if node in trained}
        if optimizer is not None:
            optimizer.add_updates(updates, gradients)
        counters = [counter] if any(counter in maker.sources for maker in variants.values()) else []
        if counters:
            updates.assign(counter, CountSteps(wraps=True))

        # Each update follows its gradient, which can then go, unless clipping waits for them all.
        prompt = optimizer is not None and optimizer.clip_norm is None
        follower = {gradient: updates.next[node] for node, gradient in gradients.items() if prompt}
        step = [*counters, loss, *early]
        for node in backward.nodes:
            step += [node, follower[node]] if node in follower else [node]
        results = [] if optimizer else [gradients[node] for node in trained]
        nodes = tuple(upstream([*step, *updates.next.values()]))
        return Graph.assembled([loss, *results], "float32", Training(nodes, updates.next, variants))


def _check_arguments(loss: ImageNode, optimizer: object, source_gradient: object, handler: object) -> None:
    if isinstance(loss, Graph):
        raise DTypeError(
            f"takes a loss, as in ty.loss(graph[{loss.results[0].handle!r}], ...), and got a Graph"
        )
    if arguments.node(loss).dtype != "float32":
        origin = f"{loss.filter.kind} " if loss.filter else ""
        raise DTypeError(f"{origin}{loss.handle!r} is {loss.dtype}, and has no gradient")
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        found = repr(optimizer).partition("\n")[0].removesuffix(" (")
        raise DTypeError(f"the optimizer must be Tilery's own, such as ty.Adam(1e-3), and got {found}")
    if handler is not None and not callable(handler):
        raise DTypeError(f"node_handler must be a function, and got {type(handler).__name__}")
    if source_gradient is None and dims.volume(loss.shape) != 1 and not isinstance(loss.filter, LossFilter):
        raise ShapeError(
            f"{loss.handle!r} has shape {dims.show(loss.shape)}, and a loss is one number; "
            "use ty.loss, reduce it, or give a source_gradient"
        )


def _seed(loss: ImageNode, given: Any, namer: Namer) -> ImageNode:
    """The gradient of the loss itself. One that already has the handle for that keeps it."""
    if isinstance(given, str):
        given = LabelsNode.shaped_like(loss, given)
    if isinstance(given, ImageNode) and given.handle == f"{loss.handle}.grad":
        expect_shape("the source gradient", given.shape, loss.shape)
        namer.known.add(given)
        return given
    return given_gradient(1.0 if given is None else given, loss)


def _trained(loss: ImageNode, forward: Sequence[ImageNode], frozen: FrozenUses) -> dict[ImageNode, None]:
    """The parameters that get a gradient, in the graph's order."""
    reached = {loss}
    for node in reversed(forward):
        if node in reached:
            reached.update(live_sources(node, frozen))
    return {n: None for n in forward if n in reached and is_listed(n) and n.trainable and not n.stop_gradient}


def _variants(
    forward: Sequence[ImageNode], counter: ImageNode, freeze: bool, seed: int
) -> dict[Node, Filter]:
    variants: dict[Node, Filter] = {}
    for node in forward:
        maker = node.filter
        if maker and isinstance(maker.op, Dropout) and maker.op.rate and node.dtype == "float32":
            own = repr(maker.name) if maker.op.seed is None else maker.op.seed
            key = zlib.crc32(f"{seed} {own}".encode(errors="replace"))
            variants[node] = maker.variant(TrainingDropout(maker.op.rate, key), (*maker.sources, counter))
        elif isinstance(maker, BatchNormFilter):
            if freeze or maker.frozen or not maker.trainable:
                variants[node] = maker.variant(BatchNorm(), maker.sources)
            elif isinstance(maker.op, TrainingBatchNorm):
                variants[node] = maker.variant(maker.op, maker.sources)
            elif all(isinstance(maker.sources[position], ParameterNode) for position in STATISTICS.values()):
                variants[node] = maker.variant(TrainingBatchNorm(), maker.sources)
    return variants


def _update_statistics(updates: Updates, variants: dict[Node, Filter]) -> None:
    is_counted = False
    for maker in variants.values():
        if isinstance(maker, BatchNormFilter) and isinstance(maker.op, TrainingBatchNorm):
            for role, position in STATISTICS.items():
                if isinstance(stored := maker.sources[position], ParameterNode) and stored.trainable:
                    found = apply(BatchMoment(role, maker.op.unbiased), *maker.sources)
                    updates.assign(stored, Average(maker.momentum), found)
                    is_counted |= stored.entry is not None
    if is_counted:
        updates.assign(updates.setting(BATCHES_TRACKED, ()), CountSteps(wraps=False))
