"""Copying and pickling live objects: the user's envs and policies, and whatever they hold."""

import importlib
from typing import TYPE_CHECKING

from trajkit._live.copying import deep_copy
from trajkit._live.reducers import uncaptured, why_not_captured

if TYPE_CHECKING:
    from trajkit._live.classes import dumps
    from trajkit._live.exact import digest, dumps_exactly, pickled_if_possible
    from trajkit._live.pickler import Pickled, dumps_apart

__all__ = [
    "Pickled",
    "deep_copy",
    "digest",
    "dumps",
    "dumps_apart",
    "dumps_exactly",
    "pickled_if_possible",
    "uncaptured",
    "why_not_captured",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:  # a program that only copies does not import cloudpickle
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = {"dumps": "classes", "Pickled": "pickler", "dumps_apart": "pickler"}.get(
            name, "exact"
        )
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)
