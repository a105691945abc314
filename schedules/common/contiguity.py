"""Contiguity analysis: which axes of a tensor expression step through memory with unit stride."""

import functools
from collections.abc import Sequence

from tvm import tirx

from tilery.dsl.operation import Pointwise
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.tensors import Expr, Tensor
from tilery.schedules.common.expressions import (
    TeTensor,
    axes_of,
    body_of,
    loads_in,
    parts_of,
    shape_of,
)
from tilery.schedules.common.kernel import BaseKernel
from tilery.schedules.definition import Definition
from tilery.schedules.storage import Storage


def streaming_variables(kernel: BaseKernel, tensor: TeTensor) -> set[Expr]:
    """The loop variables of `tensor` that step through its largest input with unit stride."""
    largest: dict[TeTensor, tuple[int, set[Expr]]] = {}

    def search(stage: TeTensor) -> tuple[int, set[Expr]]:
        if stage not in largest:
            largest[stage] = 0, set()
            for source, index in loads_in(body_of(stage)):
                if source in kernel.operands:
                    storage = kernel.operands[source].storage
                    volume, axes = dims.typical_volume(storage.shape), storage.long_axes[-1:]
                else:
                    volume, variables = search(source)
                    axes = [axis for axis, variable in enumerate(axes_of(source)) if variable in variables]
                if volume > largest[stage][0]:
                    used = {
                        part for axis in axes for part in parts_of(index[axis]) if isinstance(part, tirx.Var)
                    }
                    largest[stage] = volume, used
        return largest[stage]

    return set() if tensor in kernel.operands else search(tensor)[1]


def ignores_axes(definition: Definition) -> bool:
    """Whether a kernel can be one flat loop: pointwise, over scalars and arrays laid out as its output."""
    out = definition.output
    return all(isinstance(stage.op, Pointwise) for stage in definition.stages) and all(
        dims.volume(s.shape) == 1 or (s.is_whole and (s.shape, s.long_axes) == (out.shape, out.long_axes))
        for s in (*definition.inputs, out)
    )


def walks_as_one(kernel: BaseKernel, tensor: TeTensor, axes: Sequence[int]) -> bool:
    """Whether the loops over these axes of `tensor` can be fused with no index division.

    That holds if every array that they index has them as its innermost axes, in the same order.
    """

    @functools.cache
    def holds(stage: TeTensor, own: tuple[int, ...]) -> bool:
        if stage in kernel.operands:
            return lie_together(kernel.operands[stage].storage, own)
        variables = [axes_of(stage)[axis] for axis in own]
        for source, index in loads_in(body_of(stage)):
            used = [a for v in variables for a, i in enumerate(index) if any(map(v.same_as, parts_of(i)))]
            is_passed_on = len(used) == len(own) and all(
                index[theirs].same_as(axes_of(stage)[ours])
                and shape_of(source)[theirs] == shape_of(stage)[ours]
                for ours, theirs in zip(own, used, strict=True)
            )
            if used and not (is_passed_on and holds(source, tuple(used))):
                return False
        return True

    return holds(tensor, tuple(axes))


def lies_along(kernel: BaseKernel, tensor: Tensor, axis: int) -> bool:
    """Whether a tensor is contiguous along `axis` in the memory that it is read or computed from."""
    if stored := kernel.operands.get(tensor.te.op):
        return stored.storage.long_axes[-1:] == [axis % len(tensor.shape)]
    return axes_of(tensor.te.op)[axis] in streaming_variables(kernel, tensor.te.op)


def lie_together(storage: Storage, axes: Sequence[int]) -> bool:
    """Whether these are the innermost axes of a whole array, in this order."""
    return storage.is_whole and tuple(storage.long_axes[-len(axes) :]) == tuple(axes)
