"""Which knobs to try next for one kernel: a local search around the fastest so far."""

import collections
import random
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from tilery.schedules.common.knobs import TRACED, Choice, is_traced
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine
from tilery.schedules.rules import choose_schedule

BORROWED = 2
"""How many choices of similar kernels are tried. Beyond the nearest few they seldom fit."""
PARENTS = 4
"""The fastest choices, which random changes start from."""
PATIENCE = 40
"""After this many random changes in a row that give nothing new, the space is taken to be used up."""
NEW_TRACE: Choice = (TRACED,)
"""Stands for a choice that MetaSchedule is to make."""
RIVAL = 0.995
"""A choice that costs less than this share of another is worth timing against it in the network."""
STEP_COST = 0.015
"""How much less is expected of a change for each option that it passes over."""

Move: TypeAlias = tuple[int | str, str, int | str]
"""An algorithm, one of its knobs, and the direction in which a number changes or else the new name."""


class Experience:
    """What each kind of change has done for a network's kernels, so that the others try the best first."""

    HOPE, WORST = 0.97, 1.2
    """The time ratio that an untried change is credited with, and the most that one trial can count."""

    def __init__(self) -> None:
        self._ratios = collections.defaultdict[Move, list[float]](lambda: [self.HOPE])

    def add(self, move: Move, ratio: float) -> None:
        self._ratios[move].append(min(ratio, self.WORST))

    def expected(self, move: Move) -> float:
        # A loss costs only its trial, so the best outcome counts as much as the mean.
        ratios = self._ratios[move]
        return (min(ratios) + sum(ratios) / len(ratios)) / 2


class Search:
    """Proposes each choice at most once, in its canonical form."""

    def __init__(
        self, definition: Definition, machine: Machine, start: Choice, seed: int, experience: Experience
    ) -> None:
        self._definition = definition
        self._machine = machine
        self._random = random.Random(seed)
        self._experience, self._moves = experience, dict[Choice, tuple[Choice, Move]]()
        self._schedules: dict[Choice, tuple[Choice, dict[str, tuple[int | str, ...]]]] = {}
        self._turn = 0
        self.start = self.best = self._resolve(start)[0]
        self.costs = {self.start: 1.0}
        """The time of each choice that passed its check, relative to that of the start."""
        self.proposed = {self.start}
        has_template = self._resolve(())[1]["algorithm"] != ("generic",)
        self.wants_traces = not has_template and machine.can_trace(definition)

    def _resolve(self, choice: Choice) -> tuple[Choice, dict[str, tuple[int | str, ...]]]:
        if is_traced(choice):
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
        """The best, and then the rest by their costs."""
        return sorted(self.costs, key=lambda choice: (choice != self.best, self.costs[choice]))

    def rivals_of(self, incumbent: Choice) -> list[Choice]:
        """The choices that seem faster, best first."""
        return [choice for choice in self.ranked if self.costs[choice] < RIVAL * self.costs[incumbent]]

    def learn(self, choice: Choice, cost: float) -> None:
        self.costs[choice] = cost
        if choice in self._moves:
            parent, move = self._moves[choice]
            self._experience.add(move, cost / self.costs[parent])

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
        """For `Machine.propose_trace`: a good trace to mutate or none, the choices to avoid, and a seed."""
        traces = list(filter(is_traced, self.ranked))[:PARENTS]
        explores = len(traces) < PARENTS or self._random.random() < 1 / 3
        parent = () if explores else traces[min(self._random.choices(range(PARENTS), k=2))]
        return parent, frozenset(self.proposed), self._random.getrandbits(31)

    def _ideas(self, borrowed: Sequence[Choice]) -> Iterator[Choice]:
        yield from borrowed[:BORROWED]
        yield ()
        for choice, move in self._neighbours(self.best):
            self._moves.setdefault(self._resolve(choice)[0], (self.best, move))
            yield choice
        for _ in range(PATIENCE):
            choice = self._random.choice(self.ranked[:PARENTS])
            for _ in range(self._random.randint(1, 3)):
                if options := self._options(choice):
                    knob = self._random.choice(sorted(options))
                    choice = _changed(choice, knob, self._random.choice(options[knob]))
            yield choice

    def _neighbours(self, choice: Choice) -> list[tuple[Choice, Move]]:
        """With one knob changed, the most promising first."""
        values = dict(choice)
        steps: list[tuple[Choice, Move, int]] = []
        for knob, options in self._options(choice).items():
            for n, value in enumerate(options):
                if knob == "algorithm":  # the other knobs would mean something else to it
                    steps.append((((knob, value),), (values[knob], knob, value), 0))
                elif isinstance(value, str):  # names have no order, so none is further than another
                    if value != values[knob]:
                        move = values["algorithm"], knob, f"{values[knob]} to {value}"
                        steps.append((_changed(choice, knob, value), move, 1))
                elif distance := n - options.index(values[knob]):
                    move = values["algorithm"], knob, "up" if distance > 0 else "down"
                    steps.append((_changed(choice, knob, value), move, abs(distance)))
        self._random.shuffle(steps)
        steps.sort(key=lambda step: self._experience.expected(step[1]) + STEP_COST * step[2])
        return [(changed, move) for changed, move, _ in steps if move[0] != move[2]]


def _changed(choice: Choice, knob: str, value: int | str) -> Choice:
    return tuple(sorted((dict(choice) | {knob: value}).items()))
