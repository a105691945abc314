"""Write a model as one library, with a C header beside it.

The library needs neither Python nor TVM. Sizes in which --max-shape differs from the input's
shape stay open, up to those of --max-shape.

examples:
  tilery export model.onnx -o model.so
  tilery export resnet18 --pretrained -o resnet.so --target aarch64 --prefix resnet
  tilery export style -o style.so --shape 1x3x256x256 --max-shape 1x3x1080x1920
"""

import argparse
from pathlib import Path

import tilery as ty
from tilery.cli import models, options
from tilery.cli.outputs import require_writable
from tilery.cli.replies import Reply, show_shape
from tilery.dsl.display import show_bytes
from tilery.runtime import backends


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, models.GRAPHS)
    options.add_weights(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="a .so, .dylib, .metal or .metallib"
    )
    parser.add_argument(
        "--max-shape",
        action="append",
        default=[],
        type=options.shape,
        metavar="[HANDLE=]SHAPE",
        help="an input's largest shape; repeat it for each input",
    )
    parser.add_argument(
        "--target",
        type=str.lower,
        help="x86-64-v2, x86-64-v3, x86-64-v4, aarch64, apple-m1 to apple-m5, metal or metal-ios; "
        "default: this CPU",
    )
    parser.add_argument("--prefix", default="tilery", help="of the C functions; default: %(default)s")
    options.add_session(parser)
    options.add_limit(parser)


def execute(arguments: argparse.Namespace) -> Reply:
    models.note_unused_modes(arguments)
    model, library = models.open_graph(arguments), arguments.output
    files = [library, *backends.for_export(library).loader().files_beside(library)]
    require_writable(files, [model.path] if model.path else [])
    shapes = model.complete(model.typed_shapes(arguments.shape))
    limits = model.typed_shapes(arguments.max_shape)
    for handle, limit in limits.items():
        if any(most < size for most, size in zip(limit, shapes[handle], strict=True)):
            raise ty.ShapeError(
                f"input {handle!r} is {show_shape(shapes[handle])}, which is beyond --max-shape "
                f"{show_shape(limit)}; give a smaller --shape"
            )
    largest = shapes | limits
    max_shapes = largest if largest != shapes else None
    with model.session(shapes, arguments, max_shapes) as session:
        session.export(library, target=arguments.target, max_shapes=max_shapes, prefix=arguments.prefix)
    size = library.stat().st_size
    data = {"library": library, "files": files, "bytes": size, "shapes": shapes, "max_shapes": largest}
    return Reply(data, f"wrote {library} ({show_bytes(size)}) and {', '.join(map(str, files[1:]))}")
