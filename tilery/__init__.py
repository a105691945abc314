"""Tilery: describe a network as nodes, and get a fast session in which every byte is planned."""

from tilery.dsl import filters as _filters
from tilery.dsl.errors import (
    ArgumentError,
    DTypeError,
    FileError,
    GraphError,
    MemoryLimitError,
    RunStopped,
    SessionError,
    ShapeError,
    TileryError,
    ToolchainError,
    UnknownNameError,
    UnsupportedError,
    WorkspaceError,
)
from tilery.dsl.filters import *  # noqa: F403
from tilery.dsl.graph import Graph
from tilery.dsl.modes import SessionMode
from tilery.dsl.nodes import Filter, GradientStateNode, ImageNode, StateNode

__all__ = [
    "ArgumentError",
    "DTypeError",
    "FileError",
    "Filter",
    "GradientStateNode",
    "Graph",
    "GraphError",
    "ImageNode",
    "MemoryLimitError",
    "RunStopped",
    "SessionError",
    "SessionMode",
    "ShapeError",
    "StateNode",
    "TileryError",
    "ToolchainError",
    "UnknownNameError",
    "UnsupportedError",
    "WorkspaceError",
]
__all__ += _filters.__all__
