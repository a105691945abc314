"""The table of backends. A row imports its code only when asked, so that reading the table needs no TVM."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tilery.dsl.errors import ArgumentError, UnsupportedError
from tilery.runtime.targets import Target

if TYPE_CHECKING:
    from tilery.runtime.building.backend import Backend
    from tilery.runtime.loader import Loader


@dataclass(frozen=True)
class Row:
    """One backend.

    Attributes:
        title: What messages call it.
        targets: Its values of `target=`, and kinds of a target dict. Any after the first are emulators.
        suffixes: Those of its exports.
        export_targets: The targets that an export with another backend's suffix is refused for.
        runs_remotely: Whether a session can run on a server's device, through a tracker.
    """

    title: str
    targets: tuple[str, ...]
    suffixes: tuple[str, ...]
    backend: Callable[[], "type[Backend]"]
    loader: Callable[[], "Loader"]
    export_targets: tuple[str, ...] = ()
    runs_remotely: bool = False


def _cpu_backend() -> "type[Backend]":
    from tilery.runtime.cpu.backend import CpuBackend

    return CpuBackend


def _cpu_loader() -> "Loader":
    from tilery.runtime.cpu import loader

    return loader


def _metal_backend() -> "type[Backend]":
    from tilery.runtime.metal.backend import MetalBackend

    return MetalBackend


def _metal_loader() -> "Loader":
    from tilery.runtime.metal import loader

    return loader


HOST = Row("the CPU", ("llvm",), (".so", ".dylib"), _cpu_backend, _cpu_loader)
"""The default, and what BACKEND_AUTO falls back to."""
TABLE = [
    HOST,
    Row(
        "Metal",
        ("metal", "metal-emulated"),
        (".metal", ".metallib"),
        _metal_backend,
        _metal_loader,
        export_targets=("metal", "metal-ios"),
        runs_remotely=True,
    ),
]


def targets() -> list[str]:
    return [target for row in TABLE for target in row.targets]


def suffixes() -> list[str]:
    return [suffix for row in TABLE for suffix in row.suffixes]


def kind_of(target: Target) -> str:
    kind = target if isinstance(target, str) else target.get("kind")
    if not isinstance(kind, str):
        raise ArgumentError(f"a target dict needs a 'kind', such as 'llvm', and got {target}")
    return kind


def for_target(target: Target) -> Row:
    kind = kind_of(target)
    for row in TABLE:
        if kind in row.targets:
            return row
    raise UnsupportedError(f"Tilery has no {kind} backend")


def runs_remotely(target: Target) -> bool:
    return any(row.runs_remotely and kind_of(target) in row.targets for row in TABLE)


def for_file(path: Path) -> Row:
    """A library may have been given any name, so a suffix that no backend has is the CPU's."""
    return next((row for row in TABLE if path.suffix.lower() in row.suffixes), HOST)


def for_export(path: Path, target: object = None) -> Row:
    """The backend that writes to `path`, unless `target` belongs to another."""
    chosen = for_file(path)
    for row in TABLE:
        if row is not chosen and target in row.export_targets:
            raise ArgumentError(
                f"an export for {row.title} ends in {' or '.join(row.suffixes)}, and got {path}"
            )
    if path.suffix.lower() not in chosen.suffixes:
        others = "".join(f", or for {r.title} in {' or '.join(r.suffixes)}" for r in TABLE if r is not HOST)
        raise ArgumentError(f"{path} must end in {' or '.join(HOST.suffixes)}{others}")
    return chosen
