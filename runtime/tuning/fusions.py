"""Trying the other choice at each site of fusion or layout, within the whole network."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tilery.dsl.symbolic import dims
from tilery.runtime.tuning import comparison
from tilery.runtime.tuning.comparison import Timed
from tilery.runtime.tuning.confirmation import CHOOSING_ROUNDS, CONFIRMING_ROUNDS, Confirmation
from tilery.runtime.tuning.routines import Network, build_kernel
from tilery.runtime.tuning.trials import BUILD_SECONDS, Regrouped
from tilery.runtime.workers.jobs import Job
from tilery.runtime.workers.worker import Failed, TimedOut
from tilery.schedules.common.knobs import Choice
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine
from tilery.schedules.tuning.fusions import Site

MARGIN = 0.97
"""The new kernels must cost less than this share of the old. A smaller gain may turn once they are tuned."""
PATIENCE = 3
"""After so many flips of one claim in one direction fail in a row, its smaller sites are left."""
CONFIRMING_SEARCH = 10.0
"""A site's confirmation is timed for as long as that of a search of these seconds."""


@dataclass
class FusionSearch:
    """One site at a time, the largest first.

    Attributes:
        network: As sessions have it, with the flips that were kept.
        build: Gives that network with some more records.
        keep: Called with a site whose flip is confirmed, the new kernels' time over the old ones', and
            the new network's times.
    """

    network: Network
    machine: Machine
    confirmation: Confirmation
    build: Callable[[Mapping[str, Choice]], Network]
    keep: Callable[[Site, float, Timed], None]
    regrouped: dict[Definition, Regrouped] = field(default_factory=dict)
    tried: set[str] = field(default_factory=set)
    failures: list[str] = field(default_factory=list)
    _misses: Counter[tuple[str, Choice]] = field(default_factory=Counter)

    def try_one(self, end: float) -> bool:
        """False if no site is left, or no time before `end`."""
        sites = [
            site
            for site in self.network.sites
            if site.key not in self.tried and self._misses[site.claim, site.choice] < PATIENCE
        ]
        if not sites or time.monotonic() + self.confirmation.seconds(0) > end:
            return False
        site = max(sites, key=lambda site: math.prod(site.shape))
        self._misses[site.claim, site.choice] += 1
        try:
            self._try(site)
        except TimedOut:
            return False
        except Failed as failure:
            self.failures.append(str(failure).partition("\n")[0])
        self.tried.add(site.key)
        return True

    def _try(self, site: Site) -> None:
        (other,) = self.confirmation.crew.all(self.build, [{site.key: site.flipped}])
        old, new = _only_in(self.network, other), _only_in(other, self.network)
        if not old or not new:
            return
        # The second timing decides, since the first flatters whatever passes it.
        for rounds, searched in ((CHOOSING_ROUNDS, 0.0), (CONFIRMING_ROUNDS, CONFIRMING_SEARCH)):
            before, after = self.confirmation.time([self.network, other], rounds, searched)
            cost = comparison.ratio(sum(map(before.seconds, old)), sum(map(after.seconds, new)))
            if cost >= MARGIN:
                return
        times = [side.rounds(own).sum(axis=1, keepdims=True) for side, own in ((before, old), (after, new))]
        if after.total >= before.total or not comparison.is_clearly_less(*times):
            return
        self.confirmation.crew.all(self._check, [kernel for kernel in new if len(kernel.heavy) > 1])
        self._note(old, new, before, cost, comparison.spread_of(*times) / cost)
        self.confirmation.spreads.append(comparison.whole_error(before, after))
        self.network = other
        del self._misses[site.claim, site.choice]
        self.keep(site, cost, after)

    def _check(self, kernel: Definition) -> None:
        crew = self.confirmation.crew
        own, reference = (
            crew.build(BUILD_SECONDS, build_kernel, kernel, self.machine, choice, frozenset(), crew.is_local)
            for choice in ((), None)
        )
        elements = dims.typical_volume(kernel.output.shape)
        crew.measure(Job((own,), self.machine.threads, 0, 0, reference, elements), math.inf)

    def _note(
        self, old: list[Definition], new: list[Definition], before: Timed, cost: float, error: float
    ) -> None:
        """The old kernels may themselves come from an earlier flip."""
        earlier = [self.regrouped.pop(k, Regrouped(before.uses[k].schedule, 1, 0)) for k in old]
        seconds = list(map(before.seconds, old))
        at_first = sum(own / r.cost for own, r in zip(seconds, earlier, strict=True))
        schedule = " + ".join(dict.fromkeys(r.schedule for r in earlier))
        error = math.hypot(error, max(r.error for r in earlier))
        self.regrouped |= dict.fromkeys(new, Regrouped(schedule, cost * sum(seconds) / at_first, error))


def _only_in(network: Network, other: Network) -> list[Definition]:
    """Its kernels that the other lacks, or calls another number of times."""
    return [
        kernel
        for kernel, use in network.uses.items()
        if kernel not in other.uses or len(other.uses[kernel].calls) != len(use.calls)
    ]
