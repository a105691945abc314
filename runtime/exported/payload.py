"""The data in an exported library, which can be found and checked without running any of its code.

A header, the manifest as JSON with a zero byte after it, and the weights from a page boundary on.
"""

import json
import mmap
import struct
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilery.dsl.errors import GraphError
from tilery.dsl.files import require_known_version
from tilery.dsl.symbolic.dims import ceil_div

FORMAT_VERSION = 1
PAGE = 4096

_MARK = b"\x89Tilery library\n"
_HEADER = struct.Struct("<16sIIQQI4x")
"""The mark, the format version, the manifest's checksum and bytes, and the weights' bytes and checksum."""
MANIFEST_OFFSET = _HEADER.size


def weights_offset(manifest_bytes: int) -> int:
    return ceil_div(MANIFEST_OFFSET + manifest_bytes + 1, PAGE) * PAGE


def write_arrays(file: BinaryIO, arrays: Iterable[tuple[int, np.ndarray]]) -> tuple[int, int]:
    """Write arrays at ascending offsets, and return the bytes and their checksum."""
    size = checksum = 0
    for offset, array in arrays:
        for part in (bytes(offset - size), np.ascontiguousarray(array).reshape(-1).view(np.uint8).data):
            size, checksum = size + file.write(part), zlib.crc32(part, checksum)
    return size, checksum


def write(path: Path, manifest: Mapping[str, Any], weights: Iterable[tuple[int, np.ndarray]]) -> int:
    """Write the header, the manifest and the weights, and return the weights' offset."""
    text = json.dumps({"format_version": FORMAT_VERSION, **manifest}).encode()
    start = weights_offset(len(text))
    with path.open("wb") as file:
        file.write((bytes(MANIFEST_OFFSET) + text).ljust(start, b"\0"))
        size, checksum = write_arrays(file, weights)
        file.seek(0)
        file.write(_HEADER.pack(_MARK, FORMAT_VERSION, zlib.crc32(text), len(text), size, checksum))
    return start


def read_manifest(content: mmap.mmap, name: object) -> tuple[dict[str, Any], slice, int]:
    """The manifest, where in `content` the weights are, and the checksum that they should have."""
    at = content.find(_MARK)
    if at < 0 or at + _HEADER.size > len(content):
        raise GraphError(f"{name} is a library, but not one that Tilery exported")
    _, version, checksum, size, weight_bytes, weights_checksum = _HEADER.unpack_from(content, at)
    require_known_version(name, version, FORMAT_VERSION)
    start = at + weights_offset(size)
    if start + weight_bytes > len(content):
        raise GraphError(f"{name} is truncated or damaged: its weights end beyond the file")
    text = content[at + MANIFEST_OFFSET : at + MANIFEST_OFFSET + size]
    if not text or zlib.crc32(text) != checksum:
        raise GraphError(f"{name} is damaged: its manifest fails its checksum")
    return json.loads(text), slice(start, start + weight_bytes), weights_checksum
