"""Class numbers as one-hot rows, and what a loss asks of such rows."""

import math
from dataclasses import dataclass

from tilery.dsl.operation import Access, Emit, Move, Op, Part, Pointwise, expect_rank, expect_shape
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


class OneHot(Op, stored_as="OneHot"):
    """Classes, laid out like the second input. One that is out of range gives NaN."""

    def dtype(self, *dtypes: str) -> str:
        return "float32"

    def shape(self, *shapes: Shape) -> Shape:
        classes, y = shapes
        expect_rank(y, 2, "batch, channels, ...")
        expect_shape("the classes", classes, (y[0], *y[2:]))
        return y

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        return emit(Indicators(inputs[1].shape), inputs[0])

    def has_zero_gradient(self, source: int, count: int) -> bool:
        return True


@dataclass(frozen=True)
class Indicators(Move, stored_as="Indicators"):
    target: Shape

    def dtype(self, *dtypes: str) -> str:
        return "float32"

    def shape(self, *shapes: Shape) -> Shape:
        return self.target

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return ((box[0], *box[2:]),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        def element(i: Index) -> Expr:
            chosen = inputs[0][(i[0], *i[2:])].astype("int64")
            return tensors.select(
                tensors.within(chosen, shape[1]), tensors.converted(chosen == i[1], "float32"), math.nan
            )

        return tensors.compute(shape, element)


@dataclass(frozen=True)
class OneHotIgnoring(OneHot, stored_as="OneHotIgnoring"):
    """The ignored class gives a row of zeros, wherever it lies."""

    ignore_index: int

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        return emit(IndicatorsIgnoring(inputs[1].shape, self.ignore_index), inputs[0])


@dataclass(frozen=True)
class IndicatorsIgnoring(Indicators, stored_as="IndicatorsIgnoring"):
    ignore_index: int

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        rows = super().define(shape, *inputs)

        def element(i: Index) -> Expr:
            chosen = inputs[0][(i[0], *i[2:])].astype("int64")
            return tensors.select(chosen == tensors.size(self.ignore_index), 0, rows[i])

        return tensors.compute(shape, element)


@dataclass(frozen=True)
class WithoutClass(Op, stored_as="WithoutClass"):
    """One-hot rows, with those of one class made zero."""

    index: int
    access = Access.POINTWISE
    cheap = True

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (box,)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(
            shape, lambda i: tensors.select(i[1] == tensors.size(self.index), 0, inputs[0][i])
        )


class NegativeZeros(Pointwise, stored_as="NegativeZeros"):
    """1 at each -0. It tests the bits, since a GPU's compiler may take the two zeros for one."""

    cheap = True

    def scalar(self, *values: Expr) -> Expr:
        return tensors.converted(
            tirx.reinterpret("int32", values[0]) == tirx.const(-(2**31), "int32"), "float32"
        )
