"""A Relax function as a flat list of kernel calls and reshapes. Anything else in it is refused."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from tilery.dsl.errors import GraphError, UnsupportedError
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape
from tilery.schedules.common.expressions import size_of

# Indexing one of TVM's arrays from Python takes several times as long as these, and a graph may have
# tens of thousands of calls.
_item, _length = map(tvm_ffi.get_global_func, ("ffi.ArrayGetItem", "ffi.ArraySize"))


def _items(array: Any) -> list[Any]:
    return [_item(array, position) for position in range(_length(array))]


class RelaxType(NamedTuple):
    shape: Shape
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype}{dims.show(self.shape)}"


@dataclass(eq=False, slots=True)
class Value:
    """A tensor, named after the first variable that is bound to it. A constant has an `array`."""

    name: str
    type: RelaxType
    array: np.ndarray | None = None


@dataclass(eq=False, slots=True)
class Operation:
    """A call of a kernel or, with no `callee`, a reshape.

    Attributes:
        arguments: Tensors and scalar expressions, in the order of the kernel's parameters.
    """

    binding: Any
    callee: str | None
    arguments: list[Any]
    inputs: list[Value]
    outputs: list[Value]


class Dataflow:
    """The parameters, operations and result of a Relax function.

    Build it inside that function's `size_scope`.
    """

    def __init__(self, function: Any, has_counts: bool = False) -> None:
        self._has_counts = has_counts
        # Both are keyed by address, since a call into TVM to compare two keys would cost more than the rest.
        self._values: dict[int, Any] = {}
        self._types: dict[int, RelaxType] = {}
        self.constants: list[Value] = []
        self.operations: list[Operation] = []
        for parameter in _items(function.params):
            self._values[parameter.id_] = Value(parameter.name, self._type(parameter.ty))
        self.parameters: list[Value] = list(self._values.values())
        for block in function.body.blocks:
            for binding in _items(block.bindings):
                self._bind(binding)
        self.result: Any = self._operand(function.body.body)
        """A value, or a list for a tuple."""

    def _type(self, ty: Any) -> RelaxType:
        if (address := ty.id_) not in self._types:
            if not isinstance(ty, relax.TensorType) or not isinstance(ty.shape, relax.ShapeExpr):
                raise UnsupportedError(f"every value must be a tensor with a known shape, and one is {ty}")
            self._types[address] = RelaxType(tuple(map(size_of, ty.shape.values)), str(ty.dtype.dtype))
        return self._types[address]

    def _bind(self, binding: Any) -> None:
        variable, expression = binding.var, binding.value
        if self._has_counts and isinstance(variable.ty, relax.ShapeType):
            return
        if isinstance(binding, relax.MatchCast):
            raise UnsupportedError(f"{variable.name!r} is a match_cast, but shapes must be known in advance")
        is_call = isinstance(expression, tvm.ir.Call)
        value = self._call(binding, expression) if is_call else self._operand(expression)
        if isinstance(value, Value) and not value.name:
            value.name = variable.name
        self._values[variable.id_] = value

    def _call(self, binding: Any, call: Any) -> Any:
        operator, operands = call.op, call.args
        if not isinstance(operator, tvm.ir.Op):
            raise UnsupportedError(
                f"{binding.var.name!r} calls a function that is not a kernel; FuseTIR or "
                "InlinePrivateFunctions removes calls of Relax functions"
            )
        if operator.name == "relax.call_tir":
            callee, arguments = _item(operands, 0).name_hint, self._operand(_item(operands, 1))
        elif operator.name == "relax.reshape":
            callee, arguments = None, [self._operand(_item(operands, 0))]
        else:
            raise UnsupportedError(
                f"{binding.var.name!r} uses the operator {operator.name}, which has no kernel. Only call_tir "
                "and reshape can run; relax.transform.LegalizeOps() turns tensor operators into call_tir"
            )
        ty = call.ty
        is_tuple = isinstance(ty, relax.TupleType)
        outputs = [Value("", self._type(t)) for t in ty.fields] if is_tuple else [Value("", self._type(ty))]
        inputs = [argument for argument in arguments if isinstance(argument, Value)]
        self.operations.append(Operation(binding, callee, arguments, inputs, outputs))
        return outputs if is_tuple else outputs[0]

    def _operand(self, expression: Any) -> Any:
        if (known := self._values.get(expression.id_)) is not None:
            return known
        if isinstance(expression, relax.Tuple):
            return [self._operand(field) for field in _items(expression.fields)]
        if isinstance(expression, relax.TupleGetItem):
            return self._operand(expression.tuple_value)[expression.index]
        if is_tensor_constant(expression):
            array = expression.value.numpy()
            array.flags.writeable = False
            self.constants.append(Value("constant", self._type(expression.ty), array))
            self._values[expression.id_] = self.constants[-1]
            return self.constants[-1]
        if tvm.ir.is_prim_expr(expression):
            return expression
        if isinstance(expression, relax.If):
            raise UnsupportedError("it has control flow (an `if`), but a run is a fixed sequence of kernels")
        if isinstance(expression, tirx.Var):
            raise GraphError(f"the variable {expression.name!r} is used before it is defined")
        raise UnsupportedError(f"it has a {type(expression).__name__}, and only tensors can be computed")


def is_tensor_constant(expression: Any) -> bool:
    return isinstance(expression, tvm.ir.GenericConst) and isinstance(expression.ty, relax.TensorType)
