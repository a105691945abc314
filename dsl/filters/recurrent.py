"""Recurrent layers. One product takes the inputs of all the steps, and a loop then runs the cell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilery.dsl import checks
from tilery.dsl.errors import ArgumentError, ShapeError
from tilery.dsl.filters import arguments, neurons
from tilery.dsl.filters.arguments import Values, apply, filter_function, operands
from tilery.dsl.filters.composite import Composite, filled, gradients, number
from tilery.dsl.filters.control import loop
from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.indexing import Gather, expand, gather, require_indices, split, strided_slice
from tilery.dsl.filters.logic import cast, greater, less, where
from tilery.dsl.filters.reshaping import concat, identity, unsqueeze
from tilery.dsl.filters.weighted import given_weight, output_count
from tilery.dsl.nodes import ImageNode, Operand, ParameterNode
from tilery.dsl.operation import broadcast, expect_shape
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape

GATES = {"rnn": "h", "gru": "rzn", "lstm": "ifgo"}
"""In PyTorch's order."""
ACTIVATIONS: dict[str, Callable[[ImageNode, float, float], ImageNode]] = {
    "tanh": lambda x, *_: neurons.tanh(x),
    "sigmoid": lambda x, *_: neurons.sigmoid(x),
    "relu": lambda x, *_: neurons.relu(x),
    "softsign": lambda x, *_: neurons.softsign(x),
    "softplus": lambda x, *_: neurons.softplus(x),
    "affine": lambda x, a, b: x * a + b,
    "leakyrelu": lambda x, a, _: neurons.leaky_relu(x, a),
    "thresholdedrelu": lambda x, a, _: where(greater(x, a), x, 0),
    "scaledtanh": lambda x, a, b: neurons.tanh(x * b) * a,
    "hardsigmoid": neurons.hard_sigmoid,
    "elu": lambda x, a, _: neurons.elu(x, a),
}
DEFAULT_ACTIVATIONS = {"rnn": ("tanh",), "gru": ("sigmoid", "tanh"), "lstm": ("sigmoid", "tanh", "tanh")}


