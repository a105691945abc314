"""Pieces of HTML and SVG. They suit a light theme and a dark one."""

import base64
import html
from collections.abc import Iterable, Sequence

from tilery.dsl.display import aligned_lines
from tilery.dsl.workspaces import ArrayType

BLUE, ORANGE, GREEN, PINK = "#3b82c4", "#e08a1e", "#2fa17a", "#c46fa6"
SKY, RED, GOLD, VIOLET, GREY = "#56b4e9", "#d9483b", "#b3a125", "#8b7bd8", "#888"
FAINT, TINT = "rgba(128,128,128,.35)", "rgba(128,128,128,.1)"
ARRAY_COLOURS = {
    ArrayType.INPUT: GREEN,
    ArrayType.ACTIVATIONS: BLUE,
    ArrayType.ACTIVATION_GRAD: PINK,
    ArrayType.FF_WORKING_MEM: ORANGE,
    ArrayType.BP_WORKING_MEM: GOLD,
    ArrayType.FF_CACHE: SKY,
    ArrayType.UPDATER_WORKING_MEM: VIOLET,
}
MOST_ROWS = 300
"""Of a table. The rest follow as plain text, so that a view of any network stays quick."""
ROWS_PER_HEADER = 12
"""An untrusted notebook strips `position:sticky`, so headers repeat there, at least once in `scrolling`."""
ONLY_IF_UNTRUSTED = "display:var(--tilery-unset,none)"
"""A style that hides, and that the same sanitizer strips for its `var`."""
PICTURE_STYLE = (
    "svg{color:#222;font-family:system-ui,sans-serif}.paper{background:#fff}rect.paper{fill:#fff}"
    "@media(prefers-color-scheme:dark){svg{color:#ddd}.paper{background:#111}rect.paper{fill:#111}}"
)
"""An image cannot see the page's colours, so it brings its own background."""


class Markup(str):
    """Text that is safe to embed. Any other is escaped."""


def text(content: object) -> Markup:
    if isinstance(content, Markup):
        return content
    if (plain := str(content)).isprintable():
        return Markup(html.escape(plain))
    # A control character or a lone surrogate would spoil the SVG, or its message.
    return Markup(html.escape("".join(c if c.isprintable() or c == "\n" else "�" for c in plain)))


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """An underscore in an attribute's name stands for a hyphen."""
    listed = "".join(
        f' {key.strip("_").replace("_", "-")}="{text(round(value, 2) if type(value) is float else value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{listed}>{joined(children)}</{name}>")


def joined(parts: Iterable[object]) -> Markup:
    return Markup("".join(map(text, parts)))


def shortened(content: str, most: int) -> str:
    return content if len(content) <= most else f"{content[: most // 2 - 1]}…{content[-(most // 2) :]}"


def _image(
    label: str, children: Iterable[object], style: str, size: dict[str, int], **root: object
) -> Markup:
    """SVG as an image, since JupyterLab strips inline SVG from an untrusted notebook."""
    root |= {"xmlns": "http://www.w3.org/2000/svg", "fill": "currentColor", "font_size": 12}
    picture = tag("svg", tag("style", PICTURE_STYLE), *children, **root)
    source = Markup(f"data:image/svg+xml;base64,{base64.b64encode(picture.encode()).decode()}")
    element = tag("img", src=source, alt=label, style=f"display:block;margin:0;{style}", **size)
    return Markup(element.removesuffix("</img>"))


def strip(width: int, height: int, label: str, *children: object) -> Markup:
    """A part of a picture. It keeps its size and has no background, so that it joins its neighbours."""
    size = {"width": width, "height": height}
    return _image(label, children, "max-width:none", size, viewBox=f"0 0 {width} {height}", **size)


def svg(width: int, height: int, label: str, *children: object) -> Markup:
    """A small picture, which shrinks to fit a narrow page."""
    size, style = {"width": width, "height": height}, "max-width:100%;height:auto"
    return _image(label, children, style, size, class_="paper", viewBox=f"0 0 {width} {height}", **size)


def elastic_svg(width: int, height: int, label: str, *children: object) -> Markup:
    """A picture whose horizontal lengths are percentages. On a narrow page its type keeps its size."""
    size, style = {"width": width, "height": height}, f"max-width:100%;height:{height}px"
    return _image(label, children, style, size, class_="paper")


def note(*body: object) -> Markup:
    return tag("div", *body, style="opacity:.75;font-size:12px")


def plain_lines(lines: Iterable[str]) -> Markup:
    return tag("pre", "\n".join(lines), style="margin:0;font-size:12px;white-space:pre")


def card(title: object, summary: object, *body: object) -> Markup:
    heading = tag(
        "div",
        tag("b", title),
        tag("span", summary, style="opacity:.75;margin-left:.7em"),
        style="margin-bottom:.4em",
    )
    # The class keeps MathJax from typesetting a handle that has dollars in it.
    return tag(
        "div",
        heading,
        *body,
        class_="tilery tex2jax_ignore mathjax_ignore",
        style="line-height:1.45;max-width:60em",
    )


def fold(summary: object, *body: object) -> Markup:
    return tag("details", tag("summary", summary, style="cursor:pointer"), *body, style="margin-top:.3em")


def scrolling(*body: object, height: int = 420) -> Markup:
    return tag("div", *body, style=f"max-height:{height}px;overflow:auto")


def table(heads: Sequence[str], rows: Sequence[Sequence[object]], numeric: Iterable[int] = ()) -> Markup:
    right = set(numeric)
    sticky = ";position:sticky;top:0;background:var(--jp-layout-color0,Canvas)"

    def line(kind: str, cells: Sequence[object], style: str | None = None) -> Markup:
        styles = [
            f"text-align:{'right' if n in right else 'left'};padding:1px 8px;white-space:nowrap"
            + (sticky if kind == "th" else "")
            for n in range(len(cells))
        ]
        tags = (tag(kind, cell, style=own) for cell, own in zip(cells, styles, strict=True))
        return tag("tr", *tags, style=style)

    lines = []
    for number, row in enumerate(rows[:MOST_ROWS]):
        if heads and number and number % ROWS_PER_HEADER == 0:
            lines.append(line("th", heads, ONLY_IF_UNTRUSTED))
        lines.append(line("td", row))
    body = tag("tbody", *lines)
    head = tag("thead", line("th", heads)) if heads else ""
    first = tag(
        "table", head, body, style="margin:0;border-collapse:collapse;table-layout:auto;font-size:12px"
    )
    rest = [["" if isinstance(cell, Markup) else str(cell) for cell in row] for row in rows[MOST_ROWS:]]
    if not rest:
        return first
    listing = plain_lines(aligned_lines([heads, *rest] if heads else rest))
    return joined([first, fold(f"{len(rest)} more", listing)])


def bar(share: float, colour: str = BLUE, width: int = 90) -> Markup:
    size = f"width:{max(min(share, 1), 0) * width:.0f}px;height:9px;min-width:1px"
    return tag("span", style=f"display:inline-block;{size};background:{colour};border-radius:2px")


def swatch(colour: str, label: object) -> Markup:
    return tag(
        "span",
        bar(1, colour, 9),
        " ",
        label,
        style="margin-right:1.2em;white-space:nowrap;display:inline-block;font-size:12px",
    )


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f}"
