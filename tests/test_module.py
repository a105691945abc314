"""`session.ir` is the whole program: stock TVM builds it, and its VM gets the session's numbers."""

import numpy as np
import pytest
import tvm
from comparing import assert_close
from depth import first_of
from networks import noise
from tvm import relax

import tilery as ty


def every_kernel_family():
    x = ty.image("x", 3)
    a = ty.relu(ty.batch_norm(ty.conv(x, 16, 3, padding=1)))
    b = ty.conv(ty.pad(ty.relu(ty.instance_norm(ty.max_pool(a, 2))), 1, "reflect"), 24, 3)
    b = ty.conv_transpose(ty.conv(b, 24, 3, padding=1, groups=24) + b, 8, 2, stride=2)
    h = ty.tanh(ty.conv(ty.concat([a, b]), 2, 3, name="narrow"), name="h")
    h.export = True
    return ty.Graph(ty.softmax(ty.dense(ty.flatten(ty.global_avg_pool(ty.conv(h, 12, 1))), 5)))


def run_on_vm(module, x):
    executable = tvm.compile(module, tvm.target.Target("llvm"))
    return [
        tensor.numpy()
        for tensor in relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(x))
    ]


@pytest.mark.parametrize("generic", first_of([False, True], 1))
def test_stock_tvm_gets_the_sessions_numbers(generic):
    session = ty.compile(every_kernel_family(), {"x": (1, 3, 24, 20)}, modes=[ty.SessionMode.RESIZE_CHECK])
    if generic:
        session.resize((2, 3, 8, 8))
        session.set_mode(ty.SessionMode.RESIZE_FIX)
    session.reload({"narrow.bias": np.ones(2)})
    x = noise(1, 3, 24, 20)
    wanted = session.run(x)
    assert isinstance(session.ir, tvm.IRModule)
    for got, value in zip(run_on_vm(session.ir, x), wanted.values(), strict=True):
        assert_close(got, value)
