"""ONNX's own node cases for numeric tensors: each gives the expected values, or is refused by name."""

import functools
import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from depth import one_in, thorough
from onnx import TensorProto, numpy_helper
from onnx_models import run

import tilery as ty
from tilery.dsl.onnx import quantized
from tilery.dsl.onnx.operators import OPERATORS

pytestmark = pytest.mark.filterwarnings("ignore:the model's float64")

SHARES = 16
REFUSED = {
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "count_include_pad",
    "training_dropout(_default)?(_mask)?": "training_mode",
    r"pow_types_int(32|64)_(float32|int32|int64)": "one constant exponent",
    r"(log1p|expm1)\w*_float64\w*": "last digits",
    # ONNX's definitions of these compute in float64. The operators themselves pass.
    r"(logcumsumexp|logsoftmax|mish|reduce_log_sum_exp|selu|softplus)[\w-]*_expanded\w*": "last digits",
    r"bitcast_\w*float64\w*": "bits of a float",
    r"(cast|castlike|quantizelinear)_\w*(?i:float[48]|int[24]|e4m3fn|e5m2|e8m0)\w*": "tensors of",
    r"loop11|range_\w+_expanded": "no bound on its turns",
    "scan_sum": "from opset 9",
    r"(adagrad|adam|ai_onnx_ml|bernoulli|dequantizepacked|det|dft|image_decoder|melweightmatrix|(nesterov_)?momentum"
    r"|stft|tfidfvectorizer)\w*": "operators that are not supported",
}
ROUNDED_OTHERWISE = {
    r"geglu(_approximate_none)?(_expanded)?": 5e-7,  # 1 + erf cancels in float32
    "attention_4d_causal_fp16_expanded": 5e-4,  # it rounds each step to float16
}
"""The cases that need more absolute tolerance than their own."""


def lookup(table, case):
    return next((value for names, value in table.items() if re.fullmatch(f"test_({names})", case.name)), None)


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        found = collect_testcases(None)
    return [case for case in found if not types_of(case) & {TensorProto.UNDEFINED, TensorProto.STRING}]


@functools.cache
def by_operator():
    found = defaultdict(list)
    for case in cases():
        if len(case.model.graph.node) == 1:
            found[case.model.graph.node[0].op_type].append(case)
    return found


def types_of(case):
    return {info.type.tensor_type.elem_type for info in (*case.model.graph.input, *case.model.graph.output)}


def array(value):
    return np.asarray(numpy_helper.to_array(value) if isinstance(value, TensorProto) else value)


def inputs_of(case):
    return {info.name: array(v) for info, v in zip(case.model.graph.input, case.data_sets[0][0], strict=True)}


def with_constant_shapes(case):
    """The model with its shape-like inputs made constant, and the other inputs."""
    model, inputs = onnx.ModelProto.FromString(case.model.SerializeToString()), inputs_of(case)
    node, *others = model.graph.node
    settings = () if others or node.op_type not in OPERATORS else OPERATORS[node.op_type].settings
    names = [name for position, name in enumerate(node.input) if name and position in settings]
    for name in names or [name for name, x in inputs.items() if x.ndim < 2 and x.dtype.kind in "ib"]:
        model.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    return model, inputs


def bfloat16_tolerance(case):
    """Results are float32, so they differ by what the reference has rounded away: once, or at each step."""
    first, *others = (node.op_type for node in case.model.graph.node)
    has_steps = others or first not in OPERATORS or first == "Attention"
    return case.rtol if "Cast" in first and not others else 2**-6 if has_steps else 2**-8


def assert_gives_expected(case, graph, inputs):
    found = run(graph, inputs)
    for info, expected in zip(case.model.graph.output, map(array, case.data_sets[0][1]), strict=True):
        is_bfloat16 = info.type.tensor_type.elem_type == TensorProto.BFLOAT16
        np.testing.assert_allclose(
            found[info.name],
            expected.astype(np.float32) if is_bfloat16 else expected,
            bfloat16_tolerance(case) if is_bfloat16 else case.rtol,
            lookup(ROUNDED_OTHERWISE, case) or case.atol,
            err_msg=case.name,
            strict=True,
        )


def imported_or_refused(case):
    try:
        try:
            graph, inputs = ty.from_onnx(case.model), inputs_of(case)
        except ty.UnsupportedError as error:
            if "must be a constant" not in str(error):
                raise
            model, inputs = with_constant_shapes(case)
            graph = ty.from_onnx(model)
    except ty.UnsupportedError as error:
        assert re.search(lookup(REFUSED, case) or "$^", str(error)), f"{case.name}: {error}"
        return None
    return graph, inputs


@pytest.mark.parametrize("operator", sorted(OPERATORS))
@one_in(2)
def test_last_case(operator):
    for case in by_operator()[operator][-1:]:
        if imported := imported_or_refused(case):
            assert_gives_expected(case, *imported)


@thorough
@pytest.mark.parametrize("share", range(SHARES))
def test_every_case(share):
    for case in cases()[share::SHARES]:
        if imported := imported_or_refused(case):
            assert_gives_expected(case, *imported)


@thorough
def test_nine_in_ten_are_not_refused():
    assert sum(bool(imported_or_refused(case)) for case in cases()) >= 0.9 * len(cases())


@pytest.mark.parametrize("operator", [name for name in quantized.OPERATORS if "." not in name])
def test_scales_and_zero_points_may_be_inputs(operator):
    case = by_operator()[operator][0]
    assert_gives_expected(case, ty.from_onnx(case.model), inputs_of(case))
