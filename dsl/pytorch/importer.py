"""The walk over an exported program that turns each of its nodes into filters."""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tilery.dsl import filters
from tilery.dsl.errors import GraphError, TileryError, UnsupportedError, about
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.composite import number
from tilery.dsl.filters.control import Choose, Flag, loop
from tilery.dsl.filters.sizes import Require
from tilery.dsl.graph import Graph
from tilery.dsl.module_state import Entry, ModuleState
from tilery.dsl.names import unused
from tilery.dsl.nodes import ConstantNode, ImageNode, InputNode, ParameterNode, upstream
from tilery.dsl.pytorch.call import Call, array_of, as_node, dtype_of
from tilery.dsl.pytorch.operators import CONVERTERS, name_of
from tilery.dsl.pytorch.symbols import Symbols
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Dim, Size

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_IGNORED = re.compile(r"_assert|sym_constrain_range|_functional_assert")
_PORT_FORMATS = {torch.float16: "float16", torch.float64: "float64"}


@dataclass(frozen=True)
class Imported:
    """`outputs` has the handle of each that is a tensor, and else its value."""

    graph: Graph
    outputs: list[tuple[str | None, Any]]


def convert(program: Any, module: Any, weights: Mapping[str, Any] | None = None) -> Imported:
    """`weights` are the values of those inputs that are to be parameters."""
    signature = program.graph_signature
    for spec in signature.output_specs:
        if spec.kind is not OutputKind.USER_OUTPUT:
            raise UnsupportedError(
                f"the module changes {spec.target!r} in place, which a graph cannot; call module.eval() first"
            )
    _refuse_unsupported(program.graph_module)
    walk, placeholders = _Walk(module), {node.name: node for node in program.graph.nodes}
    stored = {**program.constants, **program.state_dict, **(weights or {})}
    state = ModuleState()
    parameters: dict[int, ImageNode] = {}
    given = []
    for spec in signature.input_specs:
        name = spec.target or spec.arg.name
        if name not in stored:
            given.append(
                walk.input(
                    name, placeholders[spec.arg.name].meta.get("val", getattr(spec.arg, "value", None))
                )
            )
            continue
        tensor = stored[name]
        if id(tensor) not in parameters:
            parameters[id(tensor)] = _stored_node(name, tensor, spec.kind, state)
        given.append(parameters[id(tensor)])
    for name, tensor in module.state_dict(keep_vars=True).items():
        node = parameters.get(id(tensor))
        if isinstance(node, ParameterNode) and node.entry:
            state.arrays[name] = node.value
            node.entry.names.append(name)
        elif isinstance(tensor, torch.Tensor):
            state.arrays[name] = array_of(tensor)
    values = walk.run(program.graph_module, given)
    paths = (
        path
        for path, _ in pytree.tree_flatten_with_path(
            pytree.tree_unflatten(values, program.call_spec.out_spec)
        )[0]
    )
    taken = {node.handle for node in given if isinstance(node, ImageNode)}
    outputs, results = list[tuple[str | None, Any]](), []
    traced = next(node for node in program.graph.nodes if node.op == "output").args[0]
    for value, node, path in zip(values, traced, _names(paths, len(values)), strict=True):
        if isinstance(value, ImageNode):
            results.append(apply(Require(walk.conditions()), value, name=unused(path, taken)))
            results[-1].format = _PORT_FORMATS.get(node.meta["val"].dtype)
            taken.add(results[-1].handle)
        outputs.append((results[-1].handle, None) if isinstance(value, ImageNode) else (None, value))
    walk.name_nodes(results, taken)
    graph = Graph(*results)
    graph.declare_inputs(tuple(node for node in given if isinstance(node, InputNode)))
    return Imported(graph, outputs)


def _stored_node(name: str, tensor: Any, kind: InputKind, state: ModuleState) -> ImageNode:
    with about(f"{name!r}"):
        array = array_of(tensor)
    if kind is InputKind.CONSTANT_TENSOR or not tensor.is_floating_point():
        return ConstantNode(array, name)
    node = ParameterNode(array, array.shape, handle=name)
    node.trainable, node.entry = tensor.requires_grad, Entry(state, [])
    return node


def _names(paths: Iterator[Any], count: int) -> list[str]:
    """A dict's keys, or else "output" and any positions."""
    parts = [
        [str(getattr(k, "key", getattr(k, "name", getattr(k, "idx", k)))) for k in path] for path in paths
    ]
    parts = parts if len(parts) == count else [[str(position)] for position in range(count)]
    return [".".join(own if own and not own[0].isdigit() else ["output", *own]) for own in parts]


