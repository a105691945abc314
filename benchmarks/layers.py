"""Time random single layers beside ONNX Runtime on one thread, and print the worst."""

import argparse
import statistics
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import tilery as ty
from benchmarks.engines import onnx_runtime
from benchmarks.measure import medians_in_turns, relative_error
from benchmarks.random_layers import FAMILIES, Layer, draw
from benchmarks.workloads import Workload

TOLERANCE = 1e-3
ROUNDS, TURN_SECONDS = 5, 0.01


@dataclass(frozen=True)
class Result:
    family: str
    description: str
    lead: float
    error: float

    def __str__(self) -> str:
        return f"{self.lead:5.2f}×  {self.family} {self.description}"


def _session(layer: Layer, is_open: bool, copies: bool = False) -> ty.Session:
    session = ty.compile(
        ty.from_onnx(layer.model(is_open)),
        layer.inputs,
        threads=1,
        modes=[] if copies else [ty.SessionMode.INPUT_USER],
    )
    if is_open:
        session.set_mode(ty.SessionMode.RESIZE_CHECK)
        axes = layer.open_axes
        session.resize(
            {x: [n + 8 * (a in axes[x]) for a, n in enumerate(s)] for x, s in layer.inputs.items()}
        )
        session.set_mode(ty.SessionMode.RESIZE_FIX)
        session.resize(layer.inputs)
    return session


def measure(family: str, seed: int, folder: Path, copies: bool) -> Result:
    """Every third seed leaves the layer's sizes open for Tilery. ONNX Runtime always knows them."""
    layer, random = draw(family, seed), np.random.default_rng(seed)
    model, is_open = layer.model(), seed % 3 == 2 and any(layer.open_axes.values())
    inputs = {name: random.standard_normal(shape, np.float32) for name, shape in layer.inputs.items()}
    onnx.save(model, path := folder / "layer.onnx")
    theirs = onnx_runtime(Workload(family, path, inputs, [model.graph.output[0].name], None), 1)
    with _session(layer, is_open, copies) as session:
        error = relative_error(*session.run(inputs).values(), *theirs())
        times = medians_in_turns(
            {"ours": partial(session.run, inputs), "theirs": theirs}, ROUNDS, TURN_SECONDS, 0
        )
        schedules = "; ".join(step.schedule for step in session.kernels)
    description = f"{seed}{', open' * is_open}: {layer}: {times['ours'] * 1e3:.3f} ms by {schedules}"
    return Result(family, description, times["theirs"] / times["ours"], error)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    parser.add_argument("families", nargs="*", help=f"any of {', '.join(FAMILIES)}; all by default")
    parser.add_argument("--count", type=int, default=12, help="layers of each family")
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--worst", type=int, default=10, help="how many to print")
    parser.add_argument(
        "--copy", action="store_true", help="under INPUT_INSIDE; ONNX Runtime copies no input"
    )
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(FAMILIES)}")
    results: list[Result] = []
    print("family        geomean  lowest")
    with tempfile.TemporaryDirectory() as folder:
        for family in options.families or FAMILIES:
            own = [
                measure(family, options.seed + number, Path(folder), options.copy)
                for number in range(options.count)
            ]
            leads = [result.lead for result in own]
            print(f"{family:<14}{statistics.geometric_mean(leads):6.2f}×{min(leads):7.2f}×", flush=True)
            results += own
    mean = statistics.geometric_mean(result.lead for result in results)
    print(f"\nAll {len(results)}: {mean:.2f}×. The worst:")
    print(*sorted(results, key=lambda result: result.lead)[: options.worst], sep="\n")
    wrong = [result for result in results if not result.error <= TOLERANCE]
    for result in wrong:
        print(f"WRONG by {result.error:.1e}: {result}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
