"""What an import has made so far: a node or a known value for each ONNX name."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilery.dsl import formats
from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.counting import SizeOf
from tilery.dsl.filters.indexing import Expand
from tilery.dsl.filters.logic import cast
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.sizes import Sizes
from tilery.dsl.nodes import ConstantNode, ImageNode, InputNode
from tilery.dsl.onnx.known import Known, Ratio, each
from tilery.dsl.operation import Pointwise
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Dim, Shape, Size

LONGEST_FORMULA = 600
"""Characters. A longer open size gets a symbol, so that the formulas built on it stay short."""


def computed_type(dtype: np.dtype[Any]) -> str:
    """The type in which Tilery computes what ONNX holds as `dtype`."""
    name = "float32" if dtype in (np.float16, np.float64) else dtype.name
    if name not in formats.DTYPES:
        raise UnsupportedError(
            f"tensors of {name} are not supported, only float16, bfloat16, float64, "
            + ", ".join(formats.DTYPES)
        )
    return name


@dataclass(frozen=True)
class TensorSequence:
    """One of ONNX's sequences."""

    items: tuple[ImageNode | Known, ...]


Value: TypeAlias = ImageNode | Known | TensorSequence


class Scope:
    """The state of one import.

    Attributes:
        varying: The names whose values depend on what is in the inputs, and not just on their shapes.
        settings: The names that are built into filters, with all that they are computed from.
        float_types: For the names that ONNX holds as float16 or float64, that type.
        bfloat16s: Likewise for bfloat16. Their nodes are float32.
        widened: For the inputs and initializers of fewer than 8 bits, or of 8-bit floats, that type's name.
        only_cast_to_float: The names whose readers are all such casts.
        constants: Scales and zero points, by their types, shapes and bytes.
        conditions: What the import has assumed about sizes that `compile` could override.
        guesses: How many branches it has had to pick without knowing the sizes.
    """

    def __init__(
        self,
        opset: int,
        walk: Callable[["Scope", Sequence[Any], Sequence[str]], None],
        is_fixed: bool,
        wrong_guess: int | None,
    ) -> None:
        """`is_fixed` takes declared sizes as they are. Guess number `wrong_guess` is made otherwise."""
        self.opset, self._walk, self._is_fixed, self._wrong_guess = opset, walk, is_fixed, wrong_guess
        self.values: dict[str, Value] = {}
        self.settings: set[str] = set()
        self.guesses = 0
        self._prefixes = itertools.count()
        self._made: dict[tuple[str, ImageNode], ImageNode] = {}
        self.nodes: dict[str, ImageNode] = {}
        self.varying: set[str] = set()
        self.float_types: dict[str, str] = {}
        self.bfloat16s: set[str] = set()
        self.widened: dict[str, str] = {}
        self.only_cast_to_float: set[str] = set()
        self.constants: dict[tuple[object, ...], ConstantNode] = {}
        self.conditions: dict[tuple[Size, Size], str] = {}
        self.folded_bytes = 0
        self._shapes: dict[ImageNode, Shape] = {}

    def node(self, name: str) -> ImageNode:
        """The value as a node. A known one becomes a node when a filter first reads it."""
        value = self.tensor(self.values[name])
        if isinstance(value, ImageNode):
            return value
        if name not in self.nodes:
            self.nodes[name] = _node_of(value)
        return self.nodes[name]

    @staticmethod
    def tensor(value: Value) -> ImageNode | Known:
        if isinstance(value, TensorSequence):
            raise UnsupportedError("only tensors are supported here, and this is a sequence")
        return value

    def node_of(self, value: Value) -> ImageNode:
        tensor = self.tensor(value)
        return tensor if isinstance(tensor, ImageNode) else _node_of(tensor)

    def type_of(self, name: str) -> np.dtype[Any]:
        """As ONNX holds it."""
        return np.dtype(self.float_types.get(name) or self.tensor(self.values[name]).dtype)

    def sizes_of(self, value: ImageNode | Known) -> Sequence[object]:
        return (
            list(value.array.flat if value.is_open else ())
            if isinstance(value, Known)
            else self.open_shape(value)
        )

    def import_nodes(self, nodes: Sequence[Any], results: Sequence[str]) -> None:
        """Those of an inner graph, under names of their own."""
        self._walk(self, nodes, results)

    def new_prefix(self, owner: str) -> str:
        return f"{owner}/{next(self._prefixes)}/"

    def guess(self) -> bool:
        self.guesses += 1
        return self.guesses - 1 != self._wrong_guess

    def once(self, kind: str, x: ImageNode, make: Callable[[ImageNode], ImageNode]) -> ImageNode:
        """Exporters repeat a node for each use of a mask, and its counts are then known to be equal."""
        if (kind, x) not in self._made:
            self._made[kind, x] = make(x)
        return self._made[kind, x]

    def pinned(self, value: Known, user: str) -> np.ndarray:
        """The value at the input sizes that the file declares, which can then not be overridden."""

        def number(item: Any) -> Any:
            if isinstance(item, Ratio):
                item = item if item.rounded is None else item.as_float32()
                return number(item.numerator) / number(item.denominator)
            if not isinstance(item, Dim):
                return item
            size = declared(item)
            if isinstance(size, Dim):
                cause = (
                    "data" if dims.counted_in([size]) else "an open size, which from_onnx(shapes=) can fix"
                )
                raise UnsupportedError(
                    f"needs a fixed number, and got {str(size)[:200]}, which depends on {cause}"
                )
            self.conditions.setdefault((item, size), user)
            return size

        return each(number, value.array).astype(value.dtype) if value.is_open else value.array

    def open_shape(self, node: ImageNode) -> Shape:
        """The node's shape with every size of every input left open, since `compile` may override any."""
        stack = [node]
        while stack:
            last = stack[-1]
            waiting = [n for n in (last.filter.sources if last.filter else ()) if n not in self._shapes]
            stack += waiting
            if not waiting and stack.pop() not in self._shapes:
                self._shapes[last] = self._short_shape(last)
        return self._shapes[node]

    def _short_shape(self, node: ImageNode) -> Shape:
        """A long formula gives way to a symbol, which a session then takes from the node's own shape."""

        def named(axis: int) -> Size:
            size = node.shape[axis]
            return SizeOf(0, axis=axis).applied([node], declared=size if isinstance(size, int) else None)[1]

        try:
            shape = self._open_shape(node)
        except UnsupportedError:
            return tuple(map(named, range(len(node.shape))))
        return tuple(
            named(a) if dims.is_long(size, LONGEST_FORMULA) else size for a, size in enumerate(shape)
        )

    def _open_shape(self, node: ImageNode) -> Shape:
        if node.filter is None:
            return (
                tuple(map(Dim.of, node.axes))
                if isinstance(node, InputNode) and not self._is_fixed
                else node.shape
            )
        op = node.filter.op
        shapes = [self._shapes[source] for source in node.filter.sources]
        shape = op.shape(*shapes)
        if isinstance(op, Pointwise | Expand):
            return _stretched(*shapes, op.target if isinstance(op, Expand) else ())
        if isinstance(op, Matmul):
            batch = _stretched(*(operand[:-2] for operand in shapes))
            return batch + shape[len(batch) :]
        return shape


def declared(size: Size) -> Size:
    return dims.substitute(size, lambda symbol: symbol.declared)


def _stretched(*shapes: Shape) -> Shape:
    """Broadcasting that stays right whichever of two open sizes turns out to be 1."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if isinstance(size, Dim) and isinstance(result[axis], Dim):
                result[axis] = dims.maximum(result[axis], size)
            elif result[axis] == 1 or (isinstance(size, int) and size != 1):
                result[axis] = size
    return tuple(result)


def _node_of(value: Known) -> ImageNode:
    dtype = computed_type(value.dtype)
    if not value.is_open:
        with np.errstate(over="ignore"):
            return ConstantNode(formats.frozen_array(value.array, dtype))
    ratios = [Ratio.of(item) for item in value.array.flat]
    above = apply(Sizes(tuple(ratio.numerator for ratio in ratios), value.array.shape))
    if dtype != "float32":
        return above if dtype == "int64" else cast(above, dtype)
    below = apply(Sizes(tuple(ratio.denominator for ratio in ratios), value.array.shape))
    return cast(above, dtype) / cast(below, dtype)
