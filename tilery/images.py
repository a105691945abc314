"""From image files to a session's arrays, and back. Pillow is imported on first use."""

import os
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tilery.dsl import formats
from tilery.dsl.checks import integer, listed
from tilery.dsl.errors import ArgumentError, DTypeError, MemoryLimitError, ShapeError, about
from tilery.runtime.feeding.arrays import as_array

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource: TypeAlias = "str | os.PathLike[str] | IO[bytes] | Image"

CHANNELS = (1, 3, 4)
"""Grey, RGB and RGBA."""

_WHITE = {"float32": 1, "float16": 1, "uint8": 255, "uint16": 65535}


def load_image(
    path: ImageSource, size: int | tuple[int, int] | None = None, *, channels: int = 3, dtype: Any = "float32"
) -> np.ndarray:
    """An image as a viewer shows it, upright and in sRGB, with shape (1, channels, height, width).

    Args:
        path: An image file, by its path or opened in binary mode; or a Pillow image.
        size: (height, width) to stretch it to, or the side of a square.
        channels: 3 for RGB and 1 for grey, with white behind what is transparent; or 4 for RGBA.
        dtype: float32 or float16 for values from 0 to 1; uint8 or uint16 for a unorm input's codes.

    Example:
        >>> session.run(ty.load_image("photo.jpg", (240, 320)))
    """
    from PIL import Image

    from tilery import image_files

    if integer("channels", channels, 1) not in CHANNELS:
        raise ArgumentError(f"channels must be 1 for grey, 3 for RGB or 4 for RGBA, and got {channels}")
    name = _checked_dtype(dtype)
    wanted = None if size is None else _checked_size(size, image_files.most_pixels())
    picture, alpha = image_files.view(path)
    if channels != 4:
        picture = image_files.on_white(picture, alpha)
    if picture.mode == "F" and channels == 4 and alpha:  # Pillow has no deep mode with alpha
        picture = image_files.eight_bit(picture)
    if picture.mode != "F":
        picture = picture.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])
        if channels == 4 and alpha:
            picture.putalpha(alpha)
    if wanted:
        picture = picture.resize(wanted[::-1], Image.Resampling.BICUBIC)

    if picture.mode == "F":
        grey = np.clip(np.asarray(picture), 0, 1)
        values = np.stack([grey, grey, grey, np.ones_like(grey)][:channels])
    else:
        values = np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1).astype(np.float32, order="C")
        values /= 255
    white = _WHITE[name]
    return (values if white == 1 else np.rint(values * white)).astype(name, copy=False)[None]


def _checked_dtype(dtype: Any) -> str:
    try:
        name: str = formats.array_dtype(dtype).name
    except (TypeError, ValueError):
        name = repr(dtype)
    if name not in _WHITE:
        raise DTypeError(f"dtype must be one of {', '.join(_WHITE)}, and got {name}")
    return name


def _checked_size(size: object, most_pixels: float) -> tuple[int, int]:
    sides = listed(size)
    if sides is not None and len(sides) != 2:
        raise ArgumentError(f"size must be (height, width) or one side, and got {size!r}")
    height, width = (integer("size", side, 1) for side in sides or (size, size))
    if height * width > most_pixels:
        raise MemoryLimitError(f"size {height}×{width} is over Pillow's limit of {most_pixels} pixels")
    return height, width


def to_image(array: Any) -> "Image":
    """An 8-bit Pillow image, which a notebook shows and whose `save` writes a file.

    Args:
        array: Of shape (1, C, H, W), (C, H, W) or (H, W), where C is 1 for grey, 3 for RGB or 4 for
            RGBA. Floats are clamped to 0 to 1. White is 65535 in uint16, and 255 in other integers.

    Example:
        >>> ty.to_image(session.run(photo)["y"]).save("styled.png")
    """
    from PIL import Image

    with about("to_image"):
        if isinstance(array, dict):
            raise DTypeError(f"a run returns a dict, with the keys {list(array)}; pass one of its arrays")
        values = as_array("array", array)
        if values.dtype.kind not in "fiub":
            found = values.dtype if isinstance(array, np.ndarray) else type(array).__name__
            raise DTypeError(f"expected an array of real numbers, and got {found}")
        codes = _codes(_planes(values))
    return Image.fromarray(np.array(codes[0] if len(codes) == 1 else codes.transpose(1, 2, 0), order="C"))


def _planes(array: np.ndarray) -> np.ndarray:
    """The array as (C, H, W)."""
    shape = array.shape
    if not 2 <= len(shape) <= 4 or not array.size:
        raise ShapeError(f"expected shape (1, C, H, W), (C, H, W) or (H, W), and got {shape}")
    batch, channels, height, width = (1, 1, *shape)[-4:]
    if channels not in CHANNELS:
        order = (0, 3, 1, 2) if len(shape) == 4 else (2, 0, 1)
        hint = f"; it looks as if they come last, so pass array.transpose{order}" if width in CHANNELS else ""
        raise ShapeError(f"an image has 1, 3 or 4 channels, and shape {shape} has {channels}{hint}")
    if batch != 1:
        raise ShapeError(f"shape {shape} is a batch of {batch} images; pass one, as in array[0]")
    return array.reshape(channels, height, width)


def _codes(values: np.ndarray) -> np.ndarray:
    if values.dtype.name == "uint16":
        values = values / np.float32(_WHITE["uint16"])
    if values.dtype.kind in "fb":
        if count := np.count_nonzero(np.isnan(values)):
            raise ArgumentError(f"{count} of the {values.size} values are NaN, which has no colour")
        return formats.encode_unorm(np.clip(values, 0, 1), "unorm8")
    if values.min() < 0 or values.max() > 255:
        raise ArgumentError(f"integers must lie in 0 to 255, and range from {values.min()} to {values.max()}")
    return values.astype(np.uint8)
