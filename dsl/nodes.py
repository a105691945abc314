"""The nodes of a graph, and the filters that join them."""

import copy
import enum
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias, TypeGuard

import numpy as np

from tilery.dsl import formats
from tilery.dsl.display import Viewable
from tilery.dsl.errors import ArgumentError, DTypeError, ShapeError, UnknownNameError, about
from tilery.dsl.hooks import Hook
from tilery.dsl.limits import MAX_RANK
from tilery.dsl.module_state import Entry
from tilery.dsl.names import AutomaticName, Name, base_of, derived
from tilery.dsl.operation import Op
from tilery.dsl.stored import Stored
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape, Symbol

Allocator: TypeAlias = Literal["temporary", "persistent"] | Callable[[tuple[int, ...], Any], np.ndarray]
Operand: TypeAlias = "ImageNode | np.ndarray | float"

find_filter: "Hook[[str], Callable[..., ImageNode]]" = Hook()
"""The public filter function of that name, such as "add" for the operator `+`."""
build_comparison: "Hook[[str, ImageNode, Any, types.FrameType], Any]" = Hook()
"""The node for a relation such as "less", given its operands and the frame that compares them."""
build_gradient: "Hook[[Filter, ImageNode, int, str | None], ImageNode]" = Hook()
"""The gradient of a filter's source, given the result's gradient, the source's position and a name."""


class TrainingPhase(enum.IntEnum):
    """The part of a training step that a node belongs to."""

    FORWARD = 0
    BACKWARD = 1
    UPDATE = 2


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"a name must be a string that is not empty, and got {name!r}")
    return name


class Node(Viewable):
    """A value in a graph.

    Attributes:
        filter: The filter that made it. None for inputs, parameters and constants.
        export: Whether a run keeps the value and returns it.
        synchronize: Whether a GPU copies the export to the host within the run. No effect on a CPU.
    """

    __slots__ = ("_handle", "export", "filter", "synchronize")

    def __init__(self, producer: "Filter | None", handle: str | None = None) -> None:
        self.filter = producer
        self.export = False
        self.synchronize = False
        self._handle: Name | None = None if handle is None else checked_name(handle)

    @property
    def handle(self) -> str:
        """Its key in a graph, and in a run's inputs and results."""
        return str(self.naming)

    @handle.setter
    def handle(self, handle: str) -> None:
        self._handle = checked_name(handle)

    @property
    def naming(self) -> Name:
        """What its handle is made from."""
        return self._handle or self._default_naming()

    @naming.setter
    def naming(self, name: Name) -> None:
        self._handle = name

    def _default_naming(self) -> Name:
        assert self.filter is not None
        return self.filter.naming


def _operator(function: str, reflected: bool = False) -> Callable[["ImageNode", Operand], "ImageNode"]:
    def method(self: "ImageNode", other: Operand) -> "ImageNode":
        return find_filter(function)(*((other, self) if reflected else (self, other)))

    return method


def _comparison(relation: str) -> Callable[["ImageNode", Any], Any]:
    def method(self: "ImageNode", other: Any) -> Any:
        return build_comparison(relation, self, other, sys._getframe(1))

    return method


