"""Time Tilery beside ONNX Runtime, OpenVINO and MNN on the same ONNX files."""

import argparse
import itertools
import platform
import statistics
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.engines import ENGINES, Engine, onnx_runtime, tilery
from benchmarks.measure import medians_in_turns, relative_error, relative_rms
from benchmarks.precisions import PRECISIONS, at_precision
from benchmarks.workloads import Workload

LEGEND = """\
ms: the median over the rounds. Speed-up: the engine's time over Tilery's, so above 1 Tilery is faster.
Error: against float64 PyTorch; with *, against unoptimized ONNX Runtime in float32. For float32 it is
relative to the largest output, and for the other precisions it is relative RMS.
"""
ROW = "{:<22} {:<9} {:>7}  {:<12} {:>9} {:>9} {:>9}"


OURS = ("tilery", "tuned")
Times = dict[tuple[str, int], dict[str, dict[str, float]]]
"""By precision and threads, each network's seconds in each engine."""


def compare(
    workload: Workload,
    expected: list[np.ndarray] | None,
    engines: Mapping[str, Engine],
    threads: int,
    rounds: int,
) -> dict[str, float]:
    """Print a row for each engine, and return the seconds of those that ran."""
    error_of = relative_error if workload.precision == "float32" else relative_rms
    runs, errors = {}, {}
    for name, engine in engines.items():
        if engine.is_float32_only and workload.precision != "float32":
            continue
        try:
            run = engine.load(workload, threads)
            outputs = run()
            if expected:
                worst = np.max([error_of(*pair) for pair in zip(outputs, expected, strict=True)])
                errors[name] = f"{worst:.1e}{' ' if workload.expected else '*'}"
            runs[name] = run
        except Exception as error:  # one engine's refusal should not cost the others' figures
            print(f"{workload.name}: {name} failed: {type(error).__name__}: {error}")
    times = medians_in_turns(runs, rounds) if runs else {}
    for name, seconds in times.items():
        speed_up = f"{seconds / times['tilery']:.2f}×" if "tilery" in times and name != "tilery" else ""
        figures = f"{seconds * 1e3:.2f}", speed_up, errors.get(name, "")
        print(ROW.format(workload.name, workload.precision, threads, name, *figures))
    print(flush=True)
    return times


def summarize(times: Times) -> None:
    """Each network's speed-up over its fastest peer."""
    for ours, (precision, threads) in itertools.product(OURS, times):
        leads = {
            network: min(peers) / row[ours]
            for network, row in times[precision, threads].items()
            if ours in row and (peers := [row[name] for name in row if name not in OURS])
        }
        if leads:
            listed = ", ".join(f"{network} {lead:.2f}" for network, lead in leads.items())
            mean = statistics.geometric_mean(leads.values())
            print(
                f"{ours}, {precision}, {threads} thread(s), over the fastest peer: {mean:.2f} from {listed}"
            )


def _expected(workload: Workload) -> list[np.ndarray] | None:
    if workload.expected or not ENGINES["onnxruntime"].version:
        return workload.expected
    try:
        return onnx_runtime(workload, 1, optimize=False)()
    except Exception as error:  # ONNX Runtime's errors have no common base
        print(f"{workload.name}: no reference, since ONNX Runtime failed: {error}")
        return None


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "networks",
        nargs="*",
        default=["zoo", "modern"],
        help="zoo and modern (the default), other, or one of their networks; light or light/NAME; "
        "timm/NAME or torchvision/NAME; or .onnx files",
    )
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--threads", nargs="+", type=positive, default=[1, 2])
    parser.add_argument("--rounds", type=positive, default=5, help="turns that each engine takes")
    parser.add_argument(
        "--size", type=positive, default=224, help="for a library's model, and open dimensions"
    )
    parser.add_argument("--tune", type=positive, metavar="SECONDS", help="also time Tilery tuned this long")
    options = parser.parse_args()
    try:
        names = workloads.expand(options.networks)
    except ValueError as error:
        parser.error(str(error))

    versions = {name: ENGINES[name].version for name in options.engines}
    engines = {name: ENGINES[name] for name, version in versions.items() if version}
    if options.tune:
        engines["tuned"] = Engine("tilery", partial(tilery, tune=options.tune))
    print(_processor())
    for name, version in versions.items():
        print(f"{name} {version or 'is not installed, and is skipped'}")
    heads = ROW.format("network", "precision", "threads", "engine", "ms", "speed-up", "error ")
    print(f"\n{LEGEND}\n{heads}", flush=True)
    times: Times = {key: {} for key in itertools.product(options.precisions, options.threads)}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            workload = workloads.prepare(name, Path(folder), options.size)
            expected = _expected(workload)
            for precision in options.precisions:
                narrowed = at_precision(workload, precision)
                for threads in options.threads:
                    row = compare(narrowed, expected, engines, threads, options.rounds)
                    times[precision, threads][workload.name] = row
    summarize(times)
    rows = [row for networks in times.values() for row in networks.values()]
    return 0 if all(name in row for row in rows for name in OURS if name in engines) else 1


if __name__ == "__main__":
    sys.exit(main())
