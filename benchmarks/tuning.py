"""What tuning gains, and why it gains no more.

`search` times every choice of a few kernels, and so tells apart a space that has no better point, a search
that misses it, and noise that hides it. `networks` times tuned against untuned sessions.
"""

import argparse
import collections
import math
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import tilery as ty
from benchmarks import workloads
from benchmarks.__main__ import positive
from benchmarks.measure import medians_in_turns, relative_error
from tilery.dsl.snapshot import take_snapshot
from tilery.dsl.symbolic import dims
from tilery.runtime.tuning import trials
from tilery.runtime.tuning.comparison import ratio, undisturbed
from tilery.runtime.tuning.measurement import measure
from tilery.runtime.tuning.routines import build_kernel, build_network
from tilery.runtime.workers.jobs import Job, Routine
from tilery.schedules.common.knobs import Choice
from tilery.schedules.cpu.machine import host
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine
from tilery.schedules.rules import choose_schedule
from tilery.schedules.tuning.model import CostModel
from tilery.schedules.tuning.search import Search

Layer = Callable[[ty.ImageNode], ty.ImageNode]
KERNELS: dict[str, tuple[tuple[int, ...], Layer]] = {
    "3x3": ((1, 64, 56, 56), lambda x: ty.conv(x, 64, 3, padding=1)),
    "3x3-deep": ((1, 512, 7, 7), lambda x: ty.conv(x, 512, 3, padding=1)),
    "3x3-strided": ((1, 128, 56, 56), lambda x: ty.conv(x, 128, 3, stride=2, padding=1)),
    "1x1": ((1, 256, 14, 14), lambda x: ty.conv(x, 1024, 1)),
    "depthwise": ((1, 192, 28, 28), lambda x: ty.conv(x, 192, 3, padding=1, groups=192)),
    "dense": ((197, 384), lambda x: ty.dense(x, 1536)),
}
FOOTPRINT = 32 << 20
"""What a small network goes through between two runs of a kernel."""
CAREFUL, RETIMED, CONTROLS = (30, 0.3), 5, 12
"""The rounds and seconds of a careful race, how many choices get one, and the default's races with itself."""
SHORT, LONG = 5, 20
"""Trials: about what a kernel gets in two minutes' tuning of a large network, and of a small one."""
WORTHWHILE = 1.03


def whole_space(definition: Definition, machine: Machine, end: float) -> tuple[list[Choice], bool]:
    """The choices that changes of knobs lead to, the default first, and whether those are all."""
    found: dict[Choice, None] = {}
    waiting, asked = collections.deque[Choice]([()]), set[Choice]()
    while waiting and (not found or time.monotonic() < end):
        schedule = choose_schedule(definition, machine, waiting.popleft())[0]
        if schedule.choice in found:
            continue
        found[schedule.choice] = None
        for knob, options in schedule.space.items():
            others = {} if knob == "algorithm" else dict(schedule.choice)
            changed = {tuple(sorted((others | {knob: v}).items())) for v in options if v != "generic"}
            waiting += sorted(changed - asked, key=str)
            asked |= changed
    return list(found), not waiting


def _race(default: Routine, other: Routine, threads: int, effort: tuple[int, float]) -> float:
    times = measure(Job((default, other), threads, *effort, footprint=FOOTPRINT))
    return ratio(*(undisturbed(np.sum(rounds, axis=1)) for rounds in times))


def _kernel(name: str, machine: Machine) -> tuple[Definition, frozenset[int]]:
    """Between two poolings, so that it reads and writes as it does inside a network."""
    shape, layer = KERNELS[name]
    around = partial(ty.max_pool, kernel=1) if len(shape) == 4 else ty.softmax
    graph = ty.Graph(around(ty.relu(layer(around(ty.tensor("x", shape))))))
    uses = build_network(take_snapshot(graph)[0], {"x": shape}, machine, True, {}).uses
    definition = max(uses, key=lambda kernel: dims.typical(kernel.flops))
    return definition, uses[definition].weights


