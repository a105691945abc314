"""`ty.elementwise` and `ty.compute`: tracing a user's function, once, into an op."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tilery.dsl.errors import ArgumentError, DTypeError, UnsupportedError
from tilery.dsl.filters import arguments, scheduling
from tilery.dsl.filters.arguments import apply, filter_function
from tilery.dsl.filters.custom import Compute, Elementwise, Staged
from tilery.dsl.filters.recording import Recording
from tilery.dsl.filters.tracing import tracing
from tilery.dsl.filters.tying import Tied
from tilery.dsl.nodes import ImageNode, Operand
from tilery.dsl.operation import expect_shape
from tilery.dsl.symbolic import dims, formulas, indices, tensors
from tilery.dsl.symbolic.dims import Dim, Shape
from tilery.dsl.symbolic.formulas import Builder, Formula, Recorder
from tilery.dsl.symbolic.lazy_tvm import te, tirx


def _nodes(function: object, values: Sequence[Operand]) -> list[ImageNode]:
    if not callable(function) or not values:
        raise ArgumentError("needs a function, and then the nodes to apply it to")
    return [arguments.operands(value)[0] for value in values]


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
        return self.record_all([result])[0]

    def record_all(self, results: Sequence[Any]) -> list[Compute]:
        if not results or not all(isinstance(result, te.Tensor) for result in results):
            found = ", ".join(type(result).__name__ for result in results) or "none"
            raise DTypeError(f"the definition must return a te.Tensor or several, and returned {found}")
        recording = Recording(self.placeholders, self.variables)
        numbers = tuple(map(recording.result, results))
        self.stages = recording.tensors
        inputs = tuple(tuple(map(recording.recorder, x.shape)) for x in self.placeholders)
        stages, dtypes = tuple(recording.stages), [(*self.dtypes, str(result.dtype)) for result in results]
        if len(results) == 1 and not any(body[0] in ("tuple", "state") for _, body in stages):
            return [Compute(inputs, dtypes[0], stages)]
        return [Staged(inputs, own, stages, results=numbers, position=n) for n, own in enumerate(dtypes)]


@filter_function
def compute(
    definition: Callable[..., Any],
    *nodes: Operand,
    gradient: Callable[..., Any] | None = None,
    schedule: Callable[[Any], Any] | None = None,
    name: str | None = None,
) -> Any:
    """A filter from a definition in TVM's tensor expressions, with any stages, reductions and scans.

    A definition that may read out of bounds is refused, as soon as the sizes show it. An index that
    follows from data is clamped to its axis.

    Args:
        definition: A function from one `te.Tensor` for each node to a `te.Tensor`, or to a tuple or
            list of them. Sizes that the graph leaves open are variables in their shapes.
        gradient: In place of the derived gradients, a function from each result's gradient and then the
            inputs to a `te.Tensor`, or None, for each input.
        schedule: A function that transforms a `tvm.s_tir.Schedule`, whose blocks have the stages' names.
            CPUs then run those loops. `compile` checks them against the definition.

    Returns:
        A node, or for a tuple or list a tuple of nodes, named `<name>.0`, `<name>.1` and so on.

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
    is_several = isinstance(result, list | tuple)
    op, *others = tracer.record_all(result if is_several else [result])
    if schedule is not None and (is_several or isinstance(op, Staged)):
        raise UnsupportedError("schedule= takes one result, and no scan or reduction over tuples")
    if is_several:
        return _several([op, *others], sources, gradient, name)
    if schedule is not None:
        op = dataclasses.replace(op, schedule=scheduling.recorded(schedule, op, tracer.stages))
    if gradient is not None:
        op = dataclasses.replace(op, gradients=_gradients(gradient, [op.shape(*shapes), *shapes], op.dtypes))
    return apply(op, *sources, name=name)


def _several(
    ops: list[Compute], sources: list[ImageNode], gradient: Callable[..., Any] | None, name: str | None
) -> tuple[ImageNode, ...]:
    names = [name and f"{name}.{number}" for number in range(len(ops))]
    if gradient is None:
        return tuple(apply(op, *sources, name=own) for op, own in zip(ops, names, strict=True))
    # The results are tied to one flat node. Its gradient holds all of theirs, end to end.
    shapes, dtypes = [node.shape for node in sources], (*ops[0].dtypes[:-1], "float32")
    sizes, patterns = ops[0]._sizes(shapes), [op.stages[op._result - len(shapes)][0] for op in ops]
    own_sizes = [indices.symbol("size", number) for number in range(len(sizes))]
    starts = [indices.formula_of(0)]
    for op, pattern in zip(ops, patterns, strict=True):
        count = dims.volume(tuple(formulas.size_of(part, own_sizes) for part in pattern))
        starts.append(("Add", starts[-1], indices.formula_of(count if op.dtypes[-1] == "float32" else 0)))

    def unpacked(flat: Any, *inputs: Any) -> Any:
        build = Builder(sizes=ops[0]._sizes([tuple(x.shape) for x in inputs]))

        def incoming(op: Compute, pattern: tuple[Formula, ...], start: Formula) -> Any:
            shape = [build(part).astype("int64") for part in pattern]
            if op.dtypes[-1] != "float32":
                return te.compute(shape, lambda *_: tensors.constant(0))
            return te.compute(shape, lambda *index: flat[build(start) + tensors.ravel(index, shape)])

        return gradient(*map(incoming, ops, patterns, starts), *inputs)

    given = _gradients(unpacked, [(formulas.size_of(starts[-1], sizes),), *shapes], dtypes)
    zeros = Compute(ops[0].inputs, dtypes, (((starts[-1],), formulas.ZERO),), given)
    flat = arguments.unrounded(apply(zeros, *sources, name=name and f"{name}.results"))

    def tied(op: Compute, start: Formula, own: str | None) -> ImageNode:
        if op.dtypes[-1] != "float32":
            return apply(op, *sources, name=own)
        value = arguments.unrounded(apply(op, *sources, name=own and f"{own}.value"))
        return apply(Tied(formulas.size_of(start, sizes)), value, flat, name=own)

    return tuple(map(tied, ops, starts, names))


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
