"""The builder with which every target's rules write a kernel, and the `Schedule` that a rule returns.

A kernel is a sequence of parallel loops (on a GPU, dispatches), each of which ends before the next begins.
Its *anchor* is the heavy op that its loops are built around, such as a convolution. The ops fused before
the anchor are its *prologue*, and the pointwise ops and permutations fused after it are its *epilogue*.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

import tvm.script.ir_builder.tirx as T
from tvm import s_tir, tirx
from tvm.script.ir_builder import IRBuilder

from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size, Symbol
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor
from tilery.schedules import permutations
from tilery.schedules.common import loops
from tilery.schedules.common.evaluator import Evaluator, Forms
from tilery.schedules.common.expressions import TeTensor, is_reduction
from tilery.schedules.common.knobs import Choice, Knobs
from tilery.schedules.common.loops import Buffer
from tilery.schedules.definition import Definition
from tilery.schedules.encodings import decode, element_type, encode
from tilery.schedules.machine import Machine
from tilery.schedules.permutations import Permutation
from tilery.schedules.storage import Storage

LINE_BYTES = 64
"""Scratch is rounded to cache lines, so that no two threads write the same one."""


class Declined(Exception):
    """A rule does not take a kernel. The message says why."""


class Table(NamedTuple):
    """An extra argument of a kernel that is derived from an input, such as the scales of a weight's columns.

    It is the result of applying `ops` to the input at `position`.
    """

    position: int
    ops: tuple[Op, ...]


@dataclass(frozen=True)
class Schedule:
    """A rule's plan for a kernel.

    Attributes:
        description: The algorithm and its knobs, for people.
        packing: By an input's position, the ops that rearrange it first. The kernel takes their result.
        tables: By name, what else it needs of those inputs. Each starts with the same op as their packing.
        choice: The value of each knob, the algorithm among them.
        space: Each knob's options, given the values of the others.
        stores_twice: Whether tiles overlap, so that the result must not take the place of an input.
        peak_ratio: The peak rate of its multiply instruction over that of float32's.
    """

    description: str
    emit: Callable[[Any], None]
    packing: Mapping[int, tuple[Op, ...]] = field(default_factory=dict)
    tables: Mapping[str, Table] = field(default_factory=dict)
    choice: Choice = ()
    space: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)
    stores_twice: bool = False
    peak_ratio: float = 1

    @property
    def packed(self) -> list[Table]:
        """The packed inputs and then the tables, in the order of the kernel's parameters."""
        return [*itertools.starmap(Table, self.packing.items()), *self.tables.values()]


Rule: TypeAlias = Callable[[Definition, Machine, Knobs], Schedule]
"""A function that schedules a kernel, or raises `Declined` if it does not take it."""


@dataclass(frozen=True, eq=False)
class KernelCode:
    """A scheduled kernel. Its parameters are the inputs, then the sizes, then the outputs.

    Attributes:
        inputs: Which of the definition's inputs it takes. The packed ones follow them.
        symbols: The open sizes that it takes.
        shared_scratch: The bytes of each allocation that its parallel loops share.
        worker_scratch: The bytes that each thread needs.
        launches: On a GPU, the threadgroups of each dispatch and the threads in one.
    """

    function: Any
    schedule: Schedule
    inputs: tuple[int, ...]
    symbols: tuple[Symbol, ...]
    shared_scratch: tuple[Size, ...]
    worker_scratch: int
    launches: tuple[tuple[Size, int], ...]


def line_bytes(count: Size, dtype: str) -> Size:
    """The bytes of `count` elements, rounded up to whole cache lines."""
    bits = re.search(r"\d+", dtype)
    return dims.ceil_div(count * (int(bits[0]) // 8 if bits else 1), LINE_BYTES) * LINE_BYTES


@dataclass(frozen=True)
class Operand:
    """A tensor in a flat buffer, addressed by its index in the graph's layout."""

    buffer: Buffer
    storage: Storage

    def offset(self, index: Index) -> Expr:
        at, axes = self.storage.in_array(index), self.storage.long_axes
        return tensors.ravel([at[axis] for axis in axes], [self.storage.whole[axis] for axis in axes])

    def load(self, index: Index) -> Expr:
        return decode(loops.load(self.buffer, self.offset(index)), self.storage.encoding, self.storage.dtype)

    def store(self, index: Index, value: Expr) -> None:
        loops.store(self.buffer, self.offset(index), encode(value, self.storage.encoding))


def _parameters(storages: Mapping[str, Storage]) -> dict[str, Operand]:
    """Declare the function's buffers with their true shapes, and return the flat views that schedules use."""
    shaped = {
        name: T.arg(
            name, T.buffer(tuple(map(tensors.size, s.array_shape)), element_type(s.encoding), layout=None)
        )
        for name, s in storages.items()
    }
    operands = {}
    for name, buffer in shaped.items():
        count = tensors.size(dims.volume(storages[name].whole))
        flat = T.decl_buffer((count,), str(buffer.dtype), data=buffer.data, layout=None)
        operands[name] = Operand(IRBuilder.name(f"{name}_flat", flat), storages[name])
    return operands


def _numbered(stem: str) -> Iterator[str]:
    return itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(1)))


