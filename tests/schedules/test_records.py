"""The file of tuning records."""

import codecs
import dataclasses
import json
import multiprocessing
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paths import DATA

import tilery as ty
from tilery.cli import main
from tilery.dsl.snapshot import take_snapshot
from tilery.runtime.system import toolchain
from tilery.schedules.cpu.machine import describe
from tilery.schedules.lowering import lower
from tilery.schedules.tuning import records

VERSION_1 = DATA / "records_v1.jsonl"
"""For a 3×3 convolution of 32 channels on 40×40, on one thread of x86-64-v2. It is never written again."""
TEXT = VERSION_1.read_text()


@pytest.mark.parametrize("path", [VERSION_1, VERSION_1.with_name("records_v2.jsonl")])
def test_records_of_every_version_are_used(path):
    if records.read(path)[0].target.split()[0] != toolchain.host_platform()[0]:
        pytest.skip("needs an x86-64 machine")
    graph = ty.Graph(ty.relu(ty.conv(ty.image("x", 32), 32, 3, padding=1)))
    target = {"kind": "llvm", "mcpu": "x86-64-v2"}
    session = ty.compile(graph, (1, 32, 40, 40), target=target, threads=1, records=path)
    assert session.kernels[-1].schedule.startswith("direct")


def silu_then_norm():
    h = ty.conv(ty.image("x", 32), 32, 3, padding=1, name="c")
    return ty.Graph(ty.conv(ty.instance_norm(h * ty.sigmoid(h)), 32, 1))


def test_a_record_of_version_1_follows_its_layer_through_later_passes():
    """Its kernel had a sigmoid and a product, now one op, and did not find the norm's statistics."""
    machine = describe({"kind": "llvm", "mcpu": "x86-64-v2", "mtriple": "x86_64-linux-gnu"})
    tuned = records.chooser(
        records.choices(records.read(VERSION_1.with_name("records_v1_silu.jsonl")), machine)
    )

    def algorithm(*choices):
        program = lower(take_snapshot(silu_then_norm())[0], {"x": (1, 32, 40, 40)}, machine, True, *choices)
        (step,) = (step for step in program.steps if "c" in step.nodes)
        assert "silu" in step.filters
        return dict(step.code.schedule.choice)["algorithm"]

    assert (algorithm(), algorithm(tuned)) == ("winograd", "direct")


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        ("\n \n" + TEXT.replace("\n", "\n\n")).encode(),
        TEXT.rstrip().encode(),
        TEXT.encode("utf-16"),
    ],
)
def test_records_read_the_same_however_an_editor_saved_them(content, tmp_path):
    (tmp_path / "r").write_bytes(content)
    with warnings.catch_warnings(action="error"):
        assert records.read(tmp_path / "r") == records.read(VERSION_1) != ()


def test_a_torn_line_is_skipped_and_spoils_no_other(tmp_path):
    (tmp_path / "r").write_text(TEXT[:50])
    records.append(tmp_path / "r", records.read(VERSION_1))
    with pytest.warns(UserWarning, match="line 1: it is not JSON"):
        assert records.read(tmp_path / "r") == records.read(VERSION_1)


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "r").write_text('{"version": 3}')
    with pytest.raises(ty.FileError, match="format version 3"):
        records.read(tmp_path / "r")


def append_many(path, writer):
    for number in range(200):
        records.append(path, [dataclasses.replace(records.read(VERSION_1)[0], workload=f"{writer}-{number}")])


def test_writers_at_once_lose_nothing(tmp_path):
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.starmap(append_many, [(tmp_path / "r", writer) for writer in range(3)])
    assert len({record.workload for record in records.read(tmp_path / "r")}) == 600


def test_merging_adds_each_record_once(tmp_path):
    for _ in range(2):
        assert main(["merge-records", str(VERSION_1), str(VERSION_1), "--into", str(tmp_path / "r")]) == 0
    assert records.read(tmp_path / "r") == records.read(VERSION_1)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
)


@settings(max_examples=150)
@given(
    st.sampled_from([name for name in json.loads(TEXT) if name != "version"]), VALUES, st.binary(max_size=20)
)
def test_no_damage_costs_the_other_lines(tmp_path_factory, field, value, junk):
    path = tmp_path_factory.mktemp("records") / "r"
    path.write_bytes(TEXT.encode() + json.dumps(json.loads(TEXT) | {field: value}).encode() + b"\n" + junk)
    with warnings.catch_warnings(action="ignore"):
        assert records.read(path)[0] == records.read(VERSION_1)[0]
