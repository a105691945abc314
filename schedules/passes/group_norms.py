"""Group norms, by way of each channel's statistics, which one threaded pass over a channels-last image finds.

PyTorch exports one as an instance norm between two reshapes. Taken at its word, that transposes twice.
"""

from tilery.dsl.filters.blocks import Upsample
from tilery.dsl.filters.norms.coefficients import Normalize
from tilery.dsl.filters.norms.group import GroupNorm, GroupStatistics, PooledStatistics
from tilery.dsl.filters.norms.instance import InstanceStatistics
from tilery.dsl.filters.reshaping import Reshaping
from tilery.dsl.filters.sizes import Filled
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims
from tilery.schedules.passes.values import Value, derive, link_readers


def with_group_norms(values: list[Value]) -> list[Value]:
    """The values, each after those that it now reads. What is no longer read may go."""
    link_readers(values)
    arranged: list[Value] = []
    for value in values:
        if not value.static:
            arranged += _rewrite(value)
        arranged.append(value)
    return arranged


def _rewrite(value: Value) -> list[Value]:
    """Change what `value` is computed from, if it ends a group norm, and return the values added."""
    added: list[Value] = []

    def add(name: str, op: Op, *sources: Value) -> Value:
        added.append(derive(f"{value.name}.{name}", op, *sources))
        return added[-1]

    def channel_statistics(x: Value) -> Value:
        # Only the means and the variances are read, so gamma, beta and epsilon may be anything.
        ones, one = add("ones", Filled(x.shape[1:2], 1.0)), add("one", Filled((), 1.0))
        return add("channels", InstanceStatistics(), x, ones, ones, one)

    if isinstance(value.op, GroupStatistics) and _has_pixels(value.sources[0]):
        epsilon = add("epsilon", Filled((), value.op.epsilon))
        value.op, value.sources = (
            PooledStatistics(value.op.groups),
            (channel_statistics(*value.sources), epsilon),
        )
    elif found := _between_reshapes(value):
        x, groups, (gamma, beta, epsilon) = found
        table = add("statistics", PooledStatistics(groups), channel_statistics(x), epsilon)
        for_each_channel = Upsample((dims.typical(x.shape[1]) // groups,))
        gamma, beta = add("gamma", for_each_channel, gamma), add("beta", for_each_channel, beta)
        value.op, value.sources = GroupNorm(), (x, gamma, beta, table)
    return added


def _has_pixels(x: Value) -> bool:
    return len(x.shape) > 2 and 0 not in x.shape and isinstance(x.shape[1], int)


def _between_reshapes(value: Value) -> tuple[Value, int, tuple[Value, ...]] | None:
    """The image, the groups and the norm's parameters, if nothing else needs the steps between."""
    if not isinstance(value.op, Reshaping) or not isinstance(value.sources[0].op, Normalize):
        return None
    (normalized,) = value.sources
    grouped, table = normalized.sources
    if not isinstance(grouped.op, Reshaping) or type(table.op) is not InstanceStatistics:
        return None
    (x,), groups, between = grouped.sources, grouped.shape[1], {grouped, table, normalized}
    is_private = all(step.is_on_the_way and {*step.readers} <= {*between, value} for step in between)
    is_grouping = x.shape == value.shape and _has_pixels(x) and x.shape[0] == grouped.shape[0]
    if is_private and is_grouping and isinstance(groups, int) and groups and x.shape[1] % groups == 0:
        return x, groups, table.sources[1:]
    return None
