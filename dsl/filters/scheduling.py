"""A user's schedule for a custom kernel. Its function runs once, and only the trace that it leaves is kept.

The trace is always replayed on the function that the user saw, in which open sizes are still variables.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tilery.dsl.errors import ArgumentError, GraphError, TileryError, UnsupportedError
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.dims import Dim, Shape, Symbol
from tilery.dsl.symbolic.formulas import Formula, size_of
from tilery.dsl.symbolic.lazy_tvm import s_tir, te, tirx, tvm, tvm_ffi
from tilery.dsl.symbolic.tensors import Expr, Tensor

PRIMITIVES = frozenset(
    (
        *("GetSBlock", "GetLoops", "GetChildBlocks", "GetProducers", "GetConsumers", "GetOutputBlocks"),
        *("SampleCategorical", "SamplePerfectTile", "SamplePartitionedTile", "SampleComputeLocation"),
        *("Split", "Fuse", "Merge", "Reorder", "LoopPartition", "AddUnitLoop", "ReorderBlockIterVar"),
        *("Parallel", "Vectorize", "Unroll", "Annotate", "Unannotate", "Blockize", "SetScope"),
        *("ComputeAt", "ReverseComputeAt", "ComputeInline", "ReverseComputeInline"),
        *("CacheRead", "CacheWrite", "ReindexCacheRead", "ReindexCacheWrite", "ReIndex", "CacheInplace"),
        *("DecomposeReduction", "RFactor", "DecomposePadding", "PadEinsum", "FuseReductionEpilogue"),
        *("TransformLayout", "TransformBlockLayout"),
    )
)
"""As traces name them. Others are for GPUs, bring in outside code, skip TVM's checks, or fail on int64."""
UNROLL_LIMIT = "pragma_auto_unroll_max_step"
_ANNOTATIONS = UNROLL_LIMIT, "pragma_unroll_explicit"


class Staged(Protocol):
    """What a schedule needs of a custom kernel."""

    @property
    def inputs(self) -> tuple[tuple[Formula, ...], ...]: ...

    @property
    def dtypes(self) -> tuple[str, ...]: ...

    def blocks(self, finish: Callable[[Tensor], Tensor], *inputs: Tensor) -> Tensor: ...


def input_shapes(op: Staged, size: Callable[[int], Any]) -> list[Shape]:
    """With `size(n)` for the open size number `n`."""
    count = len({part for shape in op.inputs for part in shape if part[0] == "size"})
    sizes = [size(number) for number in range(count)]
    return [tuple(size_of(part, sizes) for part in shape) for shape in op.inputs]


def _function(op: Staged, names: Sequence[Sequence[str]]) -> Any:
    """A block for each stage. `names` has each one's name, followed by those of its loops."""
    shapes = input_shapes(op, lambda number: Dim.of(Symbol(f"size{number}")))
    remaining = iter(names)

    def named(stage: Tensor) -> Tensor:
        name, *loops = next(remaining)
        if not {source.op for source in stage.te.op.input_tensors} <= known:
            raise UnsupportedError(f"the stage {name!r} is too long for schedule=; split it into several")
        made = _renamed(stage.te.op, name, loops)
        known.add(made.op)
        return Tensor(made, stage.shape, stage.dtype)

    with tensors.size_variables():
        inputs = [tensors.placeholder(shape, op.dtypes[n], f"input{n}") for n, shape in enumerate(shapes)]
        known = {x.te.op for x in inputs}
        return te.create_prim_func([*(x.te for x in inputs), op.blocks(named, *inputs).te])


def _renamed(stage: Any, name: str, loops: Sequence[str]) -> Any:
    (body,) = stage.body
    old = [*stage.axis, *stage.reduce_axis]
    new = [
        tirx.IterVar(axis.dom, tirx.Var(loop, "int64"), axis.iter_type)
        for axis, loop in zip(old, loops, strict=True)
    ]
    variables = {a.var: b.var for a, b in zip(old, new, strict=True)}

    def moved(e: Expr) -> Expr:
        return tvm_ffi.structural_map(e, (tirx.Var, lambda v: variables.get(v, v)))

    rank = len(stage.axis)
    if isinstance(body, tirx.Reduce):
        body = tirx.Reduce(body.combiner, [moved(body.source[0])], new[rank:], body.condition, 0)
    else:
        body = moved(body)
    return tvm.get_global_func("te.ComputeOp")(name, "", {}, new[:rank], [body]).output(0)


