"""Each *phase*, or dispatch, of a scheduled kernel as a device function that TVM can print as Metal.

TVM's runtime binds buffers at offset 0, so a function takes each tensor as a buffer and a byte offset.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from tilery.dsl.symbolic.tensors import Expr, dtype_of
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.gpu.kernel import QUAD
from tilery.schedules.gpu.limits import MAX_OPEN_SIZE
from tilery.schedules.gpu.scalars import Ranged, Scalars, cast, constant

VECTORS = {"float32": "float4", "float16": "half4", "uint16": "ushort4", "uint8": "uchar4", "int8": "char4"}
"""The types of which four load at once, and Metal's names for those."""


@dataclass(frozen=True)
class DeviceFunction:
    """One dispatch's function. It takes the buffers, their offsets, the sizes, and perhaps infinity's bits.

    Attributes:
        buffers: Positions among the kernel's arguments: its inputs, sizes, output and scratch.
        written: Those of them that it stores to.
        sizes: The positions of the open sizes that it takes.
    """

    function: Any
    buffers: tuple[int, ...]
    written: frozenset[int]
    sizes: tuple[int, ...]
    wants_infinity: bool


def phases_of(source: KernelCode, in_place: frozenset[int]) -> Iterator[DeviceFunction]:
    """The function for each dispatch.

    `in_place` are the inputs that are the output's bytes. They share its pointer, so that no two arguments
    alias.
    """
    function = source.function
    statements = loops.statements_of(function.body.block.body)
    flat = (statement.buffer for statement in statements if isinstance(statement, tirx.DeclBuffer))
    scratch = [statement.buffer for statement in statements if isinstance(statement, tirx.AllocBuffer)]
    arguments = [*(next(flat) if tirx.is_buffer_var(given) else given for given in function.params), *scratch]
    output = len(function.params) - 1
    positions = {argument: output if n in in_place else n for n, argument in enumerate(arguments)}
    for loop in statements:
        if isinstance(loop, tirx.For):
            yield _Translator(positions).phase(loop)


@dataclass
class _Quad:
    """A loop over four lanes, which is unrolled around vector loads and stores."""

    variable: Expr
    lane: int = 0
    inner: set[Expr] = field(default_factory=set)
    loaded: dict[Expr, Expr] = field(default_factory=dict)
    stored: dict[Any, list[Expr]] = field(default_factory=dict)

    def is_aligned(self, index: Expr) -> bool:
        """Whether the lanes' elements lie side by side, from a multiple of four on."""
        found = self._stride_and_alignment(index)
        return found is not None and found[0] == 1 and found[1] % QUAD == 0

    def _stride_and_alignment(self, e: Expr) -> tuple[int, int] | None:
        """An index's stride from lane to lane, and a divisor of its value in lane 0.

        None if they are unknown.
        """
        if isinstance(e, tirx.IntImm):
            return 0, abs(int(e.value))
        if isinstance(e, tirx.Var):
            return (1, 0) if e.same_as(self.variable) else None if e in self.inner else (0, 1)
        if (
            not hasattr(e, "b")
            or (a := self._stride_and_alignment(e.a)) is None
            or (b := self._stride_and_alignment(e.b)) is None
        ):
            return None
        if isinstance(e, tirx.Add | tirx.Sub):
            return a[0] + b[0] if isinstance(e, tirx.Add) else a[0] - b[0], math.gcd(a[1], b[1])
        return None if a[0] or b[0] else (0, a[1] * b[1] if isinstance(e, tirx.Mul) else 1)


