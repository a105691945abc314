"""ONNX's layers for sequences: the recurrent ones, and attention."""

from collections.abc import Iterator
from functools import partial

from tilery.dsl import filters
from tilery.dsl.errors import GraphError, UnsupportedError
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.recurrent import ACTIVATIONS, DEFAULT_ACTIVATIONS, Recurrence, run_cell
from tilery.dsl.nodes import ImageNode
from tilery.dsl.onnx.call import Call, Operator, Outputs
from tilery.dsl.onnx.subgraphs import by_function

_GATES = {"rnn": "h", "gru": "zrn", "lstm": "iofg"}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_DEFAULTS = {
    "affine": (1.0, 0.0),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1.0,),
}
"""For the activations that take an alpha, or a beta too."""


def _activations(call: Call, usual: tuple[str, ...]) -> Iterator[tuple[str, float, float]]:
    given = [iter(call.attribute(f"activation_{letter}", ())) for letter in ("alpha", "beta")]
    for name in [name.decode().lower() for name in call.attribute("activations", ())] or usual:
        if name not in ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        alpha, beta, *_ = *map(next, given, _DEFAULTS.get(name, ())), 0.0, 0.0
        yield name, alpha, beta


def _recurrent(cell: str, call: Call) -> Outputs:
    directions, count = (
        _DIRECTIONS[call.option("direction", list(_DIRECTIONS))],
        len(DEFAULT_ACTIVATIONS[cell]),
    )
    functions, batch_first = (
        list(_activations(call, DEFAULT_ACTIVATIONS[cell] * 2)),
        call.option("layout", (0, 1)),
    )
    if len(functions) < count * len(directions):
        raise GraphError(f"needs {count} activations for each direction, and has {len(functions)} in all")
    call.ignore("hidden_size")
    x, rows = filters.transpose(call[0], (1, 0, 2)) if batch_first else call[0], call[2].shape[1]
    results = []
    for side, reverse in enumerate(directions):
        op = Recurrence(
            cell,
            _GATES[cell],
            tuple(functions[side * count : (side + 1) * count]),
            reverse,
            has_peepholes=call.has(7),
            has_lengths=call.has(4),
            clip=call.attribute("clip", None),
            resets_product=cell != "gru" or bool(call.attribute("linear_before_reset", 0)),
            couples=bool(call.attribute("input_forget", 0)),
        )
        zero = filters.constant(0.0)
        biases = (
            filters.split(filters.gather(call[3], side), 2, 0)
            if call.has(3)
            else [filters.expand(zero, [rows])] * 2
        )
        sources = [
            apply(Dense(), x, filters.gather(call[1], side), biases[0]),
            filters.gather(call[2], side),
            biases[1],
        ]
        sources += [
            filters.gather(call[n], side, batch_first) if call.has(n) else zero
            for n in range(5, 5 + op.states)
        ]
        sources += [filters.gather(call[7], side)] if call.has(7) else []
        results.append(run_cell(op, *sources, *([call[4]] if call.has(4) else [])))

    def stacked(nodes: tuple[ImageNode, ...], axis: int) -> ImageNode:
        widened = [filters.unsqueeze(node, axis) for node in nodes]
        return filters.concat(widened, axis) if widened[1:] else widened[0]

    steps, *states = zip(*results, strict=True)
    y = filters.transpose(stacked(steps, 2), (1, 0, 2, 3) if batch_first else (0, 2, 1, 3))
    return [y, *(stacked(own, batch_first) for own in states)]


def _attention(call: Call) -> Outputs:
    """Caches, windows and the like are left to ONNX's own definition."""
    is_plain = (
        not call.attribute("softcap", 0)
        and not any(map(call.has, (4, 5, 6)))
        and not any(call.proto.output[1:])
    )
    is_plain &= all(call.attribute(f"{side}_window_size", -1) < 0 for side in ("left", "right"))
    if call.has(3):
        is_plain &= call[3].dtype in ("bool", "float32") and call[3].shape[-1:] == call[1].shape[-2:-1]
    if not is_plain:
        return by_function(call)
    call.ignore("softmax_precision", "qk_matmul_output_mode", "q_num_heads", "kv_num_heads")

    def heads(position: int) -> ImageNode:
        if len(call[position].shape) == 4:
            return call[position]
        count = call.attribute("kv_num_heads" if position else "q_num_heads")
        return filters.transpose(filters.reshape(call[position], (None, None, count, -1)), (0, 2, 1, 3))

    mask, causal = call[3] if call.has(3) else None, bool(call.attribute("is_causal", 0))
    y = filters.attention(
        heads(0), heads(1), heads(2), mask, causal=causal, scale=call.attribute("scale", None)
    )
    return y if len(call[0].shape) == 4 else filters.flatten(filters.transpose(y, (0, 2, 1, 3)), 2)


def _rotary_embedding(call: Call) -> ImageNode:
    x, is_flat = call[0], len(call[0].shape) == 3
    heads = filters.reshape(x, (None, None, call.attribute("num_heads"), -1)) if is_flat else x
    call.ignore("num_heads")
    cos, sin = (filters.gather(call[n], call[3]) if call.has(3) else call[n] for n in (1, 2))
    if turned := call.attribute("rotary_embedding_dim", 0):
        cos, sin = (filters.strided_slice(angles, [0], [turned // 2], -1) for angles in (cos, sin))
    cos, sin = (filters.unsqueeze(angles, 2 if is_flat else 1) for angles in (cos, sin))
    y = filters.rotary_embedding(heads, cos, sin, interleaved=bool(call.attribute("interleaved", 0)))
    return filters.flatten(y, 2) if is_flat else y


OPERATORS = {
    **{cell.upper(): Operator(partial(_recurrent, cell), cell) for cell in _GATES},
    "Attention": Operator(_attention, "attention"),
    "RotaryEmbedding": Operator(_rotary_embedding, "rotary_embedding"),
}