@dataclass(frozen=True)
class Recurrence(Composite, stored_as="Recurrence"):
    """Each step's output, followed by the last states, as (steps + states, batch, features).

    Its inputs are the projected steps, the recurrent weight and bias, the first states, and then the
    peepholes and each sequence's length if it has those.

    Attributes:
        gates: Their letters, in the order of the weights' rows.
        activations: Each is a name and two numbers.
        resets_product: Whether a GRU's reset gate scales the product, as in PyTorch, and not the state.
        couples: Whether an LSTM forgets as much as it takes in.
    """

    cell: str
    gates: str
    activations: tuple[tuple[str, float, float], ...]
    reverse: bool = False
    has_peepholes: bool = False
    has_lengths: bool = False
    clip: float | None = None
    resets_product: bool = True
    couples: bool = False
    roles = ("weight", "bias")

    @property
    def kind(self) -> str:
        return self.cell

    @property
    def states(self) -> int:
        return 2 if self.cell == "lstm" else 1

    def dtype(self, *dtypes: str) -> str:
        if self.has_lengths:
            require_indices(dtypes[-1])
        return super().dtype(*dtypes[: len(dtypes) - self.has_lengths])

    def shape(self, *shapes: Shape) -> Shape:
        x, weight, bias, *others = shapes
        if len(x) != 3 or len(weight) != 2:
            raise ShapeError(
                f"needs (steps, batch, features) and a matrix; got {dims.show(x)}, {dims.show(weight)}"
            )
        if dims.falls_short(x[0], 1):
            raise ShapeError("needs at least one step")
        rows, state = len(self.gates) * weight[1], (x[1], weight[1])
        expect_shape("the recurrent weight", weight, (rows, weight[1]))
        expect_shape("the projected input", x, (*x[:2], rows))
        expect_shape("the recurrent bias", bias, (rows,))
        for first in others[: self.states]:
            expect_shape("a first state, once broadcast,", broadcast(first, state), state)
        extras = [(3 * weight[1],)] * self.has_peepholes + [x[1:2]] * self.has_lengths
        for given, wanted in zip(others[self.states :], extras, strict=True):
            expect_shape("the peepholes or lengths", given, wanted)
        return (x[0] + self.states, *state)

    def _activated(self, number: int, x: ImageNode, clips: bool = True) -> ImageNode:
        name, alpha, beta = self.activations[number]
        return ACTIVATIONS[name](
            neurons.clip(x, -self.clip, self.clip) if self.clip and clips else x, alpha, beta
        )

    def _cell(
        self, x: ImageNode, states: Sequence[ImageNode], weights: Sequence[ImageNode]
    ) -> list[ImageNode]:
        (weight, bias, *peepholes), h = weights, states[0]

        def by_gate(values: ImageNode, axis: int = -1) -> dict[str, ImageNode]:
            return dict(zip(self.gates, split(values, len(self.gates), axis), strict=True))

        product = apply(Dense(), h, weight, bias)
        if self.cell == "rnn":
            return [self._activated(0, product + x)]
        if self.cell == "gru":
            given, own = by_gate(x), by_gate(product)
            reset, keep = (self._activated(0, given[gate] + own[gate]) for gate in "rz")
            if self.resets_product:
                past = reset * own["n"]
            else:
                past = apply(Dense(), reset * h, by_gate(weight, 0)["n"], by_gate(bias)["n"])
            return [(1 - keep) * self._activated(1, given["n"] + past) + keep * h]
        sums = by_gate(product + x)
        holes = dict(zip("iof", split(peepholes[0], 3, 0), strict=True)) if peepholes else {}

        def gate(letter: str, c: ImageNode) -> ImageNode:
            return self._activated(0, sums[letter] + holes[letter] * c if holes else sums[letter])

        take = gate("i", states[1])
        keep = 1 - take if self.couples else gate("f", states[1])
        c = keep * states[1] + take * self._activated(1, sums["g"])
        return [gate("o", c) * self._activated(2, c, clips=False), c]

    def _step(
        self,
        time: ImageNode,
        x: ImageNode,
        states: Sequence[ImageNode],
        weights: Sequence[ImageNode],
        lengths: Sequence[ImageNode],
    ) -> list[ImageNode]:
        """The next states, and then the output."""
        new = self._cell(x, states, weights)
        if not lengths:
            return [*new, new[0]]
        is_live = unsqueeze(less(time, cast(lengths[0], "int64")), 1)
        return [*(where(is_live, *pair) for pair in zip(new, states, strict=True)), where(is_live, new[0], 0)]

    def _operands(
        self, inputs: Sequence[ImageNode]
    ) -> tuple[list[ImageNode], list[ImageNode], list[ImageNode]]:
        """The first states, the weights, and any lengths."""
        x, weight, bias, *others = inputs
        firsts = [expand(first, (x.shape[1], weight.shape[1])) for first in others[: self.states]]
        peepholes = others[self.states : self.states + self.has_peepholes]
        return firsts, [weight, bias, *peepholes], others[self.states + self.has_peepholes :]

    def _loop(
        self,
        purpose: str,
        inputs: Sequence[ImageNode],
        firsts: Sequence[ImageNode],
        backwards: bool,
        body: Callable[[ImageNode, list[ImageNode]], Sequence[ImageNode]],
    ) -> list[ImageNode]:
        steps = inputs[0].shape[0]
        return loop(
            f"{self!r} {purpose}",
            number(steps),
            firsts,
            lambda turn, carried: body(number(steps - 1) - turn if backwards else turn, carried),
            inputs,
            lambda row: (steps, *row.shape),
            backwards=backwards,
        )[1]

    def compose(self, *inputs: ImageNode) -> ImageNode:
        firsts, weights, lengths = self._operands(inputs)

        def body(time: ImageNode, states: list[ImageNode]) -> list[ImageNode]:
            return self._step(time, _row(inputs[0], time), states, weights, lengths)

        *lasts, outputs = self._loop("outputs", inputs, firsts, self.reverse, body)
        return concat([outputs, *(unsqueeze(last, 0) for last in lasts)], 0)

    def compose_gradient(self, source: int, incoming: ImageNode, *inputs: ImageNode) -> ImageNode:
        """Backpropagation through time. The states before each step are computed again, and stored."""
        firsts, weights, lengths = self._operands(inputs)
        x, count = inputs[0], self.states

        def remember(time: ImageNode, states: list[ImageNode]) -> list[ImageNode]:
            return [*self._step(time, _row(x, time), states, weights, lengths)[:-1], *states]

        history = self._loop("states", inputs, firsts, self.reverse, remember)[count:]

        def unwind(time: ImageNode, carried: list[ImageNode]) -> list[ImageNode]:
            row, *states = (_row(rows, time) for rows in (x, *history))
            results = self._step(time, row, states, weights, lengths)
            seeds = zip(results, [*carried[:count], _row(incoming, time)], strict=True)
            found = gradients({identity(result): seed for result, seed in seeds}, [*states, *weights, row])
            return [
                *found[:count],
                *(a + b for a, b in zip(carried[count:], found[count:], strict=False)),
                found[-1],
            ]

        ends = [_row(incoming, number(x.shape[0] + n)) for n in range(count)]
        totals = [filled(weight.shape, 0) for weight in weights]
        reads = [*inputs, incoming, *history]
        *found, for_x = self._loop("gradients", reads, [*ends, *totals], not self.reverse, unwind)
        for_firsts = gradients(dict(zip(firsts, found, strict=False)), inputs[3 : 3 + count])
        return [for_x, *found[count : count + 2], *for_firsts, *found[count + 2 :]][source]


def _row(x: ImageNode, time: ImageNode) -> ImageNode:
    return apply(Gather(0), x, time)


