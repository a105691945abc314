"""The tables of rewrites: norms and activations as exporters spell them, and the ops that replace them."""

import math

from tilery.dsl.filters.arithmetic import Add, Divide, Multiply, Subtract
from tilery.dsl.filters.blocks import Upsample
from tilery.dsl.filters.mathematics import FixedPower, Function
from tilery.dsl.filters.neurons import Gelu, Sigmoid, Silu, Tanh
from tilery.dsl.filters.norms.coefficients import Normalize
from tilery.dsl.filters.norms.group import GroupNorm, GroupStatistics, PooledStatistics
from tilery.dsl.filters.norms.instance import InstanceStatistics
from tilery.dsl.filters.norms.layer import RmsNorm, Standardize
from tilery.dsl.filters.reduction import Reduce, Softmax
from tilery.dsl.filters.reshaping import Reshaping
from tilery.dsl.filters.sizes import Filled
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims
from tilery.schedules.passes.patterns import (
    Emit,
    Match,
    Number,
    Pattern,
    Replacement,
    Rewrite,
    applied,
    one_of,
    product,
)
from tilery.schedules.passes.tensor import Tensor


def _over_root(numerator: Pattern, radicand: Pattern) -> Pattern:
    """The pattern for `numerator / sqrt(radicand)`, in each way that exporters write it."""
    root = one_of(applied(Function("sqrt"), radicand), applied(FixedPower(0.5), radicand))
    inverse = one_of(
        applied(FixedPower(-0.5), radicand),
        applied(Function("reciprocal"), root),
        applied(Divide(), Number(1), root),
    )
    return one_of(applied(Divide(), numerator, root), applied(Multiply(), numerator, inverse))


# Layer norm: (x - mean) / sqrt(variance + epsilon). It reduces twice, which is more than fusion joins.

_CENTRED = applied(Subtract(), "x", applied(Reduce, "x", same_op="mean"))
_SQUARE = one_of(applied(Multiply(), _CENTRED, _CENTRED), applied(FixedPower(2.0), _CENTRED))
_VARIANCE = applied(Add(), applied(Reduce, _SQUARE, same_op="mean"), "epsilon")
_LAYER_NORM = _over_root(_CENTRED, _VARIANCE)


def _is_layer_norm(match: Match) -> bool:
    is_mean = match["mean"].how == "mean" and match["mean"].keepdims
    return is_mean and dims.volume(match["epsilon"].shape) == 1 and match.root.shape == match["x"].shape


def _layer_norm(match: Match, _: Emit) -> Replacement:
    return Standardize(match["mean"].axes), (match["x"], match["epsilon"])


# RMS norm: x / sqrt(mean(x²) + epsilon)

_MEAN_SQUARE = applied(
    Reduce, one_of(applied(Multiply(), "x", "x"), applied(FixedPower(2.0), "x")), same_op="mean"
)
_RMS_NORM = _over_root("x", applied(Add(), _MEAN_SQUARE, "epsilon"))


def _rms_norm(match: Match, _: Emit) -> Replacement:
    return RmsNorm(match["mean"].axes), (match["x"], match["epsilon"])


# Group norm, from each channel's statistics, which one pass over a channels-last image finds. PyTorch
# exports it as an instance norm between two reshapes. Taken at its word, that would transpose twice.

_GROUPED = applied(Reshaping, "x", name="grouped")
_STATISTICS = applied(InstanceStatistics(), _GROUPED, "gamma", "beta", "epsilon")
_EXPORTED_GROUP_NORM = applied(Reshaping, applied(Normalize(), _GROUPED, _STATISTICS))


def _is_image(match: Match) -> bool:
    x = match["x"].shape
    return len(x) > 2 and 0 not in x and isinstance(x[1], int) and not match.graph.facts[match.root.id].static


def _is_group_norm(match: Match) -> bool:
    x, (images, groups, *_) = match["x"].shape, match["grouped"].shape
    if not (_is_image(match) and match.is_exclusive and x == match.root.shape and x[0] == images):
        return False
    return isinstance(groups, int) and groups > 0 and x[1] % groups == 0


