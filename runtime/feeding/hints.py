"""What to change about an input's shape. Each hint is the end of an error's message, or empty."""

from collections.abc import Callable, Mapping, Sequence

from tilery.dsl.symbolic.dims import Symbol

COLOURS = range(1, 5)
"""The channels that a picture may have."""
MULTIPLES = (2, 4, 8, 16, 32, 64, 128)
"""What a network that halves its image needs the sides to divide by."""


def _is_channels_last(declared: Sequence[int | None]) -> bool:
    return declared[3] in COLOURS and declared[1] not in COLOURS


def for_rank(shape: tuple[int, ...], declared: Sequence[int | None]) -> str:
    if len(declared) == 4 and len(shape) == 5:
        return "; if it is a list of batches, join them with np.concatenate(batches)"
    if len(declared) != 4 or len(shape) not in (2, 3):
        return ""
    is_picture = len(shape) == 2 or (shape[2] in COLOURS and shape[0] not in COLOURS)
    if is_picture and not _is_channels_last(declared):
        return "; it looks like a picture's rows of pixels, which ty.load_image(picture) turns into NCHW"
    return "; add a batch axis, as in array[None]" if len(shape) == 3 else ""


def for_layout(shape: tuple[int, ...], declared: Sequence[int | None]) -> str:
    if len(shape) != 4 or len(declared) != 4:
        return ""
    if _is_channels_last(declared):
        if shape[1] == declared[3] != shape[3]:
            return "; it looks like NCHW and the model takes NHWC, so pass array.transpose(0, 2, 3, 1)"
    elif shape[3] == declared[1] != shape[1]:
        return "; it looks like NHWC, so pass array.transpose(0, 3, 1, 2)"
    return ""


def for_misfit(
    shapes: Mapping[str, tuple[int, ...]],
    inputs: Mapping[str, tuple[Symbol, ...]],
    works: Callable[[Mapping[str, tuple[int, ...]]], bool],
) -> str:
    """For shapes that some node refuses. It names only sizes that it has tried."""
    for handle, shape in shapes.items():
        if hint := for_layout(shape, [axis.declared for axis in inputs.get(handle, ())]):
            return f". Input {handle!r} has shape {shape}{hint}"
    images = [handle for handle, shape in shapes.items() if len(shape) == 4]
    for multiple in MULTIPLES if images else ():
        below, above = (
            {**shapes, **{h: _rounded(shapes[h], multiple, slack) for h in images}}
            for slack in (0, multiple - 1)
        )
        if works(above):
            near = [below, above] if min(below[images[0]]) and works(below) else [above]
            sizes = " or ".join("×".join(map(str, found[images[0]][2:])) for found in near)
            return f". Pad or resize input {images[0]!r}: {sizes} would work, as multiples of {multiple}"
    return ""


def _rounded(shape: tuple[int, ...], multiple: int, slack: int) -> tuple[int, ...]:
    return (*shape[:2], *((side + slack) // multiple * multiple for side in shape[2:]))
