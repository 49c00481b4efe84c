"""Batches as garage-style path dicts, and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from trajkit.data import _columns as columns
from trajkit.data import _history, _totals
from trajkit.data import _validation as validation
from trajkit.data._infos import snapshot_columns, snapshot_info, stack_infos
from trajkit.data._nested import Columns
from trajkit.data._spec import EnvSpec
from trajkit.data._step_type import TERMINAL
from trajkit.data._trajectory_columns import TrajectoryColumns, inner_terminals

Batch = TypeVar("Batch", bound=TrajectoryColumns)

_PER_TRAJECTORY = ("episode_infos", "last_agent_infos", "history", "episode_totals")
# In a path's totals and history: the columns that they go with, to tell if the caller changed any.
_SOURCES = "sources"


def write_paths(batch: TrajectoryColumns, per_step: Sequence[str]) -> list[dict[str, Any]]:
    """A dict for each trajectory, with the columns `per_step` and one row of the others."""
    flat = {name: getattr(batch, name) for name in per_step}
    whole = {name: own for name in _PER_TRAJECTORY if (own := getattr(batch, name))}
    if not batch.last_observation_known.all():
        whole["last_observation_known"] = batch.last_observation_known
    if len(inner_terminals(batch)):
        flat["dones"] = batch.terminals
    if batch.provenance and (batch.episode_totals or not batch.is_whole.all()):
        whole["provenance"] = batch.provenance
    paths = []
    for index, rows in enumerate(map(slice, batch._starts, batch._stops)):
        path: dict[str, Any] = columns.take(flat, rows) | columns.take(
            whole, np.s_[index : index + 1]
        )
        if "episode_totals" in path:
            views: object = columns.map_leaves(np.ndarray.view, _sources_in(path))
            path["episode_totals"] = _totals.compacted(path["episode_totals"]) | {_SOURCES: views}
        if "history" in path:
            own = {key: path[_history.SOURCES[key]] for key in path["history"]}
            path["history"][_SOURCES] = columns.map_leaves(np.ndarray.view, own)
        paths.append(path)
    return paths


def read_paths(
    cls: Callable[..., Batch], env_spec: EnvSpec, paths: Sequence[Mapping[str, object]]
) -> list[Batch]:
    """A one-trajectory batch for each path, made by the constructor `cls`."""
    validation.check_spec(env_spec)
    if not len(paths):
        raise ValueError("Give at least one path to from_trajectory_list")
    batches = []
    for index, path in enumerate(paths):
        try:
            batches.append(_read_path(cls, env_spec, path))
        except ValueError as error:
            raise ValueError(f"In paths[{index}]: {error}") from None
    return batches


def _read_path(cls: Callable[..., Batch], env_spec: EnvSpec, path: Mapping[str, Any]) -> Batch:
    if missing := [key for key in ("observations", "actions", "rewards") if key not in path]:
        raise ValueError(f"expected {', '.join(missing)}, but got only {list(path)}")
    if "step_types" not in path and "dones" not in path:
        raise ValueError(f"expected step_types or dones, but got only {list(path)}")
    steps = len(path["rewards"])
    if not steps:
        raise ValueError("a trajectory needs at least one step, but rewards is empty")

    def read(key: str, rows: int) -> Columns:
        return validation.check_samples(key, path[key], env_spec, "observation_space", rows)

    has_final = columns.n_rows(path["observations"]) == steps + 1
    observations = read("observations", steps + has_final)
    if has_final:
        final, known = observations, path.get("last_observation_known")
    elif "next_observations" in path:
        final, known = read("next_observations", steps), path.get("last_observation_known")
    else:
        final, known = columns.zeros(observations, 1), [False]
    if "step_types" not in path:
        endings = {"terminals": columns.as_array(path["dones"]).astype(bool)}
    else:
        endings = {"step_types": columns.as_array(path["step_types"])}
        if "dones" in path:
            endings["terminals"] = endings["step_types"] == TERMINAL
    fields = {
        **path,
        "env_infos": _read_infos(path.get("env_infos")),
        "episode_infos": _read_one_info(path.get("episode_infos")),
    }
    batch = cls(
        env_spec,
        columns.take(observations, slice(steps)),
        columns.take(final, slice(-1, None)),
        path["actions"],
        path["rewards"],
        fields["env_infos"],
        _read_infos(path.get("agent_infos")),
        lengths=np.array([steps]),
        episode_infos=fields["episode_infos"],
        last_agent_infos=_read_one_info(path.get("last_agent_infos")),
        history=_read_history(path),
        provenance=path.get("provenance"),
        last_observation_known=known,
        episode_totals=_read_totals(fields),
        copy=True,
        **endings,
    )
    if final is not observations and "next_observations" in path:
        _check_consecutive(batch, final)
    return batch


def _check_consecutive(batch: TrajectoryColumns, given: Columns) -> None:
    """A batch keeps only the last of the next observations that were given."""
    fits = columns.equal_rows(batch.next_observations, given, batch.n_steps) | batch.terminals
    if not fits.all():
        raise ValueError(
            f"next_observations[{fits.argmin()}] is not the next row of observations. Give a path "
            "for each episode, or delete next_observations and give T + 1 observations."
        )


def _read_totals(path: Mapping[str, Any]) -> dict[str, np.ndarray]:
    totals = dict(path.get("episode_totals") or {})
    before, now = totals.pop(_SOURCES, {}), _sources_in(path)
    return _totals.still_true(
        totals, {key: columns.equal(before.get(key), now[key]) for key in now}
    )


def _read_history(path: Mapping[str, Any]) -> dict[str, Columns] | None:
    """Without the parts whose columns were changed, as `replace` drops them."""
    history = dict(path.get("history") or {})
    for key, before in history.pop(_SOURCES, {}).items():
        if not columns.equal(before, path[_history.SOURCES[key]]):
            history.pop(key, None)
    return history or None


def _sources_in(path: Mapping[str, object]) -> _totals.Sources:
    rewards = columns.as_array(path["rewards"])
    return _totals.sources(rewards, path.get("env_infos"), path.get("episode_infos"))


def _read_one_info(info: object) -> object:
    """Columns of one row, from those or from the info itself, as garage's paths have it."""
    leaves = [leaf for _, leaf in columns.leaves(info)]
    if isinstance(info, Mapping) and not all(
        isinstance(leaf, np.ndarray) and leaf.shape[:1] == (1,) for leaf in leaves
    ):
        return _read_infos([info])
    return info


def _read_infos(infos: object) -> object:
    """Columns, from a dict of columns or lists, or from a list of dicts."""
    if isinstance(infos, list):
        return stack_infos([snapshot_info(info) for info in infos])
    return snapshot_columns(infos) if isinstance(infos, Mapping) else infos
