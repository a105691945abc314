"""Turning a custom kernel's stages, or formulas that read them, into ops of the graph."""

from collections.abc import Sequence
from dataclasses import replace

from tilery.dsl.filters.custom import Compute, Elementwise, Piece
from tilery.dsl.filters.indexing import Transpose
from tilery.dsl.filters.reshaping import Reshape
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import formulas
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.formulas import Formula
from tilery.dsl.symbolic.indices import formula_of
from tilery.schedules.passes.custom import affine
from tilery.schedules.passes.graph import Graph, Maker
from tilery.schedules.passes.tensor import Tensor

Extents = tuple[Formula, ...]
LARGEST_INLINED = 400
"""The most subformulas that a formula may grow to by inlining."""


class Pieces:
    """One custom kernel, while it is being split into ops.

    Its *arrays* are its inputs and then its stages, numbered as in `Compute`.

    Attributes:
        stored: The arrays that are tensors of the graph: the inputs, and the stages that have become ops.
        stages: The extents and the body of each stage.
        extents: Those of every array, as formulas.
        made: The new tensors, in order.
    """

    def __init__(self, graph: Graph, maker: Maker, node: Tensor, op: Compute) -> None:
        self.graph, self.node, self._maker, self._op = graph, node, maker, op
        self.stored = dict(enumerate(graph.sources(node)))
        self.stages = dict(enumerate(op.stages, len(op.inputs)))
        self.extents = dict(enumerate((*op.inputs, *(extents for extents, _ in op.stages))))
        self.sizes = op._sizes([source.shape for source in self.stored.values()])
        self.made: list[Tensor] = []
        self._dtypes = list(op.dtypes[:-1])
        for _, body in op.stages:
            self._dtypes.append(formulas.dtype_of(body, self._dtypes))

    def shape(self, extents: Sequence[Formula]) -> Shape:
        return tuple(formulas.size_of(extent, self.sizes) for extent in extents)

    def emit(self, op: Op, *sources: Tensor, plain_sums: str = "") -> Tensor:
        part = self._maker.apply(f"{self.node.name}.{op.kind}", op, *sources)
        self.made.append(replace(part, phase=self.node.phase, plain_sums=plain_sums))
        return self.made[-1]

    def reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        return x if x.shape == shape else self.emit(Reshape(shape), x)

    def transposed(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x if list(axes) == sorted(axes) else self.emit(Transpose(tuple(axes)), x)

    def tensor(self, number: int) -> Tensor:
        """The graph's tensor for an array. A stage is made into ops on first use."""
        if number not in self.stored:
            self.stored[number] = self.computed(*self.stages[number])
        return self.stored[number]

    def is_inlined(self, number: int) -> bool:
        return number not in self.stored and self.stages[number][1][0] not in ("reduce", "let")

    def inlined(self, formula: Formula) -> Formula | None:
        """The formula with every stage inlined that can be, or None if that makes it too large."""
        while sum(1 for _ in formulas.parts_of(formula)) <= LARGEST_INLINED:
            read = [number for number in _loaded_by(formula) if self.is_inlined(number)]
            if not read:
                return formula

            def expand(part: Formula, last: int = max(read)) -> Formula | None:
                index = [("cast", "int64", i) for i in part[2:]]
                return formulas.with_axes(self.stages[last][1], index) if part[:2] == ("load", last) else None

            formula = formulas.rewritten(formula, expand)
        return None

    def _axes_read(self, load: Formula, shape: Shape) -> list[int | None] | None:
        """For each axis of a load's array, the axis of `shape` that indexes it, or None if its size is 1.

        The result is None unless the load only transposes and broadcasts the whole array.
        """
        axes: list[int | None] = []
        for index, size in zip(
            map(affine.affine_of, load[2:]), self.shape(self.extents[load[1]]), strict=True
        ):
            if not index or self.shape([index.offset]) != (0,):
                return None
            if size != 1 and (
                len(index.form) != 1 or index.form[0][1] != 1 or shape[index.form[0][0]] != size
            ):
                return None
            if size == 1 and any(shape[axis] != 1 for axis, _ in index.form):
                return None
            axes.append(None if size == 1 else index.form[0][0])
        long = [axis for axis in axes if axis is not None]
        return axes if len(long) == len({*long}) else None

    def as_pointwise(self, extents: Extents, body: Formula) -> tuple[Formula, list[Formula]] | None:
        """A stage as an elementwise formula and the loads that are its operands, or None if it is not one.

        The loads may transpose and broadcast.
        """
        shape, whole = self.shape(extents), self.inlined(body) if body[0] not in ("reduce", "let") else None
        if whole is None or 0 in shape:
            return None
        loads = list(dict.fromkeys(formulas.loads(whole)))
        formula = formulas.rewritten(
            whole, lambda part: ("value", loads.index(part)) if part[0] == "load" else None
        )
        read = [self._axes_read(load, shape) for load in loads]
        if None in read or any(part[0] in ("axis", "size") for part in formulas.parts_of(formula)):
            return None
        covered = {axis for axes in read for axis in axes or ()}
        is_whole = bool(loads) and all(n == 1 or axis in covered for axis, n in enumerate(shape))
        return (formula, loads) if is_whole and all(load[1] in self.stored for load in loads) else None

    def _broadcastable(self, load: Formula, shape: Shape) -> Tensor:
        """The array that a pointwise load reads, transposed and reshaped so that it broadcasts to `shape`."""
        axes = self._axes_read(load, shape) or []
        long = [axis for axis in axes if axis is not None]
        order = iter(
            sorted((n for n, axis in enumerate(axes) if axis is not None), key=lambda n: axes[n] or 0)
        )
        x = self.transposed(
            self.stored[load[1]], [n if axis is None else next(order) for n, axis in enumerate(axes)]
        )
        return self.reshaped(x, tuple(n if axis in long else 1 for axis, n in enumerate(shape)))

    def computed(self, extents: Extents, body: Formula) -> Tensor:
        """The tensor of a stage: an elementwise op if it is one, and otherwise a smaller custom kernel."""
        if pointwise := self.as_pointwise(extents, body):
            formula, loads = pointwise
            values = [self._broadcastable(load, self.shape(extents)) for load in loads]
            if formula[0] == "value":
                return values[0]
            dtypes = (*(value.dtype for value in values), formulas.dtype_of(body, self._dtypes))
            return self.emit(Elementwise(formula, dtypes), *values)
        return self._as_kernel(extents, body)

    def needed_by(self, formula: Formula) -> set[int]:
        """The arrays that a formula reads, directly or through stages that are not stored."""
        read = _loaded_by(formula)
        for number in sorted(self.stages, reverse=True):
            if number in read and number not in self.stored:
                read |= _loaded_by(self.stages[number][1])
        return read

    def _as_kernel(self, extents: Extents, body: Formula) -> Tensor:
        """A stage as a custom kernel with only the inputs that it needs. If all are weights, it is static."""
        read = self.needed_by(body)
        inner, inputs = sorted(read - {*self.stored}), sorted(read & {*self.stored})
        stages = (*(self.stages[number] for number in inner), (extents, body))
        for size in self._open_sizes_in(stages, *map(self.extents.__getitem__, inputs)):
            if not any(size in self.extents[number] for number in inputs):  # only a shape can give it
                inputs.append(next(number for number in self.stored if size in self.extents[number]))
        patterns = tuple(self.extents[number] for number in inputs)
        open_sizes, numbers = self._open_sizes_in(patterns), [*inputs, *inner]

        def renumbered(part: Formula) -> Formula | None:
            if part[0] == "size":
                size = self.sizes[part[1]]
                return formula_of(size) if isinstance(size, int) else ("size", open_sizes.index(part))
            if part[0] == "load":
                return ("load", numbers.index(part[1]), *formulas.rewritten(part[2:], renumbered))
            return None

        sources = [self.stored[number] for number in inputs]
        dtypes = (*(source.dtype for source in sources), formulas.dtype_of(body, self._dtypes))
        op = Piece(formulas.rewritten(patterns, renumbered), dtypes, formulas.rewritten(stages, renumbered))
        return self.emit(op, *sources)

    def _open_sizes_in(self, *several: Formula) -> list[Formula]:
        sizes = dict.fromkeys(part for part in formulas.parts_of(several) if part[0] == "size")
        return [size for size in sizes if not isinstance(self.sizes[size[1]], int)]


def _loaded_by(formula: Formula) -> set[int]:
    return {load[1] for load in formulas.loads(formula)}
