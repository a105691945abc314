"""A graph's shape rules as the C functions that an export calls at each resize, and after each run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilery.dsl.snapshot import Snapshot
from tilery.dsl.symbolic import dims, float_sizes
from tilery.dsl.symbolic.dims import Atom, Maximum, Quotient, Rounded, Shape, Size, Symbol


@dataclass(frozen=True)
class Rule:
    """A size that must be zero, and what to say if it is not."""

    excess: Size
    refusal: str


def c_string(text: str) -> str:
    """A literal in which nothing but letters, digits and spaces stands for itself."""
    raw = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if bytes([b]).isalnum() or b == 32 else f"\\{b:03o}" for b in raw) + '"'


def node_rules(snapshot: Snapshot, shapes: Mapping[str, Shape]) -> Iterator[Rule]:
    """What each node's shape rule takes for granted about the open sizes in the input `shapes`."""
    sizes, inferred = snapshot.bind(shapes), snapshot.infer(shapes)
    for record in snapshot.needed(shapes):
        if record.op is not None:
            with dims.assumptions() as pairs:
                record.op.with_sizes(sizes.get).shape(*(inferred[source] for source in record.sources))
            for a, b in sorted((pair for pair in pairs if not dims.counted_in(pair)), key=str):
                yield Rule(a - b, f"{record.op.kind} {record.handle!r} does not fit these shapes")


def size_functions(
    inputs: Mapping[str, Shape],
    limits: Mapping[Symbol, int],
    rules: Sequence[Rule],
    results: Sequence[Size],
    counts: Mapping[dims.Counted, int],
) -> str:
    """`measure` checks the inputs' sizes, which come first in its array, and writes `results` after them.

    `settle` writes those that depend on data, but the last, given each count's offset in the arena.
    """
    writer, place = _Writer(), 0
    for handle, shape in inputs.items():
        for axis, size in enumerate(shape):
            given, problem = f"sizes[{place}]", f"axis {axis} of input {handle!r} must be"
            if isinstance(size, int):
                writer.refuse(f"{given} != {size}", f"{problem} {size}, as it was when exported")
            else:
                symbol = next(symbol for symbol in limits if dims.Dim.of(symbol) == size)
                writer.names[symbol], most = given, limits[symbol]
                writer.refuse(f"{given} < 0 || {given} > {most}", f"{problem} at most {most}, by max_shapes")
            place += 1
    checked: set[Size] = {0}
    for rule in rules:
        if rule.excess not in checked:
            checked.add(rule.excess)
            writer.refuse(writer.value(rule.excess), rule.refusal)
    for place, size in enumerate(results, place):  # noqa: B020
        writer.lines.append(f"sizes[{place}] = {writer.value(dims.largest(size))};")
    settling = _Writer()
    settling.names = {atom: name for atom, name in writer.names.items() if isinstance(atom, Symbol)}
    settling.names |= {symbol: f"(*(const int64_t *)(arena + {at}))" for symbol, at in counts.items()}
    for number, size in enumerate(results[:-1], sum(map(len, inputs.values()))):
        if dims.counted_in([size]):
            settling.lines.append(f"sizes[{number}] = {settling.value(size)};")
    is_rounded = any(isinstance(atom, Rounded) for atom in (*writer.names, *settling.names))
    return (
        f"{float_sizes.C_FUNCTION if is_rounded else ''}"
        f"static const char *measure(int64_t *sizes) {{\n{writer.body()}  return 0;\n}}\n"
        f"static void settle(int64_t *sizes, const char *arena) {{\n{settling.body()}}}"
    )


class _Writer:
    """Writes statements, with each atom computed once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Atom, str] = {}

    def body(self) -> str:
        return "".join(f"  {line}\n" for line in self.lines)

    def refuse(self, condition: str, refusal: str) -> None:
        self.lines.append(f"if ({condition}) return {c_string(refusal)};")

    def value(self, size: Size) -> str:
        terms = [((), size)] if isinstance(size, int) else size.terms
        return " + ".join(" * ".join([f"{factor}LL", *map(self._atom, atoms)]) for atoms, factor in terms)

    def _atom(self, atom: Atom) -> str:
        if atom not in self.names:
            assert not isinstance(atom, Symbol)
            function = {Quotient: "quotient", Maximum: "maximum", Rounded: "rounded"}[type(atom)]
            flag = f", {-1 if atom.divides is None else atom.divides:d}" if isinstance(atom, Rounded) else ""
            call = f"{function}({self.value(atom.a)}, {self.value(atom.b)}{flag})"
            self.names[atom] = f"n{len(self.names)}"
            self.lines.append(f"int64_t {self.names[atom]} = {call};")
        return self.names[atom]
