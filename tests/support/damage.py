"""Seeded damage to the files that Tilery reads. Run this file, with a number of rounds, for a longer hunt."""

import copy
import json
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from guarded import run_guarded
from onnx_models import model

import tilery as ty
from tilery.dsl.snapshot import take_snapshot
from tilery.dsl.symbolic import dims
from tilery.runtime.planning.planned import require_sane
from tilery.schedules.cpu.machine import host
from tilery.schedules.lowering import lower

NUMBERS = [-(2**63), -3, -2, -1, 0, 1, 2, 3, 4, 5, 7, 2**31, 2**62, 2**63 - 1]
JUNK = [None, True, "", "x", 1.5, 2**70, [], [0], [[1, 1]], {}, {"float": "nan"}, {"Row": {"row": 9}}]


def places(tree):
    for key, value in list(tree.items() if isinstance(tree, dict) else enumerate(tree)):
        yield tree, key
        if isinstance(value, dict | list):
            yield from places(value)


def damage_json(tree, chance, focus=()):
    """Mostly a plausible change, since nonsense is refused at once. `focus` names the keys to prefer."""
    tree = copy.deepcopy(tree)
    every = list(places(tree))
    chosen = [
        place for parent, key in every if key in focus for place in [(parent, key), *places(parent[key])]
    ]
    parent, key = chance.choice(chosen if chosen and chance.random() < 0.85 else every)
    old, kind = parent[key], chance.random()
    if kind < 0.07:
        del parent[key]
    elif kind < 0.2:
        parent[key] = chance.choice(JUNK)
    elif type(old) is int:
        parent[key] = chance.choice(NUMBERS) if kind < 0.6 else old + chance.choice([-2, -1, 1, 2])
    else:
        alike = [p[k] for p, k in chosen or every if type(p[k]) is type(old)] or JUNK
        parent[key] = copy.deepcopy(chance.choice(alike))
    return tree


def damage_graph_file(source, path, chance):
    with safetensors.safe_open(source, "np") as file:
        metadata = file.metadata()
    description = damage_json(json.loads(metadata["tilery.graph"]), chance, ("op", "sources"))
    metadata["tilery.graph"] = json.dumps(description)
    safetensors.numpy.save_file(safetensors.numpy.load_file(source), path, metadata)


def damage_model(original, chance):
    made = copy.deepcopy(original)
    graph, kind = made.graph, chance.random()
    node, attributes = chance.choice(graph.node), [a for node in graph.node for a in node.attribute]
    settings = [t for t in graph.initializer if t.data_type == onnx.TensorProto.INT64 or t.name == "scales"]
    if kind < 0.45:
        attribute = chance.choice(attributes)
        attribute.i, attribute.f = chance.choice(NUMBERS), chance.choice([0, -1, np.nan, 1e30])
        if attribute.ints:
            attribute.ints[chance.randrange(len(attribute.ints))] = attribute.i
            del attribute.ints[: chance.random() < 0.15]
    elif kind < 0.7:
        tensor = chance.choice(settings)
        values = onnx.numpy_helper.to_array(tensor).copy()
        values.flat[chance.randrange(values.size)] = chance.choice(NUMBERS)
        tensor.CopyFrom(onnx.numpy_helper.from_array(values[chance.random() < 0.15 :], tensor.name))
    elif kind < 0.82:
        names = ["", "x", *(t.name for t in graph.initializer), *(n.output[0] for n in graph.node)]
        node.input[chance.randrange(len(node.input))] = chance.choice(names)
    elif kind < 0.88:
        node.op_type = chance.choice(graph.node).op_type
    else:
        data = bytearray(made.SerializeToString())
        data[chance.randrange(len(data))] = chance.randrange(256)
        return bytes(data)
    return made


