"""Train a small network on Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research), and test it."""

import argparse
import gzip
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tilery as ty

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
BATCH = 50
TARGET = 0.88


def read_idx(folder: Path, stem: str) -> np.ndarray:
    """An array of bytes in the IDX format, whether or not its file is still compressed."""
    plain = folder / stem
    data = plain.read_bytes() if plain.exists() else gzip.decompress((folder / f"{stem}.gz").read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def read_part(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    return read_idx(folder, f"{part}-images-idx3-ubyte")[:, None], read_idx(
        folder, f"{part}-labels-idx1-ubyte"
    )


def network() -> ty.ImageNode:
    h = ty.image("x", 1, 28, 28, format="unorm8")
    for number, channels in enumerate((16, 32)):
        h = ty.batch_norm(
            ty.conv(h, channels, 3, padding=1, bias=False, name=f"conv{number}"), name=f"bn{number}"
        )
        h = ty.max_pool(ty.relu(h), 2)
    return ty.dense(ty.relu(ty.dense(ty.flatten(h), 128, name="hidden")), 10, name="y")


def batches(images: np.ndarray, labels: np.ndarray, seed: int) -> Iterator[dict[str, np.ndarray]]:
    for chosen in np.random.default_rng(seed).permutation(len(images)).reshape(-1, BATCH):
        yield {"x": images[chosen], "label": labels[chosen]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fashion_mnist", description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, default=DEBIAN_FOLDER, help="holds the four IDX files"
    )
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    try:
        training = read_part(options.folder, "train")
        images, labels = read_part(options.folder, "t10k")
    except OSError as error:
        parser.error(f"{error}. Install Debian's dataset-fashion-mnist, or name a folder with the data")

    y = network()
    loss = ty.loss(y, "softmax_cross_entropy", labels="label", name="loss")
    trainer = ty.compile(ty.training_graph(loss, ty.Adam(1e-3)), {"x": (BATCH, 1, 28, 28)})
    tester = ty.compile(ty.Graph(y), {"x": (BATCH, 1, 28, 28)})
    for epoch in range(options.epochs):
        start = time.perf_counter()
        ty.fit(trainer, batches(*training, seed=epoch))
        seconds = time.perf_counter() - start
        trainer.learning_rate /= 3
        tester.reload(trainer)
        guesses = [tester.run(part)["y"].argmax(1) for part in images.reshape(-1, BATCH, 1, 28, 28)]
        accuracy = np.mean(np.concatenate(guesses) == labels)
        print(f"epoch {epoch + 1}: {seconds:.1f} s, test accuracy {accuracy:.2%} (target {TARGET:.0%})")


if __name__ == "__main__":
    main()
