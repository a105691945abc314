"""Which elements of its inputs a region of a tensor expression depends on, found by interpreting its indices.

Nothing is compiled. Index arithmetic is evaluated with NumPy, and whatever comes from an input is unknown:
an unknown condition takes both branches, and an unknown index reads the whole axis.
"""

import operator

import numpy as np
from tvm import te, tirx

from tilery.dsl.symbolic.tensors import dtype_of, identity

OPERATORS = {
    **{name: getattr(operator, name.lower()) for name in ("Add", "Sub", "Mul", "FloorDiv")},
    **{name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")},
    "FloorMod": operator.mod,
    "Div": lambda a, b: (a - np.fmod(a, b)) // b,
    "Mod": np.fmod,
    "Min": np.minimum,
    "Max": np.maximum,
    "And": np.logical_and,
    "Or": np.logical_or,
}


def needed(result, inputs, box):
    """A mask for each of the placeholders `inputs`."""
    masks = {identity(x.op): np.zeros(_shape(x), bool) for x in inputs}
    stages = _stages(result, {})
    masks |= {key: np.zeros(_shape(stage), bool) for key, stage in stages.items()}
    masks[identity(result.op)][tuple(slice(*side) for side in box)] = True
    for key, stage in reversed(stages.items()):
        (body,), loops = stage.op.body, []
        if isinstance(body, tirx.Reduce):
            body, loops = body.source[0], list(body.axis)
        extents = [int(loop.dom.extent) for loop in loops]
        outer, inner = np.argwhere(masks[key]), np.argwhere(np.ones(extents, bool))
        points = np.hstack([np.repeat(outer, len(inner), 0), np.tile(inner, (len(outer), 1))])
        values = {identity(axis.var): points[:, n] for n, axis in enumerate([*stage.op.axis, *loops])}
        _Walk(values, masks).mark(body, np.ones(len(points), bool))
    return [masks[identity(x.op)] for x in inputs]


def _shape(tensor):
    return tuple(int(size) for size in tensor.shape)


def _stages(tensor, found):
    """Each after those that it reads."""
    if isinstance(tensor.op, te.ComputeOp) and identity(tensor.op) not in found:
        for source in tensor.op.input_tensors:
            _stages(source, found)
        found[identity(tensor.op)] = tensor
    return found


def _is_load(e):
    return type(e).__name__ == "Call" and e.op.name.endswith("tensor_load")


def _is_table(tensor):
    """Whether it is computed from its own index alone."""
    return isinstance(tensor.op, te.ComputeOp) and not tensor.op.input_tensors and not tensor.op.reduce_axis


def _operands(e):
    kind = type(e).__name__
    if kind in ("IntImm", "FloatImm", "Var"):
        return []
    if kind == "Select":
        return [e.condition, e.true_value, e.false_value]
    if kind == "Call":
        return list(e.args)[_is_load(e) :]
    return [e.value] if kind == "Cast" else [e.a, e.b] if hasattr(e, "b") else [e.a]


class _Walk:
    def __init__(self, values, masks):
        self.values, self.masks, self.marked = values, masks, {}

    def value(self, e):
        """An integer or a truth value at each point, or None if it is unknown."""
        if identity(e) not in self.values:
            self.values[identity(e)] = self._evaluate(e)
        return self.values[identity(e)]

    def _evaluate(self, e):
        kind = type(e).__name__
        if kind == "IntImm":
            return np.array(int(e.value), dtype_of(e))
        if dtype_of(e) not in ("int64", "int32", "bool") or (_is_load(e) and not _is_table(e.args[0])):
            return None
        operands = [self.value(operand) for operand in _operands(e)]
        if any(operand is None for operand in operands):
            return None
        if _is_load(e):
            table = e.args[0].op
            places = {identity(axis.var): at for axis, at in zip(table.axis, operands, strict=True)}
            return _Walk(places, {}).value(table.body[0])
        others = {"Cast": lambda x: x.astype(dtype_of(e)), "Not": np.logical_not, "Select": np.where}
        return (OPERATORS | others)[kind](*operands)

    def may_be(self, truth, condition):
        """The points at which the condition can have that truth value."""
        kind = type(condition).__name__
        if kind in ("And", "Or"):
            a, b = self.may_be(truth, condition.a), self.may_be(truth, condition.b)
            return a & b if truth == (kind == "And") else a | b
        value = self.value(condition)
        return np.True_ if value is None else value == truth

    def mark(self, e, live):
        """Record what `e` reads at the `live` points."""
        live = live & ~self.marked.get(identity(e), np.False_)
        if not live.any():
            return
        self.marked[identity(e)] = live | self.marked.get(identity(e), np.False_)
        operands = _operands(e)
        if isinstance(e, tirx.Select):
            can_hold, can_fail = (self.may_be(truth, e.condition) for truth in (True, False))
            for operand, reached in zip(operands, (can_hold & can_fail, can_hold, can_fail), strict=True):
                self.mark(operand, live & reached)
            return
        for operand in operands:
            self.mark(operand, live)
        if _is_load(e):
            index = [self.value(operand) for operand in operands]
            at = [slice(None) if i is None else np.broadcast_to(i, live.shape)[live] for i in index]
            self.masks[identity(e.args[0].op)][tuple(at)] = True
