"""Writing calls of kernels as one IRModule, and reading the steps of a run back from it.

The module is pure dataflow, and runs on the Relax VM as it is. Which results may share bytes is
kept beside it, as notes for the planner.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tilery.dsl.snapshot import Role
from tilery.dsl.symbolic import dims, tensors
from tilery.schedules.common.kernel import Source
from tilery.schedules.definition import Definition, element_type
from tilery.schedules.passes.fusion import Group
from tilery.schedules.passes.values import Value
from tilery.schedules.program import Program, Slot, Step
from tilery.schedules.storage import Storage


@dataclass
class Call:
    """A group, with its kernel or else as a view."""

    group: Group
    definition: Definition
    source: Source | None
    arguments: list[Value]
    idle: bool = False
    """Its arguments are parts of its result, so it has nothing to do once they share its bytes."""


def _tensor_type(storage: Storage) -> Any:
    return relax.TensorType([tensors.size(n) for n in storage.array_shape], element_type(storage.encoding))


def _identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)


@dataclass
class ModuleWriter:
    """Writes calls as Relax functions, and remembers what each variable and kernel stands for."""

    storage: dict[Value, Storage]
    builder: Any = field(default_factory=relax.BlockBuilder)
    kernels: dict[Source, Any] = field(default_factory=dict)
    values: dict[Any, Value] = field(default_factory=dict)
    calls: dict[Value, Call] = field(default_factory=dict)

    def write(self, name: str, parameters: list[Value], calls: list[Call], results: list[Value]) -> None:
        with tensors.size_variables():
            variables = {v: relax.Var(_identifier(v.name), _tensor_type(self.storage[v])) for v in parameters}
            arguments, bindings = list(variables.values()), []
            for call in calls:
                result = call.group.result
                expression = self._expression(call, [variables[v] for v in call.arguments])
                bindings.append(self._bind(relax.DataflowVar, _identifier(result.name), expression))
                variables[result], self.calls[result] = bindings[-1].var, call
            returned = [variables[value] for value in results]
            lone = name == "main" and len(returned) == 1
            output = self._bind(relax.Var, "gv", returned[0] if lone else relax.Tuple(returned))
            # Not `builder.function`, whose stack of open functions is shared by all threads.
            self.builder.begin_scope(arguments)
            body = self.builder.normalize(
                relax.SeqExpr([relax.DataflowBlock([*bindings, output])], output.var)
            )
            self.builder.end_scope()
            self.builder.add_func(relax.Function(arguments, body).with_attr("global_symbol", name), name)
        self.values.update({variable: value for value, variable in variables.items()})

    def _bind(self, kind: Any, name: str, expression: Any) -> Any:
        expression = self.builder.normalize(expression)
        return relax.VarBinding(kind(self.builder.get_unique_name(name), expression.ty), expression)

    def _expression(self, call: Call, arguments: list[Any]) -> Any:
        result = _tensor_type(call.definition.output)
        if call.source is None:
            return relax.op.reshape(arguments[0], result.shape)
        if call.source not in self.kernels:
            name = "_".join(dict.fromkeys(stage.op.kind for stage in call.definition.stages))[:48]
            self.kernels[call.source] = self.builder.add_func(call.source.function, _identifier(name))
        sizes = [tensors.size(dims.Dim.of(symbol)) for symbol in call.source.symbols]
        return relax.call_tir(self.kernels[call.source], [*arguments, *sizes], result)

    def read(self, function: Any, slots: Mapping[Value, Slot]) -> tuple[list[Step], list[tuple[Slot, Slot]]]:
        """A function's kernel calls in order, and the pairs of tensors that are the same bytes."""
        steps, aliases = [], []
        for binding in (binding for block in function.body.blocks for binding in block.bindings):
            if binding.var not in self.values:  # the results
                continue
            value = self.values[binding.var]
            call, operands = self.calls[value], binding.value.args
            is_kernel = binding.value.op.name == "relax.call_tir"
            passed = list(operands[1].fields) if is_kernel else operands[:1]
            inputs = tuple(slots[self.values[argument]] for argument in passed[: len(call.arguments)])
            if call.source is None or call.idle:
                aliases += [(slot, slots[value]) for slot in inputs]
            else:
                steps.append(_step(call, call.source, inputs, slots, binding))
        return steps, aliases


def _step(
    call: Call, source: Source, inputs: tuple[Slot, ...], slots: Mapping[Value, Slot], binding: Any
) -> Step:
    group, output = call.group, slots[call.group.result]
    records = [value.record for value in group.members if value.record and value.original is None]
    kinds = [r.op.kind for r in records if r.op and r.role is Role.IMAGE]
    return Step(
        source=source,
        inputs=inputs,
        output=output,
        definition=call.definition,
        nodes=tuple(record.handle for record in records),
        filters=tuple(kinds or [stage.op.kind for stage in call.definition.stages]),
        overwritable=tuple(slots[v] for v in group.overwritable() if slots[v].storage == output.storage),
        binding=binding,
    )


def with_weights(program: Program, weights: Sequence[np.ndarray]) -> Any:
    """The module with `weights` bound as constants, so that `main` takes just the inputs."""
    module = program.module.clone()
    main = module["main"]
    stored = (array.view(np.uint8) if array.dtype == bool else array for array in weights)
    constants = [relax.const(tvm.runtime.tensor(np.array(array))) for array in stored]
    module["main"] = main.bind_params(
        dict(zip(list(main.params)[len(program.inputs) :], constants, strict=True))
    )
    return module
