"""Tilery: describe a network as nodes, and get a fast session in which every byte is planned."""

import typing as _typing

from tilery.checking import check
from tilery.comparing import compare
from tilery.compiler import compile
from tilery.dsl import filters as _filters
from tilery.dsl import habits as _habits
from tilery.dsl.errors import (
    ArgumentError,
    DivergenceError,
    DTypeError,
    FileError,
    GraphError,
    MemoryLimitError,
    RunStopped,
    SessionError,
    ShapeError,
    SlowPathWarning,
    TileryError,
    ToolchainError,
    UnknownNameError,
    UnsupportedError,
    WorkspaceError,
)
from tilery.dsl.filters import *  # noqa: F403
from tilery.dsl.graph import Graph
from tilery.dsl.modes import SessionMode
from tilery.dsl.nodes import (
    BinaryGradientStateNode,
    Filter,
    GradientStateNode,
    ImageNode,
    LabelsNode,
    StateNode,
)
from tilery.dsl.onnx import from_onnx
from tilery.dsl.onnx.registry import onnx_operator
from tilery.dsl.pytorch import from_torch
from tilery.dsl.training.optimizers import SGD, Adam, Optimizer, RMSProp
from tilery.dsl.training.step import training_graph
from tilery.dsl.workspaces import CONVOLUTION_WORKSPACE_KEY, ArrayType, Workspace
from tilery.exploring import explore
from tilery.fitting import fit
from tilery.images import load_image, to_image
from tilery.loading import load
from tilery.quantizing.report import QuantizationReport
from tilery.quantizing.search import quantize
from tilery.runtime.config import SessionConfig
from tilery.runtime.inspection.profile import Profile
from tilery.runtime.inspection.steps import StepInfo
from tilery.runtime.memory.plan import Plan
from tilery.runtime.metal.device_array import DeviceArray
from tilery.runtime.session import Session
from tilery.runtime.tuning.report import TuningReport
from tilery.runtime.workspaces.arrays import WorkspaceArray
from tilery.runtime.workspaces.manager import WorkspaceManager
from tilery.tuning import tune

__all__ = [
    "CONVOLUTION_WORKSPACE_KEY",
    "SGD",
    "Adam",
    "ArgumentError",
    "ArrayType",
    "BinaryGradientStateNode",
    "DTypeError",
    "DeviceArray",
    "DivergenceError",
    "FileError",
    "Filter",
    "GradientStateNode",
    "Graph",
    "GraphError",
    "ImageNode",
    "LabelsNode",
    "MemoryLimitError",
    "Optimizer",
    "Plan",
    "Profile",
    "QuantizationReport",
    "RMSProp",
    "RunStopped",
    "Session",
    "SessionConfig",
    "SessionError",
    "SessionMode",
    "ShapeError",
    "SlowPathWarning",
    "StateNode",
    "StepInfo",
    "TileryError",
    "ToolchainError",
    "TuningReport",
    "UnknownNameError",
    "UnsupportedError",
    "Workspace",
    "WorkspaceArray",
    "WorkspaceError",
    "WorkspaceManager",
    "check",
    "compare",
    "compile",
    "explore",
    "fit",
    "from_onnx",
    "from_torch",
    "load",
    "load_image",
    "onnx_operator",
    "quantize",
    "to_image",
    "training_graph",
    "tune",
]
__all__ += _filters.__all__

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> _typing.NoReturn:
        raise _habits.absent("module 'tilery'", name, _habits.PACKAGE)