def run_cell(op: Recurrence, *sources: ImageNode, name: str | None = None) -> list[ImageNode]:
    """The outputs, and the last states, which are named `<name>.h` and `<name>.c`."""
    whole = apply(op, *sources, name=name and f"{name}.cell")
    lasts = (gather(whole, n - op.states, name=name and f"{name}.{'hc'[n]}") for n in range(op.states))
    return [strided_slice(whole, [0], [-op.states], name=name), *lasts]


def _layer(
    cell: str,
    activations: Sequence[str],
    x: ImageNode,
    features: int | None,
    state: "Operand | Sequence[Operand] | None",
    reverse: bool,
    lengths: "Operand | None",
    weights: Sequence[Values] | None,
    seed: int | None,
    name: str | None,
) -> list[ImageNode]:
    given = [None] * 4 if weights is None else checks.listed(weights)
    if given is None or len(given) != 4:
        raise ArgumentError("weights must be PyTorch's four: weight_ih, weight_hh, bias_ih and bias_hh")
    given[1], known = given_weight(given[1], None, 2)
    size = output_count("features", features, known[1] if known else None)
    if len(arguments.node(x).shape) != 3:
        raise ShapeError(f"needs an input laid out as (steps, batch, features), and got {dims.show(x.shape)}")
    rows = len(GATES[cell]) * size
    shapes = {
        "weight_ih": (rows, x.shape[2]),
        "weight_hh": (rows, size),
        "bias_ih": (rows,),
        "bias_hh": (rows,),
    }
    weight_ih, weight_hh, bias_ih, bias_hh = nodes = [
        arguments.parameter_node(role, values, shape, arguments.uniform(role, size, seed))
        for values, (role, shape) in zip(given, shapes.items(), strict=True)
    ]
    is_new = [getattr(node, "owner", True) is None for node in nodes]
    functions = tuple((activation, 0.0, 0.0) for activation in activations)
    op = Recurrence(
        cell, GATES[cell], functions, checks.flag("reverse", reverse), has_lengths=lengths is not None
    )
    firsts = [0.0] * op.states if state is None else [state] if op.states == 1 else checks.listed(state)
    if firsts is None or len(firsts) != op.states:
        raise ArgumentError("an LSTM's state is a pair, (h, c)")
    projected = apply(Dense(), x, weight_ih, bias_ih, name=name and f"{name}.inputs")
    extras = [*operands(x, *firsts)[1:], *([] if lengths is None else operands(lengths))]
    results = run_cell(op, projected, weight_hh, bias_hh, *extras, name=name)
    for node, is_own in zip(nodes, is_new, strict=True):
        if is_own and isinstance(node, ParameterNode) and node.role:
            node.owner = results[0].filter
    return results


@filter_function
def lstm(
    x: ImageNode,
    features: int | None = None,
    state: Sequence[Operand] | None = None,
    *,
    reverse: bool = False,
    lengths: "Operand | None" = None,
    weights: Sequence[Values] | None = None,
    seed: int | None = None,
    name: str | None = None,
) -> list[ImageNode]:
    """One layer and direction of PyTorch's `LSTM` over (steps, batch, features): the outputs, `h` and `c`.

    Args:
        state: The first `h` and `c`, each (batch, features). By default they are zeros.
        reverse: Run from the last step to the first. `concat` the outputs of both for a bidirectional layer.
        lengths: Each sequence's steps. Beyond those its outputs are zeros, and its state stays.
        weights: PyTorch's `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`. By default they are drawn.
    """
    return _layer(
        "lstm", DEFAULT_ACTIVATIONS["lstm"], x, features, state, reverse, lengths, weights, seed, name
    )


@filter_function
def gru(
    x: ImageNode,
    features: int | None = None,
    state: "Operand | None" = None,
    *,
    reverse: bool = False,
    lengths: "Operand | None" = None,
    weights: Sequence[Values] | None = None,
    seed: int | None = None,
    name: str | None = None,
) -> list[ImageNode]:
    """One layer and direction of PyTorch's `GRU`: the outputs, and `h`. It is called as `lstm` is."""
    return _layer(
        "gru", DEFAULT_ACTIVATIONS["gru"], x, features, state, reverse, lengths, weights, seed, name
    )


@filter_function
def rnn(
    x: ImageNode,
    features: int | None = None,
    state: "Operand | None" = None,
    *,
    activation: str = "tanh",
    reverse: bool = False,
    lengths: "Operand | None" = None,
    weights: Sequence[Values] | None = None,
    seed: int | None = None,
    name: str | None = None,
) -> list[ImageNode]:
    """One layer and direction of PyTorch's `RNN`, with "tanh" or "relu". It is called as `gru` is."""
    chosen = checks.choice("activation", activation, ("tanh", "relu"))
    return _layer("rnn", [chosen], x, features, state, reverse, lengths, weights, seed, name)
