"""The kernel cache."""

import shutil
import subprocess
import sys

import pytest
from networks import assert_runs_right, noise, small_graph

import tilery as ty
from tilery.runtime.system import cache

X = noise(1, 3, 12, 10)


def compile_count(graph=None):
    session = ty.compile(graph or small_graph(), {"x": X.shape})
    if graph is None:
        assert_runs_right(session, X)
    return session.kernels_compiled


def stack(*activations):
    h = ty.image("x", 3)
    for number, activation in enumerate(activations):
        h = activation(ty.conv(h, 8 + 8 * number, 3, padding=1))
    return ty.Graph(h)


def test_changing_one_activation_compiles_one_kernel(empty_cache):
    assert compile_count(stack(ty.relu, ty.relu, ty.relu)) > 3
    assert compile_count(stack(ty.relu, ty.relu, ty.relu)) == 0
    assert compile_count(stack(ty.relu, ty.tanh, ty.relu)) == 1


def test_another_process_finds_the_kernels(empty_cache):
    script = (
        "import tilery as ty; y = ty.instance_norm(ty.conv(ty.image('x', 3, 9, 9, batch=1), 16, 3));"
        "print(ty.compile(ty.Graph(y)).kernels_compiled)"
    )
    exec(script)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("0\n", "")


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-9] + b"x" * 9])
def test_damaged_entries_are_rebuilt(empty_cache, damage):
    count = compile_count()
    for path in (empty_cache / "kernels").iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert compile_count() == count
    assert compile_count() == 0


def test_a_session_outlives_the_cache(empty_cache):
    session = ty.compile(small_graph(), {"x": X.shape})
    shutil.rmtree(empty_cache)
    assert_runs_right(session, X)
    assert_runs_right(session, noise(1, 3, 4, 4))


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path / "a file" / "кэш"))
    assert compile_count() == compile_count() > 0


def test_the_cache_keeps_to_its_limit_and_to_what_is_used(empty_cache, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE_BYTES", "16000")
    for number in range(100):
        cache.write(f"entry{number}", bytes(1000))
    assert sum(path.stat().st_size for path in (empty_cache / "kernels").iterdir()) <= 16000
    assert cache.read("entry99") == bytes(1000)
    assert cache.read("entry0") is None
