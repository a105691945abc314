"""Which knobs to try next for one kernel: a local search around the fastest, in a cost model's order."""

import random
from collections.abc import Iterator, Sequence

from tilery.schedules.common.knobs import TRACED, Choice, is_traced
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine
from tilery.schedules.rules import choose_schedule
from tilery.schedules.tuning.model import CostModel, Likeness
from tilery.schedules.tuning.records import likeness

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

HOPE = 0.5
"""How many deviations better than its prediction a change is taken to be. A loss costs only its trial."""


class Search:
    """Proposes each choice at most once, in its canonical form."""

    def __init__(
        self, definition: Definition, machine: Machine, start: Choice, seed: int, model: CostModel
    ) -> None:
        self._definition = definition
        self._machine = machine
        self._random = random.Random(seed)
        self._model, self._kernel = model, Likeness(*likeness(definition))
        self._schedules: dict[Choice, tuple[Choice, dict[str, tuple[int | str, ...]]]] = {}
        self._turn = 0
        self.start = self.best = self._resolve(start)[0]
        self.costs = {self.start: 1.0}
        """The time of each choice that passed its check, relative to that of the start."""
        self.proposed = {self.start}
        has_template = ("algorithm", "generic") not in self._resolve(())[0]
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
        """Record the cost of a choice that was timed against the present best."""
        self.costs[choice] = cost
        self._model.learn(self._kernel, self.best, choice, cost / self.costs[self.best])

    def propose(self, borrowed: Sequence[Choice] = ()) -> Choice | None:
        """A new choice, or None if there is none. `borrowed` are those of similar kernels."""
        if dict(self.start).get("algorithm") == "manual":  # the user has taken over
            return None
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
        yield from self._neighbours(self.best)
        for _ in range(PATIENCE):
            choice = self._random.choice(self.ranked[:PARENTS])
            for _ in range(self._random.randint(1, 3)):
                if options := self._options(choice):
                    knob = self._random.choice(sorted(options))
                    choice = _changed(choice, knob, self._random.choice(options[knob]))
            yield choice

    def _neighbours(self, choice: Choice) -> list[Choice]:
        """With one knob changed, or with all that the model is sure of. The most promising come first."""
        values, together = dict(choice), choice
        distances: dict[Choice, int] = {}
        for knob, options in self._options(choice).items():
            others = [value for value in options if value != values[knob]]
            if knob == "algorithm":  # the other knobs would mean something else to it
                distances |= {self._resolve(((knob, value),))[0]: 0 for value in others}
                continue
            for value in others:  # names have no order, so none is further than another
                steps = 1 if isinstance(value, str) else options.index(value) - options.index(values[knob])
                distances[_changed(choice, knob, value)] = abs(steps)
            at_worst, value = min((sum(self._predict(choice, _changed(choice, knob, v))), v) for v in others)
            together = _changed(together, knob, value) if at_worst < 0 else together
        distances.setdefault(together, 1)

        def promise(changed: Choice) -> float:
            mean, deviation = self._predict(choice, changed)
            return mean - HOPE * deviation + STEP_COST * distances[changed]

        return sorted(self._random.sample(list(distances), len(distances)), key=promise)

    def _predict(self, old: Choice, new: Choice) -> tuple[float, float]:
        return self._model.predict(self._kernel, old, new)


def _changed(choice: Choice, knob: str, value: int | str) -> Choice:
    return tuple(sorted((dict(choice) | {knob: value}).items()))
