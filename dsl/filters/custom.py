"""Kernels that users define. Each is traced once, into formulas, and no Python runs after that."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilery.dsl.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from tilery.dsl.filters import arguments, scheduling
from tilery.dsl.filters.arguments import apply, filter_function
from tilery.dsl.filters.tracing import tracing
from tilery.dsl.nodes import ImageNode, Operand
from tilery.dsl.operation import Emit, Op, Part, Pointwise, elementwise_tensor, expect_shape
from tilery.dsl.stored import ADDED_LATER
from tilery.dsl.symbolic import bounds, dims, formulas, tensors
from tilery.dsl.symbolic.dims import Dim, Shape, Size
from tilery.dsl.symbolic.formulas import Builder, Formula, Recorder
from tilery.dsl.symbolic.lazy_tvm import te, tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor

Stage: TypeAlias = tuple[tuple[Formula, ...], Formula]
"""The shape and the body of one `te.compute`."""


MOST_EVALUATIONS = 32
"""A stage that each output would compute at more places than this is stored, and not inlined."""


def _nodes(function: object, values: Sequence[Operand]) -> list[ImageNode]:
    if not callable(function) or not values:
        raise ArgumentError("needs a function, and then the nodes to apply it to")
    return [arguments.operands(value)[0] for value in values]


@dataclass(frozen=True)
class Elementwise(Pointwise, stored_as="Elementwise"):
    formula: Formula
    dtypes: tuple[str, ...]
    """Of the inputs, and then of the result."""

    def dtype(self, *dtypes: str) -> str:
        return _result_type(self.dtypes, dtypes)

    def scalar(self, *values: Expr) -> Expr:
        return Builder(values)(self.formula)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return elementwise_tensor(self.formula, shape, inputs)


def _result_type(traced: tuple[str, ...], found: tuple[str, ...]) -> str:
    if found != traced[:-1]:
        raise DTypeError(f"was defined for inputs of {traced[:-1]}, and got {found}")
    return traced[-1]


@filter_function
def elementwise(function: Callable[..., Any], *nodes: Operand, name: str | None = None) -> ImageNode:
    """Apply a function of scalars to each element, with broadcasting. It fuses like a built-in filter.

    The function is called once, on TVM's symbolic scalars. It can use arithmetic, comparisons,
    `tvm.tirx` and Tilery's own pointwise filters, such as `ty.exp`, `ty.maximum` and `ty.where`.

    Example:
        >>> y = ty.elementwise(lambda v: v * ty.sigmoid(1.702 * v), ty.image("x", channels=8))
    """
    sources = _nodes(function, nodes)
    values = [tirx.Var(f"x{number}", node.dtype) for number, node in enumerate(sources)]
    with tracing():
        result = function(*values)
    if isinstance(result, int | float):
        result = tensors.constant(result)
    if not arguments.is_scalar(result):
        raise DTypeError(f"the function must return one scalar, and returned {type(result).__name__}")
    result = tirx.convert(result)
    formula = Recorder([(value, ("value", number)) for number, value in enumerate(values)])(result)
    dtypes = (*(node.dtype for node in sources), tensors.dtype_of(result))
    return apply(Elementwise(formula, dtypes), *sources, name=name)


@dataclass(frozen=True)
class Compute(Op, stored_as="Compute"):
    """Tensors are numbered with the inputs first, and then the stages."""

    inputs: tuple[tuple[Formula, ...], ...]
    """The shape of each input, as constants and open sizes."""
    dtypes: tuple[str, ...]
    """Of the inputs, and then of the result."""
    stages: tuple[Stage, ...]
    gradients: tuple["Compute | None", ...] = ()
    """For each input, a function of the result's gradient and of all the inputs."""
    schedule: str = dataclasses.field(default="", metadata=ADDED_LATER)
    """The user's, from `scheduling.recorded`. It suits these very stages only."""

    def dtype(self, *dtypes: str) -> str:
        return _result_type(self.dtypes, dtypes)

    def _sizes(self, shapes: Sequence[Shape]) -> list[Size]:
        """The value of each open size."""
        found: dict[int, Size] = {}
        for pattern, shape in zip(self.inputs, shapes, strict=True):
            for formula, size in zip(pattern, shape, strict=False):
                if formula[0] == "size":
                    found.setdefault(formula[1], size)
        return [found[number] for number in range(len(found))]

    def _shapes(self, sizes: Sequence[Size]) -> list[Shape]:
        patterns = (*self.inputs, *(pattern for pattern, _ in self.stages))
        return [tuple(formulas.size_of(part, sizes) for part in pattern) for pattern in patterns]

    def shape(self, *shapes: Shape) -> Shape:
        sizes = self._sizes(shapes)
        all_shapes = self._shapes(sizes)
        for number, shape in enumerate(shapes):
            expect_shape(f"input {number}", shape, all_shapes[number])
        for (_, body), shape in zip(self.stages, all_shapes[len(shapes) :], strict=True):
            if any(dims.falls_short(size, 0) for size in shape):
                raise ShapeError(f"the definition gives a tensor of shape {dims.show(shape)}")
            box, term = _loops(body, sizes)
            if self.schedule and any(dims.falls_short(extent, 1) for extent in box):
                raise ShapeError("a kernel with schedule= cannot reduce over an empty axis")
            for tensor, ranges in bounds.reads(term, bounds.facts_of((*shape, *box), sizes)):
                what = f"input {tensor}" if tensor < len(shapes) else "an earlier stage"
                _check_read(what, all_shapes[tensor], ranges)
        return all_shapes[-1]

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        sizes, made = self._sizes([x.shape for x in inputs]), list(inputs)
        stored = self._worth_storing()
        for (_, body), stage_shape in zip(self.stages, self._shapes(sizes)[len(inputs) :], strict=True):
            stage = _stage(stage_shape, body, sizes, made)
            made.append(_stored(stage) if len(made) in stored else stage)
        return made[-1]

    def blocks(self, finish: Callable[[Tensor], Tensor], *inputs: Tensor) -> Tensor:
        """The result for a schedule, with each stage as it was written and then put through `finish`."""
        sizes, made = self._sizes([x.shape for x in inputs]), list(inputs)
        for (_, body), shape in zip(self.stages, self._shapes(sizes)[len(inputs) :], strict=True):
            made.append(finish(_stage(shape, body, sizes, made)))
        return made[-1]

    def _worth_storing(self) -> set[int]:
        """Inlined, the first of a chain of stencils would be computed exponentially often."""
        # A way is the indices that lead from a stored element to one of this tensor.
        ways: dict[int, set[tuple[Formula, ...]]] = {}
        stored = set()
        for number, (shape, body) in reversed(list(enumerate(self.stages, len(self.inputs)))):
            own = ways.get(number, {()})
            if body[0] == "reduce":
                own = {()}
            elif len(own) > MOST_EVALUATIONS:
                own = {()}
                stored.add(number)
            in_place = tuple(("axis", axis) for axis in range(len(shape)))
            for load in _loads(body):
                step = () if load[2:] == in_place else (load[2:],)
                ways.setdefault(load[1], set()).update(way + step for way in own)
        return stored

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        sizes = self._sizes(shapes)
        stages = zip(self.stages, self._shapes(sizes)[len(shapes) :], strict=True)
        return sum(dims.volume((*extents, *_loops(body, sizes)[0])) for (_, body), extents in stages)

    def has_zero_gradient(self, source: int, count: int) -> bool:
        return bool(self.gradients) and self.gradients[source] is None

    def gradient(self, emit: Emit, source: int, incoming: Part, *inputs: Part) -> Part:
        op = self.gradients[source] if self.gradients else None
        if op is None:
            raise UnsupportedError("has no gradient; give ty.compute one, as gradient=")
        return emit(op, incoming, *inputs)


