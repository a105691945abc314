"""Layers by their handles: as blocks that fold, and as one label for those that are drawn or run as one."""

from collections.abc import Sequence

from tilery.views.markup import Markup, fold, joined, plain_lines, tag

FEW = 12
"""So many layers are listed as they are."""
DEEPEST = 6


def chain(handles: Sequence[str]) -> str:
    """The first in full, and the others without the first one's block: "b.conv → bn → act"."""
    block = handles[0].rpartition(".")[0] if handles else ""
    others = (handle.removeprefix(f"{block}.") if block else handle for handle in handles[1:])
    return " → ".join([*handles[:1], *others])


def outline(layers: Sequence[tuple[str, str]], depth: int = 1) -> Markup:
    """Handles and their descriptions, folded at the dots and slashes. A browser's search reaches them."""
    blocks: dict[str, list[tuple[str, str]]] = {}
    for layer in layers:
        blocks.setdefault(".".join(layer[0].replace("/", ".").strip(".").split(".")[:depth]), []).append(
            layer
        )
    parts, loose = list[Markup](), list[str]()
    for name, members in blocks.items():
        if len(members) == 1 or len(layers) <= FEW or depth > DEEPEST:
            loose += map("  ".join, members)
            continue
        inner = tag("div", outline(members, depth + 1), style="margin-left:1.2em")
        parts += [*([plain_lines(loose)] if loose else []), fold(f"{name}, {len(members)} layers", inner)]
        loose = []
    return joined([*parts, plain_lines(loose) if loose else ""])
