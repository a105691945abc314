"""What tuning chooses from and how: fusion and layout, the cost model, and a gain's uncertainty."""

import dataclasses

import numpy as np
import pytest
from comparing import assert_close
from depth import thorough
from networks import noise

import tilery as ty
from tilery.dsl.snapshot import take_snapshot
from tilery.runtime.tuning import comparison, confirmation
from tilery.runtime.tuning.report import KernelReport
from tilery.schedules.cpu.machine import host
from tilery.schedules.lowering import fusion_sites, lower
from tilery.schedules.tuning import records
from tilery.schedules.tuning.model import CostModel, Likeness
from tilery.schedules.tuning.search import Search


def bottleneck(x):
    wide = ty.relu(ty.conv(x, 48, 1))
    return ty.conv(ty.relu(ty.conv(wide, 48, 3, padding=1, groups=48)), 16, 1, name="y")


SITES = {
    "widening": bottleneck,
    "separable": bottleneck,
    "norm": lambda x: ty.dense(ty.layer_norm(x), 24, name="y"),
    "statistics": lambda x: ty.relu(ty.instance_norm(ty.conv(x, 16, 3, padding=1)), name="y"),
}
SHAPE = 1, 8, 13, 17


def sites(graph, found=()):
    tuned = records.chooser(records.choices(found, host(1)))
    return fusion_sites(take_snapshot(graph)[0], {"x": SHAPE}, host(1), True, tuned)


@pytest.mark.parametrize("claim", SITES)
def test_a_record_flips_a_site_of_fusion(claim, tmp_path):
    graph, path = ty.Graph(SITES[claim](ty.tensor("x", SHAPE))), tmp_path / "r"
    (site,) = (site for site in sites(graph) if site.claim == claim)
    path.touch()
    plain = ty.compile(graph, threads=1, records=path)
    records.append(path, [records.of_flip(site, host(1), 0.5)])
    tuned = ty.compile(graph, threads=1, records=path)
    assert len(tuned.kernels) - len(plain.kernels) == (1 if claim == "norm" else -1)
    assert tuned.stages["claim_readers"] != plain.stages["claim_readers"]
    assert dataclasses.replace(site, choice=site.flipped) in sites(graph, records.read(path))
    assert_close(tuned.run(noise(*SHAPE))["y"], plain.run(noise(*SHAPE))["y"], 1e-5)


LAYOUTS = {
    "concatenation": lambda h: ty.concat([h, ty.conv(h, 12, 3, padding=1)]),
    "slice": lambda h: ty.split(h, 2)[1],
    "permutation": lambda h: ty.transpose(h, (0, 1, 3, 2)),
}


@pytest.mark.parametrize("move", LAYOUTS)
def test_a_record_makes_a_kernel_copy_between_layouts(move, tmp_path):
    moved = LAYOUTS[move](ty.relu(ty.conv(ty.tensor("x", SHAPE), 16, 1)))
    graph, path = ty.Graph(ty.max_pool(ty.conv(moved, 8, 3), 2, name="y")), tmp_path / "r"
    path.touch()
    plain = ty.compile(graph, threads=1, records=path)
    (site,) = (site for site in sites(graph) if site.claim == "layout")
    records.append(path, [records.of_flip(site, host(1), 0.5)])
    tuned = ty.compile(graph, threads=1, records=path)
    assert len(tuned.kernels) == len(plain.kernels) + 1
    assert_close(tuned.run(noise(*SHAPE))["y"], plain.run(noise(*SHAPE))["y"], 1e-5)


