"""Two layers of one row with few values between them, and any mean before them: a squeeze-and-excite gate.

No dispatch only adds up the parts of a split sum, since the next layer does that as it reads. Layers that are
too small to spread over a GPU share one threadgroup, and so one dispatch.
"""

from collections.abc import Callable, Sequence
from functools import partial

from tilery.dsl.filters.convolution import Conv
from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.reduction import Reduce
from tilery.dsl.operation import Access
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.expressions import TeTensor, shape_of
from tilery.schedules.common.kernel import Declined, Operand, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.stages import Reduction, reductions_under
from tilery.schedules.definition import Definition
from tilery.schedules.gpu import generic
from tilery.schedules.gpu.combining import Team, power_of_two_within
from tilery.schedules.gpu.kernel import THREADS, Kernel, barrier
from tilery.schedules.gpu.limits import FEWEST_THREADS, as_gpu
from tilery.schedules.gpu.tiles import FEWEST_ROWS
from tilery.schedules.gpu.weights import Weight, WeightType
from tilery.schedules.machine import Machine
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.tensor import Tensor
from tilery.schedules.storage import Storage

WIDEST = 256
"""The most values between the layers. Their activation is computed again for each weight that meets them."""


def _is_thin_layer(graph: Graph, tensor: Tensor) -> bool:
    """Whether each output is a sum over all of one row, and there are too few rows for tiles."""
    op = tensor.op
    if type(op) is not Conv and type(op) is not Dense:
        return False
    x, weight = graph.sources(tensor)[:2]
    if dims.fixed((*x.shape, *tensor.shape)) is None or not graph.facts[weight.id].static:
        return False
    rows = dims.typical_volume(tensor.shape) // max(dims.typical(weight.shape[0]), 1)
    is_pointwise = isinstance(op, Dense) or {*x.shape[2:], *weight.shape[2:], *tensor.shape[2:]} == {1}
    return is_pointwise and 0 < rows < FEWEST_ROWS and 0 not in x.shape


def join(graph: Graph, first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Whether `first` is a thin layer before another, or a sum or mean before a pair of them."""
    own, layers = (
        [tensor for tensor in members if tensor.op and tensor.op.access is not Access.POINTWISE]
        for members in (first, second)
    )
    if len(own) != 1 or not layers or not all(_is_thin_layer(graph, layer) for layer in layers):
        return False
    following = {first[-1].id}
    for tensor in second:
        following |= {tensor.id} if following.intersection(tensor.sources) else set()
    if layers[0].sources[0] not in following or own[0].dtype != "float32":
        return False
    if len(layers) == 2:
        is_sum = isinstance(own[0].op, Reduce) and own[0].op.how in ("sum", "mean")
        return is_sum and 0 not in graph[own[0].sources[0]].shape
    return _is_thin_layer(graph, own[0]) and dims.typical_volume(own[0].shape) <= WIDEST


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layers = [stage for position in definition.heavy[-2:] if (stage := definition.stage_at(position))]
    if len(layers) < 2 or len(definition.results) > 1 or any(type(s.op) not in (Conv, Dense) for s in layers):
        raise Declined("it is no pair of layers")
    if dims.fixed(layers[0].shape) is None or dims.typical_volume(layers[0].shape) > WIDEST:
        raise Declined("too many values lie between its layers")
    uses = [source for stage in definition.stages for source in stage.sources]
    weights = [Weight.unmoved(definition, layer) for layer in layers if uses.count(layer.sources[1]) == 1]
    narrow = [weight for weight in weights if weight.type is not WeightType.FLOATS]
    terms = max(dims.typical(s.op.flops(s.shape, *map(definition.shape_at, s.sources))) // 2 for s in layers)
    fills = terms >= as_gpu(machine).busy_groups * FEWEST_THREADS * generic.FEWEST_TERMS
    spreads = bool(knobs.pick("spread", int(fills), (0, 1)))
    return Schedule(
        f"bottleneck, {'spread' if spreads else 'in one threadgroup'}{narrow[0].note if narrow else ''}",
        partial(_emit, narrow, spreads),
        {position: ops for weight in narrow for position, ops in weight.packing.items()},
        {name: table for weight in narrow for name, table in weight.tables.items()},
    )


def _emit(narrow: Sequence[Weight], spreads: bool, kernel: Kernel) -> None:
    for weight in narrow:
        weight.stand_in(kernel)
    *means, first, second = reductions_under(kernel.result, kernel.operands)
    for reduction in (*means, first) if spreads else means:
        generic.emit_parts(kernel, reduction)
    if spreads:
        generic.emit_stage(kernel, generic.Grain(), kernel.result, kernel.output, second)
        return
    with kernel.launch(1) as (_, thread):
        storage = Storage.dense(shape_of(first), "float32", "float32")
        hidden = Operand(loops.allocate(dims.volume(storage.shape), "hidden", scope="shared"), storage)
        _reduce_in_group(kernel, thread, first, hidden.store)
        barrier()
        kernel.operands[first] = hidden
        _reduce_in_group(kernel, thread, second, kernel.finish)


def _reduce_in_group(
    kernel: Kernel, thread: Expr, tensor: TeTensor, write: Callable[[Index, Expr], None]
) -> None:
    """Compute a whole reduction in one threadgroup. Each team of threads takes one output at a time."""
    reduction, shape = Reduction(kernel, tensor), shape_of(tensor)
    outputs, terms = dims.typical_volume(shape), dims.typical(reduction.terms)
    team = Team(kernel.machine, thread, THREADS, power_of_two_within(min(THREADS // outputs, terms)))
    with loops.serial(dims.ceil_div(outputs, THREADS // team.size), "turn") as turn:
        output = loops.bind(turn * (THREADS // team.size) + team.number, "output")
        index = tuple(loops.bind(at, "at") for at in tensors.unravel(output, shape))
        total = loops.allocate(1, "total")
        loops.store(total, 0, reduction.start())
        with loops.serial(dims.ceil_div(terms, team.size), "step") as step:
            term = loops.bind(step * team.size + team.member, "term")
            with loops.only_if(tensors.every([output < outputs, term < terms])):
                reduction.add_term(total, tensors.size(0), index, [*tensors.unravel(term, reduction.extents)])
        whole = team.combined(loops.load(total, 0), reduction.combine)
        loops.branch(tensors.every([output < outputs, team.member == 0]), lambda: write(index, whole))
