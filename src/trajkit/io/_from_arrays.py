"""A batch from the flat arrays of an offline dataset."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trajkit._util.files import Path
from trajkit._util.memory import memory_limit
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import (
    Columns,
    check_rewards,
    check_same_form,
    check_spec,
    columns,
    step_types_of,
)
from trajkit.io import _d3rlpy
from trajkit.io._demonstrations import check_memory
from trajkit.io._flat_arrays import UnreadArray, UnreadArrays, open_arrays
from trajkit.io._layouts import LAYOUTS, FlatRows, RowRoles, name_rows
from trajkit.io._spaces import space_of

_SYNONYMS = {"terminations": "terminals", "truncations": "timeouts"}
_FLAGS = ("terminals", "timeouts", "episode_terminals", "valids", "masks")
_BOOKKEEPING_BYTES = 64  # for each row


def from_arrays(
    arrays: Mapping[str, object] | Path, layout: str, *, env_spec: EnvSpec | None = None
) -> TrajectoryBatch:
    """A batch from flat arrays with a row for each step. They are copied, and nothing is unpickled.

    Without `next_observations`, no final observation is invented. An episode that timed out uses
    its last row as the final observation, and not as a step. One that terminated keeps its last
    step, with `last_observation_known` False. Suspicious flags give warnings that list their rows.
    Arrays that the layout does not name become `env_infos`, except `metadata/`. A name such as
    `observations/eye` gives a Dict, and flags may be named `terminations` and `truncations`.

    Args:
        arrays: A mapping of `[S, ...]` arrays, or the path of an .npz or HDF5 file.
        layout: The names and meanings of the arrays. All layouts have `observations`, `actions` and
            `terminals`.
            "d4rl": also `rewards`, often `timeouts`, and sometimes `next_observations`.
            "d3rlpy": also `rewards`, and `episode_terminals` at every ending. Or d3rlpy 2's file.
            "ogbench": T + 1 rows an episode, with `terminals` on the last, which is a TIMEOUT.
            Rewards are zeros unless there are `rewards`. A step whose `masks` is 0 is TERMINAL.
            Its loader's forms, with `valids` or `next_observations`, are read too.
            "transitions": also `rewards`, `next_observations` and perhaps `timeouts`. A trajectory
            also ends where a row's next observation is not the following row's observation.
        env_spec: By default, unbounded Boxes and no limit. Where the arrays do not show where
            episodes time out, its `max_episode_length` is needed to place the timeouts.
    """
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, but got {layout!r:.60}")
    limit = None if env_spec is None else check_spec(env_spec).max_episode_length
    with open_arrays(arrays) as found:
        batch, doubts = convert(found, layout, env_spec, limit, _read_into_memory)
    for doubt in doubts:
        warnings.warn(f"Doubtful {layout} data: {doubt}", stacklevel=2)
    return batch


def _read_into_memory(arrays: UnreadArrays) -> dict[str, Columns]:
    check_memory(
        columns.n_bytes(arrays),
        "Reading the arrays",
        "`trajkit convert` writes a file that Dataset reads in parts.",
    )
    return columns.map_leaves(UnreadArray.read, arrays)


def convert(
    arrays: UnreadArrays,
    layout: str,
    env_spec: EnvSpec | None,
    limit: int | None,
    read: Callable[[UnreadArrays], dict[str, Any]],
) -> tuple[TrajectoryBatch, list[str]]:
    """The batch, and a sentence for each kind of doubt.

    `read` turns the UnreadArrays that are needed into new arrays, whose memory the batch keeps.
    """
    doubts: list[str] = []
    if layout == "d3rlpy":
        arrays = _d3rlpy.flat_arrays(arrays, doubts)
    fields, others, count = _split_fields(arrays, layout)
    if count * _BOOKKEEPING_BYTES > memory_limit():
        raise ValueError(f"The arrays declare {count:,} rows, too many for this machine's memory")
    fields = read({**fields, "infos": _as_infos(others, count, doubts)})
    if "next_observations" in fields:
        following = fields["next_observations"]
        check_same_form("next_observations", following, "observations", fields["observations"])
    rewards = check_rewards(_without_unit_axis(fields.get("rewards", np.zeros(count))), count)
    flags = {name: _as_flags(name, fields[name]) for name in _FLAGS if name in fields}
    if "episode_terminals" in flags:
        cut_short = flags["episode_terminals"] & ~flags["terminals"]
        flags["timeouts"] = cut_short | flags.get("timeouts", False)
    rows = FlatRows(
        fields["observations"],
        fields.get("next_observations"),
        flags["terminals"],
        flags.get("timeouts"),
        flags.get("valids"),
        flags.get("masks"),
        limit,
        doubts,
    )
    roles = LAYOUTS[layout].cut(rows)
    steps, last_rows, lengths = _trajectories(rows, roles)

    is_unknown = roles.is_unknown[last_rows]
    last_observations = _last_observations(rows, roles, last_rows)
    batch = TrajectoryBatch(
        env_spec or EnvSpec(space_of(rows.observations), space_of(fields["actions"]), limit),
        _keep(rows.observations, steps),
        last_observations,
        _keep(fields["actions"], steps),
        rewards[steps],
        _keep(fields["infos"], steps),
        {},
        step_types_of(lengths, roles.endings[last_rows]),
        lengths,
        last_observation_known=~is_unknown if is_unknown.any() else None,
    )
    return batch, doubts


def _keep(arrays: Columns, rows: np.ndarray) -> Any:
    """Move the ascending `rows` to the front, in place, since a copy might not fit in memory."""

    def keep(array: np.ndarray) -> np.ndarray:
        if array.dtype.kind not in "biuf":
            return array[rows]
        for block in columns.chunks(len(rows) if len(rows) < len(array) else 0, array):
            array[block] = array[rows[block]]
        return np.asarray(array[: len(rows)].data.toreadonly())  # or a batch would copy it

    return columns.map_leaves(keep, arrays)


def _split_fields(arrays: UnreadArrays, layout: str) -> tuple[dict[str, Any], UnreadArrays, int]:
    """The layout's own arrays, the others, and the number of rows in each of its own."""
    others = dict(arrays)
    for synonym, name in _SYNONYMS.items():
        if synonym in others and name not in others:
            others[name] = others.pop(synonym)
    required, optional = LAYOUTS[layout].required, LAYOUTS[layout].optional
    if missing := [name for name in required if others.get(name, {}) == {}]:
        raise ValueError(
            f"The layout {layout!r} needs {', '.join(missing)}, but the arrays are "
            f"{list(arrays)!r:.300}"
            + (". For demos in a group `data`, use from_robomimic." if "data" in arrays else "")
        )
    fields = {name: others.pop(name) for name in (*required, *optional) if name in others}
    shapes = {
        columns.path_name(name, path): leaf.shape
        for name, tree in fields.items()
        for path, leaf in columns.leaves(tree)
    }
    if len(counts := {shape[:1] for shape in shapes.values()}) > 1 or counts & {(), (0,)}:
        raise ValueError(
            f"The arrays must have equally many rows, and at least one, but got the shapes {shapes}"
        )
    return fields, others, counts.pop()[0]


