"""Reverse-mode differentiation of a custom kernel. The gradients are further stages of the kernel.

The adjoint of a load is written as a gather: each element sums over the points that read it. So the gradient
of a product is a product, that of a stencil is a stencil, and that of a scan is a scan in the other
direction. Only a load whose index cannot be inverted gives a scatter.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.symbolic import bounds, derivatives, dims, formulas, indices, inversion
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.formulas import (
    ONE,
    ZERO,
    Builder,
    Formula,
    Recorder,
    rewritten,
    substituted,
    with_axes,
)
from tilery.dsl.symbolic.indices import TRUE, axes, formula_of, polynomial
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.stages import REDUCTIONS, Stages

_MOST_PADDED_FACTOR, _MOST_PADDED_EXTRA = 4, 64
"""An axis is padded to at most this multiple of its size plus this. Beyond, it is nearly all border."""
_A, _B = ("value", 0), ("value", 1)
_COMBINERS: dict[Formula, str] = {
    form: kind
    for kind in ("Add", "Mul", "Max", "Min")
    for a, b in ((_A, _B), (_B, _A))
    for form in ((kind, a, b), ("select", ("call", "isnan", a), a, (kind, a, b)))
}
"""The operator of each combiner that has a rule of its own. The second form is that of `ty.maximum` and
`ty.minimum`, which keep a NaN.
"""


def differentiate(stages: Stages, result: int, incoming: int, inputs: Sequence[int]) -> list[int]:
    """Add stages for the gradients of `inputs`, and return their numbers. `incoming` is that of `result`."""
    return _Adjoint(stages, result).walk(incoming, inputs)


def _where(condition: Formula, value: Formula) -> Formula:
    return value if condition == TRUE else ("select", condition, value, ZERO)


def _total(terms: Sequence[Formula]) -> Formula:
    """The sum of the terms, as a balanced tree."""
    if len(terms) < 2:
        return terms[0] if terms else ZERO
    return ("Add", _total(terms[: len(terms) // 2]), _total(terms[len(terms) // 2 :]))


class _Adjoint:
    """One reverse walk over the stages. Tensors are known by their numbers.

    Attributes:
        gradients: For each tensor that the walk has reached, the stage that is its gradient.
        contributions: For each of those tensors, the terms whose sum is its gradient.
        worklist: Those tensors, in the order in which they were reached.
        in_scans: The stages that are part of a step of a scan.
    """

    def __init__(self, stages: Stages, result: int) -> None:
        self.stages, self.result = stages, result
        self.gradients: dict[int, int] = {}
        self.contributions: dict[int, list[Formula]] = {}
        self.worklist: list[int] = []
        self.in_scans = {n for group in stages.groups([result]) if stages.is_scan(group) for n in group}
        self._unrolled: dict[int, Formula] = {}
        self._borders: set[int] = set()
        self._padded: set[int] = set()

    def walk(self, incoming: int, inputs: Sequence[int]) -> list[int]:
        """Give every gradient its body, and return those of `inputs`.

        Contributions refer to gradients by number, so stages can be visited in any order, cycles included.
        """
        stages, first = self.stages, len(self.stages.shapes)
        self._contribute(self.result, stages.element(incoming))
        for number in self.worklist:
            if number in stages.bodies and 0 not in stages.loops(number)[0]:
                self._backpropagate(number)
        wanted = [self._gradient(number) for number in inputs]
        same: dict[int, int] = {}  # for a gradient that only copies another tensor, that tensor
        for number, gradient in self.gradients.items():
            body = _total(self.contributions[number])
            if stages.kind(number) == "state":
                body = ("state", "float32", body)
            elif body[0] == "load" and body == stages.element(body[1]):
                if stages.shapes[body[1]] == stages.shapes[number] and gradient not in wanted:
                    same[gradient] = body[1]
                elif stages.shapes[body[1]] == stages.shapes[number] and stages.kind(body[1]) == "reduce":
                    wanted[wanted.index(gradient)] = body[1]
            stages.bodies[gradient] = body
            if number in self._padded:
                stages.stored.add(gradient)

        def original(tensor: int) -> int:
            while tensor in same:
                tensor = same[tensor]
            return tensor

        for number in range(first, len(stages.shapes)):
            stages.bodies[number] = formulas.renumbered(stages.bodies[number], original)
        for group in stages.groups(wanted):
            if stages.is_scan(group) and "scatter" in map(stages.kind, group):
                raise UnsupportedError(
                    "has no gradient: a scan reads its state at an index that cannot be inverted. "
                    "Give ty.compute one, as gradient="
                )
        return wanted

    def _gradient(self, number: int) -> int:
        """The stage for a tensor's gradient, which is declared on first use."""
        if number not in self.gradients:
            self.gradients[number] = self.stages.declare(self.stages.shapes[number])
            self.contributions[number] = []
            self.worklist.append(number)
        return self.gradients[number]

    def _contribute(self, number: int, term: Formula) -> None:
        self._gradient(number)
        self.contributions[number].append(term)

    def _reduced(self, shape: Shape, box: Shape, term: Formula, like: Formula = ()) -> Formula:
        """A load of a new stage that reduces `term` over `box`: by summing, or as the body `like` does."""
        how = like[:3] or ("reduce", ("Add", _A, _B), ZERO)
        body = (*how, tuple(map(formula_of, box)), term) if box else term
        return self.stages.element(self.stages.add(shape, body))

    def _parts_as_stages(self, formula: Formula, domain: Shape) -> Formula:
        """The formula with a new stage for each part that its "let" binds."""
        if formula[0] != "let":
            return formula
        known: dict[Formula, Formula] = {}
        for number, part in enumerate(formula[1:-1]):
            known["part", number] = self.stages.element(self.stages.add(domain, substituted(part, known)))
        return substituted(formula[-1], known)

    def _backpropagate(self, number: int) -> None:
        """Contribute to the gradient of each tensor that a stage reads."""
        stages, body = self.stages, self.stages.bodies[number]
        domain, term = stages.loops(number)
        how = _COMBINERS.get(body[1]) if body[0] == "reduce" else None
        if body[0] in REDUCTIONS and how is None:
            domain, term = stages.shapes[number], self._as_scan(number)
        term = self._parts_as_stages(term, domain)
        seed, condition = stages.element(self.gradients[number]), TRUE
        if how in ("Max", "Min"):
            seed, condition = self._among_ties(number, seed, domain, term)
        elif how == "Mul":
            seed = ("Mul", seed, self._product_of_others(number, domain, term))
        if number not in self._borders:
            term = self._with_borders_padded(term, domain, len(domain) > len(stages.shapes[number]))
        for load, partial in self._partials(term, seed, domain):
            if number == self.result and body == term and term[0] != "load":
                partial = substituted(
                    partial, {term: stages.element(number)}
                )  # the forward pass has stored it
            self._gather(load, _where(condition, partial), domain)

    def _partials(self, term: Formula, seed: Formula, domain: Shape) -> Iterator[tuple[Formula, Formula]]:
        """Each float32 load in the term, and `seed` times the partial derivative by it, unless that is 0."""
        leaves, dtypes = {seed: 0}, self.stages.dtypes

        def as_operand(part: Formula) -> Formula | None:
            if part[0] in ("load", "cast") or formulas.dtype_of(part, dtypes) != "float32":
                return ("value", leaves.setdefault(part, len(leaves)))
            return None

        scalar = rewritten(term, as_operand)
        values = [tirx.Var(f"x{n}", formulas.dtype_of(leaf, dtypes)) for leaf, n in leaves.items()]
        expression = Builder(values)(scalar)
        recorder = Recorder([(value, ("value", n)) for n, value in enumerate(values)])
        restored = {("value", n): leaf for leaf, n in leaves.items()}
        for leaf, n in leaves.items():
            if n and leaf[0] == "load" and dtypes[leaf[1]] == "float32":
                partial = substituted(
                    recorder(derivatives.tangent(expression, values[n], values[0])), restored
                )
                if partial != ZERO:
                    yield leaf, self._parts_as_stages(partial, domain)

    def _among_ties(
        self, number: int, seed: Formula, domain: Shape, term: Formula
    ) -> tuple[Formula, Formula]:
        """For a Max or a Min: its gradient divided among the terms that tie, and whether a term is one.

        The extreme is computed again, so that it is compared with terms that were rounded alike.
        """
        stages, shape = self.stages, self.stages.shapes[number]
        if self._may_be_contracted(term):
            term = stages.element(stages.add(domain, term))
            stages.stored.add(term[1])
        box = domain[len(shape) :]
        wins = ("EQ", term, self._reduced(shape, box, term, stages.bodies[number]))
        ties = self._reduced(shape, box, _where(wins, ONE))
        return self._reduced(shape, (), ("Div", seed, ties)), wins

    def _may_be_contracted(self, term: Formula) -> bool:
        """Whether the term has a product and a sum, which one kernel may fuse to an FMA and another not."""
        kinds, waiting, seen = set(), [term], set()
        for part in waiting:
            if part[0] != "load":
                kinds.add("Mul" if part[0] == "Div" or (part[0] == "call" and part[1] != "fabs") else part[0])
                waiting += [inner for inner in part[1 + (part[0] == "select") :] if isinstance(inner, tuple)]
            elif self.stages.is_light(part[1]) and part[1] not in seen:
                seen.add(part[1])
                waiting.append(self.stages.bodies[part[1]])
        return "Mul" in kinds and not kinds.isdisjoint(("Add", "Sub"))

    def _product_of_others(self, number: int, domain: Shape, term: Formula) -> Formula:
        """For a product: the derivative by one factor. It stays right if some factors are zero."""
        shape, is_zero = self.stages.shapes[number], ("EQ", term, ZERO)
        box, lifted = domain[len(shape) :], ("select", is_zero, ONE, term)
        zeros = self._reduced(shape, box, _where(is_zero, ONE))
        product = self._reduced(shape, box, lifted, self.stages.bodies[number])
        return _where(("EQ", zeros, _where(is_zero, ONE)), ("Div", product, lifted))

    def _as_scan(self, number: int) -> Formula:
        """Rewrite a reduction with any combiner as a scan of its partial totals, and load the last one."""
        stages, body = self.stages, self.stages.bodies[number]
        if number in self.in_scans:
            raise UnsupportedError(
                "has no gradient: a step of a scan reduces with a combiner of its own. "
                "Give ty.compute one, as gradient="
            )
        if number in self._unrolled:
            return self._unrolled[number]
        members = [load[1] for load in body[5]] if body[0] == "tuple" else [number]
        shape = stages.shapes[number]
        box = stages.loops(number)[0][len(shape) :]
        count, step, own = dims.volume(box), indices.symbol("axis", 0), axes(len(shape) + 1)[1:]
        digits = [step // dims.volume(box[n + 1 :]) for n in range(len(box))]
        point = (
            *own,
            *(formula_of(digit - digits[n - 1] * box[n] if n else digit) for n, digit in enumerate(digits)),
        )
        terms = [
            stages.add((count, *shape), with_axes(stages.bodies[member][4], point)) for member in members
        ]
        states = [stages.declare((count + 1, *shape), stages.dtypes[member]) for member in members]
        values = {("value", n): ("load", t, formula_of(step - 1), *own) for n, t in enumerate(states + terms)}
        for member, state in zip(members, states, strict=True):
            _, combiner, start, *_ = stages.bodies[member]
            merged = self._parts_as_stages(substituted(combiner, values), stages.shapes[state])
            element = ("select", ("GE", ("axis", 0), formula_of(1)), merged, start)
            stages.bodies[state] = ("state", stages.dtypes[state], element)
            self._unrolled[member] = ("load", state, formula_of(count), *axes(len(shape)))
        return self._unrolled[number]

    def _with_borders_padded(self, term: Formula, domain: Shape, reduces: bool) -> Formula:
        """The term with its clamped loads reading a padded copy, so a stencil's taps share one border."""
        reads: dict[int, list[Formula]] = {}
        for load in dict.fromkeys(formulas.loads(term)):
            reads.setdefault(load[1], []).append(load)
        for tensor, old in reads.items():
            if self.stages.dtypes[tensor] == "float32" and (reduces or len(old) > 1):
                new = old
                for axis in range(len(self.stages.shapes[tensor])):
                    new = self._padded_along(axis, new, domain)
                self._padded |= {new[0][1]} - {tensor}
                term = substituted(term, dict(zip(old, new, strict=True)))
        return term

    def _padded_along(self, axis: int, loads: list[Formula], domain: Shape) -> list[Formula]:
        """The loads of one tensor, from a copy that is edge-padded on `axis` if some of them clamp there."""
        extents, tensor = indices.extents_of(domain), loads[0][1]
        shape = self.stages.shapes[tensor]
        size = shape[axis]
        found = [_unclamped(load[2 + axis], size, extents) for load in loads]
        places = [place for place in found if place is not None]
        if len(places) < len(loads) or all(polynomial(load[2 + axis], extents) is not None for load in loads):
            return loads
        lows, highs = zip(*(indices.interval(place, extents) for place in places), strict=True)
        low, high = (
            functools.reduce(dims.minimum, (0, *lows)),
            functools.reduce(dims.maximum, highs, size - 1),
        )
        if indices.typical(high - low) > _MOST_PADDED_FACTOR * indices.typical(size) + _MOST_PADDED_EXTRA:
            return loads

        def along(whole: Sequence[object], own: object) -> Formula:
            return (*whole[:axis], own, *whole[axis + 1 :])

        at = _clamped(formula_of(indices.symbol("axis", axis) + low), size)
        padded = self.stages.add(along(shape, high - low + 1), ("load", tensor, *along(axes(len(shape)), at)))
        self._borders.add(padded)
        pairs = zip(loads, places, strict=True)
        return [("load", padded, *along(load[2:], formula_of(place - low))) for load, place in pairs]

    def _gather(self, load: Formula, partial: Formula, domain: Shape) -> None:
        """Contribute `partial` to the gradient of what `load` reads, summed over each element's preimage."""
        tensor, shape = load[1], self.stages.shapes[load[1]]
        # Kernels clamp an index that follows from data, even if it only chooses between invertible ones.
        pairs = zip(load[2:], shape, strict=True)
        index = [
            _clamped(("cast", "int64", at), size) if bounds.follows_from_data(at) else at
            for at, size in pairs
        ]
        found = inversion.preimages(index, domain, shape)
        if found is None:
            self._scatter(load, partial, domain)
        for preimage in found or ():
            term = _where(preimage.condition, with_axes(partial, preimage.point))
            term = indices.simplified(term, indices.extents_of((*shape, *preimage.loops)))
            if term == ZERO:
                continue
            if preimage.loops:
                thin = tuple(1 if axis in preimage.fixed else size for axis, size in enumerate(shape))
                term = self._reduced(thin, preimage.loops, term)
                term = with_axes(term, {a: formula_of(0) for a in preimage.fixed if shape[a] != 1})
            hits = indices.all_of([("EQ", ("axis", a), formula_of(at)) for a, at in preimage.fixed.items()])
            self._contribute(tensor, _where(indices.simplified(hits, indices.extents_of(shape)), term))

    def _scatter(self, load: Formula, partial: Formula, domain: Shape) -> None:
        """As `_gather`, by a scatter-add, for an index that cannot be inverted.

        Leading and trailing axes that are indexed by a bare loop variable stay as they are. Those between are
        flattened into the one axis that is scattered along.
        """
        stages, index, shape = self.stages, load[2:], self.stages.shapes[load[1]]
        used = [{p[1] for p in formulas.parts_of(at) if p[0] == "axis"} for at in index]

        def is_plain(axis: int) -> bool:
            own = index[axis]
            return own[0] == "axis" and domain[own[1]] == shape[axis] and sum(own[1] in u for u in used) == 1

        irregular = [axis for axis in range(len(shape)) if not is_plain(axis)]
        first, last = irregular[0], irregular[-1]
        middle = range(first, last + 1)
        varying = sorted(set().union(*(used[axis] for axis in middle)))
        kept = [*(at[1] for at in index[:first]), *varying, *(at[1] for at in index[last + 1 :])]
        summed = [axis for axis in range(len(domain)) if axis not in kept]

        def position(at: Callable[[int], Formula]) -> Formula:
            return functools.reduce(
                lambda total, a: ("Add", ("Mul", total, formula_of(shape[a])), at(a)), middle[1:], at(first)
            )

        def over(order: list[int], formula: Formula) -> Formula:
            return with_axes(formula, {old: ("axis", new) for new, old in enumerate(order)})

        sizes = [tuple(domain[axis] for axis in some) for some in (kept, summed, varying)]
        updates = self._reduced(sizes[0], sizes[1], over(kept + summed, partial))[1]
        places = over(varying, position(lambda a: _clamped(("cast", "int64", index[a]), shape[a])))
        flat = stages.declare((*shape[:first], dims.volume(shape[first : last + 1]), *shape[last + 1 :]))
        stages.bodies[flat] = ("scatter", first, ("load", updates), ("load", stages.add(sizes[2], places)))
        own = axes(len(shape))
        self._contribute(load[1], ("load", flat, *own[:first], position(own.__getitem__), *own[last + 1 :]))


def _clamped(index: Formula, size: Size) -> Formula:
    return ("Max", ("Min", index, formula_of(size - 1)), formula_of(0))


def _unclamped(index: Formula, size: Size, extents: indices.Extents) -> Size | None:
    """The polynomial that `index` is, or that it clamps to an axis of `size`."""
    if (plain := polynomial(index, extents)) is not None:
        return plain
    match index:
        case ("cast", "int64" | "int32", x):
            return _unclamped(x, size, extents)
        case ("Min" | "Max" as kind, a, b):
            for x, limit in ((a, b), (b, a)):
                if polynomial(limit, extents) == (0 if kind == "Max" else size - 1):
                    return _unclamped(x, size, extents)
    return None
