"""A graph: some result nodes and everything that they depend on."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from tilery.dsl import formats, habits, readers
from tilery.dsl.display import Viewable, views
from tilery.dsl.errors import DTypeError, GraphError, UnknownNameError, UnsupportedError
from tilery.dsl.hooks import Hook
from tilery.dsl.limits import MAX_NODES, require_at_most
from tilery.dsl.module_state import ModuleState
from tilery.dsl.names import AutomaticName, base_of, settle
from tilery.dsl.nodes import (
    ConstantNode,
    Filter,
    ImageNode,
    InputNode,
    LabelsNode,
    Node,
    ParameterNode,
    TrainingPhase,
    is_listed,
    link_names,
    upstream,
)

save_file: "Hook[[Graph, str | os.PathLike[str]], None]" = Hook()
load_file: "Hook[[str | os.PathLike[str]], Graph]" = Hook()


@dataclass(frozen=True)
class Training:
    """What a training graph has besides its results."""

    nodes: tuple[ImageNode, ...] = ()
    """All of its images, in the order of a step. A gradient that nothing needs is not computed."""
    updates: Mapping[ImageNode, ImageNode] = field(default_factory=dict)
    """For each parameter that a run changes, the node whose value it takes."""
    variants: Mapping[Node, Filter] = field(default_factory=dict)
    """By node, the training-mode filter that replaces its own in this graph only, as for dropout."""


class Graph(Viewable, habits.Advising):
    """The network that computes `results`. `graph[handle]` is any of its nodes.

    Args:
        results: The nodes that a run returns, in order.
        format: Storage for the floating-point nodes that set no format of their own.

    Example:
        >>> x = ty.image("x", channels=3)
        >>> graph = ty.Graph(ty.relu(ty.conv(x, 8, kernel=3, name="c1"), name="y"))
        >>> graph["c1"].export = True
    """

    _advice = habits.GRAPH

    def __init__(self, *results: Node, format: str = "float32") -> None:
        self._assemble(results, format, None)

    @classmethod
    def assembled(cls, results: Sequence[Node], format: str, training: Training | None) -> "Graph":
        """For `training_graph` and the graph file, which know more of a graph than its results."""
        graph = object.__new__(cls)
        graph._assemble(results, format, training)
        return graph

    def _assemble(self, results: Sequence[Node], format: str, training: Training | None) -> None:
        if not results:
            raise GraphError("a graph needs at least one result node")
        for result in results:
            if not isinstance(result, Node):
                found = type(result).__name__ + readers.hint_for(result)
                raise DTypeError(f"Graph takes nodes, as in Graph(a, b), and got {found}")
        self._results = tuple(dict.fromkeys(results))
        self.training = training or _implied_training(results)
        for node in self.training.nodes:
            if node.filter and node.filter.phase is not TrainingPhase.FORWARD and not node.filter.variants:
                node.filter.variants = self.training.variants
        self.format = format
        self._images = tuple(upstream([*self.training.nodes, *results]))
        require_at_most(len(self._images), MAX_NODES, "nodes in a graph")
        self._inputs = tuple(node for node in self._images if isinstance(node, InputNode))
        if training:
            bases = (base_of(node.naming) for node in self._images)
            link_names(self._images, {str(base): base for base in bases if base})
        self._index = self.by_handle()

    @property
    def format(self) -> str:
        """Storage for the floating-point nodes that set no format of their own."""
        return self._format

    @format.setter
    def format(self, name: str) -> None:
        require_default_format(name, trains=bool(self.training.nodes))
        self._format = name

    @property
    def results(self) -> tuple[Node, ...]:
        """The nodes that a run returns first."""
        return self._results

    @property
    def inputs(self) -> tuple[InputNode, ...]:
        """The nodes that a run must be given."""
        return self._inputs

    @property
    def labels(self) -> tuple[LabelsNode, ...]:
        """The labels and weights that a run must be given as well."""
        return tuple(node for node in self.by_handle().values() if isinstance(node, LabelsNode))

    @property
    def parameters(self) -> dict[str, ParameterNode | ConstantNode]:
        """The parameter nodes by name."""
        return {n.handle: n for n in self._images if is_listed(n)}

    def module_states(self) -> list[ModuleState]:
        """Those of the PyTorch modules that its parameters come from."""
        states: dict[ModuleState, ModuleState] = {}
        for node in self._images:
            if isinstance(node, ParameterNode) and node.entry:
                own = states.setdefault(node.entry.state, ModuleState(node.entry.state.arrays))
                own.handles.update(dict.fromkeys(node.entry.names, node.handle))
                own.unlisted.extend([] if node.entry.names else [node.handle])
        return list(states.values())

    def declare_inputs(self, inputs: tuple[InputNode, ...]) -> None:
        """Fix the order of the inputs, and accept those among them that no result reads."""
        unread = tuple(node for node in inputs if node not in self._inputs)
        self._inputs, self._images = inputs, unread + self._images
        self._index = self.by_handle()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph to one file, by convention `.tilery`, with its flags and parameters.

        A data source is stored as the values that it gives now. The file appears whole or not at all.
        """
        save_file(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Graph":
        """The graph that `save` wrote. Loading runs no code from the file."""
        with readers.opening(path, "ty.Graph.load"):
            return load_file(path)

    def diagram(self, find: str = "") -> Viewable:
        """Its picture for a notebook, with the blocks open around a layer.

        Args:
            find: A handle, or a part of one in any case.

        Example:
            >>> zoo.resnet50().diagram("layer1.0.conv3")
        """
        diagram: Viewable = views("diagram").Diagram(self, find)
        return diagram

    def nodes(self) -> Iterator[Node]:
        """Every node, in topological order."""
        for image in self._images:
            yield image
            if image.filter and image.filter.state:
                yield image.filter.state

    def by_handle(self) -> dict[str, Node]:
        """Every node by its present handle. Two nodes with one handle are an error."""
        self._settle_ties()
        index: dict[str, Node] = {}
        for node in self.nodes():
            first = index.setdefault(node.handle, node)
            # Several losses may ask for the same labels.
            if first is not node and not (isinstance(first, LabelsNode) and isinstance(node, LabelsNode)):
                raise GraphError(
                    f"two nodes have the handle {node.handle!r}: {index[node.handle]} and {node}; rename one"
                )
        return index

    def _settle_ties(self) -> None:
        """Give a suffix to unnamed nodes whose default name is taken."""
        unnamed = [node for node in self._images if _is_unnamed(node)]
        fixed = [node.naming for node in self._images if not _is_unnamed(node)]
        # A filter whose result was given a handle still names its parameters and its state.
        unnamed += [n for n in self._images if n.filter and not n.filter.named and not _is_unnamed(n)]
        owners = {
            name: n.filter for n in unnamed if isinstance(name := (n.filter or n).naming, AutomaticName)
        }
        for renamed, kept in settle(list(owners), fixed):
            if (twin := owners[renamed]) and (holder := owners.get(kept)):
                for role in twin.parameters.keys() & holder.parameters.keys():
                    holder.parameters[role].differ_from(twin.parameters[role])

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise DTypeError(
            "a graph only describes a network; write session = ty.compile(graph), then session(x)"
        )

    def __getitem__(self, handle: str) -> Node:
        if handle not in self:
            raise UnknownNameError.among("node", handle, self._index)
        return self._index[handle]

    def __contains__(self, handle: object) -> bool:
        if not isinstance(handle, str):
            return False
        if handle not in self._index or self._index[handle].handle != handle:
            # A node was renamed. If another graph did that, to settle a tie, the old handle still serves.
            former = {old: node for old, node in self._index.items() if base_of(node.naming)}
            self._index = former | self.by_handle()
        return handle in self._index

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_handle())

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def __repr__(self) -> str:
        inputs, results = (", ".join(node.handle for node in nodes) for nodes in (self.inputs, self.results))
        return f"<Graph ({inputs}) -> ({results}), {sum(bool(n.filter) for n in self._images)} filters>"


