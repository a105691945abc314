"""The `tilery` command, as a user types it."""

import functools
import json
import os
import shlex
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import model, random
from PIL import Image
from safetensors.numpy import save_file

import tilery as ty
from tilery import zoo
from tilery.cli import entry, main
from tilery.runtime.system import toolchain

ROOT = Path(__file__).parents[1]
COMMANDS = ("run", "plan", "bench", "tune", "quantize", "export", "check", "doctor", "cache")
SHAPE = (1, 3, 6, 8)
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
PHOTO = PIXELS.transpose(2, 0, 1)[None] / np.float32(255)
WEIGHT = random(4, 3, 1, 1)
ODD_HANDLE = 'a="b"\n\x1b[2Jж'


def scores(x):
    return np.einsum("oiyx,nihw->nohw", WEIGHT, x).mean((2, 3))


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def data(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """A working folder with models and inputs, whole and damaged."""
    (tmp_path / "files").mkdir()
    monkeypatch.chdir(tmp_path / "files")
    x = ty.image("x", channels=3)
    ty.Graph(ty.subtract(1, x, name="y")).save("invert.tilery")
    a, b = ty.image("a", channels=3), ty.image("b", channels=3)
    ty.Graph(ty.add(a, b, name="sum"), ty.subtract(a, b, name="difference")).save("pair.tilery")
    text = "(float[N,3,6,8] x) => (float[N,4] y) { c = Conv(x, w)  p = GlobalAveragePool(c)  y = Flatten(p) }"
    onnx.save(model(text, w=WEIGHT), "scores.onnx")
    Image.fromarray(PIXELS).save("photo.png")
    np.save("photo.npy", PHOTO)
    np.save("noise.npy", random(*SHAPE))
    np.save("flat.npy", PHOTO[0])
    np.save("pickled.npy", np.array([{}]), allow_pickle=True)
    np.save("words.npy", np.array(["a"]))
    Path("cut.npy").write_bytes(Path("photo.npy").read_bytes()[:-1])
    for suffix in ("onnx", "tilery", "png", "so", "txt"):
        Path(f"junk.{suffix}").write_text("junk")


@pytest.fixture
def attempt(capsys):
    def attempt(line):
        status = main(shlex.split(line))
        return Outcome(status, *capsys.readouterr())

    return attempt


@pytest.fixture
def tilery(attempt):
    def succeed(line):
        outcome = attempt(line)
        assert outcome.status == 0, outcome.err
        return outcome

    return succeed


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(attempt, line, status, message):
    before = contents()
    outcome = attempt(line)
    assert (outcome.status, outcome.out) == (status, "")
    (said,) = outcome.err.splitlines()
    assert said.startswith("error: ")
    assert message in said
    assert "unexpected" not in said
    assert contents() == before


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_that_parse(tilery, command):
    assert command in tilery("--help").out
    examples = tilery(f"{command} --help").out.partition("examples:\n")[2].splitlines()
    assert examples
    for example in examples:
        assert entry.parse(shlex.split(example)[1:]).handler


def test_the_manual_has_every_flag_and_its_examples_parse(tilery):
    page = (ROOT / "docs" / "command-line.md").read_text("utf-8")
    for command in COMMANDS:
        words = tilery(f"{command} --help").out.replace(",", " ").split()
        assert {word for word in words if word.startswith("--") and word.strip(".;") not in page} == set()
    examples = [line for line in page.splitlines() if line.startswith("tilery ")]
    assert {entry.parse(shlex.split(line, comments=True)[1:]).handler.args[0] for line in examples} == {
        module.execute for module in entry.COMMANDS
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("fly", "invalid choice: 'fly'"),
        ("run", "required: MODEL"),
        ("plan scores.onnx --shape 1x3x-6x8", "not a shape such as 1x3x224x224"),
        ("plan scores.onnx --shape 1x3xx8", "not a shape"),
        ("plan scores.onnx --mode fast", "'fast' is not a session mode; they are DEBUG, RELEASE"),
        ("plan scores.onnx --threads 0", "'0' is not a positive integer"),
        ("bench scores.onnx --runs many", "not a positive integer"),
        ("tune scores.onnx --budget 0", "not a positive number of seconds"),
        ("check scores.onnx --tolerance nan", "not a number"),
        ("export scores.onnx", "required: -o"),
        ("run resnet18 --pretrained --weights w", "not allowed with"),
        ("cache empty", "invalid choice"),
    ],
)
def test_misuse(attempt, line, message):
    assert_refused(attempt, line, 2, message)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan vgg", "no file or zoo network"),
        ("plan junk.txt", "no kind of model"),
        ("plan absent.onnx", "absent.onnx"),
        ("plan junk.onnx", "not an ONNX model"),
        ("plan junk.tilery", "not a Tilery graph file"),
        ("plan invert.tilery", "?x3x?x?; give its open sizes with --shape"),
        ("plan invert.tilery --shape 3x6x8", "with 4 axes"),
        ("plan invert.tilery --shape z=1x3x6x8", "no input is named 'z'"),
        ("plan invert.tilery --shape x=1x3x6x8 --shape x=1x3x6x8", "more than one shape"),
        ("plan invert.tilery --shape 1x3x250000x250000", "this machine can give"),
        ("plan invert.tilery --shape 1x3x9999999x9999999", "limit for one tensor"),
        ("bench invert.tilery --shape 1x3x9999999x9999999", "does not fit in memory"),
        ("plan scores.onnx --mode debug,release", "opposites"),
        ("plan scores.onnx --records absent.jsonl", "no tuning records"),
        ("bench scores.onnx --profile --mode release", "needs the mode DEBUG"),
        ("run invert.tilery", "give an image or a .npy file for input 'x'"),
        ("run invert.tilery absent.npy", "cannot read absent.npy"),
        ("run invert.tilery junk.png", "junk.png"),
        ("run invert.tilery cut.npy", "not a whole .npy file"),
        ("run invert.tilery pickled.npy", "not a whole .npy file of numbers"),
        ("run invert.tilery words.npy", "not real numbers"),
        ("run invert.tilery all.npz", "is an archive"),
        ("run invert.tilery flat.npy", "its file holds 3x6x8"),
        ("run invert.tilery photo.npy --shape 1x3x8x8", "unlike --shape"),
        ("run invert.tilery photo.png --shape 2x3x6x8", "not that of one image"),
        ("run invert.tilery photo.png -o photo.png", "also read by this command"),
        ("run invert.tilery photo.png -o out.xyz", "cannot tell what to write"),
        ("run invert.tilery photo.png -o absent/out.png", "there is no folder absent"),
        ("run invert.tilery photo.png -o z=out.png", "no output is named 'z'"),
        ("run invert.tilery photo.png noise.npy -o out.npy", "needs {name}"),
        ("run invert.tilery photo.png photo.npy -o '{name}.npz'", "written twice"),
        ("run pair.tilery photo.png", "input 'b'"),
        ("run pair.tilery photo.png photo.png photo.png", "got 3 files"),
        ("run scores.onnx photo.png -o junk.png", "a row of scores"),
        ("run scores.onnx photo.png --pretrained", "for zoo networks"),
        ("run unet photo.png --pretrained", "only resnet18"),
        ("run unet photo.png --weights junk.txt", "not a safetensors file"),
        ("check invert.tilery", "only .onnx files"),
        ("tune scores.onnx --records photo.png", "something other than tuning records"),
        ("tune junk.so", "compiled already"),
        ("export scores.onnx -o model.dll", "must end in .so or .dylib"),
        ("export invert.tilery -o m.so --shape 1x3x6x8 --max-shape 1x3x4x9", "beyond --max-shape"),
    ],
)
def test_failure(attempt, line, message):
    assert_refused(attempt, line, 1, message)


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (KeyboardInterrupt(), 130, "error: interrupted\n"),
        (ZeroDivisionError("two\nlines"), 1, "error: unexpected ZeroDivisionError: two lines (PYTHONDEVMODE"),
    ],
)
def test_no_traceback(attempt, monkeypatch, error, status, said):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(ty, "from_onnx", fail)
    outcome = attempt("plan scores.onnx")
    assert (outcome.status, outcome.err[: len(said)], outcome.err.count("\n")) == (status, said, 1)


