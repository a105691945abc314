"""The schedule for any definition on a GPU.

A thread takes one output, or four that lie side by side. The terms of a long reduction are dealt to
the threads of a group, which combine them in a tree, and if outputs are few, to several groups.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from tvm import tirx

from tilery.dsl.filters.convolution import Conv
from tilery.dsl.filters.dense import Dense
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.expressions import TeTensor, axes_of
from tilery.schedules.common.kernel import Declined, Operand, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.stages import Reduction, emit_stages, ignores_axes, streaming_variables
from tilery.schedules.definition import Definition
from tilery.schedules.gpu.kernel import THREADS, Kernel, barrier, shuffled
from tilery.schedules.gpu.limits import FEWEST_THREADS, SIMD_WIDTH
from tilery.schedules.gpu.weights import Form, Weight
from tilery.schedules.machine import Machine

FEWEST_TERMS = 2
"""With fewer to add up, a thread would only fetch a value for another."""


@dataclass(frozen=True)
class Grain:
    """The threads of a group, and the terms that one adds up alone. Both shrink to fill the GPU."""

    threads: int = THREADS
    terms: int = 8


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    if dims.volume(definition.output.shape) == 0:
        return Schedule("empty", lambda _: None)
    terms = knobs.pick("terms", Grain.terms, (2, 8, 32, 128)) if definition.anchor else Grain.terms
    grain = Grain(knobs.pick("threads", THREADS, (64, 128, 256)), terms)
    return Schedule("generic", lambda kernel: emit_stages(kernel, partial(emit_stage, kernel, grain)))


def narrow_rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    """The same loops over a narrow weight, for a layer with too few rows for tiles."""
    layer = definition.anchor
    if layer is None or type(layer.op) not in (Conv, Dense) or dims.volume(layer.shape) == 0:
        raise Declined("it is no convolution or dense layer")
    weight = Weight.unmoved(definition, layer)
    uses = sum(stage.sources.count(weight.position) for stage in definition.stages)
    if weight.form is Form.FLOATS or uses > 1:
        raise Declined("its weight stays in float32")
    plain = rule(definition, machine, knobs)

    def emit(kernel: Kernel) -> None:
        weight.stand_in(kernel)
        plain.emit(kernel)

    return Schedule(f"reduction{weight.note}", emit, weight.packing, weight.tables)


def emit_stage(kernel: Kernel, grain: Grain, tensor: TeTensor, out: Operand, reduce: TeTensor | None) -> None:
    shape = out.storage.shape
    axes = [axis for axis in out.storage.order if shape[axis] != 1]
    streaming = streaming_variables(kernel, tensor if reduce is None else reduce)
    streamed = [] if reduce is None else [axis for axis in axes if axes_of(reduce)[axis] in streaming]
    if streamed:  # a reduction follows its input, which is the larger
        axes.append(axes.pop(axes.index(streamed[-1])))
    sizes = tuple(shape[axis] for axis in axes)

    def placed(at: Index) -> Index:
        return tensors.replaced((tensors.size(0),) * len(shape), axes, at)

    def finish(index: Index, total: Expr = None) -> None:
        out.store(index, kernel.evaluator({} if reduce is None else {reduce: total}).element(tensor, index))

    if reduce is not None:
        reduction = Reduction(kernel, reduce)
        along = (
            [] if streamed else [n for n, variable in enumerate(reduction.variables) if variable in streaming]
        )
        _Reducer(kernel, grain, reduction, sizes, along, placed, finish).emit()
        return
    is_flat = tensor.same_as(kernel.result) and ignores_axes(kernel.definition)
    looped = (dims.volume(sizes),) if is_flat and dims.fixed(sizes) is not None else sizes

    def compute(at: Index) -> None:
        finish(placed(at if looped is sizes else tensors.unravel(at[0], sizes)))

    kernel.each_element(looped, compute, grain.threads)


def _power_of_two_within(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)


def _halvings(first: int, least: int) -> list[int]:
    return [first, *(_halvings(first // 2, least) if first > least else ())]


class _Deal(NamedTuple):
    """Each output's terms go to `parts` threads in each of `splits` threadgroups."""

    threads: int
    parts: int
    splits: int
    groups: int


