"""Which input shapes a session accepts, and which of their dimensions its kernels leave open."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from tilery.dsl.errors import SessionError, ShapeError
from tilery.dsl.symbolic.dims import Dim, Shape, Symbol
from tilery.runtime.feeding import hints
from tilery.runtime.feeding.arrays import by_handle

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]


class _Fed(Protocol):
    @property
    def inputs(self) -> Mapping[str, tuple[Symbol, ...]]: ...

    @property
    def labels(self) -> Mapping[str, object]: ...


def checked_shapes(shapes: Any, graph: _Fed) -> dict[str, tuple[int, ...]]:
    """Shapes by input handle, from what the user wrote. Labels may be named, but follow their node."""
    checked, inputs = {}, graph.inputs
    if isinstance(shapes, Mapping):
        shapes = {handle: shape for handle, shape in shapes.items() if handle not in graph.labels}
    for handle, shape in by_handle({} if shapes is None else shapes, inputs, "input").items():
        sizes = list(shape) if isinstance(shape, Iterable) and getattr(shape, "ndim", 1) == 1 else [None]
        if not all(
            isinstance(n, numbers.Integral) and not isinstance(n, bool) and int(n) >= 0 for n in sizes
        ):
            shown = f"an array of shape {shape.shape}" if getattr(shape, "ndim", 1) > 1 else repr(shape)
            hint = "; pass its .shape" if getattr(shape, "ndim", 1) > 1 else ""
            if hasattr(shape, "getbands"):  # a Pillow image
                shown, hint = "a picture", "; pass ty.load_image(picture).shape"
            raise ShapeError(
                f"the shape of input {handle!r} must be integers that are not negative, and is {shown}{hint}"
            )
        checked[handle] = tuple(int(n) for n in sizes if n is not None)
        require_rank(handle, checked[handle], inputs[handle])
    return checked


def require_rank(handle: str, shape: tuple[int, ...], axes: tuple[Symbol, ...]) -> None:
    if len(shape) != len(axes):
        hint = hints.for_rank(shape, [axis.declared for axis in axes])
        raise ShapeError(f"input {handle!r} has {len(axes)} axes, and got shape {shape}{hint}")


@dataclass(frozen=True)
class Sizing:
    """The rules for resizing. It is immutable, so a resize that fails leaves no trace.

    Attributes:
        declared: The sizes that never change.
        seen: While checking, the sizes that each axis has had.
        frozen: After RESIZE_FIX, the sizes that did not vary. Kernels are generic in the rest.
        largest: After RESIZE_FIX, the most that each axis was seen to have.
    """

    inputs: Mapping[str, tuple[Symbol, ...]]
    declared: Mapping[Symbol, int]
    seen: Mapping[Symbol, frozenset[int]] | None = None
    frozen: Mapping[Symbol, int] | None = None
    largest: Mapping[Symbol, int] = field(default_factory=dict)

    @staticmethod
    def start(inputs: Mapping[str, tuple[Symbol, ...]], shapes: Shapes) -> "Sizing":
        """The shapes given to `compile` override those that the graph declares."""
        declared = {
            axis: shapes[handle][number] if handle in shapes else axis.declared
            for handle, axes in inputs.items()
            for number, axis in enumerate(axes)
            if axis.declared is not None
        }
        return Sizing(inputs, declared)

    def declared_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the inputs that have no open dimension."""
        whole = {h: axes for h, axes in self.inputs.items() if all(axis in self.declared for axis in axes)}
        return {handle: tuple(self.declared[axis] for axis in axes) for handle, axes in whole.items()}

    def sizes(self, shapes: Shapes) -> dict[Symbol, int]:
        return {
            a: n for handle, axes in self.inputs.items() for a, n in zip(axes, shapes[handle], strict=True)
        }

    def require_allowed(self, shapes: Shapes) -> None:
        for handle, axes in self.inputs.items():
            if handle not in shapes:
                raise ShapeError(f"the shape of input {handle!r} is not known; give it too")
            shape = shapes[handle]
            require_rank(handle, shape, axes)
            for number, (axis, size) in enumerate(zip(axes, shape, strict=True)):
                problem = f"input {handle!r} got shape {shape}, but axis {number} is"
                if self.declared.get(axis, size) != size:
                    hint = hints.for_layout(shape, [self.declared.get(a) for a in axes])
                    raise ShapeError(f"{problem} declared as {self.declared[axis]}{hint}")
                if self.frozen and self.frozen.get(axis, size) != size:
                    raise ShapeError(
                        f"{problem} frozen at {self.frozen[axis]} by RESIZE_FIX; RESIZE_CHECK thaws it"
                    )

    def kernel_shapes(self, shapes: Shapes) -> dict[str, Shape]:
        """The shapes to build kernels for: symbols where they are to be generic."""
        if self.frozen is None:
            return dict(shapes)
        return {h: tuple(self.frozen.get(a, Dim.of(a)) for a in axes) for h, axes in self.inputs.items()}

    def largest_shapes(self, shapes: Shapes) -> dict[str, tuple[int, ...]]:
        """`shapes`, with each axis at least as long as RESIZE_CHECK saw it."""
        sizes = self.sizes(shapes)
        return {
            h: tuple(max(sizes[a], self.largest.get(a, 0)) for a in axes) for h, axes in self.inputs.items()
        }

    def checking(self, shapes: Shapes | None) -> "Sizing":
        thawed = dataclasses.replace(self, seen={}, frozen=None, largest={})
        return thawed if shapes is None else thawed.having_seen(shapes)

    def having_seen(self, shapes: Shapes) -> "Sizing":
        if self.seen is None:
            return self
        seen = {axis: self.seen.get(axis, frozenset()) | {size} for axis, size in self.sizes(shapes).items()}
        return dataclasses.replace(self, seen=seen)

    def opened(self, shapes: Shapes, largest: Shapes) -> "Sizing":
        """As after RESIZE_FIX has seen both. An axis in which they differ is open even if it was declared."""
        for handle in self.inputs:
            if handle not in shapes:
                raise ShapeError(f"it needs the shape of input {handle!r} in `shapes` too")
            if any(n > most for n, most in zip(shapes[handle], largest[handle], strict=True)):
                raise ShapeError(
                    f"input {handle!r} has shape {shapes[handle]}, which exceeds {largest[handle]}"
                )
        most = self.sizes(largest)
        declared = {axis: size for axis, size in self.declared.items() if size == most[axis]}
        return dataclasses.replace(self, declared=declared).checking(shapes).having_seen(largest).fixed()

    def fixed(self) -> "Sizing":
        if self.seen is None:
            raise SessionError(
                "RESIZE_FIX needs set_mode(RESIZE_CHECK) first, and then the sizes that will vary"
            )
        if not self.seen and any(self.inputs.values()):
            raise SessionError("RESIZE_FIX has seen no shape since RESIZE_CHECK; resize or run first")
        frozen = {axis: min(sizes) for axis, sizes in self.seen.items() if len(sizes) == 1}
        largest = {axis: max(sizes) for axis, sizes in self.seen.items()}
        return dataclasses.replace(self, seen=None, frozen=frozen, largest=largest)
