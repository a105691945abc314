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
    axis = min(len(shape) - 1, 1)
    wrong = array[(array < 0) | (array >= shape[axis])]
    if wrong.size:
        raise ArgumentError(
            f"labels {handle!r} hold class {wrong[0]}, and the classes are 0 to {shape[axis] - 1}"
        )
    one_hot = np.zeros(shape, np.float32)
    np.put_along_axis(one_hot, np.expand_dims(array.reshape(per_class).astype(np.intp), axis), 1, axis)
    return one_hot
