"""Well-known networks, written in the DSL.

Each builder returns a Graph from the input "x", whose batch, height and width are open, to the
result "y". Weights are drawn from a seed unless they are loaded.

Example:
    >>> from tilery import zoo
    >>> session = ty.compile(zoo.resnet18(pretrained=True))
    >>> scores = session.run(zoo.imagenet_input("photo.jpg"))["y"]
"""

from collections.abc import Callable
from dataclasses import dataclass

from tilery.dsl.errors import UnknownNameError
from tilery.dsl.graph import Graph
from tilery.zoo.classifiers import mobilenet_v2, resnet18, resnet50
from tilery.zoo.image_to_image import style, unet
from tilery.zoo.imagenet import imagenet_classes, imagenet_input
from tilery.zoo.weights import load_state_dict, load_weights

__all__ = [
    "NETWORKS",
    "Network",
    "imagenet_classes",
    "imagenet_input",
    "load_state_dict",
    "load_weights",
    "mobilenet_v2",
    "network",
    "resnet18",
    "resnet50",
    "style",
    "unet",
]


@dataclass(frozen=True)
class Network:
    """A builder, and the input shape at which its network is usually measured.

    Attributes:
        classifies: Whether it gives scores, and so wants a photograph scaled to that shape.
    """

    build: Callable[[], Graph]
    shape: tuple[int, int, int, int]
    classifies: bool = False


NETWORKS = {
    "resnet18": Network(resnet18, (1, 3, 224, 224), classifies=True),
    "resnet50": Network(resnet50, (1, 3, 224, 224), classifies=True),
    "mobilenet_v2": Network(mobilenet_v2, (1, 3, 224, 224), classifies=True),
    "style": Network(style, (1, 3, 256, 256)),
    "unet": Network(unet, (1, 3, 256, 256)),
}


def network(name: str) -> Network:
    """The entry of `NETWORKS` with this name."""
    if name not in NETWORKS:
        raise UnknownNameError.among("zoo network", name, NETWORKS)
    return NETWORKS[name]
