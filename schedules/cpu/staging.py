"""Staging: copying a product's input into scratch, in the type and layout that its microkernel reads."""

from collections.abc import Callable
from dataclasses import dataclass

from tilery.dsl.filters.quantization import Centre
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import BaseKernel, Operand
from tilery.schedules.common.loops import Buffer
from tilery.schedules.common.packing import OperandType
from tilery.schedules.cpu.microkernel import Microkernel


@dataclass(frozen=True)
class PixelLayout:
    """How one pixel's channels lie in scratch: `groups` runs of `depth`, each padded with zeros to `padded`.

    Attributes:
        lanes: The channels that are copied at a time.
    """

    type: OperandType
    lanes: int
    groups: int
    depth: int
    padded: int

    @staticmethod
    def of(microkernel: Microkernel, depth: int, groups: int = 1) -> "PixelLayout":
        """The layout for a product that reduces over `depth` channels in each group."""
        return PixelLayout(microkernel.inputs, microkernel.lanes, groups, depth, microkernel.padded(depth))

    @property
    def pitch(self) -> int:
        """The elements of one pixel."""
        return self.groups * self.padded

    @property
    def has_padding(self) -> bool:
        return self.padded > self.depth

    def copy(self, buffer: Buffer, at: Expr, read: Callable[[Expr], Expr]) -> None:
        """Store `read(channel)` for each channel of the pixel that begins `at` that offset."""
        groups, depth = (self.groups, self.depth) if self.has_padding else (1, self.pitch)
        with loops.serial(groups, "group") as group:
            start = at + group * self.padded
            loops.each_lane(
                depth,
                self.lanes,
                lambda c: self.type.store(buffer, start + c, read(group * depth + c)),
            )

    def pad(self, buffer: Buffer, at: Expr) -> None:
        """Zero that pixel's padding. Zero weights would not do, since stale scratch may hold NaN."""
        if self.has_padding:
            with loops.serial(self.groups, "group") as group:
                start, zero = at + (group * self.padded + self.depth), tensors.constant(0)
                loops.each_lane(
                    self.padded - self.depth,
                    self.lanes,
                    lambda c: self.type.store(buffer, start + c, zero),
                )

    def fill(self, buffer: Buffer, at: Expr, read: Callable[[Expr], Expr]) -> None:
        """Both `copy` and `pad`."""
        self.copy(buffer, at, read)
        self.pad(buffer, at)


def readable_in_place(kernel: BaseKernel, layout: PixelLayout, axis: int) -> Operand | None:
    """The anchor's input, if it is stored just as it would be staged. Its channels lie along `axis`."""
    assert kernel.definition.anchor is not None
    position = kernel.definition.anchor.sources[0]
    if (
        layout.type.bytes == 1
        and (centred := kernel.definition.stage_at(position))
        and centred.op == Centre()
    ):
        position = centred.sources[0]  # the codes, whose zero point is taken off the sums
    stored = kernel.operands.get(kernel.tensors[position].te.op)
    if stored is None or layout.has_padding or stored.storage.encoding != layout.type.name:
        return None
    return stored if stored.storage.is_contiguous_along(axis) else None
