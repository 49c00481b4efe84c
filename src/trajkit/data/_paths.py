"""Batches as garage-style path dicts, and back."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from trajkit.data import _columns as columns
from trajkit.data import _totals
from trajkit.data import _validation as validation
from trajkit.data._infos import snapshot_columns, snapshot_info, stack_infos
from trajkit.data._nested import Columns
from trajkit.data._spec import EnvSpec
from trajkit.data._trajectory_columns import TrajectoryColumns

Batch = TypeVar("Batch", bound=TrajectoryColumns)

# In a path's `episode_totals`: the columns that they came from, to tell if the caller changed any.
_SOURCES = "sources"


def write_paths(batch: TrajectoryColumns, per_step: Sequence[str]) -> list[dict[str, Any]]:
    """A dict for each trajectory, with the columns `per_step` and what logs need of the rest."""
    flat = {name: getattr(batch, name) for name in per_step}
    whole = {
        name: own for name in ("episode_infos", "episode_totals") if (own := getattr(batch, name))
    }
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
        paths.append(path)
    return paths


def read_paths(
    cls: Callable[..., Batch], env_spec: EnvSpec, paths: Sequence[Mapping[str, object]]
) -> list[Batch]:
    """A one-trajectory batch for each path, made by the constructor `cls`."""
    validation.check_spec(env_spec)
    if not len(paths):
        raise ValueError("Give at least one path to from_trajectory_list")
    batches, guessed = [], []
    for index, path in enumerate(paths):
        try:
            batch, has_final = _read_path(cls, env_spec, path)
        except ValueError as error:
            raise ValueError(f"In paths[{index}]: {error}") from None
        batches.append(batch)
        if not has_final and not batch.terminals[-1]:
            guessed.append(index)
    if guessed:
        warnings.warn(
            f"{len(guessed)} paths, such as paths[{guessed[0]}], do not end in TERMINAL and lack "
            "their final observation, so the one before it is used instead. Give T + 1 "
            "observations, or next_observations, if you bootstrap from it.",
            stacklevel=3,
        )
    return batches


def _read_path(
    cls: Callable[..., Batch], env_spec: EnvSpec, path: Mapping[str, Any]
) -> tuple[Batch, bool]:
    """The batch, and whether the path had its true final observation."""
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
    observations = final = read("observations", steps + has_final)
    if not has_final and "next_observations" in path:
        final, has_final = read("next_observations", steps), True
    if "step_types" in path:
        endings = {"step_types": path["step_types"]}
    else:
        endings = {"terminals": columns.as_array(path["dones"]).astype(bool)}
    fields = {
        **path,
        "env_infos": _read_infos(path.get("env_infos")),
        "episode_infos": _read_reset_info(path.get("episode_infos")),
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
        provenance=path.get("provenance"),
        episode_totals=_read_totals(fields),
        copy=True,
        **endings,
    )
    return batch, has_final


def _read_totals(path: Mapping[str, Any]) -> dict[str, np.ndarray]:
    totals = dict(path.get("episode_totals") or {})
    before, now = totals.pop(_SOURCES, {}), _sources_in(path)
    return _totals.still_true(
        totals, {key: columns.equal(before.get(key), now[key]) for key in now}
    )


def _sources_in(path: Mapping[str, object]) -> _totals.Sources:
    rewards = columns.as_array(path["rewards"])
    return _totals.sources(rewards, path.get("env_infos"), path.get("episode_infos"))


def _read_reset_info(info: object) -> object:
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
