"""Reverse-mode differentiation: a walk in reverse topological order gives each image a gradient node."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from tilery.dsl import checks, formats
from tilery.dsl.errors import ArgumentError, UnsupportedError, about
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arithmetic import Add
from tilery.dsl.filters.backward import Backward
from tilery.dsl.filters.indexing import Expand
from tilery.dsl.filters.neurons import Clip
from tilery.dsl.nodes import (
    ConstantNode,
    Filter,
    ImageNode,
    InputNode,
    LabelsNode,
    Node,
    ParameterNode,
    TrainingPhase,
    checked_name,
    upstream,
)
from tilery.dsl.operation import Emit, Op, Part, expect_shape
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.training.freezing import FrozenUses, live_sources
from tilery.dsl.training.roots import norm_root_gradient

NodeHandler: TypeAlias = Callable[[ImageNode, ImageNode | None], object]


class GivenGradient(Op, stored_as="GivenGradient"):
    """Its first input as the gradient of its second. One number stands for every element."""

    def shape(self, *shapes: Shape) -> Shape:
        if shapes[0]:
            expect_shape("the source gradient", *shapes)
        return shapes[1]

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        given, like = inputs
        return given if given.shape or not like.shape else emit(Expand(like.shape), given)


def given_gradient(value: Any, like: ImageNode) -> ImageNode:
    """A node for the gradient of `like`, from a node, an array, a number or a handle to feed it by."""
    if isinstance(value, str):
        value = LabelsNode.shaped_like(like, value)
    elif not isinstance(value, ImageNode):
        value = ConstantNode(formats.frozen_array(value, "float32"))
    return Filter(GivenGradient(), (value, like)).result


def passed_back(maker: Filter, position: int, incoming: ImageNode) -> ImageNode | None:
    """The gradient of `maker.sources[position]`, given that of its result. None if it is zero."""
    op = maker.op
    if op.has_zero_gradient(position, len(maker.sources)):
        return None
    found = norm_root_gradient(maker, incoming) or op.gradient(_node, position, incoming, *maker.sources)
    if found is not None:
        return arguments.node(found)
    if type(op).backward is Op.backward:
        raise UnsupportedError("has no gradient")
    return _node(Backward(op, position), incoming, maker.result, *maker.sources)


def _node(op: Op, *sources: ImageNode) -> ImageNode:
    return Filter(op, sources).result


class Namer:
    """Names the nodes that training adds, so that none takes the default name of one of the user's."""

    def __init__(self, existing: Collection[ImageNode]) -> None:
        self.known = set(existing)

    def __call__(self, node: ImageNode, name: str, phase: TrainingPhase) -> ImageNode:
        """Name `node`, and number the new nodes that it is made from."""
        fresh = [node]
        for member in fresh:
            self.known.add(member)
            sources = dict.fromkeys(member.filter.sources if member.filter else ())
            fresh += [source for source in sources if source not in self.known and source not in fresh]
        for number, member in enumerate(fresh):
            handle = f"{name}.{number}" if number else name
            if member.filter:
                member.filter.name, member.filter.named, member.filter.phase = handle, True, phase
            elif isinstance(member, ConstantNode):
                member.handle = handle
        return node


def by_hand(forward: Filter, incoming: ImageNode, source: int, name: str | None) -> ImageNode:
    if not 0 <= checks.integer("source", source) < len(forward.sources):
        raise ArgumentError(f"source must be from 0 to {len(forward.sources) - 1}, and got {source}")
    target = forward.sources[source]
    if isinstance(target, ParameterNode) and not target.listed:
        raise UnsupportedError(f"has no gradient for {target.handle!r}")
    namer = Namer(upstream([arguments.node(incoming), forward.result]))
    found = passed_back(forward, source, given_gradient(incoming, forward.result))
    found = given_gradient(0.0, target) if found is None else found
    return namer(
        found, f"{target.handle}.grad" if name is None else checked_name(name), TrainingPhase.BACKWARD
    )


