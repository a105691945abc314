"""What a viewer shows of an image file: its pixels upright and in sRGB, whatever way it stores them."""

import io
import math
import os
from typing import IO, cast

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError

from tilery.dsl import formats
from tilery.dsl.errors import DTypeError, FileError, MemoryLimitError, UnsupportedError
from tilery.dsl.files import checked_path

_GREY_MODES = ("1", "L", "LA", "La")
_WHITE_IS_ZERO = 0  # as TIFF's PhotometricInterpretation
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""For each EXIF orientation, what makes the stored pixels upright."""


def most_pixels() -> float:
    """The size over which Pillow refuses a file."""
    return 2 * Image.MAX_IMAGE_PIXELS if Image.MAX_IMAGE_PIXELS else math.inf


def view(source: object) -> tuple[Image.Image, Image.Image | None]:
    """The colours, and the alpha if there is any.

    The colours have the mode "RGB", or "F" from 0 to 1 for grey of more than 8 bits.
    """
    problem = "cannot read the image"
    if isinstance(source, str | os.PathLike):
        source = checked_path(source)
        problem += f" {os.fspath(source)!r}"
    elif isinstance(source, io.TextIOBase) or not (
        isinstance(source, Image.Image) or hasattr(source, "read")
    ):
        found = type(source).__name__
        raise DTypeError(f"expected the path of an image, a binary file or a Pillow image, and got {found}")
    try:
        if isinstance(source, Image.Image):
            return _view(source)
        with Image.open(cast("os.PathLike[str] | IO[bytes]", source)) as image:
            return _view(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise MemoryLimitError(f"{problem}: {error} PIL.Image.MAX_IMAGE_PIXELS sets the limit") from None
    except MemoryError:
        raise MemoryLimitError(f"{problem}: it does not fit in memory") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"{problem}: {error}") from None
    except UnidentifiedImageError:
        raise FileError(f"{problem}: it is in no format that Pillow knows") from None
    except Exception as error:  # a damaged file makes Pillow's decoders raise nearly anything
        raise FileError(f"{problem}: {getattr(error, 'strerror', None) or error}") from error


def on_white(colours: Image.Image, alpha: Image.Image | None) -> Image.Image:
    """What `view` gave, with white showing through what is transparent."""
    if alpha is None:
        return colours
    white = Image.new(colours.mode, colours.size, 1 if colours.mode == "F" else "white")
    # Only whole pixels of deep grey are transparent, and Pillow cannot blend that mode.
    return Image.composite(colours, white, alpha.convert("1") if colours.mode == "F" else alpha)


def eight_bit(colours: Image.Image) -> Image.Image:
    """The colours that `view` gave, in the mode "RGB"."""
    if colours.mode != "F":
        return colours
    return Image.fromarray(formats.encode_unorm(np.asarray(colours), "unorm8")).convert("RGB")


def _view(stored: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    if stored.format == "EPS":
        raise UnsupportedError("it is PostScript, a program that Pillow would run; convert it first")
    _decode(stored)
    image, profile = _upright(stored), stored.info.get("icc_profile")
    if image.mode[0] in "IF":
        return _deep_grey(image, stored.getexif() if stored.format == "TIFF" else Image.Exif(), profile)
    grey, alpha = image.mode in _GREY_MODES, None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode == "La" else "RGBA")
        alpha = image.getchannel("A")
    if image.mode != "CMYK":
        image = image.convert("L" if grey else "RGB")
    return _in_srgb(image, profile), alpha


def _decode(image: Image.Image) -> None:
    if not isinstance(image, ImageFile.ImageFile):
        return
    # Given a name, Pillow maps an uncompressed file into memory, and then mistakes a turned TIFF's width.
    name, image.filename = image.filename, ""
    try:
        image.load()
    finally:
        image.filename = name


def _upright(image: Image.Image) -> Image.Image:
    """Not by Pillow's `exif_transpose`, which writes the EXIF anew, and fails on any odd tag in it."""
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer shows an image whose EXIF is damaged, and Pillow raises nearly anything
        return image
    return image if turn is None else image.transpose(turn)


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        try:
            source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
        except ImageCms.PyCMSError:  # a viewer ignores a profile that is damaged or for other channels
            return image.convert("RGB")
    return image.convert("RGB")


def _deep_grey(
    image: Image.Image, tiff: Image.Exif, profile: bytes | None
) -> tuple[Image.Image, Image.Image | None]:
    """Pillow's own conversion would clip these at 255, and so turn nearly all of the image white."""
    stored, alpha = np.asarray(image), None
    if image.mode == "F":
        values = np.fmin(np.fmax(stored, 0), 1)
    else:
        white = 4095 if tiff.get(ExifTags.Base.BitsPerSample) in (12, (12,)) else 65535
        if stored.min() < 0 or stored.max() > white:
            raise UnsupportedError(f"its values, {stored.min()} to {stored.max()}, are not 16-bit grey")
        values = stored.astype(np.float32) / white
    if tiff.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        values = 1 - values
    if "transparency" in image.info:
        alpha = Image.fromarray(stored != image.info["transparency"]).convert("L")
    if profile:
        levels = np.arange(256, dtype=np.uint8)
        curve = np.asarray(_in_srgb(Image.fromarray(levels[None]), profile))[0, :, 1]
        values = np.interp(values, levels / 255, curve / 255).astype(np.float32)
    return Image.fromarray(values), alpha