class BaseKernel:
    """A kernel being written. It gives a rule the operands, and evaluates the prologue and epilogue.

    Attributes:
        tensors: The tensor expression of each input and stage, by its position in the definition.
        operands: The tensors that are in memory so far. All others are inlined where they are read.
        packed: The packed inputs, by position.
        results: The tensor that each of `outputs` is to hold.
        calls: The names of the intrinsics that have been emitted.
    """

    forms: ClassVar[Forms] = {}

    def __init__(
        self,
        definition: Definition,
        machine: Machine,
        inputs: Sequence[int],
        packed: Mapping[int, Storage],
        tables: Mapping[str, Storage],
    ):
        self.definition, self.machine = definition, machine
        self.tensors = definition.tensors()
        reads = {f"input{i}": definition.inputs[i] for i in inputs}
        packs = dict(zip(_numbered("weights"), packed.values(), strict=False))
        writes = dict(zip(_numbered("output"), definition.outputs, strict=False))
        given = _parameters({**reads, **packs, **tables, **writes})
        self.operands = {self.tensors[i].te.op: given[f"input{i}"] for i in inputs}
        self.packed = {position: given[name].buffer for position, name in zip(packed, packs, strict=True)}
        self.tables = {name: given[name].buffer for name in tables}
        self.outputs = [given[name] for name in writes]
        self.results = [self.tensors[position].te.op for position in definition.results]
        self.result = self.results[0]
        self.shared_scratch: list[Size] = []
        self.worker_scratch = 0
        self.launches: list[tuple[Size, int]] = []
        self.calls: set[str] = set()
        self._known: dict[TeTensor, Expr] = {}

    @property
    def output(self) -> Operand:
        return self.outputs[0]

    @property
    def weights(self) -> Buffer:
        """The anchor's weight, packed."""
        return self.packed[self.definition.weight]

    def source(self, number: int) -> Tensor:
        """One of the anchor's inputs."""
        assert self.definition.anchor is not None
        return self.tensors[self.definition.anchor.sources[number]]

    def source_operands(self) -> list[Operand]:
        """The anchor's inputs as they are stored. None of them may have a prologue."""
        assert self.definition.anchor is not None
        return [self.operands[self.tensors[position].te.op] for position in self.definition.anchor.sources]

    def evaluator(self, known: Mapping[TeTensor, Expr] | None = None) -> Evaluator:
        """An evaluator for one element. `known` gives the value of some tensors at that element."""
        readers: dict[TeTensor, Callable[[Index], Expr]] = {t: o.load for t, o in self.operands.items()}
        for tensor, value in {**self._known, **(known or {})}.items():
            readers[tensor] = _always(value)
        return Evaluator(readers, self.calls, self.forms)

    @contextmanager
    def knowing(self) -> Iterator[dict[TeTensor, Expr]]:
        """A scope in which some tensors have a fixed value, such as a row's mean while that row is written.

        Put the values in the dict that it yields. Evaluators then use them at any index.
        """
        outer, self._known = self._known, dict(self._known)
        yield self._known
        self._known = outer

    def read(self, tensor: Tensor, index: Index) -> Expr:
        """An element of a tensor, with the prologue that computes it inlined."""
        return self.evaluator().element(tensor.te.op, index)

    def finish(self, index: Index, total: Expr) -> None:
        """Apply the bias and the epilogue to an element of the anchor's reduction, and store it."""
        definition = self.definition
        self.store_result(*self.carry(definition.heavy[-1], definition.results[0], index, total))

    def finish_anchor(self, index: Index, value: Expr) -> None:
        """As `finish`, but `value` is an element of the anchor's whole result and not of its reduction."""
        anchor = self.definition.heavy[-1]
        self.store_result(
            *self._through_epilogue(anchor, self.definition.results[0], index, self.unrounded(anchor), value)
        )

    def carry(self, first: int, last: int, index: Index, total: Expr) -> tuple[Index, Expr]:
        """Push one element of a reduction through the pointwise ops and permutations after it.

        `total` is the element at `index` of the reduction in the stage at `first`. Returns the index and the
        value of the element that it becomes in the stage at `last`.
        """
        core = self.unrounded(first)
        while not is_reduction(core):
            core = core.input_tensors[0].op
        return self._through_epilogue(first, last, index, core, total)

    def _through_epilogue(
        self, first: int, last: int, index: Index, tensor: TeTensor, value: Expr
    ) -> tuple[Index, Expr]:
        """As `carry`, given the `value` of any `tensor` within the stage at `first`."""
        for position, op, old, new in self.permutations(first, last):
            source = self.unrounded(position).input_tensors[0].op
            tensor, value = self.unrounded(position), self.evaluator({tensor: value}).element(source, index)
            index = permutations.destination(op, index, old, new)
        return index, self.evaluator({tensor: value}).element(self.tensors[last].te.op, index)

    def trace(self, first: int, last: int, index: Index) -> Index:
        """The inverse of `carry` for indices: the index at `first` of the element that ends up at `index`."""
        for _, op, old, new in reversed(list(self.permutations(first, last))):
            index = permutations.origin(op, index, old, new)
        return index

    def permutations(self, first: int, last: int) -> Iterator[tuple[int, Permutation, Shape, Shape]]:
        """The position, op, input shape and result shape of each permutation between two stages."""
        for position in self.definition.permutations_between(first, last):
            stage = self.definition.stage_at(position)
            assert stage is not None and permutations.is_permutation(stage.op)
            yield position, stage.op, self.definition.shape_at(stage.sources[0]), stage.shape

    def unrounded(self, position: int) -> TeTensor:
        """A stage's tensor, before any rounding to its format."""
        stage, tensor = self.definition.stage_at(position), self.tensors[position].te.op
        return tensor.input_tensors[0].op if stage and stage.rounding else tensor

    def store_result(self, index: Index, value: Expr) -> None:
        """Store an element of the first result. Everything that `finish` stores passes through here."""
        self.output.store(index, value)

    def shared(self, count: Size, name: str, dtype: str = "float32") -> Buffer:
        """Scratch that one parallel loop writes and later ones read. Ask for it outside any loop."""
        self.shared_scratch.append(line_bytes(count, dtype))
        return loops.allocate(count, name, dtype, scope="global")

    def finished(self, body: Any) -> Any:
        """A hook for the target's last rewrites of the whole function body."""
        return body


