"""Inverting an index map: which points of a loop nest read a given element of a tensor.

Each index gives one equation, which is solved for one loop variable. The variables left over stay loops.
An index with branches, such as a clamped or a mirrored one, is first cut into pieces that have none.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilery.dsl.symbolic import dims, indices
from tilery.dsl.symbolic.dims import Dim, Shape, Size
from tilery.dsl.symbolic.formulas import Formula, substituted, with_axes
from tilery.dsl.symbolic.indices import FALSE, Extents, coefficient, formula_of, polynomial, variables

MOST_PIECES = 27
"""The most branch-free pieces of an index that is inverted. A padded volume has 3³: on each axis, the inside
and both borders.
"""


@dataclass(frozen=True)
class Preimage:
    """A set of points of a loop nest that read one element of a tensor, as a function of that element.

    The axes of its formulas are the tensor's, followed by one for each of `loops`.

    Attributes:
        point: The value of each axis of the loop nest.
        condition: Whether that point exists, and reads the element.
        loops: The extents of the variables that no equation determines, which enumerate the set.
        fixed: For each axis of the tensor that is read at one index only, that index. The formulas do not use
            those axes.
    """

    point: tuple[Formula, ...]
    condition: Formula
    loops: Shape
    fixed: dict[int, Size]


def preimages(index: Sequence[Formula], domain: Shape, shape: Shape) -> list[Preimage] | None:
    """Disjoint sets that together hold every point of `domain`, or None if `index` cannot be inverted."""
    pieces = list(itertools.islice(_pieces(tuple(index), (), indices.extents_of(domain)), MOST_PIECES + 1))
    if len(pieces) > MOST_PIECES:
        return None
    found = []
    for piece, conditions in pieces:
        if (preimage := _System(domain).solve(piece, conditions, shape)) is None:
            return None
        if preimage.condition != FALSE:
            found.append(preimage)
    return found


def _pieces(
    index: tuple[Formula, ...], conditions: tuple[Formula, ...], extents: Extents
) -> Iterator[tuple[tuple[Formula, ...], tuple[Formula, ...]]]:
    """Case analysis: each form of `index` that has no branch, and the conditions under which it applies."""
    branch = next(filter(None, (_first_branch(part, extents) for part in index)), None)
    if branch is None:
        yield index, conditions
        return
    *_, a, b = branch
    condition = branch[1] if branch[0] == "select" else ("LE" if branch[0] == "Min" else "GE", a, b)
    for holds, side in ((condition, a), (("Not", condition), b)):
        if (known := indices.simplified(holds, extents)) != FALSE:
            yield from _pieces(substituted(index, {branch: side}), (*conditions, known), extents)


def _first_branch(formula: Formula, extents: Extents) -> Formula | None:
    """The branch to split on next: the outermost select, or else the innermost Min or Max of a variable.

    Taking the innermost one leaves a condition that is affine.
    """
    if formula[0] == "select":
        return formula
    if formula[0] in ("load", "call") or formula[:2] == ("cast", "float32"):
        return None
    inner = (_first_branch(part, extents) for part in formula if isinstance(part, tuple))
    is_branch = formula[0] in ("Min", "Max") and polynomial(formula, extents) is None
    return next(filter(None, inner), formula if is_branch else None)


def _slack(condition: Formula, extents: Extents) -> Size | None:
    """A polynomial that is at least 0 just where an inequality holds. None for any other condition."""
    is_negated = condition[0] == "Not"
    kind, *sides = condition[1] if is_negated else condition
    if kind not in ("LT", "LE", "GT", "GE"):
        return None
    a, b = (polynomial(side, extents) for side in sides)
    if a is None or b is None:
        return None
    slack: Size = (a - b if kind[0] == "G" else b - a) - (kind[1] == "T")
    return -slack - 1 if is_negated else slack


class _System:
    """Equations over bounded integer variables, which are eliminated one by one."""

    def __init__(self, domain: Shape) -> None:
        self.free = indices.extents_of(domain)
        """The variables that are not eliminated yet, and their extents."""
        self.point: list[Size] = list(self.free)
        """Each axis of the loop nest, in terms of those and of the element's indices."""
        self.equations: list[Size] = []
        """Each must be zero."""
        self.ranges: list[tuple[Size, Size]] = []
        """Guards: each value must lie from 0 up to its extent."""
        self._numbers = itertools.count()

    def solve(self, index: Sequence[Formula], conditions: Sequence[Formula], shape: Shape) -> Preimage | None:
        fixed = {}
        for axis, formula in enumerate(index):
            if (value := polynomial(formula, self.free, self._quotient)) is None:
                return None
            if variables(value):
                self.equations.append(value - indices.symbol("element", axis))
            else:
                fixed[axis] = value
        for slack in [_slack(condition, self.free) for condition in conditions]:
            if slack is not None:
                self._narrow(slack)
        for variable in [variable for variable, extent in self.free.items() if extent == 1]:
            self._assign(variable, 0, is_within=True)
        while self.equations:
            self.equations.sort(key=lambda equation: len(self._unknowns(equation)))
            if not self._unknowns(self.equations[0]):
                self.ranges.append((self.equations.pop(0), 1))
            elif not (self._fuse_loops() or self._eliminate()):
                return None
        return self._preimage(conditions, shape, fixed)

    def _unknowns(self, size: Size) -> list[Dim]:
        used = variables(size)
        return [variable for variable in self.free if variable in used]

    def _new_variable(self, extent: Size) -> Dim:
        variable = indices.symbol("new", next(self._numbers))
        self.free[variable] = extent
        return variable

    def _assign(self, variable: Dim, value: Size, is_within: bool = False) -> None:
        """Eliminate a variable. Unless `value` `is_within` its extent for certain, that becomes a guard."""
        extent, change = self.free.pop(variable), {variable: value}
        self.point = [indices.replaced(size, change) for size in self.point]
        self.equations = [indices.replaced(size, change) for size in self.equations]
        self.ranges = [(indices.replaced(size, change), limit) for size, limit in self.ranges]
        if not is_within:
            self.ranges.append((value, extent))

    def _quotient(self, a: Size, b: Size) -> Size:
        """`a // b` as a new variable `q`, with the equation `a = q * b + r` for another one."""
        if not variables(a):
            return a // b
        low, high = (end // b for end in indices.interval(a, self.free))
        quotient = self._new_variable(high - low + 1) + low
        self.equations.append(a - quotient * b - self._new_variable(b))
        return quotient

    def _narrow(self, slack: Size) -> None:
        """Shorten a loop to the iterations in which `slack >= 0` can hold, such as those in a border."""
        bound = {variable for equation in self.equations for variable in variables(equation)}
        slack = indices.replaced(slack, {indices.symbol("axis", n): v for n, v in enumerate(self.point)})
        for variable in self._unknowns(slack):
            factor, extent = coefficient(slack, variable), self.free[variable]
            if variable in bound or factor not in (1, -1):
                continue
            most = indices.interval(slack - factor * variable, self.free)[1]
            start, count = (-most, extent + most) if factor == 1 else (0, most + 1)
            if isinstance(count, int) and (isinstance(extent, Dim) or count < extent):
                self._assign(variable, self._new_variable(max(count, 1)) + start)
                return

    def _fuse_loops(self) -> bool:
        """Fuse two variables that occur only in the first equation, and there as `major * extent + minor`."""
        equation, *others = self.equations
        own = [v for v in self._unknowns(equation) if not any(v in variables(other) for other in others)]
        for major, minor in itertools.permutations(own, 2):
            base, factor = self.free[minor], coefficient(equation, major)
            if factor != 0 and factor == coefficient(equation, minor) * base:
                number = self._new_variable(self.free[major] * base)
                self._assign(major, number // base, is_within=True)
                self._assign(minor, number % base, is_within=True)
                return True
        return False

    def _eliminate(self) -> bool:
        """Solve the first equation for the variable that leaves the fewest loop iterations."""
        equation = self.equations[0]
        factors = {variable: coefficient(equation, variable) for variable in self._unknowns(equation)}
        steps = {
            v: step for v, f in factors.items() for step in (f, -f) if f != 0 and dims.never_negative(step)
        }
        if not steps:
            return False
        units = [variable for variable, step in steps.items() if step == 1]
        tap = max(units, key=lambda variable: indices.typical(self.free[variable]), default=None)

        def saving(variable: Dim) -> int:
            shared = min(map(indices.typical, (steps[variable], self.free[tap]))) if tap else 1
            return indices.typical(self.free[variable]) * shared

        variable = max(steps, key=saving)
        step, sign = steps[variable], 1 if steps[variable] == factors[variable] else -1
        rest = factors[variable] * variable - self.equations.pop(0)
        if step == 1 or tap is None:
            if step != 1:  # it must divide exactly
                self.ranges.append((rest % step, 1))
            self._assign(variable, rest // step * sign)
            return True
        # Only every `step`-th tap of a strided window reaches an element, so the loop skips the others.
        rest, taps = (rest + factors[tap] * tap) * factors[tap], self.free[tap]
        turns = 1 if taps == step else (taps + step - 1) // step
        turn = 0 if turns == 1 else self._new_variable(turns)
        self._assign(variable, (rest // step - turn) * sign * factors[tap])
        self._assign(tap, rest % step + turn * step, is_within=turns * step == taps)
        return True

    def _preimage(self, conditions: Sequence[Formula], shape: Shape, fixed: dict[int, Size]) -> Preimage:
        """The solution, with the tensor's indices and the remaining variables renamed as axes."""
        loops = tuple(self.free.values())
        extents = indices.extents_of((*shape, *loops))
        old = [*(indices.symbol("element", axis) for axis in range(len(shape))), *self.free]
        renamed: dict[Dim, Size] = dict(zip(old, extents, strict=True))
        point = tuple(formula_of(indices.replaced(value, renamed)) for value in self.point)
        guards = list(with_axes(tuple(conditions), point))
        for value, extent in self.ranges:
            at = formula_of(indices.replaced(value, renamed))
            if extent == 1:
                guards.append(("EQ", at, formula_of(0)))
            else:
                guards += [("GE", at, formula_of(0)), ("LT", at, formula_of(extent))]
        distinct = dict.fromkeys(indices.simplified(guard, extents) for guard in guards)
        return Preimage(point, indices.simplified(indices.all_of(list(distinct)), extents), loops, fixed)