def test_as_a_process():
    command = [sys.executable, "-m", "tilery"]
    done = subprocess.run([*command, "plan", "absent.onnx"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*command, "cache"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_the_script_is_declared():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts == {"tilery": f"tilery.cli:{entry.console.__name__}"}


def test_image_to_image(tilery):
    Path("out.png").touch(0o600)
    assert "y: float32 1x3x6x8" in tilery("run invert.tilery -o out.png photo.png").out
    assert np.array_equal(Image.open("out.png"), 255 - PIXELS)
    assert Path("out.png").stat().st_mode & 0o777 == 0o600


def test_scores(tilery):
    (run,) = tilery("run scores.onnx noise.npy -o y.npy --json").data["runs"]
    expected = scores(random(*SHAPE))
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=1e-5)
    assert [top["index"] for top in run["outputs"]["y"]["top"]] == np.argsort(-expected[0]).tolist()
    assert (run["inputs"], run["written"]) == ({"x": "noise.npy"}, ["y.npy"])


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        ("0-1", PHOTO),
        ("0-255", PHOTO * 255),
        ("ImageNet", (PHOTO - [[[0.485]], [[0.456]], [[0.406]]]) / [[[0.229]], [[0.224]], [[0.225]]]),
    ],
)
def test_pixels(tilery, pixels, expected):
    tilery(f"run invert.tilery photo.png --pixels {pixels} -o y.npy")
    np.testing.assert_allclose(1 - np.load("y.npy"), expected, atol=1e-4)


