"""The static view of each kind of object. A view needs no JavaScript, and compiles nothing."""

import functools
import math

from tilery.comparing import SessionComparison
from tilery.dsl.display import show_bytes
from tilery.dsl.graph import Graph
from tilery.dsl.nodes import ImageNode, Node
from tilery.dsl.symbolic import dims
from tilery.fitting import Losses
from tilery.quantizing.report import QuantizationReport, QuantizedGraph
from tilery.runtime.inspection.profile import Profile, StepProfile
from tilery.runtime.inspection.steps import StepInfo
from tilery.runtime.memory.plan import Plan
from tilery.runtime.session import Session
from tilery.runtime.tuning.report import TuningReport
from tilery.views import charts, plan_picture, timing
from tilery.views.boxes import marks_of, show_shape
from tilery.views.diagram import Diagram
from tilery.views.markup import (
    BLUE,
    FAINT,
    GREEN,
    Markup,
    bar,
    card,
    fold,
    joined,
    milliseconds,
    note,
    plain_lines,
    scrolling,
    shortened,
    table,
    tag,
)
from tilery.views.source import highlighted


@functools.singledispatch
def html_for(thing: object) -> Markup:
    raise NotImplementedError


def _listed(names: object) -> str:
    return shortened(", ".join(names) if isinstance(names, list | tuple) else str(names), 120)


def _by(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape)) or "scalar"


@html_for.register
def _node(node: Node) -> Markup:
    maker, facts = node.filter, list[tuple[str, object]]()
    if not isinstance(node, ImageNode):
        summary = f"the state of {maker.kind if maker else 'a filter'}"
        return card(node.handle, f"{summary}, exported" if node.export else summary)
    if maker:
        own = maker.parameters.values()
        facts.append(
            ("reads", _listed([s.handle for s in maker.sources if s.filter or not hasattr(s, "role")]))
        )
        facts += [(parameter.handle, show_shape(parameter)) for parameter in own]
        if window := getattr(maker.op, "window", None):
            facts.append(("window", window))
    if marks := marks_of(node):
        facts.append(("flags", _listed([label for label, _ in marks])))
    kind = maker.kind if maker else type(node).__name__.removesuffix("Node").lower()
    return card(node.handle, f"{kind}, {node.dtype} {show_shape(node)}", table([], facts))


@html_for.register
def _graph(graph: Graph) -> Markup:
    parameters = graph.parameters
    filters = sum(node.filter is not None for node in graph.nodes() if isinstance(node, ImageNode))
    count = sum(dims.typical_volume(node.shape) for node in parameters.values())
    returned = [
        *graph.results,
        *(node for node in graph.nodes() if node.export and node not in graph.results),
    ]
    summary = f"{filters:,} filters, {count:,} parameters, {graph.format}"
    summary += f"; returns {_listed([node.handle for node in returned])}"
    rows = [(name, show_shape(node)) for name, node in parameters.items()]
    listing = fold("Parameters", scrolling(table(["name", "shape"], rows))) if rows else ""
    report = fold("Quantization", html_for(graph.report)) if isinstance(graph, QuantizedGraph) else ""
    title = "Training graph" if graph.training.nodes else "Graph"
    diagram = Diagram(graph)
    folds = any(part.parts for part in diagram.whole.parts)
    advice = note('Click a block to open it. graph.diagram("name") finds a layer.') if folds else ""
    return card(title, summary, scrolling(diagram.picture(), height=560), advice, listing, report)


@html_for.register
def _diagram(diagram: Diagram) -> Markup:
    found = _listed([box.handles[0] for box in diagram.found])
    summary = f"{diagram.find!r} is in {len(diagram.found)} box(es): {found}" if found else ""
    return card("Diagram", summary, diagram.picture())