def _always(value: Expr) -> Callable[[Index], Expr]:
    return lambda _: value


def write_kernel(
    kind: type[BaseKernel], definition: Definition, machine: Machine, schedule: Schedule
) -> KernelCode:
    """Run a schedule's `emit` on a new builder of the class `kind`, and return the finished PrimFunc."""
    uses = Counter(source for stage in definition.stages for source in stage.sources)
    inputs = [n for n in range(len(definition.inputs)) if n not in schedule.packing or uses[n] > 1]

    def stored(position: int, ops: Sequence[Op]) -> Storage:
        shape, dtype = definition.inputs[position].shape, definition.inputs[position].dtype
        for op in ops:
            shape, dtype = op.shape(shape), op.dtype(dtype)
        return Storage.dense(shape, dtype, dtype)

    packed = {position: stored(position, ops) for position, ops in schedule.packing.items()}
    tables = {name: stored(*table) for name, table in schedule.tables.items()}
    with tensors.size_variables() as sizes, IRBuilder() as builder, T.prim_func(s_tir=True, is_private=True):
        kernel = kind(definition, machine, inputs, packed, tables)
        schedule.emit(kernel)
    written = [result in kernel.operands for result in kernel.results[1:]]
    assert all(written), f"the schedule {schedule.description!r} writes only the first of several results"
    built = builder.get()
    count = len(built.params) - len(definition.outputs)
    reads, outputs = list(built.params)[:count], list(built.params)[count:]
    # Relax's passes expect a root block.
    root = s_tir.SBlock([], [], [], "root", kernel.finished(built.body))
    function = tirx.PrimFunc(
        [*reads, *sizes.values(), *outputs], s_tir.SBlockRealize([], True, root), attrs=built.attrs
    )
    needs = tuple(kernel.shared_scratch), kernel.worker_scratch, tuple(kernel.launches)
    return KernelCode(function, schedule, tuple(inputs), tuple(sizes), *needs)
