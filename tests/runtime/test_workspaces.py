"""The workspace manager as callbacks and user code see it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tilery.dsl.errors import ArgumentError, MemoryLimitError, TileryError, WorkspaceError
from tilery.dsl.workspaces import CONVOLUTION_WORKSPACE_KEY, ArrayType, Workspace
from tilery.runtime.workspaces.arrays import WorkspaceArray
from tilery.runtime.workspaces.manager import WorkspaceManager

ACT, SCRATCH, INPUT = ArrayType.ACTIVATIONS, ArrayType.FF_WORKING_MEM, ArrayType.INPUT


@pytest.fixture
def manager():
    return WorkspaceManager({SCRATCH: Workspace("scratch"), INPUT: None})


USES = {
    "read": lambda m, a: a[0],
    "write": lambda m, a: a.__setitem__(0, 1),
    "asarray": lambda m, a: np.asarray(a),
    "detach": lambda m, a: a.detach(),
    "add": lambda m, a: a + 1,
    "sum": lambda m, a: a.sum(),
    "concatenate": lambda m, a: np.concatenate([a, a]),
    "iterate": lambda m, a: list(a),
    "dup": lambda m, a: m.dup(INPUT, a),
    "leverage": lambda m, a: m.leverage_to(ACT, a),
    "validate": lambda m, a: m.validate_array_location(ACT, a),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_stale_use_says_whether_the_scope_closed_or_reopened(manager, use):
    with manager.scope(ACT):
        part = manager.create(ACT, (2, 3))[1]
        use(manager, part)
    with pytest.raises(WorkspaceError, match="'main', whose scope has closed"):
        use(manager, part)
    with manager.scope(ACT), pytest.raises(WorkspaceError, match="has been reopened"):
        use(manager, part)
    assert "stale" in repr(part)


def test_arrays_write_through_and_give_copies_to_keep(manager):
    for _ in range(3):  # from the second scope on, the arena is reused
        with manager.scope(ACT):
            a, b = manager.create(ACT, (2, 2)), manager.dup(ACT, np.arange(3))
            assert isinstance(a, WorkspaceArray)
            assert a.tolist() == [[0, 0], [0, 0]]
            a[0][1] = 2
            a[1] += 1
            a *= 2
            a[a > 3] = 5
            kept = [np.asarray(a), a.detach(), a + 0, a[[0, 1]]]
            a.fill(9)
            assert b.tolist() == [0, 1, 2]
            assert manager.create_uninitialized(ACT, 0, "uint8").shape == (0,)
        assert all(type(copy) is np.ndarray and copy.tolist() == [[0, 5], [2, 2]] for copy in kept)


def test_creation_needs_an_open_workspace_unless_scoped_out(manager):
    for create in (manager.create, manager.create_uninitialized, manager.dup):
        assert type(create(INPUT, (2,))) is np.ndarray
        with (
            manager.scope(ACT),
            pytest.raises(WorkspaceError, match="'scratch' of FF_WORKING_MEM is not open"),
        ):
            create(SCRATCH, (2,))


def test_scopes_nest_and_close_on_errors(manager):
    for _ in range(2):
        with manager.scope(ACT):
            outer = manager.dup(ACT, [1.0])
            with pytest.raises(KeyError), manager.scope(ArrayType.FF_CACHE):
                inner = manager.dup(ACT, [2.0])
                raise KeyError
            manager.dup(ACT, [3.0])
            assert (outer[0], inner.is_valid) == (1, False)
    assert not manager.is_open(ACT)


def test_borrow_and_the_assertions(manager):
    with pytest.raises(WorkspaceError, match="not open"):
        manager.borrow(ACT)
    manager.assert_not_open(ACT)
    with manager.scope(ACT, SCRATCH):
        before = manager.dup(ACT, [1.0])
        with manager.borrow(ACT):
            manager.assert_current(ACT)
            inside = manager.dup(ACT, [2.0])
        assert (before[0], inside[0]) == (1, 2)
        manager.assert_current(SCRATCH)
        with pytest.raises(WorkspaceError, match=r"not the current one: 'scratch' is \(why\)"):
            manager.assert_current(ACT, "why")
        with pytest.raises(WorkspaceError, match="is open"):
            manager.assert_not_open(ACT)
    for call in (manager.assert_open, manager.assert_not_open, manager.assert_current, manager.borrow):
        call(INPUT)


def test_leverage_and_validation(manager):
    leverage, validate, detached = manager.leverage_to, manager.validate_array_location, np.ones(2)
    assert leverage(ACT, detached) is detached
    assert validate(ACT, detached, True, False) is detached
    assert validate(INPUT, detached, False, True) is detached
    with pytest.raises(WorkspaceError, match="must be in workspace 'main', and this one is detached"):
        validate(ACT, detached, True, True)
    with manager.scope(ACT):
        with manager.scope(SCRATCH):
            a = manager.dup(SCRATCH, detached)
            assert leverage(SCRATCH, a) is a
            assert validate(SCRATCH, a, False, True) is a
            assert type(leverage(INPUT, a)) is type(validate(INPUT, a, True, False)) is np.ndarray
            moved = [leverage(ACT, a), validate(ACT, a, True, False)]
            for kind in (ACT, INPUT):
                with pytest.raises(WorkspaceError, match="this one is in workspace 'scratch'"):
                    validate(kind, a, False, False)
            manager.set_no_leverage_override("scratch")
            assert leverage(ACT, a) is leverage(INPUT, a) is validate(ACT, a, False, True) is a
        assert [(b.workspace, b.tolist()) for b in moved] == [("main", [1, 1])] * 2


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, [640, 640]),
        ({"overallocation": 0.5}, [960, 960]),
        ({"initial_bytes": 4096}, [4096, 4096]),
        ({"max_bytes": 128}, [128, 128]),
        ({"spill": "reallocate"}, [640, 1280]),
        ({"spill": "fail", "max_bytes": 1280}, [640, 1280]),
    ],
)
def test_an_arena_learns_its_size(options, sizes):
    manager = WorkspaceManager(default=Workspace("w", **options))
    for count, size in enumerate([options.get("initial_bytes", 0), *sizes]):
        with manager.scope(ACT):
            arrays = [manager.dup(ACT, np.full(640, i, np.uint8)) for i in range(count)]
            assert all((array == i).all() for i, array in enumerate(arrays))
        assert manager.arena_bytes(ACT) == size


@pytest.mark.parametrize("max_bytes", [None, 640])
def test_fail_refuses_an_overflow(max_bytes):
    manager = WorkspaceManager(default=Workspace("w", max_bytes=max_bytes, spill="fail"))
    with manager.scope(ACT):
        manager.create(ACT, 160)
    with manager.scope(ACT):
        manager.create(ACT, 160)
        with pytest.raises(MemoryLimitError, match=r"needs 704 bytes.*640 bytes.*float32 \(160,\)"):
            manager.create(ACT, 1)


def test_setters_change_the_configuration_and_the_revision(manager):
    assert manager.is_scoped_out(INPUT)
    assert not manager.has_configuration(INPUT)
    revisions, limited = [manager.revision], Workspace("scratch", max_bytes=64)
    for change in (
        lambda: manager.set_workspace_name(INPUT, "scratch"),
        lambda: manager.set_configuration(SCRATCH, limited),
        lambda: manager.set_scoped_out(ACT),
    ):
        change()
        revisions.append(manager.revision)
    assert revisions == sorted(set(revisions))
    assert (manager.get_configuration(INPUT), manager.get_workspace_name(ACT)) == (limited, None)
    with manager.scope(INPUT), pytest.raises(WorkspaceError, match="while its workspace 'scratch' is open"):
        manager.set_scoped_out(SCRATCH)
    assert manager.revision == revisions[-1]


def test_helpers_are_shared_through_a_map_and_not_with_a_copy():
    shared, scratch = {}, bytearray(64)
    one, other = WorkspaceManager.no_workspaces(shared), WorkspaceManager.no_workspaces(helpers=shared)
    assert one.helper_workspace("missing") is None
    before = other.revision
    with one.scope(ACT):
        one.set_helper_workspace(CONVOLUTION_WORKSPACE_KEY, scratch)
    assert other.helper_workspace(CONVOLUTION_WORKSPACE_KEY) is scratch
    assert before < other.revision == other.revision
    assert other.copy().helper_workspace(CONVOLUTION_WORKSPACE_KEY) is None
    one.set_helper_workspace(CONVOLUTION_WORKSPACE_KEY, None)
    assert not shared


@pytest.mark.parametrize(
    ("setter", "arguments"),
    [
        ("set_configuration", (ACT, Workspace("w"))),
        ("set_workspace_name", (ACT, "w")),
        ("set_scoped_out", (ACT,)),
        ("set_no_leverage_override", ("w",)),
        ("set_helper_workspace", ("key", bytearray(1))),
    ],
)
def test_an_immutable_manager_refuses_every_setter(setter, arguments):
    manager = WorkspaceManager.no_workspaces(immutable=True)
    with pytest.raises(WorkspaceError, match=f"immutable, so {setter}"):
        getattr(manager, setter)(*arguments)
    assert (manager.is_scoped_out(ACT), manager.revision, len(manager.helpers)) == (True, 0, 0)


def test_scopes_belong_to_one_manager_and_one_thread(manager):
    with manager.scope(ACT), ThreadPoolExecutor(1) as pool:
        twin = manager.copy()
        assert not twin.is_open(ACT)
        assert twin.get_workspace_name(SCRATCH) == "scratch"
        assert not pool.submit(manager.is_open, ACT).result()


@pytest.mark.parametrize("kind", [ACT, INPUT])
def test_lent_memory_writes_through_until_the_block_ends(manager, kind):
    memory = np.zeros((2, 3), np.float32)
    with manager.lend() as lend:
        lent = lend(kind, memory.T)
        lent[2, 0] = 4
        manager.assert_current(ACT)
        moved, kept = manager.leverage_to(SCRATCH, lent), manager.leverage_to(INPUT, lent)
        assert manager.validate_array_location(kind, lent, False, True) is lent
        with pytest.raises(WorkspaceError, match="read-only"):
            lend(kind, np.broadcast_to(0, (2,)))[0] = 1
    assert memory[0, 2] == kept[2, 0] == 4
    assert not (lent.is_valid or moved.is_valid or manager.is_open(ACT))
    with manager.lend(), pytest.raises(WorkspaceError, match="has been reopened"):
        lent.detach()


def test_what_a_callback_creates_lasts_as_long_as_the_users_scope(manager):
    with manager.scope(ACT):
        with manager.lend() as lend:
            lent = lend(ACT, np.ones(2))
            kept = manager.dup(ACT, lent)
        assert (lent.is_valid, kept.tolist()) == (False, [1, 1])
    assert not kept.is_valid


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: Workspace(""), "name must be"),
        (lambda m: Workspace("w", max_bytes=-1), "'w': max_bytes"),
        (lambda m: Workspace("w", initial_bytes=2, max_bytes=1), "more than max_bytes"),
        (lambda m: Workspace("w", overallocation=float("nan")), "overallocation"),
        (lambda m: Workspace("w", spill="drop"), "got 'drop'"),
        (lambda m: WorkspaceManager({ACT: "w"}), "expected a Workspace"),
        (lambda m: WorkspaceManager({ACT: Workspace("main", 64)}), "two configurations"),
        (lambda m: m.scope("weights"), "not an array type"),
        (lambda m: m.create(INPUT, (-1,)), "negative"),
        (lambda m: m.create(INPUT, (1.5,)), "whole numbers"),
        (lambda m: m.create(INPUT, 1, object), "holds numbers"),
        (lambda m: m.leverage_to(ACT, [1]), "got a list"),
        (lambda m: m.set_helper_workspace(CONVOLUTION_WORKSPACE_KEY, b"abc"), "read-only"),
        (lambda m: m.set_helper_workspace(CONVOLUTION_WORKSPACE_KEY, np.ones(4)[::2]), "strided"),
    ],
)
def test_bad_arguments_are_named(manager, call, message):
    with pytest.raises(TileryError, match=message):
        call(manager)


def test_no_view_escapes_as_an_ndarray(manager):
    with manager.scope(ACT), pytest.raises(ArgumentError, match="only as a copy"):
        np.asarray(manager.create(ACT, 2), copy=False)
