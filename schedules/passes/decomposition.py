"""Composite ops, such as norms, losses and gradients, become the simpler ops that they are made of."""

from dataclasses import replace

from tilery.dsl.errors import compiling
from tilery.dsl.filters.norms.coefficients import Normalize
from tilery.dsl.filters.norms.instance import InstanceNorm, InstanceStatistics
from tilery.dsl.filters.reshaping import Identity
from tilery.dsl.nodes import TrainingPhase
from tilery.dsl.operation import Op, StateOp
from tilery.dsl.symbolic.lazy_tvm import interruptible
from tilery.schedules.passes.graph import Graph, Maker
from tilery.schedules.passes.tensor import Id, Tensor


def decompose(graph: Graph, fused: bool) -> Graph:
    """Replace each op with its `parts`, and merge equal parts. Each node keeps a tensor of its own."""
    decomposition = _Decomposition(graph, fused)
    for tensor in graph:
        if tensor.op is None or tensor.origin:
            decomposition.tensors[tensor.id] = tensor
        else:
            with compiling(f"{tensor.op.kind} {tensor.name!r}"), interruptible():
                decomposition.add(tensor, tensor.op)
    return replace(graph, tensors=decomposition.tensors)


class _Decomposition:
    def __init__(self, graph: Graph, fused: bool) -> None:
        self.tensors: dict[Id, Tensor] = {}
        self._maker, self._fused = Maker(graph), fused
        self._parts: dict[tuple[Op, tuple[Id, ...]], Tensor] = {}

    def add(self, node: Tensor, op: Op) -> None:
        made: list[Tensor] = []

        def emit(op: Op, *sources: Tensor) -> Tensor:
            key = op, tuple(source.id for source in sources)
            if key in self._parts:
                return self._parts[key]
            # Unfused, the table of statistics would be a second step for one node.
            if self._fused and isinstance(op, InstanceNorm):
                return emit(Normalize(), sources[0], emit(InstanceStatistics(), *sources))
            if isinstance(whole := op.parts(emit, *sources), Tensor):
                return whole
            part = self._part(node, op, sources)
            self.tensors[part.id] = self._parts[key] = part
            made.append(part)
            return part

        last = emit(op, *(self.tensors[id] for id in node.sources))
        is_shared_state = self._fused and last.is_state
        if made and made[-1] is last and not is_shared_state:
            assert last.op is not None
            del self.tensors[last.id], self._parts[last.op, last.sources]
        else:
            last = self._part(node, Identity(), (last,))
        self.tensors[node.id] = replace(
            node, op=last.op, sources=last.sources, varies=last.varies, phase=last.phase
        )

    def _part(self, node: Tensor, op: Op, sources: tuple[Tensor, ...]) -> Tensor:
        assert node.record is not None
        suffix = "statistics" if isinstance(op, InstanceStatistics) else op.kind
        part = self._maker.apply(f"{node.record.name}.{suffix}", op, *sources)
        # A state is taken in the forward pass, so that what it is taken from need not be kept.
        is_state = isinstance(op, StateOp) and not any(source.phase for source in sources)
        phase = TrainingPhase.FORWARD if is_state else node.phase
        return replace(part, varies=part.varies or node.varies, phase=phase, plain_sums=node.plain_sums)
