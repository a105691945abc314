"""Compare an ONNX model with ONNX Runtime, node by node.

It names the first node whose values differ, and then exits with status 1.

examples:
  tilery check model.onnx --shape 1x3x224x224
  tilery check model.onnx photo.jpg --tolerance 1e-3
"""

import argparse
from pathlib import Path

import tilery as ty
from tilery.cli import models, options
from tilery.cli.inputs import files_or_noise
from tilery.cli.replies import Reply, fields_of

_COMPARISON = ("handle", "operator", "error", "tolerance", "ok")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, "an .onnx file")
    options.add_inputs(parser, "an image or a .npy file; default: noise")
    parser.add_argument(
        "--tolerance",
        type=options.number,
        metavar="ERROR",
        help="relative to a node's largest value; default: 1e-4, 1e-2 with float16, 5e-2 if quantized",
    )


def execute(arguments: argparse.Namespace) -> Reply:
    if Path(arguments.model).suffix.lower() != ".onnx":
        raise ty.ArgumentError(f"ONNX Runtime runs only .onnx files, and got {arguments.model!r}")
    arrays, _ = files_or_noise(models.open_graph(arguments), arguments)
    report = ty.check(arguments.model, arrays, tolerance=arguments.tolerance)
    first = report.first_difference
    data = {
        "ok": report.ok,
        "first_difference": first and fields_of(first, *_COMPARISON),
        "nodes": [fields_of(item, *_COMPARISON) for item in report.nodes],
        "outputs": [fields_of(item, *_COMPARISON) for item in report.outputs],
    }
    return Reply(data, str(report), f"{first.handle!r} differs from ONNX Runtime" if first else None)
