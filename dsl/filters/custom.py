"""The ops of kernels that users define. They hold formulas, so no Python of the user's runs again."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilery.dsl.errors import DTypeError, ShapeError
from tilery.dsl.filters.reshaping import Identity
from tilery.dsl.filters.splitting import Splitter
from tilery.dsl.operation import Emit, Op, Part, Pointwise, elementwise_tensor, expect_shape
from tilery.dsl.stored import ADDED_LATER
from tilery.dsl.symbolic import adjoints, bounds, dims, formulas, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.formulas import Builder, Formula
from tilery.dsl.symbolic.stages import REDUCTIONS, Stage, Stages
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor

MOST_EVALUATIONS = 32
"""A stage that each output would compute at more places than this is stored, and not inlined."""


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


@dataclass(frozen=True)
class Compute(Op, stored_as="Compute"):
    """Tensors are numbered with the inputs first, and then the stages."""

    inputs: tuple[tuple[Formula, ...], ...]
    """The shape of each input, as constants and open sizes."""
    dtypes: tuple[str, ...]
    """Of the inputs, and then of the result."""
    stages: tuple[Stage, ...]
    gradients: tuple["Compute | None", ...] = ()
    """For each input, a function of the result's gradient and of all the inputs. If none, derive them."""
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
            for load in formulas.loads(body):
                step = () if load[2:] == in_place else (load[2:],)
                ways.setdefault(load[1], set()).update(way + step for way in own)
        return stored

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        sizes = self._sizes(shapes)
        stages = zip(self.stages, self._shapes(sizes)[len(shapes) :], strict=True)
        loops = ((body, (*extents, *_loops(body, sizes)[0])) for (_, body), extents in stages)
        return sum(dims.volume(box) * _operations(body) for body, box in loops)

    def has_zero_gradient(self, source: int, count: int) -> bool:
        return bool(self.gradients) and self.gradients[source] is None

    def gradient(self, emit: Emit, source: int, incoming: Part, *inputs: Part) -> Part | None:
        op = self.gradients[source] if self.gradients else None
        return None if op is None else emit(op, incoming, *inputs)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        stages = self._graph(inputs)
        given = self._stored_parts(emit, stages, inputs) | {self._result: result}
        seed, gradients = self._differentiate(stages)
        splitter = Splitter(stages, list(gradients.values()), given | {seed: incoming}, Piece)
        return splitter.part(emit, gradients[source])

    @property
    def _result(self) -> int:
        return len(self.inputs) + len(self.stages) - 1

    def _graph(self, inputs: Sequence[Part]) -> Stages:
        return Stages.of(self.inputs, self.dtypes, self.stages, self._sizes([x.shape for x in inputs]))

    def _stored_parts(self, emit: Emit, stages: Stages, inputs: Sequence[Part]) -> dict[int, Part]:
        """The tensors of the forward pass that a gradient can read, and need not compute again."""
        return dict(enumerate(inputs))

    def _differentiate(self, stages: Stages) -> tuple[int, dict[int, int]]:
        """The tensor that stands for the result's gradient, and the gradient of each input that has one."""
        seed = stages.declare(stages.shapes[self._result])
        real = [number for number, dtype in enumerate(self.dtypes[:-1]) if dtype == "float32"]
        return seed, dict(zip(real, adjoints.differentiate(stages, self._result, seed, real), strict=True))


@dataclass(frozen=True)
class Piece(Compute, stored_as="ComputePiece"):
    """Plain stages that lowering has cut from a `Staged`, or derived for a gradient."""

    inlines: bool = False
    """Whether no stage may be stored."""

    def shape(self, *shapes: Shape) -> Shape:
        """Its reads follow from checked ones, in ways that intervals cannot always retrace."""
        return self._shapes(self._sizes(shapes))[-1]

    def _worth_storing(self) -> set[int]:
        return set() if self.inlines else super()._worth_storing()


@dataclass(frozen=True)
class Staged(Compute, stored_as="StagedCompute"):
    """A result of a definition that has several, or that has scans or reductions over tuples.

    Its stages are those of `Stages`. Lowering cuts them into ops, and merges those that results share.
    """

    results: tuple[int, ...] = ()
    position: int = 0
    """Which of the results it is."""

    @property
    def kind(self) -> str:
        return "compute"

    @property
    def _result(self) -> int:
        return self.results[self.position]

    def shape(self, *shapes: Shape) -> Shape:
        sizes = self._sizes(shapes)
        stages, all_shapes = Stages.of(self.inputs, self.dtypes, self.stages, sizes), self._shapes(sizes)
        for group in stages.groups(self.results):
            for number in stages.scan_order(group)[0] if stages.is_scan(group) else ():
                expect_shape(
                    "the steps of each stage of a scan", all_shapes[number][:1], all_shapes[group[0]][:1]
                )
        unlinked = tuple((shape, body[:5] if body[0] == "tuple" else body) for shape, body in self.stages)
        Compute(self.inputs, self.dtypes, unlinked).shape(*shapes)
        return all_shapes[self._result]

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        stages = self._graph(inputs)
        part = Splitter(stages, self.results, dict(enumerate(inputs)), Piece).part(emit, self._result)
        others = (*self.results[: self.position], *self.results[self.position + 1 :])
        # A node takes its last part for itself, and the other results would then compute that again.
        return emit(Identity(), part) if self._result in stages.upstream(others) else part

    def gradient(self, emit: Emit, source: int, incoming: Part, *inputs: Part) -> Part | None:
        if not self.gradients:  # what has no gradient is refused now, and not when it is compiled
            self._differentiate(self._graph(inputs))
        return super().gradient(emit, source, incoming, *inputs)

    def _stored_parts(self, emit: Emit, stages: Stages, inputs: Sequence[Part]) -> dict[int, Part]:
        splitter = Splitter(stages, self.results, dict(enumerate(inputs)), Piece)
        splitter.part(emit, self._result)
        return splitter.parts


def _operations(body: Formula) -> int:
    """On data, for one element or for one term of a reduction."""
    term = body[4] if body[0] in REDUCTIONS else body
    parts = {part for part in formulas.parts_of(term) if part[0] in (*formulas.BINARY, "call")}
    return max(sum(any(formulas.loads(part)) for part in parts) + (body[0] in REDUCTIONS), 1)


def _stored(x: Tensor) -> Tensor:
    if x.dtype != "bool":
        return tensors.stored(x.shape, lambda i: x[i])
    flags = tensors.stored(x.shape, lambda i: tensors.converted(x[i], "int32"))
    return tensors.compute(x.shape, lambda i: tensors.converted(flags[i], "bool"))


def _loops(body: Formula, sizes: Sequence[Size]) -> tuple[Shape, Formula]:
    """The extents that a stage reduces over, and the term inside."""
    if body[0] not in REDUCTIONS:
        return (), body
    return tuple(dims.maximum(formulas.size_of(extent, sizes), 0) for extent in body[3]), body[4]


def _check_read(what: str, shape: Shape, ranges: list[bounds.Range | None]) -> None:
    for axis, (size, found) in enumerate(zip(shape, ranges, strict=True)):
        # An index that follows from data is clamped, and so needs just one element.
        low, high = found or (0, 0)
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
        return bounds.is_within(bounds.range_of(index, facts), size) and not bounds.follows_from_data(index)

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
