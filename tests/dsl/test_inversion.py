"""Inverted index maps, against enumerating every point."""

import itertools
import operator
import random
from collections import Counter

import pytest
from depth import first_of

from tilery.dsl.symbolic import indices, inversion
from tilery.dsl.symbolic.indices import formula_of

OPERATORS = {
    **{kind: getattr(operator, kind.lower()) for kind in ("Add", "Sub", "Mul", "LT", "LE", "GT", "GE", "EQ")},
    "Min": min,
    "Max": max,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "And": operator.and_,
    "Not": operator.not_,
    "select": lambda condition, a, b: a if condition else b,
}


def value(formula, point, sizes):
    kind, *operands = formula
    if kind in ("constant", "axis", "size"):
        return int(operands[1]) if kind == "constant" else (point if kind == "axis" else sizes)[operands[0]]
    return OPERATORS[kind](*(value(operand, point, sizes) for operand in operands))


def random_index(chance, depth):
    def factor():
        return chance.choice([*map(formula_of, (2, 3, 4)), ("size", 0)])

    if depth == 0:
        return chance.choice([*indices.axes(3) * 3, ("size", 0), formula_of(chance.randint(-2, 3))])
    a, b, c = (random_index(chance, chance.randrange(depth)) for _ in range(3))
    return chance.choice(
        [
            *[
                ("Add", a, b),
                ("Sub", a, b),
                ("Add", ("Mul", a, factor()), b),
                ("Sub", b, ("Mul", a, factor())),
            ]
            * 2,
            *(("FloorDiv", a, factor()), ("FloorMod", a, factor()), ("Min", a, b), ("Max", a, b)),
            ("select", (chance.choice(["LT", "GE", "GT", "EQ"]), a, c), a, b),
        ]
    )


@pytest.mark.parametrize("seed", first_of(range(10), 1))
def test_each_point_is_found_once_from_the_element_that_it_reads(seed):
    chance, inverted, open_size = random.Random(seed), 0, indices.symbol("size", 0)
    for _ in range(30):
        index = [random_index(chance, chance.randrange(4)) for _ in range(chance.randint(1, 2))]
        domain = tuple(chance.choice([1, 2, 3, 4, 6, open_size, open_size + 2]) for _ in range(3))
        shape, sizes = tuple(chance.choice([1, 5, 8, open_size]) for _ in index), [chance.randint(1, 4)]
        if (preimages := inversion.preimages(index, domain, shape)) is None:
            continue

        def box(extents, sizes=sizes):
            return list(itertools.product(*(range(value(formula_of(n), (), sizes)) for n in extents)))

        elements, inverted = box(shape), inverted + 1
        reads = [(tuple(value(at, point, sizes) for at in index), point) for point in box(domain)]
        found = [
            (element, tuple(value(at, element + turn, sizes) for at in preimage.point))
            for preimage in preimages
            for element, turn in itertools.product(elements, box(preimage.loops))
            if all(value(formula_of(at), (), sizes) == element[axis] for axis, at in preimage.fixed.items())
            and value(preimage.condition, element + turn, sizes)
        ]
        assert Counter(found) == Counter(read for read in reads if read[0] in elements), (
            index,
            domain,
            shape,
            sizes,
        )
    assert inverted > 20
