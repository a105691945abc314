"""Giving a graph the weights of a PyTorch model whose layers have the same names."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file

from tilery.dsl.errors import DTypeError, FileError, GraphError, about
from tilery.dsl.files import checked_path
from tilery.dsl.graph import Graph
from tilery.dsl.nodes import ConstantNode, ParameterNode, checked_parameter

TORCH_ROLES = {"gamma": "weight", "beta": "bias", "mean": "running_mean", "variance": "running_var"}


def load_weights(graph: Graph, path: str | os.PathLike[str]) -> None:
    """`load_state_dict` from a safetensors file."""
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"weights must be the path of a safetensors file, and got {type(path).__name__}")
    path = os.fspath(checked_path(path))
    with about(f"weights {path!r}"):
        if not os.path.isfile(path):
            raise FileError("there is no such file")
        try:
            state = load_file(path)
        except OSError as error:
            raise FileError(f"cannot be read: {error}") from error
        except SafetensorError as error:
            raise GraphError(f"is damaged, or is not a safetensors file: {error}") from error
        except (TypeError, AttributeError) as error:  # NumPy lacks bfloat16 and the 8-bit floats
            raise DTypeError(f"holds a type that NumPy lacks; save it as float32 ({error})") from error
        load_state_dict(graph, state)


def load_state_dict(graph: Graph, state: Mapping[str, Any]) -> None:
    """Replace every parameter of `graph` with the array that PyTorch's state dict has for it.

    The names and shapes must match exactly. If they do not, the graph is left as it was.
    """
    parameters = {_torch_name(node): node for node in graph.parameters.values()}
    missing = [name for name in parameters if name not in state]
    extra = [name for name in state if name not in parameters and not name.endswith("num_batches_tracked")]
    if missing or extra:
        faults = [f"{what} {_some(names)}" for what, names in (("lack", missing), ("add", extra)) if names]
        raise GraphError(f"the weights are for another network: they {' and '.join(faults)}")
    values = {node: checked_parameter(name, state[name], node.shape) for name, node in parameters.items()}
    for node, value in values.items():
        node.value = value


def _torch_name(node: ParameterNode | ConstantNode) -> str:
    if isinstance(node, ConstantNode) or node.owner is None:
        return node.handle
    return f"{node.owner.name}.{TORCH_ROLES.get(node.role, node.role)}"


def _some(names: Sequence[str], shown: int = 3) -> str:
    rest = f" (and {len(names) - shown} more)" if len(names) > shown else ""
    return ", ".join(map(repr, names[:shown])) + rest
