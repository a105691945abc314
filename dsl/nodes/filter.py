"""A filter: an op applied to nodes."""

import copy
from collections.abc import Mapping, Sequence
from typing import ClassVar

from tilery.dsl.errors import UnknownNameError, about
from tilery.dsl.hooks import Hook
from tilery.dsl.names import AutomaticName, Name, base_of
from tilery.dsl.nodes.base import Node, TrainingPhase, checked_name
from tilery.dsl.nodes.images import ImageNode
from tilery.dsl.nodes.parameters import ParameterNode
from tilery.dsl.nodes.states import BinaryGradientStateNode, GradientStateNode, StateNode
from tilery.dsl.nodes.traversal import link_names, upstream
from tilery.dsl.operation import Op
from tilery.dsl.stored import Stored
from tilery.dsl.symbolic import dims

build_gradient: "Hook[[Filter, ImageNode, int, str | None], ImageNode]" = Hook()
"""The gradient of a filter's source, given the result's gradient, the source's position and a name."""


class Filter(Stored, stored_as="Filter"):
    """An operation applied to nodes.

    Attributes:
        sources: The nodes that it reads, parameters included.
        result: The node that it makes.
        state: Its state node, or None if it leaves none.
        counts: The nodes that find those of its sizes which depend on data.
        data_source: The object that its parameters are read from, or None.
        trainable: If False, training passes gradients through it and leaves its parameters alone.
    """

    settings: ClassVar[tuple[str, ...]] = ("trainable",)
    """The attributes that a graph file keeps."""
    result_type: ClassVar[type[ImageNode]] = ImageNode

    def __init__(
        self, op: Op, sources: Sequence[ImageNode], name: str | None = None, trainable: bool = True
    ) -> None:
        self.op, self.sources = op, tuple(sources)
        self.trainable, self.phase = bool(trainable), TrainingPhase.FORWARD
        self.counts = counts_for(op)
        self.depth: int = 1 + max((node.filter.depth for node in sources if node.filter), default=0)
        self.named = name is not None
        # Unlike a counter, depth gives the same name each time a cell runs. Graph settles ties.
        self.naming: Name = AutomaticName(f"{op.kind}_{self.depth}") if name is None else checked_name(name)
        self.data_source: object | None = None
        self.variants: Mapping[Node, Filter] = {}
        """For a gradient filter, the training-mode filters of the forward pass that it differentiates."""
        with about(f"{op.kind} {self.name!r}"):
            dtype = op.dtype(*(node.dtype for node in sources))
            shape = op.with_sizes(lambda symbol: symbol.declared).shape(*(node.shape for node in sources))
            self.result = self.result_type(self, tuple(map(dims.abridged, shape)), dtype)
        self.state: StateNode | None = None
        state = op.state()
        if state is not None and (dtype == "float32" or not state.binary):
            self.state = object.__new__(BinaryGradientStateNode if state.binary else GradientStateNode)
            Node.__init__(self.state, self)
        for node in sources:
            if isinstance(node, ParameterNode) and node.role and node.owner is None:
                node.owner = self

    @property
    def name(self) -> str:
        """The handle of its result, and the prefix of its parameters' names."""
        return str(self.naming)

    @name.setter
    def name(self, name: str) -> None:
        self.naming = name

    @property
    def kind(self) -> str:
        """What sort of filter it is, such as "conv"."""
        return self.op.kind

    @property
    def parameters(self) -> dict[str, ParameterNode]:
        """Its parameters by role, such as "weight" and "bias"."""
        return {n.role or n.handle: n for n in self.sources if isinstance(n, ParameterNode) and n.listed}

    def variant(self, op: Op, sources: Sequence[ImageNode]) -> "Filter":
        """A copy that computes the same result node with another op, such as dropout in training mode."""
        other = copy.copy(self)
        other.op, other.sources, other.counts = op, tuple(sources), counts_for(op)
        return other

    def gradient(
        self, source_gradient: ImageNode, source: int | str = 0, *, name: str | None = None
    ) -> ImageNode:
        """One step of a backward pass, built by hand: the gradient of a source, given the result's.

        Args:
            source: A position in `sources`, or a parameter's role, such as "weight".
            name: By default the source's handle, with ".grad" added.
        """
        positions = {
            role: n for n, role in enumerate(self.op.roles[: len(self.sources) - 1], 1) if role != "epsilon"
        }
        with about(f"{self.kind} {self.name!r}"):
            if isinstance(source, str) and source not in positions:
                raise UnknownNameError.among("parameter", source, positions)
            position = positions[source] if isinstance(source, str) else source
            found = build_gradient(self, source_gradient, position, name)
        if name is None and (base := base_of(self.sources[position].naming)):
            made = set(upstream([found])) - set(upstream([source_gradient, self.result]))
            link_names(made, {str(base): base})
        return found

    def __repr__(self) -> str:
        return f"<{self.kind} filter {self.name!r}>"


def counts_for(op: Op) -> tuple[ImageNode, ...]:
    found = (getattr(symbol, "node", None) for symbol in dims.counted_in(op.open_sizes()))
    return tuple(node for node in found if node is not None)
