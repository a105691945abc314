"""`python -m tilery.demo`: build a zoo network, compile it, run it, and show its speed and memory."""

import argparse
import statistics
import time
from collections.abc import Sequence

import numpy as np

import tilery as ty
from tilery import zoo

TIMED_RUNS = 10


def demonstrate(name: str, threads: int | None, profile: bool) -> None:
    network = zoo.network(name)
    graph = network.build()
    inputs = {"x": np.random.default_rng(0).standard_normal(network.shape, np.float32)}
    print(f"Compiling {name} for an input of shape {network.shape} ...", flush=True)

    start = time.perf_counter()
    with ty.compile(graph, {"x": network.shape}, threads=threads) as session:
        result = session.run(inputs)["y"]
        print(f"Target:        {session.target}")
        print(
            f"First result:  shape {result.shape} after {time.perf_counter() - start:.1f} s, "
            f"with {session.kernels_compiled} kernels compiled"
        )
        times = []
        for _ in range(TIMED_RUNS):
            start = time.perf_counter()
            session.run(inputs)
            times.append(time.perf_counter() - start)
        seconds = statistics.median(times)
        print(f"One run:       {seconds * 1e3:.1f} ms, {session.flops / seconds / 1e9:.0f} GFLOP/s")
        print(f"\n{session.plan}")
        if profile:
            print(f"\n{session.profile(inputs)}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tilery.demo", description=__doc__)
    parser.add_argument("network", nargs="?", default="resnet18", choices=zoo.NETWORKS)
    parser.add_argument("--threads", type=int, help="by default, the cores that this process may use")
    parser.add_argument("--profile", action="store_true", help="also time each step")
    options = parser.parse_args(arguments)
    try:
        demonstrate(options.network, options.threads, options.profile)
    except ty.TileryError as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