class ImageNode(Node):
    """A tensor with one producer and any number of readers. Images are laid out as NCHW.

    Attributes:
        stop_gradient: Whether training goes no further upstream. No effect on inference.
    """

    __slots__ = ("_allocator", "_dtype", "_format", "_shape", "stop_gradient")
    __array_ufunc__ = None  # so that `array * node` asks the node

    def __init__(self, producer: "Filter | None", shape: Shape, dtype: str, handle: str | None = None):
        if len(shape) > MAX_RANK:
            raise ShapeError(f"a tensor has at most {MAX_RANK} axes, and this one has {len(shape)}")
        super().__init__(producer, handle)
        self.stop_gradient = False
        self._shape, self._dtype = shape, dtype
        self._format: str | None = None
        self._allocator: Allocator = "temporary"

    @property
    def shape(self) -> Shape:
        """An int for each size that is known, and an expression for each that is open."""
        return self._shape

    @property
    def dtype(self) -> str:
        """The type that arithmetic on it is done in."""
        return self._dtype

    @property
    def format(self) -> str | None:
        """Its storage: float32, float16, unorm8 or unorm16. None takes the graph's format."""
        return self._format

    @format.setter
    def format(self, name: str | None) -> None:
        with about(f"node {self.handle!r}"):
            if name is not None and self.dtype != "float32":
                raise DTypeError(f"only floating-point nodes have a format, and this one is {self.dtype}")
            self._format = None if name is None else formats.checked_format(name)

    @property
    def allocator(self) -> Allocator:
        """Where it lives: "temporary", "persistent", or a function from (shape, dtype) to an array."""
        return self._allocator

    @allocator.setter
    def allocator(self, allocator: Allocator) -> None:
        if not callable(allocator) and allocator not in ("temporary", "persistent"):
            raise ArgumentError(
                f"node {self.handle!r}: allocator must be 'temporary', 'persistent' or a function "
                f"from (shape, dtype) to an array, and got {allocator!r}"
            )
        self._allocator = allocator

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__ = _operator("divide")
    __rtruediv__ = _operator("divide", reflected=True)
    __mod__ = _operator("remainder")
    __rmod__ = _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __matmul__ = _operator("matmul")
    __rmatmul__ = _operator("matmul", reflected=True)
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", reflected=True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", reflected=True)
    __xor__, __rxor__ = _operator("logical_xor"), _operator("logical_xor", reflected=True)
    __eq__, __ne__ = _comparison("equal"), _comparison("not_equal")
    __lt__, __le__ = _comparison("less"), _comparison("less_equal")
    __gt__, __ge__ = _comparison("greater"), _comparison("greater_equal")
    __hash__ = Node.__hash__

    def __invert__(self) -> "ImageNode":
        return find_filter("logical_not")(self)

    def __neg__(self) -> "ImageNode":
        return self * -1

    def __pos__(self) -> "ImageNode":
        return self

    def __abs__(self) -> "ImageNode":
        return find_filter("absolute")(self)

    def __repr__(self) -> str:
        origin = self.filter.kind if self.filter else type(self).__name__.removesuffix("Node").lower()
        return f"<{origin} {self.handle!r} {dims.show(self.shape)} {self.format or self.dtype}>"


class InputNode(ImageNode):
    """An image that each run supplies. `axes` holds a symbol for every axis, declared or open."""

    __slots__ = ("axes",)

    def __init__(self, handle: str, sizes: Sequence[int | None], dtype: str) -> None:
        self.axes = tuple(Symbol(f"{handle}[{axis}]", size) for axis, size in enumerate(sizes))
        shape = tuple(dims.Dim.of(axis) if axis.declared is None else axis.declared for axis in self.axes)
        super().__init__(None, shape, dtype, checked_name(handle))


class ConstantNode(ImageNode):
    """A fixed array that is part of the graph. Setting `trainable` makes a parameter of it."""

    __slots__ = ("label", "trainable", "value")

    def __init__(self, value: np.ndarray, handle: str | None = None) -> None:
        super().__init__(None, value.shape, value.dtype.name, handle)
        self.value = value
        self.trainable = False
        self.label = AutomaticName("constant")
        """Its handle if it was given none. `Graph` makes these unique."""

    def _default_naming(self) -> Name:
        return self.label


class ParameterNode(ImageNode):
    """An array that a session can replace without compiling.

    Attributes:
        owner: The filter that created it, after which it is named.
        role: What it is to that filter, such as "weight".
        listed: False for settings such as epsilon, which reload but are not among the weights.
        trainable: Whether training may change it.
        entry: Its place in the `state_dict` of the PyTorch module that it comes from.
    """

    __slots__ = ("_seeded_by", "_value", "entry", "listed", "owner", "role", "trainable")

    def __init__(
        self,
        value: np.ndarray | Callable[[str], np.ndarray],
        shape: Shape,
        role: str = "",
        handle: str | None = None,
    ) -> None:
        super().__init__(None, shape, "float32", handle)
        self.owner: Filter | None = None
        self.role = role
        self.listed = True
        self.entry: Entry | None = None
        self.trainable = True
        self._value = value
        self._seeded_by: str | None = None

    @property
    def value(self) -> np.ndarray:
        """A read-only array. Assigning another of the same shape changes later compiles."""
        return self._drawn(self.handle)  # late, so that a graph has settled the name that seeds it

    @value.setter
    def value(self, values: Any) -> None:
        self._value = checked_parameter(self.handle, values, self.shape)

    def _drawn(self, seed: str) -> np.ndarray:
        value = self._value
        if callable(value):
            value = value(seed)
            self._value, self._seeded_by = value, seed
        return value

    def differ_from(self, twin: "ParameterNode") -> None:
        """Keep two randomly initialized parameters from getting the same values.

        A parameter's name is its seed. If `twin` was initialized under this one's name and then renamed,
        this one is seeded with the twin's new name.
        """
        if twin._seeded_by == self.handle:
            self._drawn(twin.handle)

    def _default_naming(self) -> Name:
        return derived(self.owner.naming, f".{self.role}") if self.owner else self.role


