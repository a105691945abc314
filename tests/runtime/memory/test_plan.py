"""Memory plans: placement by workspace, the verifier, the explanation, and a session's reservations."""

import dataclasses
import gc
import itertools
import os
import random
import weakref

import numpy as np
import pytest

from tilery.dsl.errors import MemoryLimitError
from tilery.dsl.workspaces import CONVOLUTION_WORKSPACE_KEY, ArrayType, Workspace
from tilery.runtime.memory import blocks
from tilery.runtime.memory.offsets import InvalidPlan, verify
from tilery.runtime.planning import placement as plan_module
from tilery.runtime.planning.placement import Request, make_plan
from tilery.runtime.system import allowance
from tilery.runtime.workspaces.manager import WorkspaceManager

ACT, SCRATCH = ArrayType.ACTIVATIONS, ArrayType.FF_WORKING_MEM
MIB = 2**20


def planned(requests, manager=None, **options):
    defaults = {"step_names": [], "parameter_bytes": 0, "exports": {}, "natural_last_step": {}}
    return make_plan(requests, manager or WorkspaceManager(), **defaults | options)


def chain(size, count=4):
    return [Request(f"h{i}", ACT, size, i, i + 1, (f"h{i}",)) for i in range(count)]


def random_manager(rng):
    pool = [None] + [
        Workspace(
            name,
            initial_bytes=rng.choice([0, 1000]),
            max_bytes=rng.choice([None, 1000, 9000]),
            overallocation=rng.choice([0, 0.3]),
            spill=rng.choice(["external", "reallocate"]),
        )
        for name in ("main", "scoped out: b0")
    ]
    helpers = {CONVOLUTION_WORKSPACE_KEY: np.empty(MIB, np.uint8)[1:]} if rng.random() < 0.5 else {}
    return WorkspaceManager({kind: rng.choice(pool) for kind in ArrayType}, helpers=helpers)


def random_requests(rng):
    return [
        Request(
            f"b{rng.randrange(10)}",
            rng.choice(list(ArrayType)),
            rng.choice([0, 64, rng.randrange(6000)]),
            first := rng.randrange(12),
            first + rng.randrange(4),
            persistent=rng.random() < 0.1,
            convolution_scratch=rng.random() < 0.1,
        )
        for _ in range(rng.randrange(40))
    ]


@pytest.mark.parametrize("seed", range(40))
def test_random_plans_give_each_live_buffer_its_own_bytes(seed):
    rng = random.Random(seed)
    manager = random_manager(rng)
    memory = manager.session_memory()
    for _ in range(3):
        requests = random_requests(rng)
        plan = planned(requests, manager)
        views = memory.reserve(plan, keep_largest=rng.random() < 0.5)
        assert plan.lower_bound_bytes <= plan.total_bytes == sum(plan.bytes_by_workspace.values())
        assert str(plan).startswith("Memory plan")
        for request, buffer, view in zip(requests, plan.buffers, views, strict=True):
            assert buffer.name == request.name
            assert request.size <= buffer.size == view.size
            assert view.flags.writeable
            assert not view.size or view.ctypes.data % 64 == 0
        for i, j in itertools.combinations(range(len(views)), 2):
            a, b = plan.buffers[i], plan.buffers[j]
            together = a.first_step <= b.last_step and b.first_step <= a.last_step
            if together or requests[i].persistent or requests[j].persistent:
                assert not np.shares_memory(views[i], views[j])
            if together and a.workspace == b.workspace:
                assert a.offset + a.size <= b.offset or b.offset + b.size <= a.offset


def test_scoped_out_buffers_are_not_reused_and_raise_the_bound():
    assert planned(chain(640)).total_bytes == 1280
    plan = planned(chain(640), WorkspaceManager.no_workspaces())
    assert plan.total_bytes == plan.lower_bound_bytes == 2560


