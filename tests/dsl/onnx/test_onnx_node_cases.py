"""ONNX's own single-node cases: each gives the expected values, or is refused by name."""

import functools
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_models import run

import tilery as ty
from tilery.dsl.onnx import quantized
from tilery.dsl.onnx.operators import OPERATORS

CORE = """Conv ConvTranspose MaxPool AveragePool GlobalAveragePool GlobalMaxPool BatchNormalization
InstanceNormalization GroupNormalization LayerNormalization LRN Pad Resize Upsample Relu LeakyRelu PRelu Elu
Sigmoid HardSigmoid HardSwish Tanh Softplus Gelu Clip Softmax LogSoftmax Add Sub Mul Div Sum Concat Split
Slice Flatten Reshape Transpose Squeeze Unsqueeze Gemm MatMul ReduceMean DepthToSpace SpaceToDepth Dropout
Identity Constant"""

REFUSED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "count_include_pad",
    "test_training_dropout": "training_mode",
    "test_training_dropout_default": "training_mode",
    "test_training_dropout_default_mask": "training_mode",
    "test_training_dropout_mask": "training_mode",
    "test_identity_opt": "only tensors",
    "test_identity_sequence": "only tensors",
    "test_not_2d": "opset 1",
    "test_not_3d": "opset 1",
    "test_not_4d": "opset 1",
    "test_pow_types_int32_float32": "one constant exponent",
    "test_pow_types_int32_int32": "one constant exponent",
    "test_pow_types_int64_float32": "one constant exponent",
    "test_pow_types_int64_int64": "one constant exponent",
}
"""Besides those whose element types Tilery does not have."""

HELD = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(t)) for t in ("f4", "f2", "i8", "i4", "u1", "i1", "?")}


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        found = collect_testcases(None)
    by_operator = defaultdict(list)
    for case in found:
        if len(case.model.graph.node) == 1:
            by_operator[case.model.graph.node[0].op_type].append(case)
    return by_operator


def array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def prepared(case):
    """The model with its shape-like inputs made constant, and the other inputs."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    (node,) = model.graph.node
    inputs = {info.name: array(v) for info, v in zip(model.graph.input, case.data_sets[0][0], strict=True)}
    for position, name in enumerate(node.input):
        if name and position in OPERATORS[node.op_type].settings:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(inputs.pop(name)), name))
    return model, inputs


def has_other_types(case):
    graph = case.model.graph
    return any(info.type.tensor_type.elem_type not in HELD for info in (*graph.input, *graph.output))


def assert_gives_expected(case, graph, inputs):
    found = run(graph, {name: np.asarray(value) for name, value in inputs.items()})
    for info, expected in zip(case.model.graph.output, map(array, case.data_sets[0][1]), strict=True):
        is_bfloat16 = info.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16
        np.testing.assert_allclose(
            found[info.name],
            expected.astype(np.float32) if is_bfloat16 else expected,
            2**-8 if is_bfloat16 and "Cast" not in case.model.graph.node[0].op_type else case.rtol,
            case.atol,
            err_msg=case.name,
            strict=True,
        )


@pytest.mark.parametrize("operator", sorted(OPERATORS))
def test_node_cases(operator):
    for case in cases()[operator]:
        model, inputs = prepared(case)
        if case.name in REFUSED:
            with pytest.raises(ty.UnsupportedError, match=REFUSED[case.name]):
                ty.from_onnx(model)
            continue
        try:
            graph = ty.from_onnx(model)
        except ty.UnsupportedError:
            assert has_other_types(case), case.name
            continue
        assert_gives_expected(case, graph, inputs)


@pytest.mark.parametrize("operator", [name for name in quantized.OPERATORS if "." not in name])
def test_scales_and_zero_points_may_be_inputs(operator):
    usable = [case for case in cases()[operator] if not has_other_types(case)]
    assert usable
    for case in usable:
        inputs = {
            info.name: array(v) for info, v in zip(case.model.graph.input, case.data_sets[0][0], strict=True)
        }
        assert_gives_expected(case, ty.from_onnx(case.model), inputs)


def test_nearly_all_float_cases_of_the_core_operators_are_run():
    core = [case for operator in CORE.split() for case in cases()[operator]]
    floats = [case for case in core if case.model.graph.output[0].type.tensor_type.elem_type == 1]
    assert sum(case.name not in REFUSED and not has_other_types(case) for case in floats) >= 316
