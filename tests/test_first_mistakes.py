"""The message for each of a newcomer's mistakes says what to change."""

import pickle
import re

import pytest
from networks import noise, small_graph
from PIL import Image

import tilery as ty
from tilery import zoo

X, PICTURE = noise(1, 3, 16, 16), Image.new("RGB", (16, 16))


def nhwc_model():
    x = ty.transpose(ty.tensor("x", (1, 16, 16, 3)), (0, 3, 1, 2))
    return ty.Graph(ty.conv(x, 4, kernel=3))


def run(inputs):
    return ty.compile(small_graph()).run(inputs)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: ty.compile(small_graph(), (1, 16, 16, 3)), "transpose(0, 3, 1, 2)"),
        (lambda: ty.tune(small_graph(), (1, 16, 16, 3), budget_s=5), "transpose(0, 3, 1, 2)"),
        (lambda: ty.compile(nhwc_model(), X.shape), "transpose(0, 2, 3, 1)"),
        (lambda: ty.compile(nhwc_model()).run(X), "transpose(0, 2, 3, 1)"),
        (lambda: run(noise(16, 16, 3)), "ty.load_image(picture)"),
        (lambda: run(PICTURE), "ty.load_image(picture)"),
        (lambda: run("photo.jpg"), "ty.load_image(path)"),
        (lambda: ty.compile(small_graph(), PICTURE), "ty.load_image(picture).shape"),
        (lambda: ty.compile(small_graph(), X), "pass its .shape"),
        (lambda: ty.compile("model.onnx"), "ty.from_onnx('model.onnx')"),
        (lambda: ty.tune("model.tilery", budget_s=1), "ty.Graph.load('model.tilery')"),
        (lambda: run(X)["Y"], "no output is named 'Y'; there is 'y'"),
        (lambda: run(X)["c1"], "graph['c1'].export = True before compile, or call session.peek('c1'"),
        (lambda: ty.compile(zoo.unet(), (1, 3, 100, 100)), "96×96 or 112×112 would work, as multiples of 16"),
    ],
)
def test_advice(mistake, advice):
    with pytest.raises(ty.TileryError, match=re.escape(advice)):
        mistake()


def test_results_are_still_a_dict():
    results = run(X)
    assert results.get("c1") is None
    assert type(pickle.loads(pickle.dumps(results))) is dict
    with pytest.raises(KeyError):
        results["c1"]
