"""The types in which users say where a session runs."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Target: TypeAlias = str | Mapping[str, Any]
"""A name, or a TVM target dict."""
Server: TypeAlias = tuple[tuple[str, int], str]
"""A tracker's address, and the key of its servers."""
