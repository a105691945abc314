"""Import the smallest member of every timm family and every torchvision model, and compare with PyTorch."""

import argparse
import copy
import io
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import torch

import tilery as ty
from benchmarks.library_networks import library_network
from benchmarks.measure import random_input, relative_error

TOLERANCE = 1e-3
MEMBERS_WEIGHED = 4
"""Of a timm family, so many with the smallest-sounding names are built to find the smallest."""
SMALL = (
    "atto",
    "femto",
    "pico",
    "nano",
    "xxs",
    "tiny",
    "_ti",
    "xs",
    "b0",
    "t0",
    "s0",
    "m0",
    "_t",
    "small",
    "_s",
)


def _exported(dynamo: bool) -> Callable[[Any, torch.Tensor], ty.Graph]:
    def through_onnx(model: Any, x: torch.Tensor) -> ty.Graph:
        file: Any = io.BytesIO()
        try:
            program = torch.onnx.export(model, (x,), None if dynamo else file, dynamo=dynamo, verbose=False)
            written = program.model_proto.SerializeToString() if program else file.getvalue()
            onnx.checker.check_model(written)
        except Exception as error:  # the exporters' errors have no common base
            raise ExporterError(type(error).__name__) from error
        return ty.from_onnx(written)

    return through_onnx


class ExporterError(Exception):
    """The exporter failed, or wrote a file that is not valid ONNX."""


ROUTES = {"torch": ty.from_torch, "default": _exported(True), "torchscript": _exported(False)}


def timm_members() -> Iterator[str]:
    import timm

    def weights(name: str) -> int:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in timm.create_model(name).parameters())

    for family in timm.list_modules():
        names = timm.list_models(module=family, exclude_filters="test_*")
        names.sort(key=lambda name: next((n for n, word in enumerate(SMALL) if word in name), len(SMALL)))
        if names:
            yield f"timm/{min(names[:MEMBERS_WEIGHED], key=weights)}"


def torchvision_members() -> Iterator[str]:
    """Those that take images or clips. `whole_models` has the detectors and an optical flow."""
    from torchvision import models

    for kind in (models, models.segmentation, models.video):
        yield from (f"torchvision/{name}" for name in models.list_models(kind))


def size_for(name: str) -> int:
    import timm

    library, _, own = name.partition("/")
    config = timm.models.get_pretrained_cfg(own) if library == "timm" else None
    usual = 112 if own in ("r3d_18", "mc3_18", "r2plus1d_18") else 299 if "inception" in own else 224
    return int(config.input_size[-1]) if config else usual


def rounding_error(model: Any, x: np.ndarray, in_float32: np.ndarray) -> float:
    """PyTorch's own, which tells a fault from an untrained network that amplifies every rounding."""
    with torch.no_grad():
        return relative_error(in_float32, copy.deepcopy(model).double()(torch.from_numpy(x).double()).numpy())


def verdict(route: str, model: Any, x: np.ndarray, wanted: np.ndarray) -> tuple[str, str]:
    def error_with(**options: Any) -> float:
        with ty.compile(graph, **options) as session:
            return relative_error(next(iter(session.run(x).values())), wanted)

    try:
        graph = ROUTES[route](model, torch.from_numpy(x))
        error = error_with()
    except ExporterError as cause:
        return "no export", str(cause)
    except ty.TileryError as refusal:
        return "REFUSED", str(refusal)[:300]
    if error <= TOLERANCE:
        return "matches", f"{error:.1e}"
    strict, own = error_with(precision="strict"), rounding_error(model, x, wanted)
    return (
        "DIFFERS",
        f"{error:.1e}; with precision='strict', {strict:.1e}; PyTorch from its float64, {own:.1e}",
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["timm", "torchvision"], help="a library, or LIBRARY/NAME"
    )
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    options, totals = parser.parse_args(), Counter[str]()
    libraries = {"timm": timm_members, "torchvision": torchvision_members}
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", ty.SlowPathWarning)
    for name in (
        name for given in options.models for name in (libraries[given]() if given in libraries else [given])
    ):
        model, shape = library_network(name, size_for(name))
        x = random_input(shape)
        with torch.no_grad():
            wanted = model(torch.from_numpy(x)).numpy()
        for route in options.routes:
            outcome, note = verdict(route, model, x, wanted)
            totals[outcome] += 1
            print(f"{name:<48}{route:<13}{outcome:<10}{note}", flush=True)
    print(dict(totals))
    return int(totals["REFUSED"] + totals["DIFFERS"] > 0)


if __name__ == "__main__":
    sys.exit(main())
