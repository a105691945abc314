"""Layers that can be tiled, and random graphs of them whose sizes change on the way."""

import numpy as np
from random_graphs import grow, pick

import tilery as ty


def pixel_shuffle(a):
    """As exporters spell it."""
    n, channels, height, width = a.shape
    cells = ty.reshape(a, (n, channels // 4, 2, 2, height, width))
    return ty.reshape(ty.transpose(cells, (0, 1, 4, 2, 5, 3)), (n, channels // 4, height * 2, width * 2))


def channels_last_block(a):
    rows = ty.layer_norm(ty.transpose(a, (0, 2, 3, 1)))
    return a + ty.transpose(ty.dense(ty.gelu(ty.dense(rows, 24)), a.shape[1]), (0, 3, 1, 2))


def shifted_sum(a):
    return ty.strided_slice(a, [3, 0], [None, -2], [2, 3]) + ty.strided_slice(a, [0, 2], [-3, None], [2, 3])


def even(a):
    return ty.conv_transpose(a, 4, 2, stride=2)


LAYERS = {
    "conv, uneven padding": lambda a: ty.conv(a, 8, (3, 5), padding=((2, 0), (1, 3))),
    "conv, valid": lambda a: ty.conv(a, 8, 4),
    "conv, strided and dilated": lambda a: ty.conv(a, 8, 3, stride=(2, 3), dilation=2, padding=2),
    "conv, same": lambda a: ty.conv(a, 8, 4, stride=2, padding="same_lower"),
    "transposed": lambda a: ty.conv_transpose(a, 8, 3, stride=2, padding=1, output_padding=1),
    "transposed, wide": lambda a: ty.conv_transpose(a, 8, (5, 2), stride=(2, 3), dilation=(1, 2)),
    "max pool, ceil": lambda a: ty.max_pool(a, 3, 2, 1, ceil_mode=True),
    "average pool, ceil": lambda a: ty.avg_pool(a, 3, 3, 1, ceil_mode=True, count_include_pad=False),
    "reflect": lambda a: ty.pad(a, 5, "reflect"),
    "edge": lambda a: ty.pad(a, 3, "edge"),
    "constant": lambda a: ty.pad(a, 2, value=1.5),
    "upsample": lambda a: ty.upsample(a, (2, 3)),
    "bilinear": lambda a: ty.resize(a, scale=2),
    "bilinear to a size": lambda a: ty.resize(a, (a.shape[2] * 2, a.shape[3] * 3)),
    "bicubic": lambda a: ty.resize(a, scale=1.5, mode="bicubic"),
    "nearest": lambda a: ty.resize(a, scale=0.75, mode="nearest"),
    "antialiased": lambda a: ty.resize(a, scale=0.5, antialias=True),
    "align corners": lambda a: ty.resize(a, scale=2, align_corners=True),
    "align corners, shrinking": lambda a: ty.resize(a, scale=0.4, mode="bicubic", align_corners=True),
    "align corners, back to a skip": lambda a: (
        a + ty.resize(ty.max_pool(a, 4), a.shape[2:], align_corners=True)
    ),
    "no simple ratio": lambda a: ty.resize(a, (a.shape[2] + 46, a.shape[3] * 3 // 4 + 1), antialias=True),
    "nearest, no simple ratio": lambda a: ty.resize(
        a, (a.shape[2] * 6 // 7 + 1, a.shape[3] + 59), mode="nearest"
    ),
    "running sum of channels": lambda a: ty.cumsum(a, 1),
    "sorted channels": lambda a: ty.sort(a, 1),
    "repeated channels": lambda a: ty.tile(a, (1, 2, 1, 1)),
    "local contrast": lambda a: ty.local_contrast_norm(a, 5),
    "depth to space": lambda a: ty.depth_to_space(ty.conv(a, 16, 1), 2),
    "space to depth": lambda a: ty.space_to_depth(even(a), 2),
    "pixel shuffle": lambda a: pixel_shuffle(ty.conv(a, 16, 1)),
    "strided slice": lambda a: ty.strided_slice(a, [1, 0], [None, None], [2, 3], 2),
    "shifted sum": shifted_sum,
    "channel split": lambda a: ty.concat(ty.split(ty.conv(a, 8, 1), 2)[::-1]),
    "channels last": channels_last_block,
    "group norm": lambda a: ty.group_norm(ty.conv(a, 8, 1), 2),
    "instance norm, far from zero": lambda a: ty.instance_norm(a + 300),
    "global maximum": lambda a: a - ty.reduce_max(a, (2, 3), keepdims=True),
    "global mean": lambda a: a * ty.global_avg_pool(a),
}
"""Each is local, or reduces in a way that tiles can share."""

WHOLE = {
    "wrap": lambda a: ty.pad(a, 2, "wrap"),
    "flip": lambda a: ty.strided_slice(a, [None, None], [None, None], [2, 3], -1),
    "softmax down": lambda a: ty.softmax(a, axis=2),
    "layer norm across": lambda a: ty.layer_norm(a, False, False),
    "concat down": lambda a: ty.concat([a, ty.tanh(a)], axis=2),
    "running sum": lambda a: ty.cumsum(a, 3),
}
"""Each needs some axis of the image whole."""


def around(layer, channels=3):
    """The layer between wide tensors, so that tiling through it is the way to save memory."""
    wide = ty.tanh(ty.conv(ty.image("x", channels), 8, 3, padding=1))
    inner = ty.identity(layer(wide), name="layer")
    return ty.Graph(ty.conv(ty.relu(ty.conv(inner, 16, 3, padding=1)), 2, 1, name="y"))


def draw_local_graph(random):
    nodes = [ty.conv(ty.image("x", pick(random, [3, 8])), 8, 3, padding=1)]
    layers = [*LAYERS.values(), *list(WHOLE.values())[:: int(random.integers(1, 8))]]
    kept, changes = [], 0
    for _ in range(random.integers(4, 9)):
        if changes < 2 and random.random() < 0.35:
            kept += nodes
            nodes, changes = [pick(random, layers)(nodes[-1])], changes + 1
        else:
            nodes.append(grow(random, nodes))
    for node in (*kept, *nodes):
        node.export = random.random() < 0.04
        if random.random() < 0.04:
            node.allocator = pick(random, ["persistent", np.empty])
    return ty.Graph(ty.conv(nodes[-1], 2, 1))
