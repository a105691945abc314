"""Splitting any definition into parallel loops. The generic rules of all targets share this.

Stages that do not reduce are inlined. Each reduction is a parallel loop that writes scratch, except that
the last one goes straight into the output when the output reads it element for element.
"""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tvm import tirx

from tilery.dsl.filters.norms.layer import LayerNorm, Standardize
from tilery.dsl.filters.reduction import Softmax
from tilery.dsl.filters.reshaping import Concat
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.expressions import (
    TeTensor,
    axes_of,
    body_of,
    dtype_of,
    is_reduction,
    loads_in,
    shape_of,
    size_of,
)
from tilery.schedules.common.kernel import BaseKernel, Declined, Operand, Schedule
from tilery.schedules.definition import Definition
from tilery.schedules.encodings import element_type
from tilery.schedules.storage import Storage

EmitStage: TypeAlias = Callable[[TeTensor, Operand, TeTensor | None], None]
"""Writes the parallel loop that stores a tensor, which may read one reduction element for element."""


def emit_stages(kernel: BaseKernel, emit: EmitStage) -> None:
    """Write the loops for each of a kernel's results. A later result reads the earlier ones from memory."""
    for result, output in zip(kernel.results, kernel.outputs, strict=True):
        if dims.volume(output.storage.shape) != 0:
            _emit_result(kernel, emit, result, output)
        kernel.operands[result] = output


def _emit_result(kernel: BaseKernel, emit: EmitStage, result: TeTensor, output: Operand) -> None:
    reductions = reductions_under(result, kernel.operands)
    last = reductions[-1] if reductions and _is_read_in_place(reductions[-1], result) else None
    for reduction in reductions:
        if not reduction.same_as(last):
            store_stage(
                kernel, emit, reduction, scratch_for(kernel.definition, reduction, dtype_of(reduction))
            )
    emit(result, output, last)


def store_stage(kernel: BaseKernel, emit: EmitStage, tensor: TeTensor, storage: Storage) -> None:
    """Write a tensor to scratch, from which later loops then read it."""
    buffer = kernel.shared(dims.volume(storage.shape), "reduced", element_type(storage.encoding))
    emit(tensor, Operand(buffer, storage), tensor if is_reduction(tensor) else None)
    kernel.operands[tensor] = Operand(buffer, storage)


def concatenation(definition: Definition, emit_stage: Callable[..., None], grain: object) -> Schedule:
    """The rule for a concatenation, given a target's way to write one stage."""
    anchor = definition.anchor
    if anchor is None or not isinstance(anchor.op, Concat) or dims.volume(anchor.shape) == 0:
        raise Declined("it is no concatenation, or is empty")
    return Schedule("concatenation", lambda kernel: _emit_pieces(kernel, partial(emit_stage, kernel, grain)))


def _emit_pieces(kernel: BaseKernel, emit: EmitStage) -> None:
    """A concatenation as one copy for each piece, so that no element needs a branch."""
    anchor, whole = kernel.definition.anchor, kernel.definition.output
    assert anchor is not None and isinstance(anchor.op, Concat)
    axis = anchor.op.axis
    starts = anchor.op.starts(*map(kernel.definition.shape_at, anchor.sources))
    for piece, start in zip(map(kernel.source, range(len(starts))), starts, strict=True):
        if 0 not in piece.shape:
            emit(piece.te.op, Operand(kernel.output.buffer, whole.part(axis, start, piece.shape)), None)


def reductions_under(tensor: TeTensor, stored: Iterable[TeTensor] = ()) -> list[TeTensor]:
    """The reductions that `tensor` needs, in dependency order. The search stops at `stored` tensors."""
    order: list[TeTensor] = []
    seen = set(stored)

    def visit(stage: TeTensor) -> None:
        if stage not in seen:
            seen.add(stage)
            for source in stage.input_tensors:
                visit(source.op)
            if is_reduction(stage):
                order.append(stage)

    visit(tensor)
    return order


def _is_read_in_place(reduction: TeTensor, reader: TeTensor) -> bool:
    """Whether each element of `reader` needs just the same element of `reduction`."""
    verdicts = {reduction: True}

    def holds(tensor: TeTensor) -> bool:
        if tensor not in verdicts:
            shape, axes = shape_of(tensor), axes_of(tensor)
            verdicts[tensor] = not is_reduction(tensor) and all(
                shape_of(source) == shape
                and all(n == 1 or i.same_as(axis) for i, axis, n in zip(index, axes, shape, strict=True))
                and holds(source)
                for source, index in loads_in(body_of(tensor))
                if any(reduction.same_as(under) for under in reductions_under(source))
            )
        return verdicts[tensor]

    return holds(reader)


def scratch_for(definition: Definition, tensor: TeTensor, encoding: str) -> Storage:
    """Scratch laid out like the first input of the same rank."""
    storage = Storage.dense(shape_of(tensor), dtype_of(tensor), encoding)
    orders = [s.order for s in definition.inputs if len(s.order) == len(storage.order)]
    return dataclasses.replace(storage, order=orders[0]) if orders else storage


def row_axis(op: Op | None) -> int | None:
    """The axis along which a norm or a softmax reduces, if there is just one."""
    return op.axes[0] if isinstance(op, LayerNorm | Standardize | Softmax) and len(op.axes) == 1 else None


@dataclass
class Reduction:
    """A TE reduction, and the code that accumulates it.

    Attributes:
        extents: Those of the reduced axes, whose product is `terms`.
        dtype: The accumulators' type. A target may make it wider than `result_type`.
    """

    kernel: BaseKernel
    tensor: TeTensor

    def __post_init__(self) -> None:
        self.reduce = body_of(self.tensor)
        self.variables = [axis.var for axis in self.reduce.axis]
        self.extents = [size_of(axis.dom.extent) for axis in self.reduce.axis]
        self.terms = dims.volume(tuple(self.extents))
        self.result_type = self.dtype = dtype_of(self.tensor)

    def start(self) -> Expr:
        """The combiner's identity element."""
        return self.reduce.combiner.identity_element[0].astype(self.dtype)

    def combine(self, total: Expr, term: Expr) -> Expr:
        """The new total. If totals are wider than the result, the reduction is known to be a sum."""
        combiner = self.reduce.combiner
        if self.dtype != self.result_type:
            return total + term.astype(self.dtype)
        arguments = {combiner.lhs[0]: loops.bind(total), combiner.rhs[0]: loops.bind(term)}
        return self.kernel.evaluator().expression(combiner.result[0], arguments, are_data=True)

    def add_term(self, totals: loops.Buffer, slot: Expr, index: Index, steps: list[Expr]) -> None:
        """Combine into `totals[slot]` the term of the output `index` at the reduction's position `steps`."""
        variables = dict(zip(axes_of(self.tensor), index, strict=True))
        for axis, step in zip(self.reduce.axis, steps, strict=True):
            variables[axis.var] = (step + axis.dom.min).astype(tensors.dtype_of(axis.var))
        evaluator, before = self.kernel.evaluator(), loops.load(totals, slot)
        after = self.combine(before, evaluator.expression(self.reduce.source[0], variables))
        if not isinstance(self.reduce.condition, tirx.IntImm) or not self.reduce.condition.value:
            after = tirx.Select(evaluator.expression(self.reduce.condition, variables), after, before)
        loops.store(totals, slot, after)
