"""Every product rule with other microkernels than float32's, against float64, with guard bands."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close
from depth import first_of
from guarded import run_guarded
from tvm import tirx

import tilery as ty
from tilery.dsl.training.gradients import passed_back
from tilery.schedules.common.packing import OperandType
from tilery.schedules.cpu import microkernel
from tilery.schedules.cpu.machine import Cpu, host


def dot_product(depth, widen):
    """An instruction that adds `depth` products to each lane, emulated with shuffles."""

    def multiply_add(x, w, sums):
        lanes = sums.ty.dtype.lanes
        assert x.ty.dtype.lanes == w.ty.dtype.lanes == lanes * depth
        for first in range(depth):
            a, b = (tirx.Shuffle([v], list(range(first, lanes * depth, depth))) for v in (x, w))
            sums = widen(a, lanes) * widen(b, lanes) + sums
        return sums

    return {"depth": depth, "multiply_add": multiply_add}


def to_bfloat16(value):
    return ((tirx.reinterpret("uint32", value) + tirx.const(0x8000, "uint32")) >> 16).astype("uint16")


def from_bfloat16(bits, lanes):
    return tirx.reinterpret(f"float32x{lanes}", bits.astype(f"uint32x{lanes}") * tirx.const(65536, "uint32"))


def fixed_point(dtype, one):
    return OperandType(f"{dtype}/{one}", dtype, lambda value: tirx.round(value * one).astype(dtype))


BFLOAT16 = OperandType("bfloat16", "uint16", to_bfloat16)
INSTRUCTIONS = {
    "float32 pairs": dot_product(2, lambda values, _: values),
    "bfloat16 pairs": {**dot_product(2, from_bfloat16), "inputs": BFLOAT16, "weights": BFLOAT16},
    "int16 by int8 fours": {
        **dot_product(4, lambda values, lanes: values.astype(f"int32x{lanes}")),
        "inputs": fixed_point("int16", 64),
        "weights": fixed_point("int8", 4),
        "sum_type": "int32",
        "to_float": lambda sums: sums.astype(f"float32x{sums.ty.dtype.lanes}") / 256,
    },
}


@pytest.fixture(params=first_of(list(INSTRUCTIONS), 2))
def machine(request, monkeypatch):
    """A kind of CPU that has the instruction. Its small cache makes small layers prefetch and block."""

    class Special(Cpu):
        pass

    changes, steps = INSTRUCTIONS[request.param], []

    def multiply_add(*vectors):
        steps.append(1)
        return changes["multiply_add"](*vectors)

    def offer(machine):
        if isinstance(machine, Special):
            return dataclasses.replace(
                microkernel.float32(machine), **changes | {"multiply_add": multiply_add}
            )
        return None

    monkeypatch.setattr(microkernel, "MICROKERNELS", [offer, *microkernel.MICROKERNELS])
    yield Special(host().target, lanes=4, registers=16, cache_bytes=4096, threads=2)
    assert steps, "the rule did not use the instruction"


def integers(*shape):
    """Small enough that they, and their transforms for F(2, 3), are exact in every type above."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def check(result, inputs, wanted, machine, description, **knobs):
    choice = tuple(sorted(knobs.items()))
    outputs, schedules = run_guarded(ty.Graph(result), inputs, machine, tuned=lambda _: choice)
    assert any(text.startswith(description) for text in schedules), schedules
    assert_close(outputs[result.handle], np.asarray(wanted), 1e-6)


LAYERS = {
    "matmul": ("matrix product", 7, 11, 1, {"groups": 2}),
    "matmul in place": ("matrix product", 8, 11, 1, {}),
    "matmul unfolded": ("matrix product", 3, 6, 2, {"dilation": 3, "padding": 1}),
    "direct": ("direct", 5, 11, 3, {"stride": 2, "padding": 1}),
    "direct in groups": ("direct", 3, 6, 2, {"groups": 3}),
    "narrow": ("narrow", 19, 2, 3, {"padding": 1}),
    "winograd": ("Winograd F(2,3)", 7, 11, 3, {"groups": 2, "padding": 1}),
    "winograd skipping zeros": ("Winograd F(2,3) on 4", 16, 5, 5, {"stride": 2}),
    "winograd with odd phases": ("Winograd F(2,3) on 4", 17, 5, 5, {"stride": 2}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_convolution(name, machine):
    description, depth, channels, side, layer = LAYERS[name]
    groups = layer.get("groups", 1)
    x, weight = integers(2, depth * groups, 9, 10), integers(channels * groups, depth, side, side)
    # The pool's result is channels-last, which a matrix product may read without staging it.
    y = ty.conv(ty.max_pool(ty.image("x", depth * groups), 1), weight=weight, bias=False, **layer)
    wanted = F.conv2d(torch.tensor(x).double(), torch.tensor(weight).double(), **layer)
    check(y, {"x": x}, wanted, machine, description, algorithm=name.split()[0], form="3 taps", side=4)


def test_transposed_convolution(machine):
    x, weight = integers(1, 6, 5, 7), integers(6, 5, 3, 3)
    y = ty.conv_transpose(ty.image("x", 6), weight=weight, bias=False, stride=2, groups=2)
    wanted = F.conv_transpose2d(torch.tensor(x).double(), torch.tensor(weight).double(), stride=2, groups=2)
    check(y, {"x": x}, wanted, machine, "transposed", algorithm="transposed")


def test_batched_product(machine):
    a, b = integers(2, 13, 7), integers(2, 7, 11)
    y = ty.matmul(ty.tensor("a", a.shape), ty.tensor("b", b.shape))
    check(y, {"a": a, "b": b}, a @ b, machine, "batched")


@pytest.mark.parametrize(("m", "groups", "description"), [(1, 2, "direct"), (2, 1, "Winograd")])
def test_weight_gradient(m, groups, description, machine):
    x, incoming = integers(3, 10, 5, 9), integers(3, 14, 5, 9)  # an odd count of pixels, and of cells
    forward = ty.conv(ty.image("x", 10), 14, 3, padding=1, groups=groups).filter
    y = passed_back(forward, 1, ty.image("incoming", 14))
    wanted = torch.nn.grad.conv2d_weight(
        torch.tensor(x).double(), (14, 10 // groups, 3, 3), torch.tensor(incoming).double(), 1, 1, 1, groups
    )
    check(
        y, {"x": x, "incoming": incoming}, wanted, machine, f"weight gradient, {description}", m=m, block=16
    )