@pytest.mark.parametrize(
    ("options", "arena", "spilled"),
    [
        ({"initial_bytes": 5000}, 5000, []),
        ({"overallocation": 0.5}, 1920, []),
        ({"overallocation": 0.5, "max_bytes": 1500, "spill": "fail"}, 1500, []),
        ({"max_bytes": 1280, "spill": "fail"}, 1280, []),
        ({"max_bytes": 1000, "spill": "reallocate"}, 1280, []),
        ({"max_bytes": 1000}, 640, ["h1", "h3"]),
        ({"max_bytes": 0}, 0, ["h0", "h1", "h2", "h3"]),
    ],
)
def test_configurations_size_the_arena(options, arena, spilled):
    plan = planned(chain(640), WorkspaceManager(default=Workspace("w", **options)))
    assert plan.bytes_by_workspace["w"] == arena
    assert [buffer.name for buffer in plan.spills] == spilled
    assert plan.total_bytes == arena + 640 * len(spilled)
    assert ("Spilled" in str(plan)) == bool(spilled)


def test_fail_names_the_need_and_the_largest_buffers():
    manager = WorkspaceManager(default=Workspace("w", max_bytes=1000, spill="fail"))
    with pytest.raises(MemoryLimitError, match=r"'w' needs 7680 bytes.*1000 bytes.*buffers: 'big', 6400"):
        planned([*chain(640), Request("big", SCRATCH, 6400, 1, 1)], manager)


def test_the_plan_explains_its_peak_and_its_exports():
    requests = [
        Request("early", ACT, 600, 0, 3, ("early",)),
        Request("wide", ACT, 6400, 2, 3),
        Request("tile", SCRATCH, 128, 2, 2),
        Request("late", ACT, 64, 3, 4, ("late",)),
    ]
    plan = planned(
        requests,
        step_names=["a", "b", "conv7", "d", "e"],
        exports={"early": 600, "late": 64, "user": 12},
        natural_last_step={"early": 1, "late": 3, "user": 0},
    )
    assert (plan.peak.step, plan.peak.step_name, plan.peak.live_bytes) == (2, "conv7", 7168)
    assert [buffer.name for buffer in plan.peak.buffers] == ["wide", "early", "tile"]
    assert plan.bytes_by_array_type == {ACT: 7104, SCRATCH: 128}
    costs = {handle: (cost.size, cost.added_bytes) for handle, cost in plan.export_costs.items()}
    assert costs == {"early": (600, 640), "late": (64, 0), "user": (12, 0)}
    for words in ("main", "FF_WORKING_MEM", "step 2 (conv7)", "adds 640 B", "caller's array"):
        assert words in repr(plan)
    assert len(str(planned(chain(64, 500), WorkspaceManager.no_workspaces())).splitlines()) < 15


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"offset": 0}, "overlap"),
        ({"offset": 576}, "overlap"),
        ({"last_step": 3}, "overlap"),
        ({"offset": 632}, "not aligned"),
        ({"offset": 704}, "outside"),
        ({"offset": -640}, "outside"),
        ({"workspace": "nowhere"}, "does not have"),
        ({"last_step": 0}, "dies before"),
    ],
)
def test_the_verifier_finds_a_planted_fault_in_a_buffer(fault, message):
    plan = planned(chain(640))
    first, second, *rest = plan.buffers
    with pytest.raises(InvalidPlan, match=message):
        verify(dataclasses.replace(plan, buffers=(first, dataclasses.replace(second, **fault), *rest)))


def test_the_verifier_finds_planted_faults_in_the_whole(monkeypatch):
    plan = planned(chain(640))
    private = (dataclasses.replace(plan.blocks[0], kind="persistent"),)
    for fault in ({"total_bytes": 64}, {"lower_bound_bytes": 64}, {"blocks": private}):
        with pytest.raises(InvalidPlan):
            verify(dataclasses.replace(plan, **fault))
    monkeypatch.setattr(plan_module, "plan_offsets", lambda buffers, limit: [0] * len(buffers))
    with pytest.raises(InvalidPlan, match="overlap"):
        planned(chain(640))


def test_collect_frees_an_arena_once_its_views_are_gone():
    memory, small = WorkspaceManager().session_memory(), planned(chain(64))
    view = memory.reserve(planned(chain(4 * MIB)), keep_largest=False)[0]
    view[:] = 7
    arena = weakref.ref(view.base)
    memory.reserve(small, keep_largest=False)
    assert memory.reserved_bytes == small.total_bytes
    memory.release()
    assert memory.reserved_bytes == 0
    assert (view == 7).all()
    del view
    gc.collect()
    assert arena() is None


