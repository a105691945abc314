"""Which knobs to try next for one kernel: a local search around the fastest so far."""

import random
from collections.abc import Iterator, Sequence

from tilery.schedules.cpu.knobs import Choice
from tilery.schedules.cpu.machine import Machine
from tilery.schedules.cpu.rules import choose_schedule
from tilery.schedules.definition import Definition
from tilery.schedules.tuning import replay

BORROWED = 2
"""How many choices of similar kernels are tried. Beyond the nearest few they seldom fit."""
PARENTS = 4
"""The fastest choices, which random changes start from."""
PATIENCE = 40
"""After this many random changes in a row that give nothing new, the space is taken to be used up."""
NEW_TRACE: Choice = (("algorithm", replay.ALGORITHM),)
"""Stands for a choice that MetaSchedule is to make."""


class Search:
    """Proposes each choice at most once, in its canonical form."""

    def __init__(self, definition: Definition, machine: Machine, start: Choice, seed: int) -> None:
        self._definition, self._machine, self._random = definition, machine, random.Random(seed)
        self._schedules: dict[Choice, tuple[Choice, dict[str, tuple[int | str, ...]]]] = {}
        self._turn = 0
        self.start = self._resolve(start)[0]
        self.costs = {self.start: 1.0}
        """The time of each choice that passed its check, relative to that of the start."""
        self.proposed = {self.start}
        has_template = self._resolve(())[1]["algorithm"] != ("generic",)
        self.wants_traces = not has_template and replay.workload(definition) is not None

    def _resolve(self, choice: Choice) -> tuple[Choice, dict[str, tuple[int | str, ...]]]:
        if replay.is_traced(choice):
            return choice, {}
        if choice not in self._schedules:
            schedule = choose_schedule(self._definition, self._machine, choice)[0]
            self._schedules[choice] = schedule.choice, dict(schedule.space)
        return self._schedules[choice]

    def _options(self, choice: Choice) -> dict[str, tuple[int | str, ...]]:
        space = self._resolve(choice)[1]
        # The generic rule is the reference. It is slow, and no match for a template.
        algorithms = tuple(name for name in space.get("algorithm", ()) if name != "generic")
        return {k: options for k, options in (space | {"algorithm": algorithms}).items() if len(options) > 1}

    @property
    def ranked(self) -> list[Choice]:
        return sorted(self.costs, key=self.costs.__getitem__)

    def propose(self, borrowed: Sequence[Choice] = ()) -> Choice | None:
        """A new choice, or None if there is none. `borrowed` are those of similar kernels."""
        self._turn += 1
        # Traces far outnumber the generic rule's knobs, so they get two turns in three.
        is_traces_turn = self.wants_traces and self._turn % 3 != 1
        for wanted in borrowed[:BORROWED] if is_traces_turn else self._ideas(borrowed):
            choice = self._resolve(wanted)[0]
            if choice not in self.proposed:
                self.proposed.add(choice)
                return choice
        return NEW_TRACE if self.wants_traces else None

    def trace_request(self) -> tuple[Choice, frozenset[Choice], int]:
        """For `proposals.propose`: a good trace to mutate or none, the choices to avoid, and a seed."""
        traces = list(filter(replay.is_traced, self.ranked))[:PARENTS]
        explores = len(traces) < PARENTS or self._random.random() < 1 / 3
        parent = () if explores else traces[min(self._random.choices(range(PARENTS), k=2))]
        return parent, frozenset(self.proposed), self._random.getrandbits(31)

    def _ideas(self, borrowed: Sequence[Choice]) -> Iterator[Choice]:
        yield from borrowed[:BORROWED]
        yield ()
        for name in self._options(()).get("algorithm", ()):
            yield (("algorithm", name),)
        yield from self._neighbours(self.ranked[0])
        for _ in range(PATIENCE):
            choice = self._random.choice(self.ranked[:PARENTS])
            for _ in range(self._random.randint(1, 3)):
                if options := self._options(choice):
                    knob = self._random.choice(sorted(options))
                    choice = _changed(choice, knob, self._random.choice(options[knob]))
            yield choice

    def _neighbours(self, choice: Choice) -> list[Choice]:
        """With one knob changed, the smallest changes first."""
        values, steps = dict(choice), []
        for knob, options in self._options(choice).items():
            if values[knob] in options:
                at = options.index(values[knob])
                steps += [(abs(n - at), self._random.random(), knob, v) for n, v in enumerate(options)]
        return [_changed(choice, knob, value) for distance, _, knob, value in sorted(steps) if distance]


def _changed(choice: Choice, knob: str, value: int | str) -> Choice:
    return tuple(sorted((dict(choice) | {knob: value}).items()))
