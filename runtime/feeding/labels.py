"""Checking a loss's labels. It happens before any kernel runs, so bad labels change no parameter."""

from typing import Any

import numpy as np

from tilery.dsl.errors import ArgumentError, ShapeError
from tilery.dsl.snapshot import Labels
from tilery.runtime.feeding import arrays


def checked_labels(handle: str, value: Any, labels: Labels, shape: tuple[int, ...]) -> Any:
    """Labels of `shape`, with class numbers turned into one-hot rows."""
    array = arrays.as_array(handle, value)
    if array.shape == shape:
        if not labels.takes_probabilities:
            raise ArgumentError(
                f"labels {handle!r} are probabilities, with shape {shape}, and a loss with an ignore_index "
                "needs integer classes with no channel axis"
            )
        if labels.marks_classes and array.dtype.kind == "f" and np.signbit(array).any():
            return array + 0  # which turns -0, the mark of a class, into 0
        return array.astype(np.float32) if array.dtype == bool else value
    per_class = (*shape[:1], *shape[2:]) if len(shape) > 1 else ()
    lone_pixel = len(shape) > 2 and set(shape[2:]) == {1} and array.shape == shape[:1]
    if (
        not labels.takes_classes
        or array.dtype.kind not in "iu"
        or not (array.shape == per_class or lone_pixel)
    ):
        classes = f", or be integer classes of shape {per_class}" if labels.takes_classes else ""
        raise ShapeError(
            f"labels {handle!r} must have the shape of {labels.like!r}, {shape}{classes}; "
            f"got {array.dtype} of shape {array.shape}"
        )
    return _one_hot(handle, array.reshape(per_class), labels, shape)


def _one_hot(handle: str, classes: np.ndarray, labels: Labels, shape: tuple[int, ...]) -> np.ndarray:
    axis = min(len(shape) - 1, 1)
    outside = (classes < 0) | (classes >= shape[axis])
    wrong = classes[outside]
    wrong = wrong if labels.ignore_index is None else wrong[wrong != labels.ignore_index]
    if wrong.size:
        raise ArgumentError(
            f"labels {handle!r} hold class {wrong[0]}, and the classes are 0 to {shape[axis] - 1}; "
            "any other number must be the ignore_index of every loss that reads them"
        )
    zero = np.float32(-0.0 if labels.marks_classes else 0.0)
    one_hot = np.full(shape, zero)
    places = np.expand_dims(np.where(outside, 0, classes).astype(np.intp), axis)
    np.put_along_axis(one_hot, places, np.expand_dims(np.where(outside, zero, 1), axis), axis)
    return one_hot