def _loads(formula: Formula) -> Iterator[Formula]:
    if formula[:1] == ("load",):
        yield formula
    for part in formula:
        if isinstance(part, tuple):
            yield from _loads(part)


def _stored(x: Tensor) -> Tensor:
    if x.dtype != "bool":
        return tensors.stored(x.shape, lambda i: x[i])
    flags = tensors.stored(x.shape, lambda i: tensors.converted(x[i], "int32"))
    return tensors.compute(x.shape, lambda i: tensors.converted(flags[i], "bool"))


def _loops(body: Formula, sizes: Sequence[Size]) -> tuple[Shape, Formula]:
    """The extents that a stage reduces over, and the term inside."""
    if body[0] != "reduce":
        return (), body
    return tuple(dims.maximum(formulas.size_of(extent, sizes), 0) for extent in body[3]), body[4]


def _check_read(what: str, shape: Shape, ranges: list[bounds.Range]) -> None:
    for axis, (size, (low, high)) in enumerate(zip(shape, ranges, strict=True)):
        if dims.falls_short(low, 0) or dims.falls_short(size - 1, high):
            reach = "is not bounded" if dims.below(low, -(2**30)) else f"runs from {low} to {high}"
            raise ShapeError(
                f"may read {what}, of shape {dims.show(shape)}, out of bounds: the index on axis {axis} "
                f"{reach}. Clamp it with te.min and te.max, or guard the read with te.if_then_else"
            )


