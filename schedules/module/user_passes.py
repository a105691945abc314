"""The user's passes, and the form of the module that they and `session.ir` see."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from tilery.dsl.errors import GraphError, TileryError
from tilery.dsl.snapshot import Record
from tilery.dsl.symbolic.lazy_tvm import interruptible
from tilery.schedules.module.dataflow import is_tensor_constant
from tilery.schedules.module.notes import ATTRIBUTE
from tilery.schedules.module.reader import read
from tilery.schedules.program import Program

LONGEST_SUMMARY = 300
"""The most characters quoted from an error. TVM's may hold a whole function on one line."""


def with_weights(program: Program, weights: Sequence[np.ndarray]) -> Any:
    """The module with `weights` bound as constants, so that `main` takes just the inputs."""
    return _bound(program.module, _constants(program, weights))


def after_passes(
    program: Program,
    passes: Iterable[Callable[[Any], Any]],
    records: Mapping[str, Record],
    weights: Sequence[np.ndarray] | None,
) -> Program:
    """The program that is read from what `passes` make of its module.

    Args:
        weights: To build into `main` while the passes run. With None they stay its parameters.
    """
    constants = {} if weights is None else _constants(program, weights)
    module = _bound(program.module, constants)
    for number, transform in enumerate(passes):
        module = _applied(transform, module, f"passes[{number}] ({_name_of(transform)})")
    try:
        with interruptible():
            module = relax.transform.Normalize()(module.with_attr(ATTRIBUTE, program.module.attrs[ATTRIBUTE]))
            return read(_unbound(module, constants), program.machine, records, program.origins)
    except TileryError as error:
        error.subject = ", ".join(filter(None, ["the module that the passes made", error.subject]))
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise GraphError(f"the module that the passes made is malformed: {_summary(error)}") from error


def same_module(a: Program, b: Program) -> bool:
    """Whether both have the same code and constants, and take the same weights."""
    same_weights = [slot.name for slot in a.weights] == [slot.name for slot in b.weights]
    return same_weights and bool(tvm_ffi.structural_equal(a.module, b.module))


def _name_of(transform: Any) -> str:
    if isinstance(transform, tvm.transform.Pass):
        return str(transform.info.name)
    return str(getattr(transform, "__name__", type(transform).__name__))


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:LONGEST_SUMMARY]}"


def _applied(transform: Callable[[Any], Any], module: Any, subject: str) -> Any:
    try:
        with interruptible():
            result = transform(module.clone())  # which it may edit in place, and may keep
    except Exception as error:
        raise GraphError(f"{subject} raised {_summary(error)}") from error
    if not isinstance(result, tvm.IRModule):
        raise GraphError(f"{subject} must return an IRModule, and returned {type(result).__name__}")
    return result.clone()


def _constants(program: Program, weights: Sequence[np.ndarray]) -> dict[Any, Any]:
    """For each parameter of `main` that is a weight, its value as a Relax constant."""
    parameters = list(program.module["main"].params)[len(program.inputs) :]
    stored = (array.view(np.uint8) if array.dtype == bool else array for array in weights)
    pairs = zip(parameters, stored, strict=False)  # the rest are constants in the module already
    return {parameter: relax.const(tvm.runtime.tensor(np.array(array))) for parameter, array in pairs}


def _bound(module: Any, constants: Mapping[Any, Any]) -> Any:
    module = module.clone()
    module["main"] = module["main"].bind_params(dict(constants))
    return module


def _unbound(module: Any, constants: Mapping[Any, Any]) -> Any:
    """The inverse of `_bound`: each weight that the passes left alone becomes a parameter of `main` again.

    Those are then computed by `prepare`, so that edits to its kernels count, and are stored only once.
    """
    functions = {variable.name_hint: function for variable, function in module.functions_items()}
    main = functions.get("main")
    if "prepare" not in functions or not isinstance(main, relax.Function):
        return module
    by_address = {constant.value.id_: parameter for parameter, constant in constants.items()}
    by_content = functools.cache(lambda: {_content(weight): p for p, weight in constants.items()})
    used: dict[Any, None] = {}

    def parameter_for(constant: Any) -> Any:
        if not is_tensor_constant(constant):
            return constant
        found = by_address.get(constant.value.id_)
        if found is None:  # a pass may have copied it, as saving and loading the module does
            found = by_content().get(_content(constant))
        if found is None:
            return constant
        used[found] = None
        return found

    body = tvm_ffi.structural_map(main.body, (tvm.ir.GenericConst, parameter_for))
    parameters = [*main.params, *(parameter for parameter in constants if parameter in used)]
    module["main"] = relax.Function(parameters, body, main.ret_ty, main.is_pure, main.attrs)
    return module


def _content(constant: Any) -> Hashable:
    array = constant.value.numpy()
    return array.shape, array.dtype, hashlib.sha256(array).digest()
