"""The zoo's networks against their PyTorch twins, and the loading of weights."""

import sys

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from depth import one_in, thorough
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from matplotlib import cbook
from PIL import Image
from safetensors.numpy import save_file

import tilery as ty
from benchmarks import networks
from benchmarks.measure import random_input, relative_error
from tilery import demo, zoo

SMALL = (1, 3, 64, 48)
TOLERANCE = 1e-4
PHOTO = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[thorough] * (name == "resnet50")) for name in zoo.NETWORKS],
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def twin(name):
    return networks.twin(name)


def assert_matches(graph, model, x):
    with ty.compile(graph, {"x": x.shape}) as session:
        got = session.run({"x": x})["y"]
    wanted = networks.reference(model, x)
    assert got.shape == wanted.shape
    assert relative_error(got, wanted) <= TOLERANCE
    return got, wanted


@one_in(2)
def test_graph_matches_its_twin(name, twin):
    assert_matches(networks.zoo_graph(name, twin), twin, random_input(SMALL))


@one_in(2)
def test_imported_twin_matches(twin, tmp_path):
    graph = ty.from_onnx(networks.export(twin, SMALL, tmp_path / "twin.onnx"))
    assert_matches(graph, twin, random_input(SMALL))


def test_twin_depends_on_its_input(twin):
    """Or the comparisons above would check only the last bias."""
    x = random_input(SMALL)
    assert relative_error(networks.reference(twin, -x), networks.reference(twin, x)) > 100 * TOLERANCE


def test_graph_is_open_and_named(name):
    graph = zoo.network(name).build()
    assert [node.handle for node in (*graph.inputs, *graph.results)] == ["x", "y"]
    assert [isinstance(size, int) for size in graph["x"].shape] == [False, True, False, False]
    assert all(node.filter.named for node in graph.nodes() if node.filter)


def test_default_weights_keep_the_scale(name):
    with ty.compile(zoo.network(name).build()) as session:
        assert 0.1 < session.run(random_input(SMALL))["y"].std() < 10


def test_seed_decides_the_weights():
    first, again, other = (zoo.unet(seed=seed).parameters["head.weight"].value for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_unknown_network_lists_the_names():
    with pytest.raises(ty.UnknownNameError, match=r"'vgg'.*'resnet18'.*'unet'"):
        zoo.network("vgg")


def test_demo_prints_speed_and_plan(capsys):
    demo.main([])
    assert "GFLOP/s" in capsys.readouterr().out


def fetched(repository, filename):
    try:
        return huggingface_hub.hf_hub_download(repository, filename)
    except (LocalEntryNotFoundError, HfHubHTTPError) as error:
        pytest.skip(f"cannot reach {repository} on Hugging Face: {error}")


def test_pretrained_resnet18_gives_pytorchs_top_five():
    model = networks.TWINS["resnet18"]().eval()
    model.load_state_dict(safetensors.torch.load_file(fetched("timm/resnet18.a1_in1k", "model.safetensors")))
    scores = assert_matches(zoo.resnet18(pretrained=True), model, zoo.imagenet_input(PHOTO))
    got, wanted = (np.argsort(-score[0])[:5].tolist() for score in scores)
    assert got == wanted
    assert 652 in got  # military uniform


def test_class_names():
    fetched("microsoft/resnet-50", "config.json")
    names = zoo.imagenet_classes()
    assert (len(names), names[652]) == (1000, "military uniform")


def test_imagenet_input(tmp_path):
    x = zoo.imagenet_input(Image.new("L", (50, 30), 255), size=8)
    assert (x.shape, x.dtype) == ((1, 3, 8, 8), np.float32)
    np.testing.assert_allclose(x[0, :, 0, 0], [2.2489, 2.4286, 2.64], atol=1e-4)
    with pytest.raises(ty.FileError, match=r"absent\.jpg"):
        zoo.imagenet_input(tmp_path / "absent.jpg")


@pytest.fixture(scope="module")
def state():
    return {key: value.numpy() for key, value in networks.twin("resnet18").state_dict().items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def test_local_weights(state, path):
    save_file(state, path)
    parameters = zoo.resnet18(weights=path).parameters
    assert np.array_equal(parameters["fc.weight"].value, state["fc.weight"])
    assert np.array_equal(parameters["bn1.variance"].value, state["bn1.running_var"])


def test_missing_file(path):
    with pytest.raises(ty.FileError, match=r"weights\.safetensors.*no such file"):
        zoo.resnet18(weights=path)


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_damaged_file(state, path, kept):
    save_file(state, path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ty.GraphError, match=r"weights\.safetensors.*damaged"):
        zoo.resnet18(weights=path)


def test_file_of_another_network(path):
    save_file({"encoder.weight": np.zeros(3, np.float32)}, path)
    with pytest.raises(ty.GraphError, match=r"another network.*lack 'conv1.weight'.*add 'encoder.weight'"):
        zoo.resnet18(weights=path)


def test_file_of_another_type(path):
    safetensors.torch.save_file({"fc.bias": torch.zeros(1000, dtype=torch.bfloat16)}, path)
    with pytest.raises(ty.TileryError, match=r"weights\.safetensors"):
        zoo.resnet18(weights=path)


def test_wrong_shape_changes_nothing(state):
    graph = zoo.resnet18()
    before = graph.parameters["conv1.weight"].value
    with pytest.raises(ty.ShapeError, match=r"fc\.bias.*1000.*10,"):
        zoo.load_state_dict(graph, state | {"fc.bias": np.zeros(10, np.float32)})
    assert graph.parameters["conv1.weight"].value is before


def test_two_sources_of_weights(path):
    with pytest.raises(ty.ArgumentError, match="give one"):
        zoo.resnet18(weights=path, pretrained=True)


def test_pretrained_without_the_hub_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ty.FileError, match=r"\[hub\]"):
        zoo.resnet18(pretrained=True)


def test_pretrained_when_the_download_fails(monkeypatch):
    def offline(*_):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(ty.FileError, match=r"timm/resnet18\.a1_in1k.*no network"):
        zoo.resnet18(pretrained=True)
