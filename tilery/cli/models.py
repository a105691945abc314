"""What MODEL names: an ONNX file, a graph file, a network of the zoo or an exported library."""

import argparse
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tilery as ty
from tilery import zoo
from tilery.cli.options import Shape, by_handle
from tilery.cli.replies import show_shape
from tilery.dsl import formats
from tilery.dsl.snapshot import take_snapshot

LIBRARY_SUFFIXES = (".so", ".dylib")
GRAPHS = f"an .onnx or .tilery file, or one of {', '.join(zoo.NETWORKS)}"
MODELS = f"an .onnx, .tilery, .so or .dylib file, or one of {', '.join(zoo.NETWORKS)}"


@dataclass(frozen=True)
class Input:
    """An array that a run needs.

    Attributes:
        sizes: None where a size is open.
        usual: Its shape if nothing else decides that.
    """

    sizes: tuple[int | None, ...]
    dtype: np.dtype[Any]
    usual: Shape | None = None
    is_label: bool = False


@dataclass(frozen=True)
class Model:
    """A graph to compile, or a library that is loaded already.

    Attributes:
        path: None for a network of the zoo.
        outputs: Results first, and then exports.
    """

    source: ty.Graph | ty.Session
    path: Path | None
    inputs: Mapping[str, Input]
    outputs: tuple[str, ...]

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
        inferred = take_snapshot(self.graph)[0].infer(shapes)
        return {h: tuple(size for size in inferred[h] if isinstance(size, int)) for h in self.inputs}

    def session(self, shapes: Mapping[str, Shape], arguments: argparse.Namespace) -> ty.Session:
        """A session for these complete shapes, with the options of `add_session`."""
        if isinstance(self.source, ty.Session):
            session = self.source
            for mode in arguments.mode:
                session.set_mode(mode)
        else:
            session = ty.compile(
                self.source,
                shapes,
                modes=arguments.mode,
                threads=arguments.threads,
                records=arguments.records,
            )
        session.resize(shapes)  # RESIZE_DEFER waits for this
        return session


def open_model(arguments: argparse.Namespace) -> Model:
    """Any kind of model."""
    if Path(arguments.model).suffix.lower() not in LIBRARY_SUFFIXES:
        return open_graph(arguments.model)
    if arguments.records:
        raise ty.ArgumentError("an exported library keeps the kernels that it has; leave out --records")
    return _of_library(Path(arguments.model), arguments.threads)


def open_graph(name: str) -> Model:
    """A model that can be compiled."""
    path = Path(name)
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        return _of_graph(ty.from_onnx(path), path)
    if suffix == ".tilery":
        return _of_graph(ty.Graph.load(path), path)
    if network := zoo.NETWORKS.get(name.lower()):
        graph = network.build()
        # An image is scaled to the sizes that are not open.
        sizes = (None, *network.shape[1:]) if network.classifies else (None, network.shape[1], None, None)
        return Model(graph, None, {"x": Input(sizes, np.dtype(np.float32), network.shape)}, ("y",))
    if suffix in LIBRARY_SUFFIXES:
        raise ty.ArgumentError(f"{name} is compiled already; this command takes {GRAPHS}")
    problem = "is no kind of model that Tilery knows" if os.path.exists(name) else "is no file or zoo network"
    raise ty.ArgumentError(f"{name!r} {problem}; give {MODELS}")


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


def _of_library(path: Path, threads: int | None) -> Model:
    raise ty.UnsupportedError("this version cannot load an exported library")
