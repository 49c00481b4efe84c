"""Copying and pickling live objects: the user's envs and policies, and whatever they hold.

Most of them pickle whole by themselves. `table` has a row for each kind that does not, and `kinds`
has the code that the rows name. One `Pickler` reads the table, for whichever `Purpose` it is given.
Of all this, pickles name only `restorer`.
"""

import importlib
from typing import TYPE_CHECKING

from trajkit._live.copying import deep_copy
from trajkit._live.table import restorer

if TYPE_CHECKING:
    from trajkit._live.pickling import (
        Pickled,
        dumps,
        dumps_apart,
        dumps_exactly,
        pickled_if_possible,
        repickled,
        uncaptured,
        why_not_captured,
    )

__all__ = [
    "Pickled",
    "deep_copy",
    "dumps",
    "dumps_apart",
    "dumps_exactly",
    "pickled_if_possible",
    "repickled",
    "restorer",
    "uncaptured",
    "why_not_captured",
]

restorer.__module__ = __name__

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:  # a program that only copies does not import cloudpickle
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("trajkit._live.pickling"), name)
