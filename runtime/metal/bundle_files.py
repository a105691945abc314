"""Reading and checking the files of a Metal export."""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilery.dsl.errors import GraphError
from tilery.dsl.files import require_known_version, require_readable
from tilery.dsl.limits import MAX_HEADER_BYTES, require_at_most
from tilery.runtime.metal import modules

FORMAT_VERSION = 1
SUFFIXES = (".metal", ".metallib")


@dataclass(frozen=True)
class BundlePaths:
    """The three files of a Metal export, which differ only in their suffixes."""

    source: Path
    manifest: Path
    weights: Path

    @staticmethod
    def beside(path: Path) -> "BundlePaths":
        source = path if path.suffix.lower() == ".metal" else path.with_suffix(".metal")
        return BundlePaths(source, path.with_suffix(".json"), path.with_suffix(".weights"))


def joined_source(texts: Mapping[str, str]) -> str:
    """One file of all the functions, each under a heading with its name."""
    return modules.source_with(f"// Function {name}\n{text}" for name, text in texts.items())


def function_sources(source: bytes) -> dict[str, bytes]:
    """For each function of a `joined_source`, a source of just it and the prelude.

    It is empty for older exports, which have no headings.
    """
    prelude, *parts = re.split(rb"// Function (\w+)", source)
    return {name.decode(): prelude + text for name, text in zip(parts[::2], parts[1::2], strict=True)}


def source_checksum(source: str) -> int:
    """A checksum that stays the same whatever an editor or git does to line ends."""
    return zlib.crc32("\n".join(source.removeprefix("\ufeff").splitlines()).strip().encode())


def manifest_checksum(manifest: Mapping[str, Any]) -> int:
    """A checksum of the manifest's values, so that its JSON may be formatted in any way."""
    return zlib.crc32(json.dumps({**manifest, "checksum": None}, sort_keys=True).encode())


def _content(path: Path) -> bytes:
    return require_readable(path).read_bytes()


def read_manifest(path: Path) -> dict[str, Any]:
    require_at_most(
        require_readable(path).stat().st_size, MAX_HEADER_BYTES, f"bytes in a manifest, such as {path}"
    )
    try:
        manifest = json.loads(_content(path))
    except (ValueError, RecursionError) as error:
        raise GraphError(f"{path} is truncated, or is not JSON: {error}") from None
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if not isinstance(version, int):
        raise GraphError(f"{path} is not the manifest of a Metal export")
    require_known_version(path, version, FORMAT_VERSION)
    if manifest.get("checksum") != manifest_checksum(manifest):
        raise GraphError(f"{path} is damaged, or has been edited: it fails its checksum")
    return dict(manifest)


def read_source(path: Path, manifest: Mapping[str, Any]) -> bytes:
    source = _content(path).decode(errors="replace").removeprefix("\ufeff")
    if source_checksum(source) != manifest["source_checksum"]:
        raise GraphError(f"{path} is damaged, or is from another export than its manifest")
    return source.encode()


def read_library(path: Path) -> bytes:
    content = _content(path)
    if not content.startswith(b"MTLB"):
        raise GraphError(f"{path} is not a compiled Metal library")
    return content


def read_weights(path: Path, manifest: Mapping[str, Any]) -> bytes:
    weights = _content(path)
    size = manifest["weight_bytes"] + manifest["variable_bytes"]
    if len(weights) != size or zlib.crc32(weights) != manifest["weights_checksum"]:
        raise GraphError(f"{path} is truncated or damaged, or is from another export than its manifest")
    return weights
