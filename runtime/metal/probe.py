"""Finding out what a GPU can run, by running it. TVM's runtime does not tell a device's family."""

import contextlib
import weakref

import numpy as np

from tilery.dsl.errors import SessionError, ToolchainError, UnsupportedError
from tilery.runtime.metal import modules
from tilery.runtime.metal.device import Device, DeviceObject, DispatchList
from tilery.runtime.metal.driver import Binding, Dispatch

_THREADS = 64
_KERNEL = """\
struct probe_args_t { int offset[2]; };
kernel void probe(device float* whole [[ buffer(0) ]], constant probe_args_t& arg [[ buffer(1) ]],
                  uint group [[threadgroup_position_in_grid]], uint t [[thread_position_in_threadgroup]]) {
  threadgroup float tile[128];
  device float* values = whole + arg.offset[0] / 4;
  tile[t] = values[t];
  tile[t + 64] = values[t + 64];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  %s
}
"""
_REVERSE = "values[t] = tile[127 - t];\n  values[t + 64] = tile[63 - t];"
_SQUARE_AND_SHUFFLE = """\
simdgroup_float8x8 matrix, square = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  simdgroup_load(matrix, tile + t / 32 * 64, 8, 0, false);
  simdgroup_multiply_accumulate(square, matrix, matrix, square);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  simdgroup_store(square, tile + t / 32 * 64, 8, 0, false);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  values[t] = as_type<float>(simd_shuffle_xor(as_type<int>(tile[t]), (ushort)16));
  values[t + 64] = tile[t + 64];"""
"""Its result is right only if a SIMD group has 32 threads."""

_answers = weakref.WeakKeyDictionary[Device, bool]()


def _result(device: Device, body: str, values: np.ndarray) -> np.ndarray:
    """The values after the probe kernel has run on them with this body."""
    function = modules.Function(1, 1, modules.source_with([_KERNEL % body]).encode())
    module = DeviceObject(device, "load", modules.serialize({"probe": function}))
    memory = device.upload(values, "a probe")
    binding = Binding(memory.buffer.number, 0, memory.size, True)
    DispatchList(module, [Dispatch("probe", 1, _THREADS, (binding,), ())], memory).launch()
    return memory.read(memory.size).view(np.float32)


def _probe(device: Device) -> bool:
    values = np.arange(2 * _THREADS, dtype=np.float32)
    matrices = values.reshape(2, 8, 8).astype(np.int64)
    wanted = (matrices @ matrices).ravel()
    wanted[:_THREADS] = wanted[np.arange(_THREADS) ^ 16]
    with contextlib.suppress(SessionError, ToolchainError):  # a GPU without them may refuse the kernel
        if np.array_equal(_result(device, _SQUARE_AND_SHUFFLE, values), wanted):
            return True
    try:
        if np.array_equal(_result(device, _REVERSE, values), values[::-1]):
            return False
        problem = "its result is wrong"
    except SessionError as error:
        problem = str(error)
    raise UnsupportedError(f"the Metal device cannot compile and run even a simple kernel: {problem}")


def has_simd_groups(device: Device) -> bool:
    """Whether it has SIMD-group matrices and shuffles, 32 threads wide. It is asked only once."""
    if device not in _answers:
        _answers[device] = _probe(device)
    return _answers[device]
