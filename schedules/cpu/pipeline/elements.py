"""Evaluating terms in a kernel: one vector of elements at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial

from tvm import te, tirx

from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.evaluator import Evaluator
from tilery.schedules.common.expressions import TeTensor
from tilery.schedules.common.kernel import Operand
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.pipeline import costs, terms
from tilery.schedules.cpu.pipeline.stages import Stage
from tilery.schedules.cpu.pipeline.terms import Term
from tilery.schedules.encodings import decode

Position = Mapping[Term, Expr]
"""The value of each axis."""


@dataclass(frozen=True)
class TileScratch(Operand):
    """Scratch that holds the part of an array from `origin` on.

    It is addressed by the array's own indices.
    """

    origin: Index

    def offset(self, index: Index) -> Expr:
        return super().offset(tuple(at - start for at, start in zip(index, self.origin, strict=True)))


@dataclass
class Elements:
    """Turns terms into TIR. `places` says where each stage is stored."""

    kernel: Kernel
    places: dict[Stage, Operand] = field(default_factory=dict)

    def values(self, wanted: Sequence[Term], at: Position, known: Mapping[Term, Expr]) -> list[Expr]:
        """The TIR for some terms at one position.

        `known` must have the value of each fold and given in them.
        """
        readers: dict[TeTensor, Callable[[Index], Expr]] = {}
        built = dict(at)

        def read(reader: Callable[[Index], Expr], dtype: str, index: list[Expr]) -> Expr:
            array = te.placeholder((1,) * len(index), dtype)
            readers[array.op] = reader
            return array(*index)

        for part in terms.parts_of(*wanted, enters=lambda part: part not in known):
            if part in known:
                built[part] = read(partial(lambda value, _: value, known[part]), part.dtype, [])
            elif part.kind == "load":
                built[part] = read(
                    self.places[part.detail].load, part.dtype, [built[i] for i in part.operands]
                )
            elif part not in built:
                built[part] = _expression(part, [built[operand] for operand in part.operands])
        evaluator = Evaluator(readers, self.kernel.calls, self.kernel.forms)
        return evaluator.expressions([built[term] for term in wanted], {})

    @contextmanager
    def vector(
        self, parts: Sequence[Term], at: Position, axis: Term | None, count: int
    ) -> Iterator[tuple[Expr, Position, dict[Term, Expr]]]:
        """A loop over `count` lanes from `at` on, in which `parts` are to be evaluated.

        Gives the lane, its position, and the loads that were made ahead of the loop.
        """
        loads = [part for part in parts if part.kind == "load" and not any(i.is_data for i in part.operands)]
        ahead = {load: self._shuffled(load, at, axis, count) for load in loads if axis and count > 1}
        with loops.lanes(count) as lane:
            known = {}
            for load, buffer in ahead.items():
                if buffer is not None:
                    storage = self.places[load.detail].storage
                    known[load] = decode(loops.load(buffer, lane), storage.encoding, storage.dtype)
            yield lane, {**at, axis: at[axis] + lane} if axis else at, known

    def _shuffled(self, load: Term, at: Position, axis: Term, count: int) -> loops.Buffer | None:
        """A buffer with the lanes of a load that skips or repeats elements, or None for any other load.

        It is made by shuffling whole vectors, where TVM would load the elements one by one.
        """
        pitch, place = costs.pitch_of(load, axis), self.places[load.detail]
        if pitch is None or pitch in (0, 1) or count % (2 * pitch.denominator):
            return None

        def offset(lane: int) -> Expr:
            return place.offset(tuple(self.values(load.operands, {**at, axis: at[axis] + lane}, {})))

        if isinstance(pitch, Fraction):  # lanes that lie a period apart read neighbours, whatever the phase
            period, width = pitch.denominator, count // pitch.denominator
            pieces = list(map(offset, range(period)))
            picks = [lane % period * width + lane // period for lane in range(count)]
        else:
            lowest, width = offset(0 if pitch > 0 else count - 1), count
            starts, picks = loops.strided_shuffle(abs(pitch), count)
            pieces, picks = [lowest + start for start in starts], picks if pitch > 0 else picks[::-1]
        vectors = [loops.load(place.buffer, loops.vector(piece, width)) for piece in pieces]
        buffer = loops.allocate(count, "lanes", str(place.buffer.dtype))
        loops.store(buffer, loops.vector(0, count), tirx.Shuffle(vectors, picks))
        return buffer


def _expression(term: Term, operands: list[Expr]) -> Expr:
    """One node of a term as TIR, given its operands."""
    match term.kind:
        case "constant":
            return tensors.constant(
                (float if term.dtype.startswith("float") else int)(term.detail), term.dtype
            )
        case "affine":
            factors, offset = term.detail
            return sum((atom * n for atom, n in zip(operands, factors, strict=True)), tensors.size(offset))
        case "Cast":
            return tirx.Cast(term.dtype, operands[0])
        case "call":
            return tirx.call_intrin(term.dtype, term.detail, *operands)
    return getattr(tirx, term.kind)(*operands)
