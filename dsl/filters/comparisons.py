"""The nodes that Python's comparison operators build, and what they mean as truth values.

Lists find an item with `==`, and then ask whether the answer is true. So `a == b` is a node, and as a
truth value it says whether `a` and `b` are the same node.
"""

import dis
import numbers
import sys
import types
from typing import Any, NoReturn

from tilery.dsl.errors import DTypeError, TileryError, about
from tilery.dsl.filters.arguments import operands
from tilery.dsl.filters.logic import Relation
from tilery.dsl.nodes import Filter, ImageNode

_EQUALITIES = ("equal", "not_equal")


def _instruction(frame: types.FrameType) -> tuple[int, int]:
    return id(frame.f_code), frame.f_lasti


def _is_search(made_at: tuple[int, int], tester: types.FrameType) -> bool:
    """`node in [0, node]` compares and tests in one instruction. `if node == 0`, a mistake, takes two."""
    # From Python 3.13 on, the comparison in an `if` tests its own result.
    is_fused = (
        sys.version_info >= (3, 13) and dis.opname[tester.f_code.co_code[tester.f_lasti]] == "COMPARE_OP"
    )
    return made_at == _instruction(tester) and not is_fused


class Comparison(ImageNode):
    """A bool node from `==`, `!=`, `<`, `<=`, `>` or `>=`."""

    __slots__ = ("made_at", "truth")
    truth: bool | None
    """What it says of its operands' identity. None for an ordering."""
    made_at: tuple[int, int] | None
    """Against a number or an array, the instruction that compared them."""

    def __bool__(self) -> bool:
        if self.truth is None or not (self.made_at is None or _is_search(self.made_at, sys._getframe(1))):
            raise DTypeError(
                "a comparison of nodes has no truth value until the graph runs. In place of `if`, `and`, "
                "`or`, `not` and `max`, use ty.where, `&`, `|`, `~` and ty.maximum"
            )
        return self.truth


class _Mismatch(Comparison):
    """`a == b` where shapes or types do not fit. A list may still ask, so only a use as a node raises."""

    __slots__ = ("error",)
    error: TileryError

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else self.error


class _ComparisonFilter(Filter):
    result_type = Comparison


def compare(relation: str, node: ImageNode, other: Any, caller: types.FrameType) -> Any:
    """The node for `node <relation> other`, or NotImplemented if `other` is no number, array or node."""
    if not isinstance(other, ImageNode | numbers.Number | list | tuple) and not hasattr(other, "__array__"):
        return NotImplemented
    try:
        with about(relation):
            result = _ComparisonFilter(Relation(relation), operands(node, other)).result
    except TileryError as error:
        if relation not in _EQUALITIES:
            raise
        result = object.__new__(_Mismatch)
        result.error = error
    assert isinstance(result, Comparison)
    result.truth = (node is other) == (relation == "equal") if relation in _EQUALITIES else None
    result.made_at = None if isinstance(other, ImageNode) else _instruction(caller)
    return result
