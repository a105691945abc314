"""Finding a layer by its handle, in the same way in every view."""

from collections.abc import Sequence


def matches(handles: Sequence[Sequence[str]], text: str) -> list[int]:
    """The positions of the groups that have this very handle, or else of all that contain it in any case."""
    exact = [number for number, group in enumerate(handles) if text in group]
    return exact or [n for n, group in enumerate(handles) if any(text.lower() in h.lower() for h in group)]
