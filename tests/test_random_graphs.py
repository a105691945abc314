"""Random graphs, modes, exports, workspaces and resizes, against an unfused session with no reuse."""

import os

import numpy as np
import pytest
from comparing import assert_close
from depth import first_of, one_in
from random_graphs import draw_graph, pick

import tilery as ty
from tilery import ArrayType
from tilery import SessionMode as Mode
from tilery.dsl.snapshot import take_snapshot
from tilery.runtime.memory.offsets import verify
from tilery.schedules.cpu.machine import host
from tilery.schedules.lowering import fusion_sites
from tilery.schedules.tuning import records

SEEDS = int(os.environ.get("TILERY_RANDOM_GRAPHS", "24"))


def draw_workspaces(random):
    choices = [
        None,
        ty.Workspace("a"),
        ty.Workspace("b", max_bytes=4096),
        ty.Workspace("c", overallocation=0.5),
    ]
    types = [ArrayType.INPUT, ArrayType.ACTIVATIONS, ArrayType.FF_WORKING_MEM]
    return ty.WorkspaceManager({kind: pick(random, choices) for kind in types if random.random() < 0.3})


def poisoner(session):
    """A callback that fills each buffer with NaN bytes as soon as the plan says that it is free."""
    steps = iter(range(10**6))

    def after(*_):
        step, execution = next(steps), session._engine.execution
        pairs = list(zip(execution.planned.plan.buffers, execution._views, strict=True))
        if step + 1 < execution.table.count:
            for buffer, view in pairs:
                if buffer.last_step == step:
                    view[...] = 0xFF

    return after


@pytest.mark.parametrize(
    ("seed", "target"),
    first_of([(n, "llvm") for n in range(SEEDS)], SEEDS // 3)
    + first_of([(n, "metal-emulated") for n in range(SEEDS // 6)], SEEDS // 12),
)
@one_in(2)
def test_every_configuration_gives_the_same_values(seed, target):
    random = np.random.default_rng(seed)
    graph = draw_graph(random)
    plain = ty.compile(
        graph, modes=[Mode.CODEGEN_DISABLE], workspaces=ty.WorkspaceManager.no_workspaces(), threads=1
    )
    modes = [Mode(2 * pair + int(random.integers(2))) for pair in (1, 2, 3, 4, 5)]
    modes += [Mode.RESIZE_CHECK, Mode.CODEGEN_DISABLE if random.random() < 0.15 else Mode.CODEGEN_ENABLE]
    if target != "llvm":
        modes = [mode for mode in modes if mode is not Mode.BACKEND_AUTO]
    session = ty.compile(
        graph,
        target=target,
        modes=modes,
        workspaces=draw_workspaces(random),
        threads=int(random.integers(1, 4)),
    )
    channels = graph.inputs[0].shape[1]
    first, second, third = (
        (batch, channels, pick(random, heights), pick(random, widths))
        for batch, heights, widths in [(1, [5, 12], [9, 16]), (2, [2, 17], [3, 29]), (3, [3, 20], [2, 11])]
    )
    for number, shape in enumerate([first, second, first, third][: 3 + seed % 2]):
        if number == 2:
            session.set_mode(Mode.RESIZE_FIX if seed % 2 else Mode(int(random.integers(1, 12))))
        x = random.standard_normal(shape).astype(np.float32)
        session.resize(shape)
        verify(session.plan)
        wanted = plain.run(x)
        watchers = [None, poisoner(session)] if Mode.DEBUG in session.modes and target == "llvm" else [None]
        for after in watchers:
            got = session.run(x, after=after)
            assert list(got) == list(wanted)
            for handle, value in got.items():
                assert_close(np.asarray(value), wanted[handle], 1e-4)


@pytest.mark.parametrize("seed", first_of(range(SEEDS // 3), 2))
def test_any_choice_of_fusions_and_layouts_gives_the_same_values(seed, tmp_path):
    random, sites = np.random.default_rng(seed), ()
    while len(sites) < 2:
        graph = draw_graph(random)
        shapes = {graph.inputs[0].handle: (1, graph.inputs[0].shape[1], 12, 16)}
        sites = fusion_sites(take_snapshot(graph)[0], shapes, host(1), True, records.chooser({}))
    flipped = [sites[0], *(site for site in sites[1:] if random.random() < 0.5)]
    records.append(tmp_path / "r", [records.of_flip(site, host(1), 0.5) for site in flipped])
    x = random.standard_normal(*shapes.values()).astype(np.float32)
    plain, tuned = (ty.compile(graph, shapes, threads=1, **own) for own in ({}, {"records": tmp_path / "r"}))
    assert list(tuned.stages.values())[-1] != list(plain.stages.values())[-1]
    for got, wanted in zip(tuned.run(x).values(), plain.run(x).values(), strict=True):
        assert_close(got, wanted, 1e-4)
