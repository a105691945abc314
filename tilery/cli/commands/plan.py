"""Show where every byte of a run lives.

With --json, every buffer is listed with its offset and its lifetime.

examples:
  tilery plan style --shape 1x3x512x512
  tilery plan model.onnx --mode input_user,output_inside --json
"""

import argparse

from tilery.cli import models, options
from tilery.cli.replies import Reply, fields_of

_TOTALS = ("total_bytes", "lower_bound_bytes", "parameter_bytes", "bytes_by_workspace", "bytes_by_array_type")
_RESIDENT = ("resident_bytes", "packed_bytes", "mapped_bytes", "code_bytes")
_BUFFER = ("name", "handles", "array_type", "workspace", "offset", "size", "first_step", "last_step")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, models.MODELS)
    options.add_session(parser)
    options.add_limit(parser)
    options.add_device(parser)


def execute(arguments: argparse.Namespace) -> Reply:
    models.note_unused_modes(arguments)
    model = models.open_model(arguments)
    with model.session(model.complete(model.typed_shapes(arguments.shape)), arguments) as session:
        plan = session.plan
        data = fields_of(session, "shapes", "threads") | fields_of(plan, *_TOTALS, *_RESIDENT)
    data["peak"] = fields_of(plan.peak, "step", "step_name", "live_bytes")
    data["buffers"] = [fields_of(buffer, *_BUFFER) for buffer in plan.buffers]
    return Reply(data, str(plan))
