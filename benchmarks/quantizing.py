"""Quantize trained classifiers with `ty.quantize`, and measure speed, and error on unseen photographs."""

import argparse
import itertools
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

import tilery as ty
from benchmarks.library_networks import FirstOutput, export
from benchmarks.measure import medians_in_turns, relative_rms

SIZE = 224
SHAPE = (1, 3, SIZE, SIZE)
CALIBRATION = ("astronaut.png", "coffee.png", "motorcycle_left.png", "retina.jpg", "camera.png", "ihc.png")
UNSEEN = ("chelsea.png", "rocket.jpg", "hubble_deep_field.jpg", "coins.png")
"""Photographs that come with scikit-image."""
CROPS = 4

Trained = tuple[nn.Module, Sequence[float], Sequence[float]]
"""A model, and the mean and deviation that it expects its pixels to be normalized by."""


def _resnet50() -> Trained:
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True)
    return model, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]


def _vit() -> Trained:
    import transformers

    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return model, [0.5] * 3, [0.5] * 3


MODELS = {"resnet50": _resnet50, "vit_b16": _vit}


def crops(names: Sequence[str], mean: Sequence[float], deviation: Sequence[float]) -> list[np.ndarray]:
    """Random squares of each photograph, as batches of one."""
    import skimage.data

    random, found = np.random.default_rng(0), []
    for name in names:
        image = Image.open(Path(skimage.data.__file__).with_name(name)).convert("RGB")
        for _ in range(CROPS):
            side = int(min(image.size) * random.uniform(0.6, 1))
            left, top = (int(random.integers(size - side + 1)) for size in image.size)
            pixels = np.asarray(image.crop((left, top, left + side, top + side)).resize((SIZE, SIZE))) / 255
            found.append(((pixels - mean) / deviation).transpose(2, 0, 1)[None].astype(np.float32, order="C"))
    return found


def measure(name: str, folder: Path, cpus: Sequence[str]) -> None:
    model, mean, deviation = MODELS[name]()
    graph = ty.from_onnx(export(FirstOutput(model).eval(), SHAPE, folder / "model.onnx"))
    start = time.perf_counter()
    small = ty.quantize(graph, crops(CALIBRATION, mean, deviation), progress=False)
    print(f"{name}: {small.report.summary}; in {time.perf_counter() - start:.0f} s")
    unseen = crops(UNSEEN, mean, deviation)
    for cpu, threads in itertools.product(cpus, (1, 2)):
        target = "llvm" if cpu == "host" else {"kind": "llvm", "mcpu": cpu}
        compiled = partial(ty.compile, target=target, threads=threads)
        with compiled(graph) as wide, compiled(small) as narrow:
            error = relative_rms(*(np.stack([one.run(x)["y"] for x in unseen]) for one in (narrow, wide)))
            runs = {"wide": partial(wide.run, unseen[0]), "narrow": partial(narrow.run, unseen[0])}
            times = medians_in_turns(runs, rounds=5)
        print(
            f"  {cpu}, {threads} thread(s): {times['wide'] * 1e3:.1f} ms in float32, "
            f"{times['narrow'] * 1e3:.1f} in 8 bits, {times['wide'] / times['narrow']:.2f}×; "
            f"error {error:.3f} on unseen photographs",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantizing", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cpus", nargs="+", default=["host"], help="to compile for; haswell has no VNNI")
    options = parser.parse_args()
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder), options.cpus)


if __name__ == "__main__":
    main()
