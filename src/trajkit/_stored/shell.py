"""What an object of an old private class loads as."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from trajkit._state import adopt_users_classes


class Shell:
    """An old object's attributes, and none of its behaviour.

    Attributes:
        kind: The name that its class had.
        fields: The values of a named tuple, or the one of an enum.
    """

    kind: str
    fields: tuple[Any, ...] = ()

    def __new__(cls, *fields: object) -> Self:
        adopt_users_classes()  # one of which may be about to get this as an attribute
        shell = super().__new__(cls)
        shell.fields = fields
        return shell

    def __setstate__(self, state: dict[str, object] | tuple[None, dict[str, object]]) -> None:
        vars(self).update(state[1] if isinstance(state, tuple) else state)  # a tuple, for slots

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fields)

    def only(self, names: str) -> dict[str, Any]:
        """The attributes of these names, with spaces between, each less its underscore."""
        return {name.lstrip("_"): vars(self)[name] for name in names.split()}

    def _method(self) -> None:
        """Old objects held bound methods of one another, which unpickling looks up."""

    add = adapt = get_roster = step = _step_any = _method

    EMPTY = READY = BUSY = STALE = SAVED = None  # Python 3.11 pickles an enum member by its name

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


@functools.cache
def shell_class(kind: str) -> type[Shell]:
    """The stand-in for the old class of this name."""
    return type(kind, (Shell,), {"kind": kind})
