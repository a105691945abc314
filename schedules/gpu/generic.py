"""The schedule for any definition on a GPU.

A thread takes one output, or four that lie side by side. The terms of a long reduction are divided among the
threads of a group, which combine them in a tree, and if outputs are few, among several groups.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from tvm import tirx

from tilery.dsl.filters.convolution import Conv
from tilery.dsl.filters.dense import Dense
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.contiguity import ignores_axes, streaming_variables
from tilery.schedules.common.expressions import TeTensor, axes_of, shape_of
from tilery.schedules.common.kernel import Declined, Operand, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.stages import Reduction, emit_stages
from tilery.schedules.definition import Definition
from tilery.schedules.gpu.combining import power_of_two_within
from tilery.schedules.gpu.kernel import THREADS, Kernel, barrier, shuffled
from tilery.schedules.gpu.limits import FEWEST_THREADS, SIMD_WIDTH
from tilery.schedules.gpu.weights import Weight, WeightType
from tilery.schedules.machine import Machine
from tilery.schedules.storage import Storage

FEWEST_TERMS = 2
"""The fewest terms that a thread adds up. With fewer, it would only fetch a value for another."""
MOST_PARTS = 16
"""The most partial sums of an output, if it is its readers that add them up."""
COALESCED_OUTPUTS = 8
"""The fewest neighbouring outputs for neighbouring threads, so that their loads coalesce."""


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
    if weight.type is WeightType.FLOATS or uses > 1:
        raise Declined("its weight stays in float32")
    plain = rule(definition, machine, knobs)

    def emit(kernel: Kernel) -> None:
        weight.stand_in(kernel)
        plain.emit(kernel)

    return Schedule(f"reduction{weight.note}", emit, weight.packing, weight.tables)


def emit_stage(kernel: Kernel, grain: Grain, tensor: TeTensor, out: Operand, reduce: TeTensor | None) -> None:
    """The dispatches that store `tensor`, which may read the reduction `reduce` element for element."""

    def finish(index: Index, total: Expr = None) -> None:
        out.store(index, kernel.evaluator({} if reduce is None else {reduce: total}).element(tensor, index))

    if reduce is not None:
        _Reducer(kernel, grain, reduce, out.storage, finish).emit()
        return
    shape, axes = out.storage.shape, [axis for axis in out.storage.order if out.storage.shape[axis] != 1]
    sizes = tuple(shape[axis] for axis in axes)

    def placed(at: Index) -> Index:
        return tensors.replaced((tensors.size(0),) * len(shape), axes, at)

    is_flat = tensor.same_as(kernel.result) and ignores_axes(kernel.definition)
    looped = (dims.volume(sizes),) if is_flat and dims.fixed(sizes) is not None else sizes

    def compute(at: Index) -> None:
        finish(placed(at if looped is sizes else tensors.unravel(at[0], sizes)))

    kernel.each_element(looped, compute, grain.threads)


def emit_parts(kernel: Kernel, total: TeTensor) -> None:
    """One dispatch for a sum. If that splits it, the later ones add up its parts wherever they read it."""
    _Reducer(kernel, Grain(), total, Storage.dense(shape_of(total), "float32", "float32"), None).emit()


def _halvings(first: int, least: int) -> list[int]:
    return [first, *(_halvings(first // 2, least) if first > least else ())]


class _Partition(NamedTuple):
    """How a reduction is divided: each output's terms go to `parts` threads in each of `splits` threadgroups.

    A threadgroup has `threads`, and the dispatch has `groups` of them.
    """

    threads: int
    parts: int
    splits: int
    groups: int


@dataclass
class _Reducer:
    """Writes one reduction, divided among the threads of a group and among several groups.

    Attributes:
        finish: Is given each total. With none, they stay in scratch as their parts.
    """

    kernel: Kernel
    grain: Grain
    tensor: TeTensor
    storage: Storage
    finish: Callable[[Index, Expr], None] | None

    def __post_init__(self) -> None:
        shape, streaming = self.storage.shape, streaming_variables(self.kernel, self.tensor)
        self.reduction = Reduction(self.kernel, self.tensor)
        self.axes = [axis for axis in self.storage.order if shape[axis] != 1]
        streamed = [axis for axis in self.axes if axes_of(self.tensor)[axis] in streaming]
        if streamed:  # a reduction follows its input, which is the larger
            self.axes.append(self.axes.pop(self.axes.index(streamed[-1])))
        self.sizes = tuple(shape[axis] for axis in self.axes)
        # The reduced axes whose terms lie side by side in memory. If none does, the outputs do.
        self.along = [n for n, v in enumerate(self.reduction.variables) if v in streaming and not streamed]
        self.outputs = dims.volume(self.sizes)
        self.order = sorted(range(len(self.reduction.extents)), key=self.along.__contains__)
        partitions = [
            self._partition(threads, terms)
            for terms in _halvings(self.grain.terms, FEWEST_TERMS)
            for threads in _halvings(self.grain.threads, FEWEST_THREADS)
        ]
        busy = self.kernel.machine.busy_groups
        # A split costs a second dispatch, so a finer grain that fills the GPU without one comes first.
        partition = min(
            partitions, key=lambda partition: (-min(partition.groups, busy), partition.splits > 1)
        )
        if partition.groups < busy and partitions[0].splits == 1 and self.finish:
            partition = max(
                (partition for partition in partitions if partition.splits == 1),
                key=lambda partition: partition.groups,
            )
        self.threads, self.parts, self.splits, _ = partition

    def _partition(self, threads: int, terms: int) -> _Partition:
        outputs = max(dims.typical_volume(self.sizes), 1)
        if self.reduction.dtype not in ("float32", "int32"):  # which alone can be shuffled
            return _Partition(threads, 1, 1, dims.ceil_div(outputs, threads))
        runs = dims.typical_volume(tuple(self.reduction.extents)) // terms
        # Neighbouring threads must read neighbouring values: terms, or else outputs.
        most = threads if self.along else threads // power_of_two_within(min(outputs, COALESCED_OUTPUTS))
        wanted = max(self.kernel.machine.busy_groups * THREADS // outputs, SIMD_WIDTH if self.along else 1)
        parts = power_of_two_within(min(most, wanted, runs))
        blocks = dims.ceil_div(outputs, threads // parts)
        splits = dims.ceil_div(self.kernel.machine.busy_groups, blocks)
        most = runs // parts // 4 if self.finish else min(dims.ceil_div(runs, parts), MOST_PARTS)
        splits = max(min(splits, most), 1)
        return _Partition(threads, parts, splits, blocks * splits)

    def index(self, output: Expr) -> Index:
        zeros = (tensors.size(0),) * len(self.storage.shape)
        return tensors.replaced(zeros, self.axes, tensors.unravel(output, self.sizes))

    def emit(self) -> None:
        kernel, reduction, threads = self.kernel, self.reduction, self.threads
        columns, count = threads // self.parts, tensors.size(self.outputs)
        finish, partial_sums = self.finish, None
        if self.splits > 1 or finish is None:
            partial_sums = kernel.shared(self.outputs * self.splits, "partial", reduction.dtype)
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
                if finish and partial_sums is None:
                    finish(self.index(output), loops.load(total, 0))
                else:
                    loops.store(partial_sums, split * count + output, loops.load(total, 0))

            loops.branch(tirx.all(output < count, part == 0), write)

        def added_up(index: Index) -> Expr:
            output = tensors.ravel([index[axis] for axis in self.axes], self.sizes)
            first, *others = (
                loops.load(partial_sums, split * count + output) for split in range(self.splits)
            )
            return sum(others, first)

        if finish is None:
            kernel.read_as(self.tensor, added_up)
            return

        def gather(output: Expr) -> None:
            total = self._started()
            with loops.serial(self.splits, "split") as split:
                self._add(total, loops.load(partial_sums, split * count + output))
            finish(self.index(output), loops.load(total, 0))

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
