"""The range of each index that a formula reads with, by interval arithmetic."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Size
from tilery.dsl.symbolic.formulas import COMPARISONS, Formula, parts_of

Range: TypeAlias = tuple[Size, Size]
"""The lowest and the highest value, both included."""
Facts: TypeAlias = Mapping[Formula, Range]
"""The ranges that are known of some subformulas."""

_ANY: Range = (-(2**63), 2**63 - 1)
_LIMITS: dict[str, Range] = {
    "bool": (0, 1),
    "uint8": (0, 255),
    "int8": (-128, 127),
    "int32": (-(2**31), 2**31 - 1),
    "int64": _ANY,
}
_OPPOSITE = {"LT": "GE", "LE": "GT", "GT": "LE", "GE": "LT", "EQ": "NE", "NE": "EQ"}


def facts_of(extents: Sequence[Size], sizes: Sequence[Size]) -> Facts:
    """The ranges of a stage's axes, which have these extents, and of its ("size", n) leaves."""
    facts: dict[Formula, Range] = {("axis", n): (0, extent - 1) for n, extent in enumerate(extents)}
    return facts | {("size", n): (size, size) for n, size in enumerate(sizes)}


def is_within(found: Range, extent: Size) -> bool:
    """Whether it is certain that the range holds only valid indices."""
    return dims.below(-1, found[0]) and dims.below(found[1], extent)


def range_of(formula: Formula, facts: Facts) -> Range:
    """A range that holds every value of an integer formula."""
    low, high = _computed(formula, facts)
    if isinstance(low, int) and isinstance(high, int) and (low < _ANY[0] or high > _ANY[1]):  # type: ignore[operator]
        low, high = _ANY  # it may wrap around
    if formula not in facts:
        return low, high
    return facts[formula] if (low, high) == _ANY else _intersection((low, high), facts[formula])


def _intersection(a: Range, b: Range) -> Range:
    return dims.maximum(a[0], b[0]), dims.minimum(a[1], b[1])


