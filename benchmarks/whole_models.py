"""Check and time detectors, optical flow and a text reader beside ONNX Runtime, from both exporters."""

import argparse
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.cbook
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import tilery as ty
from benchmarks.engines import onnx_runtime
from benchmarks.measure import medians_in_turns, relative_error
from benchmarks.workloads import Workload

TOLERANCE = 1e-3
EXPORTERS = {"default": True, "torchscript": False}
Built = tuple[nn.Module, tuple[Tensor, ...]]


class Applied(nn.Module):
    """`function(model, *inputs)`, with its results in a flat tuple."""

    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(pytree.tree_leaves(self.function(self.model, *inputs)))


def photo(height: int, width: int) -> Tensor:
    path = matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    return torch.from_numpy(ty.load_image(str(path), (height, width)))


def _with_statistics(model: nn.Module, *inputs: Any) -> nn.Module:
    """Measured statistics keep an untrained network's signal alive."""
    for norm in (layer for layer in model.eval().modules() if isinstance(layer, nn.BatchNorm2d)):
        norm.train().momentum = 1.0
    model(*inputs)
    return model.eval()


def _logits_and_boxes(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    found = model(pixel_values=x)
    return found.logits, found.pred_boxes


def detr() -> Built:
    import transformers

    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return Applied(model, _logits_and_boxes), (photo(480, 640),)


def rt_detr() -> Built:
    import transformers

    backbone = transformers.RTDetrResNetConfig(
        depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], layer_type="basic", out_indices=[2, 3, 4]
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=[128, 256, 512],
        decoder_layers=3,
        num_labels=80,
        freeze_backbone_batch_norms=False,
    )
    x = photo(640, 640)
    return Applied(_with_statistics(transformers.RTDetrForObjectDetection(config), x), _logits_and_boxes), (
        x,
    )


def one_stage() -> Built:
    """A box and 20 scores for each cell, then a threshold, and then NMS."""
    import torchvision

    def detect(model: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
        cells = model(x)[0].sigmoid()
        down, across = torch.meshgrid(
            torch.arange(cells.shape[1]), torch.arange(cells.shape[2]), indexing="ij"
        )
        rows = cells.flatten(1).T
        centres = (torch.stack([across, down], -1).flatten(0, 1) + rows[:, :2]) * 16
        boxes = torch.cat([centres - 64 * rows[:, 2:4], centres + 64 * rows[:, 2:4]], 1)
        scores, classes = rows[:, 4:].max(1)
        is_sure = scores > 0.7
        boxes, scores, classes = boxes[is_sure], scores[is_sure], classes[is_sure]
        kept = torchvision.ops.nms(boxes + 1024 * classes[:, None], scores, 0.45)
        return boxes[kept], scores[kept], classes[kept]

    trunk = list(torchvision.models.resnet18().children())[:7]
    x = photo(416, 416)
    return Applied(_with_statistics(nn.Sequential(*trunk, nn.Conv2d(256, 24, 1)), x), detect), (x,)


def swin() -> Built:
    import torchvision

    return torchvision.models.swin_t(), (photo(224, 224),)


def raft() -> Built:
    import torchvision

    first = photo(256, 384) * 2 - 1
    model = torchvision.models.optical_flow.raft_small()
    return Applied(model, lambda model, a, b: model(a, b, num_flow_updates=6)[-1]), (first, first.roll(3, 3))


def faster_rcnn() -> Built:
    import torchvision

    model = torchvision.models.detection.fasterrcnn_resnet50_fpn(
        weights_backbone=None, min_size=320, max_size=512, rpn_post_nms_top_n_test=300, box_score_thresh=0.02
    )
    x = photo(300, 400)
    for name, parameter in model.named_parameters():  # or the untrained blocks would amplify each rounding
        parameter *= 0.1 if name.endswith("bn3.weight") else 1
    _with_statistics(model.backbone, x)
    return Applied(model, lambda model, x: model([x[0]])), (x,)


def library_detector(name: str, **settings: Any) -> Built:
    """One of torchvision's, with weights that are tamed as for Faster R-CNN, and few detections."""
    import torchvision

    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=4, **settings)
    x = photo(240, 320)
    for own, parameter in model.named_parameters():
        parameter *= 0.1 if own.endswith("bn3.weight") else 1
        if "head" in own and parameter.ndim == 4:  # or all scores would nearly tie
            nn.init.kaiming_normal_(parameter).mul_(0.5)
    _with_statistics(model.backbone, model.eval().transform([x[0], 1 - x[0]])[0].tensors)
    return Applied(model, lambda model, x: model([x[0]])), (x,)


