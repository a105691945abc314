"""From a module to a program of PyTorch's core operators, and of the larger ones that Tilery has itself."""

import operator
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tilery.dsl.errors import GraphError
from tilery.dsl.pytorch.operators import CONVERTERS, name_of

aten = torch.ops.aten


def exported(module: Any, examples: Any, dynamic_shapes: Any = None) -> Any:
    def tensor(value: Any) -> Any:
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    arguments, keywords = (), {}
    if isinstance(examples, Mapping):
        keywords = {name: tensor(value) for name, value in examples.items()}
    else:
        arguments = tuple(map(tensor, examples if isinstance(examples, tuple | list) else [examples]))
    try:
        with _in_eval_mode(module), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch's own, about its own code
            program = torch.export.export(module, arguments, keywords, dynamic_shapes=dynamic_shapes)
            _keep_what_training_needs(program.graph_module)
            table = torch.export.default_decompositions()
            for overload in [overload for overload in table if name_of(overload) in CONVERTERS]:
                del table[overload]
            return program.run_decompositions(table)
    except Exception as error:  # the module's own code runs in there
        cause = str(error).strip().partition("\n")[0][:400]
        advice = (
            f"The example looks like a shape; give a tensor, as in torch.zeros({arguments})"
            if arguments and all(type(argument) is int for argument in arguments)
            else "If its control flow depends on data, torch.onnx.export(..., dynamo=False) and "
            "ty.from_onnx may take it"
        )
        raise GraphError(
            f"torch.export cannot trace the module ({type(error).__name__}: {cause}). {advice}"
        ) from error


@contextmanager
def _in_eval_mode(module: Any) -> Iterator[None]:
    modes = {inner: inner.training for inner in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for inner, training in modes.items():
            inner.training = training


def _keep_what_training_needs(traced: Any) -> None:
    """Decomposing would drop an idle dropout, and forget what ran under `no_grad`."""
    graph = traced.graph

    def wrap(node: Any, function: Any, *arguments: Any) -> Any:
        with graph.inserting_after(node):
            new = graph.call_function(function, (node, *arguments))
        new.meta.update(node.meta)
        node.replace_all_uses_with(new, lambda user: user is not new)
        return new

    for node in list(graph.nodes):
        if node.target in (aten.dropout.default, aten.dropout_.default) and not node.args[2]:
            node.target = aten.native_dropout.default
            wrap(node, operator.getitem, 0)
        elif name_of(node.target) == "wrap_with_set_grad_enabled" and not node.args[0]:
            for result in [user for user in node.users if isinstance(user.meta.get("val"), torch.Tensor)]:
                if all(user.op != "output" for user in result.users):
                    wrap(result, aten.detach.default)
    traced.recompile()
