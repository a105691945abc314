"""What an import has made so far: a node or a known value for each ONNX name."""

from typing import Any

import numpy as np

from tilery.dsl import formats
from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.indexing import Expand
from tilery.dsl.filters.logic import cast
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.sizes import Sizes
from tilery.dsl.nodes import ConstantNode, ImageNode, InputNode
from tilery.dsl.onnx.known import Known, Ratio, each
from tilery.dsl.operation import Pointwise
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Dim, Shape, Size


def computed_type(dtype: np.dtype[Any]) -> str:
    """The type in which Tilery computes what ONNX holds as `dtype`."""
    name = "float32" if dtype == np.float16 else dtype.name
    if name not in formats.DTYPES:
        raise UnsupportedError(
            f"tensors of {name} are not supported, only float16, bfloat16, {', '.join(formats.DTYPES)}"
        )
    return name


class Scope:
    """The state of one import.

    Attributes:
        varying: The names whose values depend on what is in the inputs, and not just on their shapes.
        halves: The names that ONNX holds as float16.
        bfloat16s: Likewise for bfloat16. Their nodes are float32.
        only_cast_to_float: The names whose readers are all such casts.
        constants: Scales and zero points, by their types, shapes and bytes.
        conditions: What the import has assumed about sizes that `compile` could override.
    """

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.values: dict[str, ImageNode | Known] = {}
        self.nodes: dict[str, ImageNode] = {}
        self.varying: set[str] = set()
        self.halves: set[str] = set()
        self.bfloat16s: set[str] = set()
        self.only_cast_to_float: set[str] = set()
        self.constants: dict[tuple[object, ...], ConstantNode] = {}
        self.conditions: dict[tuple[Size, Size], str] = {}
        self.folded_bytes = 0
        self._shapes: dict[ImageNode, Shape] = {}

    def node(self, name: str) -> ImageNode:
        """The value as a node. A known one becomes a node when a filter first reads it."""
        value = self.values[name]
        if isinstance(value, ImageNode):
            return value
        if name not in self.nodes:
            self.nodes[name] = _node_of(value)
        return self.nodes[name]

    def pinned(self, value: Known, user: str) -> np.ndarray:
        """The value at the input sizes that the file declares, which can then not be overridden."""

        def number(item: Any) -> Any:
            if isinstance(item, Ratio):
                item = item if item.rounded is None else item.as_float32()
                return number(item.above) / number(item.below)
            if not isinstance(item, Dim):
                return item
            size = declared(item)
            if isinstance(size, Dim):
                raise UnsupportedError(f"needs a fixed number, and got {size}, which depends on an open size")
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
                self._shapes[last] = tuple(map(dims.abridged, self._open_shape(last)))
        return self._shapes[node]

    def _open_shape(self, node: ImageNode) -> Shape:
        if node.filter is None:
            return tuple(map(Dim.of, node.axes)) if isinstance(node, InputNode) else node.shape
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
        return ConstantNode(formats.frozen_array(value.array, dtype))
    ratios = [Ratio.of(item) for item in value.array.flat]
    above = apply(Sizes(tuple(ratio.above for ratio in ratios), value.array.shape))
    if dtype != "float32":
        return above if dtype == "int64" else cast(above, dtype)
    below = apply(Sizes(tuple(ratio.below for ratio in ratios), value.array.shape))
    return cast(above, dtype) / cast(below, dtype)
