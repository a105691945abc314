"""`explore`: a dashboard over a session."""

from typing import Any

from tilery.dsl.display import views
from tilery.dsl.errors import DTypeError
from tilery.runtime.session import Session


def explore(session: Session, inputs: Any) -> Any:
    """A Jupyter widget with three tabs. It works on a copy, and leaves the session as it was.

    Memory draws the plan under other modes, formats, exports and image sizes. Layers shows any node's
    feature maps and statistics, or its gradient's. Kernels shows each step's schedule, time and code.

    Args:
        inputs: What `session.run` takes.

    Example:
        >>> ty.explore(session, {"x": photo})
    """
    if not isinstance(session, Session):
        raise DTypeError(
            f"explore takes a session, as from ty.compile(graph), and got {type(session).__name__}"
        )
    from tilery.runtime.sandbox import Sandbox  # which imports TVM

    return views("explorer").Explorer(Sandbox(session, inputs))
