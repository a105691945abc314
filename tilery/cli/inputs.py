"""The arrays for a run: from .npy files, from images, or made of noise."""

import argparse
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import tilery as ty
from tilery.cli import options
from tilery.cli.models import Input, Model
from tilery.cli.options import Shape
from tilery.cli.replies import show_shape
from tilery.dsl.errors import about
from tilery.images import CHANNELS
from tilery.zoo.imagenet import DEVIATION, MEAN, imagenet_input


def read_inputs(
    model: Model, files: Mapping[str, Path], arguments: argparse.Namespace
) -> dict[str, np.ndarray]:
    """The array in each file."""
    shapes, arrays = model.typed_shapes(arguments.shape), {}
    for handle, path in files.items():
        with about(f"input {handle!r}"):
            shape = shapes.get(handle)
            if path.suffix.lower() == ".npy":
                array = _read_array(path)
            elif path.suffix.lower() == ".npz":
                raise ty.ArgumentError(f"{path} is an archive; give one array, as a .npy file")
            else:
                array = _read_image(path, model.inputs[handle], shape, arguments.pixels or model.pixels)
            if shape not in (None, array.shape):
                raise ty.ShapeError(f"{path} gives {show_shape(array.shape)}, unlike --shape")
            arrays[handle] = array
    return arrays


def shapes_of(
    model: Model, arrays: Mapping[str, np.ndarray], arguments: argparse.Namespace
) -> dict[str, Shape]:
    """The shapes to compile for. Only --shape overrides a size that a model file declares."""
    typed = model.typed_shapes(arguments.shape)
    for handle, array in arrays.items():
        wanted = model.inputs[handle]
        fits = array.ndim == len(wanted.sizes) and all(
            size in (None, found) for size, found in zip(wanted.sizes, array.shape, strict=True)
        )
        if model.path and not (fits or handle in typed or wanted.is_label):
            sizes, found = show_shape(wanted.sizes), show_shape(array.shape)
            raise ty.ShapeError(f"input {handle!r} is {sizes}, and its file holds {found}")
    return model.complete(typed | {handle: array.shape for handle, array in arrays.items()})


def files_or_noise(
    model: Model, arguments: argparse.Namespace
) -> tuple[dict[str, np.ndarray], dict[str, Shape]]:
    """An array for every input, and the shapes to compile for."""
    named = [options.named_file(text, model.inputs) for text in arguments.inputs]
    arrays = read_inputs(model, options.by_handle(named, model.inputs, "input", "file"), arguments)
    shapes = shapes_of(model, arrays, arguments)
    generator = np.random.default_rng(0)
    for handle, shape in model.with_labels(shapes).items():
        if handle not in arrays:
            arrays[handle] = _noise(generator, shape, model.inputs[handle])
    return arrays, shapes


def _noise(generator: np.random.Generator, shape: Shape, wanted: Input) -> np.ndarray:
    try:
        if wanted.dtype.kind == "f":
            return generator.random(shape, np.float32).astype(wanted.dtype, copy=False)
        if wanted.dtype.kind == "u":
            return generator.integers(0, np.iinfo(wanted.dtype).max, shape, wanted.dtype, endpoint=True)
        return np.zeros(shape, wanted.dtype)  # they may be indices, and 0 is always in range
    except (MemoryError, ValueError):
        raise ty.MemoryLimitError(f"an input of shape {show_shape(shape)} does not fit in memory") from None


def _read_array(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise ty.FileError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # the header is Python text, which fails to parse in many ways
        raise ty.FileError(f"{path} is not a whole .npy file of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ty.DTypeError(f"{path} holds {array.dtype}, and not real numbers")
    return np.asarray(array, order="C")


def channels_come_last(sizes: tuple[int | None, ...]) -> bool:
    """As in models that were converted from TensorFlow."""
    return len(sizes) == 4 and sizes[1] not in CHANNELS and sizes[3] in CHANNELS


def _read_image(path: Path, wanted: Input, shape: Shape | None, pixels: str) -> np.ndarray:
    sizes = shape or wanted.sizes
    last = channels_come_last(sizes)
    if len(sizes) != 4 or sizes[0] not in (None, 1) or not (last or sizes[1] in (None, *CHANNELS)):
        raise ty.ShapeError(
            f"its shape is {show_shape(sizes)}, which is not that of one image; give a .npy file"
        )
    channels, height, width = (sizes[3], *sizes[1:3]) if last else sizes[1:]
    if wanted.is_cropped and pixels == "imagenet" and channels == len(MEAN) and height and height == width:
        return imagenet_input(path, height)
    takes_floats = wanted.dtype.kind == "f"
    dtype = "float32" if takes_floats else "uint16" if wanted.dtype == np.uint16 else "uint8"
    if (height is None) != (width is None):
        own = ty.load_image(path, channels=1, dtype="uint8").shape
        height, width = height or own[2], width or own[3]
    size = None if height is None or width is None else (height, width)
    array = ty.load_image(path, size, channels=channels or 3, dtype=dtype)
    if pixels == "imagenet":
        if not takes_floats or array.shape[1] != len(MEAN):
            raise ty.ArgumentError("--pixels imagenet needs an input with three channels of floats")
        array = (array - MEAN[:, None, None]) / DEVIATION[:, None, None]
    elif pixels == "0-255" and takes_floats:
        array *= 255
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1) if last else array, wanted.dtype)
