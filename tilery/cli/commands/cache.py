"""Show or clear the kernel cache.

Clearing deletes compiled code only. Tuning records stay, and so does any file that Tilery
did not write. TILERY_CACHE_DIR moves the cache, and TILERY_CACHE_BYTES caps its kernels.

examples:
  tilery cache
  tilery cache clear
"""

import argparse
import contextlib
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import tilery as ty
from tilery.cli.replies import Reply, table
from tilery.dsl.display import show_bytes
from tilery.runtime.system import cache

# The folder may be shared with other programs, so entries are known by their names, which are hashes.
_KERNEL_ENTRY = re.compile(r"[a-z]+[0-9a-f]{64}")
_COMPILER_ENTRY = re.compile(r"[0-9a-f]{32}(\.txt)?")
_COMPILER_FOLDERS = ("h", "o", "z")  # Zig's manifests go first, so that none outlives what it lists


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show", help="default: show")


def execute(arguments: argparse.Namespace) -> Reply:
    folder = cache.cache_folder()
    limit = cache.size_limit()
    records = cache.records_file()
    kernels = [path for path in _entries(folder / "kernels", _KERNEL_ENTRY) if path.is_file()]
    compiler = [
        path for name in _COMPILER_FOLDERS for path in _entries(folder / "zig" / name, _COMPILER_ENTRY)
    ]
    kernel_bytes, compiler_bytes = _bytes_in(kernels), _bytes_in(compiler)
    if arguments.action == "clear":
        for path in (*kernels, *compiler):
            _delete(path)
        freed = kernel_bytes + compiler_bytes
        return Reply(
            {"folder": folder, "removed_entries": len(kernels), "freed_bytes": freed},
            f"removed {len(kernels)} entries from {folder}, and freed {show_bytes(freed)}",
        )
    count = sum(bool(line.strip()) for line in records.read_bytes().splitlines()) if records.is_file() else 0
    data = {
        "folder": folder,
        "entries": len(kernels),
        "bytes": kernel_bytes,
        "limit_bytes": limit,
        "compiler_bytes": compiler_bytes,
        "records_file": records,
        "records": count,
    }
    rows = [
        ("Folder", str(folder)),
        ("Kernels", f"{len(kernels)} entries, {show_bytes(kernel_bytes)} of at most {show_bytes(limit)}"),
        ("C compiler", show_bytes(compiler_bytes)),
        ("Tuning records", f"{count} in {records}"),
    ]
    return Reply(data, table(rows))


def _entries(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if pattern.fullmatch(path.name) and not path.is_symlink()]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _bytes_in(entries: Iterable[Path]) -> int:
    total = 0
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):  # another process may evict it
            total += sum(path.lstat().st_size for path in (entry.rglob("*") if entry.is_dir() else [entry]))
    return total


def _delete(path: Path) -> None:
    try:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise ty.FileError(f"cannot delete {path}: {error.strerror}") from None
