"""A wheel holds every file, and importing the package stays light."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SETUP = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def source_files():
    """Each file's path, by the path that it is installed under. Symlinked folders are not followed."""
    files = {}
    for package, folder in SETUP["package-dir"].items():
        for parent, _, names in os.walk(ROOT / folder):
            for path in (Path(parent, name) for name in names):
                if "__pycache__" not in path.parts and not path.name.startswith("."):
                    files[Path(*package.split("."), path.relative_to(ROOT / folder))] = path
    return files


def test_every_package_is_listed():
    packages = {".".join(path.parent.parts) for path in source_files() if path.suffix == ".py"}
    assert packages == set(SETUP["packages"])


def test_every_data_file_is_listed():
    listed = set()
    for package, patterns in SETUP["package-data"].items():
        for pattern in patterns:
            matches = {path.resolve() for path in ROOT.joinpath(*package.split(".")).glob(pattern)}
            assert matches, f"{package} has no {pattern}"
            listed |= matches
    assert listed == {path.resolve() for path in source_files().values() if path.suffix != ".py"}


def test_symlinks_mirror_the_package_folders():
    for package, folder in SETUP["package-dir"].items():
        assert ROOT.joinpath(*package.split(".")).resolve() == (ROOT / folder).resolve()


WITH_A_WRONG_FFI = """
import sys
from importlib import metadata

version = metadata.version
metadata.version = lambda name: "0.1.15" if name == "apache-tvm-ffi" else version(name)
import tilery as ty, tilery.cli

graph = ty.Graph(ty.relu(ty.tensor("x", (1,))))
for action in (ty.compile, lambda graph: ty.tune(graph, budget_s=1)):
    try:
        action(graph)
    except ty.ToolchainError as error:
        print(error)
assert tilery.cli.main(["doctor"]) == 1 and "tvm" not in sys.modules
"""


def test_a_wrong_tvm_ffi_gets_the_command_that_fixes_it():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (pin,) = [need for need in needs if need.startswith("apache-tvm-ffi")]
    said = subprocess.check_output([sys.executable, "-c", WITH_A_WRONG_FFI], text=True)
    assert said.count(f"found 0.1.15. Run: pip install {pin}") >= 3


@pytest.mark.parametrize("code", ["import tilery", "from tilery import zoo; zoo.unet()"])
def test_imports_stay_light(code):
    script = f"{code}; import sys; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not modules & {"tvm", "tvm_ffi", "matplotlib", "onnx", "torch", "huggingface_hub"}
