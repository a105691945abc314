"""Metal source, and the serialized form in which TVM's runtime loads it. Writing that needs no compiler."""

import io
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

PRELUDE = """\
#include <metal_stdlib>
using namespace metal;

#ifndef TILERY_PRELUDE
#define TILERY_PRELUDE
// Under fast-math the compiler assumes that no float is a NaN, and may drop any test for one that it
// recognizes. So these test the bits, against those of infinity, which come as an argument of the kernel.
// The mask is made of them too: a constant one would be dropped for a square, whose NaN may have a sign.
inline bool tilery_isnan(float x, int infinity) {
  return (as_type<int>(x) & (infinity | 0x7fffff)) > infinity;
}
inline bool tilery_ordered(float a, float b, int infinity) {
  return !tilery_isnan(a, infinity) && !tilery_isnan(b, infinity);
}
inline bool tilery_less(float a, float b, int infinity) { return tilery_ordered(a, b, infinity) && a < b; }
inline bool tilery_equal(float a, float b, int infinity) { return tilery_ordered(a, b, infinity) && a == b; }
inline bool tilery_less_equal(float a, float b, int infinity) {
  return tilery_ordered(a, b, infinity) && a <= b;
}
// It is x, and the compiler cannot tell.
inline float tilery_opaque(float x, int infinity) {
  return as_type<float>(as_type<int>(x) ^ infinity ^ 0x7f800000);
}
inline float tilery_nan(int infinity) { return as_type<float>(infinity | 0x400000); }

// Unlike Metal's own, these give b if either is a NaN, as the filters' definitions expect.
inline float tilery_min(float a, float b, int infinity) { return tilery_less(a, b, infinity) ? a : b; }
inline float tilery_max(float a, float b, int infinity) { return tilery_less(b, a, infinity) ? a : b; }

// Only unsigned integers are defined to wrap around.
inline int tilery_add(int a, int b) { return (int)((uint)a + (uint)b); }
inline int tilery_subtract(int a, int b) { return (int)((uint)a - (uint)b); }
inline int tilery_multiply(int a, int b) { return (int)((uint)a * (uint)b); }
inline long tilery_add(long a, long b) { return (long)((ulong)a + (ulong)b); }
inline long tilery_subtract(long a, long b) { return (long)((ulong)a - (ulong)b); }
inline long tilery_multiply(long a, long b) { return (long)((ulong)a * (ulong)b); }

inline float tilery_sigmoid(float x, int infinity) {
  return tilery_isnan(x, infinity) ? x : 1.0f / (1.0f + precise::exp(-max(x, -87.0f)));
}

// Near zero its series, and beyond that formula 7.1.26 of Abramowitz and Stegun.
inline float tilery_erf(float x, int infinity) {
  if (tilery_isnan(x, infinity)) return x;
  float a = min(fabs(x), 9.0f), s = a * a, t = 1.0f / (1.0f + 0.3275911f * a);
  float series = 1.0f - s * (1.0f / 3 - s * (0.1f - s * (1.0f / 42 - s * (1.0f / 216 - s / 1320))));
  float tail = 0.2548296f + t * (-0.28449674f + t * (1.4214137f + t * (-1.4531520f + t * 1.0614054f)));
  float y = a < 0.5f ? 1.1283792f * a * series : 1.0f - t * tail * precise::exp(-s);
  return x < 0.0f ? -y : y;
}

// Near zero the sum would round x away.
inline float tilery_log1p(float x, int infinity) {
  bool is_small = tilery_less(fabs(x), 0.01f, infinity);
  return is_small ? x * (1.0f - x * (0.5f - x * (1.0f / 3))) : precise::log(1.0f + x);
}
// Scaled by the larger side, so that no square overflows. An infinite side wins even over a NaN.
inline float tilery_hypot(float a, float b, int infinity) {
  if (as_type<int>(fabs(a)) == infinity || as_type<int>(fabs(b)) == infinity) return as_type<float>(infinity);
  if (!tilery_ordered(a, b, infinity)) return tilery_nan(infinity);
  float large = max(fabs(a), fabs(b)), ratio = large == 0.0f ? 0.0f : min(fabs(a), fabs(b)) / large;
  return large * precise::sqrt(1.0f + ratio * ratio);
}
// Metal's own has no answer for a negative base under fast-math.
inline float tilery_pow(float x, float y, int infinity) {
  if (tilery_equal(y, 0.0f, infinity) || tilery_equal(x, 1.0f, infinity)) return 1.0f;
  if (!tilery_ordered(x, y, infinity)) return tilery_nan(infinity);
  if (x == 0.0f) return y > 0.0f ? 0.0f : as_type<float>(infinity);
  float size = pow(fabs(x), y);
  if (x > 0.0f || as_type<int>(fabs(y)) == infinity) return size;
  if (y != rint(y)) return as_type<int>(fabs(x)) == infinity ? size : tilery_nan(infinity);
  return fmod(y, 2.0f) != 0.0f ? -size : size;
}
#endif
"""

_HANDLE, _INT32 = struct.pack("<BBH", 3, 64, 1), struct.pack("<BBH", 0, 32, 1)
"""DLPack's data types: a code, the bits and the lanes."""
_LAUNCH_TAGS = b"blockIdx.x", b"threadIdx.x"


@dataclass(frozen=True)
class Function:
    """A kernel function. It takes buffers, and then one struct of 32-bit integers that lie 8 bytes apart."""

    buffers: int
    scalars: int
    code: bytes
    """Source that defines it, or a compiled library that holds it."""


def source_with(texts: Iterable[str]) -> str:
    return "\n".join([PRELUDE, *texts])


def _vector(parts: Iterable[bytes]) -> bytes:
    listed = list(parts)
    return struct.pack("<Q", len(listed)) + b"".join(listed)


def _string(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content


def serialize(functions: Mapping[str, Function], compiled: bool = False) -> bytes:
    """The bytes that TVM's Metal runtime loads as a module: its form, the signatures, and then the code."""

    def signature(name: str, function: Function) -> bytes:
        types = _vector([_HANDLE] * function.buffers + [_INT32] * function.scalars)
        untagged = _vector([bytes(4)] * (function.buffers + function.scalars))
        return _string(name.encode()) * 2 + types + _vector(map(_string, _LAUNCH_TAGS)) + untagged

    return (
        _string(b"metallib" if compiled else b"metal")
        + _vector(signature(name, function) for name, function in functions.items())
        + _vector(_string(name.encode()) + _string(function.code) for name, function in functions.items())
    )


def parse(serialized: bytes) -> tuple[str, dict[str, Function]]:
    """The form, "metal" or "metallib", and the functions."""
    stream = io.BytesIO(serialized)

    def count() -> int:
        return int.from_bytes(stream.read(8), "little")

    def string() -> bytes:
        return stream.read(count())

    form, types = string().decode(), {}
    for _ in range(count()):
        name, _ = string(), string()
        types[name] = [stream.read(4) for _ in range(count())]
        if tuple(string() for _ in range(count())) != _LAUNCH_TAGS:
            raise ValueError("only grids of one dimension are read")
        stream.read(4 * count())
    codes = {string(): string() for _ in range(count())}
    return form, {n.decode(): Function(t.count(_HANDLE), t.count(_INT32), codes[n]) for n, t in types.items()}
