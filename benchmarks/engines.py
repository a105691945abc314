"""The engines, each with its usage reports off. A run takes and gives NumPy arrays."""

import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import tilery as ty
from benchmarks.workloads import Workload

Run = Callable[[], list[np.ndarray]]


def tilery(workload: Workload, threads: int, tune: float | None = None) -> Run:
    shapes = {name: array.shape for name, array in workload.inputs.items()}
    records = workload.path.with_name(f"{threads}-{tune}.jsonl")  # so that no earlier tuning counts
    records.touch()
    graph, precision = ty.from_onnx(workload.path), "16bit" if workload.precision == "16bit" else "float32"
    session = ty.compile(graph, shapes, threads=threads, tune=tune, records=records, precision=precision)

    def run() -> list[np.ndarray]:
        results = session.run(workload.inputs)
        return [results[name] for name in workload.outputs]

    return run


def onnx_runtime(workload: Workload, threads: int, optimize: bool = True) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 3  # errors only
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(workload.path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(workload.outputs, workload.inputs)


def openvino(workload: Workload, threads: int, bfloat16: bool = False) -> Run:
    """With `bfloat16`, it simulates that on an AVX-512 CPU that lacks it: slowly, but with its errors."""
    # If the telemetry package is installed, this makes its import fail, which OpenVINO allows for.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        # Two virtual CPUs are often one core, where OpenVINO would otherwise use only one thread.
        "ENABLE_HYPER_THREADING": True,
        # Pinning would bind the calling thread, which the other engines share.
        "ENABLE_CPU_PINNING": False,
    }
    if workload.precision == "float32":  # by default it takes bfloat16 where the CPU has that
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    elif bfloat16:
        settings["INFERENCE_PRECISION_HINT"] = "bf16"
    if workload.precision == "8bit":
        _try_openvino_apart(workload)
    request = openvino.Core().compile_model(workload.path, "CPU", settings).create_infer_request()

    def run() -> list[np.ndarray]:
        results = request.infer(workload.inputs, share_inputs=True)
        return [results[name] for name in workload.outputs]

    return run


def _try_openvino_apart(workload: Workload) -> None:
    """Some quantized files crash OpenVINO's compiler, which here would end the whole benchmark."""
    script = (
        "import sys; sys.modules['openvino_telemetry'] = None; "
        "import openvino; openvino.Core().compile_model(sys.argv[1], 'CPU')"
    )
    done = subprocess.run([sys.executable, "-c", script, workload.path], capture_output=True, check=False)
    if done.returncode < 0:
        raise RuntimeError(f"it crashed while compiling the file, with signal {-done.returncode}")


def mnn(workload: Workload, threads: int) -> Run:
    import MNN

    interpreter = MNN.Interpreter(_converted_for_mnn(workload))
    session = interpreter.createSession({"backend": "CPU", "numThread": threads, "precision": "high"})
    nchw = MNN.Tensor_DimensionType_Caffe
    inputs = [
        (interpreter.getSessionInput(session, name), MNN.Tensor(x.shape, MNN.Halide_Type_Float, x, nchw))
        for name, x in workload.inputs.items()
    ]
    results = [interpreter.getSessionOutput(session, name) for name in workload.outputs]
    outputs = [(result, MNN.Tensor(result, nchw)) for result in results]

    def run() -> list[np.ndarray]:
        for inside, host in inputs:
            inside.copyFrom(host)
        interpreter.runSession(session)
        for inside, host in outputs:
            inside.copyToHostTensor(host)
        return [np.array(host.getNumpyData()) for _, host in outputs]

    return run


def _converted_for_mnn(workload: Workload) -> str:
    path = workload.path.with_suffix(".mnn")
    if not path.exists():
        # `_tools` is the converter alone. The mnnconvert command and MNN.tools contact a server.
        command = [sys.executable, "-c", "import sys, _tools; _tools.mnnconvert(sys.argv)"]
        command += ["-f", "ONNX", "--modelFile", str(workload.path), "--MNNModel", str(path)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=path.parent, check=False)
        if not path.exists():
            raise RuntimeError(f"its converter failed: {(done.stdout + done.stderr).strip()[-300:]}")
    return str(path)


@dataclass(frozen=True)
class Engine:
    distribution: str
    load: Callable[[Workload, int], Run]
    is_float32_only: bool = False

    @property
    def version(self) -> str | None:
        """None if it is not installed."""
        try:
            return importlib.metadata.version(self.distribution)
        except importlib.metadata.PackageNotFoundError:
            return None


ENGINES = {
    "tilery": Engine("tilery", tilery),
    "onnxruntime": Engine("onnxruntime", onnx_runtime),
    "openvino": Engine("openvino", openvino),
    "mnn": Engine("MNN", mnn, is_float32_only=True),
}
