"""Actions whose size varies, as a Sequence's or a Graph's does. Their column holds objects.

Only the space can tell a list of such samples from one of Tuple samples, or from an array's rows.
"""

import contextvars
from collections.abc import Mapping
from typing import Any

from trajkit.data._shared import (
    Columns,
    Space,
    columns,
    kind_of,
    map_space,
    stack_samples,
)

_RAGGED = frozenset({"Sequence", "Graph", "OneOf"})

ragged_space: contextvars.ContextVar[Space | None] = contextvars.ContextVar("space", default=None)
"""The action space while a RaggedCalls acts, for the policies inside groups and wrappers too."""


def has_ragged_parts(space: Space) -> bool:
    return any(leaf for _, leaf in columns.leaves(map_space(_is_ragged, space)))


def _is_ragged(space: Space) -> bool:
    return any(base.__name__ in _RAGGED for base in type(space).__mro__)


def ragged_columns(space: Any, actions: Any) -> Columns:
    """A copy of all lanes' actions, as columns."""
    if kind_of(space) == "dict" and isinstance(actions, Mapping):
        if actions.keys() == space.spaces.keys():
            return {key: ragged_columns(space.spaces[key], part) for key, part in actions.items()}
    elif kind_of(space) == "tuple" and isinstance(actions, tuple):
        if len(actions) == len(space.spaces):
            return tuple(map(ragged_columns, space.spaces, actions))
    elif isinstance(actions, list):
        return stack_samples(space, actions)
    elif _is_ragged(space):
        rows = actions if isinstance(actions, tuple) else columns.as_array(actions)
        return stack_samples(space, list(rows))
    return columns.snapshot(actions)
