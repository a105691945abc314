"""A custom kernel as a graph of stages, which can be differentiated and cut into several kernels.

Besides an element's formula and ("reduce", ...), the body of a stage may here be:

    ("tuple", combiner, start, extents, term, members)   One member of a reduction over tuples. The
        combiner's values are all the totals and then all the terms. `members` loads each, with no index.
    ("state", dtype, element)   The state of a scan. Stages may read one another in a cycle through it, at
        constant distances along their first axis.
    ("scatter", axis, updates, positions)   A scatter-add into zeros. Both loads have no index.
"""

import graphlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.symbolic import dims, formulas, indices
from tilery.dsl.symbolic.dims import Dim, Shape, Size
from tilery.dsl.symbolic.formulas import Formula

Stage: TypeAlias = tuple[tuple[Formula, ...], Formula]
"""The shape and the body of one `te.compute`."""

REDUCTIONS = ("reduce", "tuple")


@dataclass
class Stages:
    """A kernel's tensors, which are its inputs and its stages, by number.

    Shapes are polynomials in the symbols of `indices`.

    Attributes:
        sizes: The value of each ("size", n), in the graph's own symbols.
        bodies: The formula of each stage. The inputs have none.
        stored: Stages that must not be inlined.
    """

    sizes: Sequence[Size]
    shapes: list[Shape] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    bodies: dict[int, Formula] = field(default_factory=dict)
    stored: set[int] = field(default_factory=set)

    @staticmethod
    def of(
        inputs: Sequence[tuple[Formula, ...]],
        dtypes: Sequence[str],
        stages: Sequence[Stage],
        sizes: list[Size],
    ) -> "Stages":
        """A recorded kernel's stages at these sizes. Known sizes become constants, and equal ones merge."""
        made = Stages(sizes)
        own = [size if isinstance(size, int) else indices.symbol("size", sizes.index(size)) for size in sizes]
        known = {("size", number): indices.formula_of(size) for number, size in enumerate(own)}
        for pattern in (*inputs, *(pattern for pattern, _ in stages)):
            made.shapes.append(tuple(formulas.size_of(part, own) for part in pattern))
        made.bodies = {
            n: formulas.substituted(body, known) for n, (_, body) in enumerate(stages, len(inputs))
        }
        made.dtypes = [*dtypes[: len(inputs)], *(body[1] if body[0] == "state" else "" for _, body in stages)]
        for number, body in made.bodies.items():
            made.dtypes[number] = formulas.dtype_of(body, made.dtypes)
        return made

    def declare(self, shape: Shape, dtype: str = "float32") -> int:
        """Add a tensor that has no body yet, and return its number."""
        self.shapes.append(shape)
        self.dtypes.append(dtype)
        return len(self.shapes) - 1

    def add(self, shape: Shape, body: Formula) -> int:
        """Add a stage, and return its number."""
        number = self.declare(shape, formulas.dtype_of(body, self.dtypes))
        self.bodies[number] = body
        return number

    def element(self, tensor: int) -> Formula:
        """A load of the tensor at the first axes of the stage that reads it."""
        return ("load", tensor, *indices.axes(len(self.shapes[tensor])))

    def actual(self, shape: Shape) -> Shape:
        """A stage's shape in the graph's own symbols."""
        values = {indices.symbol("size", number): size for number, size in enumerate(self.sizes)}
        return tuple(indices.replaced(size, values) for size in shape)

    def loops(self, number: int) -> tuple[Shape, Formula]:
        """A stage's iteration domain, with the reduced axes last, and the term at each of its points."""
        body, shape = self.bodies[number], self.shapes[number]
        if body[0] not in REDUCTIONS:
            return shape, body[2] if body[0] == "state" else body
        own = [indices.symbol("size", n) for n in range(len(self.sizes))]
        extents = (formulas.size_of(extent, own) for extent in body[3])
        return (*shape, *(n if isinstance(n, Dim) else max(n, 0) for n in extents)), body[4]

    def kind(self, number: int) -> str:
        return self.bodies[number][0] if number in self.bodies else "input"

    def is_light(self, number: int) -> bool:
        """Whether a stage can be inlined into its readers."""
        return (
            self.kind(number) not in (*REDUCTIONS, "input", "state", "scatter") and number not in self.stored
        )

    def sources(self, number: int) -> list[int]:
        return list(dict.fromkeys(load[1] for load in formulas.loads(self.bodies.get(number, ()))))

    def upstream(self, numbers: Iterable[int], ends: Collection[int] = ()) -> list[int]:
        """These tensors and all that they need. The search does not go on from `ends`."""
        found = list(dict.fromkeys(numbers))
        seen = set(found)
        for number in found:
            new = [] if number in ends else [n for n in self.sources(number) if n not in seen]
            found += new
            seen.update(new)
        return found

    def groups(self, numbers: Iterable[int], ends: Collection[int] = ()) -> list[tuple[int, ...]]:
        """The strongly connected components upstream of these tensors, with each after those it reads."""
        needed = [n for n in self.upstream(numbers, ends) if n in self.bodies and n not in ends]
        reach = {n: set(self.upstream([n], ends)) for n in needed if self.kind(n) in ("state", "tuple")}
        readers: dict[int, list[int]] = {}
        for number in needed:
            for source in self.sources(number):
                readers.setdefault(source, []).append(number)
        group_of: dict[int, tuple[int, ...]] = {n: (n,) for n in needed}
        for number, before in reach.items():
            cycle = [number]
            for member in cycle:
                cycle += [n for n in readers.get(member, ()) if n in before and n not in cycle]
            group_of.update(dict.fromkeys(cycle, tuple(sorted(cycle))))
        graph = {
            group: [
                group_of[n]
                for member in group
                for n in self.sources(member)
                if group_of.get(n, group) != group
            ]
            for group in sorted(set(group_of.values()))
        }
        return list(graphlib.TopologicalSorter(graph).static_order())

    def is_scan(self, group: Collection[int]) -> bool:
        return any(self.kind(number) == "state" for number in group)

    def scan_order(self, group: Sequence[int]) -> tuple[list[int], int]:
        """The order of a scan's stages within one step, and its direction along the first axis: 1 or -1."""
        same_step: dict[int, list[int]] = {number: [] for number in group}
        directions = set()
        for number in group:
            if self.kind(number) in ("tuple", "scatter") or not self.shapes[number]:
                raise UnsupportedError("a step of a scan can hold only stages whose first axis is the step")
            for load in (load for load in formulas.loads(self.bodies[number]) if load[1] in group):
                lag = self.lag(number, load)
                if lag == 0:
                    same_step[number].append(load[1])
                else:
                    directions.add(1 if lag > 0 else -1)
        try:
            order = list(graphlib.TopologicalSorter(same_step).static_order())
        except graphlib.CycleError:
            order = []
        if not order or len(directions) > 1:
            raise UnsupportedError("a step of a scan may read only earlier steps of its state")
        return order, max(directions, default=1)

    def lag(self, number: int, load: Formula) -> int:
        """The dependence distance of a load in a scan: how many steps back the stage `number` reads."""
        step, domain = indices.symbol("axis", 0), self.loops(number)[0]
        at = indices.polynomial(load[2], indices.extents_of(domain)) if load[2:] else None
        lag = None if at is None else indices.replaced(step - at, {step: 0} if domain[0] == 1 else {})
        if not isinstance(lag, int):
            raise UnsupportedError(
                "a scan must read its state a constant number of steps back, as `t - 1` does"
            )
        return lag

    def volume(self, number: int) -> int:
        """A stage's number of elements, with a guess at open sizes."""
        return indices.typical(dims.volume(self.shapes[number]))
