"""Cutting an output into blocks that stay in cache, and that threads share evenly."""

from collections.abc import Callable

from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.schedules.machine import Machine


def even_block(total: Size, largest: int) -> int:
    """A block size up to `largest` that cuts `total` into nearly equal parts."""
    largest = max(largest, 1)
    return -(-total // -(-total // largest)) if isinstance(total, int) else largest


def choose_block(
    size: Shape, images: int, machine: Machine, fits: Callable[[int, int], bool]
) -> tuple[int, int]:
    """Rows and columns of a block of outputs: as large as `fits`, and shared evenly by the threads."""
    height, width = size
    columns = even_block(width, 64 if isinstance(width, int) else 24)
    while columns > 1 and not fits(2, columns):
        columns = even_block(width, columns // 2)
    rows = max((r for r in range(1, min(dims.typical(height, 12), 32) + 1) if fits(r, columns)), default=1)
    if not isinstance(height, int):
        return rows, columns
    others, bands = images * -(-dims.typical(width) // columns), -(-height // rows)
    while others * bands > 1 and others * bands % machine.threads and bands < height:
        bands += 1
    return -(-height // bands), columns