@thorough
def test_tuning_keeps_a_flip_that_is_faster(tmp_path, monkeypatch):
    def by_steps(self, networks, rounds, searched):
        """Every kernel takes a millisecond, so fewer are faster."""
        random = np.random.default_rng(0)
        return [comparison.Timed(n, random.normal(1e-3, 1e-5, (12, len(n.routine.calls)))) for n in networks]

    monkeypatch.setattr(confirmation.Confirmation, "time", by_steps)
    graph, path = ty.Graph(bottleneck(ty.tensor("x", SHAPE))), tmp_path / "r"
    path.touch()
    steps = len(ty.compile(graph, threads=1, records=path).kernels)
    report = ty.tune(graph, budget_s=300, max_trials=2, threads=1, records=path)
    assert len(ty.compile(graph, threads=1, records=path).kernels) == steps - 1
    (changed,) = (kernel for kernel in report.kernels if kernel.changed)
    assert changed.speedup == pytest.approx(2, 0.05) and 0 < changed.uncertainty < 0.1
    assert report.speedup == pytest.approx(steps / (steps - 1), 0.05) and " + " in changed.schedule_before
    assert not report.failures and "1 gained" in str(report)


def choice(**knobs):
    return tuple(sorted({"algorithm": "direct", **knobs}.items()))


def test_the_model_learns_how_a_knob_depends_on_sizes():
    model, sizes = CostModel(), lambda n: Likeness("conv", (1, n, 28, 28) * 2 + (n, n, 3, 3))
    old, new = choice(prefetch=0), choice(prefetch=1)
    unsure = model.predict(sizes(64), old, new)[1]
    for channels in (8, 16, 256, 512) * 3:
        model.learn(sizes(channels), old, new, 0.85 if channels > 64 else 1.15)
    assert model.predict(sizes(384), old, new)[0] < -0.05 < 0.05 < model.predict(sizes(12), old, new)[0]
    assert model.predict(sizes(64), old, new)[1] < unsure / 2
    assert model.predict(Likeness("dense", (4, 4)), old, new)[0] == 0


def test_an_earlier_runs_trials_lead_the_search_of_another_kernel(tmp_path):
    def definition(channels):
        graph = ty.Graph(ty.avg_pool(ty.conv(ty.image("x", channels), channels, 1), 2))
        steps = lower(take_snapshot(graph)[0], {"x": (1, channels, 24, 24)}, host(1), True).steps
        return max((step.definition for step in steps), key=lambda d: d.flops)

    def cost(proposed):
        knobs = dict(proposed)
        return 0.8 if knobs["algorithm"] == start["algorithm"] and knobs["prefetch"] else 1.1

    first = Search(definition(64), host(1), (), 0, CostModel())
    start = dict(first.start)
    for _ in range(40):
        proposed = first.propose()
        first.learn(proposed, cost(proposed))
    records.append(tmp_path / "r", records.of_trials(definition(64), host(1), first.costs))
    found = records.read(tmp_path / "r")
    assert records.choices(found, host(1)) == {} and records.similar(found, definition(64)) == []
    taught, fresh = (Search(definition(96), host(1), (), 0, CostModel(known)) for known in (found, ()))
    assert (cost(taught.propose()), cost(fresh.propose())) == (0.8, 1.1)


def test_the_uncertainty_covers_the_true_ratio():
    random, covered = np.random.default_rng(0), 0
    for _ in range(40):
        old, new = (scale * (1 + random.exponential(0.05, (20, 3))) for scale in (1, 0.9))
        found = comparison.ratio(*(comparison.undisturbed(side).sum() for side in (old, new)))
        spread = comparison.spread_of(old, new)
        covered += abs(found - 0.9) <= spread < 0.03
    assert covered >= 35


def test_a_report_says_when_there_is_no_gain():
    def report(*kernel, total=0.0):
        kernels = (KernelReport(("c",), 7, *kernel),)
        return str(ty.TuningReport(kernels, {}, 3.0, "llvm", 1, "r", (), uncertainty=total))

    assert "no gain on llvm" in report(False, "a", "a", 2e-3, 2e-3)
    assert report(True, "a", "b", 2e-3, 1e-3, 0.1, total=0.1).count("2.00 ± 0.10×") == 2
    assert "within noise on llvm" in report(True, "a", "b", 1.02e-3, 1e-3, 0.01, total=0.05)
