"""Seeded random PyTorch programs, as source text, and the data that they are fed.

A step is a Python expression from the tables below, in which these names are filled in:

    A, B        float images that earlier steps made; A is most often the newest
    M, Z        a bool image and an int64 image that earlier steps made
    C           the channels of A
    H, W        the height and width of A, as `A.shape[2]` and `A.shape[3]`
    K, R        a channel count and a small positive integer, the same throughout the step
    pick(...)   one of its arguments
    nn.X(...)   a layer or a parameter, which moves to the module's constructor

A step is kept if PyTorch can run it on every input, and gives a finite image.
"""

import ast
import random
import re
import zlib
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

CONVOLUTIONS = [
    "nn.Conv2d(C, K, 3, padding=pick(0, 1, 1), bias=pick(True, False))(A)",
    "nn.Conv2d(C, pick(32, 48), 3, padding=1, padding_mode=pick('zeros', 'reflect', 'replicate'))(A)",
    "nn.Conv2d(C, K, 1, stride=pick(1, 1, 2))(A)",
    "nn.Conv2d(C, K, pick(2, 3, 4, 5, 7, (1, 5), (3, 1)), stride=pick(1, 2, (2, 1), 3), padding=R)(A)",
    "nn.Conv2d(C, K, 3, dilation=R, padding=R)(A)",
    "nn.Conv2d(C, K, pick(2, 3, 4), padding='same')(A)",
    "nn.Conv2d(C, C * pick(1, 1, 2), pick(3, 5), stride=pick(1, 2), padding=R, groups=C)(A)",
    "nn.Conv2d(C, K, 3, padding=1, groups=pick(2, 4))(A)",
    "nn.ConvTranspose2d(C, K, pick(2, 3, 4), 2, padding=pick(0, 1), output_padding=pick(0, 1))(A)",
    "nn.ConvTranspose2d(C, C, 3, stride=R, dilation=pick(1, 2), groups=pick(1, C))(A)",
    "nn.Conv1d(C, K, 3, padding=1)(A.flatten(2)).unsqueeze(pick(2, 3))",
    "nn.Conv3d(1, 2, 3, padding=1)(A.unsqueeze(1)).flatten(1, 2)",
    "F.conv2d(A * A, torch.ones(K, C, 3, 3), padding=1).sqrt()",
    "F.conv2d(M.to(A.dtype), torch.ones(C, C, 3, 3), padding=1) > pick(0, 4)",
    "nn.Conv2d(C, C, 3, padding=1)(A * M) / F.conv2d(M.to(A.dtype), torch.ones(C, C, 3, 3), padding=1)"
    ".clamp(min=0.5)",
    "nn.Linear(C, K)(A.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)",
    "A * nn.Linear(C, C)(A.mean((2, 3))).sigmoid()[:, :, None, None]",
]
NORMS = [
    "nn.BatchNorm2d(C, affine=pick(True, True, False))(A)",
    "nn.InstanceNorm2d(C, affine=pick(True, False))(A)",
    "nn.GroupNorm(pick(1, 2, 4, C), C)(A)",
    "nn.LayerNorm(C)(A.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)",
    "(A - A.mean(1, keepdim=True)) / (A.var(1, keepdim=True, unbiased=False) + 1e-5).sqrt()",
    "(A - A.mean((2, 3), keepdim=True)) / (A.std((2, 3), keepdim=True) + 0.001)",
    "A * (A.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt() * nn.Parameter(torch.ones(C, 1, 1))",
    "F.normalize(A, p=pick(1, 2, 2), dim=pick(1, 2, 3))",
    "A / (A.norm(dim=pick(1, (2, 3)), keepdim=True) + 0.01)",
    "F.local_response_norm(A, pick(2, 3, 5))",
]
POOLS = [
    "F.max_pool2d(A, pick(2, 3, (1, 2)), pick(1, 2), ceil_mode=pick(False, True))",
    "F.max_pool2d(A, 3, pick(1, 2), 1, dilation=pick(1, 1, 2), ceil_mode=pick(False, True))",
    "F.avg_pool2d(A, pick(2, 3), pick(1, 2), pick(0, 1), pick(False, True), pick(False, True))",
    "pick(F.adaptive_avg_pool2d, F.adaptive_max_pool2d)(A, pick(1, 1, 2))",
    "A == F.max_pool2d(A, 3, 1, 1)",
    "-F.max_pool2d(-M.to(A.dtype), 3, 1, 1)",
]
RESIZES = [
    "F.interpolate(A, scale_factor=pick(2, 3, 0.5, 1.5, 0.7, 1.1, 1 / 3, (2, 1.3)), mode='nearest')",
    "F.interpolate(A, scale_factor=pick(2, 0.5, 1.5, 0.7), mode=pick('bilinear', 'bicubic'),"
    " align_corners=pick(False, True), recompute_scale_factor=pick(None, True))",
    "F.interpolate(A, pick(1, 7, (5, 12), (14, 1)), mode=pick('nearest', 'nearest-exact', 'bilinear'))",
    "F.interpolate(A, B.shape[2:], mode=pick('bilinear', 'bicubic'), align_corners=pick(False, True))",
    "F.interpolate(A, pick((H * 2, W + 1), ((H + 1) // 2, W * 3 // 2)), mode=pick('nearest', 'bilinear'))",
    "pick(F.pixel_shuffle, F.pixel_unshuffle)(A, 2)",
]
MOVES = [
    "F.pad(A, (R, pick(0, 1, 2), pick(0, 1), R), pick('constant', 'reflect', 'replicate', 'circular'))",
    "F.pad(A, (pick(-1, 1), R, pick(-1, 0), 1, pick(0, 1), 0), value=pick(0.0, -1.5))",
    "F.pad(A, (0, -W % 4, 0, -H % pick(2, 4)))",
    "A[:, :, pick(0, 1, -3):pick(None, -1, 100):pick(1, 2), pick(0, R)::pick(1, 2, 3)]",
    "A[..., pick(H // 4, H // 2):, :pick(W - 1, W // 2 + 1)]",
    "A[:, pick(0, 1):pick(C // 2, -1, None):pick(1, 2)]",
    "A[..., 1:] - A[..., :-1]",
    "A.roll(pick(0, 1, -2, 5), pick(0, 1, 2, 3))",
    "A.roll((R, -R), (2, 3))",
    "A.flip(pick((1,), (2,), (3,), (2, 3), (0,)))",
    "torch.cat([A, pick(A, B, B)], pick(1, 1, 2, 3))",
    "torch.cat([A[..., :pick(0, 1)], B, A], 3)",
    "torch.stack([A, B], pick(1, 2)).flatten(1, 2)",
    "A.chunk(pick(2, 3), pick(1, 1, 3))[pick(0, 1, -1)]",
    "torch.mul(*A.chunk(2, 1))",
    "A.split(pick(R, [1, C - 1]), 1)[pick(0, -1)]",
    "A.permute(pick((0, 1, 3, 2), (0, 2, 1, 3), (0, 3, 1, 2)))",
    "A.reshape(A.shape[0], 2, C // 2, H, W).transpose(1, 2).reshape(A.shape)",
    "A.reshape(A.shape[0], C, pick(W, 1, H * W), -1)",
    "A.reshape(-1, C, H // 2, 2, W // 2, 2).permute(0, 3, 5, 1, 2, 4).flatten(1, 3)",
    "A.repeat(1, pick(1, 2), pick(1, 2), R)",
    "A.repeat_interleave(2, pick(1, 2, 3))",
    "A[:, :1].expand(-1, K, -1, -1)",
    "pick(A[:, [-1, 0, 0]], A.index_select(1, torch.tensor([0, 0])), A.select(1, -1)[:, None])",
    "A.index_select(3, pick(torch.arange(W - 1, -1, -1), torch.arange(W) // 2, torch.arange(0, W, 2)))",
    "A[:, :, pick(0, -1)].unsqueeze(pick(2, 3))",
    "F.unfold(A, 2).unsqueeze(2)",
]
REDUCTIONS = [
    "pick(A.sum, A.mean, A.amax, A.amin)(pick(1, 2, 3, (2, 3), (1, 2, 3), 0), keepdim=True)",
    "A - pick(A.mean, A.amax, A.amin, A.logsumexp)(pick(1, 3, (2, 3)), keepdim=True)",
    "A / (pick(A.abs().sum, A.abs().amax)(pick(1, (2, 3)), keepdim=True) + pick(1e-3, 1))",
    "A + pick(A.mean(), A.sum() / 100, A.max())",
    "A.tanh().prod(pick(1, 2), keepdim=True)",
    "pick(A.softmax, A.log_softmax)(pick(1, 2, -1))",
    "A.masked_fill(M, pick(-1e4, -1e9)).softmax(pick(1, -1))",
    "A.flatten(2).softmax(-1).reshape(A.shape)",
    "pick(A.argmax, A.argmin)(pick(1, 2, 3), keepdim=True)",
    "M.sum(pick(1, 3, (2, 3)), keepdim=True)",
    "pick(M.any, M.all)(pick(1, 2), keepdim=True)",
    "(A * M).sum((2, 3), keepdim=True) / M.sum((2, 3), keepdim=True).clamp(min=1)",
    "A @ B.transpose(2, 3)",
    "(A @ A.transpose(2, 3) / W ** 0.5).softmax(-1) @ B",
    "(A.flatten(2) @ A.flatten(2).transpose(1, 2) / (H * W)).unsqueeze(1)",
    "F.scaled_dot_product_attention(A, B, B)",
]
POINTWISE = [
    "pick(F.relu, F.relu, F.silu, F.gelu, F.elu, F.selu, F.mish, F.leaky_relu, F.softplus)(A)",
    "pick(F.hardswish, F.hardsigmoid, F.hardtanh, F.softsign, F.logsigmoid, torch.tanh, torch.sigmoid)(A)",
    "pick(torch.abs, torch.neg, torch.sign, torch.floor, torch.ceil, torch.round, torch.square)(A)",
    "pick(torch.sin, torch.cos, torch.atan, torch.erf)(A)",
    "F.gelu(A, approximate='tanh')",
    "nn.PReLU(pick(1, C))(A)",
    "A * nn.Parameter(torch.ones(pick(1, (), (C, 1, 1)))) + pick(0, 1, B)",
    "pick(torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum)(A, pick(A, B, B, B))",
    "A * pick(0, -1, 0.5, 255) + pick(0, 1e-3, -2)",
    "A / (B.abs() + pick(1e-3, 1))",
    "A.clamp(pick(None, -0.9, 0.23), pick(None, 0.47, 1.1))",  # at a bound, PyTorch's versions disagree
    "pick(torch.sqrt, torch.log, torch.rsqrt, torch.reciprocal)(A.clamp(min=pick(1e-6, 0.01)))",
    "pick(torch.sqrt, torch.log1p)(pick(A.relu(), A.abs(), A * A + B * B))",
    "(-A.abs()).exp()",
    "pick(A ** 2, A ** 3, A.abs() ** 1.5, (A.abs() + 1) ** -0.5, 2 ** A.tanh())",
    "pick(torch.remainder, torch.fmod)(A, pick(2, -0.75))",
    "torch.lerp(A, F.relu6(B), 0.25)",
]
MASKS = [
    "pick(torch.eq, torch.ne, torch.gt, torch.ge, torch.lt, torch.le)(A, pick(0, 0, 1, 0.5, B))",
    "pick(~M, M & (A > 0), M | (B < 0), M ^ (A == 0))",
    "torch.where(pick(M, A > 0, A == 0), pick(A, B, 0.0), pick(A * 2, B, -A))",
    "pick(A * M, A.masked_fill(M, 1.0), A + M.to(A.dtype))",
    "torch.where(A > 0, A, torch.ones_like(A)).log()",
]
INTEGERS = [
    "(A.clamp(-99.9, 99.9) * pick(1, 4)).long()",
    "pick(Z + R, Z * Z % 7, Z // pick(2, -3), Z % pick(3, -2), -Z, Z.abs(), Z.clamp(0, 2), Z - M.long())",
    "torch.div(Z - 2, R, rounding_mode=pick('trunc', 'floor'))",
    "pick(Z == R, Z > 0, Z % 2 == 0)",
    "pick(A + Z, A * Z, Z / 2)",
    "nn.Embedding(5, K)(Z[:, 0] % 5).permute(0, 3, 1, 2)",
    "A + pick(torch.arange(W), torch.arange(H)[:, None], torch.arange(W, dtype=A.dtype) / W)",
    "A * (torch.arange(H, dtype=A.dtype)[:, None] + 0.5)",
    "A + torch.linspace(-1, 1, W)",
    "A * (torch.arange(H)[:, None] >= torch.arange(W))",
    "(torch.arange(H)[:, None] * W + torch.arange(W)).expand(A.shape)",
    "pick(A / (H * W), A * (W // 2), A + H % 3, A * (H / W), A - A.shape[0])",
    "A + pick(torch.zeros_like(B), A.new_ones(H, W), torch.full((W,), 0.5))",
]
FAMILIES = [CONVOLUTIONS] * 3 + [NORMS, POOLS, RESIZES, REDUCTIONS, INTEGERS] + [MOVES, POINTWISE, MASKS] * 2


