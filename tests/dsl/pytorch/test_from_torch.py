"""`from_torch`, `state_dict` and the backend for `torch.compile`, against PyTorch itself."""

import copy

import numpy as np
import pytest
import torch
from comparing import assert_close
from depth import first_of
from onnx_models import random
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset

import tilery as ty


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def tensor(*shape, seed=0):
    return torch.from_numpy(random(*shape, seed=seed))


def assert_agrees(session, module, x, tolerance=1e-4):
    with torch.no_grad():
        wanted = tree_leaves(copy.deepcopy(module).eval()(x))
    for number, (found, theirs) in enumerate(zip(session.run(x).values(), wanted, strict=True)):
        assert found.dtype == theirs.numpy().dtype, number
        assert_close(found, theirs, tolerance, nans=True)


def assigned(x):
    y = x.clone()
    y[..., 1:3] = y[..., :2] * 2
    y[:, ::2] += 1
    y[0, 1] = 7
    y[y > 2] = -1
    y[:, [0, 2], :, [1, 3]] = x[:, 0, :, 0]
    return y


def pointwise(x):
    whole = (x * 4).long()
    return (
        *(F.gelu(x), F.silu(x), F.hardswish(x), F.hardsigmoid(x), F.relu6(x * 9), F.selu(x), F.celu(x, 2.0)),
        *(
            F.softplus(x, 2, 1),
            F.mish(x),
            x.abs().rsqrt(),
            x.atan2(x.flip(0)),
            x.trunc(),
            2**x,
            x.clamp(-x.abs().mean()),
        ),
        *(
            whole // 3,
            whole % 3,
            whole / 3,
            torch.div(whole, 3, rounding_mode="trunc"),
            whole > 0.5,
            ~whole & 5,
        ),
        *(
            x // 0.3,
            1 - x,
            torch.add(x, whole, alpha=2),
            x.masked_fill(x > 0, -torch.inf).isinf(),
            (x > 0) * x,
        ),
    )