def test_image_is_scaled_to_the_model(tilery):
    Image.new("L", (50, 30), 255).save("white.jpg")
    tilery("run scores.onnx white.jpg -o y.npy")
    np.testing.assert_allclose(np.load("y.npy"), scores(np.ones(SHAPE)), atol=1e-5)


def test_channels_last(tilery):
    onnx.save(model("(float[1,6,8,3] x) => (float[1,6,8,3] y) { y = Relu(x) }"), "last.onnx")
    tilery("run last.onnx photo.png -o out.png")
    assert np.array_equal(Image.open("out.png"), PIXELS)


def test_files_by_handle_and_in_order(tilery):
    tilery("run pair.tilery noise.npy a=photo.png -o d.npy -o sum=s.npy -o all.npz")
    archive = dict(np.load("all.npz"))
    np.testing.assert_allclose(np.load("d.npy"), PHOTO - random(*SHAPE), atol=1e-6)
    assert list(archive) == ["sum", "difference"]
    assert np.array_equal(archive["sum"], np.load("s.npy"))


def test_states_go_into_an_archive(tilery, attempt):
    y = ty.instance_norm(ty.image("x", channels=3), name="y")
    y.filter.state.export = True
    ty.Graph(y).save("norm.tilery")
    tilery("run norm.tilery photo.png -o all.npz")
    np.testing.assert_allclose(dict(np.load("all.npz"))["y.state.mean"], PHOTO.mean((2, 3)), atol=1e-5)
    assert_refused(attempt, "run norm.tilery photo.png -o y.state=s.npy", 1, "use an .npz file")


def test_a_bad_file_does_not_stop_the_others(attempt):
    outcome = attempt("run invert.tilery junk.png photo.png -o 'out-{name}.png' --json")
    assert outcome.status == 1
    assert outcome.err.startswith("error: 1 of 2 files failed")
    assert ["error" in run for run in outcome.data["runs"]] == [True, False]
    assert np.array_equal(Image.open("out-photo.png"), 255 - PIXELS)


