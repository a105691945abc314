import collections
import gc
import os
import socket
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the further seeds and networks")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--thorough"):
        return
    quick, left_out, seen = [], [], collections.Counter()
    for item in items:
        if item.get_closest_marker("thorough"):
            left_out.append(item)
            continue
        sample, test = item.get_closest_marker("one_in"), item.nodeid.partition("[")[0]
        (left_out if sample and seen[test] % sample.args[0] else quick).append(item)
        seen[test] += 1
    config.hook.pytest_deselected(items=left_out)
    items[:] = quick


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of PyTorch and TVM


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, worker_id):
    """Tests never touch the user's kernel cache, unless TILERY_CACHE_DIR asks them to. Workers share one."""
    own = tmp_path_factory.getbasetemp()
    shared = (own if worker_id == "master" else own.parent) / "kernel-cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILERY_CACHE_DIR", os.environ.get("TILERY_CACHE_DIR") or str(shared))
        yield


@pytest.fixture(scope="session", autouse=True)
def children_without_pytorch(tmp_path_factory):
    """As for most users. Each child that imports TVM would otherwise spend seconds importing it too."""
    folder = tmp_path_factory.mktemp("no-torch")
    (folder / "torch.py").write_text("raise ImportError('hidden by the tests')")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def own_jupyter(tmp_path, monkeypatch):
    """Kernels are this environment's Python, activated or not, and the user's settings are left alone."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("JUPYTER_PREFER_ENV_PATH", "1")
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.fixture(params=["llvm", "metal-emulated"])
def target(request):
    """The emulator runs each dispatch in both thread orders."""
    return request.param
