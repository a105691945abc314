"""Time custom kernels on one thread, beside eager PyTorch, Halide and the built-in layers."""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tilery as ty
from benchmarks import stencil_languages
from benchmarks.image_kernels import STENCILS, Stencil
from benchmarks.measure import medians_in_turns, relative_error
from benchmarks.research_kernels import KERNELS, Kernel

TOLERANCE = 1e-4
TURN_SECONDS = 0.05
BUILT_IN: dict[str, Callable[..., Any]] = {
    "product": ty.matmul,
    "convolution": lambda x, weight: ty.conv(x, weight=weight, bias=False, padding=1),
}
Action = Callable[[], Any]


def _as_kernel(stencil: Stencil) -> Kernel:
    language = stencil_languages.TensorExpressions()
    return Kernel([stencil.shape], lambda x: stencil.pipeline(language, x, stencil.shape), stencil.eager)


def _compiled(layer: Callable[..., Any], arrays: list[np.ndarray], weights: int, **options: Any) -> Action:
    inputs = {f"x{number}": array for number, array in enumerate(arrays[: len(arrays) - weights])}
    nodes = [ty.tensor(name, array.shape) for name, array in inputs.items()]
    nodes += [ty.parameter(f"w{number}", array) for number, array in enumerate(arrays[len(inputs) :])]
    session = ty.compile(ty.Graph(layer(*nodes)), threads=1, modes=[ty.SessionMode.INPUT_USER], **options)
    return lambda: next(iter(session.run(inputs).values()))


def _contenders(name: str, kernel: Kernel, budget: float, folder: Path) -> dict[str, Action]:
    """By who they are, and a number if there are several of a kind."""
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in kernel.shapes]
    ours = partial(_compiled, partial(ty.compute, kernel.definition), arrays, kernel.weights)
    (none := folder / "none.jsonl").touch()
    found = {"untuned": ours(records=none)}
    if budget:
        found["tuned"] = ours(tune=budget, records=folder / f"{name}.jsonl")
    for number, eager in enumerate(kernel.eager):
        found[f"PyTorch {number}"] = partial(eager, *map(torch.from_numpy, arrays))
    if name in BUILT_IN:
        found["built-in"] = _compiled(BUILT_IN[name], arrays, kernel.weights, records=none)
    for scheduler in stencil_languages.AUTOSCHEDULERS if name in STENCILS else ():
        found[f"Halide {scheduler}"] = stencil_languages.by_halide(STENCILS[name], arrays[0], scheduler)
    return found


def main() -> int:
    kernels = {name: _as_kernel(stencil) for name, stencil in STENCILS.items()} | KERNELS
    parser = argparse.ArgumentParser(prog="python -m benchmarks.custom_kernels", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(kernels)}; all by default")
    parser.add_argument("--tune", type=float, default=0, help="seconds for each kernel")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.names) - set(kernels):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(kernels)}")
    torch.set_num_threads(1)
    os.environ["HL_NUM_THREADS"] = "1"
    leads: dict[str, list[float]] = {}
    worst = 0.0
    for name in options.names or kernels:
        with tempfile.TemporaryDirectory() as folder:
            contenders = _contenders(name, kernels[name], options.tune, Path(folder))
        wanted = np.asarray(contenders["PyTorch 0"]())
        error = max(relative_error(np.asarray(run()), wanted) for run in contenders.values())
        times, best = medians_in_turns(contenders, options.rounds, TURN_SECONDS, 0), dict[str, float]()
        for label, seconds in sorted(times.items(), key=lambda pair: pair[1]):
            best.setdefault(label.split()[0], seconds)
        own = {
            f"{side} over {peer}": best[peer] / best[side]
            for side in ("untuned", "tuned")
            for peer in ("PyTorch", "Halide", "built-in")
            if side in best and peer in best
        }
        for label, lead in own.items():
            leads.setdefault(label, []).append(lead)
        shown = ", ".join(f"{label} {lead:.2f}×" for label, lead in own.items())
        print(f"{name:14}{best['untuned'] * 1e3:8.3f} ms, error {error:.0e}: {shown}", flush=True)
        worst = max(worst, error if np.isfinite(error) else np.inf)
    for label, found in leads.items():
        print(f"{label}: geometric mean {statistics.geometric_mean(found):.2f}×, lowest {min(found):.2f}×")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
