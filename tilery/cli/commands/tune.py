"""Search for faster kernels, and record them for later commands and sessions.

Records apply to the CPU, shapes and thread count that they were made for. After Ctrl-C,
the next tuning goes on from what was found.

examples:
  tilery tune resnet18 --budget 120
  tilery tune model.onnx --shape 1x3x512x512 --threads 4 --records model.jsonl
"""

import argparse
import re
from pathlib import Path

import tilery as ty
from tilery.cli import models, options
from tilery.cli.replies import Reply, fields_of

_RECORD = re.compile(rb'^(\xef\xbb\xbf)?\s*\{.*"workload"', re.MULTILINE)
_TIMES = ("trials", "seconds_before", "seconds_after")
_REPORT = (
    "target",
    "threads",
    "records",
    "elapsed_s",
    *_TIMES,
    "speedup",
    "uncertainty",
    "failures",
    "notes",
)
_KERNEL = ("names", "changed", "schedule_before", "schedule_after", *_TIMES, "speedup", "uncertainty")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, models.GRAPHS)
    parser.add_argument(
        "--budget", type=options.seconds, default=60, metavar="SECONDS", help="default: %(default)s"
    )
    options.add_session(parser)
    options.add_device(parser)


def execute(arguments: argparse.Namespace) -> Reply:
    models.note_unused_modes(arguments)
    model = models.open_graph(arguments)
    if arguments.records:
        _require_records(arguments.records)
    report = ty.tune(
        model.graph,
        model.complete(model.typed_shapes(arguments.shape)),
        budget_s=arguments.budget,
        threads=arguments.threads,
        modes=arguments.mode,
        records=arguments.records,
        precision=arguments.precision,
        **options.device_of(arguments),
    )
    data = fields_of(report, *_REPORT) | {"kernels": [fields_of(k, *_KERNEL) for k in report.kernels]}
    return Reply(data, f"{report}\nRecords: {report.records}")


def _require_records(path: Path) -> None:
    """Tuning appends to the file, which would spoil one that holds anything else."""
    content = path.read_bytes() if path.is_file() else b""
    if content.strip() and not _RECORD.search(content):
        raise ty.ArgumentError(f"{path} holds something other than tuning records; choose another name")
