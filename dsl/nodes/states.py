"""What a filter leaves for its gradient, and the labels that a loss is fed."""

from typing import TYPE_CHECKING

from tilery.dsl.errors import DTypeError, ShapeError
from tilery.dsl.names import Name, derived
from tilery.dsl.nodes.base import Node, checked_name
from tilery.dsl.nodes.images import ImageNode
from tilery.dsl.symbolic import dims

if TYPE_CHECKING:
    from tilery.dsl.nodes.filter import Filter


class StateNode(Node):
    """What a filter leaves besides its result. Get one from `node.filter.state`."""

    __slots__ = ()
    filter: "Filter"

    def __init__(self, *_: object, **__: object) -> None:
        raise DTypeError("a state node cannot be built directly: it comes from `node.filter.state`")

    def _default_naming(self) -> Name:
        return derived(self.filter.naming, ".state")

    def __repr__(self) -> str:
        return f"<state {self.handle!r} of {self.filter.kind}>"


class GradientStateNode(StateNode):
    """What a filter's gradient needs from the forward pass."""

    __slots__ = ()


class BinaryGradientStateNode(StateNode):
    """What the two gradients of an arithmetic filter need from the forward pass."""

    __slots__ = ()


class LabelsNode(StateNode, ImageNode):
    """Floats that each run supplies by handle, in the shape of another node. `ty.loss` makes them.

    Attributes:
        like: The node whose shape it has.
        takes_classes: Whether a run may give integer classes, with no channel axis, instead.
    """

    __slots__ = ("like", "takes_classes")
    like: ImageNode
    takes_classes: bool

    @classmethod
    def shaped_like(cls, like: ImageNode, handle: str, takes_classes: bool = False) -> "LabelsNode":
        """Labels for `like`."""
        if dims.counted_in(like.shape):
            raise ShapeError(f"the shape of {like.handle!r} depends on data, so no labels can be fed for it")
        node = object.__new__(cls)
        ImageNode.__init__(node, None, like.shape, "float32", checked_name(handle))
        node.like, node.takes_classes = like, takes_classes
        return node

    def __repr__(self) -> str:
        return ImageNode.__repr__(self)
