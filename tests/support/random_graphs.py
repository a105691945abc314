"""Random convolutional graphs with open sizes."""

import numpy as np

import tilery as ty


def pick(random, options):
    return options[random.integers(len(options))]


def grow(random, nodes):
    """One more node, of the same height and width as the others."""
    a = pick(random, nodes[-3:])
    channels, width = a.shape[1], pick(random, [3, 8, 16, 19])
    b = pick(random, [node for node in nodes if node.shape[1] == channels])
    makers = [
        lambda: ty.conv(a, width, 3, padding=1),
        lambda: ty.conv(a, pick(random, [channels, width]), 1),
        lambda: ty.conv(ty.pad(a, 1, pick(random, ["reflect", "edge"])), channels, 3, groups=channels),
        lambda: ty.conv(ty.upsample(a), width, 3, stride=2, padding=1),
        lambda: ty.max_pool(ty.conv_transpose(a, width, 2, stride=2), 2),
        lambda: ty.avg_pool(a, 3, 1, 1, count_include_pad=False),
        lambda: ty.relu(a),
        lambda: ty.tanh(a) * a,
        lambda: ty.instance_norm(a, epsilon=0.1),
        lambda: ty.batch_norm(a, beta=np.full(channels, 0.3)),
        lambda: a + b,
        lambda: b - ty.conv(a, channels, 3, padding=1),
        lambda: a * ty.sigmoid(ty.global_avg_pool(b)),
        lambda: ty.concat([a, pick(random, nodes)]),
        lambda: ty.concat([pick(random, nodes), a, pick(random, nodes)][: 2 + (channels < 20)]),
        lambda: ty.reshape(ty.clip(ty.flatten(a), -1, 1), a.shape),
        lambda: ty.identity(a),
        lambda: ty.softmax(a),
    ]
    return pick(random, makers)()


def draw_graph(random):
    nodes = [ty.image("x", pick(random, [3, 8]))]
    for _ in range(random.integers(4, 11)):
        nodes.append(grow(random, nodes))
    for node in nodes:
        node.export = random.random() < 0.12
        if random.random() < 0.1:
            node.allocator = pick(random, ["persistent", np.empty])
    return ty.Graph(ty.conv(nodes[-1], 2, 1), *([pick(random, nodes)] if random.random() < 0.5 else []))
