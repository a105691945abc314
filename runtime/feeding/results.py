"""What a run returns."""

from typing import Any, NoReturn

from tilery.dsl import habits
from tilery.dsl.errors import DTypeError, UnknownNameError


class Results(dict[str, Any], habits.Advising):
    """Values by handle. For one that it lacks, it says how to get it."""

    __slots__ = ()
    _advice = habits.RESULTS

    def __missing__(self, handle: object) -> NoReturn:
        if not isinstance(handle, str):
            raise UnknownNameError(
                f"a run returns a dict by handle, with the keys {list(self)}; got {handle!r}"
            )
        raise UnknownNameError(
            f"{UnknownNameError.among('output', handle, self)}. For another node, set "
            f"graph[{handle!r}].export = True before compile, or call session.peek({handle!r}, inputs)"
        )

    def __array_function__(self, function: Any, _: object, arguments: Any, keywords: Any) -> Any:
        """NumPy takes a dict for one object, so its `argmax` would silently be 0. Saving one is sound."""
        if function.__name__.startswith("save"):
            return function.__wrapped__(*arguments, **keywords)
        raise DTypeError(
            f"a run returns a dict by handle, with the keys {list(self)}; pass NumPy one of those"
        )

    def __reduce__(self) -> Any:
        """A pickle of results opens without Tilery."""
        return dict, (dict(self),)
