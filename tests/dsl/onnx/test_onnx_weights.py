"""Which initializers are one weight, and which train: exporters merge equal ones and lift constants."""

import copy
import functools
import io

import numpy as np
import onnx
import pytest
import torch
from comparing import assert_close
from depth import one_in
from onnx_models import model, random, run
from torch import nn
from torch.nn import functional as F

import tilery as ty

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters warn of much
both_exporters = pytest.mark.parametrize("dynamo", [False, True])
X = random(2, 4, 4, 4) * 3


class NewNorms(nn.Sequential):
    """All ones and zeros, among them those that stand in for a missing weight."""

    def __init__(self):
        norms = [nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.BatchNorm2d(4, affine=False), nn.LayerNorm(4)]
        norms += [nn.GroupNorm(4, 4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm(4)]
        norms += [nn.InstanceNorm2d(4, affine=True)]
        super().__init__(*(part for norm in norms for part in (nn.Conv2d(4, 4, 1), nn.PReLU(), norm)))


class Copies(nn.Sequential):
    def __init__(self):
        block = nn.Sequential(nn.Conv2d(4, 4, 1), Affine(), nn.Linear(4, 4))
        super().__init__(block, copy.deepcopy(block))


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.gain = nn.Parameter(torch.zeros(4, 1, 1)), nn.Parameter(torch.ones(4, 1, 1))

    def forward(self, x):
        return torch.addcmul(self.shift, x, self.gain).tanh()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(2))
        self.linears = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.convs[1].weight, self.linears[1].weight = self.convs[0].weight, self.linears[0].weight
        self.slope, self.other, self.norm = nn.PReLU(), nn.PReLU(), nn.LayerNorm(4)

    def forward(self, x):
        for conv, linear in zip(self.convs, self.linears, strict=True):
            x = self.other(self.norm(linear(self.slope(conv(x)))))
        return x