def moves(x):
    at, mask = torch.tensor([[0, 2], [3, -1]]), torch.tensor([True, False, True, True])
    return (
        *(
            x[:, at],
            x[:, at, :, at],
            x[:, :, at, at],
            x[:, mask],
            x[-1, None, ..., 1::2],
            x.roll((1, -2), (2, 3)),
        ),
        *(
            x.repeat(2, 1, 1, 1, 2),
            x.unfold(3, 3, 2),
            x.diagonal(1, 1, 3),
            x.triu(1),
            torch.stack(x.chunk(2, 1), 0),
        ),
        *(F.pad(x, (1, 2, 0, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")),
        *(
            F.pixel_shuffle(x, 2),
            F.pixel_unshuffle(x, 2),
            F.fold(F.unfold(x, 3), x.shape[2:], 3),
            assigned(x),
        ),
        x * torch.linspace(0, 1, x.shape[3]) + torch.arange(x.shape[2])[:, None],
    )


def statistics(x):
    at = x.argsort(1)[:, :2]
    return (
        *(
            x.var(1),
            x.std((2, 3), correction=0),
            x.max(2),
            x.argmin(),
            x.topk(2),
            x.sort(1, True),
            x.cumsum(3),
        ),
        *(
            (x > 0).sum(),
            (x > 2).any(1),
            (x > -2).all(),
            x.logsumexp(1),
            F.normalize(x),
            x.softmax(1),
            x.prod(0),
        ),
        *(
            x.gather(1, at),
            x.scatter(1, at, 0.5),
            x.scatter_reduce(1, at // 2, x, "mean", include_self=False),
        ),
        *(x[x > 1], x.nonzero()[:3], torch.einsum("nchw,ndhw->ncd", x, x)),
    )


def images(x, conv, up, norm, group, prelu):
    y = prelu(group(norm(up(conv(x)))))
    return (
        *(y, F.max_pool2d(y, 3, 2, 1, return_indices=True), F.avg_pool2d(y[0], 2, ceil_mode=True)),
        *(F.adaptive_avg_pool2d(y, size) for size in (1, 2, (3, 5))),
        *(
            F.adaptive_max_pool2d(y, (3, 2)),
            F.grid_sample(y, x[:, :2].permute(0, 2, 3, 1), align_corners=False),
        ),
        *(F.interpolate(y, scale_factor=2), F.interpolate(y, (5, 7), mode="bilinear", antialias=True)),
        *(
            F.interpolate(y, scale_factor=1.5, mode="bicubic", align_corners=True),
            F.batch_norm(y, None, None, training=True),
        ),
    )


def sequences(x, encoder, lstm, gru, norm):
    tokens = encoder(x.flatten(2).transpose(1, 2))
    return norm(tokens), lstm(tokens), gru(tokens)


PROGRAMS = {
    "images": lambda: Function(
        images,
        nn.Conv2d(4, 8, 3, 2, 1),
        nn.ConvTranspose2d(8, 4, 2, 2),
        nn.InstanceNorm2d(4),
        nn.GroupNorm(2, 4),
        nn.PReLU(4),
    ),
    "moves": lambda: Function(moves),
    "pointwise": lambda: Function(pointwise),
    "statistics": lambda: Function(statistics),
    "sequences": lambda: Function(
        sequences,
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True),
        nn.GRU(4, 3, bias=False),
        nn.RMSNorm(4),
    ),
}


@pytest.mark.parametrize("name", first_of(list(PROGRAMS), 1))
def test_operators(name):
    torch.manual_seed(0)
    module, x = PROGRAMS[name](), tensor(2, 4, 6, 8)
    assert_agrees(ty.compile(ty.from_torch(module, (x,))), module, x)


def classifier():
    torch.manual_seed(0)
    stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    module = nn.Sequential(
        stem, block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 8), nn.Linear(8, 8)
    )
    module[5].weight = module[4].weight
    module.register_parameter("spare", nn.Parameter(torch.ones(2)))
    module.register_buffer("scratch", torch.ones(2), persistent=False)
    stem.requires_grad_(False).eval()
    return module


def test_names_open_sizes_and_fixed_ones():
    module, x = classifier(), tensor(2, 3, 9, 9)
    graph = ty.from_torch(module, x, [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}])
    assert module.training and not module[0].training
    assert [node.handle for node in (*graph.inputs, *graph.results)] == ["input", "output"]
    assert (graph["1.0"].filter.kind, graph["0.0.weight"].trainable, graph["1.0.weight"].trainable) == (
        "conv",
        False,
        True,
    )
    session = ty.compile(graph)
    for shape in ((1, 3, 12, 9), (3, 3, 5, 9)):
        assert_agrees(session, module, tensor(*shape))
    with pytest.raises(ty.ShapeError, match="dynamic_shapes"):
        ty.compile(graph, (2, 3, 9, 10))


def test_what_the_trace_took_for_granted_is_checked():
    module = Function(lambda x: x + 1 if x.shape[0] % 2 == 0 and x.shape[0] < 9 else x - 1)
    session = ty.compile(ty.from_torch(module, (tensor(4, 2),), [{0: Dim.AUTO}]))
    assert_agrees(session, module, tensor(6, 2))
    for rows in (5, 10):
        with pytest.raises(ty.ShapeError, match="the trace"):
            session.run(tensor(rows, 2))


def test_fine_tuning_equals_pytorchs_and_goes_back(tmp_path):
    ours, theirs = classifier(), classifier()
    batches = DataLoader(TensorDataset(tensor(12, 3, 9, 9), torch.arange(12) % 8), 4)
    ty.from_torch(ours, (tensor(4, 3, 9, 9),)).save(tmp_path / "graph.tilery")
    loss = ty.loss(
        ty.Graph.load(tmp_path / "graph.tilery").results[0], "softmax_cross_entropy", labels="classes"
    )
    trainer = ty.compile(ty.training_graph(loss, ty.SGD(0.1, momentum=0.9)))
    ty.fit(trainer, batches)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1, 0.9)
    for x, classes in batches:
        optimizer.zero_grad()
        F.cross_entropy(theirs(x), classes).backward()
        optimizer.step()
    trainer.save(tmp_path / "checkpoint.tilery")
    for session in (trainer, ty.compile(ty.Graph.load(tmp_path / "checkpoint.tilery"))):
        state = session.state_dict()
        ours.load_state_dict(state)
        ours.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
        assert list(state) == list(theirs.state_dict())
        for name, wanted in theirs.state_dict().items():
            assert_close(ours.state_dict()[name], wanted, 1e-4)


