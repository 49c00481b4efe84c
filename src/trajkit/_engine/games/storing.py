"""The records of games as plain dicts, for an engine's state, and back."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from trajkit._engine.games.records import Moves, Player, PolicyOutput, Position, Unplayed, Visit
from trajkit._engine.games.roster import Roster
from trajkit._engine.games.scoring import GameSums, Note, Sums
from trajkit._engine.games.splitting import Episode, Lane, Step
from trajkit._state import State

TAG = "trajkit_record"
"""In a dict that stands for a record, this key has its kind. The kinds and fields are stored."""

_RECORDS: dict[str, type] = {
    "episode": Episode,
    "game sums": GameSums,
    "lane": Lane,
    "moves": Moves,
    "note": Note,
    "player": Player,
    "policy output": PolicyOutput,
    "position": Position,
    "roster": Roster,
    "step": Step,
    "sums": Sums,
    "unplayed": Unplayed,
    "visit": Visit,
}
_KINDS = {cls: kind for kind, cls in _RECORDS.items()}


def as_plain(state: State) -> State:
    """With a dict in place of each record."""

    def convert(value: Any, inner: Callable[[object], object]) -> object:
        if type(value) not in _KINDS:
            return value
        names = getattr(value, "_fields", None) or [own.name for own in dataclasses.fields(value)]
        return {TAG: _KINDS[type(value)], **{name: inner(getattr(value, name)) for name in names}}

    return converted(state, convert)


def as_records(state: State) -> State:
    """The reverse of `as_plain`."""

    def convert(value: object, inner: Callable[[object], object]) -> object:
        if type(value) is not dict or TAG not in value:
            return value
        return _RECORDS[value[TAG]](**{key: inner(own) for key, own in value.items() if key != TAG})

    return converted(state, convert)


def converted(state: State, convert: Callable[..., object]) -> State:
    """A copy of the containers in `state`, with whatever `convert` replaces. Sharing is kept."""
    done: dict[int, object] = {}

    def walk(value: object) -> Any:
        if id(value) not in done:
            new = convert(value, walk)
            done[id(value)] = _with_items(value, walk) if new is value else new
        return done[id(value)]

    return walk(state)


def _with_items(value: Any, function: Callable[[object], object]) -> object:
    """`value` itself if no item changes, since it may be the user's own."""
    is_column = type(value) is np.ndarray and value.dtype == object
    if not is_column and type(value) not in (dict, list, tuple):
        return value
    old = list(value.flat if is_column else value.values() if type(value) is dict else value)
    new = list(map(function, old))
    if all(map(operator.is_, old, new)):
        return value
    if is_column:
        return np.fromiter(new, object, len(new)).reshape(value.shape)
    return dict(zip(value, new)) if type(value) is dict else type(value)(new)
