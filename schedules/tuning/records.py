"""Tuning records: JSON Lines that are only ever appended to, so that they merge and survive a kill."""

import codecs
import collections
import contextlib
import dataclasses
import fcntl
import functools
import json
import math
import os
import stat
import time
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilery.dsl.errors import FileError
from tilery.dsl.limits import MAX_HEADER_BYTES, require_at_most
from tilery.dsl.snapshot import Snapshot
from tilery.dsl.symbolic import dims
from tilery.schedules.common.knobs import TEMPLATE_VERSION, Choice
from tilery.schedules.definition import Definition
from tilery.schedules.tuning import version_1
from tilery.schedules.tuning.choices import VERSION_1, Choices
from tilery.schedules.tuning.fusions import Site
from tilery.schedules.tuning.keys import network_of
from tilery.schedules.tuning.keys import workload_of as workload_of

if TYPE_CHECKING:
    from tilery.schedules.machine import Machine

FORMAT_VERSION = 2
WHOLE_RUN = "whole run"
"""The family of a record whose one size is the nanoseconds that a network took."""
FUSION = "fusion"
"""The family of a record that says whether the neighbours at a site share a kernel, or a layout."""
TRIAL = "trial of "
"""What the family of a record starts with if it is only for the cost model, and may well have lost."""


@dataclass(frozen=True)
class Record:
    """A choice of knobs that was found to be faster.

    Attributes:
        workload: A hash of the kernel's definition.
        templates: The `TEMPLATE_VERSION` that gives the knobs their meaning.
        family: The kind of the kernel's heavy op. With `sizes`, it finds similar kernels.
        confirmed: Whether the whole network was faster with it. Sessions use no others.
        time: When it was measured, in seconds since 1970. The latest record of a workload wins.
        version: The format, which decides how `workload` was hashed.
    """

    workload: str
    target: str
    threads: int
    templates: int
    family: str
    sizes: tuple[int, ...]
    choice: Choice
    speedup: float
    confirmed: bool
    time: float
    version: int = FORMAT_VERSION

    @staticmethod
    def of(
        definition: Definition, machine: "Machine", choice: Choice, cost: float, confirmed: bool
    ) -> "Record":
        """`cost` is the kernel's time over what it was."""
        key = workload_of(definition), target_of(machine), machine.threads, TEMPLATE_VERSION
        return Record(*key, *likeness(definition), choice, round(1 / cost, 3), confirmed, time.time())

    @property
    def key(self) -> str:
        return VERSION_1 + self.workload if self.version == 1 else self.workload

    def line(self) -> str:
        return json.dumps({"version": self.version, **vars(self), "choice": dict(self.choice)}) + "\n"


def target_of(machine: "Machine") -> str:
    """The CPU without its operating system, so that records made for a board also serve on it."""
    target = json.loads(machine.target)
    return " ".join([machine.architecture, target.get("mcpu", "generic"), *sorted(target.get("mattr", ()))])


def likeness(definition: Definition) -> tuple[str, tuple[int, ...]]:
    stage = definition.anchor or definition.stages[-1]
    shapes = (stage.shape, *map(definition.shape_at, stage.sources[:2]))
    return stage.op.kind, tuple(dims.typical(size) for shape in shapes for size in shape)


class _Newer(Exception):
    """A later Tilery wrote the line."""


def _parse(line: bytes) -> Record:
    fields: Any = json.loads(line)
    if not isinstance(fields, dict) or type(fields.get("version")) is not int or fields["version"] < 1:
        raise ValueError("it has no format version")
    if fields["version"] > FORMAT_VERSION:
        raise _Newer(f"has format version {fields['version']}, and this Tilery reads up to {FORMAT_VERSION}")
    kinds = dict.fromkeys(("workload", "target", "family"), str) | dict.fromkeys(
        ("threads", "templates"), int
    )
    for name, kind in {**kinds, "sizes": list, "choice": dict, "confirmed": bool}.items():
        if type(fields.get(name)) is not kind:
            raise ValueError(f"its {name!r} is no {kind.__name__}")
    for name in ("speedup", "time"):
        if type(fields.get(name)) not in (int, float) or not math.isfinite(fields[name]):
            raise ValueError(f"its {name!r} is no number")
    if any(type(size) is not int or size < 0 for size in fields["sizes"]):
        raise ValueError("its sizes are not all counts")
    if any(type(value) not in (int, str) for value in fields["choice"].values()):
        raise ValueError("a knob is neither an integer nor text")
    fields |= {"sizes": tuple(fields["sizes"]), "choice": tuple(sorted(fields["choice"].items()))}
    return Record(*(fields[field.name] for field in dataclasses.fields(Record)))


