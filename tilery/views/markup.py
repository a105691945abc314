"""Pieces of HTML and SVG. They use the page's own text colour and tints of it, so they suit any theme."""

import html
from collections.abc import Iterable, Sequence

from tilery.dsl.workspaces import ArrayType

BLUE, ORANGE, GREEN, PINK = "#3b82c4", "#e08a1e", "#2fa17a", "#c46fa6"
SKY, RED, GOLD = "#56b4e9", "#d9483b", "#b3a125"
FAINT, TINT = "rgba(128,128,128,.35)", "rgba(128,128,128,.1)"
ARRAY_COLOURS = {
    ArrayType.INPUT: GREEN,
    ArrayType.ACTIVATIONS: BLUE,
    ArrayType.ACTIVATION_GRAD: PINK,
    ArrayType.FF_WORKING_MEM: ORANGE,
    ArrayType.BP_WORKING_MEM: GOLD,
    ArrayType.FF_CACHE: SKY,
    ArrayType.UPDATER_WORKING_MEM: "#8b7bd8",
}
MOST_ROWS = 300
"""Of a table, so that a view of any network stays small."""


class Markup(str):
    """Text that is safe to embed. Any other is escaped."""


def text(content: object) -> Markup:
    if isinstance(content, Markup):
        return content
    # A control character or a lone surrogate would spoil the SVG, or its message.
    return Markup(html.escape("".join(c if c.isprintable() or c == "\n" else "�" for c in str(content))))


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


def svg(width: float, height: float, label: str, *children: object) -> Markup:
    return tag(
        "svg",
        *children,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width:.0f} {height:.0f}",
        width=round(width),
        role="img",
        aria_label=label,
        fill="currentColor",
        font_size=12,
        style="max-width:100%;height:auto;display:block",
    )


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

    def line(kind: str, cells: Sequence[object]) -> Markup:
        styles = [
            f"text-align:{'right' if n in right else 'left'};padding:1px 8px;white-space:nowrap"
            for n in range(len(cells))
        ]
        return tag("tr", *(tag(kind, cell, style=style) for cell, style in zip(cells, styles, strict=True)))

    rest = line("td", [f"and {len(rows) - MOST_ROWS} more"]) if len(rows) > MOST_ROWS else ""
    body = tag("tbody", *(line("td", row) for row in rows[:MOST_ROWS]), rest)
    head = tag("thead", line("th", heads)) if heads else ""
    return tag(
        "table", head, body, style="margin:0;border-collapse:collapse;table-layout:auto;font-size:12px"
    )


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
