"""The kernel cache: compiled code on disk, under the hash of what it was made from.

It is disposable. A damaged entry is a miss, and a folder that cannot be written only costs time.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import platformdirs

from tilery.dsl.errors import ArgumentError, FileError
from tilery.dsl.interrupts import uninterrupted

DEFAULT_LIMIT = 2**30
_DIGEST_BYTES = 32
_ABANDONED_SECONDS = 24 * 3600
"""A working folder this old was left by a process that was killed."""

_unchecked_bytes: dict[Path, int] = {}


def cache_folder() -> Path:
    return (
        Path(os.environ.get("TILERY_CACHE_DIR") or platformdirs.user_cache_dir("tilery"))
        .expanduser()
        .absolute()
    )


def records_file() -> Path:
    """The default tuning records. They take long to make again, and eviction never touches them."""
    return cache_folder() / "tuning.jsonl"


def size_limit() -> int:
    text = os.environ.get("TILERY_CACHE_BYTES") or str(DEFAULT_LIMIT)
    if not text.isdecimal():
        raise ArgumentError(f"TILERY_CACHE_BYTES must be a whole number of bytes, and is {text!r}")
    return int(text)


def _seal(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> bytes | None:
    path = cache_folder() / "kernels" / key
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by last use
    content = entry[_DIGEST_BYTES:]
    return content if entry[:_DIGEST_BYTES] == _seal(key, content) else None


def write(key: str, content: bytes) -> None:
    folder, limit = cache_folder() / "kernels", size_limit()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=folder, suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_seal(key, content) + content)
            os.replace(partial, folder / key)
        finally:
            Path(partial).unlink(missing_ok=True)
        # Listing the folder is slow, so it is done at a process's first write and seldom after.
        _unchecked_bytes[folder] = _unchecked_bytes.get(folder, limit) + len(content)
        if _unchecked_bytes[folder] >= limit // 16:
            _unchecked_bytes[folder] = 0
            _evict(folder, limit - limit // 16)


def remembered(kind: str, facts: Iterable[str], make: Callable[[], bytes]) -> bytes:
    """What `make` gives, from the cache if it was made before. `facts` are all that decide it."""
    key = kind + hashlib.sha256("\0".join(facts).encode()).hexdigest()
    if (content := read(key)) is None:
        content = make()
        write(key, content)
    return content


def _evict(folder: Path, limit: int) -> None:
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        kept += size
        if kept > limit:
            path.unlink(missing_ok=True)
    for path in folder.parent.glob("work-*"):
        if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
            shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def working_folder() -> Iterator[Path]:
    """A private folder to link and load in. The cache comes first, since /tmp may forbid running code."""
    try:
        try:
            cache_folder().mkdir(parents=True, exist_ok=True)
            folder = tempfile.TemporaryDirectory(
                prefix="work-", dir=cache_folder(), ignore_cleanup_errors=True
            )
        except OSError:
            folder = tempfile.TemporaryDirectory(prefix="tilery-", ignore_cleanup_errors=True)
        with folder as name:
            yield Path(name)
            uninterrupted(folder.cleanup)  # an interrupt makes `rmtree` close a descriptor twice
    except FileError:
        raise
    except OSError as error:
        raise FileError(
            f"cannot build or load kernels: {error}. TILERY_CACHE_DIR chooses another folder"
        ) from error
