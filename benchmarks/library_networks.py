"""Networks from timm, torchvision and transformers, with seeded weights, and their ONNX exports."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

LIBRARIES = ("timm", "torchvision")
"""Any of their models can be named, as "timm/NAME"."""
FRAMES = 16


class FirstOutput(nn.Module):
    """Some models return a dict or a tuple, whose first value is the prediction."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        result = self.model(x)
        values = list(result.values()) if isinstance(result, Mapping) else result
        first: Tensor = values if isinstance(values, Tensor) else values[0]
        return first


def _timm(name: str) -> Any:
    import timm

    return timm.create_model(name)


def _torchvision(name: str) -> Any:
    import torchvision

    build = torchvision.models.get_model_builder(name)
    return (
        build(weights_backbone=None) if "weights_backbone" in inspect.signature(build).parameters else build()
    )


def _takes_video(name: str) -> bool:
    from torchvision import models

    return name in models.list_models(models.video)


def _transformers(architecture: str, **settings: Any) -> Any:
    import transformers

    kind = getattr(transformers, architecture)
    return kind(kind.config_class(**settings))


MODERN: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "vit_b16": (partial(_transformers, "ViTForImageClassification", num_labels=1000), (1, 3, 224, 224)),
    "dinov2_s": (
        partial(_transformers, "Dinov2Model", hidden_size=384, num_attention_heads=6, image_size=518),
        (1, 3, 518, 518),
    ),
    "convnext_t": (partial(_timm, "convnext_tiny"), (1, 3, 224, 224)),
    "swin_t": (partial(_timm, "swin_tiny_patch4_window7_224"), (1, 3, 224, 224)),
    "mobilevit_s": (partial(_timm, "mobilevit_s"), (1, 3, 256, 256)),
    "segformer_b0": (
        partial(_transformers, "SegformerForSemanticSegmentation", num_labels=150),
        (1, 3, 512, 512),
    ),
    "deeplabv3": (
        partial(_torchvision, "deeplabv3_mobilenet_v3_large"),
        (1, 3, 512, 512),
    ),
    "r3d_18": (partial(_torchvision, "r3d_18"), (1, 3, 8, 56, 56)),
}


def library_network(name: str, size: int) -> tuple[nn.Module, tuple[int, ...]]:
    """One of `MODERN`, or a library's model for images of that size. It is ready for inference."""
    library, _, own = name.partition("/")
    build, shape = MODERN.get(name) or (
        partial(_timm if library == "timm" else _torchvision, own),
        (1, 3, *[FRAMES] * (library == "torchvision" and _takes_video(own)), size, size),
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = FirstOutput(build())
        # An exporter drops a bias of zeros and merges equal weights, which no trained model has.
        for parameter in model.parameters():
            if parameter.min() == parameter.max():
                parameter.add_(0.05 * torch.randn_like(parameter))
        norms = [layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
        if norms:  # measured statistics keep the signal alive to the last layer
            for norm in norms:
                norm.momentum = 1.0
            model.train()(
                torch.randn(4, *shape[1:]) * torch.linspace(0.5, 2, 4).view(-1, *[1] * len(shape[1:]))
            )
    return model.eval(), shape


def export(model: nn.Module, shape: Sequence[int], path: Path) -> Path:
    """Write the model with the default exporter, from "x" of this shape to "y"."""
    example = (torch.zeros(*shape),)
    torch.onnx.export(
        model, example, path, input_names=["x"], output_names=["y"], external_data=False, verbose=False
    )
    return path
