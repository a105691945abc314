"""Highlighted source code."""

import itertools
import re

from pygments import lexers, token

from tilery.views.markup import BLUE, GREEN, ORANGE, PINK, TINT, Markup, joined, note, tag

MOST_COLOURED = 60_000
"""Characters. The rest of a listing is plain, which is quicker to make and to show."""
_MULTIPLY = re.compile(r"^\s*(v?fn?madd|v?p?mul|v?pmadd|vpdp|vdp|tdp|fml[as]|fmul|[su]dot|bf|[su]mmla)")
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
    code = code.expandtabs()
    end = code.find("\n", MOST_COLOURED) + 1 or len(code)
    tokens, rest = lexers.get_lexer_by_name(language).get_tokens(code[:end]), code[end:]
    parts: list[object] = []
    for colour, run in itertools.groupby(
        tokens, lambda t: next((c for kind, c in _COLOURS.items() if t[0] in kind), None)
    ):
        content = "".join(value for _, value in run)
        parts.append(tag("span", content, style=f"color:{colour}") if colour else content)
    style = f"max-height:{height}px;overflow:auto;white-space:pre;margin:0;padding:6px 8px;"
    style += f"font-size:11.5px;line-height:1.35;background:{TINT}"
    return tag("pre", *parts, rest, style=style)


def inner_loop(assembly: str) -> str:
    """Of the loops that hold no other, the one richest in multiplications. Empty if there is none."""
    lines, labels, loops, last_end = assembly.splitlines(), dict[str, int](), list[list[str]](), -1
    for number, line in enumerate(lines):
        words = line.split()
        if len(words) == 1 and line.endswith(":"):
            labels[line[:-1]] = number
        elif words and words[0].startswith(("j", "b", "cb", "tb")) and labels.get(words[-1], -1) > last_end:
            loops.append(lines[labels[words[-1]] : number + 1])
            last_end = number

    def weight(loop: list[str]) -> float:
        return sum(bool(_MULTIPLY.match(line)) for line in loop) ** 2 / len(loop)

    return "\n".join(max(loops, key=weight, default=[]))


def listing(code: str, language: str) -> Markup:
    """All of it. Assembly has its inner loop first."""
    whole = highlighted(code, language)
    if language != "gas" or not (loop := inner_loop(code)):
        return whole
    return joined([note("The inner loop"), highlighted(loop, language, 240), note("The whole kernel"), whole])