def _channel_statistics(x: Tensor, emit: Emit) -> Tensor:
    # Only the means and the variances are read, so gamma, beta and epsilon may be anything.
    ones, one = emit("ones", Filled(x.shape[1:2], 1.0)), emit("one", Filled((), 1.0))
    return emit("channels", InstanceStatistics(), x, ones, ones, one)


def _group_statistics(match: Match, emit: Emit) -> Replacement:
    op = match["op"]
    epsilon = emit("epsilon", Filled((), op.epsilon))
    return PooledStatistics(op.groups), (_channel_statistics(match["x"], emit), epsilon)


def _group_norm(match: Match, emit: Emit) -> Replacement:
    x, groups = match["x"], match["grouped"].shape[1]
    table = emit("statistics", PooledStatistics(groups), _channel_statistics(x, emit), match["epsilon"])
    gamma, beta = (emit(role, Upsample((x.shape[1] // groups,)), match[role]) for role in ("gamma", "beta"))
    return GroupNorm(), (x, gamma, beta, table)


# Log-softmax: (x - max) - log(Σ exp(x - max)). As one op, it keeps the digits of a result near zero.

_SHIFTED = applied(Subtract(), "x", applied(Reduce, "x", same_op="max"))
_TOTAL = applied(Reduce, applied(Function("exp"), _SHIFTED), same_op="sum")
_LOG_SOFTMAX = applied(Subtract(), _SHIFTED, applied(Function("log"), _TOTAL))


def _is_log_softmax(match: Match) -> bool:
    axes = match["max"].axes
    return bool(match["max"] == Reduce("max", axes, True) and match["sum"] == Reduce("sum", axes, True))


NORMS = (
    Rewrite(
        _LOG_SOFTMAX, lambda match, _: (Softmax(match["max"].axes, log=True), (match["x"],)), _is_log_softmax
    ),
    Rewrite(_LAYER_NORM, _layer_norm, _is_layer_norm),
    Rewrite(_RMS_NORM, _rms_norm, lambda match: _is_layer_norm(match) and match.is_exclusive),
    Rewrite(applied(GroupStatistics, "x", same_op="op"), _group_statistics, _is_image),
    Rewrite(_EXPORTED_GROUP_NORM, _group_norm, _is_group_norm),
)

# Activations. One op is cheaper than its parts, and later passes can tell what it is.

_HALF, _ONE, _CUBIC = Number(0.5), Number(1), Number(0.044715)
_ROOT_TWO, _ROOT_HALF, _SLOPE = Number(math.sqrt(2)), Number(math.sqrt(0.5)), Number(math.sqrt(2 / math.pi))


def is_part_of_gelu(value: float) -> bool:
    """Whether the value is one of the constants that the patterns for GELU look for."""
    return any(number.fits(value) for number in (_HALF, _ONE, _CUBIC, _ROOT_TWO, _ROOT_HALF, _SLOPE))


_ERF = applied(Function("erf"), one_of(applied(Divide(), "x", _ROOT_TWO), product("x", _ROOT_HALF)))
_CUBE = one_of(applied(FixedPower(3.0), "x"), product("x", "x", "x"))
_TANH = applied(
    Tanh(),
    one_of(
        product(_SLOPE, applied(Add(), "x", one_of(product(_CUBIC, _CUBE), product(_CUBIC, "x", "x", "x")))),
        product(_SLOPE, "x", applied(Add(), _ONE, product(_CUBIC, "x", "x"))),
    ),
)


def _activation(pattern: Pattern, op: Op) -> Rewrite:
    """The row that replaces `pattern` with `op`. It does not apply if a gradient reads the parts."""
    return Rewrite(
        pattern,
        lambda match, _: (op, (match["x"],)),
        lambda match: match.is_exclusive and match.root.shape == match["x"].shape,
    )


ACTIVATIONS = (
    _activation(product("x", applied(Sigmoid(), "x")), Silu()),
    _activation(product("x", _HALF, applied(Add(), _ERF, _ONE)), Gelu("none")),
    _activation(product("x", _HALF, applied(Add(), _TANH, _ONE)), Gelu("tanh")),
)
