"""Ops that are written in terms of other filters, and so need no kernel and no gradient of their own."""

from collections.abc import Callable, Mapping, Sequence

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.backward import Backward
from tilery.dsl.filters.logic import Cast
from tilery.dsl.filters.sizes import Along, Filled, Sizes
from tilery.dsl.nodes import ConstantNode, ImageNode, upstream
from tilery.dsl.operation import Emit, Op, Part
from tilery.dsl.symbolic.dims import Shape, Size


class Composite(Op, stored_as="Composite"):
    """`compose` is called once shapes are known, so it may rely on `node.shape`."""

    def compose(self, *inputs: ImageNode) -> ImageNode:
        """The result, from filters. Its only constants may be single numbers."""
        raise NotImplementedError

    def compose_gradient(self, source: int, incoming: ImageNode, *inputs: ImageNode) -> ImageNode:
        return gradients({self.compose(*inputs): incoming}, inputs)[source]

    def parts(self, emit: Emit, *inputs: Part) -> Part | None:
        return _emitted(emit, self.compose, inputs)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return _emitted(emit, lambda *nodes: self.compose_gradient(source, *nodes), (incoming, *inputs))


def _emitted(emit: Emit, build: Callable[..., ImageNode], inputs: Sequence[Part]) -> Part:
    made = {ImageNode(None, part.shape, part.dtype, f"input{n}"): part for n, part in enumerate(inputs)}
    result = build(*made)
    for node in upstream([result]):
        if node.filter:
            made[node] = emit(node.filter.op, *(made[source] for source in node.filter.sources))
        elif isinstance(node, ConstantNode):
            number = node.value.item()
            is_real = node.dtype == "float32"
            made[node] = emit(Filled((), number) if is_real else Sizes((int(number),), ()))
            made[node] = (
                made[node] if is_real or node.dtype == "int64" else emit(Cast(node.dtype), made[node])
            )
    return made[result]


def gradients(seeds: Mapping[ImageNode, ImageNode], inputs: Sequence[ImageNode]) -> list[ImageNode]:
    """The gradient of each of `inputs`, given those of some results. The walk stops at the inputs."""
    nodes, ends, varying, found = upstream(seeds), set(inputs), set(inputs), dict(seeds)
    for node in nodes:
        if node.filter and node.dtype == "float32" and varying.intersection(node.filter.sources):
            varying.add(node)
    for node in reversed(nodes):
        if node not in found or node.filter is None or node in ends:
            continue
        op, sources = node.filter.op, node.filter.sources
        for position, source in enumerate(sources):
            if (
                source not in varying
                or source.dtype != "float32"
                or op.has_zero_gradient(position, len(sources))
            ):
                continue
            share = op.gradient(apply, position, found[node], *sources)
            if share is None and type(op).backward is Op.backward:
                raise UnsupportedError(f"its part {op.kind} has no gradient")
            if share is None:
                share = apply(Backward(op, position), found[node], node, *sources)
            assert isinstance(share, ImageNode)
            found[source] = found[source] + share if source in found else share
    return [found[node] if node in found else filled(node.shape, 0) for node in inputs]


def filled(shape: Shape, value: float) -> ImageNode:
    return apply(Filled(shape, float(value)))


def number(size: Size, dtype: str = "int64") -> ImageNode:
    """A size as a scalar."""
    node = apply(Sizes((size,), ()))
    return node if dtype == "int64" else apply(Cast(dtype), node)


def counting(shape: Shape, axis: int) -> ImageNode:
    """0, 1, 2 and so on along one axis of `shape`, with size 1 on the others."""
    return apply(Along(shape[axis], len(shape), axis % len(shape)))
