"""Reading `Size`s back from TVM's expressions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Dim, Shape, Size, Symbol
from tilery.dsl.symbolic.tensors import Expr


def symbol_of(size: object) -> Symbol | None:
    """The symbol that a size is, or None if it is a number or a compound expression."""
    if isinstance(size, Dim) and isinstance(atom := size.terms[0][0][0], Symbol) and size == Dim.of(atom):
        return atom
    return None


def roundings_in(sizes: Iterable[Size]) -> list[Dim]:
    """The parts of these sizes that are computed in floating point."""
    found: dict[Dim, None] = {}
    pending = list({size for size in sizes if isinstance(size, Dim)})
    for size in pending:
        for atom in (atom for product, _ in size.terms for atom in product if not isinstance(atom, Symbol)):
            pending += [part for part in (atom.a, atom.b) if isinstance(part, Dim)]
            if isinstance(atom, dims.Rounded):
                found[Dim.of(atom)] = None
    return list(found)


@contextmanager
def size_scope(variables: Mapping[Symbol, Expr], roundings: Sequence[Dim]) -> Iterator[None]:
    """A scope in which `size_of` knows an existing function's size variables, and these roundings of them."""
    with tensors.size_variables() as known:
        known.update(variables)
        for rounding in roundings:
            tensors.size(rounding)
        yield


def same_shape(a: Shape, b: Shape) -> bool:
    """Whether two shapes may be equal. Open sizes are assumed to be, which is checked once they are known."""
    return len(a) == len(b) and all(dims.unify(x, y) is not None for x, y in zip(a, b, strict=True))