def _computed(formula: Formula, facts: Facts) -> Range:
    """The formula's range from those of its operands."""
    match formula:
        case ("constant", "int64" | "int32" | "uint8" | "int8", text):
            return int(text), int(text)
        case ("cast", dtype, x) if dtype in _LIMITS:
            (low, high), (least, most) = range_of(x, facts), _LIMITS[dtype]
            return (least, most) if dims.below(low, least) or dims.below(most, high) else (low, high)
        case ("select", condition, x, y):
            a = range_of(x, _given(condition, True, facts))
            b = range_of(y, _given(condition, False, facts))
            return dims.minimum(a[0], b[0]), dims.maximum(a[1], b[1])
        case ("Min" | "Max" as kind, x, y):
            a, b = range_of(x, facts), range_of(y, facts)
            low, high = _arithmetic(kind, a, b)
            if _ANY in (a, b) or (total := _cancelled_sum(x, y, facts)) is None:
                return low, high
            # A mirrored index, such as max(i, -i), lies on one side of the mean of the two.
            if kind == "Min":
                return low, dims.minimum(high, total[1] // 2)
            return dims.maximum(low, total[0] // 2), high
        case ("Add" | "Sub" | "Mul" | "Div" | "Mod" | "FloorDiv" | "FloorMod" as kind, x, y):
            return _arithmetic(kind, range_of(x, facts), range_of(y, facts))
    return _ANY


def _cancelled_sum(x: Formula, y: Formula, facts: Facts) -> Range | None:
    """The range of `x + y` once opposite terms have cancelled, or None if none do."""
    terms, signs = [(x, 1), (y, 1)], list[tuple[Formula, int]]()
    for term, sign in terms:
        if term[0] in ("Add", "Sub"):
            terms += [(term[1], sign), (term[2], sign if term[0] == "Add" else -sign)]
        else:
            signs.append((term, sign))
    left = Counter(signs) - Counter((term, -sign) for term, sign in signs)
    if left.total() == len(signs) or follows_from_data(x) or follows_from_data(y):
        return None
    total: Range = (0, 0)
    for term, sign in left.elements():
        total = _arithmetic("Add" if sign > 0 else "Sub", total, range_of(term, facts))
    return total


def _arithmetic(kind: str, a: Range, b: Range) -> Range:
    """The range of a binary operator's result."""
    if kind in ("Add", "Sub"):
        return (a[0] + b[0], a[1] + b[1]) if kind == "Add" else (a[0] - b[1], a[1] - b[0])
    if kind in ("Min", "Max"):
        pick = dims.minimum if kind == "Min" else dims.maximum
        return pick(a[0], b[0]), pick(a[1], b[1])
    # An open size may be zero, and then gives zero.
    is_size = isinstance(b[0], dims.Dim) and b[0] == b[1]
    is_size = is_size and (
        dims.never_negative(b[0]) or (kind == "FloorMod" and not dims.falls_short(b[0], 0))
    )
    is_positive = is_size or dims.below(0, b[0])
    if kind != "Mul" and not (is_positive and (kind.startswith("Floor") or dims.below(-1, a[0]))):
        return _ANY
    if kind.endswith("Mod"):
        return 0, dims.maximum(b[1] - 1, 0) if is_size else b[1] - 1
    low, *rest = (x * y if kind == "Mul" else x // y for x in a for y in b)
    high = low
    for corner in rest:
        low, high = dims.minimum(low, corner), dims.maximum(high, corner)
    return low, high


def _given(condition: Formula, holds: bool, facts: Facts) -> Facts:
    """The facts, narrowed by knowing that the condition `holds`, or that it does not."""
    kind, *operands = condition
    if kind == "Not":
        return _given(operands[0], not holds, facts)
    if kind == ("And" if holds else "Or"):
        return _given(operands[1], holds, _given(operands[0], holds, facts))
    if kind not in COMPARISONS:
        return facts
    kind = kind if holds else _OPPOSITE[kind]
    x, y = operands[::-1] if kind in ("GT", "GE") else operands
    a, b, gap = range_of(x, facts), range_of(y, facts), int(kind in ("LT", "GT"))
    if kind == "NE" or _may_be_float(x) or _may_be_float(y):
        return facts
    if kind == "EQ":
        return {**facts, x: _intersection(a, b), y: _intersection(a, b)}
    return {**facts, x: _intersection(a, (a[0], b[1] - gap)), y: _intersection(b, (a[0] + gap, b[1]))}


def _may_be_float(formula: Formula) -> bool:
    """Whether it may be floating-point. If so, `x < y` does not imply `x <= y - 1`."""
    if formula[0] in ("constant", "cast"):
        return bool(formula[1] == "float32")
    return formula[0] in ("load", "call", "part") or any(
        _may_be_float(p) for p in formula[1:] if isinstance(p, tuple)
    )


def follows_from_data(index: Formula) -> bool:
    """Whether an index depends on a load or on floating point, so that only a run can tell its range."""
    return any(part[0] in ("load", "part") or part[1:2] == ("float32",) for part in parts_of(index))


def reads(formula: Formula, facts: Facts) -> Iterator[tuple[int, list[Range | None]]]:
    """Each tensor that the formula may read, and the range of each index, or None if only a run can tell."""
    parts = formula[1:] if formula[0] == "let" else (formula,)
    waiting, seen = [(len(parts) - 1, with_parts(formula, facts))], set()
    for number, known in waiting:
        for found, guarded in _leaves(parts[number], known):
            if found[0] == "load":
                yield found[1], [None if follows_from_data(at) else range_of(at, guarded) for at in found[2:]]
            elif (visit := (found[1], frozenset(guarded.items()))) not in seen:
                seen.add(visit)
                waiting.append((found[1], guarded))


def with_parts(formula: Formula, facts: Facts) -> Facts:
    """The facts, with the range of each part that a "let" binds."""
    known = dict(facts)
    for number, part in enumerate(formula[1:-1] if formula[0] == "let" else ()):
        known["part", number] = range_of(part, known)
    return known


def _leaves(formula: Formula, facts: Facts) -> Iterator[tuple[Formula, Facts]]:
    """Each load and each use of a part, with the facts that the enclosing selects give there."""
    if any(dims.below(high, low) for low, high in facts.values()):  # it is never reached
        return
    if formula[0] == "select":
        yield from _leaves(formula[1], facts)
        yield from _leaves(formula[2], _given(formula[1], True, facts))
        yield from _leaves(formula[3], _given(formula[1], False, facts))
        return
    if formula[0] in ("load", "part"):
        yield formula, facts
    for part in formula[1:]:
        if isinstance(part, tuple):
            yield from _leaves(part, facts)
