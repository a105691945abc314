"""Static views, figures and the dashboard."""

import base64
import dataclasses
import json
import re
from html.parser import HTMLParser
from types import SimpleNamespace
from xml.etree import ElementTree

import ipywidgets
import numpy as np
import pytest
from comparing import assert_close
from matplotlib.figure import Figure
from networks import noise, small_graph, small_reference

import tilery as ty
from tilery import zoo
from tilery.dsl.display import show_bytes
from tilery.runtime.system.progress import Work
from tilery.runtime.tuning.report import KernelReport
from tilery.views import (
    blocks,
    boxes,
    clicks,
    diagram,
    explorer,
    figures,
    live,
    markup,
    plan_picture,
    source,
    timing,
)

Mode = ty.SessionMode
SHAPE = (1, 3, 16, 16)
AWKWARD = ["<script>", "$x_{", "$a$ \\b", '"><img src=x>', "a&b\x01", "名前"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.pictures = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        kind, _, content = dict(attributes).get("src", "").partition(",")
        if (tag, kind) == ("img", "data:image/svg+xml;base64"):
            self.pictures.append(picture := ElementTree.fromstring(base64.b64decode(content)))
            self.tags |= {part.tag.partition("}")[2] for part in picture.iter()} - {"svg", "style"}
            self.attributes |= {name for part in picture.iter() for name in part.attrib}
            self.text += "".join(f"{words}\n" for words in picture.itertext())
            attributes = [pair for pair in attributes if pair[0] != "src"]
        else:
            self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def drawn(self):
        """The name on each box of a diagram."""
        return [box.find("{*}text").text for picture in self.pictures for box in picture.findall("{*}g")]

    def handle_data(self, data):
        self.text += data + "\n"


def shown(thing):
    page = Page(thing._repr_html_())
    assert not page.tags & {"script", "img", "link", "style", "iframe", "svg"}
    assert not [name for name in page.attributes if name.startswith("on") or name in ("src", "href")]
    return page


def report_on(name):
    kernel = KernelReport((name,), 7, True, "direct", "Winograd", 2e-3, 1e-3)
    return ty.TuningReport((kernel,), {}, 3.0, "llvm", 1, "records.jsonl", ())


def trainer_graph():
    return ty.training_graph(ty.loss(small_graph()["y"], "mse", labels="target", name="loss"), ty.SGD(0.1))


@pytest.mark.parametrize("handle", AWKWARD)
def test_a_handle_stays_text(handle):
    node = ty.conv(ty.image("x", channels=3), 4, kernel=3, name=handle)
    node.export = True
    graph = ty.Graph(ty.conv(node, 2, kernel=1, name="y"))
    session = ty.compile(graph, SHAPE, modes=[Mode.OUTPUT_INSIDE])
    profile, report = session.profile(noise(*SHAPE)), report_on(handle)
    for thing in (
        node,
        graph,
        graph.diagram(handle),
        session,
        session.plan,
        session.kernels[0],
        profile,
        report,
    ):
        assert handle.replace("\x01", "�") in shown(thing).text
        assert "object at 0x" not in repr(thing)
    for figure in (session.plan.plot(), profile.plot(), profile.roofline(), report.plot()):
        assert isinstance(figure, Figure)
        assert figures.png(figure).startswith(b"\x89PNG")  # bad mathematics would raise here


def test_a_view_compiles_and_plans_nothing(empty_cache):
    graph = small_graph(export=True)
    deferred = ty.compile(graph, SHAPE, modes=[Mode.RESIZE_DEFER])
    assert "no plan yet" in shown(deferred).text
    for thing in (graph, *graph.nodes(), trainer_graph()):
        shown(thing)
    assert deferred.kernels_compiled == 0
    assert not list(empty_cache.glob("kernels/*"))
    deferred.close()
    assert "closed" in shown(deferred).text


def test_the_diagram_marks_formats_exports_states_and_gradients():
    graph = small_graph(export=True)
    graph["c1"].format = "float16"
    text = shown(graph).text
    assert all(word in text for word in ("float16", "export", "state", "×16×"))
    assert "features.grad" in shown(trainer_graph()).text
    assert repr(trainer_graph().diagram("y.weight.grad")).startswith("y  conv")


def test_the_picture_has_a_rectangle_for_each_buffer_in_its_place():
    plan = ty.compile(small_graph(export=True), SHAPE, modes=[Mode.OUTPUT_INSIDE]).plan
    page = shown(plan)
    buffers = sorted(plan.buffers, key=lambda buffer: -buffer.size)
    drawn = page.pictures[0].findall("{*}rect")
    assert [box[0].text.split("\n")[0] for box in drawn] == [buffer.name for buffer in buffers]
    found = [[float(box.get(key).rstrip("%")) for key in ("x", "width", "y", "height")] for box in drawn]
    left, width, top, height = np.transpose(found)
    first, end, offset, size = np.transpose(
        [(b.first_step, b.last_step + 1, b.offset, b.size) for b in buffers]
    )
    assert np.corrcoef([*left, *(left + width)], [*first, *end])[0, 1] > 0.9999
    assert np.corrcoef([*top, *(top + height)], [*(offset + size), *offset])[0, 1] < -0.9999
    assert f"lower bound {show_bytes(plan.lower_bound_bytes)}" in page.text
    assert "export features" in page.text


def test_large_graphs_stay_small():
    node = ty.image("x", channels=4)
    for _ in range(500):
        node = ty.conv(node, 4, kernel=1) + node
    graph = ty.Graph(node)
    assert len(graph._repr_html_().encode()) < 1e6
    page, handles = shown(graph), {node.handle for node in graph.nodes() if node.filter}
    assert {handle for handle in handles if "." not in handle} <= set(page.text.split())
    assert len(page.drawn()) < 1.2 * diagram.MOST_ROWS and "conv_901" not in page.drawn()
    assert "conv_901" in shown(graph.diagram("conv_901")).drawn()
    runs = blocks.blocks_of(boxes.boxes_of(graph)).parts
    assert len(runs) <= blocks.MOST_PARTS
    assert blocks.sources_among(runs)[1:] == [[number] for number in range(len(runs) - 1)]
    assert all(run.boxes[-1].last.filter.kind == "add" for run in runs)  # no skip is cut


def test_a_profile_saves_a_chrome_trace(tmp_path):
    profile = ty.compile(small_graph(), SHAPE).profile(noise(*SHAPE))
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [step.name for step in profile.steps]
    assert events[-1]["ts"] + events[-1]["dur"] == pytest.approx(profile.seconds * 1e6)


def test_a_gpu_kernel_shows_its_metal_source():
    assert "kernel" in shown(ty.compile(small_graph(), SHAPE, target="metal-emulated").kernels[0]).text


def text_of(dashboard, name):
    return Page(dashboard.controls[name].value).text


@pytest.mark.parametrize(
    ("control", "value", "modes", "shape"),
    [
        ("input", Mode.INPUT_USER, [Mode.INPUT_USER], SHAPE),
        ("output", Mode.OUTPUT_INSIDE, [Mode.OUTPUT_INSIDE], SHAPE),
        ("codegen", Mode.CODEGEN_DISABLE, [Mode.CODEGEN_DISABLE], SHAPE),
        ("height", 40, [], (1, 3, 40, 16)),
        ("format", "float16", [], SHAPE),
        ("exports", ("c1",), [], SHAPE),
    ],
)
def test_the_dashboard_shows_the_plan_that_a_session_would_have(control, value, modes, shape):
    graph = small_graph()
    session = ty.compile(graph, SHAPE)
    plan, dashboard = session.plan, ty.explore(session, noise(*SHAPE))
    dashboard.controls[control].value = value
    graph.format, graph["c1"].export = value if control == "format" else "float32", control == "exports"
    assert dashboard.controls["plan"].value == ty.compile(graph, shape, modes=modes).plan._repr_html_()
    assert session.plan is plan


def test_the_dashboard_shows_a_layer_and_counts_its_nans():
    x = noise(*SHAPE)
    session = ty.compile(small_graph(), SHAPE, modes=[Mode.RELEASE])
    dashboard = ty.explore(session, x)
    dashboard.selected_index, dashboard.controls["layer"].value = 1, "norm1"
    assert f"{small_reference(session.parameters, x)['norm1'].max():.4g}" in text_of(dashboard, "facts")
    assert bytes(dashboard.controls["maps"].value).startswith(b"\x89PNG")
    x[0, 0, :3, 0] = np.nan
    dashboard = ty.explore(session, x)
    dashboard.selected_index, dashboard.controls["layer"].value = 1, "x"
    assert "deviation\n3\n0\n" in text_of(dashboard, "facts")


def test_the_dashboard_shows_gradients_and_does_not_train():
    trainer, inputs = (
        ty.compile(trainer_graph(), SHAPE),
        {"x": noise(*SHAPE), "target": noise(*SHAPE, seed=1)},
    )
    before, dashboard = trainer.parameters, ty.explore(trainer, inputs)
    dashboard.selected_index, dashboard.controls["layer"].value = 1, "y"
    dashboard.controls["gradient"].value = True
    error = small_reference(before, inputs["x"])["y"] - inputs["target"]
    assert f"{(2 * error / error.size).max():.4g}" in text_of(dashboard, "facts")
    dashboard.selected_index = 2
    assert " ms, " in text_of(dashboard, "code")
    for name, array in trainer.parameters.items():
        assert_close(array, before[name], 0)


def test_the_dashboard_shows_a_kernel_in_four_languages(target):
    dashboard = ty.explore(ty.compile(small_graph(), SHAPE, target=target), noise(*SHAPE))
    dashboard.selected_index = 2
    languages = {"Relax": "call_tir", "TIR": "prim_func", "Metal": "thread_position"}
    for language, word in (languages | ({"Assembly": "The inner loop"} if target == "llvm" else {})).items():
        dashboard.controls["language"].value = language
        assert not text_of(dashboard, "kernels status")
        assert word in text_of(dashboard, "code")
    dashboard.controls["find step"].value = "features"
    assert "features" in dashboard.controls["step"].label.split() and dashboard.controls["step"].value > 0


def test_an_error_shows_inside_the_dashboard_and_closing_frees_its_widgets():
    alive = set(ipywidgets.widgets.widget._instances)
    graph = ty.Graph(ty.conv(ty.image("x", channels=3), 4, kernel=5, name="wide"))
    dashboard = ty.explore(ty.compile(graph, SHAPE), noise(*SHAPE))
    dashboard.controls["height"].value = 2
    assert "wide" in text_of(dashboard, "memory status")
    dashboard.controls["height"].value = 8
    assert not text_of(dashboard, "memory status")
    dashboard.close()
    assert set(ipywidgets.widgets.widget._instances) <= alive


def test_a_layer_is_found_in_folded_blocks():
    graph = zoo.resnet50()
    whole = blocks.blocks_of(boxes.boxes_of(graph))
    assert {part.title: len(part.parts) for part in whole.parts if part.parts} == {
        f"layer{number}": depth for number, depth in enumerate((3, 4, 6, 3), 1)
    }
    assert " open=" not in graph._repr_html_()
    for text in ("layer2.1.bn3", "LAYER2.1.CONV3", "layer2.1.conv3.weight"):
        found = graph.diagram(text)
        assert repr(found).startswith("layer2.1.conv3 → layer2.1.bn3  conv 1×1 → batch_norm")
        opened = re.findall(r'<details open="open">.*?>([^<>]+)</div></div></summary>', found._repr_html_())
        assert opened == ["layer2", "layer2.1"]
    assert "layer2.1.conv3 → bn3" in shown(found).drawn()
    with pytest.raises(ty.UnknownNameError, match=r"closest are .*'layer2\.1\.conv3'"):
        graph.diagram("layer2.1.cnov3")


@pytest.mark.parametrize(
    "pattern", ["/net/net.{}/conv{}/Conv_output_0", "..{}..{}", "<b>.{}" + ".a" * 50 + "{}"]
)
def test_blocks_hold_each_box_once_and_take_in_unnamed_strays(pattern):
    node = ty.image("x", channels=4)
    for block, layer in np.ndindex(3, 6):
        node = ty.conv(
            ty.max_pool(node, 1) if layer else node, 4, kernel=1, name=pattern.format(block, layer)
        )
    every = boxes.boxes_of(graph := ty.Graph(node))

    def leaves(block):
        return [box for part in block.parts for box in leaves(part)] if block.parts else block.boxes

    whole = blocks.blocks_of(every)
    assert leaves(whole) == every
    thirds = whole.parts[1:] if whole.parts[2:] else whole.parts[1].parts
    assert [len(part.boxes) for part in thirds] == [11] * 3
    assert "b" not in Page(diagram.Diagram(graph).picture()).tags


def test_a_long_profile_has_the_slowest_first_and_hides_nothing():
    profile = ty.compile(small_graph(), SHAPE).profile(noise(*SHAPE))
    first, count = profile.steps[0], markup.MOST_ROWS + 50
    steps = [
        dataclasses.replace(first, name=f"s{n}", nodes=("c.grad",), seconds=n / 1e3) for n in range(count)
    ]
    long = ty.Profile(tuple(steps), profile.peaks)
    names = dict.fromkeys(re.findall(r"\bs(\d+)\b", shown(long).text))
    assert list(names) == [str(n) for n in reversed(range(count))]
    total = f"{sum(range(count)):.3f}\n100.0%\n{count}\n"
    assert f"c\n{total}" in shown(long).text
    assert f"{timing.kind_of(first)}\n{total}" in shown(long).text


def test_a_fused_layer_is_found_wherever_steps_are_listed():
    profile = ty.compile(small_graph(), SHAPE).profile(noise(*SHAPE))
    step = next(step for step in profile.steps if len(step.nodes) > 1)
    kernel = KernelReport((step.name,), 7, True, "direct", "Winograd", 2e-3, 1e-3, captions=(step.caption,))
    for thing in (profile, dataclasses.replace(report_on(""), kernels=(kernel,))):
        ticks = " ".join(tick.get_text() for tick in thing.plot().axes[0].get_yticklabels())
        assert all(f"{step.nodes[0]} → " in text for text in (ticks, repr(thing), shown(thing).text))


def test_a_layer_keeps_its_time_when_the_norm_before_it_is_fused():
    node = ty.relu(ty.instance_norm(ty.conv(ty.image("x", channels=3), 8, kernel=1), name="norm"))
    step = ty.compile(ty.Graph(ty.conv(node, 8, kernel=1, name="last")), SHAPE).kernels[-1]
    assert (step.nodes[0], timing.layer_of(step)) == ("norm", "last")


def test_a_timed_step_shows_its_place_on_the_roofline():
    step = ty.compile(small_graph(), SHAPE).profile(noise(*SHAPE)).steps[0]
    page = shown(step)
    assert page.pictures[0].find("{*}circle") is not None
    assert f"so {step.limit} limits it. It reaches {step.share_of_peak:.0%}" in page.text


def test_assembly_is_whole_and_has_its_inner_loop_first():
    assembly = ty.compile(small_graph(), SHAPE).kernels[0].assembly
    loop = source.inner_loop(assembly)
    assert loop in assembly and len(loop) < len(assembly) and re.search("mul|fml|fmadd", loop)
    long = assembly * (2 + source.MOST_COLOURED // len(assembly))
    assert "".join(Page(source.highlighted(long, "gas")).text.split()) == "".join(long.split())


def test_a_report_does_not_strike_out_what_it_repeats():
    kernel = KernelReport(("c",), 7, True, "direct", "direct", 2e-3, 1e-3)
    report = dataclasses.replace(report_on("c"), kernels=(kernel,))
    for text in (shown(report).text, repr(report)):
        assert text.count("direct") == 1 and "other knobs" in text


def test_the_dashboard_refuses_what_compile_would_and_dims_what_is_stale():
    node = ty.batch_norm(ty.conv(ty.image("x", channels=3), 3, kernel=1), name="bn")
    trainer = ty.compile(ty.training_graph(ty.loss(node, "mse", labels="t"), ty.SGD(0.1)), SHAPE)
    dashboard = ty.explore(trainer, {"x": noise(*SHAPE), "t": noise(*SHAPE)})
    controls = dashboard.controls
    for name, value, cause in (
        ("format", "unorm8", "cannot default to"),
        ("precision", "16bit", "for inference"),
    ):
        controls[name].value = value
        assert cause in text_of(dashboard, "memory status") and controls["plan"]._dom_classes
        controls[name].value = "float32"
        assert not controls["plan"]._dom_classes
    controls["find"].value, controls["gradient"].value = "MEAN", True
    assert "'bn.mean' has no gradient" in text_of(dashboard, "layers status")


@pytest.mark.parametrize("precision", ["strict", "16bit"])
def test_the_dashboard_plans_for_a_precision_and_a_limit(precision, monkeypatch):
    node, shape = ty.image("x", channels=3), (1, 3, 128, 128)
    for _ in range(2):
        node = ty.relu(ty.conv(node, 32, kernel=3, padding=1))
    graph = ty.Graph(ty.conv(node, 3, kernel=1, name="y"))
    dashboard = ty.explore(ty.compile(graph, shape), noise(*shape))
    dashboard.controls["precision"].value = precision
    plan = ty.compile(graph, shape, precision=precision).plan
    assert dashboard.controls["plan"].value == plan._repr_html_()
    dashboard.controls["limit"].value = 0.5
    limited = ty.compile(graph, shape, precision=precision, memory_limit=plan.total_bytes // 2).plan
    assert dashboard.controls["plan"].value.endswith(limited._repr_html_())
    assert " tiles of " in text_of(dashboard, "plan")
    outputs = []
    monkeypatch.setattr(explorer, "display", lambda bundle, raw: outputs.append(bundle))
    dashboard._ipython_display_()
    assert "application/vnd.jupyter.widget-view+json" in outputs[0]
    assert plan_picture.picture(limited) in outputs[1]["text/html"]


def test_there_is_no_stop_button_where_its_click_would_not_be_heard(monkeypatch):
    shell = SimpleNamespace(kernel=SimpleNamespace(shell_stream=object()))
    monkeypatch.setattr(clicks, "get_ipython", lambda: shell)
    alive = set(ipywidgets.widgets.widget._instances)
    view = live.LiveView(Work("Tuning", 10, "s", stoppable=True))
    view.update(1)
    assert "interrupt the kernel" in view._html()
    assert set(ipywidgets.widgets.widget._instances) <= alive
    view.close()
    assert "interrupt the kernel" not in view._html()
