"""The backend for `torch.compile`, which PyTorch finds through an entry point."""

import ctypes
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tilery.compiler import compile
from tilery.dsl.errors import UnsupportedError
from tilery.dsl.pytorch import exporting, importer

MOST_SESSIONS = 8
"""Each set of shapes has a session, and the least recently used goes beyond this."""

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def backend(
    traced: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` are keywords of `ty.compile`, such as `precision` and `threads`."""
    weights = {position for position, example in enumerate(examples) if _is_weight(example)}
    runners: OrderedDict[tuple[Any, ...], _Runner] = OrderedDict()
    lock = threading.Lock()

    def infer(*arguments: Any) -> tuple[Any, ...]:
        key = tuple((a.shape, a.dtype) if isinstance(a, torch.Tensor) else a for a in arguments)
        key += tuple(a.item() for a in arguments if _is_number(a))
        with lock:
            runners[key] = runners.get(key) or _Runner(traced, arguments, weights, options or {})
            runners.move_to_end(key)
            if len(runners) > MOST_SESSIONS:
                runners.popitem(last=False)
            return runners[key](arguments)

    def run(*arguments: Any) -> Any:
        tracks = torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in arguments)
        return _WithoutGradient.apply(infer, *arguments) if tracks else infer(*arguments)  # type: ignore[no-untyped-call]

    return run


def _is_weight(value: Any) -> bool:
    is_static = isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")
    return is_static and value.dtype == torch.float32


def _is_number(value: Any) -> bool:
    """Dynamo passes a float that has varied, such as an epsilon, as a tensor."""
    return isinstance(value, torch.Tensor) and value.ndim == 0 and value.dtype == torch.float64


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, infer: Callable[..., Any], *arguments: Any) -> Any:
        return infer(*arguments)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise UnsupportedError(
            "the backend 'tilery' serves inference. To train, use ty.training_graph on "
            "ty.from_torch(module, ...), or call the module without torch.compile"
        )


class _Runner:
    """A session for one set of shapes."""

    def __init__(
        self, traced: Any, arguments: Sequence[Any], weights: set[int], options: Mapping[str, Any]
    ) -> None:
        fed = [n for n, a in enumerate(arguments) if isinstance(a, torch.Tensor) and not _is_number(a)]
        constants = [None if n in fed else a for n, a in enumerate(arguments)]

        class Fixed(torch.nn.Module):
            def forward(self, *tensors: Any) -> Any:
                given = dict(zip(fed, tensors, strict=True))
                values = [given.get(n, constant) for n, constant in enumerate(constants)]
                return torch.fx.Interpreter(traced).run(*values)

        program = exporting.exported(Fixed(), tuple(arguments[n].detach().clone() for n in fed))
        handles = dict(zip(program.graph_signature.user_inputs, fed, strict=True))
        stored = {handle: arguments[n].detach() for handle, n in handles.items() if n in weights}
        imported = importer.convert(program, Fixed(), stored)
        self._session, self._outputs = compile(imported.graph, **options), imported.outputs
        self._values = self._session.parameters
        self._inputs = {handle: handles[handle] for handle in self._session.feeds}
        self._weights = {handle: handles[handle] for handle in self._values if handle in handles}

    def __call__(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        # An edit through `.data` leaves no trace in a tensor's version, so the bytes are compared.
        present = {handle: np.ascontiguousarray(arguments[n].detach()) for handle, n in self._weights.items()}
        changed = {
            handle: array.reshape(self._values[handle].shape)
            for handle, array in present.items()
            if _memcmp(array.ctypes.data, self._values[handle].ctypes.data, array.nbytes)
        }
        if changed:
            self._session.reload(changed)
            self._values = self._session.parameters
        results = self._session.run({handle: arguments[n] for handle, n in self._inputs.items()})
        return tuple(
            torch.from_numpy(results[handle]) if handle else value for handle, value in self._outputs
        )
