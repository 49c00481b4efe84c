"""Infos as Minari keeps them: in HDF5, with a row for each of an episode's T + 1 observations.

The first row is from the reset. Agent infos are under one key, each beside the observation that
it was computed from, so their last row is `last_agent_infos`.
"""

import re
from typing import Any
from urllib.parse import unquote

import numpy as np

from trajkit.data import TrajectoryBatch
from trajkit.data._shared import (
    Columns,
    InfoColumns,
    KeyPath,
    columns,
    concatenate_infos,
    is_mask,
    mask_key,
    tidy_infos,
)
from trajkit.io._records import how_to_leave_out

_AGENT_KEY = "agent_infos"
_FIELDS = ("episode_infos", "env_infos", "agent_infos", "last_agent_infos")
# HDF5 reads a name as a path, and Minari gives a tuple's items the names _index_0, _index_1...
_SPECIAL = re.compile(r"[%/\0]|\A\.\Z|\A_(?=index_\d+\Z)")
_EMPTY_KEY = "%"


def write_infos(episode: TrajectoryBatch) -> dict[str, Columns]:
    """All the infos of a one-trajectory batch. Raises ValueError for what HDF5 cannot hold."""
    parts = {name: _without_none(getattr(episode, name)) for name in _FIELDS}
    for name, infos in parts.items():
        _encode(infos, (name,))  # here an error can still name the field
    steps = episode.n_steps
    joined = concatenate_infos([parts["episode_infos"], parts["env_infos"]], [1, steps])
    if _AGENT_KEY in joined:
        raise ValueError(
            f"The env info {_AGENT_KEY!r} has the name kept for agent infos. Rename it."
        )
    encoded = _encode(joined, ("env_infos",), beside="episode_infos")
    if agent := concatenate_infos([parts["agent_infos"], parts["last_agent_infos"]], [steps, 1]):
        encoded[_AGENT_KEY] = _encode(agent, ("agent_infos",), beside="last_agent_infos")
    return encoded


def read_infos(infos: object, steps: int, *, is_ours: bool) -> dict[str, InfoColumns]:
    """The four info fields of one episode. `is_ours` says that `write_infos` made `infos`."""
    decoded = _decode(infos or {}, is_ours)
    agent: InfoColumns = decoded.pop(_AGENT_KEY, {}) if is_ours else {}
    at_reset, at_steps = _split(decoded, steps)
    parts = at_reset, at_steps, columns.take(agent, slice(-1)), columns.take(agent, slice(-1, None))
    return dict(zip(_FIELDS, map(tidy_infos, parts)))


def look_like_ours(infos: object, steps: int) -> bool:
    """Whether `write_infos` can have made `infos`, for a dataset that does not say."""
    if not isinstance(infos, dict) or not isinstance(infos.get(_AGENT_KEY, {}), dict):
        return False
    return all(
        np.shape(leaf)[:1] == (steps + 1,)
        and all(key == _escape(_unescape(key), path) for key in path if isinstance(key, str))
        for path, leaf in columns.leaves(_decode(infos, False))
    )


def _without_none(infos: InfoColumns) -> InfoColumns:
    """Mark each None as absent, which may leave values that a plain array can hold."""
    marked = dict(infos)
    for key, column in infos.items():
        if isinstance(column, np.ndarray) and column.dtype == object and column.ndim == 1:
            present = np.array([value is not None for value in column])
            if is_mask(mask := infos.get(mask_key(key), present)):
                del marked[key]
                marked.pop(mask_key(key), None)
                marked.update(tidy_infos({key: column, mask_key(key): present & mask}))
    return {
        key: _without_none(column) if isinstance(column, dict) else column
        for key, column in marked.items()
    }


def _encode(tree: Any, path: KeyPath, beside: str | None = None) -> Any:
    """`beside` names the field whose row has been joined to those of `tree`."""
    if isinstance(tree, tuple):
        return tuple(_encode(child, (*path, index), beside) for index, child in enumerate(tree))
    if isinstance(tree, dict):
        return {
            _escape(key, (*path, key)): _encode(child, (*path, key), beside)
            for key, child in tree.items()
        }
    if tree.dtype.kind == "O" and beside:
        raise _cannot_hold(
            path, f"it shares a column with {beside}, where its type or shape differs"
        )
    if tree.dtype.kind == "O":
        raise _cannot_hold(path, "its values differ in type or shape, or are not numbers or text")
    if tree.dtype.kind not in "biufcSU" or not tree.size:
        raise _cannot_hold(path, f"it has dtype {tree.dtype} and shape {tree.shape}")
    if tree.dtype.kind != "U":
        return tree
    if any("\0" in text for text in tree.flat):
        raise _cannot_hold(path, "its text has a NUL")
    return tree.astype(object)


def _escape(key: object, path: KeyPath) -> str:
    if not isinstance(key, str):
        raise _cannot_hold(path, "its key is not text")
    return _SPECIAL.sub(lambda match: f"%{ord(match[0]):02X}", str(key)) or _EMPTY_KEY


def _cannot_hold(path: KeyPath, reason: str) -> ValueError:
    name = columns.path_name(str(path[0]), path[1:])
    return ValueError(f"Minari cannot hold {name}: {reason}. {how_to_leave_out(path)}")


def _decode(tree: object, is_ours: bool) -> Any:
    if not isinstance(tree, dict):
        array = np.asarray(tree)
        if array.dtype == object and all(isinstance(item, bytes | str) for item in array.flat):
            texts = [
                item if isinstance(item, str) else item.decode(errors="surrogateescape")
                for item in array.flat
            ]
            return np.array(texts).reshape(array.shape)
        return array
    items = [f"_index_{index}" for index in range(len(tree))]
    if items and tree.keys() == set(items):
        return tuple(_decode(tree[name], is_ours) for name in items)
    return {
        (_unescape(key) if is_ours else key): _decode(child, is_ours) for key, child in tree.items()
    }


def _unescape(key: str) -> str:
    return "" if key == _EMPTY_KEY else unquote(key)


def _split(infos: InfoColumns, steps: int) -> tuple[InfoColumns, InfoColumns]:
    """The reset's infos and the steps'. Minari does not check rows, so any count may come."""
    at_reset, at_steps = {}, {}
    for key, value in infos.items():
        rows = {leaf.shape[:1] for _, leaf in columns.leaves(value)}
        if rows <= {(steps + 1,)}:
            at_reset[key] = columns.take(value, slice(1))
            at_steps[key] = columns.take(value, slice(1, None))
        elif rows == {(steps,)}:
            at_steps[key] = value
        elif isinstance(value, dict):
            for whole, part in zip((at_reset, at_steps), _split(value, steps)):
                if part:
                    whole[key] = part
        else:  # a value for the episode as a whole
            at_reset[key] = columns.map_leaves(lambda leaf: leaf[None], value)
    return at_reset, at_steps
