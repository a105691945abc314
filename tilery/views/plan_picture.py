"""The picture of a memory plan: steps across, offsets up, and a rectangle for each buffer."""

import itertools
from dataclasses import dataclass

from tilery.dsl.display import show_bytes
from tilery.runtime.memory.plan import Buffer, Plan
from tilery.views.charts import Axes
from tilery.views.markup import ARRAY_COLOURS, RED, Markup, joined, shortened, svg, swatch, tag

MOST_BUFFERS = 2500
"""Beyond these the smallest are left out, as they would not be seen."""
_LETTER = 6.3
"""Pixels, in the small type of a buffer's label."""


@dataclass(frozen=True)
class Geometry:
    """What both the SVG and matplotlib draw. Blocks are stacked, and bytes are counted in `unit`s.

    Attributes:
        boxes: Each buffer, with its bottom and its height.
        borders: Where each block that holds several buffers starts, and its name.
        exports: For each, its handle, the step that makes it, and its buffer if the plan holds it.
    """

    unit: int
    unit_name: str
    steps: int
    boxes: list[tuple[Buffer, float, float]]
    borders: list[tuple[float, str]]
    exports: list[tuple[str, int | None, Buffer | None]]

    @staticmethod
    def of(plan: Plan) -> "Geometry":
        power = min(max(plan.total_bytes.bit_length() - 2, 0) // 10, 3)
        unit, sizes = 1024**power, [block.size for block in plan.blocks]
        starts = dict(
            zip((block.name for block in plan.blocks), itertools.accumulate(sizes, initial=0), strict=False)
        )
        largest = sorted((b for b in plan.buffers if b.size), key=lambda buffer: -buffer.size)[:MOST_BUFFERS]
        homes = {handle: buffer for buffer in plan.buffers for handle in buffer.handles}
        makers = {name: number for number, name in enumerate(plan.step_names)}
        shared = [block for block in plan.blocks if block.shared]
        return Geometry(
            unit,
            ("bytes", "KiB", "MiB", "GiB")[power],
            max([len(plan.step_names), 1, *(buffer.last_step + 1 for buffer in plan.buffers)]),
            [(b, (starts[b.workspace] + b.offset) / unit, b.size / unit) for b in largest],
            [(starts[block.name] / unit, block.name) for block in shared if len(shared) > 1],
            [(handle, makers.get(handle), homes.get(handle)) for handle in plan.exports],
        )


def picture(plan: Plan) -> Markup:
    geometry = Geometry.of(plan)
    axes = Axes((0, geometry.steps), (0, max(plan.total_bytes, 1) / geometry.unit * 1.06), left=48)
    parts = list(axes.frame("step", geometry.unit_name))
    exported = {buffer for _, _, buffer in geometry.exports}
    for buffer, bottom, size in geometry.boxes:
        left, top = axes.x(buffer.first_step), axes.y(bottom + size)
        width = axes.x(buffer.last_step + 1) - left
        height = max(axes.y(bottom) - top, 0.6)
        # An outline would be all that shows of a thin buffer.
        outline = (RED, 2.5) if buffer in exported else ("rgba(0,0,0,.45)", 0.5 * (min(width, height) > 4))
        colour = ARRAY_COLOURS[buffer.array_type]
        place = {"x": left, "y": top, "width": max(width, 1), "height": height}
        parts.append(
            tag(
                "rect",
                tag("title", buffer.name),
                **place,
                fill=colour,
                stroke=outline[0],
                stroke_width=outline[1],
            )
        )
        if height >= 14 and width >= _LETTER * min(len(buffer.name), 12) + 6:
            label = shortened(buffer.name, int((width - 4) / _LETTER))
            centre = {"x": left + width / 2, "y": top + height / 2 + 4, "text_anchor": "middle"}
            parts.append(tag("text", label, **centre, fill="white", font_size=11, pointer_events="none"))
    end = axes.width - axes.right
    for start, name in geometry.borders:
        parts.append(
            tag("path", d=f"M{axes.left} {axes.y(start):.1f}H{end}", stroke="currentColor", stroke_width=0.7)
        )
        parts.append(
            tag("text", shortened(name, 24), x=end - 3, y=axes.y(start) - 4, text_anchor="end", font_size=11)
        )
    bound = axes.y(plan.lower_bound_bytes / geometry.unit)
    parts.append(
        tag(
            "path",
            d=f"M{axes.left} {bound:.1f}H{end}",
            stroke="currentColor",
            stroke_dasharray="6 4",
            stroke_width=1.3,
        )
    )
    parts.append(
        tag(
            "text", f"lower bound {show_bytes(plan.lower_bound_bytes)}", x=end, y=bound - 6, text_anchor="end"
        )
    )
    for handle, step, _ in geometry.exports:
        if step is not None:
            marker = f"M{axes.x(step + 0.5):.1f} {axes.y(0):.1f}l-5 8h10z"
            parts.append(tag("path", tag("title", f"export {handle}"), d=marker, fill=RED))
    legend = [
        swatch(ARRAY_COLOURS[kind], f"{kind.name} {show_bytes(n)}")
        for kind, n in plan.bytes_by_array_type.items()
    ]
    if plan.exports:
        legend.append(swatch(RED, "export"))
    return joined([svg(axes.width, axes.height, "memory plan", *parts), tag("div", *legend)])
