"""Run a model on images or .npy files.

Files that name no handle go to the inputs, or the outputs, in order. An image is scaled to
the height and width that the model declares, or to --shape. A model with one input takes
any number of files; {name} in an output then stands for each one's name. Each new size
compiles kernels, unless --mode resize_fix builds one set for all the files.

examples:
  tilery run mnist.onnx digit.png
  tilery run resnet18 --pretrained photo.jpg
  tilery run candy.onnx photo.jpg --pixels 0-255 -o styled.png
  tilery run blend.tilery a=left.npy b=right.npy -o y=sum.npy -o everything.npz
  tilery run model.so photos/*.jpg -o 'results/{name}.png'
"""

import argparse
import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tilery as ty
from tilery import zoo
from tilery.cli import models, options, outputs
from tilery.cli.inputs import read_inputs, shapes_of
from tilery.cli.replies import Reply, say, show_shape

PLACEHOLDER = "{name}"
TOP = 5


@dataclass(frozen=True)
class _Job:
    """One run: the file for each input, and the outputs for each file."""

    sources: Mapping[str, Path]
    destinations: list[tuple[Path, tuple[str, ...]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, models.MODELS)
    options.add_weights(parser)
    options.add_inputs(parser, "an image or a .npy file")
    parser.add_argument(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="[HANDLE=]FILE",
        help="write an output as .npy or as an image, or all of them as .npz; repeatable",
    )
    options.add_session(parser)
    options.add_limit(parser)
    options.add_device(parser)


def execute(arguments: argparse.Namespace) -> Reply:
    model = models.open_model(arguments)
    jobs = [
        _Job(files, _destinations(model, files, arguments.output)) for files in _sources(model, arguments)
    ]
    read = [path for job in jobs for path in job.sources.values()] + ([model.path] if model.path else [])
    read += [arguments.weights] if arguments.weights else []
    outputs.require_writable((path for job in jobs for path, _ in job.destinations), read)
    classes = zoo.imagenet_classes() if arguments.pretrained else None

    runs: list[dict[str, Any]] = []
    session = None
    with contextlib.ExitStack() as stack:
        for job in jobs:
            run: dict[str, Any] = {"inputs": job.sources, "outputs": {}, "written": []}
            runs.append(run)
            try:
                arrays = read_inputs(model, job.sources, arguments)
                shapes = shapes_of(model, arrays, arguments)
                if session is None:
                    session = stack.enter_context(model.session(shapes, arguments))
                    if ty.SessionMode.RESIZE_FIX in arguments.mode and isinstance(model.source, ty.Graph):
                        models.make_generic(session, _readable_shapes(model, jobs, arguments))
                    else:
                        models.note_unused_modes(arguments)
                session.resize(shapes)
                results = session.run(arrays)
                for path, handles in job.destinations:
                    outputs.write(path, {h: results[h] for h in handles}, arguments.pixels or model.pixels)
                    run["written"].append(path)
            except (ty.FileError, ty.ShapeError, ty.DTypeError, ty.MemoryLimitError) as error:
                if len(jobs) == 1:
                    raise
                run["error"] = str(error)  # one bad file must not cost the results of the others
            else:
                run["outputs"] = _summaries(results, classes)
    if model.path is None and not (arguments.pretrained or arguments.weights):
        say("note", f"{arguments.model} has seeded weights, and has not been trained")
    errors = [run["error"] for run in runs if "error" in run]
    failure = f"{len(errors)} of {len(runs)} files failed; the first: {errors[0]}" if errors else None
    return Reply({"runs": runs}, "\n".join(_text(run, len(runs) > 1) for run in runs), failure)


def _readable_shapes(
    model: models.Model, jobs: list[_Job], arguments: argparse.Namespace
) -> Iterator[dict[str, options.Shape]]:
    for job in jobs:
        with contextlib.suppress(ty.TileryError):  # it is reported when the job's turn comes
            yield shapes_of(model, read_inputs(model, job.sources, arguments), arguments)


def _sources(model: models.Model, arguments: argparse.Namespace) -> list[dict[str, Path]]:
    named = [options.named_file(text, model.inputs) for text in arguments.inputs]
    groups = [[item] for item in named] if named and len(model.inputs) == 1 else [named]
    sources = [options.by_handle(group, model.inputs, "input", "file") for group in groups]
    if missing := [handle for handle in model.inputs if handle not in sources[0]]:
        raise ty.ArgumentError(f"give an image or a .npy file for input {', '.join(map(repr, missing))}")
    if len(sources) > 1 and not all(PLACEHOLDER in text for text in arguments.output):
        raise ty.ArgumentError(f"with several files, an output needs {PLACEHOLDER}, as in -o '{{name}}.npy'")
    return sources


def _destinations(
    model: models.Model, sources: Mapping[str, Path], typed: list[str]
) -> list[tuple[Path, tuple[str, ...]]]:
    name = next((path.stem for path in sources.values()), "output")
    archives, singles = [], []
    for text in typed:
        handle, pattern = options.named_file(text, model.outputs)
        path = Path(str(pattern).replace(PLACEHOLDER, name))
        if outputs.format_of(path) == "npz" and handle is None:
            archives.append((path, model.outputs))
        else:
            singles.append((handle, path))
    chosen = options.by_handle(singles, model.outputs, "output", "file")
    return [*((path, (handle,)) for handle, path in chosen.items()), *archives]


def _summaries(results: Mapping[str, Any], classes: list[str] | None) -> dict[str, dict[str, Any]]:
    summaries = {}
    for name, array in outputs.arrays_in(results).items():
        summaries[name] = _summary(array)
        if name in results and array.ndim > 1 and array.size == array.shape[1] > 1:  # a score for each class
            scores = array.ravel().astype(np.float64)
            summaries[name]["top"] = [
                {"index": i, "value": scores[i]} | ({"name": classes[i]} if classes else {})
                for i in np.argsort(-scores, kind="stable")[:TOP]
            ]
    return summaries


def _summary(array: np.ndarray) -> dict[str, Any]:
    summary: dict[str, Any] = {"shape": array.shape, "dtype": array.dtype.name}
    finite = array[np.isfinite(array)]
    statistics = (finite.min(), finite.mean(dtype=np.float64), finite.max()) if finite.size else [np.nan] * 3
    summary |= dict(zip(("min", "mean", "max"), statistics, strict=True))
    return summary | {"not_finite": array.size - finite.size}


def _text(run: Mapping[str, Any], is_headed: bool) -> str:
    lines = [f"{path}:" for path in run["inputs"].values() if is_headed]
    lines += [_line(name, summary) for name, summary in run["outputs"].items()]
    lines += [f"wrote {path}" for path in run["written"]]
    return "\n".join([*lines, f"failed: {run['error']}"] if "error" in run else lines)


def _line(name: str, summary: Mapping[str, Any]) -> str:
    statistics = ", ".join(f"{key} {summary[key]:.4g}" for key in ("min", "mean", "max"))
    if not summary["shape"]:
        statistics = f"{summary['mean']:.6g}"
    line = f"{name}: {summary['dtype']} {show_shape(summary['shape'])}, {statistics}"
    if summary["not_finite"]:
        line += f", and {summary['not_finite']} NaN or infinite"
    for top in summary.get("top", ()):
        line += f"\n  {top['index']:4}  {top['value']:9.4g}  {top.get('name', '')}".rstrip()
    return line
