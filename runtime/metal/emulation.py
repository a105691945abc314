"""Running unchanged Metal source on the CPU, and catching what a GPU would get silently wrong.

Each dispatch runs twice, with groups and threads in opposite orders, and must give the same bytes.
"""

import ctypes
import functools
import mmap
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilery.dsl.errors import SessionError, UnsupportedError
from tilery.dsl.symbolic.lazy_tvm import tvm
from tilery.runtime.metal import modules
from tilery.runtime.metal.driver import Counts, Dispatch, Driver
from tilery.runtime.system import cache, native, toolchain

FOLDER = Path(__file__).with_name("emulator")
MAX_THREADS, STACK_BYTES = 1024, 2**15 + 2**10
"""Each thread is a fiber. Its stack's size is no power of two, so that frames do not share cache sets."""
LINE_BYTES, MATRIX_MULTIPLY_ADDS = 64, 8**3

_KERNEL_OPTIONS = (
    *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc"),
    *("-Xclang", "-cl-ext=+all,-cl_khr_fp64,-__opencl_c_fp64"),
    *("-Wno-unknown-attributes", "-Werror", f"-Wframe-larger-than={STACK_BYTES // 2}", "-fPIC"),
    # As on a GPU, the compiler may assume that no float is a NaN or infinite, and that no integer overflows.
    "-ffinite-math-only",
    # Each access must reach a hook as it was written, and not as a wider one or a call of memset.
    *("-O1", "-fno-vectorize", "-fno-slp-vectorize", "-fno-builtin-memset", "-fno-builtin-memcpy"),
    *("-fsanitize-coverage=func,trace-loads,trace-stores", "-fsanitize=local-bounds"),
    *("-fno-sanitize-trap=local-bounds", "-fsanitize-recover=local-bounds", "-fsanitize-minimal-runtime"),
)


class KernelFault(SessionError):
    """A kernel did what Metal leaves undefined."""


