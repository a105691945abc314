"""Measure compile times, call overheads and memory, each beside its target."""

import argparse
from collections.abc import Callable, Iterator

from benchmarks import deployment, latency, memory, notebook, scale
from benchmarks.readings import Reading

MEASUREMENTS: dict[str, Callable[[], Iterator[Reading]]] = {
    "compile": latency.compile_time,
    "modern-compile": latency.modern_compile_time,
    "recompile": latency.recompile,
    "one-node": latency.one_node,
    "planning": latency.planning,
    "cached-resize": latency.cached_resize,
    "fixed-resize": latency.fixed_resize,
    "activations": memory.activations,
    "attention": memory.attention,
    "float16": memory.float16,
    "plan-bound": memory.plan_bound,
    "collect": memory.collect,
    "steady": memory.steady,
    "per-pixel": latency.per_pixel,
    "two-threads": latency.two_threads,
    "budget": latency.tuning_budget,
    "export": deployment.exported_resnet50,
    "views": notebook.views,
    "interrupts": notebook.interrupts,
    "scale": scale.growth,
    "refusals": scale.refusals,
    "denormals": latency.denormals,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overheads", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MEASUREMENTS)}; all by default")
    names = parser.parse_args().names or list(MEASUREMENTS)
    for name in names:
        if name not in MEASUREMENTS:
            parser.error(f"{name!r} is not one of {', '.join(MEASUREMENTS)}")
    for name in names:
        for reading in MEASUREMENTS[name]():
            print(f"{name:<14} {reading}", flush=True)


if __name__ == "__main__":
    main()
