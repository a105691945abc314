"""What MODEL names: an ONNX file, a graph file, a network of the zoo or an exported library."""

import argparse
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tilery as ty
from tilery import zoo
from tilery.cli import options
from tilery.cli.options import Shape, by_handle
from tilery.cli.replies import say, show_shape
from tilery.dsl import formats
from tilery.dsl.modes import checked_modes
from tilery.dsl.snapshot import take_snapshot
from tilery.loading import load_engine
from tilery.runtime import backends

RESIZE_COMMANDS = (ty.SessionMode.RESIZE_CHECK, ty.SessionMode.RESIZE_FIX)
GRAPHS = f"an .onnx or .tilery file, or one of {', '.join(zoo.NETWORKS)}"
MODELS = f"an .onnx, .tilery or exported file, or one of {', '.join(zoo.NETWORKS)}"


@dataclass(frozen=True)
class Input:
    """An array that a run needs.

    Attributes:
        sizes: None where a size is open.
        usual: Its shape if nothing else decides that.
        is_cropped: Whether it takes the central square of a photograph, as the zoo's classifiers do.
    """

    sizes: tuple[int | None, ...]
    dtype: np.dtype[Any]
    usual: Shape | None = None
    is_label: bool = False
    is_cropped: bool = False


@dataclass(frozen=True)
class Model:
    """A graph to compile, or a library that is loaded already.

    Attributes:
        path: None for a network of the zoo.
        outputs: Results first, and then exports.
        pixels: The default of --pixels.
    """

    source: ty.Graph | ty.Session
    path: Path | None
    inputs: Mapping[str, Input]
    outputs: tuple[str, ...]
    pixels: str = "0-1"

    @property
    def graph(self) -> ty.Graph:
        assert isinstance(self.source, ty.Graph)
        return self.source

    def typed_shapes(self, typed: Sequence[tuple[str | None, Shape]]) -> dict[str, Shape]:
        """By handle. Labels take their shape from their loss, and so are not among them."""
        shapes = by_handle(typed, [h for h, i in self.inputs.items() if not i.is_label], "input", "shape")
        for handle, shape in shapes.items():
            if len(shape) != len(sizes := self.inputs[handle].sizes):
                raise ty.ShapeError(
                    f"input {handle!r} is {show_shape(sizes)}, with {len(sizes)} axes, "
                    f"and got {show_shape(shape)}"
                )
        return shapes

    def complete(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """These shapes, and the usual ones for the other inputs."""
        whole = {}
        for handle, wanted in self.inputs.items():
            shape = shapes.get(handle, wanted.usual)
            if wanted.is_label:
                continue
            if shape is None:
                raise ty.ShapeError(
                    f"input {handle!r} is {show_shape(wanted.sizes)}; give its open sizes with --shape"
                )
            whole[handle] = shape
        return whole

    def with_labels(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """The complete `shapes`, and those that they give the labels."""
        if len(shapes) == len(self.inputs):
            return dict(shapes)
        if isinstance(self.source, ty.Session):
            raise ty.ArgumentError("a library that trains needs a file for each input and each of its labels")
        inferred = take_snapshot(self.graph)[0].infer(shapes)
        return {h: tuple(size for size in inferred[h] if isinstance(size, int)) for h in self.inputs}

    def session(
        self,
        shapes: Mapping[str, Shape],
        arguments: argparse.Namespace,
        max_shapes: Mapping[str, Shape] | None = None,
    ) -> ty.Session:
        """A session for these complete shapes, with the options of `add_session` and `add_limit`."""
        modes = [mode for mode in checked_modes(arguments.mode) if mode not in RESIZE_COMMANDS]
        if isinstance(self.source, ty.Session):
            session = self.source
            for mode in modes:
                session.set_mode(mode)
        else:
            session = ty.compile(
                self.source,
                shapes,
                modes=modes,
                threads=arguments.threads,
                records=arguments.records,
                precision=arguments.precision,
                max_shapes=max_shapes,
                memory_limit=arguments.memory_limit,
                **(options.device_of(arguments) if "tracker" in arguments else {}),
            )
        session.resize(shapes)  # RESIZE_DEFER waits for this
        return session


def make_generic(session: ty.Session, others: Iterable[Mapping[str, Shape]]) -> None:
    """Build kernels that are generic in each size in which any of `others` differs from the session's."""
    first, varied = session.shapes, set[tuple[str, int]]()
    session.set_mode(ty.SessionMode.RESIZE_CHECK)
    for shapes in others:
        axes = {(h, axis) for h in first for axis, size in enumerate(first[h]) if shapes[h][axis] != size}
        if not axes <= varied:  # each resize compiles, so only those that show something new are made
            session.resize(shapes)
            varied |= axes
    session.set_mode(ty.SessionMode.RESIZE_FIX)
    session.resize(first)


def open_model(arguments: argparse.Namespace) -> Model:
    """Any kind of model."""
    if Path(arguments.model).suffix.lower() not in backends.suffixes():
        return open_graph(arguments)
    _require_own_weights(arguments)
    given = {
        "--records": arguments.records,
        "--precision": arguments.precision != "float32",
        "--memory-limit": arguments.memory_limit is not None,
    }
    if flag := next(filter(given.get, given), None):
        raise ty.ArgumentError(f"an exported library keeps the kernels that it has; leave out {flag}")
    return _of_library(
        Path(arguments.model), ty.SessionConfig(threads=arguments.threads, **options.device_of(arguments))
    )


def open_graph(arguments: argparse.Namespace) -> Model:
    """A model that can be compiled."""
    name = arguments.model
    if name.lower() in zoo.NETWORKS:
        return _of_network(name.lower(), arguments)
    path = Path(name)
    suffix = path.suffix.lower()
    if suffix in (".onnx", ".tilery"):
        _require_own_weights(arguments)
    if suffix == ".onnx":
        return _of_graph(ty.from_onnx(path), path)
    if suffix == ".tilery":
        return _of_graph(ty.Graph.load(path), path)
    if suffix in backends.suffixes():
        raise ty.ArgumentError(f"{name} is compiled already; this command takes {GRAPHS}")
    problem = "is no kind of model that Tilery knows" if os.path.exists(name) else "is no file or zoo network"
    raise ty.ArgumentError(f"{name!r} {problem}; give {MODELS}")


def _require_own_weights(arguments: argparse.Namespace) -> None:
    if arguments.pretrained or arguments.weights:
        raise ty.ArgumentError(f"--pretrained and --weights are for zoo networks, and got {arguments.model}")


def _of_network(name: str, arguments: argparse.Namespace) -> Model:
    network = zoo.network(name)
    if arguments.pretrained and name != "resnet18":
        raise ty.ArgumentError(f"only resnet18 has pretrained weights; give {name} its own with --weights")
    graph = zoo.resnet18(pretrained=True) if arguments.pretrained else network.build()
    if arguments.weights:
        zoo.load_weights(graph, arguments.weights)
    # An image is scaled to the sizes that are not open.
    sizes = (None, *network.shape[1:]) if network.classifies else (None, network.shape[1], None, None)
    x = Input(sizes, np.dtype(np.float32), network.shape, is_cropped=network.classifies)
    return Model(graph, None, {"x": x}, ("y",), "imagenet" if network.classifies else "0-1")


def _of_graph(graph: ty.Graph, path: Path) -> Model:
    snapshot, _, _ = take_snapshot(graph)
    inputs = {}
    for node in (*graph.inputs, *graph.labels):
        sizes = tuple(size if isinstance(size, int) else None for size in node.shape)
        dtype = formats.array_dtype(snapshot.records[node.handle].encoding)
        known = [1 if size is None and axis == 0 else size for axis, size in enumerate(sizes)]
        usual = None if None in known else tuple(size for size in known if size is not None)
        inputs[node.handle] = Input(sizes, dtype, usual, node.handle in snapshot.labels)
    return Model(graph, path, inputs, snapshot.outputs)


def _of_library(path: Path, config: ty.SessionConfig) -> Model:
    engine, inputs = load_engine(path, config), {}
    for port in engine.manifest["inputs"]:
        sizes = tuple(None if axis in port["open_axes"] else size for axis, size in enumerate(port["shape"]))
        inputs[port["name"]] = Input(sizes, np.dtype(port["dtype"]), tuple(port["shape"]), "labels" in port)
    return Model(ty.Session(engine), path, inputs, tuple(port["name"] for port in engine.manifest["outputs"]))


def note_unused_modes(arguments: argparse.Namespace) -> None:
    """Say so if a resize command was given, to a command that does nothing with it."""
    if unused := [mode.name.lower() for mode in RESIZE_COMMANDS if mode in arguments.mode]:
        say(
            "note",
            f"--mode {','.join(unused)} has no effect here. Kernels for many sizes come from "
            "`tilery run --mode resize_fix` on a graph, or from `tilery export --max-shape`",
        )