class Scalars(nn.Module):
    """Each parameter equals a literal."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 1, 1)
        self.gain, self.heat = nn.Parameter(torch.ones(1)), nn.Parameter(torch.tensor(0.5))
        self.square = nn.Parameter(torch.tensor(2.0))
        self.first, self.second = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
        self.register_buffer("epsilon", torch.tensor([1e-3]))

    def forward(self, x):
        h = (x * self.first[:, None, None]).tanh() * self.second[:, None, None]
        h = self.conv(h * torch.tensor([1.0, 2.0, 3.0, 4.0])) * self.gain / self.heat
        h = torch.where(h > 0, h * 0.5, 1 - h) * self.square
        return h / (h**2 + 1e-5).mean(3, keepdim=True).sqrt() + h / (h * h + self.epsilon).sqrt()


class Tokens(nn.Module):
    """The default exporter stores a copy of each for every image, and of the mask for every row too."""

    def __init__(self):
        super().__init__()
        self.token, self.blank = nn.Parameter(torch.randn(1, 1, 4, 4)), nn.Parameter(torch.zeros(1, 2, 4, 4))
        self.mask, self.conv = nn.Parameter(torch.randn(4)), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        tokens = [self.token.expand(2, -1, -1, -1), self.blank.repeat(2, 1, 1, 1)]
        return self.conv(torch.cat([*tokens, x, self.mask.expand(2, 1, 4, -1)], 1)).tanh()


@functools.cache
def exported(network, dynamo):
    torch.manual_seed(0)
    module, file = network().eval(), io.BytesIO()
    arguments, names = (module, (torch.tensor(X),)), {"input_names": ["x"], "output_names": ["y"]}
    if dynamo:
        return module, torch.onnx.export(*arguments, **names, verbose=False).model_proto
    torch.onnx.export(*arguments, file, **names, dynamo=False, opset_version=17)
    return module, onnx.load_from_string(file.getvalue())


def assert_trains_alike(module, source):
    module = copy.deepcopy(module).double().train()
    optimizer, x = torch.optim.SGD(module.parameters(), 0.05), torch.tensor(X).double()
    target = random(*copy.deepcopy(module)(x).shape, seed=1)
    graph = ty.from_onnx(source)
    loss = ty.loss(graph["y"], "mse", labels="target", name="loss")
    with ty.compile(ty.training_graph(loss, ty.SGD(0.05))) as trainer:
        for _ in range(3):
            optimizer.zero_grad()
            (wanted := F.mse_loss(module(x), torch.tensor(target).double())).backward()
            optimizer.step()
            assert_close(trainer.run({"x": X, "target": target})["loss"], wanted.detach(), 1e-4)
        with ty.compile(graph) as session:
            session.reload(trainer)
            assert_close(session.run(X)["y"], module.eval()(x).detach(), 1e-3)


@both_exporters
@pytest.mark.parametrize("network", [NewNorms, Copies, Tied, Scalars, Tokens])
@one_in(3)
def test_an_exported_model_trains_as_in_pytorch(network, dynamo):
    before = exported(network, dynamo)[1].SerializeToString()
    assert_trains_alike(*exported(network, dynamo))
    assert exported(network, dynamo)[1].SerializeToString() == before


@both_exporters
def test_merged_weights_get_their_names_back_and_reload_apart(dynamo):
    module, source = exported(NewNorms, dynamo)
    module, graph = copy.deepcopy(module), ty.from_onnx(source)
    names = ["2.weight", "2.running_var", "5.weight", "5.running_mean", "11.bias", "23.weight", "26.bias"]
    for seed, name in enumerate(names):
        module.state_dict()[name].copy_(torch.tensor(random(4, seed=seed)).abs() + 0.5)
    with ty.compile(graph) as session:
        session.reload({name: module.state_dict()[name] for name in names})
        assert_close(session.run(X)["y"], module(torch.tensor(X)).detach(), 1e-3)


@both_exporters
@pytest.mark.parametrize("network", [NewNorms, Copies, Tied, Tokens])
def test_every_initializer_is_still_a_parameter(network, dynamo):
    source = exported(network, dynamo)[1]
    floats = {tensor.name for tensor in source.graph.initializer if tensor.data_type == tensor.FLOAT}
    assert floats <= set(ty.from_onnx(source).parameters)


def test_statistics_are_set_apart_in_a_file_with_no_metadata():
    text = """(float[2,4,4,4] x) => (float[2,4,4,4] y) { a = BatchNormalization(x, ones, zeros, zeros, ones)
        b = Tanh(a) y = BatchNormalization(b, ones, zeros, zeros, ones) }"""
    source = model(text, ones=np.ones(4, np.float32), zeros=np.zeros(4, np.float32))
    assert_trains_alike(nn.Sequential(nn.BatchNorm2d(4), nn.Tanh(), nn.BatchNorm2d(4)), source)


@pytest.mark.parametrize(
    ("body", "value", "trains"),
    [
        ("y = Mul(x, c)", 0.5, False),
        ("y = Mul(x, c)", [0.5], True),
        ("y = PRelu(x, c)", 0.25, True),
        ("y = Add(x, c)", [1e-5], True),
        ("a = Add(x, c) y = Sqrt(a)", [1e-5], False),
        ("a = Max(x, c) y = Div(x, a)", [[1e-8]], False),
        ("a = Add(x, c) y = Sqrt(a)", [1.0], True),
    ],
)
def test_which_single_numbers_train(body, value, trains):
    source = model(f"(float[2,2] x) => (float[2,2] y) {{ {body} }}", c=np.float32(value))
    assert ty.from_onnx(source).parameters["c"].trainable == trains


def test_a_constant_reloads_and_can_be_made_to_train(tmp_path):
    source = model(
        "(float[2] x) => (float[2] y) { h = Mul(x, w) y = Add(h, c) }", w=random(2), c=np.float32(1)
    )
    ty.from_onnx(source).save(tmp_path / "m.tilery")
    graph, x = ty.Graph.load(tmp_path / "m.tilery"), {"x": np.zeros(2, np.float32)}
    with ty.compile(graph) as session:
        session.reload({"c": 5.0})
        assert session.run(x)["y"].tolist() == [5, 5]
    assert "c.grad" not in run(ty.training_graph(ty.reduce_sum(graph["y"])), x)
    graph["c"].trainable = True
    assert run(ty.training_graph(ty.reduce_sum(graph["y"])), x)["c.grad"] == 2
