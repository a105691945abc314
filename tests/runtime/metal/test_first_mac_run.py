"""The report of the first run on a Mac, with the emulator in the GPU's place."""

import re

import mock_mlx
import pytest
from comparing import assert_close
from depth import first_of, thorough
from networks import noise

from benchmarks import first_mac_run, networks
from tilery.cli import self_test
from tilery.runtime.metal import device as devices
from tilery.runtime.metal.emulation import EmulatedDriver


@pytest.fixture
def report(tmp_path, monkeypatch):
    """The whole self-test has a test of its own, so here it is cut to its first check."""
    examine = self_test.examine
    mock_mlx.install(monkeypatch)
    monkeypatch.setattr(self_test, "examine", lambda options: [next(examine(options))])

    def make(target):
        arguments = ["--target", target, "--networks", "unet", "--size", "16", "--rounds", "1"]
        status = first_mac_run.main([*arguments, "-o", str(tmp_path / "report.md")])
        return status, (tmp_path / "report.md").read_text("utf-8")

    return make


@thorough
def test_the_emulator_is_checked_beside_the_peers_and_not_timed(report):
    status, text = report("metal-emulated")
    assert status == 0 and text.endswith("Every check passed.\n")
    rows = re.findall(r"^\| (.*) \| not timed \| (.*) \|$", text, re.MULTILINE)
    assert [name for name, _ in rows] == [
        "Tilery, metal-emulated",
        "PyTorch, cpu",
        "ONNX Runtime, CPU",
        "MLX",
    ]
    assert all(float(error) < 1e-4 for _, error in rows)
    assert re.search(r"elementwise +ok", text) and "roofline estimate" in text


@thorough
def test_a_device_is_timed_whatever_its_peers_do(report, monkeypatch):
    driver = EmulatedDriver()
    device = devices.Device(lambda name, *given: getattr(driver, name)(*given), False)
    monkeypatch.setattr(devices, "local_device", lambda _: device)
    status, text = report("metal")
    assert status == 0 and re.search(r"\| Tilery, metal \| \d+\.\d\d \|", text)
    assert "| PyTorch, mps |" in text and "| ONNX Runtime, CoreML |" in text
    assert re.search(r"\| MLX \| \d+\.\d\d \|", text)
    assert "GFLOP/s" in text and "group memory" in text and "estimate" not in text


@pytest.mark.parametrize("name", first_of(sorted(networks.TWINS, key=lambda name: name != "style"), 1))
def test_mlx_is_given_the_same_network(name, monkeypatch):
    mock_mlx.install(monkeypatch)
    model, x = networks.twin(name), noise(1, 3, 32, 48)
    assert_close(first_mac_run.mlx(model, x)(), networks.reference(model, x), 1e-4)


def test_a_part_that_fails_is_told_and_fails_the_run(report, monkeypatch):
    def lost(*_):
        raise RuntimeError("the GPU is lost")

    monkeypatch.setattr(first_mac_run, "engines", lost)
    status, text = report("metal-emulated")
    assert status == 1 and "RuntimeError: the GPU is lost" in text and text.endswith("FAILED: unet\n")
