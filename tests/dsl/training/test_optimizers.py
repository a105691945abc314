"""The optimizers against PyTorch's in float64, step by step."""

import numpy as np
import pytest
import torch
from comparing import assert_close
from onnx_models import random

import tilery as ty

START = {"a": random(5, 7), "b": random(7)}
TORCH = {ty.SGD: torch.optim.SGD, ty.Adam: torch.optim.Adam, ty.RMSProp: torch.optim.RMSprop}


def trainer(optimizer, target="llvm"):
    a, b = (ty.parameter(name, array) for name, array in START.items())
    return ty.compile(
        ty.training_graph(ty.loss(a * b, "mse", labels="t", name="loss"), optimizer), target=target
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ty.SGD, {}),
        (ty.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (ty.SGD, {"momentum": 0.8, "dampening": 0.3, "clip_value": 0.05}),
        (ty.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "clip_norm": 0.7}),
        (ty.Adam, {}),
        (ty.Adam, {"betas": (0.5, 0.9), "eps": 1e-2, "weight_decay": 0.1}),
        (ty.Adam, {"betas": (0.0, 0.99), "weight_decay": 0.3, "decoupled_weight_decay": True}),
        (ty.Adam, {"clip_value": 0.1, "clip_norm": 0.3}),
        (ty.RMSProp, {}),
        (ty.RMSProp, {"alpha": 0.9, "eps": 1e-3, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ],
)
def test_steps_match_pytorch(kind, options, target):
    session = trainer(kind(0.05, **options), target)
    compiled = session.kernels_compiled
    a, b = leaves = [torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in START.values()]
    theirs = TORCH[kind](leaves, 0.05, **{k: v for k, v in options.items() if not k.startswith("clip")})
    for step in range(80):  # Adam's bias correction changes its formula at step 50
        if step == 40:
            session.learning_rate = theirs.param_groups[0]["lr"] = 0.01
        wanted = random(5, 7, seed=step + 1)
        theirs.zero_grad()
        loss = (a * b - torch.tensor(wanted)).square().mean()
        loss.backward()
        if "clip_value" in options:
            torch.nn.utils.clip_grad_value_(leaves, options["clip_value"])
        if "clip_norm" in options:
            torch.nn.utils.clip_grad_norm_(leaves, options["clip_norm"])
        theirs.step()
        assert_close(session.run({"t": wanted})["loss"], loss.detach())
        for name, leaf in zip(START, leaves, strict=True):
            assert_close(session.parameters[name], leaf.detach(), 1e-4)
    assert (session.learning_rate, session.kernels_compiled) == (0.01, compiled)


@pytest.mark.parametrize(
    ("kind", "values", "keywords"),
    [
        (ty.SGD, (0.1, 0.9, 0, 1e-4), {}),
        (ty.SGD, (0.1, 0.9, 0, 1.0), {}),
        (ty.SGD, (0.1, 0.9, 0, np.float32(0.5), True), {}),
        (ty.SGD, (0.1, 0.9, 0, 0, True), {}),
        (ty.SGD, (0.1, 0.9, 0, 0), {"nesterov": True}),
        (ty.Adam, (1e-3, (0.8, 0.9), 1e-6, 1e-2), {}),
        (ty.Adam, (1e-3, (0.8, 0.9), 1e-6, 1e-2, False), {"decoupled_weight_decay": True}),
        (ty.RMSProp, (0.1, 0.9, 1e-6, 1e-2), {}),
        (ty.RMSProp, (0.1, 0.9, 1e-6, 0, 0.5, True), {}),
    ],
)
def test_positional_arguments_mean_what_they_do_in_pytorch(kind, values, keywords):
    ours = vars(kind(*values, **keywords))
    theirs = TORCH[kind]([torch.zeros(1)], *values, **keywords).defaults
    assert ours == {"clip_value": None, "clip_norm": None} | {k: theirs[k] for k in ours if k in theirs}


@pytest.mark.parametrize("flag", [True, np.True_, 1, False, 0])
def test_a_lone_flag_in_the_fourth_place_is_that_flag(flag):
    assert ty.SGD(0.1, 0.9, 0, flag, weight_decay=0.5) == ty.SGD(0.1, 0.9, nesterov=flag, weight_decay=0.5)
    assert ty.Adam(0.1, (0.9, 0.999), 1e-8, flag) == ty.Adam(0.1, decoupled_weight_decay=flag)


def test_amsgrad_is_refused():
    with pytest.raises(ty.UnsupportedError, match="Adam: amsgrad"):
        ty.Adam(0.1, (0.9, 0.999), 1e-8, 0, True)


def test_the_optimizers_state_is_not_among_the_parameters():
    session = trainer(ty.Adam(0.05))
    session.run({"t": random(5, 7)})
    assert list(session.parameters) == ["a", "b"]
    assert session.variables.keys() - START.keys() == {
        *("learning_rate", "optimizer.step"),
        *(f"{name}.{role}" for name in START for role in ("average", "square_average")),
    }


def test_a_loss_that_is_not_finite_changes_nothing(target):
    session = trainer(ty.Adam(0.05), target)
    session.run({"t": random(5, 7)})
    before = session.variables
    for bad in (np.nan, np.inf):
        assert not np.isfinite(session.run({"t": np.full((5, 7), bad)})["loss"])
        np.testing.assert_equal(session.variables, before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ty.SGD(-1), "SGD: lr must be a finite number"),
        (lambda: ty.SGD("fast"), "lr must be a number"),
        (lambda: ty.SGD(0.1, nesterov=True), "nesterov needs a momentum"),
        (lambda: ty.Adam(betas=(0.9, 1)), "each of betas must be at least 0 and below 1"),
        (lambda: ty.SGD(0.1, 0.9, nesterov="no"), "nesterov must be True or False"),
        (lambda: ty.SGD(0.1, 0.9, 0, 0.1, weight_decay=0.2), "weight_decay both by position"),
        (lambda: ty.SGD(0.1, 0.9, 0, 0, True, False), "no argument by position after nesterov"),
        (lambda: ty.RMSProp(centered=0.9), "centered must be True or False"),
        (lambda: ty.Adam(decoupled_weight_decay=1e-2), "decoupled_weight_decay must be True or False"),
        (lambda: ty.Adam(betas=0.9), "betas must be two numbers"),
        (lambda: ty.Adam(clip_norm=0), "clip_norm must be positive"),
        (lambda: ty.RMSProp(alpha=1), "alpha must be at least 0 and below 1"),
        (lambda: setattr(trainer(ty.SGD(0.05)), "learning_rate", np.nan), "learning_rate must be a finite"),
    ],
)
def test_errors(make, message):
    with pytest.raises(ty.ArgumentError, match=message):
        make()


def test_a_session_with_no_optimizer_has_no_learning_rate():
    with pytest.raises(ty.SessionError, match="no optimizer"):
        trainer(None).learning_rate = 0.1
