"""Which function opens which kind of model, for the message when one is given to another."""

import contextlib
import os
from collections.abc import Iterator

from tilery.dsl.errors import DTypeError, GraphError

_BY_SUFFIX = {
    ".onnx": "ty.from_onnx",
    ".tilery": "ty.Graph.load",
    **dict.fromkeys((".so", ".dylib", ".metal", ".metallib"), "ty.load"),
}
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors")


def is_torch_module(given: object) -> bool:
    """Asking does not import PyTorch."""
    return any(kind.__module__ == "torch.nn.modules.module" for kind in type(given).__mro__)


def hint_for(given: object, caller: str = "") -> str:
    """The end of an error's message. It is empty if `caller` is the right function, or if none is."""
    if isinstance(given, str | os.PathLike):
        path = os.fsdecode(given)
        suffix = os.path.splitext(path)[1].lower()
        if suffix in _CHECKPOINTS:
            return "; load the weights into their PyTorch module, and call ty.from_torch(module, example)"
        reader = _BY_SUFFIX.get(suffix, caller)
        return "" if reader == caller else f"; open it with {reader}({path!r})"
    if is_torch_module(given):
        return "; import a module with ty.from_torch(module, example)"
    return "; import it with ty.from_onnx(model)" if type(given).__name__ == "ModelProto" else ""


@contextlib.contextmanager
def opening(given: object, caller: str) -> Iterator[None]:
    """If `caller` refuses what is meant for another function, its error names that one."""
    try:
        yield
    except (DTypeError, GraphError) as error:
        error.args = (f"{error.args[0]}{hint_for(given, caller)}",)
        raise
