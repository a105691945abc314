"""`Op.input_box` against what each op's definition depends on, for seeded random boxes."""

import itertools
import math
import random

import dependencies
import numpy as np
import pytest
from depth import one_in
from filter_cases import CASES
from tvm import te

import tilery as ty
from tilery.dsl.filters import bits, logic, neurons, pooling, quantization, resizing, scaling, sizes
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.norms import group, instance, layer
from tilery.dsl.filters.padding import Pad
from tilery.dsl.filters.reshaping import matching_runs
from tilery.dsl.filters.window import window_of
from tilery.dsl.operation import Op
from tilery.dsl.saving.attributes import built_in_ops
from tilery.dsl.snapshot import take_snapshot
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.dims import Dim, Symbol

BOXES_PER_USE = 6
USES_PER_OP = 60
LARGEST_BOX = 1000
BASES = {
    *("StateOp", "Pointwise", "Move", "Binary", "Arithmetic", "Neuron", "Update", "Blocks", "Reshaping"),
    *("Weighted", "Pool", "ScaledResize", "Composite", "ControlScalar", "GivesIndices", "Procedure"),
}
"""Abstract classes."""
ALL = range(8)
LOOSE = {
    # Which rows of a table, or which channels of labels, a box has decides whether an input is read at all.
    "Slopes": {0: ALL, 1: ALL},
    "InstanceStatistics": dict.fromkeys(ALL, ALL),
    "BatchStatistics": dict.fromkeys(ALL, ALL),
    "RunningStatistics": dict.fromkeys(ALL, ALL),
    "PooledStatistics": {1: ALL},
    "NormSums": {1: ALL, 2: ALL},
    "WithoutClass": {0: ALL},
    # Unused rows, and the unused stored statistics.
    "NormGradient": {2: [0]},
    "TrainingBatchNorm": {3: ALL, 4: ALL},
    # A small box may miss some taps.
    "ConvTranspose": {1: [2, 3, 4]},
    "ConvGradient": {1: [2, 3, 4]},
    "ConvWeightGradient": {0: [2, 3, 4]},
}
"""By input, the axes on which a box may be larger than it must. Elsewhere an override is exact."""


def is_mixed(old, new):
    """Whether a reshape both splits an axis and merges a piece of it with another."""
    runs = ((old[a], new[b]) for a, b in matching_runs(old, new))
    return any(all(sum(size > 1 for size in side) > 1 for side in run) for run in runs)


def loose_axes(op, source, shapes):
    """The axes on which the box of an input need not be the smallest."""
    window = getattr(getattr(op, "forward", op), "window", None)
    if window:  # a box includes the gaps between the taps, even at its edges
        has_gaps = max(window.dilation) > 1 or any(map(int.__gt__, window.stride, window.kernel))
        is_plain = op.stored_name in ("Conv", "AvgPool") and window.padding == ((0, 0),) * len(window.kernel)
        if has_gaps and not (is_plain and not window.ceil_mode):
            return [2, 3, 4]
    if isinstance(op, resizing.Resize) and op.region:
        return ALL
    match op.stored_name:
        case "ReflectGradient":
            return [axis for axis, border in enumerate(op.borders) if border != (0, 0)]
        case "BorderGradient" | "ResizeGradient" | "Cumulative":  # the last runs along whole lines
            return [op.axis]
        case "Reshape" if is_mixed(shapes[0], op.shape(*shapes)):
            return ALL
        case "FixedPower" if op.exponent == 0:
            return ALL
        case "Traced" if source == 0:  # it is passed even if unused, for its shape
            return ALL
    return LOOSE.get(op.stored_name, {}).get(source, [])