def test_resize_fix_builds_one_set_of_kernels(tilery, empty_cache):
    sizes = [(6, 8), (5, 7), (4, 6), (3, 5), (6, 2), (2, 8)]
    for number, (height, width) in enumerate(sizes):
        Image.fromarray(PIXELS[:height, :width]).save(f"{number}.png")
    tilery("run invert.tilery 0.png 1.png --mode resize_fix")
    entries = tilery("cache --json").data["entries"]
    tilery("run invert.tilery 0.png 1.png 2.png 3.png 4.png 5.png --mode resize_fix -o 'out{name}.png'")
    assert tilery("cache --json").data["entries"] == entries
    for number, (height, width) in enumerate(sizes):
        assert np.array_equal(Image.open(f"out{number}.png"), 255 - PIXELS[:height, :width])


def test_json_has_no_nan(tilery):
    np.save("nan.npy", np.full(SHAPE, np.nan, np.float32))
    y = tilery("run invert.tilery nan.npy --json").data["runs"][0]["outputs"]["y"]
    assert (y["mean"], y["not_finite"]) == (None, 144)


def test_handles_stay_data(tilery):
    ty.Graph(ty.subtract(1, ty.image(ODD_HANDLE, channels=3), name=ODD_HANDLE * 2)).save("odd.tilery")
    line = f"run odd.tilery {shlex.quote(ODD_HANDLE)}=photo.png"
    assert list(tilery(f"{line} --json").data["runs"][0]["outputs"]) == [ODD_HANDLE * 2]
    assert "\x1b" not in tilery(line).out


def test_training_graph(tilery):
    y = ty.conv(ty.image("x", channels=3), weight=np.zeros((3, 3, 1, 1)), bias=False)
    ty.training_graph(ty.loss(y, "mse", labels="target", name="loss"), ty.SGD(0.1)).save("train.tilery")
    run = tilery("run train.tilery noise.npy target=photo.png --json").data["runs"][0]
    assert run["outputs"]["loss"]["mean"] == pytest.approx((PHOTO**2).mean())
    assert tilery("bench train.tilery --shape 1x3x6x8 --runs 2 --json").data["runs"] == 2


def test_zoo_classifier(tilery, monkeypatch):
    def build():
        c = ty.conv(ty.image("x", channels=3), 4, kernel=1, bias=False, name="c")
        return ty.Graph(ty.flatten(ty.global_avg_pool(c), name="y"))

    monkeypatch.setitem(zoo.NETWORKS, "tiny", zoo.Network(build, (1, 3, 4, 4), classifies=True))
    assert "has not been trained" in tilery("run Tiny photo.png").err
    save_file({"c.weight": WEIGHT}, "w.safetensors")
    assert tilery("run tiny photo.png --weights w.safetensors -o y.npy").err == ""
    np.testing.assert_allclose(np.load("y.npy"), scores(zoo.imagenet_input("photo.png", 4)), atol=1e-5)


@pytest.mark.parametrize("shape", ["1x3x6x8", "1,3,6,8", "x=1X3X6X8", "'(1, 3, 6, 8)'", "1×3×6×8"])
def test_ways_to_type_a_shape(tilery, shape):
    assert tilery(f"plan invert.tilery --shape {shape} --json").data["shapes"] == {"x": [*SHAPE]}


@pytest.mark.parametrize(
    ("typed", "modes"),
    [
        ("", []),
        ("--mode Input_User,OUTPUT-INSIDE", [3, 4]),
        ("--mode resize_defer --mode 12", [12]),
    ],
)
def test_plan_is_the_sessions(tilery, typed, modes):
    with ty.compile(ty.from_onnx("scores.onnx"), {"x": SHAPE}, modes=modes, threads=1) as session:
        plan = session.plan
    assert tilery(f"plan scores.onnx --threads 1 {typed}").out == f"{plan}\n"
    data = tilery(f"plan scores.onnx --threads 1 {typed} --json").data
    assert data["total_bytes"] == plan.total_bytes
    assert [(b["name"], b["offset"]) for b in data["buffers"]] == [(b.name, b.offset) for b in plan.buffers]


def test_bench(tilery):
    data = tilery("bench scores.onnx --runs 7 --threads 1 --profile --json").data
    assert (data["runs"], data["threads"]) == (7, 1)
    assert 0 < data["min_s"] <= data["median_s"] <= data["p90_s"]
    assert sum(step["flops"] for step in data["steps"]) == data["flops"]
    assert "GFLOP/s" in tilery("bench scores.onnx photo.png --runs 1").out


