"""Small ONNX models for tests, and ONNX Runtime's answers to them."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from comparing import assert_close
from onnx import numpy_helper, parser

import tilery as ty

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def model(text, opset=17, **initializers):
    """A model from ONNX's text syntax, given from the graph's signature on."""
    made = parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 1]> test {text}')
    made.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in initializers.items())
    return made


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def sample_file(name):
    path = Path(os.environ.get("TILERY_TEST_MODELS", "models"), name)
    if not path.exists():
        pytest.skip(f"model files are not in the repository; set TILERY_TEST_MODELS to a folder with {name}")
    return path


def run(graph, inputs, target="llvm"):
    with ty.compile(
        graph, {name: np.shape(array) for name, array in inputs.items()}, target=target
    ) as session:
        return session.run(inputs)


def reference(source, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    session = onnxruntime.InferenceSession(data, options)
    return dict(
        zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def assert_matches_onnxruntime(source, *feeds, tolerance=1e-5):
    graph = ty.from_onnx(source)
    for inputs in feeds:
        found, expected = run(graph, inputs), reference(source, inputs)
        assert list(found) == list(expected)
        for name, array in expected.items():
            assert found[name].dtype == array.dtype
            assert_close(found[name], array, tolerance)
