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
    """For a process of Tilery's own, where tvm_ffi would spend seconds importing it for nothing."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """An interrupt that comes while TVM is calling Python returns from it as an error with no message."""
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
