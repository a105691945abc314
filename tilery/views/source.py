"""Highlighted source code."""

import itertools
import re

from pygments import lexers, token

from tilery.views.markup import BLUE, GREEN, ORANGE, PINK, TINT, Markup, tag

MOST_LINES, LONGEST_LINE = 400, 400
_COLOURS = {
    token.Comment: "gray",
    token.Keyword: PINK,
    token.String: GREEN,
    token.Number: ORANGE,
    token.Name.Function: BLUE,
    token.Name.Builtin: BLUE,
}
"""Each reads on white and on black."""


def highlighted(code: str, language: str, height: int = 380) -> Markup:
    code = re.sub(r"\bT\.int64\((-?\d+)\)", r"\1", code)  # every index in TIR has that type
    lines = [line if len(line) <= LONGEST_LINE else line[:LONGEST_LINE] + " …" for line in code.splitlines()]
    tokens = lexers.get_lexer_by_name(language).get_tokens("\n".join(lines[:MOST_LINES]))
    parts: list[object] = []
    for colour, run in itertools.groupby(
        tokens, lambda t: next((c for kind, c in _COLOURS.items() if t[0] in kind), None)
    ):
        content = "".join(value for _, value in run)
        parts.append(tag("span", content, style=f"color:{colour}") if colour else content)
    rest = f"… and {len(lines) - MOST_LINES} more lines" if len(lines) > MOST_LINES else ""
    style = f"max-height:{height}px;overflow:auto;white-space:pre;margin:0;padding:6px 8px;"
    style += f"font-size:11.5px;line-height:1.35;background:{TINT}"
    return tag("pre", *parts, rest, style=style)
