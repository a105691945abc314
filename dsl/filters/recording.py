"""Turning the TE tensors that a user's function returns into stages, which are plain data."""

from collections.abc import Sequence
from typing import Any

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters.tracing import SCAN_TAG
from tilery.dsl.symbolic import formulas, tensors
from tilery.dsl.symbolic.formulas import Formula, Recorder
from tilery.dsl.symbolic.indices import TRUE, axes
from tilery.dsl.symbolic.lazy_tvm import te, tirx
from tilery.dsl.symbolic.stages import REDUCTIONS, Stage
from tilery.dsl.symbolic.tensors import Expr


class Recording:
    """Tensors are numbered with the inputs first. Only the state of a scan reads a later one.

    Attributes:
        tensors: The TE tensor of each stage.
    """

    def __init__(self, inputs: Sequence[Any], variables: Sequence[tuple[Expr, Formula]]) -> None:
        self.stages: list[Stage] = []
        self.tensors: list[Any] = []
        self.recorder = Recorder(list(variables), self.number_of)
        self._first = len(inputs)
        self._scans: list[tuple[list[Any], list[int]]] = []
        self._known = [(tensor, number) for number, tensor in enumerate(inputs)]

    def result(self, tensor: Any) -> int:
        """The number of its stage. An input is copied."""
        number = self.number_of(tensor)
        return (
            number
            if number >= self._first
            else self.number_of(te.compute(tensor.shape, lambda *i: tensor(*i)))
        )

    def number_of(self, tensor: Any) -> int:
        op = tensor.op
        for other, number in self._known:
            if _is_same(other, tensor):
                return number
        if isinstance(op, te.PlaceholderOp):
            raise UnsupportedError(f"reads the tensor {op.name!r}, which is not one of its inputs")
        if not isinstance(op, te.ComputeOp):
            raise UnsupportedError(f"{op.name!r} is neither a te.compute nor a te.scan")
        if op.tag == SCAN_TAG:
            states = self._scan(*(list(op.attrs[key]) for key in ("inits", "updates", "states")))
            return states[int(op.attrs["number"])]
        recorder = self.recorder.knowing([(axis.var, ("axis", n)) for n, axis in enumerate(op.axis)])
        body = op.body[tensor.value_index]
        if not isinstance(body, tirx.Reduce):
            return self._add(tensor, recorder(body))
        members = self._reduction(body, recorder, len(op.axis))
        if len(members) == 1:
            return self._add(tensor, ("reduce", *members[0]))
        # A te.compute may give only some members of a tuple, or give them in another order.
        first, outputs = self._first + len(self.stages), [op.output(n) for n in range(len(op.body))]
        links = tuple(("load", first + n) for n in range(len(members)))
        self.stages += [(tuple(map(self.recorder, tensor.shape)), ("tuple", *m, links)) for m in members]
        self.tensors += [tensor] * len(members)
        self._known += [
            (output, first + own.value_index) for output, own in zip(outputs, op.body, strict=True)
        ]
        return first + int(body.value_index)

    def _add(self, tensor: Any, body: Formula) -> int:
        self._known.append((tensor, self._first + len(self.stages)))
        self.stages.append((tuple(map(self.recorder, tensor.shape)), body))
        self.tensors.append(tensor)
        return self._known[-1][1]

    def _reduction(self, body: Any, recorder: Recorder, rank: int) -> list[Formula]:
        """For each member: its combiner, its start, the extents and its term."""
        if len(body.init):
            raise UnsupportedError(
                "a reduction with `init` is not supported; add the value in another te.compute"
            )
        for number, axis in enumerate(body.axis, rank):
            at: Formula = ("axis", number)
            if not (isinstance(axis.dom.min, tirx.IntImm) and axis.dom.min.value == 0):
                at = ("Add", at, ("cast", "int64", self.recorder(axis.dom.min)))
            recorder = recorder.knowing([(axis.var, at)])
        combiner, extents = body.combiner, tuple(self.recorder(axis.dom.extent) for axis in body.axis)
        merging = Recorder([(value, ("value", n)) for n, value in enumerate((*combiner.lhs, *combiner.rhs))])
        members = []
        for merge, identity, term in zip(
            combiner.result, combiner.identity_element, body.source, strict=True
        ):
            if (start := Recorder()(identity))[0] != "constant":
                raise UnsupportedError("a reduction must start from a constant")
            if len(body.source) > 1 and len({tensors.dtype_of(e) for e in (merge, identity, term)}) > 1:
                raise UnsupportedError(
                    "each member of a tuple must keep its type in the combiner and the start"
                )
            if recorder(body.condition) != TRUE:
                term = tirx.Select(body.condition, term, identity)
            members.append((merging(merge), start, extents, recorder(term)))
        return members

    def _scan(self, firsts: list[Any], steps: list[Any], placeholders: list[Any]) -> list[int]:
        """The number of each state."""
        given = [*firsts, *steps, *placeholders]
        for other, states in self._scans:
            if len(other) == len(given) and all(map(_is_same, other, given)):
                return states
        inits = list(map(self.number_of, firsts))
        if any(_is_same(placeholder, known) for placeholder in placeholders for known, _ in self._known):
            raise UnsupportedError("the state of a scan must be a te.placeholder of its own")
        states = [self._add(placeholder, ()) for placeholder in placeholders]
        updates = list(map(self.number_of, steps))
        self._scans.append((given, states))
        is_later = ("GE", ("axis", 0), ("cast", "int64", self.recorder(firsts[0].shape[0])))
        inside = set(states)
        for number in range(states[-1] + 1, self._first + len(self.stages)):
            shape, body = self.stages[number - self._first]
            if reads := [load for load in formulas.loads(body) if load[1] in inside]:
                if body[0] in ("tuple", "state"):
                    raise UnsupportedError(
                        "a step of a scan cannot hold another scan or a reduction over tuples"
                    )
                if any(load[1] not in states and load[2:3] != axes(1) for load in reads):
                    raise UnsupportedError(
                        "a scan can read only its state at another step, and no other stage"
                    )
                inside.add(number)
                dtype = str(self.tensors[number - self._first].dtype)
                self.stages[number - self._first] = shape, _only_where(is_later, body, dtype)
        for state, init, update, step in zip(states, inits, updates, steps, strict=True):
            shape = self.stages[state - self._first][0]
            element = (
                "select",
                is_later,
                *(("load", source, *axes(len(shape))) for source in (update, init)),
            )
            self.stages[state - self._first] = shape, ("state", str(step.dtype), element)
        # Outside the scan, neither the placeholders nor what is made of them mean anything.
        self._known = [(tensor, number) for tensor, number in self._known if number not in inside]
        return states


def _is_same(a: Any, b: Any) -> bool:
    return bool(a.op.same_as(b.op) and a.value_index == b.value_index)


def _only_where(condition: Formula, body: Formula, dtype: str) -> Formula:
    """The initial steps are never used, and must not count as reads before the start of the state."""
    if body[0] in (*REDUCTIONS, "let"):
        return (*body[:-1], _only_where(condition, body[-1], dtype))
    return ("select", condition, body, ("constant", dtype, "0"))
