"""The instruction sets' microkernels, and the choice of one for a product."""

import functools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tvm import tirx

from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.arithmetic import Arithmetic
from tilery.schedules.common import loops
from tilery.schedules.common.packing import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, UINT8
from tilery.schedules.cpu.microkernel import FLOAT_ISSUE_WIDTH, Microkernel, Operands
from tilery.schedules.machine import Machine

Offer = Callable[[Machine], Microkernel | None]
"""A function that gives one instruction's microkernel, or None for a machine that lacks the instruction."""


def _multiply_add(x: Expr, w: Expr, sums: Expr) -> Expr:
    return x * w + sums


def _dot(intrinsic: str, x: Expr, w: Expr, sums: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(str(sums.ty.dtype), intrinsic, sums, x, w)


def _pairs_then_add(intrinsic: str, x: Expr, w: Expr, sums: Expr) -> Expr:
    return sums + tirx.call_llvm_pure_intrin(str(sums.ty.dtype), intrinsic, x, w)


def _bytes_in_pairs(intrinsic: str, words: Microkernel, x: Expr, w: Expr, sums: Expr) -> Expr:
    """Pairs of products in int16, and then pairs of those in int32, by the instruction of `words`."""
    pairs = tirx.call_llvm_pure_intrin(f"int16x{2 * words.lanes}", intrinsic, x, w)
    return words.multiply_add(pairs, tirx.Broadcast(tirx.const(1, "int16"), 2 * words.lanes), sums)


def _widening_halves(x: Expr, w: Expr, sums: Expr) -> Expr:
    """A float16 multiply-add into float32, as Arm's `fmlal` and `fmlal2`.

    The first takes the low halves of its vectors and the second the high ones, so pairs are split first.
    """
    x, w = (tirx.Shuffle([pairs], [0, 2, 4, 6, 1, 3, 5, 7]) for pairs in (x, w))
    return _dot("llvm.aarch64.neon.fmlal2", x, w, loops.bind(_dot("llvm.aarch64.neon.fmlal", x, w, sums)))


def _imported_dot(x: Expr, w: Expr, sums: Expr) -> Expr:
    return tirx.call_pure_extern(str(sums.ty.dtype), "dot_bfloat16", sums, x, w)


def _bfloat16_module(intrinsic: str, lanes: int) -> str:
    """LLVM IR that wraps a bfloat16 dot product, since TVM would widen every bfloat16 expression."""
    sums, bits, pairs = f"<{lanes} x float>", f"<{2 * lanes} x i16>", f"<{2 * lanes} x bfloat>"
    return f"""
declare {sums} @{intrinsic}({sums}, {pairs}, {pairs})
define {sums} @dot_bfloat16({sums} %sums, {bits} %x, {bits} %w) alwaysinline {{
  %a = bitcast {bits} %x to {pairs}
  %b = bitcast {bits} %w to {pairs}
  %result = call {sums} @{intrinsic}({sums} %sums, {pairs} %a, {pairs} %b)
  ret {sums} %result
}}"""


@functools.cache
def float32(machine: Machine) -> Microkernel:
    """The multiply-add that every CPU has. LLVM fuses it where the target can."""
    return Microkernel(
        inputs=FLOAT32,
        weights=FLOAT32,
        sum_type="float32",
        depth=1,
        lanes=machine.lanes,
        registers=machine.registers,
        issue_width=FLOAT_ISSUE_WIDTH,
        latency=4,
        multiply_add=_multiply_add,
    )


@functools.cache
def bfloat16(machine: Machine) -> Microkernel | None:
    """`vdpbf16ps`, or Arm's `bfdot`."""
    intrinsics = {
        "avx512bf16": "llvm.x86.avx512bf16.dpbf16ps.512",
        "bf16": "llvm.aarch64.neon.bfdot.v4f32.v8bf16",
    }
    for feature in intrinsics.keys() & machine.features():
        return replace(
            float32(machine),
            inputs=BFLOAT16,
            weights=BFLOAT16,
            depth=2,
            latency=6,
            multiply_add=_imported_dot,
            module=_bfloat16_module(intrinsics[feature], machine.lanes),
        )
    return None


def _has_vnni(machine: Machine) -> bool:
    return ("avx512vnni" if machine.lanes == 16 else "avxvnni") in machine.features()


@functools.cache
def int16(machine: Machine) -> Microkernel | None:
    """`vpdpwssd`, or `vpmaddwd` and an addition. Unlike `vpmaddubsw`, neither saturates."""
    plain = replace(float32(machine), inputs=INT16, weights=INT16, sum_type="int32", depth=2)
    if _has_vnni(machine):
        return replace(plain, multiply_add=partial(_dot, f"llvm.x86.avx512.vpdpwssd.{32 * machine.lanes}"))
    feature, intrinsic = {
        16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
        8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
        4: ("sse4.1", "llvm.x86.sse2.pmadd.wd"),
    }[machine.lanes]
    if feature not in machine.features():
        return None
    return replace(
        plain,
        registers=machine.registers - 1,
        issue_width=1.6,
        latency=1,
        multiply_add=partial(_pairs_then_add, intrinsic),
    )


@functools.cache
def int8(machine: Machine) -> Microkernel | None:
    """`vpdpbusd`, whose inputs are unsigned, or Arm's `sdot`, whose inputs are signed."""
    plain = replace(float32(machine), weights=INT8, sum_type="int32", depth=4, operands=Operands.CODES)
    if _has_vnni(machine):
        dot = partial(_dot, f"llvm.x86.avx512.vpdpbusd.{32 * machine.lanes}")
        return replace(plain, inputs=UINT8, multiply_add=dot)
    if "dotprod" in machine.features():
        return replace(plain, inputs=INT8, multiply_add=partial(_dot, "llvm.aarch64.neon.sdot"))
    return None


@functools.cache
def paired_int8(machine: Machine) -> Microkernel | None:
    """`vpmaddubsw`, `vpmaddwd` and an addition. The first saturates unless pairs of weights are small."""
    if (words := int16(machine)) is None:
        return None
    intrinsic = {
        16: "llvm.x86.avx512.pmaddubs.w.512",
        8: "llvm.x86.avx2.pmadd.ub.sw",
        4: "llvm.x86.ssse3.pmadd.ub.sw.128",
    }[machine.lanes]
    return replace(
        words,
        inputs=UINT8,
        weights=INT8,
        depth=4,
        registers=machine.registers - 2,
        issue_width=1,
        multiply_add=partial(_bytes_in_pairs, intrinsic, words),
        operands=Operands.CODES,
    )


@functools.cache
def scaled_int16(machine: Machine) -> Microkernel | None:
    """The int16 instruction, over floats that are scaled to fit it."""
    plain = int16(machine)
    return plain and replace(plain, operands=Operands.SCALED)


@functools.cache
def scaled_float16(machine: Machine) -> Microkernel | None:
    """Arm's `fmlal`. It multiplies no faster than float32, but its weights load in half the time."""
    if "fp16fml" not in machine.features():
        return None
    return replace(
        float32(machine),
        inputs=FLOAT16,
        weights=FLOAT16,
        depth=2,
        registers=machine.registers - 2,
        issue_width=1,
        multiply_add=_widening_halves,
        operands=Operands.SCALED,
    )


OFFERS: dict[Arithmetic, tuple[Offer, ...]] = {
    Arithmetic.FLOAT32: (),
    Arithmetic.CODED_WEIGHT: (),
    Arithmetic.HALF: (bfloat16, scaled_int16, scaled_float16),
    Arithmetic.CENTRED: (int16,),
    Arithmetic.BYTES: (int8, int16),
    Arithmetic.PAIRED_BYTES: (int8, paired_int8, int16),
}
"""What may stand in for float32's multiply-add, best first."""


def offered(arithmetic: Arithmetic, machine: Machine, *kinds: Operands) -> list[Microkernel]:
    """This machine's narrow microkernels whose operands are of those kinds, best first."""
    found = (offer(machine) for offer in OFFERS[arithmetic])
    return [microkernel for microkernel in found if microkernel and microkernel.operands in kinds]


def microkernel_for(arithmetic: Arithmetic, machine: Machine, *kinds: Operands) -> Microkernel:
    """The best microkernel for `arithmetic`, or else float32's.

    `kinds` are the kinds of operand that the rule can stage besides plain values.
    """
    return next(iter(offered(arithmetic, machine, Operands.VALUES, *kinds)), float32(machine))
