"""Writing a run's outputs to files."""

import dataclasses
import io
import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import tilery as ty
from tilery.cli.inputs import channels_come_last
from tilery.cli.replies import say
from tilery.dsl.errors import about
from tilery.dsl.files import write_atomically

_OVERSHOOT = 2.0
"""Networks overshoot 0 to 1 a little. An image that goes beyond this is on another scale."""


def arrays_in(results: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The results, with each field of a state as an array of its own: "norm1.state.mean"."""
    arrays: dict[str, np.ndarray] = {}
    for handle, value in results.items():
        if dataclasses.is_dataclass(value):
            fields = dataclasses.fields(value)
            arrays |= arrays_in({f"{handle}.{field.name}": getattr(value, field.name) for field in fields})
        elif isinstance(value, np.ndarray | np.generic):  # a state also names its filter
            arrays[handle] = np.asarray(value)
    return arrays


def require_writable(destinations: Iterable[Path], sources: Iterable[Path]) -> None:
    """Refuse, before any work is done, what would fail or would destroy another file of this command."""
    taken = dict.fromkeys(map(_identity, sources), "is also read by this command")
    for path in destinations:
        if not path.parent.is_dir():
            raise ty.FileError(f"cannot write {path}: there is no folder {path.parent}")
        if path.exists() and not path.is_file():
            raise ty.FileError(f"cannot write {path}: it is not a plain file")
        if problem := taken.get(_identity(path)):
            raise ty.ArgumentError(f"{path} {problem}; choose another name")
        taken[_identity(path)] = "would be written twice"


def _identity(path: Path) -> object:
    """The same for every name of a file: through links, or in another case on macOS."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def format_of(path: Path) -> str:
    """Either "npy", "npz", or Pillow's name for an image format."""
    from PIL import Image

    suffix = path.suffix.lower()
    name = suffix[1:] if suffix in (".npy", ".npz") else Image.registered_extensions().get(suffix, "")
    if name not in ("npy", "npz", *Image.SAVE):
        raise ty.ArgumentError(f"cannot tell what to write to {path}; end it in .npy, .npz, .png or the like")
    return name


def write(path: Path, results: Mapping[str, Any], pixels: str) -> None:
    """Write the results, of which only an .npz takes several. The file appears whole or not at all."""
    content, form, arrays = io.BytesIO(), format_of(path), arrays_in(results)
    with about(f"cannot write {path}"):
        if form == "npz":
            with zipfile.ZipFile(content, "w") as archive:  # np.savez takes some handles for its keywords
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
        elif arrays.keys() != results.keys():
            raise ty.ArgumentError(f"{next(iter(results))!r} is a state of several arrays; use an .npz file")
        elif form == "npy":
            np.save(content, next(iter(arrays.values())))
        else:
            _encode_image(content, next(iter(arrays.values())), form, pixels)
    write_atomically({path: content.getvalue()})


def _encode_image(content: io.BytesIO, array: np.ndarray, form: str, pixels: str) -> None:
    if array.ndim == 2 and len(array) == 1:
        raise ty.ShapeError("the output is a row of scores, and not an image; use a .npy file")
    if channels_come_last(array.shape):
        array = array.transpose(0, 3, 1, 2)
    if array.dtype.kind == "f" and pixels == "0-255":
        array = array / np.float32(255)
    image = ty.to_image(array)
    if array.dtype.kind == "f" and pixels != "0-255" and array.max() > _OVERSHOOT:
        say("warning", f"values up to {array.max():.3g} were clamped to 1; the model may need --pixels 0-255")
    try:
        image.save(content, form)
    except (OSError, ValueError) as error:
        raise ty.FileError(str(error)) from None