def test_reload_takes_a_module_or_its_state_dict():
    def make():
        layers = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 3)
        layers[2].weight = layers[0].weight
        layers[1].register_buffer("order", torch.tensor([2, 0, 1]))
        module = Function(lambda x, first, norm, tied, unused: tied(norm(first(x)))[:, norm.order], *layers)
        module(torch.randn(8, 3))  # which moves the running statistics
        return module.eval()

    x = tensor(2, 3)
    session = ty.compile(ty.from_torch(make(), x))
    for given in (lambda module: module, nn.Module.state_dict, lambda module: module.bfloat16()):
        module = make()
        session.reload(given(module))
        assert_agrees(session, module.float(), x)
    session.reload(session.state_dict())
    for name, message in (("layers.1.order", "built into the graph"), ("layers.2.weight", "is tied")):
        entries = make().state_dict()
        with pytest.raises(ty.ArgumentError, match=message):
            session.reload(entries | {name: entries[name] * 0})
    with pytest.raises(ty.UnknownNameError, match="'weight'"):
        session.reload(nn.Linear(3, 3))
    assert_agrees(session, module, x)


def test_dropout_detach_and_no_grad_train_as_in_pytorch():
    def forward(x, first, second, dropout):
        with torch.no_grad():
            fixed = first(x)
        return dropout(second(fixed) + second(x).detach() + first(x))

    module, x = Function(forward, nn.Linear(3, 3), nn.Linear(3, 3), nn.Dropout(0.5)), tensor(5, 3)
    assert "dropout" in {node.filter.kind for node in ty.from_torch(module, x).nodes() if node.filter}
    module.layers[2].eval()
    found = ty.compile(ty.training_graph(ty.reduce_sum(ty.from_torch(module, x).results[0]))).run(x)
    module(x).sum().backward()
    for name, parameter in module.named_parameters():
        assert_close(found[f"{name}.grad"], parameter.grad)


def test_cond_and_while_loop():
    def forward(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return torch.while_loop(lambda v: v.abs().sum() < 50, lambda v: (v * 2,), (y,))

    session = ty.compile(ty.from_torch(Function(forward), tensor(4)))
    for x in (torch.ones(4), -torch.ones(4)):
        y = x.sin() if x.sum() > 0 else x.cos()
        assert_close(session.run(x)["output.0"], y * 2 ** np.ceil(np.log2(50 / float(y.abs().sum()))))


def test_refusals_name_the_operator_its_module_and_its_line():
    module = nn.Sequential(nn.ReLU(), Function(lambda x: torch.fft.fft(x).real + torch.lgamma(x)))
    with pytest.raises(
        ty.UnsupportedError, match=r"fft.*lgamma.default \(in module '1', .*test_from_torch.py line \d+"
    ):
        ty.from_torch(module, tensor(4))
    with pytest.raises(ty.GraphError, match=r"torch\.export cannot trace"):
        ty.from_torch(Function(lambda x: x if x.sum() > 0 else -x), tensor(4))
    with pytest.raises(ty.UnsupportedError, match="in place"):
        ty.from_torch(Function(lambda x: x.add_(1)), tensor(4))
    with pytest.raises(ty.DTypeError, match=r"torch\.nn\.Module"):
        ty.from_torch(torch.relu, tensor(4))


def test_quantize_takes_a_loader():
    module, images = classifier().eval(), tensor(8, 3, 9, 9)
    graph = ty.from_torch(module, images[:4])
    for loader in (DataLoader(images, 4), DataLoader(TensorDataset(images, torch.arange(8)), 4)):
        assert_agrees(ty.compile(ty.quantize(graph, loader)), module, images[:4], 0.05)


def test_the_backend_follows_shapes_and_edited_weights():
    module = classifier().eval()
    compiled = torch.compile(module, backend="tilery")
    edits = [
        lambda: None,
        lambda: module[1][0].weight.data.mul_(2),
        lambda: module[1][1].running_mean.add_(0.1),
    ]
    for rows, edit in zip((2, 2, 3), edits, strict=True):
        edit()
        with torch.no_grad():
            assert_close(compiled(tensor(rows, 3, 9, 9)), module(tensor(rows, 3, 9, 9)), 1e-4)
    with pytest.raises(ty.UnsupportedError, match="training_graph"):
        compiled(tensor(2, 3, 9, 9)).sum().backward()
    with pytest.raises(ty.UnsupportedError, match=r"module\.eval"):
        compiled.train()(tensor(2, 3, 9, 9))