def test_cache_allocates_nothing_for_a_known_plan_until_reconfigured(monkeypatch):
    manager = WorkspaceManager()
    memory, large, small = manager.session_memory(), planned(chain(MIB)), planned(chain(64))
    memory.reserve(large, keep_largest=True)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "_allocate", None)
        for plan in (small, large, small):
            memory.reserve(plan, keep_largest=True)
            assert memory.reserved_bytes == large.total_bytes
    manager.set_workspace_name(ACT, "other")
    memory.reserve(planned(chain(64), manager), keep_largest=True)
    assert memory.reserved_bytes == small.total_bytes


def test_a_persistent_block_keeps_its_contents():
    def plan(kept, others):
        return planned([Request("kept", ACT, kept, 0, 0, persistent=True), *chain(others)])

    memory = WorkspaceManager().session_memory()
    memory.reserve(plan(640, 64), keep_largest=True)
    memory.reserve(plan(64, 64), keep_largest=True)[0][:] = 5
    shrunk = memory.reserve(plan(64, 640), keep_largest=False)[0]
    assert (shrunk == 5).all()
    assert np.shares_memory(shrunk, memory.reserve(plan(64, 64), keep_largest=False)[0])


def test_sessions_share_supplied_scratch_and_nothing_else():
    manager, scratch = WorkspaceManager(), np.zeros(1000, np.float32)
    manager.set_helper_workspace(CONVOLUTION_WORKSPACE_KEY, scratch)
    plan = planned([Request("tiles", SCRATCH, 640, 0, 0, convolution_scratch=True), *chain(64)], manager)
    one, other = manager.session_memory(), manager.session_memory()
    mine, theirs = one.reserve(plan, False), other.reserve(plan, False)
    assert np.shares_memory(mine[0], scratch)
    assert np.shares_memory(mine[0], theirs[0])
    assert not np.shares_memory(mine[1], theirs[1])
    manager.set_helper_workspace(CONVOLUTION_WORKSPACE_KEY, bytearray(100))
    with pytest.raises(MemoryLimitError, match=r"needs 640 bytes.*has 100 bytes"):
        one.reserve(plan, False)
    assert one.reserved_bytes == 128


@pytest.mark.parametrize("size", [2**50, 2**80])
def test_too_large_a_plan_is_refused_and_changes_nothing(size):
    memory, plan = WorkspaceManager().session_memory(), planned(chain(64))
    before = memory.reserve(plan, False)
    with pytest.raises(MemoryLimitError, match=f"needs {2 * size} bytes"):
        memory.reserve(planned(chain(size)), False)
    assert memory.reserved_bytes == plan.total_bytes
    assert np.shares_memory(before[0], memory.reserve(plan, False)[0])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_write_to_its_parent():
    view = WorkspaceManager().session_memory().reserve(planned(chain(2 * MIB)), False)[0]
    child = os.fork()
    if child == 0:
        view[:] = 1
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert not view.any()


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5), (1000, 100)])
def test_aligned_empty(shape):
    array = blocks.aligned_empty(shape, "float16")
    assert (array.shape, array.dtype, array.flags.c_contiguous) == (shape, np.float16, True)
    assert not array.size or array.ctypes.data % 64 == 0
    with pytest.raises(MemoryLimitError, match=f"needs {2**82} bytes"):
        blocks.aligned_empty((2**40, 2**40), "float32")


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "max", "memory.current": "5"}, 1024 * 1100),
        (
            "0::/a/b",
            {"a/memory.max": "9000", "a/memory.current": "5000", "a/memory.stat": "inactive_file 100"},
            4100,
        ),
        ("4:memory:/a", {"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "50"}, 850),
    ],
)
def test_available_bytes_respects_control_groups(tmp_path, membership, files, expected):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    tree |= {"proc/self/cgroup": membership, "proc/meminfo": "MemAvailable: 1000 kB\nSwapFree: 100 kB"}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert allowance.available_bytes(tmp_path) == expected
