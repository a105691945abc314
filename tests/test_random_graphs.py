"""Random graphs, modes, exports, workspaces and resizes, against an unfused session with no reuse."""

import os

import numpy as np
import pytest
from comparing import assert_close
from depth import first_of

import tilery as ty
from tilery import ArrayType
from tilery import SessionMode as Mode
from tilery.runtime.memory.offsets import verify

SEEDS = int(os.environ.get("TILERY_RANDOM_GRAPHS", "24"))


def pick(random, options):
    return options[random.integers(len(options))]


def grow(random, nodes):
    """One more node, of the same height and width as the others."""
    a = pick(random, nodes[-3:])
    channels, width = a.shape[1], pick(random, [3, 8, 16, 19])
    b = pick(random, [node for node in nodes if node.shape[1] == channels])
    makers = [
        lambda: ty.conv(a, width, 3, padding=1),
        lambda: ty.conv(a, pick(random, [channels, width]), 1),
        lambda: ty.conv(ty.pad(a, 1, pick(random, ["reflect", "edge"])), channels, 3, groups=channels),
        lambda: ty.conv(ty.upsample(a), width, 3, stride=2, padding=1),
        lambda: ty.max_pool(ty.conv_transpose(a, width, 2, stride=2), 2),
        lambda: ty.avg_pool(a, 3, 1, 1, count_include_pad=False),
        lambda: ty.relu(a),
        lambda: ty.tanh(a) * a,
        lambda: ty.instance_norm(a, epsilon=0.1),
        lambda: ty.batch_norm(a, beta=np.full(channels, 0.3)),
        lambda: a + b,
        lambda: b - ty.conv(a, channels, 3, padding=1),
        lambda: a * ty.sigmoid(ty.global_avg_pool(b)),
        lambda: ty.concat([a, pick(random, nodes)]),
        lambda: ty.concat([pick(random, nodes), a, pick(random, nodes)][: 2 + (channels < 20)]),
        lambda: ty.reshape(ty.clip(ty.flatten(a), -1, 1), a.shape),
        lambda: ty.identity(a),
        lambda: ty.softmax(a),
    ]
    return pick(random, makers)()


def draw_graph(random):
    nodes = [ty.image("x", pick(random, [3, 8]))]
    for _ in range(random.integers(4, 11)):
        nodes.append(grow(random, nodes))
    for node in nodes:
        node.export = random.random() < 0.12
        if random.random() < 0.1:
            node.allocator = pick(random, ["persistent", np.empty])
    return ty.Graph(ty.conv(nodes[-1], 2, 1), *([pick(random, nodes)] if random.random() < 0.5 else []))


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
