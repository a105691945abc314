"""The architecture page shows what the compiler really does with its sample, and names files that exist."""

import re

import pytest
from paths import ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text("utf-8")
LISTINGS = dict(
    re.findall(r'^```text\n# session\.stages\["(\w+)"\]\n(.*?)^```', PAGE, re.DOTALL | re.MULTILINE)
)


@pytest.fixture(scope="module")
def session():
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    return names["session"]


def pattern_of(listing):
    """`...` stands for some whole lines if it is alone on one, and otherwise for a part of its line."""
    lines = (re.escape(line).replace(re.escape("..."), ".+") for line in listing.splitlines())
    return "".join(r"(?:.+\n)+" if line == ".+" else line + r"\n" for line in lines)


@pytest.mark.parametrize("stage", ["build", "rewrite_activations", "fuse", "read_through_strides"])
def test_the_graph_is_as_shown(session, stage):
    assert re.fullmatch(pattern_of(LISTINGS[stage]), session.stages[stage] + "\n"), session.stages[stage]


def test_the_passes_are_listed_in_order(session):
    table = PAGE.partition("| Pass |")[2].partition("\n\n")[0]
    first_column = " ".join(re.findall(r"^\|([^|]*)", table, re.MULTILINE))
    assert ["build", *re.findall(r"`(\w+)`", first_column)] == list(session.stages)


def test_the_steps_are_as_shown(session):
    shown = re.findall(r"^(StepInfo\(.*?\), )\.\.\.", PAGE, re.MULTILINE)
    assert shown == [repr(step).partition("filters=")[0] for step in session.kernels]


def test_every_path_exists():
    paths = re.findall(r"`((?:dsl|schedules|runtime|tilery|tests)/[\w./]*)`", PAGE)
    assert [path for path in paths if not (ROOT / path).exists()] == []
