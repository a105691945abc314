"""What a run returns."""

from typing import Any, NoReturn

from tilery.dsl.errors import UnknownNameError


class Results(dict[str, Any]):
    """Values by handle. For one that it lacks, it says how to get it."""

    __slots__ = ()

    def __missing__(self, handle: object) -> NoReturn:
        if not isinstance(handle, str):
            raise UnknownNameError(
                f"a run returns a dict by handle, with the keys {list(self)}; got {handle!r}"
            )
        raise UnknownNameError(
            f"{UnknownNameError.among('output', handle, self)}. For another node, set "
            f"graph[{handle!r}].export = True before compile, or call session.peek({handle!r}, inputs)"
        )

    def __reduce__(self) -> Any:
        """A pickle of results opens without Tilery."""
        return dict, (dict(self),)
