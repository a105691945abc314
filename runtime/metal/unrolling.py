"""The order of a run's steps on a GPU. The host counts its loops' turns, which follow from shapes."""

from collections import Counter
from collections.abc import Mapping

from tilery.dsl.filters.sizes import Sizes
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Symbol
from tilery.schedules.program import Program


class StepCursor:
    """The control flow of one run: which step follows which, given each loop's trip count."""

    def __init__(self, program: Program, sizes: Mapping[Symbol, int]) -> None:
        self._jumps, self._taken, self._turns = program.jumps, Counter[int](), dict[int, int]()
        writers = {step.output: step for step in (*program.prepare, *program.steps)} if program.loops else {}
        for number, _ in program.loops:
            gate = program.steps[number]
            count = writers[gate.inputs[gate.definition.stages[-1].sources[1]]].definition.stages[-1].op
            assert isinstance(count, Sizes)
            self._turns[number] = dims.evaluate(count.values[0], sizes)

    def restart(self) -> None:
        self._taken.clear()

    def after(self, number: int) -> int:
        """The step that runs next, once this one has."""
        if number in self._turns:
            self._taken[number] += 1
            if self._taken[number] <= self._turns[number]:
                return number + 1
            del self._taken[number]  # an outer loop may come here again
        return self._jumps.get(number, number + 1)


def unrolled(program: Program, sizes: Mapping[Symbol, int]) -> list[range]:
    """The steps of one run with its loops unrolled, as ranges of consecutive steps."""
    cursor, stretches, start, number = StepCursor(program, sizes), [], 0, 0
    while number < len(program.steps):
        if (following := cursor.after(number)) != number + 1:
            stretches.append(range(start, number + 1))
            start = following
        number = following
    return [*stretches, range(start, len(program.steps))]
