"""Winograd's input and output transforms, and where each cell lies in the image.

A *cell* is what the literature calls a tile, a word that here means the register tile. It is a small
block of outputs. The input transform turns the pixels under it into values at a square of *points*.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.dims import Shape, ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.layer import Layer, Plane
from tilery.schedules.common.loops import Buffer
from tilery.schedules.cpu.image import Image, Read
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.winograd.polyphase import Form, phases
from tilery.schedules.cpu.winograd.transforms import transform_data, transform_result

SKEW = 16
"""Values between the points of the scratch, so that a power of two does not put them in one cache set."""


@dataclass(frozen=True)
class Place:
    """A cell's image and group, its first output pixel, and its first input pixel."""

    n: Expr
    group: Expr
    output: list[Expr]
    input: list[Expr]


@dataclass(frozen=True)
class Points:
    """Where one cell lies in scratch: from `start`, with its points `step` apart."""

    buffer: Buffer
    start: Expr
    step: int

    def at(self, point: Expr, channel: Expr) -> Expr:
        return point * self.step + self.start + channel


@dataclass(frozen=True)
class Cells:
    """A layer in one form, cut into cells that are transformed to `side` points on each axis."""

    layer: Layer
    form: Form
    side: int

    @functools.cached_property
    def sides(self) -> list[int]:
        return [self.side if axis.taps > 1 else 1 for axis in self.form]

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The outputs of one phase in a cell."""
        return [side - axis.taps + 1 for side, axis in zip(self.sides, self.form, strict=True)]

    @functools.cached_property
    def spans(self) -> list[int]:
        """The output pixels that a cell covers, with those that it is interleaved with."""
        return [m * axis.outputs * axis.lattices for m, axis in zip(self.sizes, self.form, strict=True)]

    @functools.cached_property
    def grid(self) -> Shape:
        axes = zip(self.layer.size, self.spans, self.form, strict=True)
        return (self.layer.batch, *(ceil_div(size, span) * axis.lattices for size, span, axis in axes))

    @property
    def points(self) -> int:
        return math.prod(self.sides)

    @property
    def depth(self) -> int:
        """The input channels of all phases and planes."""
        return phases(self.form)[0] * self.layer.planes * self.layer.depth

    def locate(self, cell: Expr, group: Expr = 0) -> Place:
        n, *at = tensors.unravel(cell, self.grid)
        outputs, inputs = [], []
        for i, axis, m, span in zip(at, self.form, self.sizes, self.spans, strict=True):
            block, lattice = tensors.divide(i, axis.lattices)
            outputs.append(loops.bind(block * span + lattice, "output"))
            first = block * (m * axis.stride * axis.spacing) + lattice - tensors.size(axis.before)
            inputs.append(loops.bind(first, "input"))
        return Place(loops.bind(n, "n"), group, outputs, inputs)

    def transform_input(self, kernel: Kernel, place: Place, data: Points) -> None:
        (down, along), depth, lanes = self.form, self.layer.depth, kernel.machine.lanes
        (height, width), image = self.sides, Image(kernel, self.layer)
        steps = [axis.stride * axis.spacing for axis in self.form]

        def anywhere(plane: Plane, channel: Expr, *at: Expr) -> Expr:
            # Of the last pair of doubled pixels, only the first is there: it is the padding.
            y, x = (
                tirx.min(i, tensors.size(size + 1 - axis.before)) if axis.doubled else i
                for i, size, axis in zip(at, self.layer.size, self.form, strict=True)
            )
            return image.anywhere(plane, channel, y, x)

        def each_phase(body: Callable[[Expr, Callable[[Expr, Expr, Expr], Expr]], None]) -> None:
            with (
                loops.serial(down.inputs, "phase_y") as py,
                loops.serial(along.inputs, "phase_x") as px,
                loops.serial(self.layer.planes, "kz") as kz,
            ):
                plane = self.layer.plane(place.n, kz)
                top, left = (
                    loops.bind(first + axis.offset(phase) * axis.spacing, "corner")
                    for first, axis, phase in zip(place.input, self.form, (py, px), strict=True)
                )

                def run(read: Read) -> None:
                    body(
                        ((py * along.inputs + px) * self.layer.planes + kz) * depth,
                        lambda y, x, c: read(
                            plane, place.group * depth + c, top + y * steps[0], left + x * steps[1]
                        ),
                    )

                box = (height - 1) * steps[0] + 1, (width - 1) * steps[1] + 1
                loops.branch(
                    image.is_interior(plane, top, left, *box),
                    partial(run, image.interior),
                    partial(run, anywhere),
                )

        def transform(count: int, first: Expr, value: Callable[[Expr, Expr, Expr], Expr]) -> None:
            # A last vector overlaps the one before it, which is faster than a short one.
            wide = min(count, lanes)
            with loops.serial(ceil_div(count, wide), "vector") as vector:
                start = vector * wide if count % wide == 0 else tirx.min(vector * wide, count - wide)
                half = loops.allocate(self.points * lanes, "half")
                with loops.serial(width, "x") as x, loops.lanes(wide) as lane:
                    column = [loops.bind(value(y, x, start + lane)) for y in range(height)]
                    for y, result in enumerate(transform_data(column)):
                        loops.store(half, (x + y * width) * lanes + lane, result)
                with loops.serial(height, "y") as y, loops.lanes(wide) as lane:
                    row = [loops.bind(loops.load(half, (y * width + x) * lanes + lane)) for x in range(width)]
                    for x, result in enumerate(transform_data(row)):
                        loops.store(data.buffer, data.at(y * width + x, first + start + lane), result)

        if not self.gathers(lanes):
            each_phase(partial(transform, depth))
            return
        gathered = Points(loops.allocate(self.points * self.depth, "gathered"), 0, self.depth)

        def gather(first: Expr, value: Callable[[Expr, Expr, Expr], Expr]) -> None:
            with loops.serial(height, "y") as y, loops.serial(width, "x") as x:
                for channel in range(depth):
                    loops.store(
                        gathered.buffer, gathered.at(y * width + x, first + channel), value(y, x, channel)
                    )

        each_phase(gather)
        transform(self.depth, 0, lambda y, x, c: loops.load(gathered.buffer, gathered.at(y * width + x, c)))

    def gathers(self, lanes: int) -> bool:
        """Whether phases are copied side by side first, since each alone would leave most lanes empty."""
        return self.layer.depth <= lanes // 2 and self.depth > self.layer.depth

    def finish_phase(
        self, kernel: Kernel, place: Place, products: Points, phase: Expr, first_channel: Expr, channels: int
    ) -> None:
        """Transform back some channels of one output phase, and store them."""
        lanes = kernel.machine.lanes

        def finish(start: Expr, count: int) -> None:
            def store_row(y: Expr, row: Buffer) -> None:
                self._store_row(kernel, place, phase, y, first_channel + start, count, Points(row, 0, lanes))

            self._transform_back(lanes, products, start, store_row)

        loops.in_vectors(channels, lanes, finish)

    def finish_all_phases(self, kernel: Kernel, place: Place, products: Points) -> None:
        """The same for a panel that holds every channel of every phase."""
        lanes, channels, (height, width) = kernel.machine.lanes, self.layer.channels, self.sizes
        outputs = phases(self.form)[1]
        pitch = -(-outputs * channels // lanes) * lanes
        pixels = loops.allocate(height * width * pitch, "pixels")
        with loops.serial(pitch // lanes, "vector") as vector:

            def keep_row(y: Expr, row: Buffer) -> None:
                with loops.unrolled(width, "x") as x, loops.lanes(lanes) as lane:
                    at = (y * width + x) * pitch + vector * lanes + lane
                    loops.store(pixels, at, loops.load(row, x * lanes + lane))

            self._transform_back(lanes, products, vector * lanes, keep_row)
        with loops.serial(height, "y") as y, loops.serial(outputs, "phase") as phase:
            row = Points(pixels, y * width * pitch + phase * channels, pitch)
            self._store_row(kernel, place, phase, y, 0, channels, row)

    def _transform_back(
        self, lanes: int, products: Points, start: Expr, use_row: Callable[[Expr, Buffer], None]
    ) -> None:
        """Transform one whole vector, and hand over each row of outputs."""
        (height, width), (rows, columns) = self.sides, self.sizes
        half = loops.allocate(rows * width * lanes, "half")
        with loops.serial(width, "x") as x, loops.lanes(lanes) as lane:
            at = [products.at(x + y * width, start + lane) for y in range(height)]
            column = [loops.bind(loops.load(products.buffer, i)) for i in at]
            for y, value in enumerate(transform_result(rows, column)):
                loops.store(half, (x + y * width) * lanes + lane, value)
        with loops.serial(rows, "y") as y:
            done = loops.allocate(columns * lanes, "done")
            with loops.lanes(lanes) as lane:
                row = [loops.bind(loops.load(half, (y * width + x) * lanes + lane)) for x in range(width)]
                for x, value in enumerate(transform_result(columns, row)):
                    loops.store(done, lane + x * lanes, value)
            use_row(y, done)

    def _store_row(
        self, kernel: Kernel, place: Place, phase: Expr, y: Expr, channel: Expr, count: int, row: Points
    ) -> None:
        """Store the pixels of one row that lie inside the output."""
        within = tensors.unravel(phase, [axis.outputs for axis in self.form])
        channel = place.group * self.layer.channels + channel

        def position(number: int, step: Expr) -> tuple[Expr, Expr]:
            axis, size = self.form[number], self.layer.size[number]
            at = place.output[number] + (step * axis.outputs + within[number]) * axis.lattices
            return at, size % self.spans[number] == 0 or tirx.LT(at, tensors.size(size))

        top, is_inside = position(0, y)

        def store() -> None:
            with loops.unrolled(self.sizes[1], "x") as x:
                left, is_inside = position(1, x)

                def write() -> None:
                    with loops.lanes(count) as lane:
                        value = loops.load(row.buffer, row.at(x, lane))
                        kernel.finish(self.layer.output_index(place.n, channel + lane, top, left), value)

                loops.branch(is_inside, write)

        loops.branch(is_inside, store)