def sample_graphs():
    x = ty.tensor("x", (2, 4, 6, 6))
    h = ty.group_norm(ty.conv(ty.pad(x, 1, "reflect"), 4, 3, stride=2, groups=2), 2)
    h = ty.conv_transpose(ty.dropout(ty.batch_norm(h), 0.5), 4, 2, stride=2)
    h = ty.avg_pool(ty.local_contrast_norm(ty.local_response_norm(ty.max_pool(h, 2, 1), 3), 3), 2)
    layers = ty.dense(ty.flatten(ty.instance_norm(h)), 3)
    m = ty.concat([ty.split(x, 2, 1)[1], ty.strided_slice(x, [1], [3], axes=[1])])
    m = ty.transpose(ty.depth_to_space(ty.resize(ty.upsample(m, 2), (4, 5), mode="linear"), 2), (0, 2, 3, 1))
    m = ty.tile(ty.unsqueeze(ty.squeeze(ty.gather(ty.softmax(m, 2), [0, 3], 1), 3), 0), (2, 1, 1, 1))
    moves = ty.reshape(ty.reduce_max(ty.elementwise(lambda v: v * v + 1, ty.layer_norm(m)), 2), (2, -1))
    losses = [ty.loss(y, "mse", labels="t") for y in (layers, moves)]
    return [
        ty.Graph(layers),
        ty.Graph(moves, ty.argmax(m, 1)),
        *(ty.training_graph(y, ty.SGD(0.1)) for y in losses),
    ]


def sample_model():
    text = """(float[1,4,6,6] x) => (float[?,?] y) {
        a = Conv<pads=[1,1,1,1], strides=[1,1], dilations=[1,1], group=2, kernel_shape=[3,3]>(x, w)
        b = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[0,0,1,1], ceil_mode=0>(a)
        c = ConvTranspose<strides=[2,2], output_padding=[1,1], pads=[1,1,1,1], group=2>(b, w)
        d = Pad<mode="reflect">(c, pads)
        e = Resize<mode="linear">(d, , scales)
        f = Slice(e, starts, ends, axes, steps)
        g = DepthToSpace<blocksize=2>(f)
        h = Transpose<perm=[0,2,1,3]>(g)
        i, j = Split<axis=1>(h)
        k = Concat<axis=2>(i, j)
        l = Gather<axis=1>(k, steps)
        m = LRN<size=3>(l)
        n = Tile(m, repeats)
        o = ReduceMean<axes=[1], keepdims=0>(n)
        s = Shape<end=1>(o)
        t = Concat<axis=0>(s, rest)
        p = Reshape(o, t)
        y = Softmax<axis=1>(p)
    }"""
    integers = {"pads": [0, 0, 1, 1] * 2, "starts": [1, 0], "ends": [9, 8], "axes": [2, 3], "steps": [1, 2]}
    integers |= {"repeats": [1, 2, 1, 1], "rest": [-1]}
    return model(text, w=np.ones((4, 2, 3, 3), np.float32), scales=np.float32([1, 1, 1.5, 2]), **integers)


def exercise(read, runs):
    """Whether the graph was accepted. Anything but a `TileryError` passes through."""
    try:
        graph = read()
        snapshot = take_snapshot(graph)[0]
        shapes = {node.handle: tuple(dims.typical(n, 2) for n in node.shape) for node in graph.inputs}
        require_sane(snapshot, shapes)
        sizes = snapshot.infer(shapes)
        program = lower(snapshot, shapes, host(1), True)
        if runs and max(map(dims.volume, sizes.values())) < 1e6:
            run_guarded(graph, {h: np.full(sizes[h], 0.5, np.float32) for h in program.inputs}, host(1))
    except ty.TileryError as error:
        # A graph file's formulas are not checked until they are built. What ONNX gives must be whole.
        if "cannot be lowered" in str(error) and read.func is ty.from_onnx:
            raise
        return False
    return True


def hunt(folder, seeds, runs):
    """How many of the damaged graph files, and of the models, were accepted."""
    sources, original, accepted = [], sample_model(), np.zeros(2, int)
    for number, graph in enumerate(sample_graphs()):
        sources.append(folder / f"{number}.tilery")
        graph.save(sources[-1])
    for seed in seeds:
        print("seed", seed, flush=True)
        chance, path = random.Random(seed), folder / "damaged.tilery"
        damage_graph_file(chance.choice(sources), path, chance)
        readers = partial(ty.Graph.load, path), partial(ty.from_onnx, damage_model(original, chance))
        accepted += [exercise(read, runs) for read in readers]
    return accepted


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print(hunt(Path(name), range(int(sys.argv[1])), runs=True))
