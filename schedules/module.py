"""Writing calls of kernels as one IRModule, and reading the steps of a run back from it.

The module is pure dataflow, and runs on the Relax VM as it is. Which results may share bytes is
kept beside it, as notes for the planner.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tilery.dsl.symbolic import dims, tensors
from tilery.schedules.calls import Call, Listing
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.definition import element_type
from tilery.schedules.machine import Machine
from tilery.schedules.program import Program, Slot, Step
from tilery.schedules.storage import Storage


def _tensor_type(storage: Storage) -> Any:
    return relax.TensorType([tensors.size(n) for n in storage.array_shape], element_type(storage.encoding))


def _identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)


def program_of(listing: Listing, machine: Machine) -> Program:
    writer = ModuleWriter()
    writer.write("prepare", list(listing.arrays.values()), listing.prepare, listing.weights)
    results = [*listing.outputs.values(), *listing.updates.values()]
    writer.write("main", [*listing.inputs.values(), *listing.weights], listing.main, results)
    module = writer.builder.get()
    prepare, _ = writer.read(module["prepare"])
    steps, aliases = writer.read(module["main"])
    return Program(
        module=module,
        machine=machine,
        arrays=listing.arrays,
        prepare=tuple(prepare),
        weights=listing.weights,
        inputs=listing.inputs,
        steps=tuple(steps),
        outputs=listing.outputs,
        aliases=(*aliases, *listing.updates.items()),
        assumptions=listing.assumptions,
    )


@dataclass
class ModuleWriter:
    """Writes calls as Relax functions, and remembers what each variable and kernel stands for."""

    builder: Any = field(default_factory=relax.BlockBuilder)
    kernels: dict[KernelCode, Any] = field(default_factory=dict)
    calls: dict[Any, Call] = field(default_factory=dict)

    def write(
        self, name: str, parameters: Sequence[Slot], calls: Sequence[Call], results: Sequence[Slot]
    ) -> None:
        with tensors.size_variables():
            variables = {s: relax.Var(_identifier(s.name), _tensor_type(s.storage)) for s in parameters}
            arguments, bindings = list(variables.values()), []
            for call in calls:
                expression = self._expression(call, [variables[slot] for slot in call.inputs])
                bindings.append(self._bind(relax.DataflowVar, _identifier(call.outputs[0].name), expression))
                result = bindings[-1].var
                self.calls[result] = call
                for number, slot in enumerate(call.outputs):
                    if len(call.outputs) > 1:
                        item = relax.TupleGetItem(result, number)
                        bindings.append(self._bind(relax.DataflowVar, _identifier(slot.name), item))
                    variables[slot] = bindings[-1].var
            returned = [variables[slot] for slot in results]
            lone = name == "main" and len(returned) == 1
            output = self._bind(relax.Var, "gv", returned[0] if lone else relax.Tuple(returned))
            # Not `builder.function`, whose stack of open functions is shared by all threads.
            self.builder.begin_scope(arguments)
            body = self.builder.normalize(
                relax.SeqExpr([relax.DataflowBlock([*bindings, output])], output.var)
            )
            self.builder.end_scope()
            self.builder.add_func(relax.Function(arguments, body).with_attr("global_symbol", name), name)

    def _bind(self, kind: Any, name: str, expression: Any) -> Any:
        expression = self.builder.normalize(expression)
        return relax.VarBinding(kind(self.builder.get_unique_name(name), expression.ty), expression)

    def _expression(self, call: Call, arguments: list[Any]) -> Any:
        results = [_tensor_type(slot.storage) for slot in call.outputs]
        if call.code is None:
            return relax.op.reshape(arguments[0], results[0].shape)
        if call.code not in self.kernels:
            name = "_".join(dict.fromkeys(stage.op.kind for stage in call.definition.stages))[:48]
            self.kernels[call.code] = self.builder.add_func(call.code.function, _identifier(name))
        sizes = [tensors.size(dims.Dim.of(symbol)) for symbol in call.code.symbols]
        return relax.call_tir(
            self.kernels[call.code], [*arguments, *sizes], results if results[1:] else results[0]
        )

    def read(self, function: Any) -> tuple[list[Step], list[tuple[Slot, Slot]]]:
        """A function's kernel calls in order, and the pairs of tensors that are the same bytes."""
        steps, aliases = [], []
        for binding in (binding for block in function.body.blocks for binding in block.bindings):
            if (call := self.calls.get(binding.var)) is None:
                continue
            if call.code is None or call.in_place_concat:
                aliases += [(slot, call.outputs[0]) for slot in call.inputs]
            else:
                names = call.nodes, call.filters
                steps.append(
                    Step(
                        call.code,
                        call.inputs,
                        call.outputs,
                        call.definition,
                        *names,
                        call.overwritable,
                        binding,
                    )
                )
        return steps, aliases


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
