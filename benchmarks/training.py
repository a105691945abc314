"""Time a training step with Adam beside eager PyTorch, and compare the memory that each keeps."""

import argparse
import copy
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import tilery as ty
from benchmarks import library_networks, networks
from benchmarks.measure import medians_in_turns, random_input
from benchmarks.readings import MIB

SHAPES = {
    "style": (4, 3, 128, 128),
    "unet": (4, 3, 128, 128),
    "resnet18": (8, 3, 112, 112),
    "vit_tiny": (4, 3, 224, 224),
    "convnext_t": (4, 3, 224, 224),
}
IMPORTED = {"vit_tiny": "timm/vit_tiny_patch16_224", "convnext_t": "convnext_t"}
CLASSIFIERS = ("resnet18", *IMPORTED)
RATE = 1e-3


def batch_for(name: str, model: nn.Module) -> tuple[np.ndarray, np.ndarray]:
    """Images, and classes for a classifier or else images to imitate."""
    x = random_input(SHAPES[name])
    if name in CLASSIFIERS:
        return x, np.arange(len(x))
    return x, np.cos(networks.reference(model, x)).astype(np.float32)


@functools.cache
def model_and_graph(name: str) -> tuple[nn.Module, ty.Graph]:
    if name not in IMPORTED:
        return (model := networks.twin(name)), networks.zoo_graph(name, model)
    model, _ = library_networks.library_network(IMPORTED[name], SHAPES[name][-1])
    with tempfile.TemporaryDirectory() as folder:
        return model, ty.from_onnx(library_networks.export(model, SHAPES[name], Path(folder, "model.onnx")))


def trainer_for(name: str, optimizer: ty.SGD | ty.Adam, threads: int) -> ty.Session:
    y = model_and_graph(name)[1]["y"]
    assert isinstance(y, ty.ImageNode)
    loss = ty.loss(y, "softmax_cross_entropy" if name in CLASSIFIERS else "mse", labels="target", name="loss")
    return ty.compile(ty.training_graph(loss, optimizer), {"x": SHAPES[name]}, threads=threads)


def torch_loss(model: nn.Module, x: np.ndarray, target: np.ndarray) -> Tensor:
    criterion = nn.functional.cross_entropy if target.ndim == 1 else nn.functional.mse_loss
    return criterion(model(torch.from_numpy(x)), torch.from_numpy(target))


def torch_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, x: np.ndarray, target: np.ndarray
) -> Callable[[], float]:
    def step() -> float:
        optimizer.zero_grad()
        loss = torch_loss(model, x, target)
        torch.autograd.backward(loss)
        optimizer.step()
        return loss.item()

    return step


def saved_by_torch(model: nn.Module, x: np.ndarray, target: np.ndarray) -> int:
    """The bytes that autograd keeps for the backward pass, parameters apart."""
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = torch_loss(model, x, target)
    parameters = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    del loss  # it kept the storages alive, so that no address was used twice
    return sum(size for address, size in storages.items() if address not in parameters)


def training_twin(model: nn.Module) -> nn.Module:
    twin = copy.deepcopy(model).train()
    for layer in twin.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.1
    return twin


def sgd_disagreement(name: str, model: nn.Module, x: np.ndarray, target: np.ndarray) -> float:
    """The largest relative difference between the two losses over ten steps from equal weights."""
    twin = training_twin(model)
    trainer = trainer_for(name, ty.SGD(RATE), torch.get_num_threads())
    theirs = torch_step(twin, torch.optim.SGD(twin.parameters(), RATE), x, target)
    return max(abs(float(trainer.run({"x": x, "target": target})["loss"]) / theirs() - 1) for _ in range(10))


def compare(name: str, threads: int, rounds: int) -> str:
    torch.set_num_threads(threads)
    model = model_and_graph(name)[0]
    x, target = batch_for(name, model)
    twin = training_twin(model)
    trainer = trainer_for(name, ty.Adam(RATE), threads)
    actions = {
        "tilery": lambda: trainer.run({"x": x, "target": target}),
        "torch": torch_step(twin, torch.optim.Adam(twin.parameters(), RATE), x, target),
    }
    ours, theirs = medians_in_turns(actions, rounds).values()
    plan = trainer.plan
    return (
        f"{name:<11}{threads:>7}{ours * 1e3:>11.1f}{theirs * 1e3:>12.1f}{theirs / ours:>7.2f}×"
        f"{plan.total_bytes / MIB:>10.1f}{plan.total_bytes / plan.lower_bound_bytes:>8.3f}×"
        f"{saved_by_torch(twin, x, target) / MIB:>13.1f}{sgd_disagreement(name, model, x, target):>11.1e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(SHAPES)}; all by default")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.names) - set(SHAPES):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(SHAPES)}")
    print("network    threads  Tilery ms  PyTorch ms   ratio  plan MiB   /bound  PyTorch MiB  SGD drift")
    for name in options.names or SHAPES:
        for threads in options.threads:
            print(compare(name, threads, options.rounds), flush=True)


if __name__ == "__main__":
    main()