def is_listed(node: Node) -> TypeGuard[ParameterNode | ConstantNode]:
    """Whether it is one of `graph.parameters`, and not a setting or a fixed constant."""
    if isinstance(node, ConstantNode):
        return node.trainable and node.dtype == "float32"
    return isinstance(node, ParameterNode) and node.listed


def checked_parameter(name: str, values: Any, shape: Shape) -> np.ndarray:
    with about(f"parameter {name!r}"):
        array = formats.frozen_array(values, "float32")
        if array.shape != shape:
            raise ShapeError(f"must have shape {dims.show(shape)}, and got {array.shape}")
    return array


class StateNode(Node):
    """What a filter leaves besides its result. Get one from `node.filter.state`."""

    __slots__ = ()
    filter: "Filter"

    def __init__(self, *_: object, **__: object) -> None:
        raise DTypeError("a state node cannot be built directly: it comes from `node.filter.state`")

    def _default_naming(self) -> Name:
        return derived(self.filter.naming, ".state")

    def __repr__(self) -> str:
        return f"<state {self.handle!r} of {self.filter.kind}>"


class GradientStateNode(StateNode):
    """What a filter's gradient needs from the forward pass."""

    __slots__ = ()


class BinaryGradientStateNode(StateNode):
    """What the two gradients of an arithmetic filter need from the forward pass."""

    __slots__ = ()


class LabelsNode(StateNode, ImageNode):
    """Floats that each run supplies by handle, in the shape of another node. `ty.loss` makes them.

    Attributes:
        like: The node whose shape it has.
        takes_classes: Whether a run may give integer classes, with no channel axis, instead.
    """

    __slots__ = ("like", "takes_classes")
    like: ImageNode
    takes_classes: bool

    @classmethod
    def shaped_like(cls, like: ImageNode, handle: str, takes_classes: bool = False) -> "LabelsNode":
        """Labels for `like`."""
        if dims.counted_in(like.shape):
            raise ShapeError(f"the shape of {like.handle!r} depends on data, so no labels can be fed for it")
        node = object.__new__(cls)
        ImageNode.__init__(node, None, like.shape, "float32", checked_name(handle))
        node.like, node.takes_classes = like, takes_classes
        return node

    def __repr__(self) -> str:
        return ImageNode.__repr__(self)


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


def link_names(nodes: Iterable[ImageNode], bases: Mapping[str, AutomaticName]) -> None:
    """Make the names that training has spelled out, such as "conv_3.grad", follow the one in `bases`."""
    for node in nodes:
        if is_listed(node) or isinstance(node, InputNode | LabelsNode):
            continue
        if node.filter and node.filter.phase is TrainingPhase.FORWARD:
            continue
        named = node.filter or node
        if isinstance(named.naming, str):
            start, dot, ending = named.naming.partition(".")
            if dot and start in bases:
                named.naming = derived(bases[start], dot + ending)


def upstream(results: Iterable[Node]) -> list[ImageNode]:
    """Every image that `results` depend on, in topological order. It is iterative, for deep graphs."""
    order: list[ImageNode] = []
    seen: set[Node] = set()
    images = [node.filter.result if node.filter else node for node in results]
    stack = [(node, False) for node in reversed(images) if isinstance(node, ImageNode)]
    while stack:
        node, sources_done = stack.pop()
        if sources_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            sources = (*node.filter.counts, *node.filter.sources) if node.filter else ()
            sources = (node.like,) if isinstance(node, LabelsNode) else sources
            stack.extend((source, False) for source in reversed(sources))
    return order