def reader() -> Built:
    """Convolutions that bring a line of text to one row, and two bidirectional LSTMs along it."""

    def read(model: Any, x: Tensor) -> Any:
        return model[2](model[1](model[0](x).squeeze(2).permute(2, 0, 1))[0]).log_softmax(2)

    layers: list[nn.Module] = []
    for before, after, pool in ((1, 64, 2), (64, 128, 2), (128, 256, (2, 1)), (256, 512, (2, 1))):
        layers += [
            nn.Conv2d(before, after, 3, padding=1),
            nn.BatchNorm2d(after),
            nn.ReLU(),
            nn.MaxPool2d(pool),
        ]
    x = photo(32, 256)[:, :1]
    trunk = _with_statistics(nn.Sequential(*layers, nn.Conv2d(512, 512, (2, 1))), x)
    return Applied(
        nn.ModuleList([trunk, nn.LSTM(512, 256, 2, bidirectional=True), nn.Linear(512, 96)]), read
    ), (x,)


MODELS = {build.__name__: build for build in (detr, rt_detr, one_stage, swin, raft, faster_rcnn, reader)}
_SMALL = {"min_size": 256, "max_size": 384}
_ONE_STAGE = {"detections_per_img": 20, "topk_candidates": 100}
_TWO_STAGES = {**_SMALL, "rpn_post_nms_top_n_test": 100, "box_detections_per_img": 8}
_UNSURE = {"rpn_score_thresh": 0.0, "box_score_thresh": 0.0}
OTHER_DETECTORS = {
    name: partial(library_detector, name, **settings)
    for name, settings in (
        ("retinanet_resnet50_fpn", {**_SMALL, **_ONE_STAGE, "score_thresh": 0.01}),
        ("fcos_resnet50_fpn", {**_SMALL, **_ONE_STAGE, "score_thresh": 0.05}),
        ("ssd300_vgg16", _ONE_STAGE),
        ("ssdlite320_mobilenet_v3_large", _ONE_STAGE),
        ("fasterrcnn_mobilenet_v3_large_fpn", _TWO_STAGES | _UNSURE),
        ("maskrcnn_resnet50_fpn", _TWO_STAGES),
        ("keypointrcnn_resnet50_fpn", _TWO_STAGES),
    )
}
"""They run only when they are named."""


def worst_error(found: list[np.ndarray], wanted: list[np.ndarray]) -> float:
    """Detections whose scores nearly tie may come in either order, so each is paired with the nearest."""
    if [array.shape for array in found] != [array.shape for array in wanted] or not wanted[0].size:
        return np.inf
    if wanted[0].shape[1:] == (4,):
        ours, theirs = (np.column_stack(arrays[:3]) for arrays in (found, wanted))
        found = [array[abs(theirs[:, None] - ours).max(2).argmin(1)] for array in found]
    return float(np.max([relative_error(*pair) for pair in zip(found, wanted, strict=True)]))


def compare(path: Path, inputs: tuple[Tensor, ...], threads: list[int]) -> tuple[bool, str]:
    graph = ty.from_onnx(path)
    feeds = {node.handle: x.contiguous().numpy() for node, x in zip(graph.inputs, inputs, strict=True)}
    workload, notes = Workload(path.stem, path, feeds, [node.handle for node in graph.results], None), []
    for count in threads:
        start, theirs = time.perf_counter(), onnx_runtime(workload, count)
        with ty.compile(graph, threads=count) as session:
            error = worst_error(found := list(session.run(feeds).values()), theirs())
            seconds = time.perf_counter() - start
            times = medians_in_turns({"ours": partial(session.run, feeds), "theirs": theirs}, 3)
        lead = times["theirs"] / times["ours"]
        notes.append(
            f"{count} thread(s): {times['ours'] * 1e3:.1f} ms, {lead:.2f}×, compiled in {seconds:.0f} s"
        )
    return error <= TOLERANCE, f"error {error:.1e} in {found[0].shape}; {'; '.join(notes)}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS | OTHER_DETECTORS, default=list(MODELS))
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=list(EXPORTERS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="export into it, and reuse what it has")
    options, failures = parser.parse_args(), 0
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    for name in options.models:
        with torch.no_grad(), tempfile.TemporaryDirectory() as temporary:
            torch.manual_seed(0)
            model, inputs = (MODELS | OTHER_DETECTORS)[name]()
            for exporter in options.exporters:
                path = (options.keep or Path(temporary)) / f"{name}.{exporter}.onnx"
                try:
                    with warnings.catch_warnings(action="ignore"):
                        if not path.exists():
                            torch.onnx.export(
                                model.eval(),
                                inputs,
                                path,
                                dynamo=EXPORTERS[exporter],
                                verbose=False,
                                external_data=False,
                            )
                except Exception as error:  # the exporters' errors have no common base
                    print(f"{name}, {exporter}: the exporter fails ({type(error).__name__})", flush=True)
                    continue
                try:
                    holds, note = compare(path, inputs, options.threads)
                except ty.TileryError as error:
                    holds, note = False, f"refused: {error}"
                failures += not holds
                print(f"{name}, {exporter}: {'' if holds else 'FAILED: '}{note}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
