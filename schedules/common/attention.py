"""The parts of a fused attention, `softmax(q kᵀ) v`, as the rules of every target see them."""

import math

import numpy as np

from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.reduction import Softmax
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import BaseKernel, Declined
from tilery.schedules.definition import Definition, Stage

LOWEST = float(np.finfo(np.float32).min)
"""Where a row's largest score starts. Minus infinity would give NaN for a block that is all masked."""


def attention_stages(definition: Definition) -> list[Stage]:
    """The first product, the softmax and the second product. Any other kernel is declined."""
    stages = [stage for position in definition.heavy if (stage := definition.stage_at(position))]
    if [type(stage.op) for stage in stages] != [Matmul, Softmax, Matmul] or len(definition.results) > 1:
        raise Declined("it is no attention")
    return stages


class Attention:
    """An attention kernel being written: its operands, their sizes, and the ops fused around its softmax.

    Attributes:
        score_shape: The first product's, as (*batch, queries, keys).
        result_shape: The second product's. Reshapes may lie between the two, so their batch axes may differ
            in all but their volume.
        depth: The length of a query and of a key.
        width: The length of a value.
    """

    def __init__(self, kernel: BaseKernel) -> None:
        first, softmax, second = attention_stages(kernel.definition)
        self._kernel, (self._scores_at, self._softmax_at, _) = kernel, kernel.definition.heavy
        self._logits_at, self._weights_at = softmax.sources[0], second.sources[0]
        self.q, self.k, self.v = (kernel.tensors[n] for n in (*first.sources, second.sources[1]))
        self.score_shape, self.result_shape = first.shape, second.shape
        self.query_count, self.key_count = first.shape[-2:]
        self.depth, self.width = dims.typical(self.q.shape[-1]), dims.typical(self.v.shape[-1])

    def logit(self, index: Index, score: Expr) -> Expr:
        """An element of the first product after the scale, mask or bias that lies before the softmax."""
        return self._kernel.carry(self._scores_at, self._logits_at, index, score)[1]

    def undefined_weight(self, index: Index) -> Expr:
        """What the second product reads where the softmax is NaN. A guard after it may have replaced that."""
        kernel = self._kernel
        evaluator = kernel.evaluator({kernel.unrounded(self._softmax_at): tensors.constant(math.nan)})
        return loops.bind(evaluator.element(kernel.tensors[self._weights_at].te.op, index))