def _module_of(node: Any) -> str:
    path = str(next(reversed(node.meta.get("nn_module_stack", {"": ("",)}).values()), ("",))[0])
    return "" if path.startswith("_empty_nn_module_stack") else path


def _place(node: Any) -> str:
    lines = re.findall(r'File "([^"]*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [line for line in lines if "/torch/" not in line[0]] or lines
    source = f", {own[-1][0]} line {own[-1][1]}" if own else ""
    return f"in {f'module {_module_of(node)!r}' if _module_of(node) else 'forward'}{source}"


def _is_converted(node: Any) -> bool:
    is_number = isinstance(node.meta.get("val"), (*_SYMBOLIC, int, float))
    return (
        node.op == "call_function"
        and node.target is not operator.getitem
        and not is_number
        and not _IGNORED.match(name_of(node.target))
    )


def _refuse_unsupported(traced: Any) -> None:
    places: dict[str, list[str]] = {}
    for inner in traced.modules():
        for node in filter(_is_converted, inner.graph.nodes if hasattr(inner, "graph") else ()):
            if name_of(node.target) not in (*CONVERTERS, "cond", "while_loop"):
                places.setdefault(str(node.target), []).append(_place(node))
    if places:
        items = (
            f"{name} ({own[0]}{f', and {len(own) - 1} more' if own[1:] else ''})"
            for name, own in sorted(places.items())
        )
        raise UnsupportedError(
            f"the module has operators that are not supported: {'; '.join(items)}. Import the part before "
            "them, and go on from its results with filters or ty.compute"
        )


class _Walk:
    def __init__(self, module: Any) -> None:
        self._symbols = Symbols()
        self._environment: Any = None
        self._conditions: list[tuple[Size, Size, str]] = []
        self._frozen = {
            path
            for path, inner in module.named_modules(remove_duplicate=False)
            if module.training and not inner.training
        }
        self._made: list[tuple[ImageNode, str]] = []

    def input(self, name: str, traced: Any) -> Any:
        if not isinstance(traced, torch.Tensor):
            if isinstance(traced, _SYMBOLIC):
                raise UnsupportedError(f"input {name!r} is a number that varies; pass it as a tensor")
            return traced
        with about(f"input {name!r}"):
            fixed = [size if isinstance(size, int) else size.node.maybe_as_int() for size in traced.shape]
            node = InputNode(name, fixed, dtype_of(traced.dtype))
        node.format = _PORT_FORMATS.get(traced.dtype)
        sizes: Sequence[Any] = traced.shape
        for axis, size in zip(node.axes, sizes, strict=True):
            if axis.declared is None:
                self._symbols.learn(size, Dim.of(axis))
                self._environment = size.node.shape_env
            wanted = self._value(size)
            if wanted != Dim.of(axis):
                self._conditions.append(
                    (Dim.of(axis), wanted, f"{axis.name}, unless dynamic_shapes opens it,")
                )
        return node

    def conditions(self) -> tuple[tuple[Size, Size, str], ...]:
        assumed = list(self._symbols.assumptions(self._environment)) if self._environment else []
        return (
            *self._conditions,
            *((truth, 1, f"the trace, which took it that {text},") for truth, text in assumed),
        )

    def _value(self, traced: Any) -> Any:
        if not isinstance(traced, _SYMBOLIC):
            return traced
        value = self._symbols.value(traced.node.expr)
        if not isinstance(traced, torch.SymFloat):
            return value.floor()
        return (
            value.numerator / value.denominator
            if isinstance(value.numerator, int) and isinstance(value.denominator, int)
            else value
        )

    def run(self, traced: Any, inputs: Sequence[Any]) -> list[Any]:
        values, waiting = dict[Any, Any](), iter(inputs)

        def value_of(node: Any) -> Any:
            """A size is worked out only if something needs it."""
            if node in values:
                return values[node]
            if name_of(node.target) == "_local_scalar_dense.default":
                return filters.reshape(value_of(node.args[0]), ())
            return self._value(node.meta.get("val"))

        def value_of_any(argument: Any) -> Any:
            return torch.fx.node.map_arg(argument, value_of)

        for node in traced.graph.nodes:
            if node.op == "placeholder":
                values[node] = next(waiting)
            elif node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(traced)
            elif node.op == "output":
                return list(map(value_of_any, pytree.tree_leaves(node.args[0])))
            elif (
                node.target is operator.getitem
                and node.users
                and not isinstance(node.meta.get("val"), _SYMBOLIC)
            ):
                results = values[node.args[0]]
                if node.args[1] >= len(results) or results[node.args[1]] is None:
                    raise UnsupportedError(
                        f"result {node.args[1]} of {node.args[0].target} {_place(node)} is not supported"
                    )
                values[node] = results[node.args[1]]
            elif _is_converted(node):
                try:
                    values[node] = self._converted(
                        node, *torch.fx.node.map_arg((node.args, node.kwargs), value_of)
                    )
                except TileryError as error:
                    error.subject = f"{node.target} {_place(node)}"
                    raise
        raise GraphError("the program has no output")

    def _converted(self, node: Any, given: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        name, traced = name_of(node.target), node.meta["val"]
        if name in ("cond", "while_loop"):
            made = self._cond(*given) if name == "cond" else self._while(node.name, *given)
        else:
            schema = node.target._schema.arguments
            rest = {a.name: keywords.get(a.name, a.default_value) for a in schema[len(given) :]}
            positional = [*given, *(rest.pop(a.name) for a in schema[len(given) :] if not a.kwarg_only)]
            made = CONVERTERS[name](Call(node, _module_of(node) in self._frozen), *positional, **rest)
        pairs = zip(made, traced, strict=False) if isinstance(made, list) else [(made, traced)]
        for result, wanted in ((result, wanted) for result, wanted in pairs if result is not None):
            agree = (
                m == n for m, n in zip(result.shape, wanted.shape, strict=False) if type(m) is type(n) is int
            )
            if len(result.shape) != wanted.ndim or not all(agree) or result.dtype != dtype_of(wanted.dtype):
                raise UnsupportedError(
                    f"would give {result.dtype} {dims.show(result.shape)}, "
                    f"and in PyTorch gives {wanted.dtype} {tuple(wanted.shape)}"
                )
            for theirs, ours in zip(wanted.shape, result.shape, strict=True):
                self._symbols.learn(theirs, ours)
            self._made.append((result, _module_of(node)))
        return made

    def _cond(self, truth: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> list[ImageNode]:
        condition = None if isinstance(truth, ImageNode) else truth
        flag = apply(Flag(), filters.reshape(as_node(truth, "bool"), ()))
        pairs = zip(self.run(then, operands), self.run(otherwise, operands), strict=True)
        return [apply(Choose((None,) * len(a.shape), condition), flag, a, b) for a, b in pairs]

    def _while(
        self, tag: str, test: Any, step: Any, firsts: Sequence[Any], others: Sequence[Any]
    ) -> list[ImageNode]:
        if not all(isinstance(first, ImageNode) for first in firsts):
            raise UnsupportedError("is supported only over tensors")

        def with_test(values: Sequence[ImageNode]) -> list[ImageNode]:
            return [filters.reshape(as_node(self.run(test, [*values, *others])[0], "bool"), ()), *values]

        def body(_: ImageNode, carried: list[ImageNode]) -> list[ImageNode]:
            return with_test(self.run(step, [*carried[1:], *others]))

        reads = [value for value in others if isinstance(value, ImageNode)]
        return loop(
            f"{tag} {len(self._made)}",
            number(2**62),
            with_test(firsts),
            body,
            reads,
            lambda row: row.shape,
            is_conditional=lambda: True,
        )[1][1:]

    def name_nodes(self, results: Sequence[ImageNode], taken: set[str]) -> None:
        """The last node of a module's call takes its name, and the others add their kinds to that."""
        used = set(upstream(results))
        taken |= {node.handle for node in used if not node.filter}
        firsts = dict(reversed(self._made))
        made = [
            (node, firsts[node])
            for node in dict.fromkeys(node for node, _ in self._made)
            if node in used and node.filter
        ]
        for position, (node, path) in enumerate(made):
            following = made[position + 1][1] if made[position + 1 :][:1] else None
            is_last = path and following != path and not (following or "").startswith(f"{path}.")
            assert node.filter is not None
            node.filter.name = unused(path if is_last else f"{path}.{node.filter.kind}".lstrip("."), taken)
            node.filter.named = True
            taken.add(node.filter.name)
