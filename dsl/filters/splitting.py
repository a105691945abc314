"""Cutting a graph of stages into ops. A stage that is *kept* is an op's result, and the rest are inside."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from tilery.dsl.filters.indexing import GatherGradient
from tilery.dsl.filters.sweeps import Member, Sweep, Unpack
from tilery.dsl.operation import Emit, Op, Part
from tilery.dsl.symbolic import dims, formulas, indices
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.formulas import Formula
from tilery.dsl.symbolic.stages import REDUCTIONS, Stage, Stages

MOST_REPEATS = 2
"""A stage that a reduction or a sweep would compute more often than this, for each element, is kept."""
LEAST_OPERATIONS = 3
"""With fewer, computing a stage again costs no more than storing it."""


class Splitter:
    """Emits the ops that some of the `results` need. Equal ops come out whichever is asked for.

    Attributes:
        parts: The tensors that are given, and those that have been emitted.
    """

    def __init__(
        self,
        stages: Stages,
        results: Sequence[int],
        given: Mapping[int, Part],
        piece: Callable[..., Op],
    ) -> None:
        """`piece` makes an op of plain stages, from the fields of a `Compute`."""
        self.stages, self.parts, self._piece = stages, dict(given), piece
        for group in filter(stages.is_scan, stages.groups(results, given)):
            for number in (number for number in group if stages.kind(number) == "reduce"):
                self._transpose_weights(number)
        self._groups = stages.groups(results, given)
        self._kept = self._choose(results)

    def _transpose_weights(self, number: int) -> None:
        """What each step of a scan reads anew is worth a copy that lies along the step's vectors."""
        stages, across = self.stages, ("axis", len(self.stages.shapes[number]) - 1)
        for load in dict.fromkeys(formulas.loads(stages.bodies[number])):
            index, shape = load[2:], stages.shapes[load[1]]
            if across in index[:-1] and ("axis", 0) not in formulas.parts_of(index):
                order = sorted(range(len(index)), key=lambda axis: index[axis] == across)
                element = ("load", load[1], *(("axis", order.index(axis)) for axis in range(len(order))))
                stages.stored.add(copy := stages.add(tuple(shape[axis] for axis in order), element))
                new = ("load", copy, *(index[axis] for axis in order))
                stages.bodies[number] = formulas.substituted(stages.bodies[number], {load: new})

    def _is_sweep(self, group: tuple[int, ...]) -> bool:
        return len(group) > 1 or group[0] in self.stages.sources(group[0])

    def _choose(self, results: Sequence[int]) -> set[int]:
        stages, kept = self.stages, {*results, *self.parts}
        largest = max(map(stages.volume, kept))
        users: dict[int, set[tuple[int, ...]]] = {}  # the groups in whose ops it would be computed
        turns: Counter[int] = Counter()  # how often reductions and sweeps would compute an element of it
        for group in reversed(self._groups):
            is_sweep = self._is_sweep(group)
            for number in group:
                own, volume = users.get(number, set()), stages.volume(number)
                if not stages.is_light(number):
                    is_inner = stages.kind(number) == "reduce" and len(own) == 1
                    keeps = is_sweep or not is_inner or any(map(self._is_sweep, own))
                else:
                    is_repeated = len(own) > 1 or turns[number] > MOST_REPEATS * volume
                    is_costly = _operations(stages.bodies[number]) >= LEAST_OPERATIONS
                    keeps = not is_sweep and is_repeated and is_costly and volume <= 2 * largest
                kept |= {number} if keeps else set()
                kept |= set(stages.sources(number)) if stages.kind(number) == "scatter" else set()
                count = 0 if number in kept else turns[number]
                if is_sweep or stages.kind(number) in REDUCTIONS:
                    count = indices.typical(dims.volume(stages.loops(number)[0]))
                for load in set(formulas.loads(stages.bodies[number])):
                    turns[load[1]] += count
                    users.setdefault(load[1], set()).update({group} if is_sweep or number in kept else own)
                    if is_sweep and number not in kept:  # a later op may inline it too
                        users[load[1]].update(own)
        return kept

    def part(self, emit: Emit, result: int) -> Part:
        needed = set(self.stages.upstream([result], self.parts))
        for group in self._groups:
            wanted = [n for n in group if n in needed and n in self._kept and n not in self.parts]
            if wanted and self._is_sweep(group):
                self._sweep(emit, group, wanted)
            for number in (number for number in wanted if number not in self.parts):
                self.parts[number] = self._alone(emit, number)
        return self.parts[result]

    def _alone(self, emit: Emit, number: int) -> Part:
        stages, body = self.stages, self.stages.bodies[number]
        if body[0] == "scatter":
            op = GatherGradient(body[1], stages.actual(stages.shapes[number]))
            return emit(op, *(self.parts[load[1]] for load in body[2:]))
        last = stages.shapes[number], body[2] if body[0] == "state" else body
        inputs = self._inputs([last], ())
        return emit(self._op(last, stages.dtypes[number], inputs), *map(self.parts.__getitem__, inputs))

    def _sweep(self, emit: Emit, group: tuple[int, ...], wanted: Sequence[int]) -> None:
        stages = self.stages
        order, direction = stages.scan_order(group) if stages.is_scan(group) else (list(group), 0)
        order = [number for number in order if not stages.is_light(number)]
        terms = [stages.loops(number) for number in order]
        inputs = self._inputs(terms, group)
        members: list[Member] = []
        for number, term in zip(order, terms, strict=True):
            op = self._op(term, stages.dtypes[number], [*inputs, *order], group)
            combiner, start = stages.bodies[number][1:3] if stages.kind(number) in REDUCTIONS else ((), ())
            members.append((op, combiner, start))
        targets = tuple(stages.actual(stages.shapes[number]) for number in order)
        dtypes = tuple(stages.dtypes[number] for number in order)
        apart = self._independent_axes(group) if direction else tuple(range(len(targets[0])))
        sweep = Sweep(tuple(members), targets, dtypes, direction, apart)
        whole = emit(sweep, *map(self.parts.__getitem__, inputs))
        for number, start, target, dtype in zip(order, sweep.starts, targets, dtypes, strict=False):
            if number in wanted:
                self.parts[number] = emit(Unpack(start, target, dtype), whole) if sweep.is_packed else whole

    def _independent_axes(self, group: tuple[int, ...]) -> tuple[int, ...]:
        shapes = [self.stages.shapes[number] for number in group]
        reads = [load for n in group for load in formulas.loads(self.stages.bodies[n]) if load[1] in group]
        return tuple(
            axis
            for axis in range(1, min(map(len, shapes)))
            if len({shape[axis] for shape in shapes}) == 1
            and all(load[2 + axis] in (("axis", axis), ("cast", "int32", ("axis", axis))) for load in reads)
        )

    def _under(self, bodies: Sequence[Formula], group: Sequence[int]) -> tuple[list[int], list[int]]:
        """The stages inside an op that computes these formulas, in order, and the tensors that it reads."""
        ends = self._kept - {number for number in group if self.stages.is_light(number)}
        read = [load[1] for body in bodies for load in formulas.loads(body)]
        inner = [number for (number,) in self.stages.groups(read, ends)]
        return inner, sorted(number for number in self.stages.upstream(read, ends) if number in ends)

    def _inputs(self, lasts: Sequence[tuple[Shape, Formula]], group: Sequence[int]) -> list[int]:
        """What they read, and any input that is needed just for one of its open sizes."""
        stages = self.stages
        inner, read = self._under([body for _, body in lasts], group)
        inputs = [number for number in read if number not in group]
        shapes = [*(shape for shape, _ in lasts), *(stages.shapes[number] for number in (*inner, *read))]
        written = (*(body for _, body in lasts), *(stages.bodies[n] for n in inner), *map(_pattern, shapes))
        for size in sorted(
            {indices.symbol(*p) for p in formulas.parts_of(written) if p[0] == "size"}, key=str
        ):
            if not any(size in stages.shapes[number] for number in inputs):
                holders = (
                    n for n, shape in enumerate(stages.shapes) if size in shape and n not in stages.bodies
                )
                inputs.append(min(holders, key=stages.volume))
        return inputs

    def _op(
        self, last: tuple[Shape, Formula], dtype: str, inputs: list[int], group: Sequence[int] = ()
    ) -> Op:
        stages, inner = self.stages, self._under([last[1]], group)[0]
        numbers = {old: new for new, old in enumerate((*inputs, *inner))}
        patterns = tuple(_pattern(stages.shapes[number]) for number in inputs)
        used = dict.fromkeys(part for pattern in patterns for part in pattern if part[0] == "size")
        sizes = {old: ("size", new) for new, old in enumerate(used)}
        own: tuple[Stage, ...] = tuple(
            (_pattern(shape), formulas.renumbered(body, numbers.__getitem__))
            for shape, body in (*((stages.shapes[n], stages.bodies[n]) for n in inner), last)
        )
        dtypes = (*(stages.dtypes[number] for number in inputs), dtype)
        patterns, own = (formulas.substituted(written, sizes) for written in (patterns, own))
        return self._piece(patterns, dtypes, own, inlines=bool(group))


def _pattern(shape: Shape) -> tuple[Formula, ...]:
    return tuple(map(indices.formula_of, shape))


def _operations(formula: Formula) -> int:
    """On values, roughly: a function counts as several, and an index or a guard as none."""
    if formula[0] == "load":
        return 0
    operands = formula[2:] if formula[0] == "select" else formula[1:]
    own = {"call": LEAST_OPERATIONS, "Div": LEAST_OPERATIONS, "constant": 0, "select": 0}.get(formula[0], 1)
    return own + sum(_operations(part) for part in operands if isinstance(part, tuple))