@dataclass
class _Reducer:
    """Writes one reduction, dealt to the threads of a group and to several groups.

    Attributes:
        along: The reduced axes whose terms lie side by side in memory. If none does, the outputs do.
    """

    kernel: Kernel
    grain: Grain
    reduction: Reduction
    sizes: Shape
    along: list[int]
    placed: Callable[[Index], Index]
    finish: Callable[[Index, Expr], None]

    def __post_init__(self) -> None:
        self.outputs = dims.volume(self.sizes)
        self.order = sorted(range(len(self.reduction.extents)), key=self.along.__contains__)
        deals = [
            self._deal(threads, terms)
            for terms in _halvings(self.grain.terms, FEWEST_TERMS)
            for threads in _halvings(self.grain.threads, FEWEST_THREADS)
        ]
        busy = self.kernel.machine.busy_groups
        # A split costs a second dispatch, so a finer grain that fills the GPU without one comes first.
        deal = min(deals, key=lambda deal: (-min(deal.groups, busy), deal.splits > 1))
        if deal.groups < busy and deals[0].splits == 1:
            deal = max((deal for deal in deals if deal.splits == 1), key=lambda deal: deal.groups)
        self.threads, self.parts, self.splits, _ = deal

    def _deal(self, threads: int, terms: int) -> _Deal:
        outputs = max(dims.typical_volume(self.sizes), 1)
        if self.reduction.dtype not in ("float32", "int32"):  # which alone can be shuffled
            return _Deal(threads, 1, 1, dims.ceil_div(outputs, threads))
        runs = dims.typical_volume(tuple(self.reduction.extents)) // terms
        # Neighbouring threads must read neighbouring values: terms, or else at least eight outputs.
        most = threads if self.along else threads // _power_of_two_within(min(outputs, 8))
        wanted = max(self.kernel.machine.busy_groups * THREADS // outputs, SIMD_WIDTH if self.along else 1)
        parts = _power_of_two_within(min(most, wanted, runs))
        blocks = dims.ceil_div(outputs, threads // parts)
        splits = dims.ceil_div(self.kernel.machine.busy_groups, blocks)
        splits = max(min(splits, runs // parts // 4), 1)
        return _Deal(threads, parts, splits, blocks * splits)

    def index(self, output: Expr) -> Index:
        return self.placed(tensors.unravel(output, self.sizes))

    def emit(self) -> None:
        kernel, reduction, threads = self.kernel, self.reduction, self.threads
        columns, count = threads // self.parts, tensors.size(self.outputs)
        partial_sums = (
            kernel.shared(self.outputs * self.splits, "partial", reduction.dtype) if self.splits > 1 else None
        )
        blocks = dims.ceil_div(self.outputs, columns)
        with kernel.launch(self.splits * blocks, threads) as (group, thread):
            split, block = tensors.unravel(group, (self.splits, blocks))
            if self.along:
                column, part = tensors.unravel(thread, (columns, self.parts))
            else:
                part, column = tensors.unravel(thread, (self.parts, columns))
            output = loops.bind(block * columns + column, "output")
            total = self._started()
            loops.branch(output < count, lambda: self._add_terms(total, output, split * self.parts + part))
            self._combine(total, thread, 1 if self.along else columns)

            def write() -> None:
                if partial_sums is None:
                    self.finish(self.index(output), loops.load(total, 0))
                else:
                    loops.store(partial_sums, split * count + output, loops.load(total, 0))

            loops.branch(tirx.all(output < count, part == 0), write)

        def gather(output: Expr) -> None:
            total = self._started()
            with loops.serial(self.splits, "split") as split:
                self._add(total, loops.load(partial_sums, split * count + output))
            self.finish(self.index(output), loops.load(total, 0))

        if partial_sums is not None:
            kernel.each(self.outputs, gather, threads)

    def _started(self) -> loops.Buffer:
        total = loops.allocate(1, "total", self.reduction.dtype)
        loops.store(total, 0, self.reduction.start())
        return total

    def _add(self, total: loops.Buffer, term: Expr) -> None:
        loops.store(total, 0, self.reduction.combine(loops.load(total, 0), term))

    def _add_terms(self, total: loops.Buffer, output: Expr, first: Expr) -> None:
        reduction, stride = self.reduction, self.parts * self.splits
        index = tuple(loops.bind(at, "at") for at in self.index(output))
        with loops.serial(dims.ceil_div(reduction.terms, stride), "turn") as turn:
            term = loops.bind(turn * stride + first, "term")
            at = tensors.unravel(term, [reduction.extents[axis] for axis in self.order])
            steps = list(tensors.replaced(at, self.order, at))
            is_exact = reduction.terms % stride == 0
            loops.branch(
                is_exact or term < tensors.size(reduction.terms),
                lambda: reduction.add_term(total, tensors.size(0), index, steps),
            )

    def _combine(self, total: loops.Buffer, thread: Expr, apart: int) -> None:
        """Leave in each output's first thread the total of all its threads, which lie `apart`."""
        threads, span = self.threads, apart * self.parts
        dtype = self.reduction.dtype
        totals = cache(lambda: loops.allocate(threads, "totals", dtype, scope="shared"))

        def publish() -> None:
            loops.store(totals(), thread, loops.load(total, 0))
            barrier()

        while apart < min(span, SIMD_WIDTH):
            if self.kernel.machine.has_simdgroup_matrix:
                self._add(total, shuffled(loops.load(total, 0), apart))
            else:
                publish()
                self._add(total, loops.load(totals(), tensors.divide(thread + apart, threads)[1]))
                barrier()
            apart *= 2
        if apart == span:
            return
        publish()

        def add_others() -> None:
            with loops.serial(span // apart - 1, "other") as other:
                self._add(total, loops.load(totals(), thread + (other + 1) * apart))

        loops.branch(tensors.divide(thread, span)[1] < apart, add_others)
