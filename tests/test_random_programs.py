"""Random PyTorch programs, through both exporters, with fixed and open sizes, forwards and backwards."""

import dataclasses

import numpy as np
import program_trials
import pytest
from depth import first_of, one_in
from program_trials import Trial, judge, random_trial
from random_programs import Program

import tilery as ty

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters warn of much


@pytest.mark.parametrize("seed", first_of(range(60), 6))
@one_in(2)
def test_a_random_program_agrees_with_pytorch(seed):
    trial = random_trial(seed)
    verdict = judge(trial)
    assert verdict.kind != "FAULT", f"{trial}\n{verdict.detail}"
    if verdict.kind not in ("right", "ill-conditioned"):
        pytest.skip(f"{verdict.kind}: {verdict.detail}")


@pytest.mark.parametrize("gradients", [False, True])
def test_a_wrong_number_is_a_fault(monkeypatch, gradients):
    program = Program(0, ((1, 2, 3, 3),), "noise", {}, {"v1": "F.leaky_relu(x, 0.1)"}, ("v1",))
    trial = Trial(program, dynamo=False, sizing="fixed", gradients=gradients)
    assert judge(trial).kind == "right"
    other = dataclasses.replace(program, steps={"v1": "F.leaky_relu(x, 0.101)"})
    wrong = ty.from_onnx(program_trials.exported(dataclasses.replace(trial, program=other)))
    monkeypatch.setattr(ty, "from_onnx", lambda _: wrong)
    assert judge(trial).kind == "FAULT"


def test_a_nan_is_a_difference():
    assert program_trials.difference(np.float32([np.nan]), np.ones(1), slack=np.inf)


@pytest.mark.parametrize("dilation", [2, 3])
def test_a_dilated_convolution_of_one_channel_with_open_sizes(dilation):
    """Its patch is copied by scalar code that divides within a branch, which LLVM once vectorized wrongly."""
    layers = {"layer0": f"nn.Conv2d(1, 16, 3, dilation={dilation}, padding={dilation})"}
    shapes = ((2, 1, 9, 8), (1, 1, 5, 31))
    program = Program(0, shapes, "noise", layers, {"v1": "self.layer0(x)"}, ("v1",))
    verdict = judge(Trial(program, dynamo=False, sizing="RESIZE_FIX", gradients=False))
    assert verdict.kind == "right", verdict.detail
