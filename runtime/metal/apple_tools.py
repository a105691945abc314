"""Apple's offline Metal compiler. Only a `.metallib` needs it, since macOS itself compiles source."""

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

_COMPILE_SECONDS, _ANSWER_SECONDS = 1800, 60
_ERROR_LETTERS = 2000


def xcrun(
    arguments: Sequence[str], folder: Path | None = None, seconds: float = _COMPILE_SECONDS
) -> str | None:
    """Run a tool, and return what went wrong, if anything."""
    try:
        done = subprocess.run(
            ["xcrun", *arguments], cwd=folder, capture_output=True, stdin=subprocess.DEVNULL, timeout=seconds
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if not done.returncode:
        return None
    message = done.stderr.decode(errors="replace").strip()
    return message[-_ERROR_LETTERS:] or f"it exited with status {done.returncode}"


def why_no_compiler(sdk: str = "macosx") -> str | None:
    """Why Apple's Metal compiler cannot be run, or None if it can. Even a Mac without it has xcrun."""
    if not shutil.which("xcrun"):
        return "xcrun was not found"
    if xcrun(["-sdk", sdk, "metal", "--version"], seconds=_ANSWER_SECONDS):
        return (
            f"Apple's Metal compiler is not installed: `xcrun -sdk {sdk} metal --version` fails. "
            "It comes with Xcode, and not with the command line tools; from Xcode 26 on, also run "
            "`xcodebuild -downloadComponent MetalToolchain`"
        )
    return None
