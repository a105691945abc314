"""A layer's weight as it lies on a GPU: in floats, in halves at "16bit", or in bytes if it is quantized.

A narrow weight comes with one byte for each *column*, the weights of one output channel. For halves that
is the exponent of a power of two, which brings the column into their range. For bytes it is a zero point.
"""

import enum
from dataclasses import dataclass

from tvm import tirx

from tilery.dsl.filters.reshaping import Identity
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor
from tilery.schedules.arithmetic import Arithmetic
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Table
from tilery.schedules.definition import Definition, Stage
from tilery.schedules.gpu.kernel import Kernel

MANTISSA_BITS, EXPONENT_MASK, EXPONENT_BIAS = 23, 0x7F800000, 127
TOP_EXPONENT = 14
"""The exponent to which a column's largest weight is scaled. At 15, rounding could make it infinite."""


class WeightType(enum.Enum):
    """How a weight is stored. The value is the type of an element."""

    FLOATS = "float32"
    HALVES = "float16"
    BYTES = "uint8"


def weight_type_for(definition: Definition, layer: Stage) -> WeightType:
    """How to store a layer's weight. One that changes from run to run is not worth narrowing."""
    if definition.repacks or layer.arithmetic is Arithmetic.FLOAT32:
        return WeightType.FLOATS
    return WeightType.BYTES if layer.arithmetic.has_whole_weights else WeightType.HALVES


def _power_of_two(exponent: Expr) -> Expr:
    """The float with this biased exponent and a mantissa of 1."""
    return tirx.reinterpret("float32", exponent.astype("int32") << MANTISSA_BITS)


@dataclass(frozen=True)
class _OfColumns(Op, stored_as="gpu_of_columns"):
    """The base of the ops that narrow a weight. `axes` are those that tell its columns apart."""

    axes: tuple[int, ...]
    halves: bool

    def keys(self, weight: Tensor) -> Tensor:
        """Each column's byte, as an int32."""
        others = [axis for axis in range(len(weight.shape)) if axis not in self.axes]

        def term(column: Index, k: Index) -> Expr:
            value = weight[tensors.replaced((*column, *k), [*self.axes, *others], (*column, *k))]
            if not self.halves:
                return -value
            return tirx.reinterpret("float32", tirx.reinterpret("int32", value) & EXPONENT_MASK)

        def key(column: Index) -> Expr:
            if not self.halves:
                return largest[column].astype("int32")
            return tirx.max((tirx.reinterpret("int32", largest[column]) >> MANTISSA_BITS) - TOP_EXPONENT, 1)

        depth = tuple(weight.shape[axis] for axis in others)
        largest = tensors.compute(
            tuple(weight.shape[axis] for axis in self.axes),
            lambda column: tensors.fold(tirx.Max, 0, depth, lambda k: term(column, k)),
        )
        return tensors.compute(largest.shape, key)


class ColumnKeys(_OfColumns, stored_as="gpu_column_keys"):
    """The table of each column's byte: an exponent for halves, or a zero point for bytes."""

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(shapes[0][axis] for axis in self.axes)

    def dtype(self, *dtypes: str) -> str:
        return "uint8"

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        keys = self.keys(inputs[0])
        return tensors.compute(shape, lambda column: keys[column].astype("uint8"))


class NarrowColumns(_OfColumns, stored_as="gpu_narrow_columns"):
    """The weight as halves or bytes, relative to each column's key."""

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def dtype(self, *dtypes: str) -> str:
        return WeightType.HALVES.value if self.halves else WeightType.BYTES.value

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (weight,), keys = inputs, self.keys(inputs[0])

        def element(index: Index) -> Expr:
            key = keys[tuple(index[axis] for axis in self.axes)]
            if self.halves:
                return (weight[index] * _power_of_two(2 * EXPONENT_BIAS - key)).astype("float16")
            return (weight[index].astype("int32") + key).astype("uint8")

        return tensors.compute(shape, element)


@dataclass(frozen=True)
class Weight:
    """A layer's weight: the input at `position`, which `ops` rearrange to `shape`.

    `axes` are those of that shape which tell its columns apart.
    """

    position: int
    ops: tuple[Op, ...]
    shape: Shape
    axes: tuple[int, ...]
    type: WeightType

    @staticmethod
    def packed(
        definition: Definition, ops: tuple[Op, ...], axes: tuple[int, ...], type_: WeightType
    ) -> "Weight":
        """The anchor's weight, rearranged by `ops`. Negative `axes` count from the last."""
        shape = definition.shape_at(definition.weight)
        for op in ops:
            shape = op.shape(shape)
        return Weight(definition.weight, ops, shape, tuple(axis % len(shape) for axis in axes), type_)

    @staticmethod
    def unmoved(definition: Definition, layer: Stage) -> "Weight":
        """The weight of a convolution or a dense layer, in the graph's layout."""
        position = layer.sources[1]
        return Weight(
            position, (Identity(),), definition.shape_at(position), (0,), weight_type_for(definition, layer)
        )

    @property
    def packing(self) -> dict[int, tuple[Op, ...]]:
        if self.type is WeightType.FLOATS:
            return {self.position: self.ops}
        return {self.position: (*self.ops, NarrowColumns(self.axes, self.type is WeightType.HALVES))}

    @property
    def tables(self) -> dict[str, Table]:
        table = Table(self.position, (*self.ops, ColumnKeys(self.axes, self.type is WeightType.HALVES)))
        return {} if self.type is WeightType.FLOATS else {self._table: table}

    @property
    def note(self) -> str:
        """The suffix of a schedule's description that names its type."""
        return "" if self.type is WeightType.FLOATS else f", weights in {self.type.name.lower()}"

    @property
    def _table(self) -> str:
        return f"columns{self.position}"

    def _key(self, kernel: Kernel, column: Index) -> Expr:
        at = tensors.ravel(column, [self.shape[axis] for axis in self.axes])
        return loops.load(kernel.tables[self._table], at)

    def operand(self, kernel: Kernel, index: Index) -> Expr:
        """An element to multiply by. Halves stay as they are, and sums of them must then be `scaled`."""
        stored = loops.load(kernel.packed[self.position], tensors.ravel(index, self.shape))
        if self.type is not WeightType.BYTES:
            return stored
        zero = self._key(kernel, tuple(index[axis] for axis in self.axes))
        return stored.astype("float32") - zero.astype("float32")

    def scaled(self, kernel: Kernel, column: Index, total: Expr) -> Expr:
        return total * _power_of_two(self._key(kernel, column)) if self.type is WeightType.HALVES else total

    def value(self, kernel: Kernel, index: Index) -> Expr:
        """An element as the float that it stands for."""
        column = tuple(index[axis] for axis in self.axes)
        return self.scaled(kernel, column, self.operand(kernel, index).astype("float32"))

    def stand_in(self, kernel: Kernel) -> None:
        """Have the definition read an `unmoved` weight in place of its input."""
        kernel.read_as(kernel.tensors[self.position].te.op, lambda index: self.value(kernel, index))
