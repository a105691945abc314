"""The offset planner: safe on anything, and tight on the shapes of real networks."""

import itertools
import random

import pytest

from tilery.runtime.memory import planner
from tilery.runtime.memory.planner import ALIGNMENT, aligned, extent, lower_bound, plan_offsets


def assert_disjoint(buffers, offsets):
    assert all(at >= 0 and at % ALIGNMENT == 0 for at in offsets)
    for (a, at), (b, bt) in itertools.combinations(zip(buffers, offsets, strict=True), 2):
        if a[1] <= b[2] and b[1] <= a[2]:
            assert at + a[0] <= bt or bt + b[0] <= at


def random_buffers(rng, count):
    firsts = [rng.randrange(-1, 30) for _ in range(count)]
    return [(rng.choice([0, 1, 64, rng.randrange(9000)]), at, at + rng.randrange(8)) for at in firsts]


class Network:
    """The lifetimes of a network whose steps each need some scratch, and whose input survives."""

    def __init__(self, rng, size):
        self.rng, self.step, self.buffers = rng, 0, [[size * 4, 0, 0]]

    def layer(self, size, *sources):
        for source in (0, *sources):
            self.buffers[source][2] = self.step
        if self.rng.random() < 0.7:
            self.buffers.append([self.rng.randrange(1, 4 * size), self.step, self.step])
        self.buffers.append([size * 4, self.step, self.step])
        self.step += 1
        return len(self.buffers) - 1


def resnet(rng, side):
    net = Network(rng, 3 * side**2)
    x = net.layer(64 * (side // 4) ** 2, net.layer(64 * (side // 2) ** 2, 0))
    for stage, blocks in enumerate([3, 4, 6, 3]):
        size = (64 << stage) * (side // (4 << stage)) ** 2
        for block in range(blocks):
            h = net.layer(size, net.layer(size * (4 if stage and not block else 1), x))
            x = net.layer(4 * size, h, x if block else net.layer(4 * size, x))
    return net.buffers


def unet(rng, side):
    net, x, skips = Network(rng, 3 * side**2), 0, []
    sizes = [(16 << level) * (side >> level) ** 2 for level in range(5)]
    for size in sizes[:-1]:
        skips.append(net.layer(size, net.layer(size, x)))
        x = net.layer(size // 4, skips[-1])
    x = net.layer(sizes[-1], net.layer(sizes[-1], x))
    for size in reversed(sizes[:-1]):
        x = net.layer(size, net.layer(size, net.layer(size, x), skips.pop()))
    return net.buffers


def mobilenet(rng, side):
    net, width, side = Network(rng, 3 * side**2), 16, side // 2
    x = net.layer(width * side**2, net.layer(32 * side**2, 0))
    for out, blocks, stride in [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]:
        for block in range(blocks):
            h = net.layer(6 * width * side**2, x)
            side //= 1 if block else stride
            h = net.layer(6 * width * side**2, h)
            x, width = net.layer(out * side**2, h, x if block else h), out
    return net.buffers


def style(rng, side):
    net, x, area = Network(rng, 3 * side**2), 0, side**2
    for channels in (32, 16, 8):
        x = net.layer(channels * area, net.layer(channels * area, x))
    for _ in range(5):
        x = net.layer(8 * area, net.layer(8 * area, net.layer(8 * area, x)), x)
    for channels in (16, 32, 3):
        x = net.layer(channels * area, net.layer(channels * area, x))
    return net.buffers


@pytest.mark.parametrize("seed", range(30))
def test_buffers_alive_together_share_no_byte(seed):
    buffers = random_buffers(random.Random(seed), 2 * seed)
    offsets = plan_offsets(buffers)
    assert_disjoint(buffers, offsets)
    assert offsets == plan_offsets(buffers)
    by_step = [sum(aligned(s) for s, first, last in buffers if first <= t <= last) for t in range(-1, 40)]
    assert lower_bound(buffers) == max(by_step) <= extent(buffers, offsets)


@pytest.mark.parametrize("network", [resnet, unet, mobilenet, style])
def test_networks_stay_near_the_lower_bound(network):
    for seed in range(25):
        buffers = network(random.Random(seed), 64 + 16 * seed)
        offsets = plan_offsets(buffers)
        assert_disjoint(buffers, offsets)
        assert extent(buffers, offsets) <= 1.05 * lower_bound(buffers), seed


def test_a_chain_that_largest_first_gets_wrong_is_repaired():
    buffers = [(640, 0, 1), (576, 1, 2), (576, 2, 3), (640, 3, 4)]
    assert extent(buffers, plan_offsets(buffers)) == lower_bound(buffers) == 1216


def test_the_last_step_is_inclusive():
    assert plan_offsets([(1, 0, 1), (1, 1, 2), (1, 2, 3)]) == [0, 64, 0]


@pytest.mark.parametrize("scale", [1, 2**70])
def test_the_crowded_path_places_as_the_plain_one_does(scale, monkeypatch):
    buffers = [(size * scale, first, last) for size, first, last in random_buffers(random.Random(1), 150)]
    monkeypatch.setattr(planner, "_EFFORT", ())
    plain = plan_offsets(buffers)
    monkeypatch.setattr(planner, "_WORK_LIMIT", 0)
    assert plan_offsets(buffers) == plain
    assert_disjoint(buffers, plain)
