"""The keys of tuning records depend on no Python name, and never change."""

import importlib
import pkgutil

import pytest

from tilery import schedules
from tilery.dsl.operation import Op
from tilery.schedules.common.packing import OperandType, PackDepth, PackPanels, PackWords
from tilery.schedules.cpu.winograd.polyphase import Axis, Regroup
from tilery.schedules.cpu.winograd.transforms import TransformWeights
from tilery.schedules.definition import Definition, Stage
from tilery.schedules.storage import Storage
from tilery.schedules.tuning import keys, version_1

KEYS = {
    PackPanels(8): ("525c0beb7176c91e9ebb5ea18cd5ca61", "9fdcefc59cb560fc649af7d380abc792"),
    PackDepth(8): ("755aca91ef5ca514929747b5edb44382", "f58d2d1bc6455d89df0d4df7ddce7958"),
    Regroup((Axis(3, 3, 1),) * 2, False): (
        "90ec7a8c33db43be5129d00052774b03",
        "63487352aab0bff78b9b6d7400718d87",
    ),
    TransformWeights(4, 4): ("cf0f9d132868859451788d56d4139345", "21e274fb69298908b96d1559b1cd89aa"),
}
"""Of versions 2 and 1. A training step packs its weights in every run, so these kernels are tuned too."""


def packing(op):
    weight, packed = (Storage.dense(s, "float32", "float32") for s in ((8, 8, 3, 3), op.shape((8, 8, 3, 3))))
    return Definition((weight,), (Stage(op, (0,), packed.shape),), (packed,), (1,))


def subclasses(kind):
    return {found for child in kind.__subclasses__() for found in (child, *subclasses(child))}


def test_every_op_has_a_stored_name_of_its_own():
    for module in pkgutil.walk_packages(schedules.__path__, "tilery.schedules."):
        importlib.import_module(module.name)
    ops = [op for op in subclasses(Op) if op.__module__.startswith("tilery.")]
    assert PackPanels in ops
    assert [op for op in ops if not op.stored_name] == []
    assert len({op.stored_name for op in ops}) == len(ops)


@pytest.mark.parametrize("op", KEYS, ids=lambda op: op.kind)
def test_a_packing_kernel_keeps_its_keys_through_a_rename(op):
    names = {kind: kind.__name__ for kind in (type(op), Axis)}
    try:
        for kind in names:
            kind.__name__ = kind.__qualname__ = "Renamed"
        assert (keys.workload_of(packing(op)), version_1.workload_of(packing(op))) == KEYS[op]
    finally:
        for kind, name in names.items():
            kind.__name__ = kind.__qualname__ = name


def test_the_address_of_a_conversion_is_no_part_of_a_key():
    ops = [PackWords(OperandType("half", "float16", lambda x: x.astype("float16"))) for _ in range(2)]
    assert keys.workload_of(packing(ops[0])) == keys.workload_of(packing(ops[1]))