class BackwardPass:
    """The gradient nodes of one training graph.

    Attributes:
        gradients: For each image that the walk reached, in the order in which they are complete.
        nodes: Every gradient node, shares and partial sums included, in the order of a step.
    """

    def __init__(
        self,
        forward: Sequence[ImageNode],
        trained: Collection[ImageNode],
        frozen: FrozenUses,
        variants: Mapping[Node, Filter],
        namer: Namer,
        handler: NodeHandler | None,
    ) -> None:
        self.gradients: dict[ImageNode, ImageNode] = {}
        self.nodes: list[ImageNode] = []
        self._forward, self._trained, self._variants = forward, trained, variants
        self._frozen, self._namer, self._handler = frozen, namer, handler
        self._learns = _downstream(forward, trained, frozen)
        self._varies = _downstream(forward, {*trained, *(n for n in forward if isinstance(n, InputNode))})
        self._shares: dict[ImageNode, list[tuple[ImageNode, ImageNode]]] = {}
        """For each image, each consumer's contribution to its gradient, with the running sum."""
        self._unknown: set[ImageNode] = set()
        """The images that lead to a filter with no gradient."""

    def walk(self, root: ImageNode, seed: ImageNode) -> None:
        self._add(root, seed)
        for node in reversed(self._forward):
            maker = None if node.stop_gradient else self._variants.get(node, node.filter)
            if node in self._unknown:
                self._unknown.update(live_sources(node, self._frozen))
            elif node in self._shares:
                self._complete(node)
                if maker:
                    self._pass_through(maker, _before_storing(node, self.gradients[node]))
        for node in self._trained:
            if node not in self.gradients:
                self._refuse_if_cut_off(node, root)
                self._add(node, given_gradient(0.0, node))
                self._complete(node)
        self.nodes = [node for node in self.nodes if node in self._namer.known]

    def _pass_through(self, maker: Filter, incoming: ImageNode) -> None:
        for position, source in enumerate(maker.sources):
            is_frozen = position in self._frozen[maker.result]
            if is_frozen or source not in self._varies or source.dtype != "float32":
                continue
            try:
                with about(f"{maker.kind} {maker.name!r}"):
                    share = passed_back(maker, position, incoming)
            except UnsupportedError:
                # Before the first trained parameter, such a filter only costs the inputs their gradients.
                if source in self._learns or not self._trained:
                    raise
                self._unknown.add(source)
                continue
            if share is not None:
                self._add(source, given_gradient(share, source) if share in self._namer.known else share)

    def _add(self, node: ImageNode, share: ImageNode) -> None:
        # Summing as the shares arrive lets each go at once.
        shares = self._shares.setdefault(node, [])
        shares.append((share, Filter(Add(), (shares[-1][1], share)).result if shares else share))
        self.nodes += dict.fromkeys(shares[-1])

    def _complete(self, node: ImageNode) -> None:
        shares, name = self._shares[node], f"{node.handle}.grad"
        self.gradients[node] = shares[-1][1]
        for number, (share, total) in enumerate(shares, 1):
            self._announce(share, f"{name}.share{number}" if len(shares) > 1 else name, node)
            if total is not share:
                self._announce(total, f"{name}.sum{number}" if number < len(shares) else name, None)

    def _announce(self, gradient: ImageNode, name: str, forward: ImageNode | None) -> None:
        if gradient not in self._namer.known:
            self._namer(gradient, name, TrainingPhase.BACKWARD)
            if self._handler:
                self._handler(gradient, forward)

    def _refuse_if_cut_off(self, parameter: ImageNode, root: ImageNode) -> None:
        """A parameter that matters only through integers or truth values could never learn."""
        affected = _downstream(self._forward, {parameter}, self._frozen)
        for node in self._forward:
            if node in affected and node.filter and node.dtype != "float32":
                raise UnsupportedError(
                    f"{node.filter.kind} {node.handle!r}: has no gradient, and {root.handle!r} depends on "
                    f"{parameter.handle!r} only through it; set stop_gradient on it, or freeze the parameter"
                )


def _before_storing(node: ImageNode, gradient: ImageNode) -> ImageNode:
    """A gradient passes through a format's rounding, and stops where the format clamps."""
    if node.format not in formats.UNORM_ONE:
        return gradient
    return Filter(Backward(Clip(0.0, 1.0), 0), (gradient, node, node)).result


def _downstream(
    nodes: Sequence[ImageNode], origins: Collection[ImageNode], frozen: FrozenUses | None = None
) -> set[ImageNode]:
    """`origins` and what depends on them; with `frozen`, only as far as their gradients could come from."""
    found = set(origins)
    for node in nodes:
        if node.filter and found.intersection(
            node.filter.sources if frozen is None else live_sources(node, frozen)
        ):
            found.add(node)
    return found