class _Launch(ctypes.Structure):
    """The struct `dispatch` of emulator/threads.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("entry", "buffers", "scalars", "extents", "stacks")),
        *((name, ctypes.c_uint64) for name in ("extent_count", "stack_bytes", "groups", "threads")),
        *((name, ctypes.c_uint64) for name in ("reversed", "traces", "bytes_read", "bytes_written")),
        *((name, ctypes.c_uint64) for name in ("matrix_products", "lines_fetched", "bytes_used")),
        ("fault", ctypes.c_char * 256),
    )


def build(functions: Mapping[str, modules.Function], architecture: str) -> bytes:
    """A library with `emulator_run`, and for each function an entry that takes its arguments as arrays."""
    parts = list(dict.fromkeys(function.code.decode() for function in functions.values()))
    for name, function in functions.items():
        arguments = [f"emulator_argument{{buffers[{number}]}}" for number in range(function.buffers)]
        if function.scalars:
            arguments.append(f"*(constant {name}_args_t *)scalars")
        parts.append(
            f'extern "C" void enter_{name}(const ulong *buffers, ulong scalars, uint group, uint lane) '
            f"{{ {name}({', '.join(arguments)}, group, lane); }}"
        )
    text = "\n".join(parts)
    target = toolchain.target_for(architecture, toolchain.host_platform()[1])
    options = [*_KERNEL_OPTIONS, f"-I{FOLDER}"]
    if architecture == "x86_64":  # whose baseline cannot convert float16
        options.append("-mf16c")

    def link() -> bytes:
        with cache.working_folder() as folder:
            (folder / "kernels.metal").write_text(text)
            toolchain.clang([*options, "-c", "kernels.metal", "-o", "kernels.o"], folder, target)
            (folder / "threads.o").write_bytes(_scheduler_object(target))
            return toolchain.link(["kernels.o", "threads.o", "-ldl"], folder, target)

    emulator = [path.read_text("utf-8") for path in sorted(FOLDER.iterdir())]
    return cache.remembered(
        "emulated", [toolchain.identity(), target, *_KERNEL_OPTIONS, text, *emulator], link
    )


def _scheduler_object(target: str) -> bytes:
    """The object file of threads.c. It is cached apart, since it compiles more slowly than most kernels."""

    def compile_once() -> bytes:
        with cache.working_folder() as folder:
            toolchain.cc(["-c", "-O2", "-g0", "-fPIC", source, "-o", "threads.o"], folder, target)
            return (folder / "threads.o").read_bytes()

    source = FOLDER / "threads.c"
    return cache.remembered(
        "threads", [toolchain.identity(), target, source.read_text("utf-8")], compile_once
    )


class EmulatedModule:
    """A replacement for TVM's Metal module, which is loaded from the same bytes."""

    _lock = threading.Lock()

    def __init__(self, serialized: bytes) -> None:
        form, self._functions = modules.parse(serialized)
        if form != "metal":
            raise UnsupportedError("the emulator runs Metal source, and not a compiled library")
        self._library = native.open_library(build(self._functions, toolchain.host_platform()[0]))
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint64)(self._address("emulator_run"))

    def _address(self, symbol: str) -> int:
        return native.symbol_address(self._library, symbol)

    def get_function(self, name: str) -> Callable[..., Counts]:
        return functools.partial(self._launch, name)

    def _launch(
        self, name: str, *arguments: Any, extents: Sequence[tuple[int, int, bool]], traces: bool = False
    ) -> Counts:
        """Run one dispatch, with the arguments that TVM's function takes.

        Args:
            extents: For each buffer, its first address, its end and whether it may be written.
            traces: Whether to measure the coalescing of loads, which takes longer.
        """
        function, (*given, groups, threads) = self._functions[name], arguments
        if len(given) != function.buffers + function.scalars or not 0 < threads <= MAX_THREADS:
            raise KernelFault(f"{name} was launched with {len(given)} arguments and {threads} threads")
        buffers = np.array([pointer.value for pointer in given[: function.buffers]], np.uint64)
        scalars = np.zeros((function.scalars, 2), np.int32)
        scalars[:, 0] = given[function.buffers :]
        table = np.array(extents, np.uint64)
        outputs = [native.bytes_at(start, end - start) for start, end, written in extents if written]
        before, results = [output.copy() for output in outputs], []
        with self._lock:
            for reverse in (False, True):
                for output, content in zip(outputs, before, strict=True):
                    output[:] = content
                arrays = [array.ctypes.data for array in (buffers, scalars, table, _stacks())]
                launch = _Launch(
                    self._address(f"enter_{name}"), *arrays, len(table), STACK_BYTES, groups, threads, reverse
                )
                launch.traces = traces and reverse
                self._run(ctypes.addressof(launch), function.scalars)
                if launch.fault:
                    raise KernelFault(f"the Metal function {name} is at fault: {launch.fault.decode()}")
                results.append([output.tobytes() for output in outputs])
        if results[0] != results[1]:
            raise KernelFault(
                f"the Metal function {name} is at fault: its result depends on the order of threads"
            )
        coalescing = launch.bytes_used / (launch.lines_fetched * LINE_BYTES) if launch.lines_fetched else None
        multiply_adds = launch.matrix_products * MATRIX_MULTIPLY_ADDS
        return Counts(launch.bytes_read, launch.bytes_written, multiply_adds, coalescing)


@functools.cache
def _stacks() -> np.ndarray:
    memory = mmap.mmap(-1, MAX_THREADS * STACK_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return np.frombuffer(memory, np.uint8)


class EmulatedDriver(Driver):
    """A driver whose device is the CPU.

    Attributes:
        bytes_read: What each function loaded from device memory when it last ran.
    """

    def __init__(self) -> None:
        super().__init__(tvm.cpu(), EmulatedModule)
        self.bytes_read: dict[str, int] = {}

    def allocate(self, size: int) -> int:
        """A buffer full of NaN, so that a read of what was never written shows."""
        buffer = super().allocate(size)
        native.bytes_at(self._held[buffer].data_ptr(), size)[:] = 0xFF
        return buffer

    def count(self, module: int, dispatches: Sequence[Dispatch]) -> list[Counts]:
        """Run the dispatches, and tell what each did."""
        counts = []
        for dispatch in dispatches:
            function = self._held[module](dispatch.function)
            traced = functools.partial(function, extents=self._extents(dispatch), traces=True)
            counts.append(super()._bound_call(traced, dispatch)())
        return counts

    def _extents(self, dispatch: Dispatch) -> list[tuple[int, int, bool]]:
        extents = []
        for binding in dispatch.bindings:
            start = self._view(binding.buffer, 0, binding.offset + binding.size).data_ptr() + binding.offset
            extents.append((start, start + binding.size, binding.written))
        return extents

    def _bound_call(self, function: Callable[..., Any], dispatch: Dispatch) -> Callable[[], Any]:
        extents = self._extents(dispatch)

        def counted(*arguments: Any) -> None:
            self.bytes_read[dispatch.function] = function(*arguments, extents=extents).bytes_read

        return super()._bound_call(counted, dispatch)
