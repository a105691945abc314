"""The tables in docs/filters.md come from the code. Run this file to write them again."""

import inspect
from collections import defaultdict
from pathlib import Path

from tilery.dsl import filters
from tilery.dsl.onnx.operators import OPERATORS

PAGE = Path(__file__).parents[3] / "docs" / "filters.md"
MARKER = "<!-- Everything below is written by `python tests/dsl/filters/test_filter_docs.py`. -->\n"
FAMILY_OF = {"scaling": "resizing", "defining": "custom"}
"""Modules whose functions make the ops of another."""


def call(function):
    parts = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "name" and parameter.kind is parameter.KEYWORD_ONLY:
            continue
        if parameter.kind is parameter.VAR_POSITIONAL:
            parts.append(f"*{parameter.name}")
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        default = (
            f"{parameter.default:g}" if isinstance(parameter.default, float) else repr(parameter.default)
        )
        parts.append(parameter.name + ("" if parameter.default is parameter.empty else f"={default}"))
    return f"`{function.__name__}({', '.join(parts)})`"


def tables():
    families = defaultdict(list)
    for function in (getattr(filters, name) for name in filters.__all__):
        if inspect.isfunction(function):
            module = function.__module__.split(".")[3]
            families[FAMILY_OF.get(module, module)].append(function)
    lines = []
    for family, functions in sorted(families.items()):
        lines += ["", f"## {family.replace('_', ' ').capitalize()}", "", "| Function | Result |", "|---|---|"]
        lines += [f"| {call(function)} | {function.__doc__.splitlines()[0]} |" for function in functions]
    lines += ["", "## ONNX operators", "", "| Operator | Functions |", "|---|---|"]
    for name, operator in sorted(OPERATORS.items()):
        functions = ", ".join(f"`{function}`" for function in operator.filters.split())
        lines.append(f"| {name} | {functions or 'none: the importer works it out'} |")
    return "\n".join(lines) + "\n"


def test_the_tables_are_current():
    assert PAGE.read_text("utf-8").partition(MARKER)[2] == tables(), (
        "run: python tests/dsl/filters/test_filter_docs.py"
    )


def test_each_operator_names_functions_that_exist():
    assert {name for operator in OPERATORS.values() for name in operator.filters.split()} <= {
        *filters.__all__
    }


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(MARKER)[0] + MARKER + tables(), "utf-8")
