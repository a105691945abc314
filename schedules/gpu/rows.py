"""Layer norm, RMS norm and softmax along a contiguous axis, as one dispatch.

A team of neighbouring threads takes a row. It makes each of the op's reductions in turn, within SIMD
groups, and then writes the row.
"""

from collections.abc import Callable
from functools import partial

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.stages import Reduction, reductions_under, row_axis
from tilery.schedules.definition import Definition
from tilery.schedules.gpu.combining import Team
from tilery.schedules.gpu.kernel import QUAD, THREADS, Kernel, quad_width
from tilery.schedules.gpu.limits import FEWEST_THREADS, SIMD_WIDTH, as_gpu
from tilery.schedules.machine import Machine

LONGEST_SHARE = 32
"""The most values of a row for one thread.

A longer row gets a larger team or, if rows are few, several threadgroups.
"""


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    anchor, gpu = definition.anchor, as_gpu(machine)
    if anchor is None or (axis := row_axis(anchor.op)) is None:
        raise Declined("it is no norm or softmax along one axis")
    x = definition.input_behind(anchor.sources[0])
    if 0 in anchor.shape or x.shape != anchor.shape or not x.is_contiguous_along(axis):
        raise Declined("it is empty, or its rows do not lie side by side")
    length = dims.typical(anchor.shape[axis], THREADS)
    rows = dims.typical_volume(anchor.shape[:axis] + anchor.shape[axis + 1 :])
    if rows < gpu.busy_groups and length > THREADS * LONGEST_SHARE and not knobs.insists:
        raise Declined("its rows are few and long, and are better split among threadgroups")

    def is_enough(team: int) -> bool:
        is_filled = rows * team >= gpu.busy_groups * max(team, FEWEST_THREADS)
        is_short = team >= SIMD_WIDTH and length <= team * LONGEST_SHARE
        return team * QUAD >= length or (is_filled and is_short)

    sizes = [2**power for power in range(THREADS.bit_length())]
    team = knobs.pick("team", next(filter(is_enough, sizes), THREADS), (8, 32, 64, 256))
    threads = max(team, gpu.threads_for(rows * team, THREADS))
    return Schedule(f"rows, {team} threads to each", partial(_emit, axis, team, threads))


def _emit(axis: int, size: int, threads: int, kernel: Kernel) -> None:
    anchor = kernel.definition.heavy[-1]
    shape = kernel.definition.shape_at(anchor)
    outer = [other for other in kernel.definition.output.order if other != axis]
    sizes = tuple(shape[other] for other in outer)
    rows, width = dims.volume(sizes), quad_width((shape[axis],))
    quads = shape[axis] // width

    with kernel.launch(dims.ceil_div(rows, threads // size), threads) as (group, thread):
        team = Team(kernel.machine, thread, threads, size)
        row = loops.bind(group * (threads // size) + team.number, "row")
        exists = [] if rows % (threads // size) == 0 else [row < tensors.size(rows)]
        at = [loops.bind(at, "at") for at in tensors.unravel(row, sizes)]
        start: Index = tensors.replaced((tensors.size(0),) * len(shape), outer, at)

        def along_row(visit: Callable[[Expr], None]) -> None:
            with loops.serial(dims.ceil_div(quads, size), "turn") as turn:
                quad = loops.bind(turn * size + team.member, "quad")

                def visit_quad() -> None:
                    with loops.lanes(width) as lane:
                        visit(quad * width + lane)

                inside = [] if quads % size == 0 else [quad < tensors.size(quads)]
                loops.branch(tensors.every([*exists, *inside]), visit_quad)

        def reduced(reduction: Reduction) -> Expr:
            total = loops.allocate(1, "total", reduction.dtype)
            loops.store(total, 0, reduction.start())
            along_row(lambda position: reduction.add_term(total, tensors.size(0), start, [position]))
            return team.combined(loops.load(total, 0), reduction.combine)

        def write(position: Expr) -> None:
            index = tensors.replaced(start, [axis], [position])
            kernel.finish_anchor(index, kernel.evaluator().element(kernel.unrounded(anchor), index))

        with kernel.knowing() as known:
            for tensor in reductions_under(kernel.tensors[anchor].te.op, kernel.operands):
                known[tensor] = reduced(Reduction(kernel, tensor))
            along_row(write)
