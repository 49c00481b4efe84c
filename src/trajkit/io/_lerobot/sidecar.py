"""What LeRobot has no place for, in a Dataset beside its metadata.

Trajectory i is episode i's last step, with the spaces and the final observation. Its
`episode_infos` hold the episode's other fields, whole, with a leading axis of 1.
"""

import pathlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import Columns, InfoColumns, columns, has_ending, totals
from trajkit.io._container import FormatError
from trajkit.io._dataset import Dataset
from trajkit.io._lerobot.folder import ListedEpisode, reading
from trajkit.io._spaces import space_of
from trajkit.spaces import to_akro

NAME = pathlib.PurePath("meta/trajkit.traj")

_FIELDS = ("env_infos", "agent_infos", "episode_infos", "last_agent_infos", "provenance", "history")
_DERIVED_INFOS = ("done", "truncated", "success", "timestamp")


class Extras(NamedTuple):
    """Of one episode: arguments of TrajectoryBatch, and its final observation if that is known."""

    fields: dict[str, Any]
    final: dict[str, np.ndarray] | None
    has_ending: bool


class Sidecar:
    """Episodes that LeRobot has added since are not in it, but take the same form."""

    def __init__(self, folder: pathlib.Path) -> None:
        with reading(folder / NAME):
            self._dataset = Dataset(folder / NAME)
            self._model = self._dataset[0]
            self._like = _as_dict(self._model.observations)

    def in_their_form(
        self, observations: dict[str, np.ndarray], actions: dict[str, np.ndarray]
    ) -> tuple[dict[str, np.ndarray], Columns]:
        """LeRobot has `[T, 1]` for what was `[T]`, and no nesting."""

        def shaped(array: np.ndarray, like: np.ndarray) -> np.ndarray:
            return array.reshape(len(array), *like.shape[1:])

        model = self._model
        leaves = named_leaves("action", model.actions, model.env_spec.action_space)
        try:
            parts = iter([actions[name] for name, _, _ in leaves])
            return (
                {key: shaped(each, self._like[key]) for key, each in observations.items()},
                columns.map_leaves(lambda like: shaped(next(parts), like), model.actions),
            )
        except (KeyError, ValueError):
            raise self._mismatch("the features") from None

    def env_spec(self, observations: dict[str, np.ndarray]) -> EnvSpec:
        """With the spaces that were written, except for frames of another size."""
        spec = self._model.env_spec
        # Their order is kept too, since `flatten` follows it.
        spaces = dict.fromkeys(key for key in spec.observation_space.spaces if key in observations)
        for key, array in observations.items():
            like = self._like.get(key)
            is_same = like is not None and like.shape[1:] == array.shape[1:]
            spaces[key] = spec.observation_space.spaces[key] if is_same else space_of(array)
        observation_space = to_akro(SimpleNamespace(spaces=spaces))
        return EnvSpec(observation_space, spec.action_space, spec.max_episode_length)

    def read(
        self,
        episode: ListedEpisode,
        states: dict[str, np.ndarray],
        actions: Columns,
        infos: InfoColumns,
    ) -> Extras:
        """The other arguments are what the dataset's own files have."""
        if episode.number >= len(self._dataset):
            return Extras({"env_infos": infos}, None, True)
        packed = self._dataset[episode.number]
        fields = dict(columns.map_leaves(lambda leaf: leaf[0], packed.episode_infos))
        last_step = {key: _as_dict(packed.observations)[key] for key in states}, packed.actions
        if len(fields["step_types"]) != episode.length or not columns.equal(
            columns.take((states, actions), slice(-1, None)), last_step
        ):
            raise self._mismatch(f"episode {episode.number}")
        added = {key: each for key, each in infos.items() if key not in _DERIVED_INFOS}
        fields["env_infos"] = {**fields.get("env_infos", {}), **added}
        final = _as_dict(packed.last_observations) if packed.last_observation_known[0] else None
        return Extras(fields, final, bool(has_ending(packed)[0]))

    def _mismatch(self, what: str) -> FormatError:
        return FormatError(
            f"{self._dataset.path} does not match {what}, so the dataset has been edited. Delete "
            "that file to read it without its final observations."
        )


def pack(episode: TrajectoryBatch) -> TrajectoryBatch:
    fields = {name: getattr(episode, name) for name in _FIELDS}
    fields["episode_totals"] = totals.compacted(episode.episode_totals)
    fields = {name: value for name, value in fields.items() if value}
    last = slice(-1, None)
    return TrajectoryBatch(
        episode.env_spec,
        columns.take(episode.observations, last),
        episode.last_observations,
        columns.take(episode.actions, last),
        episode.rewards[last],
        {},
        {},
        episode.step_types[last],
        [1],
        episode_infos=columns.map_leaves(
            lambda leaf: leaf[None], {**fields, "step_types": episode.step_types}
        ),
        last_observation_known=episode.last_observation_known,
    )


def named_leaves(name: str, samples: Columns, space: Any) -> Iterator[tuple[str, np.ndarray, Any]]:
    """Each array with its space, under `name` and its keys, joined by dots."""
    if isinstance(samples, np.ndarray):
        yield name, samples, space
        return
    for key, child in samples.items() if isinstance(samples, dict) else enumerate(samples):
        yield from named_leaves(f"{name}.{key}" if name else str(key), child, space.spaces[key])


def _as_dict(observations: Columns) -> dict[str, np.ndarray]:
    return {str(name): array for (name,), array in columns.leaves(observations)}
