"""The patch of input under a block of outputs, for a few vectors of groups."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from tvm import tirx

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import LINE_BYTES, Declined
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer, Plane
from tilery.schedules.common.loops import Buffer, Span
from tilery.schedules.cpu.blocking import block_of, even_block
from tilery.schedules.cpu.image import Image, each_live_plane
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.transposed import halo, phase_origin, phase_tap
from tilery.schedules.machine import FLOAT_BYTES, Machine

LONGEST_RUN = 7
"""The most taps of a row whose weights are kept in registers."""
WIDEST_BLOCK = 128
"""The most columns of outputs in a block."""
TALLEST_BLOCK = 64
"""The most rows of outputs in a block."""
ENOUGH_ROWS = 16
"""A block has at least twice its window's height in rows, or this many, so that it is not mostly halo."""
WIDEST_GROUP = 4
"""The most output channels in a group of several inputs. More are better served by a register tile."""
LONGEST_STRIP = 8
"""The most outputs in a strip by default. So many independent sums hide the latency of a multiply-add."""


def pick_strip(knobs: Knobs, width: dims.Size, spare_registers: int) -> int:
    """The outputs in a strip, whose sums are held in registers. Strips divide a row's `width` evenly."""
    options = [even_block(width, most) for most in (2, 4, 6, 8, 12)]
    return knobs.pick("strip", even_block(width, min(spare_registers, LONGEST_STRIP)), options)


def require_thin(layer: Layer, machine: Machine, insists: bool) -> None:
    """Decline unless a group has too few output channels to fill the lanes of a register tile."""
    is_thin = layer.groups > layer.channels and layer.channels <= machine.lanes // 2
    # A group of several inputs is gathered into the patch, which only a window's many uses repay.
    repays = (
        layer.channels <= WIDEST_GROUP and layer.planes * layer.taps > 1 and 2 * layer.groups > machine.lanes
    )
    if not is_thin or not (insists or layer.depth == 1 or repays):
        raise Declined("its groups are wide enough for register tiles")


