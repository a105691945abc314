"""The arguments that several subcommands share, and how they are typed."""

import argparse
import contextlib
import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from tilery.dsl.errors import ArgumentError, UnknownNameError
from tilery.dsl.modes import SessionMode, checked_mode
from tilery.runtime import backends
from tilery.runtime.config import DEFAULT_KEY, PRECISIONS

Shape: TypeAlias = tuple[int, ...]
Value = TypeVar("Value")

PIXELS = ("0-1", "0-255", "imagenet")


def add_model(parser: argparse.ArgumentParser, kinds: str) -> None:
    parser.add_argument("model", metavar="MODEL", help=kinds)
    parser.set_defaults(pretrained=False, weights=None)
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=shape,
        metavar="[HANDLE=]SHAPE",
        help="an input's shape, as 1x3x224x224 or 1,3,224,224; repeat it for each input",
    )


def add_weights(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--pretrained", action="store_true", help="fetch resnet18's weights from Hugging Face")
    group.add_argument(
        "--weights", type=Path, metavar="FILE", help="a PyTorch state dict as safetensors, for a zoo network"
    )


def add_session(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mode",
        action="extend",
        default=[],
        type=modes,
        help="session modes in any case, such as release,input_user",
    )
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=PRECISIONS,
        default="float32",
        help="strict makes each output a plain sum of its inputs, and 16bit is fastest; default: %(default)s",
    )
    add_threads(parser)
    parser.add_argument(
        "--records", type=Path, metavar="FILE", help="tuning records; default: those in the cache folder"
    )


def add_limit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--memory-limit",
        type=nbytes,
        metavar="SIZE",
        help="tile or recompute layers so that the plan takes at most this, as in 200MiB or 1.5GB",
    )


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=count, metavar="N", help="default: the cores that it may use")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target", type=str.lower, choices=backends.targets(), default="llvm", help="default: this CPU"
    )
    parser.add_argument("--tracker", metavar="HOST:PORT", help="use the servers of this RPC tracker")
    parser.add_argument("--key", default=DEFAULT_KEY, help="which of its servers; default: %(default)s")


def device_of(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("target", "tracker", "key")}


def add_inputs(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("inputs", nargs="*", default=[], metavar="[HANDLE=]FILE", help=text)
    add_pixels(parser)


def add_pixels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pixels",
        choices=PIXELS,
        type=str.lower,
        help="the values that the model has for pixels; imagenet normalizes inputs; "
        "default: 0-1, or imagenet for a classifier of the zoo",
    )


def shape(text: str) -> tuple[str | None, Shape]:
    handle, equals, sizes = text.rpartition("=")  # a handle may hold "=" itself
    parts = re.split("[xX×,]", sizes.strip("()[] ").removesuffix(","))
    if not all(re.fullmatch(r"\s*[0-9]{1,18}\s*", part) for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 1x3x224x224 or x=1,3,224,224")
    return handle if equals else None, tuple(map(int, parts))


def modes(text: str) -> list[SessionMode]:
    names = [name.strip().replace("-", "_") for name in text.split(",")]
    try:
        return [checked_mode(int(name) if name.isdecimal() else name) for name in names]
    except ArgumentError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of at least 0")
    return value


def nbytes(text: str) -> int:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?)b|b)?", text.strip().lower())
    if found is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 200MiB, 1.5GB or 65536")
    power = "kmgt".index(found[2]) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def seconds(text: str) -> float:
    with contextlib.suppress(argparse.ArgumentTypeError):
        if value := number(text):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def named_file(text: str, handles: Collection[str]) -> tuple[str | None, Path]:
    """Both sides of HANDLE=FILE may hold "=", so the known handles and the disk decide where it splits."""
    if matches := [handle for handle in handles if text.startswith(f"{handle}=")]:
        handle = max(matches, key=len)
        return handle, Path(text[len(handle) + 1 :]).expanduser()
    name, equals, rest = text.partition("=")
    if equals and "/" not in name and not Path(text).exists():
        return name, Path(rest)
    return None, Path(text)


def by_handle(
    given: Sequence[tuple[str | None, Value]], handles: Collection[str], role: str, what: str
) -> dict[str, Value]:
    """Values that name no handle go, in order, to the handles that no other names."""
    found: dict[str, Value] = {}
    for handle, value in given:
        if handle is not None:
            if handle not in handles:
                raise UnknownNameError.among(role, handle, handles)
            if handle in found:
                raise ArgumentError(f"{role} {handle!r} is given more than one {what}")
            found[handle] = value
    if len(given) > len(handles):
        raise ArgumentError(f"got {len(given)} {what}s, and the model has {len(handles)} {role}(s)")
    unnamed = [value for handle, value in given if handle is None]
    found.update(zip([handle for handle in handles if handle not in found], unnamed, strict=False))
    return {handle: found[handle] for handle in handles if handle in found}