def _holes(noise, generator):
    noise[..., noise.shape[2] // 4 :, : noise.shape[3] * 2 // 3] = 0
    return noise


def _one_huge_value(noise, generator):
    noise.flat[generator.integers(max(noise.size, 1), size=min(noise.size, 1))] = 1e4
    return noise


DATA = {
    "noise": lambda noise, _: noise,
    "holes": _holes,
    "sparse": lambda noise, _: np.maximum(noise - 1, 0),
    "mask": lambda noise, generator: _holes(noise, generator) > 0,
    "ties": lambda noise, _: noise.round(),
    "constant": lambda noise, generator: np.full_like(noise, generator.choice([0, 1, -0.3])),
    "huge": _one_huge_value,
}
MOST_ELEMENTS = 60_000


@dataclass(frozen=True)
class Program:
    """`x` is the input, and `v1`, `v2` and so on are the steps' values."""

    seed: int
    shapes: tuple
    """The first is the one that it is exported at."""
    data: str
    layers: dict
    steps: dict
    outputs: tuple = ()

    def source(self):
        return "\n".join(
            [
                "class Net(nn.Module):",
                "    def __init__(self):",
                "        super().__init__()",
                *(f"        self.{name} = {layer}" for name, layer in self.layers.items()),
                "",
                "    def forward(self, x):",
                *(f"        {name} = {step}" for name, step in self.steps.items()),
                f"        return {', '.join(self.outputs)},",
            ]
        )

    def module(self):
        """Each array is seeded by its name, so that it stays the same when other steps are dropped."""
        names = {"torch": torch, "nn": nn, "F": F}
        exec(self.source(), names)
        module = names["Net"]().eval()
        for name, array in module.state_dict().items():
            generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {name}".encode()))
            if array.is_floating_point() and array.unique().numel() > 1:
                bound = array[0].numel() ** -0.5 if array.ndim > 1 else 0.2
                array.uniform_(-bound, bound, generator=generator)
            elif array.is_floating_point() and (self.seed % 3 or array.numel() == 1):
                array.uniform_(0.5, 1.5, generator=generator)  # otherwise equal, which exporters merge
        return module

    def feed(self, shape):
        generator = np.random.default_rng([self.seed, *shape])
        return DATA[self.data](generator.standard_normal(shape), generator).astype(np.float32)

    def giving(self, *outputs):
        """The program without the steps that these values do not need."""
        needed = set(outputs)
        for name in reversed(self.steps):
            if name in needed:
                needed.update(re.findall(r"\w+", self.steps[name]))
        layers, steps = ({k: v for k, v in part.items() if k in needed} for part in (self.layers, self.steps))
        return replace(self, layers=layers, steps=steps, outputs=outputs)


class _Filler(ast.NodeTransformer):
    def __init__(self, chance, names, layers):
        self.chance, self.names, self.layers = chance, names, dict(layers)

    def visit_Name(self, node):
        return ast.parse(str(self.names.get(node.id, node.id)), mode="eval").body

    def visit_Call(self, node):
        function = ast.unparse(node.func)
        if function == "pick":
            return self.visit(self.chance.choice(node.args))
        self.generic_visit(node)
        if not re.fullmatch(r"nn\.\w+", function):
            return node
        name = f"layer{len(self.layers)}"
        self.layers[name] = ast.unparse(node)
        return ast.Name(f"self.{name}")


def _extended(program, values, chance):
    """The program with one more step, which may not run."""

    def recent(dtype, share):
        names = [name for name, value in values.items() if value.dtype == dtype]
        return names and (names[-1] if chance.random() < share else chance.choice(names))

    a = recent(torch.float32, 0.8)
    names = {
        "A": a,
        "B": recent(torch.float32, 0),
        "M": recent(torch.bool, 0.8) or f"({a} > 0)",
        "Z": recent(torch.int64, 0.8) or f"{a}.clamp(-9, 9).long()",
        "C": values[a].shape[1],
        "H": f"{a}.shape[2]",
        "W": f"{a}.shape[3]",
        "K": chance.choice([1, 3, 8, 12, 16, 19, 32, 32]),
        "R": chance.randint(1, 3),
    }
    filler, name = _Filler(chance, names, program.layers), f"v{len(values)}"
    step = ast.unparse(filler.visit(ast.parse(chance.choice(chance.choice(FAMILIES)), mode="eval")))
    return replace(program, layers=filler.layers, steps={**program.steps, name: step}, outputs=(name,))


def _value(program):
    """The output at the first shape, or None if the program is not fit to keep."""
    try:
        with torch.no_grad():
            module = program.module()
            found = [module(torch.from_numpy(program.feed(shape)))[0] for shape in program.shapes]
    except (RuntimeError, ValueError, IndexError, TypeError, ZeroDivisionError, AssertionError):
        return None
    is_fit = all(
        y.ndim == 4 and y.numel() <= MOST_ELEMENTS and (y.abs() < 1e12).all()
        for y in map(torch.Tensor.double, found)
    )
    return found[0] if is_fit and found[0].numel() and len({y.shape[1] for y in found}) == 1 else None


def random_program(seed, shape_count):
    """A program that runs at that many shapes. It returns every value that no step reads."""
    chance = random.Random(seed)
    channels = chance.choice([1, 3, 4, 8, 16, 32, 32])
    shapes = [(2, channels, chance.randint(6, 18), chance.randint(6, 18)) for _ in range(shape_count)]
    for number in range(shape_count > 1, shape_count):  # an exporter takes a size of 1 or 0 to be fixed
        height, width = (chance.choice([1, 2, 4, size, size, size, size]) for size in shapes[number][2:])
        batch = max(
            chance.choice([0, 1, 1, 1, 1, 2, 3, 3]), number == 0
        )  # an empty one can crash an exporter
        shapes[number] = (int(batch), channels, height, width)
    program = Program(seed, tuple(shapes), chance.choice(list(DATA)), {}, {})
    values, length = {"x": torch.from_numpy(program.feed(shapes[0]))}, chance.randint(3, 9)
    for _ in range(50 * length):
        longer = _extended(program, values, chance)
        if len(program.steps) < length and (value := _value(longer)) is not None:
            program, values[longer.outputs[0]] = longer, value
    read = set(re.findall(r"\w+", " ".join(program.steps.values())))
    return program.giving(*(name for name in program.steps if name not in read))
