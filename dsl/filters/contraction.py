"""Einstein summation, as a chain of matrix products."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tilery.dsl.errors import ArgumentError, ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import apply, filter_function, operands
from tilery.dsl.filters.composite import Composite, counting
from tilery.dsl.filters.indexing import transpose
from tilery.dsl.filters.logic import equal, where
from tilery.dsl.filters.matrices import matmul
from tilery.dsl.filters.reduction import reduce_sum
from tilery.dsl.filters.reshaping import identity, reshape
from tilery.dsl.nodes import ImageNode, Operand
from tilery.dsl.operation import broadcast, same_number_type
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape, Size

_TERM = r"[A-Za-z]*(\.\.\.)?[A-Za-z]*"
_EQUATION = re.compile(rf"{_TERM}(,{_TERM})*(->{_TERM})?")
_BROADCAST_LETTERS = "01234567"


@dataclass(frozen=True)
class Einsum(Composite, stored_as="Einsum"):
    """Each axis has a letter, and an ellipsis has become digits."""

    terms: tuple[str, ...]
    result: str

    def dtype(self, *dtypes: str) -> str:
        return same_number_type(*dtypes)

    def sizes(self, shapes: Sequence[Shape]) -> dict[str, Size]:
        found: dict[str, Size] = {}
        for term, shape in zip(self.terms, shapes, strict=True):
            for letter, size in zip(term, shape, strict=True):
                try:
                    (found[letter],) = broadcast((found.get(letter, 1),), (size,))
                except ShapeError:
                    raise ShapeError(
                        f"the axis {letter!r} has the sizes {found[letter]} and {size}"
                    ) from None
        return found

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(map(self.sizes(shapes).__getitem__, self.result))

    def compose(self, *inputs: ImageNode) -> ImageNode:
        pending = [_without_ones(term, x) for term, x in zip(self.terms, inputs, strict=True)]
        term, x = pending.pop(0)
        while pending:
            other, y = pending.pop(0)
            later = self.result + "".join(own for own, _ in pending)
            term, x = _product(_summed(term, x, later + other), _summed(other, y, later + term), later)
        term, x = _summed(term, x, self.result)
        ordered = _arranged(term, x, [letter for letter in self.result if letter in term])
        return identity(reshape(ordered, self.shape(*(node.shape for node in inputs))))


def _without_ones(term: str, x: ImageNode) -> tuple[str, ImageNode]:
    """Axes of size 1 may be broadcast, and so are no part of a product."""
    kept = [(letter, size) for letter, size in zip(term, x.shape, strict=True) if size != 1]
    return "".join(letter for letter, _ in kept), reshape(x, [size for _, size in kept])


def _summed(term: str, x: ImageNode, needed: str) -> tuple[str, ImageNode]:
    """With only the diagonal of repeated letters, and only the letters that are needed."""
    repeats = [axis for axis, letter in enumerate(term) if term.index(letter) != axis]
    for axis in repeats:
        x = where(equal(counting(x.shape, axis), counting(x.shape, term.index(term[axis]))), x, 0)
    axes = [axis for axis, letter in enumerate(term) if axis in repeats or letter not in needed]
    return "".join(c for axis, c in enumerate(term) if axis not in axes), reduce_sum(x, axes) if axes else x


def _arranged(term: str, x: ImageNode, letters: Sequence[str]) -> ImageNode:
    return x if list(term) == list(letters) else transpose(x, [term.index(letter) for letter in letters])


def _product(a: tuple[str, ImageNode], b: tuple[str, ImageNode], needed: str) -> tuple[str, ImageNode]:
    sizes = {letter: size for term, x in (a, b) for letter, size in zip(term, x.shape, strict=True)}
    batch, depth = ([c for c in a[0] if c in b[0] and (c in needed) == is_kept] for is_kept in (True, False))
    rows, columns = [c for c in a[0] if c not in b[0]], [c for c in b[0] if c not in a[0]]

    def matrices(term: str, x: ImageNode, down: list[str], across: list[str]) -> ImageNode:
        merged = (dims.volume(tuple(map(sizes.__getitem__, group))) for group in (down, across))
        return reshape(_arranged(term, x, batch + down + across), [*map(sizes.__getitem__, batch), *merged])

    left, right = matrices(*a, rows, depth), matrices(*b, depth, columns)
    letters = "".join(batch + rows + columns)
    return letters, reshape(matmul(left, right) if depth else left * right, [sizes[c] for c in letters])


@filter_function
def einsum(equation: str, *values: Operand, name: str | None = None) -> ImageNode:
    """Sums of products in Einstein's notation, such as "bij,bjk->bik". They are taken from left to right."""
    if not isinstance(equation, str) or not _EQUATION.fullmatch(text := equation.replace(" ", "")):
        raise ArgumentError(f"needs an equation such as 'ij,jk->ik', and got {equation!r}")
    left, arrow, result = text.partition("->")
    nodes, terms, widest = operands(*values), left.split(","), 0
    if len(terms) != len(nodes):
        raise ArgumentError(f"{equation!r} has {len(terms)} operands, and got {len(nodes)}")
    for position, (term, node) in enumerate(zip(terms, map(arguments.node, nodes), strict=True)):
        spare = len(node.shape) - len(term.replace("...", ""))
        if spare < 0 or (spare and "..." not in term):
            raise ShapeError(f"{term!r} does not fit the shape {dims.show(node.shape)}")
        terms[position], widest = term.replace("...", _BROADCAST_LETTERS[:spare][::-1]), max(widest, spare)
    counts = Counter("".join(terms))
    if not arrow:
        result = "..." + "".join(
            sorted(letter for letter in counts if letter.isalpha() and counts[letter] == 1)
        )
    result = result.replace("...", _BROADCAST_LETTERS[:widest][::-1])
    if len(set(result)) < len(result) or not set(result) <= set(counts):
        raise ArgumentError(f"the result of {equation!r} repeats a letter, or has one that no operand has")
    return apply(Einsum(tuple(terms), result), *nodes, name=name)