def _stage(shape: Shape, body: Formula, sizes: Sequence[Size], made: Sequence[Tensor]) -> Tensor:
    box, term = _loops(body, sizes)
    facts = bounds.with_parts(term, bounds.facts_of((*shape, *box), sizes))

    def is_safe(index: Formula, size: Size) -> bool:
        # Arithmetic on data may wrap around, which the bounds do not follow.
        return bounds.is_within(bounds.range_of(index, facts), size) and not any(_loads(index))

    def load(formula: Formula, index: Index) -> Expr:
        # Kernels evaluate both sides of a condition, so an index that only a guard bounds is clamped.
        x = made[formula[1]]
        if 0 in x.shape:
            return tensors.constant(0, x.dtype)
        axes = zip(formula[2:], index, x.shape, strict=True)
        return x[[i if is_safe(f, n) else tensors.clamp(i, n) for f, i, n in axes]]

    term_at = formulas.in_stages(term, (*shape, *box), lambda index: Builder((), index, sizes, load))

    def element(index: Index) -> Expr:
        if body[0] != "reduce":
            return term_at(index)
        return tensors.fold(
            lambda a, b: Builder((a, b))(body[1]),
            Builder()(body[2]).value,
            box,
            lambda k: term_at((*index, *k)),
        )

    return tensors.compute(shape, element)


class _Tracer:
    """Runs a definition on placeholders, and records the tensors that it returns."""

    def __init__(self, shapes: Sequence[Shape], dtypes: Sequence[str]) -> None:
        open_sizes = list(dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, Dim)))
        variables = {size: tirx.Var(f"size{number}", "int64") for number, size in enumerate(open_sizes)}
        self.dtypes = tuple(dtypes)
        self.variables = [(variable, ("size", n)) for n, variable in enumerate(variables.values())]
        self.placeholders = [
            te.placeholder(
                [variables[n] if isinstance(n, Dim) else tensors.size(n) for n in shape], dtype, f"x{i}"
            )
            for i, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
        ]

    def record(self, result: Any) -> Compute:
        if not isinstance(result, te.Tensor):
            raise DTypeError(
                f"the definition must return one te.Tensor, and returned {type(result).__name__}"
            )
        known, stages = list(self.placeholders), []

        def number_of(tensor: Any) -> int:
            for number, other in enumerate(known):
                if other.op.same_as(tensor.op):
                    return number
            stages.append(_recorded_stage(tensor, recorder))
            known.append(tensor)
            return len(known) - 1

        recorder = Recorder(list(self.variables), number_of)
        if number_of(result) < len(self.placeholders):
            number_of(te.compute(result.shape, lambda *index: result(*index)))
        self.stages = known[len(self.placeholders) :]
        inputs = tuple(tuple(map(recorder, x.shape)) for x in self.placeholders)
        return Compute(inputs, (*self.dtypes, str(result.dtype)), tuple(stages))


