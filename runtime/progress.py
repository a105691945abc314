"""Progress bars: shown in a notebook or a terminal, and silent in a pipe."""

import functools
from typing import Any


@functools.cache
def _bar_class() -> Any:
    from tqdm.auto import tqdm  # slow to import, and `ty.load` shows no bar

    return type("Bar", (tqdm,), {"monitor_interval": 0})  # or tqdm leaves a thread behind


def progress_bar(shown: bool = True, **options: Any) -> Any:
    return _bar_class()(disable=None if shown else True, **options)
