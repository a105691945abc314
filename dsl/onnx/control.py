"""ONNX's If, Loop and Scan."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx

from tilery.dsl import filters
from tilery.dsl.errors import GraphError, ShapeError, TileryError, UnsupportedError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.composite import number
from tilery.dsl.filters.control import Choose, Flag, loop
from tilery.dsl.filters.counting import measured, trimmed
from tilery.dsl.nodes import ImageNode
from tilery.dsl.onnx.appending import appending_axis, joined
from tilery.dsl.onnx.call import Call, Operator
from tilery.dsl.onnx.known import Known
from tilery.dsl.onnx.scope import TensorSequence, Value, declared
from tilery.dsl.onnx.subgraphs import captured_by, run_graph
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape, Size

FEW_TURNS = 32
"""A loop of up to so many is written out, which lets it train and run on any target."""
MOST_WRITTEN_OUT = 2048
"""So is one of up to so many, if its shapes change from turn to turn."""
ENDLESS = 2**31 - 1
"""Exporters write a loop with no count of turns as one with at least so many."""

Turn: TypeAlias = Callable[[Known | ImageNode, list[Value]], list[Value]]
"""From a turn's number and the carried values, the next ones and then the turn's rows."""


def _if(call: Call) -> list[Value]:
    graphs = {True: call.attribute("then_branch"), False: call.attribute("else_branch")}
    condition = call.sizes(0)[0] if isinstance(call.value(0), Known) else None
    if condition is not None and (certain := dims.extremes(condition))[0] == certain[1] in (0, 1):
        return run_graph(call, graphs[bool(certain[0])])
    if condition is None:
        return _chosen(call, None, *(run_graph(call, graph) for graph in graphs.values()))
    assumed = dict(call.scope.conditions)
    with contextlib.suppress(GraphError, ShapeError, UnsupportedError):
        results = _chosen(call, condition, *(run_graph(call, graph) for graph in graphs.values()))
        if call.scope.conditions == assumed:
            return results
    # One branch cannot be imported, or the two differ in rank, as around a squeeze.
    call.scope.conditions = assumed
    is_taken = bool(found) if isinstance(found := declared(condition), int) else call.scope.guess()
    call.scope.conditions.setdefault((condition, int(is_taken)), call.title)
    return run_graph(call, graphs[is_taken])


def _chosen(call: Call, condition: Size | None, thens: list[Value], elses: list[Value]) -> list[Value]:
    scope, flag = call.scope, apply(Flag(), filters.reshape(call[0], ()))

    def one(a: Value, b: Value) -> Value:
        if isinstance(a, TensorSequence) and isinstance(b, TensorSequence) and len(a.items) == len(b.items):
            return TensorSequence(
                tuple(scope.tensor(one(*pair)) for pair in zip(a.items, b.items, strict=True))
            )
        if isinstance(a, Known) and isinstance(b, Known) and condition is not None:
            is_small = a.array.shape == b.array.shape and a.array.size <= 64 and a.dtype.kind in "ib"
            if is_small and a.dtype == b.dtype:
                return Known.of(
                    a.array.astype(object) * condition + b.array.astype(object) * (1 - condition), a.dtype
                )
        sides = scope.node_of(a), scope.node_of(b)
        shapes = [scope.open_shape(side) for side in sides]
        if len(shapes[0]) != len(shapes[1]):
            raise UnsupportedError(
                f"its branches give {' and '.join(map(dims.show, shapes))}, which differ in rank"
            )

        def size(m: Size, n: Size) -> Size:
            if m == n:
                return m
            if condition is not None and not dims.counted_in((m, n)):
                return m * condition + n * (1 - condition)
            return measured(apply(Choose((), condition), flag, number(m), number(n)), most=dims.maximum(m, n))

        return apply(Choose(tuple(map(size, *shapes)), condition), flag, *sides)

    return [one(*pair) for pair in zip(thens, elses, strict=True)]


def _written_out(call: Call, turns: int, firsts: list[Value], turn: Turn) -> list[Value]:
    """The first carried value says whether to go on, and must be known."""
    carried, rows = firsts, list[list[Value]]()
    for count in range(turns):
        if not isinstance(carried[0], Known):
            raise UnsupportedError("its condition depends on data")
        if not call.scope.pinned(carried[0], call.title).item():
            break
        results = turn(Known.of(count, np.int64), carried)
        carried, rows = results[: len(firsts)], [*rows, results[len(firsts) :]]
    if not rows and len(call.proto.output) >= len(firsts):
        raise UnsupportedError("takes no turn, so the shape of its rows is not known")
    columns = (
        [filters.unsqueeze(call.scope.node_of(row), 0) for row in own] for own in zip(*rows, strict=True)
    )
    return [*carried, *(filters.concat(column, 0) for column in columns)]


def _rolled(call: Call, turns: Size | ImageNode, firsts: list[Value], turn: Turn) -> list[Value]:
    scope, always = call.scope, [_is_true(firsts[0])]
    starts = [filters.reshape(scope.node_of(firsts[0]), ()), *map(scope.node_of, firsts[1:])]
    reads = [scope.values[name] for name in call.proto.input if name]
    outer = [
        item for value in reads for item in (value.items if isinstance(value, TensorSequence) else [value])
    ]
    earlier = {symbol for value in outer for symbol in dims.counted_in(scope.sizes_of(value))}

    def body(count: ImageNode, carried: list[ImageNode]) -> list[ImageNode]:
        results = turn(count, [Known.of(True), *carried[1:]])
        always.append(_is_true(results[0]))
        return [filters.reshape(scope.node_of(results[0]), ()), *map(scope.node_of, results[1:])]

    def rows_for(row: ImageNode) -> Shape:
        if isinstance(turns, ImageNode) or not (isinstance(turns, dims.Dim) or turns < ENDLESS):
            raise UnsupportedError("gives a row for each turn, and no bound on its turns follows from shapes")
        if not earlier.issuperset(dims.counted_in(shape := scope.open_shape(row))):
            raise UnsupportedError("gives rows whose shape depends on the data of their turn")
        return (dims.maximum(turns, 0), *shape)

    limit = turns if isinstance(turns, ImageNode) else number(turns)
    nodes = [value for value in outer if isinstance(value, ImageNode)]
    tag = scope.new_prefix(call.output_name)
    try:
        taken, lasts = loop(tag, limit, starts, body, nodes, rows_for, is_conditional=lambda: not all(always))
    except ShapeError as error:
        raise UnsupportedError(
            f"its turns are not known from shapes, and its shapes change ({error})"
        ) from None
    rows = lasts[len(firsts) :]
    return [*lasts[: len(firsts)], *(rows if all(always) else (trimmed(own, taken) for own in rows))]


def _rolled_with_appends(
    call: Call, turns: Size | ImageNode, firsts: list[Value], turn: Turn, appends: Mapping[int, int]
) -> list[Value]:
    """Each turn appends to an empty value, and so gives a row. `appends` has the axes, by position."""
    starts = {position: call.scope.node_of(firsts[position]) for position in appends}
    axes = {position: arguments.axis_of(starts[position], axis) for position, axis in appends.items()}
    empties = {position: _emptied(call, starts[position], axis) for position, axis in axes.items()}
    kept = [position for position in range(len(firsts)) if position not in appends]

    def own_turn(count: Known | ImageNode, carried: list[Value]) -> list[Value]:
        given = {**empties, **dict(zip(kept, carried, strict=True))}
        results = turn(count, [given[position] for position in range(len(firsts))])
        return [*(results[position] for position in (*kept, *appends)), *results[len(firsts) :]]

    results = _rolled(call, turns, [firsts[position] for position in kept], own_turn)
    lasts = dict(zip((*kept, *appends), results, strict=False))
    for position, axis in axes.items():
        first, added = starts[position], joined(call.scope.node_of(lasts[position]), axis)
        is_empty = call.scope.open_shape(first)[axis] == 0
        lasts[position] = added if is_empty else filters.concat([first, added], axis)
    return [*(lasts[position] for position in range(len(firsts))), *results[len(firsts) :]]


def _emptied(call: Call, x: ImageNode, axis: int) -> ImageNode:
    shape = call.scope.open_shape(x)
    return filters.expand(filters.cast(number(0), x.dtype), (*shape[:axis], 0, *shape[axis + 1 :]))


def _is_true(value: Value) -> bool:
    return isinstance(value, Known) and not value.is_open and bool(value.array.all())


def _looped(
    call: Call, turns: Size | ImageNode, firsts: list[Value], turn: Turn, appends: Mapping[int, int]
) -> list[Value]:
    if isinstance(turns, int) and 0 < turns <= FEW_TURNS:
        with contextlib.suppress(UnsupportedError):
            return _written_out(call, turns, firsts, turn)
    try:
        return _rolled_with_appends(call, turns, firsts, turn, appends)
    except UnsupportedError as obstacle:
        fixed = None if isinstance(turns, ImageNode) else declared(turns)
        if isinstance(fixed, int) and not isinstance(turns, ImageNode):
            with contextlib.suppress(TileryError):
                results = _written_out(call, min(fixed, MOST_WRITTEN_OUT), firsts, turn)
                if fixed <= MOST_WRITTEN_OUT or (
                    isinstance(results[0], Known) and not results[0].array.any()
                ):
                    call.scope.conditions.update({} if turns == fixed else {(turns, fixed): call.title})
                    return results
        raise obstacle from None


def _own_inputs(call: Call, first: int) -> list[Value]:
    return [
        call.scope.values[name]
        for name in call.proto.input[first : len(call.proto.input) - len(captured_by(call.proto))]
    ]


def _loop(call: Call) -> list[Value]:
    graph = call.attribute("body")
    turns: Size | ImageNode = 2**62
    if call.has(0):
        turns = call.sizes(0)[0] if isinstance(call.value(0), Known) else filters.reshape(call[0], ())

    def turn(count: Known | ImageNode, carried: list[Value]) -> list[Value]:
        goes_on, *others = run_graph(call, graph, [count, *carried])
        return [goes_on if call.has(1) else Known.of(True), *others]

    firsts = [call.value(1) if call.has(1) else Known.of(True), *_own_inputs(call, 2)]
    appends = {}
    for position, first in enumerate(firsts[1 : len(graph.input) - 1], 1):
        if not isinstance(first, TensorSequence):
            element = onnx.helper.np_dtype_to_tensor_dtype(call.scope.type_of(call.proto.input[position + 1]))
            if (axis := appending_axis(graph, position, element)) is not None:
                appends[position] = axis
    return _looped(call, turns, firsts, turn, appends)[1:]


def _scan(call: Call) -> list[Value]:
    if call.opset < 9:
        raise UnsupportedError("is supported only from opset 9")
    graph, count, inputs = call.attribute("body"), call.attribute("num_scan_inputs"), _own_inputs(call, 0)
    states, scanned = inputs[:-count], list(map(call.scope.node_of, inputs[-count:]))

    def settings(name: str, length: int) -> Sequence[int]:
        found: Sequence[int] = call.attribute(name, None) or [0] * length
        return found

    axes = list(map(arguments.axis_of, scanned, settings("scan_input_axes", count)))
    lengths = [call.scope.open_shape(x)[axis] for x, axis in zip(scanned, axes, strict=True)]
    call.scope.conditions.update(
        {(other, lengths[0]): call.title for other in lengths if other != lengths[0]}
    )
    directions = settings("scan_input_directions", count)

    def turn(step: Known | ImageNode, carried: list[Value]) -> list[Value]:
        at = call.scope.node_of(step)
        rows = (
            filters.gather(x, -1 - at if back else at, a)
            for x, a, back in zip(scanned, axes, directions, strict=True)
        )
        return [carried[0], *run_graph(call, graph, [*carried[1:], *rows])]

    results = _looped(call, lengths[0], [Known.of(True), *states], turn, {})[1:]
    rows = list(map(call.scope.node_of, results[len(states) :]))
    places = zip(
        rows,
        settings("scan_output_axes", len(rows)),
        settings("scan_output_directions", len(rows)),
        strict=True,
    )
    for position, (y, axis, back) in enumerate(places, len(states)):
        order = list(range(1, len(y.shape)))
        order.insert(arguments.axis_of(y, axis), 0)
        results[position] = filters.transpose(
            filters.strided_slice(y, [None], [None], steps=-1) if back else y, order
        )
    return results


OPERATORS = {"If": Operator(_if, ""), "Loop": Operator(_loop, ""), "Scan": Operator(_scan, "")}
