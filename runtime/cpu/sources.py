"""The C text of an export: the model's tables, and the header for its users."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tilery.dsl import formats
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Size
from tilery.runtime.building.layout import Address, ExportLayout
from tilery.runtime.cpu.shape_rules import Rule, c_string, node_rules, size_functions
from tilery.runtime.exported import payload
from tilery.runtime.planning.executable import ArgumentKind, Count, OpenSize, Place
from tilery.runtime.system import toolchain
from tilery.schedules.cpu.features import PROBES

FOLDER = toolchain.CORE / "export"


def _interface() -> str:
    return (FOLDER / "interface.h").read_text()


def public_functions() -> list[str]:
    """Without their prefix."""
    return re.findall(r"\btilery_(\w+)\(", _interface())


def header(prefix: str, manifest: Mapping[str, Any]) -> str:
    text = _interface().replace("tilery_", f"{prefix}_").replace("TILERY_", f"{prefix.upper()}_")
    lines, ports = [], [*manifest["inputs"], *manifest["outputs"]]
    for kind in ("input", "output"):
        for number, port in enumerate(manifest[f"{kind}s"]):
            # No handle can end the comment, open another, or make a trigraph.
            name = re.sub(r"[*?]", lambda match: f"\\u{ord(match[0]):04x}", json.dumps(port["name"]))
            most = f", at most {port['max_shape']}" if port.get("open_axes") else ""
            lines.append(f"/* {kind} {number}: {name}, {port['dtype']} {port['shape']}{most} */")
    counts = {"INPUTS": len(manifest["inputs"]), "OUTPUTS": len(manifest["outputs"])}
    counts["MAX_RANK"] = max(1, *(len(port["shape"]) for port in ports))
    lines += [f"#define {prefix.upper()}_{name} {count}" for name, count in counts.items()]
    return text.replace("/* PORTS */", "\n".join(lines))


def _array(kind: str, name: str, rows: Iterable[Sequence[object]]) -> str:
    """With a last row of zeros, since C has no empty arrays."""
    body = "".join(f"  {{{', '.join(map(str, row))}}},\n" for row in [*rows, [0]])
    return f"static const {kind} {name}[] = {{\n{body}}};"


def _rules(layout: ExportLayout) -> list[Rule]:
    shapes = {handle: layout.inputs[handle].storage.shape for handle in layout.snapshot.inputs}
    rules = list(node_rules(layout.snapshot, shapes))
    for a, b in sorted(layout.program.assumptions, key=str):
        rules.append(Rule(a - b, f"the kernels need {a} to equal {b}"))
    # Smaller inputs need not make every buffer smaller.
    for name, size in layout.planned_sizes():
        excess = dims.maximum(dims.largest(size) - dims.evaluate(size, layout.limits), 0)
        rules.append(Rule(excess, f"{name!r} would be larger than it is at max_shapes"))
    return rules


def _address(layout: ExportLayout, argument: Place | OpenSize | Count) -> Address:
    if isinstance(argument, Count):
        base, start = layout.addresses[argument.buffer]
        return f"-({base})", start
    if isinstance(argument, OpenSize):  # the sizes of the ports follow their addresses
        sizes = [size for slot in layout.inputs.values() for size in slot.storage.shape]
        return f"BASE_PORTS + {len(layout.ports) + sizes.index(dims.Dim.of(argument.symbol))}", 0
    if argument.buffer is None:
        return "BASE_ZERO", 0
    base, start = layout.addresses[argument.buffer]
    # The threads' scratch moves if a session has more threads than were planned for.
    return (
        "BASE_WORKER_SCRATCH" if argument.kind is ArgumentKind.WORKER_SCRATCH else base,
        start + argument.offset,
    )


def model(
    layout: ExportLayout, symbols: Sequence[str], first: Mapping[dims.Symbol, int], weights_at: int
) -> str:
    """The definition of `model`. `symbols` names each step's kernel, and `first` gives the first sizes."""
    program = layout.program
    machine = layout.program.machine
    inputs = len(layout.snapshot.inputs)
    steps, arguments = [], list[Address]()
    for symbol, (own, control) in zip(symbols, layout.executable.table(), strict=True):
        steps.append((symbol, len(arguments), len(own), *control))
        arguments += (_address(layout, argument) for argument in own)
    ports, sizes = [], list[Size]()
    for storage in (slot.storage for slot in layout.ports):
        ports.append((len(sizes), len(storage.shape), formats.array_dtype(storage.encoding).itemsize))
        sizes += storage.shape
    indices = []
    for check in layout.index_checks:
        kind = f"INDEX_{layout.inputs[check.handle].storage.encoding.upper()}"
        refusal = f"input {check.handle!r} holds an index that is out of range for gather {check.reader!r}"
        indices.append((list(layout.inputs).index(check.handle), len(sizes), kind, c_string(refusal)))
        sizes += [check.low, check.high, *(size for run in check.box for size in run)]
    given = {handle: layout.inputs[handle].storage.shape for handle in layout.snapshot.inputs}
    following = [*sizes[sum(map(len, given.values())) :], program.flops]
    variables = [
        (c_string(handle), offset, dims.volume(layout.snapshot.array_shapes[handle]))
        for handle, offset in layout.variable_offsets.items()
    ]
    probes = {name: PROBES[machine.architecture][name] for name in sorted(machine.features())}
    fields = {
        **{
            name: name
            for name in (
                "steps",
                "arguments",
                "ports",
                "first_sizes",
                "measure",
                "settle",
                "refusals",
                "variables",
                "indices",
                "features",
            )
        },
        "step_count": len(steps),
        "argument_count": len(arguments),
        "inputs": inputs,
        "labels": len(layout.inputs) - inputs,
        "outputs": len(layout.outputs),
        "size_count": len(sizes),
        "arena_bytes": layout.plan.total_bytes,
        "planned_threads": machine.threads,
        "worker_scratch_bytes": layout.worker_scratch_bytes,
        "manifest": f"model_payload + {payload.MANIFEST_OFFSET}",
        "weights": f"model_payload + {weights_at}",
        "first_variables": f"model_payload + {weights_at + layout.weights.size}",
        "variable_count": len(variables),
        "variable_bytes": layout.variables.size,
    }
    first_sizes = ", ".join(str(dims.evaluate(size, first)) for size in [*sizes, program.flops])
    refusals = "".join(
        f"{c_string(step.control.refusal)}, " for step in program.steps if program.follows_data
    )
    counts = {symbol: layout.address(slot)[1] for symbol, slot in program.counts.items()}
    parts = [
        '#include "model.h"',
        "extern const char model_payload[];",
        *(f"extern __typeof__(*(tilery_kernel)0) {symbol};" for symbol in dict.fromkeys(symbols)),
        _array("tilery_step", "steps", steps),
        _array("tilery_argument", "arguments", arguments),
        _array("model_port", "ports", ports),
        _array("model_indices", "indices", indices),
        _array("model_array", "variables", variables),
        _array(
            "model_feature",
            "features",
            [(c_string(n), *p[:4], c_string(p.sysctl)) for n, p in probes.items()],
        ),
        f"static const int64_t first_sizes[] = {{{first_sizes}}};",
        f"static const char *const refusals[] = {{{refusals}0}};",
        size_functions(given, layout.limits, _rules(layout), following, counts),
        "const model_description model = {",
        *(f"  .{name} = {value}," for name, value in fields.items()),
        "};\n",
    ]
    return "\n".join(parts)


def payload_assembly(system: str, file: str) -> str:
    """Defines `model_payload` as the bytes of a file."""
    if system == "macos":
        opening, symbol = ".const\n.private_extern _model_payload", "_model_payload"
    else:
        opening = '.section .note.GNU-stack,"",%progbits\n.section .rodata\n.hidden model_payload'
        symbol = "model_payload"
    return f'{opening}\n.globl {symbol}\n.balign {payload.PAGE}\n{symbol}:\n.incbin "{file}"\n'