@functools.cache
def _users_schedule() -> Any:
    class Schedule(s_tir.Schedule):  # type: ignore[misc]
        def parallel(self, loop: Any) -> None:
            """Threads meet only between outermost loops, so the loops around it become parallel too."""
            super().parallel(loop)
            nest = self.get_loops(self.get_child_blocks(loop)[0])
            for outer in itertools.takewhile(lambda each: not self.get(each).same_as(self.get(loop)), nest):
                if self.get(outer).kind == tirx.ForKind.SERIAL:
                    with contextlib.suppress(s_tir.ScheduleError):  # lowering says what is wrong
                        super().parallel(outer)

    return Schedule


def recorded(function: object, op: Staged, stages: Sequence[Any]) -> str:
    """What `function` does to the TE tensors `stages`, as JSON."""
    if not callable(function):
        raise ArgumentError(f"schedule must be a function of a tvm.s_tir.Schedule, and got {function!r}")
    names = [[str(t.op.name), *(str(a.var.name) for a in (*t.op.axis, *t.op.reduce_axis))] for t in stages]
    schedule = s_tir.Schedule(_function(op, names), seed=1)
    blocks = [schedule.get(b).name_hint for b in schedule.get_child_blocks(schedule.get_sblock("root"))]
    schedule = _users_schedule()(schedule.mod, seed=1)
    try:
        returned = function(schedule)
    except TileryError:
        raise
    except Exception as error:  # whatever the user's function, or TVM on its behalf, raises
        listed = ", ".join(map(repr, blocks))
        raise ArgumentError(f"the schedule failed ({_gist(error)}). Its blocks are {listed}") from error
    schedule = returned if isinstance(returned, s_tir.Schedule) else schedule
    data = {"names": names, "trace": schedule.trace.as_json()}
    text = json.dumps(data, default=lambda number: number.value, separators=(",", ":"))
    if not tvm_ffi.structural_equal(replayed(op, text).mod, schedule.mod):
        raise ArgumentError("the schedule must use only the methods of the Schedule that it is given")
    return text


def replayed(op: Staged, text: str) -> Any:
    """The `s_tir.Schedule` that `recorded` saw. The text may come from a file."""
    try:
        data = json.loads(text)
        for kind, _, attributes, _ in data["trace"][0]:
            _require_supported(kind, attributes)
        plain = _function(op, data["names"])
        schedule = s_tir.Schedule(plain, seed=1)
        s_tir.Trace.apply_json_to_schedule(data["trace"], schedule)
    except TileryError:
        raise
    except (RuntimeError, ValueError, TypeError, LookupError, StopIteration) as error:
        raise GraphError(f"its schedule cannot be replayed ({_gist(error)})") from error
    for old, new in zip(plain.params, schedule.mod["main"].params, strict=True):
        if len(old.shape) != len(new.shape) or not all(map(tensors.identical, old.shape, new.shape)):
            raise UnsupportedError(
                f"the schedule changes the layout of {old.name!r}, which is an input or the result. "
                "Transform a copy from cache_read or cache_write"
            )
    return schedule


def _require_supported(kind: str, attributes: Sequence[Any]) -> None:
    if kind not in PRIMITIVES:
        method = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower()
        raise UnsupportedError(f"a schedule cannot use {method}")
    if kind == "Annotate" and attributes[0] not in _ANNOTATIONS:
        raise UnsupportedError(f"a schedule can annotate with {UNROLL_LIMIT}, and not with {attributes[0]}")


def _gist(error: Exception) -> str:
    """TVM's message without the whole function, which it quotes first."""
    message = str(error).rpartition("Error message: ")[2].strip()
    primitive = re.search(r"schedule primitive '([\w-]+)'", str(error))
    return f"{primitive[1] if primitive else type(error).__name__}: {message[:600]}"
