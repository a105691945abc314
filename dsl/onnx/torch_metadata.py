"""What PyTorch's default exporter records about where each node and initializer came from.

Its optimizer merges equal initializers and lifts every literal to one. Only the metadata still tells
them apart: the graph lists the module's parameters and buffers, and each node the call that made it.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from onnx import GraphProto, NodeProto, StringStringEntryProto

_WEIGHT_ARGUMENTS = {
    "conv": (1, 2),
    "linear": (1, 2),
    "prelu": (1,),
    "batch_norm": (1, 2, 3, 4),
    "instance_norm": (1, 2, 3, 4),
    "layer_norm": (2, 3),
    "group_norm": (2, 3),
}
"""Where a layer's function takes its weight, its bias and its statistics."""
_SPELLED_OUT = {"MatMul": 0, "Mul": 0, "Add": 1}
"""Which of those an operator reads, if the layer became several."""
_MAKERS_OF_CONSTANTS = re.compile(r"scalar_tensor|(new_)?(full|ones|zeros)|arange|linspace|eye")


@dataclass(frozen=True)
class Origin:
    """What one input of one node was in PyTorch. Inputs with equal origins are one array."""

    name: str
    """A parameter's or a buffer's, with ".folded" added if the array was rearranged. Empty for a literal."""
    trains: bool


LITERAL = Origin("", False)


def _entry(properties: Iterable[StringStringEntryProto], key: str) -> str:
    return next((entry.value for entry in properties if entry.key.endswith(key)), "")


def _call(node: NodeProto) -> tuple[str, str, list[str]]:
    """The name of the call's result, its function and its arguments, in which a value starts with %."""
    head, _, rest = _entry(node.metadata_props, "fx_node").partition("](args = (")
    arguments = re.sub(r"\[[^\[\]%]*\]", "list", rest.partition("), kwargs")[0])
    return (
        head.partition(" ")[0][1:],
        head.partition("target=torch.ops.aten.")[2],
        re.findall(r"[^\s,\[\]]+", arguments),
    )


def function(node: NodeProto) -> str:
    """The ATen function that the node is a part of, such as "max.dim", or "" if none is recorded.

    Some functions have the same values, and so the same operator, but other gradients at ties.
    """
    return _call(node)[1]


def module_classes(node: NodeProto) -> str:
    """The classes of the modules that the node is within, as text."""
    return _entry(node.metadata_props, "class_hierarchy")


class TorchMetadata:
    """It knows nothing of a file that has none."""

    def __init__(self, graph: GraphProto) -> None:
        signature = _entry(graph.metadata_props, "graph_signature")
        found = re.findall(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*?)'", signature, re.M)
        self._states = {f"%{name}": Origin(target, kind == "PARAMETER") for name, kind, target in found}
        self._targets = {state.name: state for state in self._states.values()}
        self._folded = {
            info.name: set(re.findall(r"'(.*?)'", sources))
            for info in graph.value_info
            if (sources := _entry(info.metadata_props, "folded_from"))
        }
        calls = [_call(node) for node in graph.node]
        self._computed = {
            *re.findall(r"^(\w+): USER_INPUT", signature, re.M),
            *(name for name, _, _ in calls),
            *(name for node in graph.node for name in node.output),
        }
        seen = {self._states[a].name for _, _, arguments in calls for a in arguments if a in self._states}
        seen.update(*self._folded.values())
        self._lost: dict[str, list[str]] = {}
        """By module, the parameters that were folded and then merged away."""
        for name, state in reversed(self._targets.items()):
            if state.trains and name not in seen:
                self._lost.setdefault(name.rpartition(".")[0], []).append(name)
        self._found: dict[str, Origin] = {}

    def of_initializer(self, name: str) -> Origin | None:
        if name in self._targets:
            return self._targets[name]
        if name not in self._folded or not self._targets:
            return LITERAL if name in self._folded else None
        states = [self._targets[source] for source in sorted(self._folded[name] & self._targets.keys())]
        state = max(states, key=lambda state: state.trains, default=None)
        return Origin(f"{state.name}.folded", state.trains) if state else LITERAL

    def of_input(self, node: NodeProto, position: int) -> Origin | None:
        """The origin of an input that is an initializer, or None if nothing says it is not that one's."""
        result, called, arguments = _call(node)
        if not result:
            return None
        layer = next((layer for layer in _WEIGHT_ARGUMENTS if re.search(f"(^|_){layer}", called)), None)
        if layer == "batch_norm" and node.op_type in ("Conv", "ConvTranspose", "Gemm"):  # which absorbed it
            norm = next((self._states[a].name for a in arguments if a in self._states), node.output[0])
            return Origin(f"{norm.rpartition('.')[0]}.{'weight' if position == 1 else 'bias'}.folded", True)
        if layer == "group_norm" and node.op_type == "InstanceNormalization":
            return LITERAL
        if layer is None:
            return self._of_operand(node, position, arguments)
        places, role = _WEIGHT_ARGUMENTS[layer], _SPELLED_OUT.get(node.op_type, position - 1)
        if not 0 <= role < len(places):
            return None
        argument = arguments[places[role]] if places[role] < len(arguments) else "None"
        if argument not in self._states:
            return self._of_computed(node, position, argument)
        state = self._states[argument]
        is_rearranged = layer in ("prelu", "group_norm") or node.op_type == "MatMul"
        return Origin(f"{state.name}.folded", state.trains) if is_rearranged else state

    def _of_operand(self, node: NodeProto, position: int, arguments: list[str]) -> Origin | None:
        name, argument = node.input[position], arguments[position] if position < len(arguments) else ""
        states = [self._states[a] for a in arguments if a in self._states]
        if states:
            is_one_operator = len(node.input) == sum(a.startswith("%") for a in arguments)
            if name in self._targets and is_one_operator and argument in self._states:
                return self._states[argument]
            if name not in self._targets or self._targets[name] in states:
                return None
            unknown = Origin(f"{node.output[0]}.input{position}", any(state.trains for state in states))
            return states[0] if len(states) == 1 else unknown
        if argument.startswith("%") and argument[1:] not in self._computed:
            return self._of_computed(node, position, argument)
        is_all_computed = all(a[1:] in self._computed for a in arguments if a.startswith("%"))
        return LITERAL if is_all_computed or not argument.startswith("%") else None

    def _of_computed(self, node: NodeProto, position: int, argument: str) -> Origin | None:
        """For an argument that the optimizer worked out, such as `self.gamma[:, None, None]`."""
        if not argument.startswith("%") or _MAKERS_OF_CONSTANTS.match(argument[1:]):
            return LITERAL
        if argument[1:] == node.input[position]:
            return None
        modules = re.findall(r"'(.*?)'", _entry(node.metadata_props, "name_scopes"))[:-1]
        if argument not in self._found and modules and self._lost.get(modules[-1]):
            self._found[argument] = Origin(f"{self._lost[modules[-1]].pop()}.folded", True)
        return self._found.get(argument)
