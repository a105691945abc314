"""Make a graph file with 8-bit layers, calibrated on a folder of typical images.

A few dozen images are enough. Give --pixels as the model needs it, since the scales follow from
the values that it sees. The folder may hold .npy files too.

examples:
  tilery quantize model.onnx photos/ --pixels imagenet -o model8.tilery
  tilery quantize resnet18 --pretrained photos/ --tolerance 0.02 -o resnet8.tilery
"""

import argparse
from pathlib import Path

import tilery as ty
from tilery.cli import inputs, models, options
from tilery.cli.outputs import require_writable
from tilery.cli.replies import Reply, fields_of

_PHOTOS = ("AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "MPO", "PNG", "PPM", "TIFF", "WEBP")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, models.GRAPHS)
    options.add_weights(parser)
    parser.add_argument(
        "folder", type=Path, metavar="FOLDER", help="images, which may lie in folders within it"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a .tilery file")
    parser.add_argument(
        "--tolerance",
        type=options.number,
        default=0.05,
        help="a result's relative RMS error; default: %(default)s",
    )
    parser.add_argument(
        "--images", type=options.count, default=64, metavar="N", help="the most to use; default: %(default)s"
    )
    options.add_pixels(parser)
    options.add_threads(parser)


def execute(arguments: argparse.Namespace) -> Reply:
    model, output = models.open_graph(arguments), arguments.output
    if output.suffix.lower() != ".tilery":
        raise ty.ArgumentError(f"{output} must end in .tilery; `tilery export` then makes a library of it")
    require_writable([output], [model.path] if model.path else [])
    if len(model.inputs) != 1:
        raise ty.ArgumentError(
            f"a folder can feed only one input, and the model has {len(model.inputs)}; use ty.quantize"
        )
    (handle,), files = model.inputs, _files(arguments.folder, arguments.images)
    batches = [inputs.read_inputs(model, {handle: path}, arguments) for path in files]
    graph = ty.quantize(model.graph, batches, arguments.tolerance, threads=arguments.threads)
    graph.save(output)
    layers = [fields_of(layer, "name", "kind", "bits", "harm", "reason") for layer in graph.report.layers]
    data = {"output": output, "images": len(files), "errors": dict(graph.report.errors), "layers": layers}
    return Reply(data, f"{graph.report}\nwrote {output}, from {len(files)} images")


def _files(folder: Path, most: int) -> list[Path]:
    """Spread evenly over the folder, which may be sorted by class. Hidden files are left out."""
    from PIL import Image

    if not folder.is_dir():
        raise ty.FileError(f"{folder} is not a folder")
    suffixes = {
        ".npy",
        *(suffix for suffix, kind in Image.registered_extensions().items() if kind in _PHOTOS),
    }
    visible = (
        p for p in folder.rglob("*") if not any(part[0] == "." for part in p.relative_to(folder).parts)
    )
    files = sorted(path for path in visible if path.suffix.lower() in suffixes and path.is_file())
    if not files:
        raise ty.FileError(f"{folder} holds no images and no .npy files")
    count = min(most, len(files))
    return [files[number * len(files) // count] for number in range(count)]