def plan_summary(plan: Plan) -> str:
    ratio = (
        f" ({plan.total_bytes / plan.lower_bound_bytes:.2f}× the lower bound)"
        if plan.lower_bound_bytes
        else ""
    )
    arenas = f"{show_bytes(plan.total_bytes)} for {len(plan.buffers)} buffers{ratio}"
    if plan.savings.rows():
        how = "tiled for the cache" if plan.savings.for_cache else "within its limit"
        arenas += f", {how} at an estimated {plan.savings.slowdown:.2f}× the time"
    return f"{arenas}; parameters {show_bytes(plan.parameter_bytes)}"


@html_for.register
def _plan(plan: Plan) -> Markup:
    peak = plan.peak
    alive = [
        (b.name, show_bytes(b.size), b.array_type.name, f"{b.first_step} to {b.last_step}")
        for b in peak.buffers
    ]
    where = f"step {peak.step}" + (f" ({peak.step_name})" if peak.step_name else "")
    costs = [
        (
            cost.handle,
            show_bytes(cost.size),
            show_bytes(cost.added_bytes) if cost.buffer else "nothing: it is the caller's",
        )
        for cost in plan.export_costs.values()
    ]
    saved = plan.savings.rows()
    every = (
        f"{', '.join(b.handles) or b.name}  {show_bytes(b.size)}  {b.array_type.name}  "
        f"steps {b.first_step} to {b.last_step}"
        for b in sorted(plan.buffers, key=lambda buffer: -buffer.size)
    )
    blocks = [(block.name, block.kind, show_bytes(block.size)) for block in plan.blocks]
    return card(
        "Memory plan",
        plan_summary(plan),
        plan_picture.picture(plan),
        fold(
            f"Peak at {where}: {show_bytes(peak.live_bytes)}",
            scrolling(table(["buffer", "size", "type", "steps"], alive, [1])),
        ),
        fold("All buffers", scrolling(plain_lines(every))),
        fold("Tiled and recomputed", scrolling(table(["what", "how"], saved))) if saved else "",
        fold("Exports", table(["export", "size", "adds to the arenas"], costs, [1])) if costs else "",
        fold("Workspaces", scrolling(table(["block", "kind", "size"], blocks, [2]))) if blocks[1:] else "",
    )


@html_for.register
def _session(session: Session) -> Markup:
    engine = session._open
    if engine is None:
        return card("Session", "closed")
    facts = [("modes", " ".join(mode.name for mode in sorted(engine.modes)))]
    execution = engine.execution  # as it is, since asking the session might make it plan again
    if execution is None:
        return card("Session", f"on {engine.target}, with no plan yet", table([], facts))
    for role, ports in (("takes", execution.inputs), ("gives", execution.outputs)):
        facts += [
            (role, f"{shortened(handle, 60)}: {port.dtype} {_by(port.shape)}")
            for handle, port in ports.items()
        ]
    facts.append(("memory", plan_summary(execution.plan)))
    summary = f"on {engine.target}, {engine.threads} thread(s); {execution.flops / 1e9:.3g} GFLOP in a run"
    return card(
        "Session",
        summary,
        scrolling(table([], facts)),
        fold("Memory plan", plan_picture.picture(execution.plan)),
    )


@html_for.register
def _profile(profile: Profile) -> Markup:
    rate = profile.flops / profile.seconds / 1e9 if profile.seconds else 0
    summary = f"{milliseconds(profile.seconds)} ms in {len(profile.steps)} steps, {rate:.0f} GFLOP/s"
    if profile.peaks:
        compute, memory = profile.peaks.flops_per_second / 1e9, profile.peaks.bytes_per_second / 1e9
        summary += f"; measured peaks {compute:.0f} GFLOP/s and {memory:.0f} GB/s"
    caveat = "A step can pass the peak: Winograd is counted as direct, and small arrays stay in the cache."
    passes_peak = any(step.peaks and step.share_of_peak > 1 for step in profile.steps)
    return card(
        "Profile",
        summary,
        scrolling(timing.slowest_steps(profile)),
        note(caveat) if passes_peak else "",
        fold("By layer", scrolling(timing.totals(profile, "layer", timing.layer_of))),
        fold("By kind", scrolling(timing.totals(profile, "kind", timing.kind_of))),
    )


