"""Time a model.

Each time is that of one call of session.run, after a run to warm up.

examples:
  tilery bench resnet50 --threads 1
  tilery bench model.onnx --shape 1x3x512x512 --profile
  tilery bench model.so --runs 100 --json
"""

import argparse
import time
from collections.abc import Mapping

import numpy as np

import tilery as ty
from tilery.cli import models, options
from tilery.cli.inputs import files_or_noise
from tilery.cli.replies import Reply, fields_of, show_shape, table
from tilery.dsl.display import show_bytes

LEAST_RUNS, LEAST_SECONDS = 10, 1.0
_STEP = ("name", "nodes", "schedule", "seconds", "flops", "bytes", "limit", "share_of_peak")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, models.MODELS)
    options.add_inputs(parser, "an image or a .npy file; default: noise")
    parser.add_argument(
        "--runs",
        type=options.count,
        metavar="N",
        help=f"default: at least {LEAST_RUNS}, and a second's worth",
    )
    parser.add_argument("--profile", action="store_true", help="also time each step")
    options.add_session(parser)
    options.add_limit(parser)
    options.add_device(parser)


def execute(arguments: argparse.Namespace) -> Reply:
    models.note_unused_modes(arguments)
    started = time.perf_counter()
    if arguments.target == "metal-emulated":
        raise ty.ArgumentError(
            "the emulator's times say nothing about a GPU; use `tilery run` to check results"
        )
    model = models.open_model(arguments)
    arrays, shapes = files_or_noise(model, arguments)
    with model.session(shapes, arguments) as session:
        session.run(arrays)
        first = time.perf_counter() - started
        profile = session.profile(arrays) if arguments.profile else None
        times = _times(session, arrays, arguments.runs)
        data = fields_of(session, "shapes", "target", "threads", "kernels_compiled", "flops")
        data["total_bytes"] = session.plan.total_bytes

    least, median, p90 = np.percentile(times, [0, 50, 90])
    data |= {"first_result_s": first, "runs": len(times), "min_s": least, "median_s": median, "p90_s": p90}
    text = table(
        [
            ("Inputs", ", ".join(f"{handle}={show_shape(shape)}" for handle, shape in shapes.items())),
            ("Target", f"{data['target']}, {data['threads']} thread(s)"),
            ("First result", f"{first:.2f} s, with {data['kernels_compiled']} kernel(s) compiled"),
            ("Median", f"{median * 1e3:.3f} ms, {data['flops'] / median / 1e9:.1f} GFLOP/s"),
            ("Spread", f"fastest {least * 1e3:.3f} ms; 90% of {len(times)} runs within {p90 * 1e3:.3f} ms"),
            ("Planned memory", show_bytes(data["total_bytes"])),
        ]
    )
    if profile:
        data["steps"] = [fields_of(step, *_STEP) for step in profile.steps]
        text += f"\n\n{profile}"
    return Reply(data, text)


def _times(session: ty.Session, arrays: Mapping[str, np.ndarray], runs: int | None) -> list[float]:
    times: list[float] = []
    until = time.perf_counter() + (0 if runs else LEAST_SECONDS)
    while len(times) < (runs or LEAST_RUNS) or time.perf_counter() < until:
        start = time.perf_counter()
        session.run(arrays)
        times.append(time.perf_counter() - start)
    return times
