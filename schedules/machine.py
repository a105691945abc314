"""What the schedules need to know about any target."""

import abc
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tilery.dsl.operation import Op
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.lazy_tvm import tvm

KIB = 1024
FLOAT_BYTES = 4
USUAL_CACHE_BYTES = 512 * KIB
"""The L2 cache of one core that is assumed when the real size is unknown."""


def everywhere(graph: Any, tensor: Any) -> bool:
    return True


@dataclass(frozen=True)
class OptionalClaim:
    """A claim that may or may not pay, so that tuning decides it site by site.

    Attributes:
        name: Part of the records' keys.
        default: One of the `producers` or `readers`, or `avoids_copy`.
        eager: The same, wherever a rule can take the region.
    """

    name: str
    default: Callable[..., Any]
    eager: Callable[..., Any]


@dataclass(frozen=True)
class Claims:
    """What a target's rules can compute in one kernel, beyond a heavy op with its prologue and epilogue.

    Attributes:
        producers: Each takes the typed graph and a heavy tensor. It returns the tensors before that one which
            its kernel should compute too, or none.
        readers: Predicates of a producer, its shape and a heavy op that reads it. If one holds, the
            reader becomes a second result of the producer's kernel.
        permutations: Whether an epilogue may reshape and transpose.
        avoids_copy: A predicate of the typed graph and a slice, transposition or concatenation whose
            neighbours could read or write its layout themselves. If it fails, a kernel copies instead.
        planar: Predicates of the typed graph and a spatial op's tensor. If one holds, that op is faster from
            NCHW to NCHW than between two transpositions.
        coded_weights: Whether a layer reads a quantized weight as codes even if its input is not quantized.
        joins: Predicates of the typed graph and the members of two neighbouring regions, of which the second
            alone reads the first. If one holds, they become one kernel.
    """

    producers: tuple[Callable[[Any, Any], Sequence[Any]], ...] = ()
    readers: tuple[Callable[[Op, Shape, Op], bool], ...] = ()
    permutations: bool = False
    avoids_copy: Callable[[Any, Any], bool] = everywhere
    optional: tuple[OptionalClaim, ...] = ()
    planar: tuple[Callable[[Any, Any], bool], ...] = ()
    coded_weights: bool = False
    joins: tuple[Callable[[Any, Any, Any], bool], ...] = ()


@dataclass(frozen=True)
class Machine(abc.ABC):
    """A processor to compile for: its sizes, its capabilities, and the rules that schedule its kernels.

    Each backend has one subclass, which says what the sizes mean to it. Definitions, schedules and kernels
    are typed as `Any` here, since their modules import this one.

    Attributes:
        target: TVM's target, as JSON.
        threads: How many to plan for.
        rules: By name, in order. Each takes a `Definition`, the machine and `Knobs`, and returns a
            `Schedule` or raises `Declined`. The last, "generic", takes every kernel.
        last_resorts: The rules that take time to ask, and so are asked only if all before them decline.
        kernel_writer: The subclass of `BaseKernel` that its schedules emit into.
        claims: The larger regions that its rules take.
        precisions: The values of `precision=` that it takes.
        reads_host_memory: Whether kernels can use the caller's arrays where they are.
        allows_aliasing: Whether a kernel may write its result over one of its inputs.
        vectorizes_loops: Whether its compiler turns a plain innermost loop into vector instructions.
        follows_data: Whether data may decide a size, or which steps run.
        counts_turns: Whether, even without that, it runs loops whose turns follow from shapes.
        lacks: The encodings that it cannot store.
        processor: What people call it.
        language: The language that its kernels are translated to, unless they go straight to machine code.
    """

    target: str
    lanes: int
    registers: int
    cache_bytes: int = USUAL_CACHE_BYTES
    threads: int = 1

    rules: ClassVar[Mapping[str, Callable[..., Any]]]
    last_resorts: ClassVar[tuple[str, ...]] = ()
    kernel_writer: ClassVar[type[Any]]
    claims: ClassVar[Claims] = Claims()
    precisions: ClassVar[tuple[str, ...]] = ("float32", "strict")
    reads_host_memory: ClassVar[bool] = True
    allows_aliasing: ClassVar[bool] = True
    vectorizes_loops: ClassVar[bool] = True
    follows_data: ClassVar[bool] = False
    counts_turns: ClassVar[bool] = False
    lacks: ClassVar[tuple[str, ...]] = ()
    processor: ClassVar[str] = "CPU"
    language: ClassVar[str | None] = None

    def preparer(self) -> "Machine":
        """The CPU that the kernels of `prepare`, which fold and pack the weights, are scheduled for."""
        return self

    @abc.abstractmethod
    def listing(self, code: Any, updated: frozenset[int]) -> str:
        """A kernel's final code, for people to read. `updated` are the inputs that it updates in place."""

    @abc.abstractmethod
    def foreign_phase(self, statement: Any) -> tuple[list[Any], Any]:
        """A TIR statement from a user's pass as the allocations and the loop of one phase of a kernel."""

    def can_trace(self, definition: Any) -> bool:
        """Whether MetaSchedule can search for this kernel's schedule, which it records as a trace."""
        return False

    def propose_trace(self, definition: Any, parent: Any, seen: Any, seed: int) -> Any:
        """A `Choice` with a trace that is not in `seen`, near `parent` if that is one. Or else None."""
        return None

    def replay_trace(self, definition: Any, choice: Any) -> Any:
        """The `Schedule` of the trace in `choice`. None if there is none, or if it does not apply."""
        return None

    def portable_fields(self) -> dict[str, Any]:
        """The arguments from which another computer can make this machine."""
        return dict(vars(self))

    @property
    def is_emulated(self) -> bool:
        """Whether its kernels run in an emulator, whose times mean nothing."""
        return False

    @property
    def target_name(self) -> str:
        """The `target=` that selects its backend."""
        return str(json.loads(self.target)["kind"])

    @property
    def tvm_target(self) -> Any:
        return tvm.target.Target(json.loads(self.target))

    @property
    @abc.abstractmethod
    def architecture(self) -> str: ...

    @property
    def code_type(self) -> str:
        """The type in which its 8-bit instruction takes activations."""
        return "int8" if self.architecture == "aarch64" else "uint8"

    def features(self) -> set[str]:
        """Those beyond the architecture's baseline that its kernels may use."""
        return set()

    def outgrows_cache(self, weight_bytes: int) -> bool:
        """Whether weights leave too little of the cache for the rest, and so come from memory."""
        return weight_bytes > self.cache_bytes // 2


def architecture_of(triple: str) -> str:
    name = triple.split("-")[0].lower()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)