def test_tune(tilery, monkeypatch):
    monkeypatch.setattr(ty, "tune", functools.partial(ty.tune, max_trials=1))  # ends long before the budget
    data = tilery("tune scores.onnx --budget 19 --threads 1 --records r.jsonl --json").data
    assert (data["threads"], data["records"]) == (1, str(Path("r.jsonl").absolute()))
    assert data["kernels"]
    tilery("plan scores.onnx --threads 1 --records r.jsonl")


def test_check(tilery, attempt, monkeypatch):
    data = tilery("check scores.onnx --json").data
    assert (data["ok"], [node["handle"] for node in data["nodes"]]) == (True, ["c", "p", "y"])

    def with_other_weights(proto):
        graph = ty.from_onnx(proto)
        graph.parameters["w"].value = WEIGHT * 1.01
        return graph

    monkeypatch.setattr("tilery.checking.from_onnx", with_other_weights)
    outcome = attempt("check scores.onnx photo.png --json")
    assert (outcome.status, outcome.err) == (1, "error: 'c' differs from ONNX Runtime\n")
    assert outcome.data["first_difference"]["operator"] == "Conv"
    tilery("check scores.onnx --tolerance 0.1")


def test_doctor(tilery):
    data = tilery("doctor --json").data
    assert (data["ok"], data["versions"]["numpy"], "device" in data["metal"]) == (True, np.__version__, True)
    assert data["cpu"]["features"]


def test_doctor_tells_the_rest_when_the_compiler_fails(attempt, monkeypatch):
    def broken(*_, **__):
        raise ty.ToolchainError("the C compiler failed")

    monkeypatch.setattr(toolchain, "link", broken)
    outcome = attempt("doctor")
    assert outcome.status == 1
    assert outcome.err.startswith("error: failed: toolchain")
    assert "FAILED: the C compiler failed" in outcome.out
    assert "xcrun" in outcome.out


def test_clearing_the_cache_keeps_what_cannot_be_rebuilt(tilery, empty_cache):
    assert tilery("cache clear --json").data["freed_bytes"] == 0
    tilery("run invert.tilery photo.png --target metal-emulated")
    tilery("run invert.tilery photo.png")
    kept = [empty_cache / "tuning.jsonl", empty_cache / "notes.txt", empty_cache / "kernels" / "mine.py"]
    for path in kept:
        path.write_text("{}\n")
    before = tilery("cache --json").data
    assert (before["entries"] > 0, before["records"]) == (True, 1)
    assert tilery("cache clear --json").data["removed_entries"] == before["entries"]
    assert all(path.exists() for path in kept)
    assert list((empty_cache / "kernels").iterdir()) == kept[2:]
    assert tilery("bench invert.tilery photo.png --runs 1 --json").data["kernels_compiled"] == 1


def test_export_and_the_commands_that_take_a_library(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ty.Graph(ty.relu(ty.image("x", 3), name="y")).save("relu.tilery")
    np.save("x.npy", x := np.random.default_rng(0).standard_normal((1, 3, 5, 9), np.float32))
    for line in (
        "export relu.tilery -o relu.so --shape 1x3x4x4 --max-shape 1,3,8,9 --prefix relu",
        "run relu.so x.npy -o y.npy --mode output_inside",
        "plan relu.so --shape 1x3x8x8",
        "bench relu.so --runs 2",
    ):
        assert main(line.split()) == 0
    np.testing.assert_array_equal(np.load("y.npy"), np.maximum(x, 0))
    assert "relu_create(" in (tmp_path / "relu.h").read_text()
    capsys.readouterr()
    assert main(["plan", "relu.so", "--shape", "1x3x9x9"]) == 1
    assert "must be at most 8" in capsys.readouterr().err


def test_a_resize_command_that_does_nothing_is_noted(tilery):
    assert "--mode resize_fix has no effect" in tilery("plan scores.onnx --mode resize_fix").err