def read(path: Path) -> tuple[Record, ...]:
    """A file's records. Damaged lines are skipped, with one warning, and a newer format is refused."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe or a device might never end
            raise OSError(0, "it is not a plain file")
        require_at_most(status.st_size, MAX_HEADER_BYTES, f"bytes in a file of records, such as {path}")
        return _read(path, status.st_ino, status.st_size, status.st_mtime_ns)
    except (FileNotFoundError, NotADirectoryError):
        return ()
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"cannot read the tuning records {path}: {error.strerror}") from None


@functools.lru_cache(maxsize=8)
def _read(path: Path, *_identity: int) -> tuple[Record, ...]:
    with path.open("rb") as file:
        with contextlib.suppress(OSError):  # where nothing can be locked, nothing is being appended
            fcntl.flock(file, fcntl.LOCK_SH)
        content = file.read()
    if _is_utf16(content):
        content = content.decode("utf-16", "replace").encode()
    records, problems = [], []
    for number, line in enumerate(content.splitlines(), 1):
        # Files that were joined have a byte-order mark in the middle.
        if line := line.removeprefix(codecs.BOM_UTF8).strip():
            try:
                records.append(_parse(line))
            except _Newer as error:
                fix = "Upgrade Tilery, or use another file"
                raise FileError(f"line {number} of the tuning records {path} {error}. {fix}") from None
            except (json.JSONDecodeError, UnicodeDecodeError):
                problems.append(f"line {number}: it is not JSON")
            except (ValueError, OverflowError, RecursionError) as error:
                problems.append(f"line {number}: {error}")
    if problems:
        warnings.warn(f"skipped {len(problems)} of the tuning records in {path}; {problems[0]}", stacklevel=1)
    return tuple(records)


def _is_utf16(content: bytes) -> bool:
    return content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def append(path: Path, records: Iterable[Record]) -> None:
    """Add records in one write, under a lock."""
    text = "".join(record.line() for record in records).encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = os.fstat(file.fileno()).st_size
            if _is_utf16(os.pread(file.fileno(), 2, 0)):
                raise OSError(0, "it is in UTF-16; save it as UTF-8")
            # A writer that was killed may have left half a line, which must not spoil the next.
            torn = text and size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + text if torn else text)
    except OSError as error:
        raise FileError(f"cannot write the tuning records {path}: {error.strerror}") from None


def merge(sources: Iterable[Path], destination: Path) -> int:
    """Add the records that `destination` lacks, and return how many those were."""
    offered: list[Record] = []
    for source in sources:
        if not source.exists():
            raise FileError(f"there are no tuning records at {source}")
        offered += read(source)
    known = set(read(destination))
    new = [record for record in dict.fromkeys(offered) if record not in known]
    append(destination, new)
    return len(new)


def usable(records: Iterable[Record], machine: "Machine") -> list[Record]:
    """Those that are for this machine and are not stale, oldest first."""
    key = target_of(machine), machine.threads, TEMPLATE_VERSION
    return sorted((r for r in records if (r.target, r.threads, r.templates) == key), key=lambda r: r.time)


def choices(records: Iterable[Record], machine: "Machine") -> dict[str, Choice]:
    """What a session uses, by workload."""
    return {record.key: record.choice for record in usable(records, machine) if record.confirmed}


def of_run(
    snapshot: Snapshot, shapes: Mapping[str, tuple[int, ...]], machine: "Machine", seconds: float
) -> Record:
    """The time of a whole run, by which BACKEND_AUTO chooses."""
    key = network_of(snapshot, shapes), target_of(machine), machine.threads, TEMPLATE_VERSION
    return Record(*key, WHOLE_RUN, (round(seconds * 1e9),), (), 1.0, False, time.time())


def run_seconds(
    records: Iterable[Record], snapshot: Snapshot, shapes: Mapping[str, tuple[int, ...]], machine: "Machine"
) -> float | None:
    runs = {
        r.workload: r.sizes[0] / 1e9 for r in usable(records, machine) if r.family == WHOLE_RUN and r.sizes
    }
    if not runs:
        return None
    return runs.get(network_of(snapshot, shapes)) or runs.get(version_1.network_of(snapshot, shapes))


def of_flip(site: Site, machine: "Machine", cost: float) -> Record:
    key = site.key, target_of(machine), machine.threads, TEMPLATE_VERSION
    return Record(*key, FUSION, site.shape, site.flipped, round(1 / cost, 3), True, time.time())


def of_trials(definition: Definition, machine: "Machine", costs: Mapping[Choice, float]) -> list[Record]:
    """One run's trials of a kernel. They share their `time`, and their speed-ups are over one choice."""
    made = [Record.of(definition, machine, choice, cost, False) for choice, cost in costs.items()]
    return [dataclasses.replace(r, family=TRIAL + r.family, time=made[0].time) for r in made]


def trial_groups(records: Iterable[Record]) -> list[tuple[str, list[Record]]]:
    """What each call of `of_trials` made, with the kernel's family."""
    groups = collections.defaultdict[tuple[str, str, float], list[Record]](list)
    for r in records:
        if r.family.startswith(TRIAL) and r.speedup > 0:
            groups[r.family.removeprefix(TRIAL), r.workload, r.time].append(r)
    return [(key[0], group) for key, group in groups.items()]


def chooser(by_workload: Mapping[str, Choice]) -> Choices:
    return Choices(by_workload)


def similar(records: Iterable[Record], definition: Definition) -> list[Choice]:
    """The latest choice for each kernel of the same family, nearest in shape first."""
    own, (family, sizes) = workload_of(definition), likeness(definition)
    latest = {r.workload: r for r in records if r.family == family and len(r.sizes) == len(sizes)}

    def distance(record: Record) -> tuple[bool, float]:
        pairs = zip(record.sizes, sizes, strict=True)
        return record.workload != own, sum(abs(math.log(a + 1) - math.log(b + 1)) for a, b in pairs)

    return [record.choice for record in sorted(latest.values(), key=distance)]
