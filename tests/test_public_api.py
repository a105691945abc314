"""Public names, signatures, flags and stored ops are promises. Run this file to add new ones to the list."""

import ast
import dataclasses
import enum
import inspect
import re
from pathlib import Path

import tilery as ty
from tilery import checking, comparing, fitting, zoo
from tilery.cli import entry
from tilery.dsl.filters.losses import LossNode
from tilery.dsl.filters.norms.batch import BatchNormFilter
from tilery.dsl.nodes import ParameterNode
from tilery.dsl.saving.attributes import stored_classes
from tilery.dsl.stored import ADDED_LATER
from tilery.quantizing.report import LayerReport, QuantizedGraph
from tilery.runtime.inspection.profile import StepProfile
from tilery.runtime.memory.plan import Buffer, ExportCost, Peak
from tilery.runtime.tuning.report import KernelReport

PINNED = Path(__file__).with_name("public_api.txt")
MANUAL = "".join(path.read_text("utf-8") for path in (Path(__file__).parents[1] / "docs").glob("*.md"))
WORDS_IN_CODE = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", MANUAL, re.DOTALL))))
MADE_BY_USERS = (ty.Graph, ty.Optimizer, ty.SessionConfig, ty.Workspace, ty.WorkspaceManager, ty.GammaAndBeta)
RETURNED = (
    *(ParameterNode, LossNode, BatchNormFilter, Buffer, Peak, ExportCost, StepProfile, KernelReport),
    *(checking.CheckReport, checking.Comparison, fitting.Losses, LayerReport, QuantizedGraph),
    *(comparing.SessionComparison, comparing.ComparedSession),
)
"""Programs never name these, but they use their members."""


def members(kind):
    """Those that the manual uses."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tilery")]
    names = {name for base in ours for name in vars(base)}
    names |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for base in ours:  # those of an instance are known by the docstring that lists them
        names |= set(
            re.findall(r"^ +(\w+): ", (base.__doc__ or "").partition("Attributes:")[2], re.MULTILINE)
        )
    return {
        name: getattr(kind, name, None) for name in sorted(names & WORDS_IN_CODE) if not name.startswith("_")
    }


def public():
    for prefix, module in (("ty", ty), ("zoo", zoo)):
        for name in sorted(module.__all__):
            yield f"{prefix}.{name}", (thing := getattr(module, name))
            if inspect.isclass(thing):
                yield from ((f"{prefix}.{name}.{member}", value) for member, value in members(thing).items())
    for kind in RETURNED:
        yield from ((f"{kind.__name__}.{member}", value) for member, value in members(kind).items())


def flags():
    for name, command in entry.parsers()[1].items():
        for action in command._actions:
            yield from (f"tilery {name} {flag}" for flag in action.option_strings if action.dest != "help")


def stored():
    """Graph files hold these names and fields, and tuning records a hash of them.

    A field that they leave out at its default has a line of its own, since it changes no older file.
    """
    for name, kind in sorted(stored_classes().items()):
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        later = {field.name: field.default for field in fields if field.metadata == ADDED_LATER}
        yield f"stored {name}{signature(kind, later)}"
        yield from (f"stored {name}.{field}, unless {default!r}" for field, default in later.items())


def signature(function, without=()):
    plain = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in plain if p.name not in ("self", *without)]))


def described(name, thing):
    if isinstance(thing, enum.IntEnum):
        return f"{name} = {thing.value}"
    if (
        inspect.isfunction(thing)
        or inspect.ismethod(thing)
        or (inspect.isclass(thing) and issubclass(thing, MADE_BY_USERS))
    ):
        return name + signature(thing)
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return f"{name}: {', '.join(base.__name__ for base in thing.__bases__)}"
    return name


def listing():
    return [*(described(*item) for item in public()), *flags(), *stored()]


def extends(new, old):
    """Whether a signature only adds parameters with defaults, and so takes every call that the old took."""
    if new.partition("(")[0] != old.partition("(")[0] or "(" not in old or old.startswith("stored"):
        return False
    ours, theirs = (ast.parse(f"def f({line.partition('(')[2]}: pass").body[0].args for line in (new, old))

    def parameters(arguments):
        defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
        pairs = zip(
            [*arguments.args, *arguments.kwonlyargs], [*defaults, *arguments.kw_defaults], strict=True
        )
        return {parameter.arg: default and ast.unparse(default) for parameter, default in pairs}

    before, after = parameters(theirs), parameters(ours)
    keeps_order = [p.arg for p in ours.args[: len(theirs.args)]] == [p.arg for p in theirs.args]
    return keeps_order and before.items() <= after.items() and all(after[p] for p in after.keys() - before)


def test_names_and_signatures_are_as_promised():
    pinned, found = set(PINNED.read_text("utf-8").splitlines()), set(listing())
    assert not [old for old in pinned - found if not any(extends(new, old) for new in found)], (
        "released programs and files may use these"
    )
    assert not found - pinned, "if these are meant to be public, run: python tests/test_public_api.py"


def test_every_public_name_has_a_docstring():
    def is_documented(thing):
        text = inspect.getdoc(thing) or ""
        return text and not text.startswith(f"{getattr(thing, '__name__', '')}(")  # a dataclass makes one up

    things = [(name, t) for name, t in public() if callable(t) or isinstance(t, property)]
    assert [name for name, thing in things if not is_documented(thing)] == []


def test_the_manual_names_only_what_exists():
    assert set(re.findall(r"\bty\.\w+(?:\.\w+)?", MANUAL)) - {name for name, _ in public()} == set()


if __name__ == "__main__":
    lines = dict.fromkeys([*PINNED.read_text("utf-8").splitlines(), *listing()])
    PINNED.write_text("\n".join(lines) + "\n", "utf-8")
