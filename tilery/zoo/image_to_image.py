"""Networks whose result is an image of the size of their input."""

from tilery.dsl import filters
from tilery.dsl.graph import Graph
from tilery.dsl.nodes import ImageNode
from tilery.zoo.layers import LINEAR_GAIN, LayerMaker, graph_of

UNET_WIDTHS = (16, 32, 64, 128, 256)


def style(*, seed: int = 0) -> Graph:
    """The fast style-transfer network of Johnson et al., as in PyTorch's fast_neural_style example.

    Height and width are rounded up to multiples of 4.
    """
    layers = LayerMaker(seed)

    def conv(x: ImageNode, channels: int, kernel: int, stride: int, name: str) -> ImageNode:
        h = filters.pad(x, kernel // 2, "reflect", name=f"{name}.pad")
        return layers.conv(h, channels, kernel, stride, padding=0, bias=True, name=f"{name}.conv")

    def normalized(x: ImageNode, channels: int, kernel: int, stride: int, name: str) -> ImageNode:
        return filters.instance_norm(conv(x, channels, kernel, stride, name), name=f"{name}.norm")

    def activated(x: ImageNode, channels: int, kernel: int, stride: int, name: str) -> ImageNode:
        return filters.relu(normalized(x, channels, kernel, stride, name), name=f"{name}.act")

    h = activated(filters.image("x", channels=3), 32, 9, 1, "stem")
    for number, channels in enumerate((64, 128)):
        h = activated(h, channels, 3, 2, f"down.{number}")
    for number in range(5):
        branch = activated(h, 128, 3, 1, f"blocks.{number}.0")
        branch = normalized(branch, 128, 3, 1, f"blocks.{number}.1")
        h = filters.add(branch, h, name=f"blocks.{number}")
    for number, channels in enumerate((64, 32)):
        h = activated(filters.upsample(h, 2, name=f"up.{number}.upsample"), channels, 3, 1, f"up.{number}")
    return graph_of(conv(h, 3, 9, 1, "head"))


def unet(classes: int = 2, *, seed: int = 0) -> Graph:
    """A U-Net (Ronneberger et al.) with batch norm, which scores each pixel for each of `classes`.

    Height and width must be multiples of 16, so that every skip meets a map of its own size.
    """
    layers = LayerMaker(seed)

    def level(h: ImageNode, width: int, name: str) -> ImageNode:
        for part in (f"{name}.0", f"{name}.1"):
            h = layers.conv(h, width, 3, name=f"{part}.conv")
            h = filters.relu(filters.batch_norm(h, name=f"{part}.bn"), name=f"{part}.act")
        return h

    h, skips = filters.image("x", channels=3), []
    for depth, width in enumerate(UNET_WIDTHS[:-1]):
        skips.append(level(h, width, f"down.{depth}"))
        h = filters.max_pool(skips[-1], 2, name=f"pool.{depth}")
    h = level(h, UNET_WIDTHS[-1], "bottom")
    for depth, width in reversed(list(enumerate(UNET_WIDTHS[:-1]))):
        h = layers.up_conv(h, width, name=f"grow.{depth}")
        h = level(filters.concat([skips[depth], h], name=f"join.{depth}"), width, f"up.{depth}")
    return graph_of(layers.conv(h, classes, 1, bias=True, gain=LINEAR_GAIN, name="head"))
