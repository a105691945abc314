"""How objects of every layer reach their notebook views, which are imported only when one is shown."""

import importlib
from typing import Any


def views(module: str) -> Any:
    """A module of `tilery.views`. It goes by name, since the front door lies above the layers that ask."""
    return importlib.import_module(f"tilery.views.{module}")


class Viewable:
    """Shows as HTML in a notebook, and as its `repr` anywhere else."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        return str(views("cards").html_for(self))
