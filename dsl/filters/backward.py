"""The op of a gradient node, and the small parts that many gradients are made of."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilery.dsl.operation import Emit, Move, Op, Part, Pointwise, expect_shape
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.dims import Dim, Shape, Size
from tilery.dsl.symbolic.formulas import Builder, Formula, Recorder, in_stages
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Tensor


@dataclass(frozen=True)
class Backward(Op, stored_as="Backward"):
    """Reads the incoming gradient, the forward result and the forward inputs, or as few as it needs."""

    forward: Op
    source: int

    @property
    def kind(self) -> str:
        return f"{self.forward.kind}_gradient"

    def dtype(self, *dtypes: str) -> str:
        self.forward.dtype(*dtypes[2:])
        return super().dtype(dtypes[0], dtypes[2 + self.source])

    def shape(self, *shapes: Shape) -> Shape:
        expect_shape("the forward result", shapes[1], self.forward.shape(*shapes[2:]))
        expect_shape("the incoming gradient", shapes[0], shapes[1])
        return shapes[2 + self.source]

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        return self.forward.backward(emit, self.source, *inputs)


@dataclass(frozen=True)
class Traced(Pointwise, stored_as="Traced"):
    formula: Formula
    sizes: Shape
    """The open sizes that the formula mentions."""

    @property
    def kind(self) -> str:
        return "elementwise"

    def dtype(self, *dtypes: str) -> str:
        return "float32"

    def scalar(self, *values: Expr) -> Expr:
        return Builder(values, sizes=self.sizes)(self.formula)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return elementwise_tensor(self.formula, shape, inputs, self.sizes)


def elementwise_tensor(formula: Formula, shape: Shape, inputs: Sequence[Tensor], sizes: Shape = ()) -> Tensor:
    """A formula over the inputs' values, with broadcasting."""
    element = in_stages(formula, shape, lambda i: Builder([x.broadcast(i) for x in inputs], sizes=sizes))
    return tensors.compute(shape, element)


def _leaves(formula: Formula) -> Iterator[Formula]:
    if formula[0] in ("value", "size"):
        yield formula
    for part in formula[1:]:
        if isinstance(part, tuple):
            yield from _leaves(part)


def pointwise(emit: Emit, function: Callable[..., Expr], *parts: Part) -> Part:
    """A float32 function of scalars as a part. It reads the first part, and those others that it uses."""
    values = [tirx.Var(f"x{number}", part.dtype) for number, part in enumerate(parts)]
    with tensors.size_variables() as variables:
        expression = function(*values)
    if expression.same_as(values[0]):
        return parts[0]
    sizes = Recorder([(variable, ("size", n)) for n, variable in enumerate(variables.values())])

    def record(read: list[int]) -> Formula:
        return sizes.knowing([(values[old], ("value", new)) for new, old in enumerate(read)])(expression)

    used = set(_leaves(record(list(range(len(parts))))))
    read = [number for number in range(len(parts)) if number == 0 or ("value", number) in used]
    return emit(Traced(record(read), tuple(map(Dim.of, variables))), *(parts[number] for number in read))


def divided(emit: Emit, part: Part, count: Size, scale: float = 1.0) -> Part:
    """`part * scale / count`."""
    if (count, scale) == (1, 1):
        return part
    return pointwise(emit, lambda x: x * tensors.ratio(tensors.constant(scale), tensors.real(count)), part)


@dataclass(frozen=True)
class Crop(Move, stored_as="Crop"):
    """A run along one axis. Unlike a slice it clamps nothing, so an open length stays as it is given."""

    axis: int
    start: Size
    length: Size

    def shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][: self.axis], self.length, *shapes[0][self.axis + 1 :])

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        axis, start = self.axis, tensors.size(self.start)
        return tensors.compute(shape, lambda i: inputs[0][tensors.replaced(i, [axis], [i[axis] + start])])


@dataclass(frozen=True)
class Row(Move, stored_as="Row"):
    """One entry of the first axis."""

    row: int

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0][1:]

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, lambda index: inputs[0][(self.row, *index)])
