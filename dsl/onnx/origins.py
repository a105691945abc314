"""What PyTorch's default exporter notes about a node's origin.

Some functions have the same values, and so the same operator, but other gradients at ties.
"""

import re

from tilery.dsl.onnx.call import Call


def _note(call: Call, key: str) -> str:
    return next(
        (str(note.value) for note in call.proto.metadata_props if note.key == f"pkg.torch.onnx.{key}"), ""
    )


def torch_function(call: Call) -> str:
    """The ATen function that the node is a part of, such as "max.dim". It is empty if none is noted."""
    found = re.search(r"target=torch\.ops\.aten\.([\w.]+)", _note(call, "fx_node"))
    return found[1] if found else ""


def torch_modules(call: Call) -> str:
    """The classes of the modules that the node is within, as text."""
    return _note(call, "class_hierarchy")
