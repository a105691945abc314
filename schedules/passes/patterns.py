"""Patterns over the typed graph, and the one matcher that applies a table of rewrites."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tilery.dsl.filters.arithmetic import Add, Multiply
from tilery.dsl.operation import Op
from tilery.schedules.passes.graph import Graph, Maker
from tilery.schedules.passes.tensor import Tensor

_COMMUTATIVE = (Add, Multiply)


@dataclass(frozen=True)
class Number:
    """A one-element constant of about this value."""

    value: float

    def fits(self, found: float | None) -> bool:
        return found is not None and math.isclose(found, self.value, rel_tol=1e-6)


@dataclass(frozen=True)
class Apply:
    """An op on operands that match in turn. A sum or a product matches in either order.

    Attributes:
        op: The op itself, or a class of ops.
        name: What the match calls the tensor.
        same_op: Matches that share this label must be of equal ops, such as means over the same axes.
    """

    op: Op | type[Op]
    operands: tuple["Pattern", ...]
    name: str | None = None
    same_op: str | None = None


@dataclass(frozen=True)
class OneOf:
    options: tuple["Pattern", ...]


Pattern: TypeAlias = str | Number | Apply | OneOf
"""A string matches any tensor, and the same one wherever it is repeated."""


def applied(
    op: Op | type[Op], *operands: Pattern, name: str | None = None, same_op: str | None = None
) -> Apply:
    return Apply(op, operands, name, same_op)


def one_of(*options: Pattern) -> OneOf:
    return OneOf(options)


def product(*factors: Pattern) -> Pattern:
    """The factors multiplied one after another, in any order."""
    if len(factors) == 2:
        return applied(Multiply(), *factors)
    splits = ((factors[:n] + factors[n + 1 :], last) for n, last in enumerate(factors))
    return one_of(*dict.fromkeys(applied(Multiply(), product(*rest), last) for rest, last in splits))


@dataclass(frozen=True)
class Match:
    """What a pattern found. `match[name]` is a tensor, or for a `same_op` label an op."""

    graph: Graph
    root: Tensor
    bound: Mapping[str, Any]
    inner: tuple[Tensor, ...] = ()
    """The matched ops other than the root."""

    def __getitem__(self, name: str) -> Any:
        return self.bound[name]

    @property
    def is_exclusive(self) -> bool:
        """Whether nothing else reads the inner tensors, so that a rewrite frees them."""
        own = {self.root.id, *(tensor.id for tensor in self.inner)}
        return all(reader.id in own for tensor in self.inner for reader in self.graph.readers[tensor.id])

    def binding(self, name: str | None, value: object) -> "Match | None":
        """The match with `name` bound to `value`, or None if it is bound to something else."""
        if name is None:
            return self
        if name in self.bound:
            return self if self.bound[name] == value else None
        return Match(self.graph, self.root, {**self.bound, name: value}, self.inner)


Emit: TypeAlias = Callable[..., Tensor]
"""`emit(name, op, *sources)` adds a tensor ahead of the root."""
Replacement: TypeAlias = tuple[Op, tuple[Tensor, ...]]
"""The op and the sources that the root gets."""


@dataclass(frozen=True)
class Rewrite:
    """One row of a table: where `pattern` matches and `condition` holds, `replacement` applies."""

    pattern: Pattern
    replacement: Callable[[Match, Emit], Replacement]
    condition: Callable[[Match], bool] = lambda _: True


def matches(pattern: Pattern, tensor: Tensor, match: Match) -> Iterator[Match]:
    """Each way to extend `match` so that `pattern` matches `tensor`."""
    if isinstance(pattern, str):
        yield from filter(None, [match.binding(pattern, tensor)])
    elif isinstance(pattern, Number):
        if tensor.record and pattern.fits(tensor.record.number) and not tensor.varies:
            yield match
    elif isinstance(pattern, OneOf):
        for option in pattern.options:
            yield from matches(option, tensor, match)
    else:
        yield from _matches_op(pattern, tensor, match)


def _matches_op(pattern: Apply, tensor: Tensor, match: Match) -> Iterator[Match]:
    is_kind = isinstance(tensor.op, pattern.op) if isinstance(pattern.op, type) else tensor.op == pattern.op
    is_root = tensor is match.root
    if not is_kind or len(tensor.sources) != len(pattern.operands) or not (is_root or tensor.can_be_elided):
        return
    named = match.binding(pattern.name, tensor)
    if (named := named and named.binding(pattern.same_op, tensor.op)) is None:
        return
    sources = match.graph.sources(tensor)
    for order in (sources, sources[::-1]) if isinstance(tensor.op, _COMMUTATIVE) else (sources,):
        found = [named if is_root else replace(named, inner=(*named.inner, tensor))]
        for operand, source in zip(pattern.operands, order, strict=True):
            found = [extended for so_far in found for extended in matches(operand, source, so_far)]
        yield from found


def _root_kinds(pattern: Pattern) -> tuple[type[Op], ...]:
    if isinstance(pattern, OneOf):
        return tuple(itertools.chain(*map(_root_kinds, pattern.options)))
    assert isinstance(pattern, Apply), "a pattern's root must be an op"
    return (pattern.op if isinstance(pattern.op, type) else type(pattern.op),)


def rewrite(graph: Graph, table: Sequence[Rewrite]) -> Graph:
    """Apply the first row that fits to each tensor. What is no longer read is left to `remove_dead`."""
    rows = [(_root_kinds(row.pattern), row) for row in table]
    maker, tensors, is_changed = Maker(graph), list[Tensor](), False
    for tensor in graph:
        fits = (
            (row, match)
            for kinds, row in rows
            if isinstance(tensor.op, kinds)
            for match in matches(row.pattern, tensor, Match(graph, tensor, {}))
            if row.condition(match)
        )
        if found := next(fits, None):
            tensors += _replacing(*found, maker)
            is_changed = True
        else:
            tensors.append(tensor)
    return graph.having(tensors) if is_changed else graph


def _replacing(row: Rewrite, match: Match, maker: Maker) -> list[Tensor]:
    """The tensors that take the root's place: any that the row adds, and then the changed root."""
    root, added = match.root, list[Tensor]()

    def emit(name: str, op: Op, *sources: Tensor) -> Tensor:
        tensor = maker.apply(f"{root.name}.{name}", op, *sources)
        # A part of the backward pass stays in it, even if it reads only the forward pass.
        added.append(replace(tensor, phase=root.phase or None, plain_sums=root.plain_sums))
        return added[-1]

    op, sources = row.replacement(match, emit)
    record = root.record and replace(root.record, op=op)  # so that a profile shows what it became
    return [*added, replace(root, op=op, sources=tuple(source.id for source in sources), record=record)]