@html_for.register
def _report(report: TuningReport) -> Markup:
    longest = max((kernel.seconds_before for kernel in report.kernels), default=0) or math.inf
    rows = []
    for k in sorted(report.kernels, key=lambda kernel: -kernel.seconds_before):
        saved = (k.seconds_before - k.seconds_after) / longest
        bars = joined(
            [
                bar(k.seconds_after / longest, GREEN if k.changed else BLUE),
                bar(saved, FAINT) if k.changed else "",
            ]
        )
        name = shortened(k.names[0], 36) + k.multiplicity
        schedule = (
            joined([tag("s", k.schedule_before, style="opacity:.6;display:block"), k.schedule_after])
            if k.schedule_after != k.schedule_before
            else k.outcome
        )
        rows.append(
            (
                name,
                bars,
                milliseconds(k.seconds_before),
                milliseconds(k.seconds_after),
                k.gain,
                k.trials,
                schedule,
                "; ".join(k.captions),
            )
        )
    times = f"{milliseconds(report.seconds_before)} → {milliseconds(report.seconds_after)} ms"
    heads = ["kernel", "", "ms before", "ms after", "gain", "trials", "schedule", "nodes"]
    effort = f"{report.trials} trials in {report.elapsed_s:.0f} s"
    notes = [
        *(f"{count} trial(s) failed: {reason}" for reason, count in report.failures.items()),
        *report.notes,
    ]
    return card(
        "Tuning",
        f"{report.gain}, {times}; {effort} on {report.target}",
        scrolling(table(heads, rows, [2, 3, 4, 5])),
        *(tag("div", line) for line in notes),
    )


@html_for.register
def _quantization(report: QuantizationReport) -> Markup:
    worst = max((layer.harm for layer in report.layers if layer.harm and layer.harm < math.inf), default=1)
    rows = []
    for layer in report.layers:
        name, kind, bits, harm, reason = layer.cells
        share = "" if layer.harm is None else bar(layer.harm / worst, GREEN if layer.bits == 8 else BLUE)
        rows.append((shortened(name, 48), kind, bits, harm, share, reason))
    heads = [*report.HEADS[:-1], "", report.HEADS[-1]]
    return card("Quantization", report.summary, scrolling(table(heads, rows, [2, 3])))


def step_facts(step: StepInfo) -> Markup:
    work = f"{step.flops / 1e6:.4g} MFLOP, {show_bytes(step.bytes)} read and written"
    facts = [("nodes", _listed(step.nodes)), ("filters", " → ".join(step.filters)), ("work", work)]
    return joined([table([], facts), timing.roofline(step) if isinstance(step, StepProfile) else ""])


@html_for.register
def _step(step: StepInfo) -> Markup:
    sources = {"TIR": highlighted(step.source, "python")}
    if step.on_gpu:
        sources["Metal"] = highlighted(step.metal_source, "cpp")
    columns = (
        tag("div", tag("b", name), code, style="flex:1 1 20em;min-width:0") for name, code in sources.items()
    )
    return card(
        step.name,
        step.schedule,
        step_facts(step),
        fold("Rule and loops", tag("pre", str(step))),
        tag("div", *columns, style="display:flex;flex-wrap:wrap;gap:1em;margin-top:.4em"),
    )


@html_for.register
def _losses(losses: Losses) -> Markup:
    summary = f"{len(losses)} steps" + (f", from {losses[0]:.4g} to {losses[-1]:.4g}" if losses else "")
    return card("Losses", summary, charts.curve(range(1, len(losses) + 1), losses, "step", "loss"))


@html_for.register
def _comparison(comparison: SessionComparison) -> Markup:
    longest = max(row.seconds for row in comparison.rows) or math.inf
    rows = [(*row.cells[:2], bar(row.seconds / longest), *row.cells[2:]) for row in comparison.rows]
    heads = [*comparison.HEADS[:2], "", *comparison.HEADS[2:]]
    return card(
        "Comparison", f"errors are against {comparison.rows[0].name}", table(heads, rows, [1, 3, 4, 5])
    )
