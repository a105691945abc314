"""Building and running C programs against exported libraries."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from paths import ROOT

from tilery.runtime.system import cache, toolchain

EXAMPLE = ROOT / "examples" / "run_model.c"

QEMU_ARM = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]

needs_arm = pytest.mark.skipif(
    not (shutil.which(QEMU_ARM[0]) and Path(QEMU_ARM[2]).exists()),
    reason="needs qemu-user and libc6-arm64-cross",
)
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a system C compiler")


def build(folder, *arguments, target=None):
    """The program `main` in `folder`, by the system's compiler if there is one that will do."""
    arguments = ["-Wall", "-Werror", "-I.", *map(str, arguments), "-lpthread", "-o", "main"]
    if target is None and shutil.which("cc"):
        subprocess.run(["cc", *arguments], cwd=folder, check=True)
        return
    with cache.working_folder() as work:
        shutil.copytree(folder, work, dirs_exist_ok=True)
        # Zig would take half a minute to build its own runtime libraries, which nothing here needs.
        toolchain.cc([*arguments, "-O2", "-rtlib=none", "-Wl,-rpath,$ORIGIN"], work, target)
        shutil.copy(work / "main", folder)


def run(folder, *arguments, emulator=(), **options):
    return subprocess.run(
        [*emulator, "./main", *arguments], cwd=folder, capture_output=True, timeout=120, **options
    )


def run_example(folder, inputs, threads=2, emulator=()):
    """The bytes of every output, from the example program that was built in `folder`."""
    for number, array in enumerate(inputs):
        np.ascontiguousarray(array).tofile(folder / f"{number}.bin")
    done = run(folder, str(threads), *(f"{number}.bin" for number in range(len(inputs))), emulator=emulator)
    assert done.returncode == 0, done.stderr
    return done.stdout
