"""A layer's weights for a microkernel: how they are packed, and how a kernel then multiplies by them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from tvm import tirx

from tilery.dsl.filters.quantization import CODE_RANGES, Centre
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.dims import Shape, ceil_div
from tilery.dsl.symbolic.tensors import Expr, Tensor
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Table
from tilery.schedules.common.packing import OperandType, PackWords, rounded
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.microkernel import Microkernel, Operands
from tilery.schedules.cpu.scaling import ChannelGains, ColumnSteps, ScaledColumns
from tilery.schedules.cpu.tile import Sums, Tile
from tilery.schedules.definition import Stage

EachPart: TypeAlias = Callable[[Callable[[Expr], None]], None]
"""Emits the loops that call a function with the number of each part of a panel that a tile multiplies."""


@dataclass(frozen=True)
class ColumnSums(Op, stored_as="column_sums"):
    """The total of each column of some panels, whose values are whole numbers.

    Attributes:
        parted: The leading axes of the taps that are not summed. They cut a panel into *parts*.
    """

    parted: int = 0

    def shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][: 2 + self.parted], shapes[0][-1])

    def dtype(self, *dtypes: str) -> str:
        return "int32"

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (panels,) = inputs
        return tensors.compute(
            shape,
            lambda i: tensors.sum_over(
                panels.shape[2 + self.parted : -1], lambda k: panels[(*i[:-1], *k, i[-1])].astype("int32")
            ),
        )


def packing(
    microkernel: Microkernel, position: int, *to_panels: Op, groups: int = 1, parted: int = 0
) -> tuple[dict[int, tuple[Op, ...]], dict[str, Table]]:
    """A schedule's `packing` and `tables` for the weight at `position`, given the ops that pack it.

    Args:
        parted: The leading axes of the taps along which the kernel may skip some.
    """
    scaling: tuple[Op, ...] = ()
    extras: dict[str, Op] = {}
    if microkernel.operands is Operands.SCALED:
        scaling = (ScaledColumns(groups),)
        extras = {"gains": ChannelGains(groups), "steps": ColumnSteps(groups)}
    elif microkernel.operands is Operands.CODES:
        extras = {"column_sums": ColumnSums(parted)}
    words = (PackWords(microkernel.weights, -2),) if microkernel.depth > 1 else ()
    tables = {name: Table(position, (*to_panels, op)) for name, op in extras.items()}
    return {position: (*to_panels, *scaling, *words)}, tables


class Weights:
    """A kernel's view of the weight and the tables that `packing` made. Construct it outside any loop.

    Attributes:
        panels: The weights, in the microkernel's type.
    """

    def __init__(self, kernel: Kernel, microkernel: Microkernel, layer: Stage | None = None) -> None:
        """`layer` is by default the anchor."""
        layer = layer or kernel.definition.anchor
        assert layer is not None
        self._kernel, self._microkernel, self._layer = kernel, microkernel, layer
        self.panels = kernel.weights_as(microkernel.weights, layer.sources[1])

    def _zero_point(self) -> Expr:
        """The instruction's code for an input of zero. It may differ in sign from the stored codes."""
        kernel, centred = self._kernel, self._kernel.definition.stage_at(self._layer.sources[0])
        while centred and centred.op != Centre():  # it may be padded or upsampled afterwards
            centred = kernel.definition.stage_at(centred.sources[0])
        assert centred is not None
        codes, *given = (kernel.tensors[n] for n in centred.sources)
        shift = CODE_RANGES[self._microkernel.inputs.dtype][0] - CODE_RANGES[codes.dtype][0]
        stored = [kernel.read(z, (tensors.size(0),) * len(z.shape)).astype("int32") for z in given]
        return loops.bind(sum(stored, tensors.constant(shift, "int32")))

    def input_type(self) -> OperandType:
        """The instruction's input type, with a conversion that adds the zero point if it takes codes."""
        inputs = self._microkernel.inputs
        if self._microkernel.operands is not Operands.CODES:
            return inputs
        zero = loops.bind(self._zero_point().astype("float32"))
        return replace(inputs, convert=lambda value: rounded(inputs.dtype, value, zero))

    def gain(self, at: Expr) -> Expr:
        """The factor for one channel of a scaled input. `at` is an offset in (groups, points, channels)."""
        return loops.load(self._kernel.tables["gains"], at)

    def _column(self, table: str, tile: Tile, matrix: Expr, vector: int) -> Expr:
        at = loops.vector(matrix * tile.width + vector * tile.lanes, tile.lanes)
        return loops.load(self._kernel.tables[table], at)

    def sums_of_parts(self, tile: Tile, channels: int, each_part: EachPart) -> Sums:
        """As `sums`, for a tile that skips parts of its panel. The zero point counts in the others alone."""
        if self._microkernel.operands is not Operands.CODES:
            return Sums(tile, channels)
        totals = [self._microkernel.accumulator() for _ in range(ceil_div(channels, tile.lanes))]

        def add(part: Expr) -> None:
            for vector, total in enumerate(totals):
                total.add(self._column("column_sums", tile, part, vector))

        each_part(add)
        less = tirx.Broadcast(0 - self._zero_point(), tile.lanes)
        return Sums(tile, channels, start=lambda vector: totals[vector].total() * less)

    def sums(
        self, tile: Tile, channels: int, matrix: Expr, row_step: Callable[[int], Expr] | None = None
    ) -> Sums:
        """A register tile's accumulators, which correct for any zero point or scales of the operands.

        Args:
            matrix: The number of the panel or, for Winograd, of the panel and the point.
            row_step: For scaled inputs, the value that 1 stands for in each of the tile's rows.
        """
        if self._microkernel.operands is Operands.SCALED:
            assert row_step is not None
            return Sums(tile, channels, steps=(row_step, partial(self._column, "steps", tile, matrix)))
        return self.sums_of_parts(tile, channels, lambda add: add(matrix))
