"""Random convolutions and knobs, for the schedules of both targets."""

import dataclasses

import numpy as np
import torch
import torch.nn.functional as F

import tilery as ty
from tilery.schedules import rules
from tilery.schedules.cpu.machine import host
from tilery.schedules.cpu.winograd.rule import LEAST_GROUP

VECTOR_UNITS = [(8, 16), (16, 32), (4, 32), (4, 16)]
"""AVX2, AVX-512, NEON and SSE. LLVM splits or widens their vectors for whatever CPU runs the test."""


def random_machine(seed, random):
    lanes, registers = VECTOR_UNITS[seed % len(VECTOR_UNITS)]
    # A tiny cache makes small layers take the paths of large ones: many blocks, and prefetching.
    cache_bytes, threads = int(random.choice([4096, 32768, 2**19])), int(random.integers(1, 4))
    return dataclasses.replace(host(threads), lanes=lanes, registers=registers, cache_bytes=cache_bytes)


def draw_layer(kind, random):
    """Arguments for a convolution that the schedule `kind` takes."""

    def pair(low, high):
        return tuple(int(n) for n in random.integers(low, high + 1, 2))

    def pick(*options):
        return int(random.choice(options))

    layer = {"kernel": pair(1, 5), "stride": pair(1, 3), "dilation": pair(1, 2), "groups": pick(1, 1, 2, 3)}
    layer["padding"] = (pair(0, 3), pair(0, 3))
    depth, channels = pick(1, 3, 7, 16, 19), pick(1, 5, 9, 16, 27, 70)
    if kind == "polyphase":
        layer |= {"kernel": (pick(1, 2, 3, 4, 5, 7, 9), pick(4, 5, 7, 9)), "dilation": (1, 1)}
        depth, channels = pick(1, 3, 7, 16, 19), pick(1, 2, 3, 9, 27)
    elif kind == "polyphase dilated":
        layer |= {"kernel": pair(2, 3), "stride": (1, 1), "dilation": pair(1, 4)}
    elif kind == "polyphase transposed":
        layer |= {"kernel": (pick(1, 2, 3, 4), pick(4, 5)), "dilation": (1, 1)}
        layer["output_padding"] = tuple(int(random.integers(s)) for s in layer["stride"])
        channels = pick(1, 3, 9, 27)
    elif kind.startswith("winograd"):
        layer |= {"kernel": (3, 3), "stride": (1, 1), "dilation": (1, 1)}
        depth, channels = max(depth, 9), max(channels, 8)
    elif kind == "matmul":
        layer |= {"kernel": (1, 1), "padding": ((0, 0), (0, 0))}
        depth = pick(3, 19, 130)
    elif kind == "unfolded":
        layer |= {"groups": 1, "kernel": pair(2, 3), "dilation": pair(1, 4)}
    elif kind == "depthwise":
        layer["groups"], depth, channels = pick(2, 7, 16, 37), 1, 1
    elif kind == "narrow":
        layer |= {"groups": 1, "kernel": pair(2, 5)}
        depth, channels = pick(29, 32, 45), pick(1, 2, 3)
    elif kind == "transposed":
        if layer["stride"] == (1, 1):  # that is rewritten to a plain convolution
            layer["stride"] = (1, 2)
        layer["output_padding"] = tuple(int(random.integers(s)) for s in layer["stride"])
        channels = max(channels, 2)
    if kind.startswith("polyphase") and depth < LEAST_GROUP:
        layer["groups"] = 1
    return layer, depth * layer["groups"], channels * layer["groups"]


def draw_case(kind, random, tag=""):
    """A result node, its inputs, and its value: a convolution with random ops fused on either side."""
    layer, depth, channels = draw_layer(kind, random)
    shape = (int(random.integers(1, 3)), depth, *(int(n) for n in random.choice([9, 10, 13, 23, 71], 2)))
    values = random.standard_normal(shape).astype(np.float32)
    h, wanted = ty.image(f"x{tag}", depth), torch.tensor(values).double()
    inputs = {h.handle: values}
    for step in [s for s in ("relu", "upsample", "pad") if random.random() < 0.3]:
        if step == "relu":
            h, wanted = ty.relu(h - 0.25), F.relu(wanted - 0.25)
        elif step == "upsample":
            h, wanted = ty.upsample(h, (2, 1)), F.interpolate(wanted, scale_factor=(2, 1))
        else:
            mode = str(random.choice(["reflect", "replicate", "constant"]))
            h, wanted = ty.pad(h, (2, 1, 0, 3), mode), F.pad(wanted, (2, 1, 0, 3), mode)

    groups, ((top, bottom), (left, right)) = layer["groups"], layer["padding"]
    front = (depth, channels // groups) if "transposed" in kind else (channels, depth // groups)
    weight = random.standard_normal((*front, *layer["kernel"])).astype(np.float32)
    bias = random.standard_normal(channels).astype(np.float32)
    common = {"stride": layer["stride"], "dilation": layer["dilation"], "groups": groups}
    parameters = torch.tensor(weight).double(), torch.tensor(bias).double()
    if "transposed" in kind:
        h = ty.conv_transpose(h, weight=weight, bias=bias, **layer)
        wanted = F.conv_transpose2d(wanted, *parameters, output_padding=layer["output_padding"], **common)
        wanted = F.pad(wanted, (-left, -right, -top, -bottom))
    else:
        h = ty.conv(h, weight=weight, bias=bias, **layer)
        wanted = F.conv2d(F.pad(wanted, (left, right, top, bottom)), *parameters, **common)
    if random.random() < 0.5:
        inputs[f"skip{tag}"] = random.standard_normal(wanted.shape).astype(np.float32)
        h = ty.relu(h + ty.image(f"skip{tag}", channels))
        wanted = F.relu(wanted + torch.tensor(inputs[f"skip{tag}"]))
    if random.random() < 0.7:  # a reader, so that the convolution writes channels-last
        h = ty.avg_pool(h, 1)
    return h, inputs, wanted.numpy()


def random_knobs(machine, random, **settled):
    """Sets each knob of each kernel to any of its options, one after another as a tuner might."""

    def tuned(definition):
        choice = dict(settled)
        for name in rules.choose_schedule(definition, machine, tuple(choice.items()))[0].space:
            options = rules.choose_schedule(definition, machine, tuple(choice.items()))[0].space[name]
            if name not in choice and name != "algorithm" and random.random() < 0.5:
                choice[name] = options[random.integers(len(options))]
        return tuple(sorted(choice.items()))

    return tuned