def _without_unit_axis(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if np.shape(values)[1:] == (1,) else values


def _as_flags(name: str, values: np.ndarray) -> np.ndarray:
    values = _without_unit_axis(np.asarray(values))
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must be bools, ints or floats with shape [S] or [S, 1], but got dtype "
            f"{values.dtype} and shape {values.shape}"
        )
    if (bad := (values != 0) & (values != 1)).any():
        raise ValueError(f"{name} must be 0 or 1, but has {values[bad][0]} in {name_rows(bad)}")
    return values != 0


def _trajectories(rows: FlatRows, roles: RowRoles) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows that are steps, and each trajectory's last row and number of steps."""
    last_rows = np.flatnonzero(roles.is_last)
    n_rows = np.diff(last_rows, prepend=-1)
    lengths = n_rows - roles.is_observation_only[last_rows]

    def doubt(trajectories: np.ndarray, what: str) -> None:
        rows.doubt(np.isin(np.arange(len(roles.is_last)), last_rows[trajectories]), what)

    doubt(lengths == 0, "a trajectory has one observation and no next one; it is left out")
    if (limit := rows.max_episode_length) is not None:
        doubt(
            lengths > limit, f"a trajectory that ends here has more steps than the limit, {limit}"
        )
    if not lengths.any():
        raise ValueError("The arrays hold no step: no row has a next observation or a terminal")
    return np.flatnonzero(~roles.is_observation_only), last_rows[lengths > 0], lengths[lengths > 0]


def _last_observations(rows: FlatRows, roles: RowRoles, last_rows: np.ndarray) -> Columns:
    is_step, is_unknown = ~roles.is_observation_only[last_rows], roles.is_unknown[last_rows]
    # A known observation after a step is in the next row, unless it has an array of its own.
    runs_on = is_step & ~is_unknown & (rows.next_observations is None)
    last = columns.take(rows.observations, last_rows + runs_on)
    if rows.next_observations is not None:
        last = columns.put(last, is_step, columns.take(rows.next_observations, last_rows[is_step]))
    return columns.put(last, is_unknown, columns.zeros(last, int(is_unknown.sum())))


def _as_infos(others: UnreadArrays, count: int, doubts: list[str]) -> UnreadArrays:
    """Those with `count` rows. D4RL's group `infos` is unpacked, where no name is taken."""
    group = others.get("infos")
    if isinstance(group, dict) and others.keys().isdisjoint(group):
        others = {key: value for key, value in others.items() if key != "infos"} | group
    infos: UnreadArrays = {}
    for key, value in others.items():
        if isinstance(value, dict):
            infos[key] = _as_infos(value, count, doubts)
        elif value.shape[:1] == (count,):
            infos[key] = value
        else:
            doubts.append(f"{key!r} does not have {count} rows; it is left out")
    return infos