def _implied_training(results: Sequence[Node]) -> Training:
    """For gradient nodes taken from a training graph: the training-mode forward pass that they assume."""
    nodes = upstream(results)
    passes = {id(n.filter.variants): n.filter.variants for n in nodes if n.filter and n.filter.variants}
    variants: dict[Node, Filter] = {
        node: own[node] for own in passes.values() for node in nodes if node in own
    }
    if not variants:
        return Training()
    counters = [s for maker in variants.values() for s in maker.sources if isinstance(s, ParameterNode)]
    return Training(tuple(upstream([*counters, *nodes])), {}, variants)


def _is_unnamed(node: ImageNode) -> bool:
    if isinstance(node, ConstantNode):
        return node.naming is node.label
    maker = node.filter
    if maker is None or maker.named or not isinstance(maker.naming, AutomaticName):
        return False
    return node.handle == maker.name


def require_graph(caller: str, given: object) -> None:
    """Raise unless it is a graph, and name the function that makes one from what it is."""
    if isinstance(given, Graph):
        return
    hint = readers.hint_for(given)
    raise DTypeError(f"{caller} takes a Graph, as in ty.Graph(result), and got {type(given).__name__}{hint}")


def require_default_format(name: str, trains: bool) -> None:
    if formats.checked_format(name) in formats.UNORM_ONE and trains:
        raise UnsupportedError(
            f"a training graph cannot default to {name}, whose clamping its gradients would miss; "
            "set that format on single nodes, before training_graph"
        )
