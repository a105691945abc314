"""What weights take in memory and in an exported library, as multiples of the float32 ONNX file.

    python -m benchmarks.weights [--models FOLDER] [vit_b16] [resnet50] [large] [libraries]

Each figure comes from a process of its own. It needs Linux, for the peak.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tilery as ty
from benchmarks.measure import random_input, resident_bytes
from benchmarks.readings import MIB, Reading

IMAGE = (1, 3, 224, 224)
LARGE_WIDTH, LARGE_LAYERS = 4096, 16
"""Dense layers with 1 GiB of weights in all."""
SHAPES = {"vit_b16": IMAGE, "resnet50": IMAGE, "large": (1, LARGE_WIDTH)}
MOST_GROWTH = {"vit_b16": 1.25, "resnet50": 1.7}
MOST_PEAK = 2.3
MOST_LIBRARY = {"float32, open batch": 1.3, "16bit": 0.7, "8bit": 0.35}


def _network(name: str) -> Any:
    import torch
    from torch import nn

    from benchmarks import networks

    class Vit(nn.Module):
        def __init__(self, width: int = 768) -> None:
            super().__init__()
            self.patches = nn.Conv2d(3, width, 16, 16)
            self.token = nn.Parameter(0.02 * torch.randn(1, 1, width))
            self.positions = nn.Parameter(0.02 * torch.randn(1, 197, width))
            blocks = (
                nn.TransformerEncoderLayer(width, 12, 4 * width, 0, "gelu", batch_first=True, norm_first=True)
                for _ in range(12)
            )
            self.blocks, self.head = nn.Sequential(*blocks, nn.LayerNorm(width)), nn.Linear(width, 1000)

        def forward(self, x: torch.Tensor) -> Any:
            tokens = torch.cat([self.token, self.patches(x).flatten(2).transpose(1, 2)], 1)
            return self.head(self.blocks(tokens + self.positions)[:, 0])

    torch.manual_seed(0)
    if name == "large":
        layers = (m for _ in range(LARGE_LAYERS) for m in (nn.Linear(LARGE_WIDTH, LARGE_WIDTH), nn.ReLU()))
        return nn.Sequential(*layers).eval()
    return Vit().eval() if name == "vit_b16" else networks.twin(name)


def _write(name: str, path: str) -> None:
    from benchmarks import networks

    networks.export(_network(name), SHAPES[name], Path(path))


def _session(name: str, path: str) -> dict[str, int]:
    """The process has compiled a small model before, so that TVM, LLVM and onnx do not count."""
    import onnx.parser

    small = '<ir_version: 8, opset_import: ["": 17]> g (float[4] x) => (float[4] y) {y = Relu(x)}'
    ty.compile(ty.from_onnx(onnx.parser.parse_model(small))).run(random_input((4,)))
    x, start = random_input(SHAPES[name]), resident_bytes()
    graph = ty.from_onnx(path)
    session = ty.compile(graph, {"x": x.shape}, threads=1)
    session.run(x)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    peak = int(status["VmHWM"].split()[0]) * 1024
    return {"growth": resident_bytes() - start, "peak": peak - start, "planned": session.plan.resident_bytes}


def _library(kind: str, path: str) -> int:
    from benchmarks.precisions import at_precision
    from benchmarks.workloads import Workload

    model = Path(path)
    if kind == "8bit":
        model = at_precision(Workload("", model, {"x": random_input(IMAGE)}, ["y"], None), kind).path
    precision, largest = "16bit" if kind == "16bit" else "float32", None
    is_open = kind not in ("16bit", "8bit")
    graph = ty.from_onnx(model, (None, *IMAGE[1:]) if is_open else None)
    session = ty.compile(graph, {"x": IMAGE}, threads=1, precision=precision)
    if is_open:
        largest = {"x": (8, *IMAGE[1:])}
        session.set_mode(ty.SessionMode.RESIZE_CHECK)
        session.resize(largest)
        session.set_mode(ty.SessionMode.RESIZE_FIX)
    with tempfile.TemporaryDirectory() as folder:
        session.export(library := Path(folder) / "model.so", max_shapes=largest)
        return library.stat().st_size


def _in_child(function: str, *arguments: object) -> Any:
    code = f"import json, sys, benchmarks.weights as w; print(json.dumps(w.{function}(*sys.argv[1:])))"
    output = subprocess.check_output([sys.executable, "-c", code, *map(str, arguments)])
    return json.loads(output.splitlines()[-1])


def _model(name: str, folder: Path) -> Path:
    if not (path := folder / f"{name}.onnx").exists():
        _in_child("_write", name, path)
    return path


def sessions(name: str, folder: Path) -> Iterator[Reading]:
    path = _model(name, folder)
    size, found = path.stat().st_size, _in_child("_session", name, path)
    growth, peak, planned = (found[key] / size for key in ("growth", "peak", "planned"))
    subject = f"{name}, {size / MIB:.0f} MiB"
    if name in MOST_GROWTH:
        yield Reading(
            f"{subject}, growth (plan {planned:.2f}, peak {peak:.2f})", growth, MOST_GROWTH[name], "×"
        )
    else:
        yield Reading(f"{subject}, peak (plan {planned:.2f}, growth {growth:.2f})", peak, MOST_PEAK, "×")


def libraries(folder: Path) -> Iterator[Reading]:
    path = _model("resnet50", folder)
    for kind, most in MOST_LIBRARY.items():
        yield Reading(
            f"resnet50's library, {kind}", _in_child("_library", kind, path) / path.stat().st_size, most, "×"
        )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.weights", description=__doc__)
    parser.add_argument("names", nargs="*", default=[*SHAPES, "libraries"])
    parser.add_argument("--models", type=Path, help="a folder in which to keep the ONNX files")
    options, missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.models or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.names:
            for reading in libraries(folder) if name == "libraries" else sessions(name, folder):
                print(reading, flush=True)
                missed |= not reading.met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
