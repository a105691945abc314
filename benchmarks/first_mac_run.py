"""The first run on a Mac: check what emulation cannot, time the zoo beside peers, and write one report."""

import argparse
import contextlib
import copy
import importlib.metadata
import io
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tilery as ty
from benchmarks.measure import medians_in_turns, random_input, relative_error
from tilery import cli, zoo

Run = Callable[[], np.ndarray]
"""From an array on the host to one on the host, so that every engine pays for its copies and its wait."""
TOLERANCE = 1e-4


def session_run(graph: ty.Graph, x: np.ndarray, target: str) -> Run:
    session = ty.compile(graph, {"x": x.shape}, target=target)
    return lambda: session.run(x)["y"]


def pytorch(model: Any, x: np.ndarray, device: str) -> Run:
    import torch

    moved = copy.deepcopy(model).to(device)

    def run() -> np.ndarray:
        with torch.no_grad():
            result: np.ndarray = moved(torch.from_numpy(x).to(device)).cpu().numpy()
        return result

    return run


def onnx_runtime(model: Any, x: np.ndarray, provider: str) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import
    import onnxruntime

    from benchmarks.networks import export

    if provider not in onnxruntime.get_available_providers():  # it would silently take the CPU
        raise ImportError(f"ONNX Runtime has no {provider}")
    with tempfile.TemporaryDirectory() as folder:
        content = export(model, x.shape, Path(folder, "model.onnx")).read_bytes()
    session = onnxruntime.InferenceSession(content, providers=[provider])
    return lambda: session.run(["y"], {"x": x})[0]


def mlx(model: Any, x: np.ndarray) -> Run:
    """On MLX's default device, which on a Mac is the GPU."""
    from benchmarks.mlx_twin import Twin

    return partial(Twin(model), x)


def engines(name: str, x: np.ndarray, target: str) -> tuple[ty.Graph, dict[str, Callable[[], Run]]]:
    """The network, and how to load it in each engine. Beside the emulator, the peers only give results."""
    peers: dict[str, Callable[[], Run]] = {}
    try:
        from benchmarks import networks
    except ImportError:  # the peers' copies of the networks are written in PyTorch
        graph = zoo.NETWORKS[name].build()
    else:
        model = networks.twin(name)
        graph = networks.zoo_graph(name, model)
        device, provider = ("mps", "CoreML") if target == "metal" else ("cpu", "CPU")
        peers[f"PyTorch, {device}"] = partial(pytorch, model, x, device)
        peers[f"ONNX Runtime, {provider}"] = partial(onnx_runtime, model, x, f"{provider}ExecutionProvider")
        peers["MLX"] = partial(mlx, model, x)
    return graph, {f"Tilery, {target}": partial(session_run, graph, x, target), **peers}


def _told(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300].replace("|", "/")


def compare(name: str, options: argparse.Namespace) -> tuple[list[str], bool]:
    """A network's part of the report, and whether Tilery's result was right."""
    shape = zoo.NETWORKS[name].shape
    x = random_input((*shape[:2], options.size, options.size) if options.size else shape)
    graph, loaders = engines(name, x, options.target)
    ours, wanted = next(iter(loaders)), session_run(graph, x, "llvm")()
    runs, errors, problems = {}, {}, []
    for engine, load in loaders.items():
        try:
            run = load()
            errors[engine], runs[engine] = relative_error(run(), wanted), run
        except Exception as error:  # one engine's failure should not cost the others' figures
            problems.append(f"| {engine} | | {_told(error)} |")
    is_timed = options.target == "metal" and bool(runs)
    times = medians_in_turns(runs, options.rounds) if is_timed else {}
    lines = [f"## {name} at {x.shape}", "", "| Engine | ms | Error against Tilery's CPU |", "|---|---|---|"]
    for engine, difference in errors.items():
        time = f"{times[engine] * 1e3:.2f}" if is_timed else "not timed"
        lines.append(f"| {engine} | {time} | {difference:.1e} |")
    lines += problems
    if ours in runs:
        lines += ["", "```", str(ty.compile(graph, target=options.target).profile(x)), "```"]
    return lines, errors.get(ours, np.inf) <= TOLERANCE


def doctor(target: str) -> tuple[list[str], bool]:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = cli.main(["doctor", "--target", target])
    return ["## Self-test", "", "```", output.getvalue().rstrip(), "```"], status == 0


def machine() -> Iterator[str]:
    if sys.platform == "darwin":
        asked = ["sysctl", "-n", "hw.model", "machdep.cpu.brand_string"]
        yield from subprocess.run(asked, capture_output=True, text=True, check=False).stdout.splitlines()
    yield platform.platform()
    for package in ("torch", "onnxruntime", "mlx"):
        try:
            yield f"{package} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            yield f"{package} is not installed"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_mac_run", description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=zoo.NETWORKS, default=list(zoo.NETWORKS))
    parser.add_argument("--target", choices=("metal", "metal-emulated"), default="metal")
    parser.add_argument("--size", type=int, help="of the images; default: each network's own")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each engine takes")
    parser.add_argument("-o", "--output", type=Path, default=Path("metal-report.md"))
    options = parser.parse_args(arguments)
    parts = {"self-test": partial(doctor, options.target)}
    parts |= {name: partial(compare, name, options) for name in options.networks}
    lines, failed = [f"# Tilery on {options.target}", "", "; ".join(machine())], []

    def write(*more: str) -> None:
        """After each part, since a GPU that is at fault may end the process. It names no home folder."""
        lines.extend(("", *more))
        text, home = "\n".join(lines) + "\n", Path.home()
        options.output.write_text(text.replace(f"{home}{os.sep}", f"~{os.sep}"), "utf-8")

    for name, part in parts.items():
        print(f"{name} ...", flush=True)
        try:
            text, passed = part()
        except Exception as error:  # the other parts must still be told
            text, passed = [f"## {name}", "", _told(error)], False
        failed += [] if passed else [name]
        write(*text)
    write(f"FAILED: {', '.join(failed)}" if failed else "Every check passed.")
    print(f"{lines[-1]}\nThe report is in {options.output}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