class _Translator(Scalars):
    """Rewrites one dispatch for Metal: indices are narrowed, and vector loops unrolled."""

    def __init__(self, positions: Mapping[Expr, int]) -> None:
        self._positions = positions
        self._values: dict[Expr, Expr | Ranged] = {}
        self._local: dict[Expr, Expr] = {}
        self._device: dict[int, Expr] = {}
        self._sizes: dict[int, Expr] = {}
        self._written: set[int] = set()
        self._infinity: list[Expr] = []
        self._shared: list[Any] = []
        self._emitted: list[Any] = []
        self._quad: _Quad | None = None

    def phase(self, loop: Any) -> DeviceFunction:
        inner, threads = loop.body, int(loop.body.extent)
        groups = int(loop.extent) if isinstance(loop.extent, tirx.IntImm) else 2**31 // threads
        axes = [(inner, tirx.Var("thread", "int32"), threads), (loop, tirx.Var("group", "int32"), groups)]
        self._values |= {
            axis.loop_var: Ranged(variable, 0, max(count - 1, 0)) for axis, variable, count in axes
        }
        statements = self._block(inner.body)
        bases, offsets, declared = [], [], []
        for _, buffer in sorted(self._device.items()):
            pointer = loops.pointer_to(buffer.dtype)
            bases.append(tirx.Var(f"{buffer.name}_buffer", pointer))
            offsets.append(tirx.Var(f"{buffer.name}_offset", "int32"))
            start = tirx.call_intrin(pointer, "tirx.handle_add_byte_offset", bases[-1], offsets[-1])
            declared.append(tirx.DeclBuffer(buffer, data=start))
        body = loops.sequence_of([*self._shared, *declared, *statements])
        for axis, variable, count in axes:
            bound = tirx.IterVar(
                (0, count), variable, tirx.IterVar.ThreadIndex, axis.thread_binding.thread_tag
            )
            body = tirx.AttrStmt(bound, "thread_extent", count, body)
        sizes = [variable for _, variable in sorted(self._sizes.items())]
        return DeviceFunction(
            tirx.PrimFunc([*bases, *offsets, *sizes, *self._infinity], body),
            tuple(sorted(self._device)),
            frozenset(self._written),
            tuple(sorted(self._sizes)),
            bool(self._infinity),
        )

    def variable(self, variable: Expr) -> Expr | Ranged:
        if variable not in self._values:
            size = self._sizes[self._positions[variable]] = tirx.Var(variable.name, "int32")
            self._values[variable] = Ranged(size, 0, MAX_OPEN_SIZE)
        return self._values[variable]

    def infinity_bits(self) -> Expr:
        self._infinity = self._infinity or [tirx.Var("infinity", "int32")]
        return self._infinity[0]

    def _buffer(self, buffer: Expr) -> Expr:
        if buffer in self._local:
            return self._local[buffer]
        position = self._positions[buffer]
        if position not in self._device:
            name = buffer.name.removesuffix("_flat")
            self._device[position] = tirx.decl_buffer((1,), str(buffer.dtype), name, layout=None)
        return self._device[position]

    def _vector(self, buffer: Expr, index: Expr) -> _Quad | None:
        """The present quad, if it accesses `buffer` with one instruction."""
        is_wide = buffer not in self._local and str(buffer.dtype) in VECTORS
        return self._quad if self._quad and is_wide and self._quad.is_aligned(index) else None

    def _lanes(self, quad: _Quad, index: Expr) -> Expr:
        self._values[quad.variable] = constant(0)
        start = self.address(index)
        self._values[quad.variable] = constant(quad.lane)
        return tirx.Ramp(start, 1, QUAD)

    def _bound(self, value: Expr, name: str, is_data: bool = False) -> Expr:
        if isinstance(value, tirx.Var | tirx.IntImm | tirx.FloatImm):
            return value
        variable = tirx.Var(name, value.ty)
        if is_data:  # TVM would substitute it into each use, in exponential time. This prints as brackets.
            value = tirx.call_extern(value.ty, "", value)
        self._emitted.append(tirx.Bind(variable, value))
        return variable

    def load(self, load: Expr) -> Expr:
        buffer, (index,) = self._buffer(load.source), load.indices
        quad = self._vector(load.source, index)
        if quad is None:
            return tirx.BufferLoad(buffer, [self.address(index)])
        if load not in quad.loaded:
            quad.loaded[load] = self._bound(tirx.BufferLoad(buffer, [self._lanes(quad, index)]), "quad")
        return tirx.Shuffle([quad.loaded[load]], [quad.lane])

    def call(self, e: Expr) -> Expr:
        name = e.op.name.rpartition(".")[2]
        if name == "buffer_data":
            return self._buffer(e.args[0]).data
        if name == "address_of":
            return tirx.address_of(self.load(e.args[0]))
        quad = self._quad
        if name == "if_then_else":  # its loads may be out of bounds, and cannot move ahead of it
            self._quad = None
        translated, self._quad = super().call(e), quad
        return translated

    def _block(self, body: Any) -> list[Any]:
        outer, self._emitted = self._emitted, []
        self._emit(body)
        inner, self._emitted = self._emitted, outer
        return inner

    def _emit(self, body: Any) -> None:
        for s in loops.statements_of(body):
            if isinstance(s, tirx.Bind):
                self._bind(s.var, s.value)
            elif isinstance(s, tirx.AllocBuffer):
                shape, scope = (int(s.buffer.shape[0]),), s.buffer.scope()
                new = tirx.decl_buffer(shape, str(s.buffer.dtype), s.buffer.name, scope=scope, layout=None)
                self._local[s.buffer] = new
                (self._shared if scope == "shared" else self._emitted).append(tirx.AllocBuffer(new))
            elif isinstance(s, tirx.BufferStore):
                self._store(s)
            elif isinstance(s, tirx.For):
                self._loop(s)
            elif isinstance(s, tirx.IfThenElse):
                assert self._quad is None
                condition = self.value(s.condition)
                then = loops.sequence_of(self._block(s.then_case))
                otherwise = None if s.else_case is None else loops.sequence_of(self._block(s.else_case))
                self._emitted.append(tirx.IfThenElse(condition, then, otherwise))
            elif not isinstance(s.value, tirx.IntImm):
                self._emitted.append(tirx.Evaluate(self.call(s.value)))

    def _bind(self, variable: Expr, value: Expr) -> None:
        if self._quad:
            self._quad.inner.add(variable)
        is_data = not loops.is_index(variable)
        if dtype_of(value) == "int64":
            found = self.integer(value)
            self._values[variable] = Ranged(
                self._bound(found.expr, variable.name, is_data), found.low, found.high
            )
        else:
            self._values[variable] = self._bound(self.value(value), variable.name, is_data)

    def _store(self, store: Any) -> None:
        buffer = self._buffer(store.buffer)
        (index,) = store.indices
        value = self.value(store.value)
        if store.buffer not in self._local:
            self._written.add(self._positions[store.buffer])
        quad = self._vector(store.buffer, index)
        if quad is None:
            self._emitted.append(tirx.BufferStore(buffer, value, [self.address(index)]))
            return
        values = quad.stored.setdefault(store, [])
        values.append(self._bound(value, "v"))
        if len(values) == QUAD:
            whole = tirx.Shuffle(values, list(range(QUAD)))
            self._emitted.append(tirx.BufferStore(buffer, whole, [self._lanes(quad, index)]))

    def _loop(self, loop: Any) -> None:
        extent = self.integer(loop.extent)
        if (loop.kind == tirx.ForKind.SERIAL and extent.high != 1) or extent.low != extent.high:
            variable = tirx.Var(loop.loop_var.name, "int32" if extent.fits else "int64")
            self._values[loop.loop_var] = Ranged(variable, 0, extent.high - 1)
            count = self._bound(extent.expr, "count")
            zero = cast(tirx.const(0), dtype_of(variable))
            body = loops.sequence_of(self._block(loop.body))
            self._emitted.append(tirx.For(variable, zero, count, tirx.ForKind.SERIAL, body))
            return
        is_quad = loop.kind == tirx.ForKind.VECTORIZED and extent.high == QUAD
        quad = self._quad = _Quad(loop.loop_var) if is_quad else None
        for number in range(extent.high):
            self._values[loop.loop_var] = constant(number)
            if quad:
                quad.lane = number
            self._emit(loop.body)
        self._quad = None
