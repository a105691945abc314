"""Count how well networks fill a GPU. It needs none, and times nothing."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tilery as ty
from benchmarks import workloads
from benchmarks.measure import random_input, relative_error
from tilery import zoo
from tilery.dsl.snapshot import take_snapshot
from tilery.runtime.metal.profile import GpuProfile
from tilery.schedules.gpu.machine import METAL
from tilery.schedules.lowering import lower
from tilery.schedules.machine import FLOAT_BYTES

Shapes = dict[str, tuple[int, ...]]
ROW = "{:<16}{:>11}{:>8}{:>19}{:>10}"
LEGEND = """\
Filled: the dispatches with at least 64 threadgroups of 64 threads. With --emulate, also the convolutions'
multiply-adds for each float that they load from device memory, and the error against the CPU.
"""


def networks(names: list[str], size: int) -> Iterator[tuple[str, ty.Graph, Shapes]]:
    for name in names:
        if name in zoo.NETWORKS:
            yield name, zoo.NETWORKS[name].build(), {"x": zoo.NETWORKS[name].shape}
            continue
        with tempfile.TemporaryDirectory() as folder:
            workload = workloads.prepare(name, Path(folder), size)
            shapes = {handle: array.shape for handle, array in workload.inputs.items()}
            yield workload.name, ty.from_onnx(workload.path), shapes


def filled(graph: ty.Graph, shapes: Shapes) -> list[bool]:
    """For each dispatch. Lowering alone tells."""
    steps = lower(take_snapshot(graph)[0], shapes, METAL, fused=True).steps
    launches = (launch for step in steps for launch in step.code.launches)
    return [METAL.is_filled_by(groups, threads) for groups, threads in launches if isinstance(groups, int)]


def reuse(profile: GpuProfile) -> float | None:
    """It counts the plain algorithm's multiply-adds, and every load: operands, partial sums and epilogues."""
    multiply_adds = {step.name: step.flops / 2 for step in profile.steps if "conv" in step.filters}
    loaded = sum(d.bytes_read or 0 for d in profile.dispatches if d.step in multiply_adds)
    return sum(multiply_adds.values()) * FLOAT_BYTES / loaded if loaded else None


def emulated(graph: ty.Graph, shapes: Shapes) -> tuple[str, str]:
    inputs = {handle: random_input(shape) for handle, shape in shapes.items()}
    session = ty.compile(graph, shapes, target="metal-emulated")
    found, wanted = session.run(inputs), ty.compile(graph, shapes).run(inputs)
    profile = session.profile(inputs)
    assert isinstance(profile, GpuProfile)
    ratio, error = reuse(profile), max(relative_error(found[handle], wanted[handle]) for handle in wanted)
    return "" if ratio is None else f"{ratio:.1f}", f"{error:.1e}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.metal_launches", description=__doc__)
    parser.add_argument("networks", nargs="*", default=["zoo"], help="as for `python -m benchmarks`")
    parser.add_argument("--emulate", action="store_true", help="also run each network, to count its loads")
    parser.add_argument("--size", type=int, default=224, help="for a library's model, and open dimensions")
    options = parser.parse_args()
    try:
        names = workloads.expand(options.networks)
    except ValueError as error:
        parser.error(str(error))
    print(LEGEND, ROW.format("network", "dispatches", "filled", "for each float", "error"), sep="\n")
    for name, graph, shapes in networks(names, options.size):
        found = filled(graph, shapes)
        counted = emulated(graph, shapes) if options.emulate else ("", "")
        print(ROW.format(name, len(found), f"{sum(found) / max(len(found), 1):.0%}", *counted), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
