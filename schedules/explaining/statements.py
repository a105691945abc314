"""What can be read off a kernel's TIR statements: trip counts, bodies, lanes and buffers' names."""

from collections.abc import Iterator, Mapping
from typing import Any

import tvm
from tvm import s_tir, tirx

from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Dim, Symbol
from tilery.schedules.common.foreign import find_all, substituted
from tilery.schedules.common.kernel import KernelCode

MOST_NAMES = 4


class TripCounts:
    """The trip count of each loop at some sizes. A block that is cut short at an edge counts as whole."""

    def __init__(self, code: KernelCode, sizes: Mapping[Symbol, int]) -> None:
        variables = (p for p in code.function.params if not tirx.is_buffer_var(p))
        values = (tirx.const(dims.evaluate(Dim.of(symbol), sizes), "int64") for symbol in code.symbols)
        self._values = {variable.id_: value for variable, value in zip(variables, values, strict=True)}
        self._analyzer = tvm.sym.Analyzer()
        binds = find_all(code.function.body, tirx.Bind)
        self._bound = {
            bind.var.id_: bind.value for bind in binds if str(getattr(bind.var.ty, "dtype", "")) == "int64"
        }
        self._loops = {loop.loop_var.id_ for loop in find_all(code.function.body, tirx.For)}

    def _first(self, e: Any) -> Any:
        """An expression's value in the first iteration of every loop."""
        for variable in find_all(e, tirx.Var):
            if variable.id_ in self._loops:
                self._values[variable.id_] = tirx.const(0, str(variable.ty.dtype))
            elif variable.id_ in self._bound:
                self._values[variable.id_] = self._first(self._bound.pop(variable.id_))
        return self._analyzer.simplify(substituted(e, self._values))

    def __call__(self, loop: Any) -> int | None:
        extent = self._first(loop.extent)
        return max(int(extent), 0) if isinstance(extent, tirx.IntImm) else None


def bodies_of(statement: Any) -> list[Any]:
    if isinstance(statement, s_tir.SBlockRealize):
        return [statement.block.body]
    if isinstance(statement, tirx.IfThenElse):
        return [arm for arm in (statement.then_case, statement.else_case) if arm is not None]
    return [statement.body] if isinstance(statement, tirx.For | tirx.While | tirx.AttrStmt) else []


def names_of(buffers: Iterator[Any]) -> str:
    names = list(dict.fromkeys(str(buffer.name).removesuffix("_flat") for buffer in buffers))
    return ", ".join(names[:MOST_NAMES] + ["…"] * (len(names) > MOST_NAMES))


def lanes_of(value: Any) -> int:
    return int(value.ty.dtype.lanes)
