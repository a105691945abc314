"""Installing as a stranger would, into new environments. `make install-test` runs this file."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHONS = os.environ.get("PYTHONS", "").split() or [sys.executable]
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
FIRST_EXAMPLE = next(example for example in EXAMPLES if "pretrained" not in example)
"""The first that needs no extra."""
LOADING = """
import numpy, tilery
assert numpy.isfinite(tilery.load("style.so").run(numpy.ones((1, 3, 32, 32)))["y"]).all()
"""


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module", params=["wheel", "git"])
def requirement(request, tmp_path_factory):
    """Both hold what is committed, and nothing else."""
    if request.param == "git":
        return f"git+{ROOT.as_uri()}"
    folder = tmp_path_factory.mktemp("clone")
    output_of("git", "clone", ROOT, folder)
    output_of(sys.executable, "-m", "build", folder)  # the sdist, and from that the wheel
    (wheel,) = folder.glob("dist/*.whl")
    return wheel


@pytest.mark.parametrize("python", PYTHONS)
def test_it_runs_and_exports_with_no_c_compiler(python, requirement, tmp_path):
    programs = tmp_path / "venv" / "bin"
    output_of(python, "-m", "venv", programs.parent)
    output_of(programs / "python", "-m", "pip", "install", "--only-binary=:all:", requirement)
    bare = {"cwd": tmp_path, "env": {"PATH": str(programs), "HOME": str(tmp_path)}}

    assert "lower bound" in output_of("python", "-c", FIRST_EXAMPLE, **bare)
    output_of("tilery", "export", "style", "--shape", "1x3x32x32", "-o", "style.so", **bare)
    output_of("python", "-c", LOADING, **bare)

    (packages,) = programs.parent.glob("lib/python*/site-packages")
    (record,) = packages.glob("tilery-*.dist-info/RECORD")
    installed = {line.split("/")[0] for line in record.read_text().splitlines()}
    assert installed == {"..", "tilery", record.parent.name}  # the first holds the command
