"""`session.ir` is the whole program: stock TVM builds it, and its VM gets the session's numbers."""

import numpy as np
import pytest
import tvm
from comparing import assert_close
from depth import first_of
from networks import noise
from tvm import relax

import tilery as ty
from tilery.dsl.snapshot import take_snapshot
from tilery.dsl.symbolic import dims
from tilery.schedules import lowering
from tilery.schedules.cpu.machine import host
from tilery.schedules.gpu.machine import METAL
from tilery.schedules.module import program_of, read, write
from tilery.schedules.rules import schedule_kernel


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


def reading_only(monkeypatch, change):
    """Make every compile read its program from `change(module)` and the graph's records alone."""

    def program_of(listing, machine):
        slots = [*listing.arrays.values(), *listing.inputs.values()]
        slots += [slot for call in (*listing.prepare, *listing.main) for slot in call.outputs]
        records = {slot.record.handle: slot.record for slot in slots if slot.record}
        return read(change(write(listing)), machine, records)

    monkeypatch.setattr(lowering, "program_of", program_of)


@pytest.mark.parametrize(
    ("target", "generic", "trains"),
    first_of([("llvm", False, False), ("llvm", True, True), ("metal-emulated", True, False)], 1),
)
def test_a_saved_module_is_the_whole_program(monkeypatch, target, generic, trains):
    graph, inputs = every_kernel_family(), {"x": noise(1, 3, 24, 20)}
    if trains:
        graph = ty.training_graph(ty.loss(graph.results[0], "mse", labels=noise(1, 5)), ty.Adam(0.1))

    def outcome():
        session = ty.compile(graph, {"x": (1, 3, 24, 20)}, target=target, modes=["RESIZE_CHECK", "DEBUG"])
        if generic:
            session.resize((1, 3, 8, 8))
            session.set_mode("RESIZE_FIX")
        results = [{h: np.array(a) for h, a in session.run(inputs).items()} for _ in range(2)]
        steps = [(k.name, k.nodes, k.filters, k.schedule, k.flops, k.bytes) for k in session.kernels]
        return results, steps, session.plan.total_bytes

    wanted = outcome()
    reading_only(monkeypatch, lambda module: tvm.ir.load_json(tvm.ir.save_json(module)))
    np.testing.assert_equal(outcome(), wanted)


def test_a_stub_does_not_give_the_graphs_results(monkeypatch):
    x = ty.tensor("x", (4,))
    graph = ty.Graph(ty.relu(x * 3, name="y"))

    def stub(module):
        given = relax.Var("x", relax.TensorType((4,), "float32"))
        return tvm.IRModule({"main": relax.Function([given], given)}, attrs=module.attrs)

    reading_only(monkeypatch, stub)
    np.testing.assert_array_equal(ty.compile(graph).run(noise(4))["y"], noise(4))
    reading_only(monkeypatch, lambda _: tvm.IRModule())
    with pytest.raises(ty.GraphError, match="the module has no attribute"):
        ty.compile(graph)


@pytest.mark.parametrize("fused", [True, False])
def test_an_unedited_module_keeps_every_permission_to_share_bytes(monkeypatch, fused):
    """The reader checks each one again, and a check that is too strict would only cost copies."""
    listings = []
    monkeypatch.setattr(lowering, "program_of", lambda listing, _: listings.append(listing))
    x = ty.image("x", 4)
    h = ty.relu(ty.batch_norm(ty.conv(x, 4, 1)))
    y = ty.dense(ty.flatten(ty.global_avg_pool(ty.concat([ty.concat([h, ty.tanh(h)]), x]))), 2)
    graph = ty.training_graph(ty.loss(y, "mse", labels=noise(2, 2)), ty.Adam(0.1, clip_norm=1.0))
    lowering.lower(take_snapshot(graph)[0], {"x": (2, 4, 3, 3)}, host(), fused)
    (listing,) = listings

    def summary(calls):
        return [(call.outputs[0].name, [slot.name for slot in call.overwritable]) for call in calls]

    running = [call for call in listing.main if call.code and not call.in_place_concat]
    assert summary(program_of(listing, host()).steps) == summary(running)


def test_node_names_do_not_reach_the_kernel_cache():
    def compiled(name):
        return ty.compile(ty.Graph(ty.tanh(ty.tensor(f"{name}_input", (7,)), name=name)))

    compiled("first")
    assert compiled("second").kernels_compiled == 0


@pytest.mark.parametrize("machine", [host(), METAL], ids=["cpu", "metal"])
def test_sizes_that_come_from_floats_are_read_back(machine):
    x = ty.image("x", 8)
    snapshot = take_snapshot(ty.Graph(ty.conv(ty.resize(ty.max_pool(x, 2), scale=0.7), 16, 3, stride=2)))[0]
    batch, _, height, width = map(dims.Dim.of, snapshot.inputs["x"])
    program = lowering.lower(snapshot, {"x": (batch, 8, height, width)}, machine, fused=True)
    sizes = snapshot.bind({"x": (2, 8, 50, 61)})

    def needs(code):
        extents = [
            *code.shared_scratch,
            code.worker_scratch,
            *(n for launch in code.launches for n in launch),
        ]
        return [dims.evaluate(size, sizes) for size in extents]

    for step in program.steps:
        assert needs(step.code) == needs(schedule_kernel(step.definition, machine))
