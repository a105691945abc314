"""TVM, imported on first use: it takes seconds, and describing a graph does not need it."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from tilery.dsl.errors import ToolchainError

FFI_VERSION = "0.1.14.post1"
"""Later releases crash TVM 0.27 when it serializes IR."""


@functools.cache
def require_tvm() -> None:
    """Raise, with the fix, where importing TVM would fail or lead to a crash."""
    from importlib import metadata  # slow to import

    try:
        found = metadata.version("apache-tvm-ffi")
    except metadata.PackageNotFoundError:
        found = "none"
    if found != FFI_VERSION:
        raise ToolchainError(
            f"Tilery needs apache-tvm-ffi {FFI_VERSION}, and found {found}. "
            f"Run: pip install apache-tvm-ffi=={FFI_VERSION}"
        )


def hide_pytorch() -> None:
    """Make `import torch` fail, so that tvm_ffi spends no seconds on it. Only for Tilery's own processes."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Restore a `KeyboardInterrupt` that came in a callback from TVM, which makes it an empty error."""
    try:
        yield
    except RuntimeError as error:
        if type(error) is RuntimeError and not str(error):
            raise KeyboardInterrupt from None
        raise


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        require_tvm()
        value = getattr(importlib.import_module(self._name), attribute)
        setattr(self, attribute, value)
        return value


tvm: Any = _LazyModule("tvm")
s_tir: Any = _LazyModule("tvm.s_tir")
te: Any = _LazyModule("tvm.te")
tirx: Any = _LazyModule("tvm.tirx")
tvm_ffi: Any = _LazyModule("tvm_ffi")
