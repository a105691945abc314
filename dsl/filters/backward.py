"""The op of a gradient node, which expands into the parts that the forward op's `backward` gives."""

from dataclasses import dataclass

from tilery.dsl.filters.reduction import summed_to
from tilery.dsl.operation import Emit, Op, Part, expect_shape
from tilery.dsl.symbolic.dims import Shape


@dataclass(frozen=True)
class Backward(Op, stored_as="Backward"):
    """The gradient of input number `source` of the op `forward`.

    Its inputs are the result's gradient, the forward result and the forward inputs. Lowering replaces it
    with `parts`, after which only the values that those read stay alive.
    """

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
        gradient = self.forward.backward(emit, self.source, *inputs)
        if self.forward.broadcasts:
            return summed_to(emit, gradient, inputs[2 + self.source].shape)
        return gradient
