"""Staging slabs of a product's factors in threadgroup memory, through the ops fused before the product.

A *slab* is a tile's rows of the left factor, or its columns of the right one, over one step of the depth.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.gpu.kernel import QUAD, Kernel, barrier, quad_index, quad_width
from tilery.schedules.gpu.products import Factor
from tilery.schedules.gpu.sums import Sums, Tiling


def each_quad(
    tiling: Tiling,
    thread: Expr,
    axes: Sequence[tuple[Expr, int, Shape]],
    inside: Callable[[Index, Callable[[Expr], Index], Expr, Expr, int], None],
    outside: Callable[[Expr, Expr, int], None] | None = None,
) -> None:
    """Share a block of a matrix among the threads, a quad of the second axis at a time.

    Each of the two `axes` has the block's number, its extent, and the matrix's box on that axis.
    `inside` gets the first index, the second by lane, the place in the block, and the quad's width.
    """
    corner, extents, boxes = zip(*axes, strict=True)
    width = quad_width(boxes[1])
    quads = extents[0] * extents[1] // width
    with (loops.unrolled if width == QUAD else loops.serial)(ceil_div(quads, tiling.threads), "turn") as turn:
        number = turn * tiling.threads + thread
        line, quad = (loops.bind(at, "at") for at in tensors.divide(number, extents[1] // width))
        first = loops.bind(corner[0] * extents[0] + line, "first")
        second = loops.bind(corner[1] * (extents[1] // width) + quad, "second")
        limits = (
            (first, dims.volume(boxes[0]), extents[0]),
            (second, dims.volume(boxes[1]) // width, extents[1] // width),
        )
        exists = [at < tensors.size(total) for at, total, block in limits if total % block != 0]

        def visit() -> None:
            loops.branch(
                tensors.every(exists),
                lambda: inside(
                    tensors.unravel(first, boxes[0]),
                    quad_index(second, boxes[1], width),
                    line,
                    quad * width,
                    width,
                ),
                outside and (lambda: outside(line, quad * width, width)),
            )

        loops.branch(quads % tiling.threads == 0 or number < quads, visit)


@dataclass
class Slabs:
    """A threadgroup's two slabs of the product numbered `batch`, whose whole depth is the box `depth`."""

    kernel: Kernel
    thread: Expr
    batch: Index
    depth: Shape
    sums: Sums

    def stage_left(self, factor: Factor, tile: Expr, step: Expr) -> None:
        self._stage(factor, tile, self.sums.tiling.rows, step, self.sums.memory, self.sums.tiling.left_slot)

    def stage_right(self, factor: Factor, tile: Expr, step: Expr) -> None:
        self._stage(
            factor, tile, self.sums.tiling.columns, step, self.sums.right, self.sums.tiling.right_slot
        )

    def multiply(self) -> None:
        """Add the slabs' product to the sums. After that they may be overwritten."""
        barrier()
        self.sums.add_product()
        barrier()

    def _stage(
        self,
        factor: Factor,
        tile: Expr,
        size: int,
        step: Expr,
        memory: loops.Buffer,
        slot: Callable[[Expr, Expr], Expr],
    ) -> None:
        """Copy a slab to where `slot(row or column, position in the depth)` says."""
        order = slice(None, None, 1 if factor.along_depth else -1)

        def fill(line: Expr, start: Expr, width: int, value: Callable[[Expr], Expr]) -> None:
            with loops.lanes(width) as lane:
                loops.store(memory, slot(*(line, start + lane)[order]), value(lane))

        def clear(line: Expr, start: Expr, width: int) -> None:
            fill(line, start, width, lambda _: tensors.constant(0).astype(str(memory.dtype)))

        def copy(first: Index, second: Callable[[Expr], Index], line: Expr, start: Expr, width: int) -> None:
            def locate(lane: Expr) -> tuple[list[Expr], Index]:
                return factor.locate(self.batch, *(first, second(lane))[order])

            loops.branch(
                tensors.every(locate(tensors.size(0))[0]),
                lambda: fill(line, start, width, lambda lane: factor.read(self.kernel, locate(lane)[1])),
                lambda: clear(line, start, width),
            )

        axes = [(tile, size, factor.outer), (step, self.sums.tiling.depth, self.depth)]
        each_quad(self.sums.tiling, self.thread, axes[order], copy, clear)
