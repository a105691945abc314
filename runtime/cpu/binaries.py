"""The little that Tilery needs to read of ELF and Mach-O files."""

import mmap
import struct
from collections.abc import Iterator

from tilery.dsl.errors import GraphError

_ELF, _MACH_O = b"\x7fELF", b"\xcf\xfa\xed\xfe"
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
_MACH_O_CPUS = {0x1000007: "x86_64", 0x100000C: "aarch64"}
_LC_SYMTAB, _LC_SEGMENT_64 = 0x2, 0x19
_EXTERNAL_IN_SECTION, _PRIVATE = 0x0F, 0x10


def require_library(start: bytes, name: object) -> None:
    if start not in (_ELF, _MACH_O):
        raise GraphError(f"{name} is not a shared library" if start else f"{name} is empty")


def platform_of(content: mmap.mmap, name: object) -> tuple[str, str]:
    """The system and the architecture of a library that is whole. Loading one that is not would crash."""
    require_library(content[:4], name)
    try:
        if content[:4] == _ELF:
            found = "linux", _ELF_MACHINES.get(struct.unpack_from("<H", content, 18)[0], "another CPU")
            ends = list(_elf_ends(content)) if found[1] in _ELF_MACHINES.values() else []
        else:
            found = "macos", _MACH_O_CPUS.get(struct.unpack_from("<I", content, 4)[0], "another CPU")
            segments = _mach_o_commands(content, _LC_SEGMENT_64)
            ends = [sum(struct.unpack_from("<QQ", content, at + 40)) for at in segments]
    except (struct.error, OverflowError):
        raise GraphError(f"{name} is truncated: its {len(content)} bytes do not hold its headers") from None
    if max(ends, default=0) > len(content):
        raise GraphError(f"{name} is truncated: it has {len(content)} bytes of {max(ends)}")
    return found


def _elf_ends(content: mmap.mmap) -> Iterator[int]:
    segments, sections, segment_size, segment_count, section_size, section_count = struct.unpack_from(
        "<QQ6xHHHH", content, 32
    )
    yield sections + section_size * section_count
    for number in range(segment_count):
        yield sum(struct.unpack_from("<8xQ16xQ", content, segments + number * segment_size))


def _mach_o_commands(content: mmap.mmap | bytearray, wanted: int) -> Iterator[int]:
    """Where each load command of one kind starts."""
    at = 32
    for _ in range(struct.unpack_from("<I", content, 16)[0]):
        kind, size = struct.unpack_from("<II", content, at)
        if size < 8:
            raise struct.error
        if kind == wanted:
            yield at
        at += size


def with_private_symbols(mach_o_object: bytes) -> bytes:
    """The object with none of its definitions exported. Zig's linker ignores a list of exports."""
    content = bytearray(mach_o_object)
    for at in _mach_o_commands(content, _LC_SYMTAB):
        table, count = struct.unpack_from("<II", content, at + 8)
        for kind in range(table + 4, table + 16 * count, 16):
            if content[kind] == _EXTERNAL_IN_SECTION:
                content[kind] |= _PRIVATE
    return bytes(content)