def groups_per_task(layer: Layer, machine: Machine) -> int:
    """The groups that fill a cache line, so that no two tasks read or write the same line."""
    return min(
        max(LINE_BYTES // FLOAT_BYTES, machine.lanes), ceil_div(layer.groups, machine.lanes) * machine.lanes
    )


@dataclass(frozen=True)
class Patch:
    """The scratch for a block's input, laid out as (planes, channels of a group, rows, columns, groups).

    Attributes:
        block: The rows and columns of outputs. For a transposed layer, those of each phase.
        groups: How many it has room for, in whole vectors.
    """

    layer: Layer
    block: tuple[int, int]
    groups: int

    @staticmethod
    def choose(layer: Layer, groups: int, strip: int, budget: int) -> "Patch":
        """The largest patch within a budget of bytes, or a larger one if that would be mostly halo."""
        height, width = Patch(layer, (1, 1), groups).grid
        columns = block_of(width, WIDEST_BLOCK if isinstance(width, int) else 4 * strip, strip)
        least = min(2 * layer.window.span[0], ENOUGH_ROWS)
        fitting = (
            r
            for r in range(least, TALLEST_BLOCK + 1)
            if Patch(layer, (r, columns), groups).size * FLOAT_BYTES <= budget
        )
        return Patch(layer, (even_block(height, max(fitting, default=least)), columns), groups)

    @property
    def phases(self) -> tuple[int, ...]:
        """The number of output phases along each axis: the stride of a transposed layer, and otherwise 1."""
        return self.layer.window.stride if self.layer.is_transposed else (1, 1)

    @property
    def step(self) -> tuple[int, ...]:
        """The distance in the input from one output of a phase to the next."""
        return (1, 1) if self.layer.is_transposed else self.layer.window.stride

    @property
    def grid(self) -> Shape:
        """The number of outputs in one phase, along each axis."""
        return tuple(map(ceil_div, self.layer.size, self.phases))

    def _reach(self, axis: int, outputs: Expr) -> Expr:
        """The number of inputs that so many outputs read along an axis."""
        if self.layer.is_transposed:
            return outputs + halo(self.layer.tiled[axis])
        return (outputs - 1) * self.step[axis] + self.layer.window.span[axis]

    @cached_property
    def room(self) -> tuple[int, int]:
        """The rows and columns of input that it holds."""
        return self._reach(0, self.block[0]), self._reach(1, self.block[1])

    @property
    def size(self) -> int:
        return self.layer.planes * self.layer.depth * self.room[0] * self.room[1] * self.groups

    @property
    def run(self) -> int:
        """The number of taps in a row that are unrolled together, and share their loads."""
        width = self.layer.window.kernel[1]
        return 1 if self.layer.is_transposed else max(n for n in range(1, LONGEST_RUN + 1) if width % n == 0)

    def offset(self, kz: Expr, channel: Expr, y: Expr, x: Expr) -> Expr:
        return (((kz * self.layer.depth + channel) * self.room[0] + y) * self.room[1] + x) * self.groups

    def tap(self, axis: int, phase: Expr, tap: Expr) -> tuple[Expr, Expr]:
        """Where a tap reads, counted from the output's first input, and whether the phase has that tap."""
        slide = self.layer.tiled[axis]
        return phase_tap(slide, phase, tap) if slide.is_transposed else (tap * slide.dilation, True)

    def at(self, buffer: Buffer, n: Expr, band: Expr, column: Expr) -> "PlacedPatch":
        """The patch in `buffer` under the block at row `band` and `column` of the output plane `n`."""
        rows, columns = map(Span.of, (band, column), self.block, self.grid)
        origins = (
            phase_origin(slide) if slide.is_transposed else -slide.before for slide in self.layer.tiled
        )
        top, left = (
            loops.bind(span.start * step + tensors.size(origin), "corner")
            for span, step, origin in zip((rows, columns), self.step, origins, strict=True)
        )
        end = tirx.min(tensors.size(self._reach(0, rows.count)), tensors.size(self.layer.source[0]) - top)
        first = loops.bind(tirx.max(-top, 0), "first")
        return PlacedPatch(
            self, buffer, n, rows, columns, top, left, first, loops.bind(tirx.max(end - first, 0), "live")
        )

    @property
    def blocks(self) -> list[dims.Size]:
        """The number of blocks along the planes, the rows and the columns."""
        return [self.layer.batch, *map(ceil_div, self.grid, self.block)]


@dataclass(frozen=True)
class PlacedPatch:
    """A patch under one block. Only its `live_rows` rows from `first_row` on lie inside the input.

    The others are never written or read.
    """

    patch: Patch
    buffer: Buffer
    n: Expr
    rows: Span
    columns: Span
    top: Expr
    left: Expr
    first_row: Expr
    live_rows: Expr

    def stage(self, kernel: Kernel, groups: Span) -> None:
        """Copy the input under the block, for these groups."""
        patch, layer = self.patch, self.patch.layer
        image = Image(kernel, layer)

        def copy_plane(kz: Expr, plane: Plane) -> None:
            with loops.serial(self.live_rows, "y") as step, loops.serial(layer.depth, "channel") as channel:
                y = self.first_row + step
                row = loops.bind(patch.offset(kz, channel, y, 0), "row")

                def copy(x: Expr, read: Callable[[Expr], Expr]) -> None:
                    groups.each_lane(
                        kernel.machine.lanes,
                        lambda g: loops.store(
                            self.buffer,
                            row + x * patch.groups + g,
                            read((groups.start + g) * layer.depth + channel),
                        ),
                    )

                image.each_in_row(plane, self.top + y, self.left, patch.room[1], copy)

        each_live_plane(layer, self.n, copy_plane)

    def has_row(self, y: Expr) -> Expr:
        return tensors.within(y - self.first_row, self.live_rows)
