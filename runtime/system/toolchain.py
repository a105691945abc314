"""The C compiler and linker, which the ziglang package brings."""

import importlib.util
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tilery.dsl.errors import ToolchainError
from tilery.runtime.system.cache import cache_folder
from tilery.schedules.machine import architecture_of

CORE = Path(__file__).parents[1] / "core"


def host_platform() -> tuple[str, str]:
    """This machine's architecture and system."""
    architecture = architecture_of(platform.machine())
    return architecture, "macos" if sys.platform == "darwin" else "linux"


def target_for(architecture: str, system: str) -> str:
    """Zig's name for a platform. The system is an old one, so that the result loads on any since."""
    return f"{architecture}-macos.11.0" if system == "macos" else f"{architecture}-linux-gnu.2.28"


def host_target() -> str:
    return target_for(*host_platform())


def identity() -> str:
    """What, besides its inputs, decides a linked library."""
    from importlib import metadata  # slow to import

    return f"zig {metadata.version('ziglang')} {host_target()}"


def core_sources() -> list[Path]:
    return sorted(CORE.glob("*.c"))


def cc(arguments: Sequence[str | Path], folder: Path, target: str | None = None) -> None:
    """Run the compiler in a working folder."""
    _zig(["cc", "-target", target or host_target(), *arguments], folder)


def clang(arguments: Sequence[str | Path], folder: Path, target: str) -> None:
    """Run plain clang, which unlike `cc` takes any language and adds no options of its own."""
    architecture, system = target.split("-")[:2]
    triple = f"{architecture}-linux-gnu" if system == "linux" else f"{architecture}-apple-macos11"
    _zig(["clang", "-target", triple, *arguments], folder)


def _zig(arguments: Sequence[str | Path], folder: Path) -> None:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise ToolchainError("Tilery links kernels with the ziglang package. Run: pip install ziglang")
    store = cache_folder() / "zig" if folder.parent == cache_folder() else folder / "zig"
    environment = os.environ | {
        "ZIG_GLOBAL_CACHE_DIR": str(store),
        "ZIG_LOCAL_CACHE_DIR": str(folder / "zig"),
    }
    command = [Path(package.origin).with_name("zig"), *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode and store != folder / "zig":  # its own cache may be what is damaged
        environment["ZIG_GLOBAL_CACHE_DIR"] = str(folder / "zig")
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, stdin=subprocess.DEVNULL
        )
    if done.returncode:
        raise ToolchainError(f"the C compiler failed: {done.stderr.decode(errors='replace').strip()[-2000:]}")


def link_file(inputs: Sequence[str | Path], folder: Path, target: str | None = None) -> Path:
    """A shared library. Zig's own runtime is left out: nothing needs it, and it takes seconds to build."""
    cc(
        ["-shared", "-O2", "-s", "-nostdlib", *inputs, "-lc", "-lm", "-lpthread", "-o", "linked.so"],
        folder,
        target,
    )
    return folder / "linked.so"


def link(inputs: Sequence[str | Path], folder: Path, target: str | None = None) -> bytes:
    return link_file(inputs, folder, target).read_bytes()
