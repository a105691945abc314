"""A float32 workload at 16 or 8 bits, as the peers' users get there."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.workloads import Workload

PRECISIONS = ("float32", "16bit", "8bit")
CALIBRATION_BATCHES = 4


def at_precision(workload: Workload, precision: str) -> Workload:
    """16 bits are a setting of each engine. 8 bits are a file from ONNX Runtime's quantizer."""
    path = _quantized(workload) if precision == "8bit" else workload.path
    return replace(workload, path=path, precision=precision)


class _Batches:
    """Noise like the workload's own, in the form that the quantizer reads."""

    def __init__(self, inputs: dict[str, np.ndarray]) -> None:
        random = np.random.default_rng(1)
        self._batches = (
            {name: random.standard_normal(x.shape).astype(x.dtype) for name, x in inputs.items()}
            for _ in range(CALIBRATION_BATCHES)
        )

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


def _quantized(workload: Workload) -> Path:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import
    from onnxruntime.quantization import QuantType, quantize_static

    path = workload.path.with_name("qdq.onnx")
    logging.disable(logging.WARNING)  # it gives advice on each tensor
    try:
        # Unsigned activations are the peers' fast case on x86.
        quantize_static(
            workload.path, path, _Batches(workload.inputs), per_channel=True, activation_type=QuantType.QUInt8
        )
    finally:
        logging.disable(logging.NOTSET)
    return path
