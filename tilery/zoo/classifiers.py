"""ImageNet classifiers. Each gives 1000 scores for an image, before any softmax."""

import os
from collections.abc import Callable, Sequence

from tilery.dsl import filters
from tilery.dsl.errors import ArgumentError
from tilery.dsl.graph import Graph
from tilery.dsl.nodes import ImageNode
from tilery.zoo.hub import download
from tilery.zoo.layers import BRANCH_GAIN, LINEAR_GAIN, RELU_GAIN, LayerMaker, channels_of, graph_of
from tilery.zoo.weights import load_weights

CLASSES = 1000
RESNET18_REPOSITORY = "timm/resnet18.a1_in1k"

Branch = Callable[[int], Sequence[tuple[int, int, bool]]]
"""From a stage's width to the convolutions of a block: (channels, kernel, whether it takes the stride)."""

MOBILENET_STAGES = (
    # expansion, channels, blocks, stride
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def resnet18(
    weights: str | os.PathLike[str] | None = None, *, pretrained: bool = False, seed: int = 0
) -> Graph:
    """ResNet-18 (He et al.), with the layer names of timm and torchvision.

    Args:
        weights: A safetensors file that holds a PyTorch state dict with those names.
        pretrained: Fetch `timm/resnet18.a1_in1k` from Hugging Face. Needs the `hub` extra.
        seed: For the weights, if neither is given.
    """
    if pretrained and weights is not None:
        raise ArgumentError("resnet18 got both a weights file and pretrained=True; give one")
    if pretrained:
        weights = download(RESNET18_REPOSITORY, "model.safetensors")
    graph = _resnet(LayerMaker(seed), (2, 2, 2, 2), lambda width: [(width, 3, True), (width, 3, False)])
    if weights is not None:
        load_weights(graph, weights)
    return graph


def resnet50(*, seed: int = 0) -> Graph:
    """ResNet-50 with the stride on its 3×3 convolutions, and the layer names of timm and torchvision."""
    return _resnet(
        LayerMaker(seed),
        (3, 4, 6, 3),
        lambda width: [(width, 1, False), (width, 3, True), (4 * width, 1, False)],
    )


def _resnet(layers: LayerMaker, depths: Sequence[int], branch: Branch) -> Graph:
    h = layers.conv(filters.image("x", channels=3), 64, 7, 2, name="conv1")
    h = filters.relu(filters.batch_norm(h, name="bn1"), name="act1")
    h = filters.max_pool(h, 3, stride=2, padding=1, name="maxpool")
    for stage, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            h = _residual_block(layers, h, branch(64 << stage), stride, f"layer{stage + 1}.{block}")
    return _classify(layers, h)


def _residual_block(
    layers: LayerMaker, x: ImageNode, convolutions: Sequence[tuple[int, int, bool]], stride: int, name: str
) -> ImageNode:
    h = x
    for number, (channels, kernel, strided) in enumerate(convolutions, start=1):
        last = number == len(convolutions)
        gain = BRANCH_GAIN if last else RELU_GAIN
        h = layers.conv(h, channels, kernel, stride if strided else 1, gain=gain, name=f"{name}.conv{number}")
        h = filters.batch_norm(h, name=f"{name}.bn{number}")
        if not last:
            h = filters.relu(h, name=f"{name}.act{number}")
    if stride != 1 or channels_of(x) != channels_of(h):
        x = layers.conv(x, channels_of(h), 1, stride, name=f"{name}.downsample.0")
        x = filters.batch_norm(x, name=f"{name}.downsample.1")
    return filters.relu(filters.add(h, x, name=f"{name}.add"), name=name)


def mobilenet_v2(*, seed: int = 0) -> Graph:
    """MobileNetV2 (Sandler et al.) at width 1."""
    layers = LayerMaker(seed)
    h = _conv_relu6(layers, filters.image("x", channels=3), 32, 3, stride=2, name="stem")
    blocks = [
        (expansion, channels, 1 if repeat else stride)
        for expansion, channels, count, stride in MOBILENET_STAGES
        for repeat in range(count)
    ]
    for number, block in enumerate(blocks):
        h = _inverted_residual(layers, h, *block, name=f"blocks.{number}")
    return _classify(layers, _conv_relu6(layers, h, 1280, 1, name="head"))


def _inverted_residual(
    layers: LayerMaker, x: ImageNode, expansion: int, channels: int, stride: int, *, name: str
) -> ImageNode:
    wide = channels_of(x) * expansion
    residual = stride == 1 and channels_of(x) == channels
    h = x if expansion == 1 else _conv_relu6(layers, x, wide, 1, name=f"{name}.expand")
    h = _conv_relu6(layers, h, wide, 3, stride=stride, groups=wide, name=f"{name}.depthwise")
    h = layers.conv(
        h, channels, 1, gain=BRANCH_GAIN if residual else LINEAR_GAIN, name=f"{name}.project.conv"
    )
    h = filters.batch_norm(h, name=f"{name}.project.bn")
    return filters.add(h, x, name=f"{name}.add") if residual else h


def _conv_relu6(
    layers: LayerMaker,
    x: ImageNode,
    channels: int,
    kernel: int,
    *,
    stride: int = 1,
    groups: int = 1,
    name: str,
) -> ImageNode:
    h = layers.conv(x, channels, kernel, stride, groups=groups, name=f"{name}.conv")
    return filters.clip(filters.batch_norm(h, name=f"{name}.bn"), 0, 6, name=f"{name}.act")


def _classify(layers: LayerMaker, features: ImageNode) -> Graph:
    h = filters.flatten(filters.global_avg_pool(features, name="pool"), name="flatten")
    return graph_of(layers.dense(h, CLASSES, name="fc"))