def search_exhaustively(name: str, machine: Machine, seconds: float, model: CostModel) -> None:
    started, threads = time.monotonic(), machine.threads
    definition, weights = _kernel(name, machine)
    (first, *others), is_whole = whole_space(definition, machine, started + seconds / 5)
    routines, costs = {first: build_kernel(definition, machine, first, weights, True)}, {first: 1.0}

    def cost(choice: Choice) -> float:
        if choice not in costs:
            routines[choice] = build_kernel(definition, machine, choice, weights, True)
            costs[choice] = _race(routines[first], routines[choice], threads, trials.SECOND_RACE)
        return costs[choice]

    search, reached = Search(definition, machine, (), 0, model), {}
    for trial in range(1, LONG + 1):
        if time.monotonic() < started + seconds / 2 and (choice := search.propose()) is not None:
            search.learn(choice, cost(choice))
            if costs[choice] < trials.MARGIN * costs[search.best]:
                search.best = choice
        reached[trial] = search.best
    for choice in random.Random(0).sample(others, len(others)):
        if time.monotonic() < started + seconds:
            cost(choice)

    # The best of many times is the luckiest too, so finalists are chosen on new ones, and judged on others.
    def gain(choice: Choice) -> float:
        return 1.0 if choice == first else 1 / _race(routines[first], routines[choice], threads, CAREFUL)

    best = max(
        dict.fromkeys([first, reached[LONG], *sorted(costs, key=costs.__getitem__)[:RETIMED]]), key=gain
    )
    gains = {choice: gain(choice) for choice in {best, reached[SHORT], reached[LONG]}}
    controls = [_race(routines[first], routines[first], threads, trials.FIRST_RACE) for _ in range(CONTROLS)]
    noise = 2 * math.sqrt(statistics.fmean((control - 1) ** 2 for control in controls))
    if gains[best] < WORTHWHILE:
        verdict = "space: no choice that was timed is much better"
    elif gains[best] - 1 < noise:
        verdict = "noise: one trial cannot see the gain"
    elif gains[reached[SHORT]] - 1 < (gains[best] - 1) / 2:
        verdict = f"search: {SHORT} trials miss most of the gain"
    else:
        verdict = "none: the search finds the gain"
    print(f"{name}: timed {len(costs)} of {'' if is_whole else 'over '}{1 + len(others)} choices")
    print(f"  default {dict(first)}\n  best    {dict(best)}: {gains[best]:.3f}×")
    print(
        f"  the search: {gains[reached[SHORT]]:.3f}× in {SHORT} trials, {gains[reached[LONG]]:.3f}× in {LONG}"
    )
    print(f"  noise of one trial: ±{noise:.1%}\n  cause: {verdict}", flush=True)


def compare_tuned(name: str, options: argparse.Namespace) -> float:
    """The untuned time over the tuned, which is the median over the pairs."""
    with tempfile.TemporaryDirectory() as folder:
        workload = workloads.prepare(name, Path(folder), options.size)
        graph, shapes = ty.from_onnx(workload.path), {h: a.shape for h, a in workload.inputs.items()}
        (records := Path(folder) / "records.jsonl").touch()  # so that no earlier tuning counts
        common = {"threads": options.threads, "records": records}
        sessions = {"untuned": ty.compile(graph, shapes, **common)}
        report = ty.tune(graph, shapes, budget_s=options.budget, progress=False, **common)
        sessions["tuned"] = ty.compile(graph, shapes, **common)
    runs = {kind: partial(session.run, workload.inputs) for kind, session in sessions.items()}
    error = max(relative_error(runs["tuned"]()[h], runs["untuned"]()[h]) for h in workload.outputs)
    orders = [runs, dict(reversed(runs.items()))]
    pairs = [medians_in_turns(orders[number % 2], 1, pause=0.02) for number in range(options.pairs)]
    gains = [pair["untuned"] / pair["tuned"] for pair in pairs]
    spread = 2 * statistics.stdev(gains) / math.sqrt(len(gains)) if len(gains) > 1 else math.nan
    untuned = statistics.median(pair["untuned"] for pair in pairs)
    print(
        f"{name:<22} {untuned * 1e3:9.2f} ms; measured {statistics.median(gains):.3f} ± {spread:.3f}×; "
        f"reported {report.gain} from {report.trials} trials; results differ by {error:.0e}",
        flush=True,
    )
    if options.verbose:
        print(report)
    return statistics.median(gains)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    search, networks = commands.add_parser("search"), commands.add_parser("networks")
    search.add_argument("kernels", nargs="*", default=list(KERNELS), help=", ".join(KERNELS))
    search.add_argument("--seconds", type=positive, default=60, help="for each kernel, and a few more")
    networks.add_argument("networks", nargs="*", default=["zoo", "modern"], help="as for `-m benchmarks`")
    networks.add_argument("--budget", type=positive, default=120, help="seconds of tuning for each")
    networks.add_argument("--pairs", type=positive, default=12)
    networks.add_argument("--size", type=positive, default=224)
    networks.add_argument("--verbose", action="store_true", help="print each report")
    for command in (search, networks):
        command.add_argument("--threads", type=positive, default=1)
    options = parser.parse_args()
    if options.command == "search":
        if unknown := set(options.kernels) - set(KERNELS):
            parser.error(f"{', '.join(unknown)} is not one of {', '.join(KERNELS)}")
        model = CostModel()  # shared, as among a network's kernels
        for name in options.kernels:
            search_exhaustively(name, host(options.threads), options.seconds, model)
        return 0
    try:
        names = workloads.expand(options.networks)
    except ValueError as error:
        parser.error(str(error))
    gains = [compare_tuned(name, options) for name in names]
    print(f"geometric mean {statistics.geometric_mean(gains):.3f}×, least {min(gains):.3f}×")
    return 0


if __name__ == "__main__":
    sys.exit(main())
