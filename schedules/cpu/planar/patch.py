"""The patch of one channel that a block of outputs reads, laid out so that every tap is a plain offset.

It is a polyphase decomposition: a stride splits the pixels into *phases*, in each of which neighbouring
outputs read neighbouring inputs. Outputs are numbered with a phase's own row pitch, and such a number is a
*place*. A vector of places runs on from one row into the next, and its lanes between two rows hold sums that
nothing reads.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tilery.dsl.filters.window import Window
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined
from tilery.schedules.common.layer import Slide
from tilery.schedules.common.loops import Buffer, Span
from tilery.schedules.cpu.blocking import block_of, even_block, skewed
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.definition import Definition

USUAL_SIDE = {1: 512, 2: 24, 3: 12}
"""By the number of spatial axes, what an input's open size is taken to be. Guessing low loses less."""
OPEN_ROW, OPEN_COLUMN = 128, 16
"""The most outputs in a block along an open last axis, and along an open middle one."""
NEAR_VALUES = 4096
"""The values in a patch that stays in L1."""
TASK_PIXELS = 16384
"""The pixels in a task of small planes. It takes several, so that it pads its patch only once."""
UNROLLED = 7
"""The most taps of a row that are unrolled."""


def require_planes(definition: Definition) -> None:
    """Decline unless the anchor reads stored NCHW floats, and its result is stored as NCHW too."""
    assert definition.anchor is not None
    source, output = definition.anchor.sources[0], definition.output
    if definition.stage_at(source) or definition.inputs[source].encoding != "float32":
        raise Declined("its input is not stored as float32")
    is_permuted = definition.permutations_between(definition.heavy[-1], definition.results[0])
    if is_permuted or not (definition.inputs[source].is_row_major and output.is_row_major):
        raise Declined("its input or its result is not NCHW")


def _period(slide: Slide) -> int:
    """The number of taps after which the same phase comes again."""
    return slide.stride // math.gcd(slide.stride, slide.dilation)


def phases_of(slide: Slide) -> int:
    """The number of phases that a window's taps read."""
    return min(slide.kernel, _period(slide))


def _halo(slide: Slide) -> int:
    """The extra inputs of one phase that a block of outputs reads."""
    return (slide.span - 1) // slide.stride


def usual_sizes(window: Window, sizes: Shape) -> list[int]:
    """The spatial `sizes` of a result, with a guess for each that is open."""
    side = USUAL_SIDE[min(len(sizes), 3)]
    return [dims.typical(size, ceil_div(side, s)) for size, s in zip(sizes, window.stride, strict=True)]


def near_values(sizes: Shape) -> int:
    """The most values in a patch for these spatial sizes.

    Open rows get more, since they seldom fill theirs.
    """
    return NEAR_VALUES * (4 if len(sizes) > 1 and not isinstance(sizes[-1], int) else 1)


