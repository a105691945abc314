"""Search for faster kernels, and record them for later commands and sessions.

Records apply to the CPU, shapes and thread count that they were made for. Ctrl-C confirms
and keeps what was found, and a second one stops at once.

examples:
  tilery tune resnet18 --budget 120
  tilery tune model.onnx --shape 1x3x512x512 --threads 4 --records model.jsonl
"""

import argparse

import tilery as ty
from tilery.cli import models, options
from tilery.cli.outputs import require_writable
from tilery.cli.replies import Reply, fields_of
from tilery.runtime.tuning.budget import DEFAULT_KEY

_TIMES = ("trials", "seconds_before", "seconds_after")
_REPORT = ("target", "threads", "records", "elapsed_s", *_TIMES, "speedup", "failures", "notes")
_KERNEL = ("names", "changed", "schedule_before", "schedule_after", *_TIMES)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, models.GRAPHS)
    parser.add_argument(
        "--budget", type=options.number, default=60, metavar="SECONDS", help="default: %(default)s"
    )
    options.add_session(parser)
    parser.add_argument("--tracker", metavar="HOST:PORT", help="measure on this tracker's servers")
    parser.add_argument("--key", default=DEFAULT_KEY, help="which of its servers; default: %(default)s")


def execute(arguments: argparse.Namespace) -> Reply:
    model = models.open_graph(arguments.model)
    if arguments.records and model.path:
        require_writable([arguments.records], [model.path])
    report = ty.tune(
        model.graph,
        model.complete(model.typed_shapes(arguments.shape)),
        budget_s=arguments.budget,
        threads=arguments.threads,
        modes=arguments.mode,
        records=arguments.records,
        tracker=arguments.tracker,
        key=arguments.key,
    )
    data = fields_of(report, *_REPORT) | {"kernels": [fields_of(k, *_KERNEL) for k in report.kernels]}
    return Reply(data, f"{report}\nRecords: {report.records}")
