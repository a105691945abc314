"""Writing the files that users keep."""

import errno
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from tilery.dsl.errors import ArgumentError, DTypeError, FileError, UnsupportedError


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"expected a path, and got {type(path).__name__}")
    text = os.fsdecode(path)
    if "\0" in text:
        raise ArgumentError(f"a path cannot hold a zero byte, and got {text!r}")
    return Path(os.path.expanduser(text))


def require_readable(path: Path) -> Path:
    """Refuse anything but a regular file, since a pipe or a device might never end."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        problem = (
            "it is not a plain file that may be read" if os.path.exists(path) else "there is no such file"
        )
        raise FileError(f"cannot read {path}: {problem}")
    return path


def require_known_version(name: object, version: int, latest: int) -> None:
    if version > latest:
        raise UnsupportedError(
            f"{name} has format version {version}, and this Tilery reads up to {latest}; upgrade it"
        )


def write_atomically(files: Mapping[Path, bytes | Path]) -> None:
    """Give each path some bytes, or a copy of a file. None is replaced until all have been written."""
    targets = {path: Path(os.path.realpath(path)) for path in files}  # so that a link stays a link
    drafts = {path: target.parent / f".{os.urandom(16).hex()}.tmp" for path, target in targets.items()}
    try:
        for path, content in files.items():
            if path.exists() and not path.is_file():
                raise OSError(errno.EINVAL, "it is a folder or a device")
            if isinstance(content, Path):
                shutil.copy(content, drafts[path])
            else:
                drafts[path].write_bytes(content)
            with drafts[path].open("rb") as file:
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, drafts[path])  # a private file stays private
        for path, draft in drafts.items():
            draft.replace(targets[path])
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for draft in drafts.values():
            if os.path.lexists(draft):
                draft.unlink()
