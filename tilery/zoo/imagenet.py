"""What goes into an ImageNet classifier, and what its scores mean."""

import json
import os

import numpy as np
from PIL import Image

from tilery import image_files
from tilery.dsl.checks import integer
from tilery.zoo.hub import download

# From the configuration that comes with the pretrained ResNet-18.
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
CROP_FRACTION = 0.95

CLASS_NAMES_REPOSITORY = "microsoft/resnet-50"  # timm's repositories hold no class names


def imagenet_input(photo: Image.Image | str | os.PathLike[str], size: int = 224) -> np.ndarray:
    """The central square of a photograph, resized and normalized, with shape (1, 3, size, size).

    Args:
        photo: A Pillow image, or the path of an image file.
    """
    size = integer("size", size, 1)
    image = image_files.eight_bit(image_files.on_white(*image_files.view(photo)))
    side = min(image.size) * CROP_FRACTION
    left, top = (image.width - side) / 2, (image.height - side) / 2
    square = image.resize((size, size), Image.Resampling.BICUBIC, box=(left, top, left + side, top + side))
    pixels = (np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])


def imagenet_classes() -> list[str]:
    """The names of the 1000 classes, in the order of the scores. Needs the `hub` extra."""
    names = json.loads(download(CLASS_NAMES_REPOSITORY, "config.json").read_bytes())["id2label"]
    return [names[str(number)] for number in range(len(names))]
