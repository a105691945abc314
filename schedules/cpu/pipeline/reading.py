"""Reading a definition's tensor expressions into stages of terms, with short reductions unrolled."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping

import tvm
from tvm import tirx

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import expressions
from tilery.schedules.common.expressions import TeTensor
from tilery.schedules.common.kernel import Declined
from tilery.schedules.cpu.pipeline import terms
from tilery.schedules.cpu.pipeline.stages import Stage, is_sum
from tilery.schedules.cpu.pipeline.terms import Folding, Term
from tilery.schedules.definition import Definition

MOST_TERMS = 4000
"""The most nodes in a definition.

A larger one is slow to analyse, and its arithmetic outweighs any choice of loops.
"""


def read_stages(definition: Definition, most_unrolled: int) -> tuple[list[Stage], list[Stage]]:
    """The inputs, and the stages up to the output, each after those that it reads."""
    with tensors.size_variables():
        made = [tensor.te.op for tensor in definition.tensors()]
        inputs = list(map(Stage.stored_as, definition.inputs))
        reader = _Reader(dict(zip(made, inputs, strict=False)), most_unrolled)
        stages = [reader.add(tensor) for tensor in _computed_under(made[definition.results[0]])]
    output = Stage.stored_as(definition.output)
    output.value = stages[-1].at(list(map(_position, output.axes)))
    if any(0 in stage.shape for stage in (*inputs, *stages)):
        raise Declined("one of its arrays is empty")
    return inputs, [*stages, output]


def _position(axis: Term) -> Term:
    return terms.index(0) if axis.extent == 1 else axis


def _computed_under(result: TeTensor) -> Iterator[TeTensor]:
    """The compute stages that `result` needs, and then itself, in topological order."""
    seen, waiting = set(), [(result, False)]
    while waiting:
        tensor, is_ready = waiting.pop()
        if is_ready:
            yield tensor
        elif tensor not in seen and expressions.body_of(tensor) is not None:
            seen.add(tensor)
            waiting += [(tensor, True), *((source.op, False) for source in reversed(tensor.input_tensors))]


class _Reader:
    """Turns tensor expressions into terms."""

    def __init__(self, known: dict[TeTensor, Stage], most_unrolled: int) -> None:
        self._known, self._most_unrolled, self._count = known, most_unrolled, itertools.count()
        # Folds of one size have the same steps, so that they can share a loop and its common terms.
        self._step = functools.cache(lambda number, extent: terms.axis(extent))

    def add(self, tensor: TeTensor) -> Stage:
        if len(tensor.body) != 1:
            raise Declined("it reduces tuples")
        axes, body = tuple(map(terms.axis, expressions.shape_of(tensor))), expressions.body_of(tensor)
        variables = dict(zip(expressions.axes_of(tensor), map(_position, axes), strict=True))
        value = (self._fold if isinstance(body, tirx.Reduce) else self._term)(body, variables)
        stage = self._known[tensor] = Stage(axes, expressions.dtype_of(tensor), value)
        return stage

    def _fold(self, reduce: Expr, variables: dict[Expr, Term]) -> Term:
        """A reduction as a fold, or unrolled if it is short."""
        steps: list[Term] = []
        for axis in reduce.axis:
            at, extent = self._term(axis.dom.min.astype("int64"), {}), expressions.size_of(axis.dom.extent)
            if extent != 1:
                steps.append(self._step(len(steps), extent))
                at = terms.make("Add", "int64", steps[-1], at)
            variables[axis.var] = terms.make("Cast", tensors.dtype_of(axis.var), at)
        term, how = self._term(reduce.source[0], variables), reduce.combiner
        sides = {how.lhs[0]: terms.given("total", term.dtype), how.rhs[0]: terms.given("new", term.dtype)}
        start = self._term(how.identity_element[0], {})
        folding = Folding(self._term(how.result[0], sides), start, tuple(steps))
        term = terms.make("Select", term.dtype, self._term(reduce.condition, variables), term, start)
        extents = dims.fixed(tuple(step.extent for step in steps))
        arithmetic = sum(part.is_data for part in terms.parts_of(term))
        if extents is None or math.prod(extents) * max(arithmetic // 4, 1) > self._most_unrolled:
            counts = (terms.index(step.extent) for step in steps)
            return terms.make("fold", term.dtype, term, *counts, detail=folding)
        places = itertools.product(*(map(terms.index, range(extent)) for extent in extents))
        each = [terms.rewritten(term, dict(zip(steps, place, strict=True))) for place in places]
        # Only a sum can do without its start. A maximum's would hide a NaN, for instance.
        first = each if is_sum(folding) and each else [start, *each]
        return functools.reduce(functools.partial(terms.combined, folding), first)

    def _term(self, expression: Expr, variables: Mapping[Expr, Term]) -> Term:
        known = {tensors.identity(variable): term for variable, term in variables.items()}
        alive = []  # or the identity of an expression could pass to another

        def visit(e: Expr) -> Term:
            if (key := tensors.identity(e)) not in known:
                if next(self._count) > MOST_TERMS:
                    raise Declined("its definition is too large to analyse")
                alive.append(e)
                known[key] = self._operation(e, list(map(visit, expressions.children(e))))
            return known[key]

        return visit(expression)

    def _operation(self, e: Expr, operands: list[Term]) -> Term:
        dtype = tensors.dtype_of(e)
        if isinstance(e, tirx.IntImm | tirx.FloatImm):
            return terms.constant(e.value, dtype)
        if isinstance(e, tirx.Var):
            return terms.index(expressions.size_of(e))
        if isinstance(e, tirx.Cast) and (size := tensors.rounded_size(e)):
            return terms.index(size)
        if expressions.is_load(e):
            return self._known[e.args[0].op].at([terms.make("Cast", "int64", at) for at in operands])
        if not isinstance(e, tvm.ir.Call):
            return terms.make(type(e).__name__, dtype, *operands)
        if e.op.name.endswith("if_then_else"):
            raise Declined("it branches around a read")
        return terms.make("call", dtype, *operands, detail=e.op.name)
