"""The error of `precision="16bit"` beside that of OpenVINO's bfloat16, on any CPU with AVX-512."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import workloads
from benchmarks.engines import onnx_runtime, openvino, tilery
from benchmarks.measure import relative_rms
from benchmarks.precisions import at_precision

SIZE = 224


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.narrow_errors", description=__doc__)
    parser.add_argument(
        "networks", nargs="*", default=["zoo", "modern", "other"], help="as for `-m benchmarks`"
    )
    for name in workloads.expand(parser.parse_args().networks):
        with tempfile.TemporaryDirectory() as folder:
            workload = at_precision(workloads.prepare(name, Path(folder), SIZE), "16bit")
            wanted = workload.expected or onnx_runtime(workload, 1)()
            ours, theirs = (
                max(map(relative_rms, run(), wanted))
                for run in (tilery(workload, 1), openvino(workload, 1, bfloat16=True))
            )
        print(f"{name:<22} {ours:.1e} against {theirs:.1e}: {ours / theirs:.2f}", flush=True)


if __name__ == "__main__":
    main()