def useful_share(window: Window, sizes: Sequence[int], lanes: int) -> float:
    """The share of the lanes that hold outputs, in a channel of these sizes."""
    halos = [(span - 1) // stride for span, stride in zip(window.span, window.stride, strict=True)]
    last = 0
    for size, halo in zip(sizes, halos, strict=True):
        last = last * (size + halo) + size - 1
    return math.prod(sizes) / (ceil_div(last + 1, lanes) * lanes)


@dataclass(frozen=True)
class Patch:
    """The size of a block of outputs, and the layout of the scratch that holds one channel of its input.

    Attributes:
        slides: One for each spatial axis. If each output reads just its own pixel, one for them all.
        block: The most outputs along each.
    """

    slides: tuple[Slide, ...]
    block: tuple[int, ...]
    lanes: int

    @staticmethod
    def of(slides: Sequence[Slide], values: int, lanes: int) -> "Patch":
        """The patch with about that many `values` in all its phases. Whole rows are preferred."""
        if all((s.kernel, s.stride, s.before, s.size) == (1, 1, 0, s.source) for s in slides):
            pixels = dims.volume(tuple(slide.size for slide in slides))
            slides = [Slide(source=pixels, size=pixels)]
        room, block = values // math.prod(map(phases_of, slides)), list[int]()
        for axis, slide in reversed(list(enumerate(slides))):
            halo = _halo(slide)
            most = max(room // math.prod(1 + 2 * _halo(s) for s in slides[:axis]) - halo, halo, 1)
            if axis and not isinstance(slide.size, int):
                most = min(most, OPEN_COLUMN if block else OPEN_ROW)
            own = even_block(slide.size, most) if block else block_of(slide.size, most, lanes)
            block.insert(0, min(own, dims.typical(slide.size, own)))
            room //= block[0] + halo
        return Patch(tuple(slides), tuple(block), lanes)

    @property
    def counts(self) -> list[dims.Size]:
        """The number of blocks along each axis."""
        return [ceil_div(slide.size, most) for slide, most in zip(self.slides, self.block, strict=True)]

    def planes_in_task(self, total: dims.Size, pixels: int, threads: int) -> int:
        """How many of `total` planes, which usually have that many outputs, one task takes."""
        share = ceil_div(dims.typical(total), threads)
        return even_block(total, min(TASK_PIXELS // min(math.prod(self.block), pixels), share))

    @property
    def phase_size(self) -> int:
        """The scratch for one phase. It has room for a last vector that starts at the last value."""
        values = math.prod(most + _halo(slide) for slide, most in zip(self.slides, self.block, strict=True))
        return skewed((ceil_div(values, self.lanes) + 1) * self.lanes)

    @property
    def size(self) -> int:
        return math.prod(map(phases_of, self.slides)) * self.phase_size

    def __str__(self) -> str:
        return f"block {'×'.join(map(str, self.block))}"


class Block:
    """One task's outputs. Construct it inside the parallel loop.

    Attributes:
        steps: The distance in a phase between neighbours along each axis.
        length: The places from the first output to the last.
    """

    def __init__(self, kernel: Kernel, patch: Patch, numbers: Index) -> None:
        self.kernel, self.patch, slides = kernel, patch, patch.slides
        self.spans = list(map(Span.of, numbers, patch.block, (slide.size for slide in slides)))
        self.steps: list[int | Expr] = [1]
        for slide, span in zip(slides[:0:-1], self.spans[:0:-1], strict=True):
            step = self.steps[0] * (
                (span.block if isinstance(slide.size, int) else span.count) + _halo(slide)
            )
            self.steps.insert(0, step if isinstance(step, int) else loops.bind(step, "step"))
        self.length = (
            sum((span.count - 1) * step for span, step in zip(self.spans, self.steps, strict=True)) + 1
        )
        self._inside = [
            [self._part_inside(slide, span, phase) for phase in range(phases_of(slide))]
            for slide, span in zip(slides, self.spans, strict=True)
        ]

    @staticmethod
    def _part_inside(slide: Slide, span: Span, phase: int) -> tuple[Span, Expr]:
        """The places of a phase that hold inputs and not padding, and the input at the first of them."""
        last_tap = phase + (slide.kernel - 1 - phase) // _period(slide) * _period(slide)
        count = span.count + last_tap * slide.dilation // slide.stride
        offset = phase * slide.dilation % slide.stride - slide.before
        ends = ceil_div(-offset, slide.stride), ceil_div(slide.source - offset, slide.stride)
        if dims.below(slide.size, span.block + 1) and (known := dims.fixed(ends)):
            first, end = (min(max(at, 0), count) for at in known)
            return Span(tensors.size(first), end - first), tensors.size(first * slide.stride + offset)
        if slide.is_inside and slide.kernel == 1 and slide.before == 0:
            return Span(tensors.size(0), span.count, span.block, span.total), span.start * slide.stride
        first, end = (
            loops.bind(tensors.clamp(tensors.size(at) - span.start, count + 1), "end") for at in ends
        )
        return Span(first, end - first), (span.start + first) * slide.stride + tensors.size(offset)

    def pad(self, buffer: Buffer, channels: int, value: float) -> None:
        """Fill the patches of `channels` channels with the padding's value.

        Once in a task is enough, since `stage` writes only the inputs.
        """
        if not all(slide.is_inside for slide in self.patch.slides):
            size, lanes = self.patch.phase_size, self.patch.lanes
            with (
                loops.serial(channels * self.patch.size // size, "phase") as phase,
                loops.serial(loops.blocks_in(self.length + self.reach(0), lanes), "vector") as number,
                loops.lanes(lanes) as lane,
            ):
                loops.store(buffer, phase * size + number * lanes + lane, tensors.constant(value))

    def stage(self, buffer: Buffer, start: Expr, image: Expr, channel: Expr) -> None:
        """Copy one channel of the anchor's input into `buffer` from `start` on, split into its phases."""
        x, slides = self.kernel.operands[self.kernel.source(0).te.op], self.patch.slides
        sizes = (*x.storage.shape[:2], *(slide.source for slide in slides))
        for number, parts in enumerate(itertools.product(*self._inside)):
            *outer, (columns, left) = parts
            if any(isinstance(part.count, int) and not part.count for part, _ in parts):
                continue
            with _each_row([part for part, _ in outer]) as row:
                at = [first + i * s.stride for (_, first), i, s in zip(outer, row, slides, strict=False)]
                places = [part.start + i for (part, _), i in zip(parts, (*row, 0), strict=True)]
                source = loops.bind(tensors.ravel((image, channel, *at, left), sizes), "source")
                target = loops.bind(start + number * self.patch.phase_size + self._place(places), "target")
                self._copy_row(x.buffer, source, buffer, target, columns)

    def _copy_row(self, x: Buffer, source: Expr, buffer: Buffer, target: Expr, columns: Span) -> None:
        stride = self.patch.slides[-1].stride

        def copy(offset: Expr, count: int) -> None:
            value = _strided_load(x, source + offset * stride, stride, count)
            loops.store(buffer, loops.vector(target + offset, count) if count > 1 else target + offset, value)

        _in_overlapping_vectors(columns, self.patch.lanes, copy)

    def _place(self, index: Sequence[Expr]) -> Expr:
        return sum((i * step for i, step in zip(index, self.steps, strict=True)), tensors.size(0))

    def phase_step(self, axis: int) -> int:
        """The distance between two phases of an axis."""
        return math.prod(map(phases_of, self.patch.slides[axis + 1 :])) * self.patch.phase_size

    def reach(self, axis: int) -> int | Expr:
        """How far beyond an output's place its taps lie along the axes from this one on, within a phase."""
        later = zip(self.patch.slides[axis:], self.steps[axis:], strict=True)
        return sum(_halo(slide) * step for slide, step in later)

    def offset(self, axis: int, tap: Expr) -> Expr:
        """The distance from an output's place to what it reads at one tap along one axis."""
        slide = self.patch.slides[axis]
        phase = tensors.divide(tap, _period(slide))[1]
        shift = tensors.divide(tap * slide.dilation, slide.stride)[0]
        return phase * self.phase_step(axis) + shift * self.steps[axis]

    @contextmanager
    def each_tap(self) -> Iterator[tuple[Expr, Expr]]:
        """Loops over the window, which yield a tap's number and its offset in the patch."""
        *outer, last = kernels = [slide.kernel for slide in self.patch.slides]
        loop = loops.unrolled if 1 < last <= UNROLLED else loops.serial
        with loops.nest(outer) as taps, loop(last, "tap") as tap:
            offsets = map(self.offset, itertools.count(), (*taps, tap))
            yield tensors.ravel((*taps, tap), kernels), sum(offsets, tensors.size(0))

    def finish(self, image: Expr, channel: Expr, total: Callable[[Expr], Expr]) -> None:
        """Store one channel of the result, given the `total` at each place."""
        (*outer, columns), sizes = self.spans, self.kernel.output.storage.shape[2:]
        with _each_row(outer) as row:
            start = loops.bind(self._place((*row, 0)), "start")

            def write(first: Expr, count: int) -> None:
                with loops.lanes(count) as lane:
                    at = tuple(
                        span.start + i for span, i in zip(self.spans, (*row, first + lane), strict=True)
                    )
                    at = at if len(at) == len(sizes) else tensors.unravel(at[0], sizes)
                    self.kernel.finish((image, channel, *at), total(start + first + lane))

            (Span.in_vectors if self._may_run_in_place else _in_overlapping_vectors)(
                columns, self.patch.lanes, write
            )

    @property
    def _may_run_in_place(self) -> bool:
        """Whether the result may overwrite an operand of the epilogue, so that none may be stored twice."""
        definition = self.kernel.definition
        assert definition.anchor is not None
        others = (x for n, x in enumerate(definition.inputs) if n != definition.anchor.sources[0])
        return any(x.shape == definition.output.shape for x in others)


def _in_overlapping_vectors(span: Span, lanes: int, body: Callable[[Expr, int], None]) -> None:
    """As `Span.in_vectors`, but the last vector of an open length is moved back over the one before it."""
    if isinstance(span.count, int) or (isinstance(span.total, int) and not span.block % lanes):
        span.in_vectors(lanes, body)
        return

    def run() -> None:
        with loops.serial(loops.blocks_in(span.count, lanes), "vector") as number:
            body(loops.bind(tirx.min(number * lanes, span.count - lanes), "first"), lanes)

    narrower = lanes // 2 if lanes > loops.SHORT_VECTOR else 1
    loops.branch(
        lanes == 1 or span.count >= lanes, run, partial(_in_overlapping_vectors, span, narrower, body)
    )


@contextmanager
def _each_row(spans: Sequence[Span]) -> Iterator[Index]:
    with ExitStack() as nest:
        yield tuple(nest.enter_context(loops.serial(span.count, "row")) for span in spans)


def _strided_load(buffer: Buffer, start: Expr, stride: int, count: int) -> Expr:
    """`count` values that lie `stride` apart, from whole vectors. Nothing beyond the last is loaded."""
    if count == 1 or stride == 1:
        return loops.load(buffer, loops.vector(start, count) if count > 1 else start)
    firsts, picks = loops.strided_shuffle(stride, count)
    vectors = [loops.bind(loops.load(buffer, loops.vector(start + first, count))) for first in firsts]
    return tirx.Shuffle(vectors, picks)
