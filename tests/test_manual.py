"""Every sample in the README and the manual runs, and every link leads somewhere."""

import glob
import re
import shlex
import subprocess
from pathlib import Path

import c_programs
import numpy as np
import onnx
import pytest
from comparing import assert_close
from depth import one_in, thorough
from filter_cases import check_gradients, check_values
from guarded import run_guarded
from onnx_models import model, random
from PIL import Image

import tilery as ty
from tilery import cli
from tilery.schedules.cpu.machine import Cpu, host
from tilery.schedules.cpu.rules import RULES, one_result

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ELSEWHERE = {
    "tilery doctor --target metal": "needs a Mac; test_metal_session.py runs it on the emulator",
    "python -m benchmarks.first_mac_run": "needs a Mac; test_first_mac_run.py runs it on the emulator",
    "tilery tracker": "never ends; test_tuning.py runs it, its servers and a tuning through them",
    "tilery server": "as tilery tracker",
    "tilery tune model.onnx --tracker": "as tilery tracker",
    "ssh ": "needs a second machine",
}


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize("page", [p for p in PAGES if samples(p, language)], ids=lambda p: p.stem)


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    """The files that the samples take a reader to have."""
    monkeypatch.chdir(tmp_path)
    text = """(float[n, 3, h, w] input) => (float[n, 3, h, w] output) {
        c = Conv<pads=[1, 1, 1, 1]>(input, weight)
        relu3 = Relu(c)
        output = Sigmoid(relu3)
    }"""
    made = model(text, weight=random(3, 3, 3, 3))
    onnx.save(made, "model.onnx")
    Path("photos").mkdir()
    Path("results").mkdir()
    for name, size in {"photo.jpg": (48, 64), "photos/a.jpg": (48, 64), "photos/b.jpg": (40, 40)}.items():
        Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)).save(name)


def run_python(page):
    """A page's samples run in order, as cells do. A last line whose comment names an error must raise it."""
    names = {"__name__": "sample"}
    for sample in samples(page, "python"):
        if "pretrained=True" in sample:  # it has a test of its own
            continue
        body, _, last = sample.rstrip().rpartition("\n")
        if error := re.search(r"# (\w+Error):", last):
            exec(body, names)
            with pytest.raises(getattr(names["ty"], error[1])):
                exec(last, names)
        else:
            exec(sample, names)
    return names


@pages_with("python")
@one_in(4)
def test_python_samples(page):
    assert "ty" in (names := run_python(page)) or "row" in names


@thorough
def test_the_readme_opens_with_a_trained_model(capsys):
    sample = samples(PAGES[0], "python")[0]
    try:
        exec(sample, {})
    except ty.FileError as error:
        if "from Hugging Face" not in str(error):
            raise
        pytest.skip(str(error))
    assert capsys.readouterr().out.startswith(sample.rpartition("# ")[2].strip())


def test_a_new_filter_costs_one_definition_and_one_row(target):
    row = run_python(ROOT / "docs" / "adding-a-filter.md")["row"]
    check_values(row, target)
    check_gradients(row, target)


@pytest.mark.parametrize(("lanes", "registers"), [(4, 16), (8, 16), (16, 32)])
def test_the_sample_rule_schedules_its_graph(lanes, registers):
    sample = run_python(ROOT / "docs" / "adding-a-rule.md")

    class WithTheRule(Cpu):
        rules = {"small dense": one_result(sample["rule"])} | RULES

    machine = WithTheRule(host().target, lanes, registers)
    graph, inputs = sample["graph"], {"x": random(13, 21)}
    outputs, schedules = run_guarded(graph, inputs, machine)
    assert schedules[-1].startswith("small dense")
    session = ty.compile(graph)
    assert len(session.kernels) == 1
    assert_close(outputs["y"], session.run(inputs)["y"], 1e-5)


@pages_with("sh")
@thorough
def test_commands(page, monkeypatch, tmp_path, capsys):
    for line in "".join(samples(page, "sh")).splitlines():
        if line.startswith(tuple(ELSEWHERE)):
            continue
        program, *words = shlex.split(re.sub(r"--budget \d+", "--budget 1", line), comments=True)
        if program == "make":
            subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
            continue
        assert program == "tilery"
        if words[0] == "cache":
            monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path / "cache"))  # other tests use theirs
        status = cli.main([file for word in words for file in sorted(glob.glob(word)) or [word]])
        errors = capsys.readouterr().err
        assert status == 0 or "from Hugging Face" in errors, f"{line}: {errors}"


@pages_with("c")
def test_c_samples(page, tmp_path):
    run_python(page)
    include, _, statements = samples(page, "c")[0].partition("\n")
    arrays = "static float x[1 << 20], y[1 << 20];"
    main = f"int main(void) {{\n{statements}\nreturn status;\n}}"
    Path("main.c").write_text("\n".join(["#include <stdio.h>", include, arrays, main]))
    c_programs.build(tmp_path, "main.c", "./model.so")
    assert c_programs.run(tmp_path).returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / path if path else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"](docs/{page.name})" not in PAGES[0].read_text("utf-8")
    ] == []