def _recorded_stage(tensor: Any, outer: Recorder) -> Stage:
    op = tensor.op
    if isinstance(op, te.PlaceholderOp):
        raise UnsupportedError(f"reads the tensor {tensor.name!r}, which is not one of its inputs")
    if not isinstance(op, te.ComputeOp) or len(op.body) != 1:
        raise UnsupportedError(f"{tensor.name!r} is not a te.compute with one result")
    (body,), shape = op.body, tuple(map(outer, tensor.shape))
    recorder = outer.knowing([(axis.var, ("axis", number)) for number, axis in enumerate(op.axis)])
    if not isinstance(body, tirx.Reduce):
        return shape, recorder(body)
    if len(body.init):
        raise UnsupportedError(
            "a reduction with `init` is not supported; add the value in another te.compute"
        )
    for number, axis in enumerate(body.axis, len(op.axis)):
        at: Formula = ("axis", number)
        if not (isinstance(axis.dom.min, tirx.IntImm) and axis.dom.min.value == 0):
            at = ("Add", at, ("cast", "int64", outer(axis.dom.min)))
        recorder = recorder.knowing([(axis.var, at)])
    combiner, term = body.combiner, body.source[0]
    merge = Recorder([(combiner.lhs[0], ("value", 0)), (combiner.rhs[0], ("value", 1))])(combiner.result[0])
    start = Recorder()(combiner.identity_element[0])
    if start[0] != "constant":
        raise UnsupportedError("a reduction must start from a constant")
    if recorder(body.condition) != ("constant", "bool", "1"):
        term = tirx.Select(body.condition, term, combiner.identity_element[0])
    return shape, (
        "reduce",
        merge,
        start,
        tuple(outer(axis.dom.extent) for axis in body.axis),
        recorder(term),
    )


@filter_function
def compute(
    definition: Callable[..., Any],
    *nodes: Operand,
    gradient: Callable[..., Any] | None = None,
    schedule: Callable[[Any], Any] | None = None,
    name: str | None = None,
) -> ImageNode:
    """A filter from a definition in TVM's tensor expressions, with any stages and reductions.

    A definition that may read out of bounds is refused, as soon as the sizes show it.

    Args:
        definition: A function from one `te.Tensor` for each node to a `te.Tensor`. Sizes that the
            graph leaves open are variables in their shapes.
        gradient: A function from the result's gradient and the inputs to a `te.Tensor`, or None,
            for each input.
        schedule: A function that transforms a `tvm.s_tir.Schedule`, whose blocks have the stages' names.
            CPUs then run those loops. `compile` checks them against the definition.

    Example:
        >>> def row_norms(x):
        ...     k = te.reduce_axis((0, x.shape[1]))
        ...     squares = te.compute(x.shape[:1], lambda i: te.sum(x[i, k] * x[i, k], axis=k))
        ...     return te.compute(squares.shape, lambda i: te.sqrt(squares[i]))
        >>> y = ty.compute(row_norms, ty.tensor("x", (None, 64)))
    """
    sources = _nodes(definition, nodes)
    shapes = [node.shape for node in sources]
    dtypes = [node.dtype for node in sources]
    tracer = _Tracer(shapes, dtypes)
    with tracing():
        result = definition(*tracer.placeholders)
    op = tracer.record(result)
    if schedule is not None:
        op = dataclasses.replace(op, schedule=scheduling.recorded(schedule, op, tracer.stages))
    if gradient is not None:
        op = dataclasses.replace(op, gradients=_gradients(gradient, [op.shape(*shapes), *shapes], op.dtypes))
    return apply(op, *sources, name=name)


def _gradients(
    gradient: Callable[..., Any], shapes: list[Shape], dtypes: tuple[str, ...]
) -> tuple[Compute | None, ...]:
    tracer = _Tracer(shapes, (dtypes[-1], *dtypes[:-1]))
    with tracing():
        results = gradient(*tracer.placeholders)
    results = results if isinstance(results, list | tuple) else [results]
    if len(results) != len(shapes) - 1:
        raise ArgumentError(f"the gradient must return {len(shapes) - 1} values, and returned {len(results)}")
    ops = tuple(None if result is None else tracer.record(result) for result in results)
    for number, op in enumerate(ops):
        if op is not None:
            expect_shape(f"the gradient of input {number}", op.shape(*shapes), shapes[1 + number])
    return ops
