"""The gradient of a norm at zero.

A norm, a distance or a standard deviation is written, and exported, as a root of a sum of powers. At zero
the chain rule multiplies the root's infinite slope by the powers' zero one. PyTorch's functions give 0.
"""

from dataclasses import dataclass

from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.arithmetic import Add, Divide, Multiply
from tilery.dsl.filters.logic import Cast
from tilery.dsl.filters.mathematics import FixedPower, Function
from tilery.dsl.filters.neurons import Linear
from tilery.dsl.filters.pooling import AvgPool
from tilery.dsl.filters.reduction import Reduce
from tilery.dsl.filters.reshaping import Identity
from tilery.dsl.nodes import ConstantNode, Filter, ImageNode, upstream
from tilery.dsl.operation import Move, Op, Pointwise
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.tensors import Expr


@dataclass(frozen=True)
class NormRootGradient(Pointwise, stored_as="NormRootGradient"):
    """From the gradient of the root, and the sum that it was taken of."""

    exponent: float

    def scalar(self, *values: Expr) -> Expr:
        incoming, total = values
        root = FixedPower(self.exponent)
        return tensors.select(total == 0, 0, root.derivative(0, incoming, root.function(total), total))


def norm_root_gradient(maker: Filter, incoming: ImageNode) -> ImageNode | None:
    """The gradient of the source of `maker` if that takes the root of a norm, and otherwise None."""
    op = maker.op
    exponent = op.exponent if isinstance(op, FixedPower) else 0.5 if op == Function("sqrt") else 1
    if 0 < exponent < 1 and _is_sum_of_powers(maker.sources[0]):
        return apply(NormRootGradient(exponent), incoming, maker.sources[0])
    return None


def _is_sum_of_powers(total: ImageNode) -> bool:
    waiting, seen = [total], {total}
    for node in waiting:
        if node.filter is None:
            return False
        if not _is_power(node.filter):
            terms = _terms(node.filter)
            if not terms:
                return False
            waiting += [term for term in terms if term not in seen]
            seen.update(terms)
    return True


def _is_power(maker: Filter) -> bool:
    """Whether its own gradient is 0 wherever its value is."""
    op, sources = maker.op, maker.sources
    is_square = isinstance(op, Multiply) and sources[0] is sources[1]
    return is_square or op == Function("absolute") or (isinstance(op, FixedPower) and op.exponent > 1)


def _terms(maker: Filter) -> list[ImageNode]:
    """The sources that it only adds up, scales or moves. There are none if it does anything else."""
    op, sources = maker.op, list(maker.sources)
    if isinstance(op, Multiply):
        return [source for source in sources if not _is_scale(source)]
    return sources if isinstance(op, Add) else sources[:1] if _is_linear(op) else []


def _is_scale(factor: ImageNode) -> bool:
    """Whether it is a stored array, an input, a mask, or a count that follows from sizes."""
    if factor.filter is None or isinstance(factor.filter.op, Cast):
        return True
    return not factor.shape and all(n.filter or isinstance(n, ConstantNode) for n in upstream([factor]))


def _is_linear(op: Op) -> bool:
    if isinstance(op, Reduce):
        return op.kind in ("reduce_sum", "reduce_mean")
    return isinstance(op, Move | Identity | Divide | AvgPool) or (isinstance(op, Linear) and not op.shift)
