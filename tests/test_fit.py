"""`fit`: what it takes as batches, and how it ends."""

import itertools
import signal

import numpy as np
import pytest
import torch
from onnx_models import random

import tilery as ty

X = random(8, 3)
BATCH = {"x": X, "t": X @ random(3, 2)}


def trainer(optimizer=ty.SGD(0.1)):  # noqa: B008
    y = ty.dense(ty.tensor("x", (None, 3)), 2, name="y")
    return ty.compile(ty.training_graph(ty.loss(y, "mse", labels="t", name="loss"), optimizer))


def assert_has_taken(session, steps):
    by_hand = trainer()
    for _ in range(steps):
        by_hand.run(BATCH)
    np.testing.assert_equal(session.variables, by_hand.variables)


def test_it_learns_from_an_endless_iterable(capsys):
    losses = ty.fit(session := trainer(), itertools.repeat(BATCH), steps=250)
    assert (len(losses), losses.interrupted) == (250, False)
    assert losses[-1] < 1e-3 * losses[0]
    assert_has_taken(session, 250)
    assert capsys.readouterr() == ("", "")


def test_it_takes_a_pytorch_data_loader():
    data = torch.utils.data.TensorDataset(*(torch.tensor(np.tile(a, (3, 1))) for a in BATCH.values()))
    session = trainer()
    assert len(ty.fit(session, torch.utils.data.DataLoader(data, 8))) == 3
    assert_has_taken(session, 3)


@pytest.mark.parametrize("progress", [True, False])
def test_a_terminal_gets_a_bar(progress, capsys, monkeypatch):
    session = trainer()
    session.run(BATCH)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    ty.fit(session, [BATCH] * 3, progress=progress)
    shown = capsys.readouterr().err
    assert ("3/3" in shown and "loss" in shown) if progress else not shown


class Interrupting:
    """An array that is read as Ctrl-C is pressed, and so within a step."""

    def __array__(self, dtype=None, copy=None):
        signal.raise_signal(signal.SIGINT)
        return X


def interrupted_while_loading():
    yield from [BATCH] * 3
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "batches", [lambda: [BATCH, BATCH, BATCH | {"x": Interrupting()}, BATCH], interrupted_while_loading]
)
def test_an_interrupt_stops_it_between_steps_and_keeps_the_weights(batches, capsys):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        losses = ty.fit(session := trainer(), batches())
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, usual)
    assert (len(losses), losses.interrupted) == (3, True)
    assert "Interrupted after 3 steps" in capsys.readouterr().err
    assert_has_taken(session, 3)


def test_a_nan_loss_stops_it_with_the_weights_from_before():
    session = trainer()
    with pytest.raises(ty.DivergenceError, match="the loss is nan at step 3") as caught:
        ty.fit(session, [BATCH, BATCH, BATCH | {"x": X * np.nan}, BATCH])
    assert len(caught.value.losses) == 3
    assert_has_taken(session, 2)


def test_a_nan_gradient_takes_it_back_to_finite_weights():
    loss = ty.reduce_sum(ty.sqrt(ty.tensor("x", (3,)) * ty.parameter("p", np.ones(3))))
    session = ty.compile(ty.training_graph(loss, ty.SGD(0.1)))
    with pytest.raises(ty.DivergenceError, match=r"'p' is not finite .* weights after step 0"):
        ty.fit(session, [np.zeros(3)])
    np.testing.assert_array_equal(session.parameters["p"], np.ones(3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ty.fit(trainer(None), [BATCH]), ty.SessionError, "give ty.training_graph an optimizer"),
        (lambda: ty.fit("model", [BATCH]), ty.DTypeError, "needs a session"),
        (lambda: ty.fit(trainer(), BATCH), ty.DTypeError, "needs an iterable of batches"),
        (lambda: ty.fit(trainer(), [(X,)]), ty.ArgumentError, "a batch has 1 parts, .* takes 'x', 't'"),
        (lambda: ty.fit(trainer(), [BATCH], steps=-1), ty.ArgumentError, "steps must be at least 0"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_interrupt_ends_a_loop_over_epochs_unless_the_loop_looks_for_it():
    session = trainer()
    with pytest.raises(KeyboardInterrupt) as caught:
        for _ in range(5):
            ty.fit(session, interrupted_while_loading())
    assert len(caught.value.losses) == 3
    assert_has_taken(session, 3)
    assert [ty.fit(session, interrupted_while_loading()).interrupted for _ in range(2)] == [True, True]