def windows(chance):
    for rank in (1, 2, 3) * 8:
        x = ty.tensor("x", [None, 6, *[None] * rank])
        shape = (2, 6, *(chance.randint(7, 12 - rank) for _ in range(rank)))
        kernel, stride = ([chance.randint(1, 3) for _ in range(rank)] for _ in range(2))
        dilation, groups = chance.choice([1, 1, 2]), chance.choice([1, 2, 3, 6])
        uneven = [(chance.randrange(k), chance.randrange(k)) for k in kernel]
        padding = chance.choice([0, "same", "same_lower", uneven])
        ceil_mode = not isinstance(padding, str) and chance.random() < 0.5
        pool = chance.choice([ty.max_pool, ty.avg_pool, ty.l2_pool])
        for y in (
            ty.conv(x, 12, kernel, stride, padding, dilation, groups),
            ty.conv_transpose(x, 12, kernel, stride, padding, 0, groups, dilation=dilation),
            pool(x, kernel, stride, padding, dilation=dilation, ceil_mode=ceil_mode),
        ):
            yield y, shape


def moves(chance):
    x, shape = ty.image("x", 8), (2, 8, 6, 10)
    for mode in ("constant", "reflect", "edge", "wrap") * 4:
        yield ty.pad(x, [chance.randint(-2, 3) for _ in range(4)], mode), shape
    for step in (1, 2, 3, -1, -2):
        yield ty.strided_slice(x, [1, 2][:: step // abs(step)], [None, None], (2, 3), step), shape
    for function, mode in itertools.product((ty.depth_to_space, ty.space_to_depth), ("CRD", "DCR")):
        yield function(x, 2, mode), shape
    for target in ((None, 2, 4, *x.shape[2:]), (None, None, -1), (-1, 1, x.shape[3])):
        yield ty.reshape(x, target), shape
    yield ty.reshape(ty.tensor("x", (6, 4)), (4, 6)), (6, 4)
    yield ty.upsample(x, 5), shape
    yield ty.concat([x, ty.pad(x, (0, 1)), x], 3), shape
    yield apply(Pad(((0, 0), (0, 0), (-7, 9), (1, 1)), "constant"), x), shape
    for coordinates, mode in itertools.product(resizing.COORDINATES, resizing.RADII):
        size = (None, None, chance.randint(1, 14), chance.randint(1, 14))
        rounding = chance.choice([*resizing.ROUNDINGS, "outward"])
        antialias = mode != "nearest" and chance.random() < 0.5
        region = (((0, 1), (1, 1)),) * 2 + (((9, 10), (1, 5)), ((-1, 4), (3, 4)))
        options = {"region": region} if coordinates == "tf_crop_and_resize" else {}
        yield (
            apply(resizing.Resize(size, (None,) * 4, mode, coordinates, rounding, antialias, **options), x),
            shape,
        )
    yield apply(scaling.OnnxResize((None,) * 4, (None, None, (3, 2), (1, 2)), "linear"), x), shape


def extremes(v):
    both = te.comm_reducer(
        lambda a, b: (te.min(a[0], b[0]), te.max(a[1], b[1])), lambda a, b: (te.max_value(a), te.min_value(b))
    )
    k = te.reduce_axis((0, v.shape[-1]))
    return te.compute(v.shape[:-1], lambda *i: both((v(*i, k), v(*i, k)), axis=k))


def others():
    x, shape = ty.image("x", 4), (2, 4, 6, 6)
    classes = ty.tensor("classes", (2, 6, 6), "int64")
    normalized = ty.instance_norm(x)
    nodes = [
        ty.max_pool(x, 5, 1, 2),
        apply(pooling.MaxIndices(window_of(x, 2, 2, 1, 0), False), x),
        apply(layer.Standardize((2, 3)), x, ty.constant(1e-5)),
        apply(layer.RmsNorm((3,)), x, ty.constant(1e-5)),
        apply(
            group.PooledStatistics(2),
            apply(instance.InstanceStatistics(), *normalized.filter.sources),
            ty.constant(1e-5),
        ),
        apply(sizes.Require(()), x),
        apply(sizes.Sizes((2, 3), (2,))),
        apply(sizes.Count(3)),
        apply(logic.RoundToBfloat16(), x),
        apply(bits.Reinterpret("int32"), x),
        apply(quantization.Centre(), ty.quantize_linear(x, 0.1)),
        apply(neurons.Bound(True), x, ty.constant(1.0)),
        apply(neurons.Rectify(), x, x),
        ty.batch_norm(x, frozen=True),
        ty.sqrt(ty.reduce_sum(x * x, 1)),
        ty.elementwise(lambda v: v * v, x),
        ty.compute(lambda v: te.compute(v.shape, lambda *i: v(*i) * 2), x),
        ty.compute(extremes, x, gradient=lambda low, high, v: v)[0],
        ty.loss(x, "softmax_cross_entropy", labels=classes),
        ty.loss(x, "softmax_cross_entropy", labels=classes, ignore_index=1),
        ty.loss(x, "softmax_cross_entropy", labels="t", class_weights=np.ones(4)),
        ty.loss(x, "softmax_cross_entropy", labels=ty.softmax(x), class_weights=np.ones(4)),
    ]
    return [(node, shape) for node in nodes]


def graphs():
    """Each with the shapes of its open inputs. Where it can be trained, so is its training graph."""
    chance = random.Random(0)
    made = [(ty.Graph(y), {"x": shape}) for y, shape in (*windows(chance), *moves(chance), *others())]
    made += [(row.graph(), {name: x.shape for name, x in row.inputs().items()}) for row in CASES]
    for graph, shapes in made:
        yield graph, shapes
        try:
            yield ty.training_graph(graph.results[-1], source_gradient="dy"), shapes
        except (ty.UnsupportedError, ty.DTypeError, ty.ShapeError):
            continue
    loss = ty.reduce_sum(ty.dense(ty.tensor("x", (2, 3)), 2))
    for optimizer in (
        ty.SGD(0.1, momentum=0.9, weight_decay=0.1, clip_norm=1),
        ty.Adam(0.1),
        ty.RMSProp(0.1),
    ):
        yield ty.training_graph(loss, optimizer), {}


def defined(op, *inputs):
    """The tensor expression of an op, through its parts if it has some."""
    result = op.parts(defined, *inputs)
    return op.define(op.shape(*(x.shape for x in inputs)), *inputs) if result is None else result


def placeholders(types):
    return [tensors.placeholder(shape, dtype, f"x{n}") for n, (shape, dtype) in enumerate(types)]


class Typed:
    def __init__(self, shape, dtype):
        self.shape, self.dtype = shape, dtype


@pytest.fixture(scope="module")
def uses():
    """By op class, each op with its inputs' shapes and types: for nodes, and for their parts."""
    found = {}

    def emit(op, *inputs):
        found.setdefault(op.stored_name, {})[op, tuple((x.shape, x.dtype) for x in inputs)] = None
        op.parts(emit, *inputs)
        return Typed(op.shape(*(x.shape for x in inputs)), op.dtype(*(x.dtype for x in inputs)))

    for graph, given in graphs():
        snapshot = take_snapshot(graph)[0]
        given = {node.handle: node.shape for node in graph.inputs} | given
        shapes, values = {**snapshot.array_shapes, **given}, snapshot.bind(given)
        for handle, record in snapshot.records.items():
            if handle in snapshot.labels:
                shapes[handle] = shapes[snapshot.labels[handle].like]
            elif record.op:
                inputs = [Typed(shapes[source], snapshot.records[source].dtype) for source in record.sources]
                op = record.op.with_sizes(
                    lambda s, known=values: 2 if isinstance(s, dims.Counted) else known[s]
                )
                shapes[handle] = (1,) if op.stored_name in STEERING - {"Trim"} else emit(op, *inputs).shape
    return {name: list(each) for name, each in found.items()}


def random_box(shape, chance):
    def interval(size):
        start = chance.choice([0, size - 1, chance.randrange(size), chance.randrange(size)])
        return start, chance.choice([start + 1, chance.randint(start + 1, size)])

    box = tuple(map(interval, shape))
    return box if math.prod(stop - start for start, stop in box) < LARGEST_BOX else random_box(shape, chance)


def samples(uses, name):
    chance = random.Random(name)
    for op, types in chance.sample(uses[name], min(len(uses[name]), USES_PER_OP)):
        shape = op.shape(*(shape for shape, _ in types))
        if 0 not in shape:
            whole = [boxes.whole(shape)] if dims.volume(shape) < LARGEST_BOX else []
            yield op, types, [*(random_box(shape, chance) for _ in range(BOXES_PER_USE)), *whole]


STEERING = {"Check", "Choose", "Flag", "Measure", "SizeOf", "Trim"}
"""They come with sizes that depend on data, of which no box can be drawn."""
NAMES = sorted({op.stored_name for op in built_in_ops()} - BASES - STEERING)


@pytest.mark.parametrize("name", NAMES)
@one_in(2)
def test_a_box_holds_what_the_definition_needs_and_no_more(name, uses):
    assert name in uses, "no graph here has this op: add a row to CASES, or a node to `others`"
    for op, types, output_boxes in samples(uses, name):
        if type(op).input_box is Op.input_box:
            shapes = [shape for shape, _ in types]
            assert op.input_box(output_boxes[0], *shapes) == tuple(map(boxes.whole, shapes))
            continue
        shapes, inputs = [shape for shape, _ in types], placeholders(types)
        with tensors.size_variables():
            result = defined(op, *inputs)
        for box in output_boxes:
            masks = dependencies.needed(result.te, [x.te for x in inputs], box)
            for source, (found, mask) in enumerate(zip(op.input_box(box, *shapes), masks, strict=True)):
                where = f"input {source} of {op} on {shapes}, for {box}: {found}"
                assert all(0 <= a <= b <= n for (a, b), n in zip(found, mask.shape, strict=True)), where
                assert mask[tuple(slice(*side) for side in found)].sum() == mask.sum(), where
                loose = loose_axes(op, source, shapes)
                if not mask.any():
                    assert loose or any(start == stop for start, stop in found), where
                for axis, at in enumerate(np.argwhere(mask).T if mask.any() else ()):
                    assert axis in loose or found[axis] == (at.min(), at.max() + 1), where


@pytest.mark.parametrize("name", NAMES)
def test_open_sizes_give_the_same_boxes(name, uses):
    def opened(size, label):
        values[symbol := Symbol(label)] = size
        return Dim.of(symbol)

    for op, types, output_boxes in samples(uses, name):
        shapes = [shape for shape, _ in types]
        for box in output_boxes[:3]:
            values = {}
            open_box = tuple((opened(a, f"start{n}"), opened(b, f"stop{n}")) for n, (a, b) in enumerate(box))
            # A size of 1 stays, since it decides broadcasting. So do weights, which must match a kernel.
            open_shapes = [
                tuple(opened(n, f"size{n}") if n > 1 and (number == 0 or not op.roles) else n for n in shape)
                for number, shape in enumerate(shapes)
            ]
            found = op.input_box(open_box, *open_shapes)
            evaluated = tuple(tuple(dims.evaluate_shape(side, values) for side in each) for each in found)
            exact = op.input_box(box, *shapes)
            if name in ("Reshape", "Resize"):  # which cannot tell that an open size equals their fixed one
                pairs = zip(itertools.chain(*evaluated), itertools.chain(*exact), strict=True)
                assert all(a <= start and stop <= b for (a, b), (start, stop) in pairs), (op, shapes, box)
            else:
                assert evaluated == exact, (op, shapes, box)


def test_the_halo_of_a_convolution():
    y = ty.conv(ty.image("x", 8), 8, kernel=3, stride=2, padding=1, groups=2)
    shapes = (1, 8, 32, 32), (8, 4, 3, 3), (8,)
    x, weight, bias = y.filter.op.input_box(((0, 1), (5, 7), (0, 4), (4, 8)), *shapes)
    assert x == ((0, 1), (4, 8), (0, 8), (7, 16))
    assert (weight, bias) == (((5, 7), (0, 4), (0, 3), (0, 3)), ((5, 7),))
