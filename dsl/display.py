"""Showing things to people: sizes as text, and the notebook views, imported only when one is shown."""

import importlib
from collections.abc import Sequence
from typing import Any


def views(module: str) -> Any:
    """A module of `tilery.views`. It goes by name, since the front door lies above the layers that ask."""
    return importlib.import_module(f"tilery.views.{module}")


class Viewable:
    """Shows as HTML in a notebook, and as its `repr` anywhere else."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        return str(views("cards").html_for(self))


def show_bytes(nbytes: int) -> str:
    """A size for people to read, such as "1.50 MiB"."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> power:
            return f"{nbytes / (1 << power):.2f} {unit}"
    return f"{nbytes} B"


def exact_bytes(nbytes: int) -> str:
    """A size for an error message, such as "1536 bytes (1.50 KiB)"."""
    return f"{nbytes} bytes" + (f" ({show_bytes(nbytes)})" if nbytes >= 1024 else "")


def aligned_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table as text, with each column as wide as its longest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
