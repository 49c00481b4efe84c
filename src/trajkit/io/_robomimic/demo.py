"""One demo of a robomimic file: finding and checking its arrays, and reading them."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from trajkit._util.extras import require
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import InfoColumns, KeyPath, check_rewards, columns
from trajkit.io import _hdf5
from trajkit.io._demonstrations import are_frames, check_memory, make_episode
from trajkit.io._spaces import space_of

if TYPE_CHECKING:
    import h5py

_NOT_INFOS = ("obs", "next_obs", "states", "initial_state", "actions", "rewards")


@dataclasses.dataclass
class Demo:
    """One demo's datasets, in nested dicts, all with `length` rows.

    Attributes:
        initial_state: Isaac Lab's `states` are those after each action, and this one comes first.
    """

    length: int
    observations: dict[str, object]
    next_observations: dict[str, Any] | None
    initial_state: object
    actions: object
    rewards: h5py.Dataset | None
    infos: dict[str, object]
    episode_infos: InfoColumns

    @classmethod
    def find(cls, data: h5py.Group, name: str, keys: list[str] | None) -> Demo:
        group = _hdf5.group_in(data, name)
        arrays = {} if group is None else _hdf5.datasets_in(group)
        actions = [leaf for _, leaf in columns.leaves(arrays.get("actions", {}))]
        if group is None or not actions or not any(actions[0].shape[:1]):
            raise ValueError(
                f"{name} has no actions, as if its recorder was killed. Leave it out with episodes."
            )
        seen, following = (
            tree if isinstance(tree, dict) else {"obs": tree}
            for tree in (arrays.get("obs", {}), arrays.get("next_obs", {}))
        )
        states = {"states": arrays["states"]} if "states" in arrays else {}
        observations = (seen or states) if keys is None else _select(states | seen, keys, name)
        if not list(columns.leaves(observations)):
            raise ValueError(f"{name} has no observations to read, in `obs` or `states`")
        following = _like(observations, following)
        is_state = "states" in observations and "states" not in seen
        initial = _like(arrays["states"], arrays.get("initial_state")) if is_state else None

        length = int(group.attrs.get("num_samples", len(actions[0])))
        rewards = arrays.get("rewards")
        for _, leaf in columns.leaves((observations, following or {}, arrays["actions"], rewards)):
            if leaf is not None and leaf.shape[:1] != (length,):
                raise ValueError(
                    f"{name} has {length} steps, but {leaf.name} has shape {leaf.shape}"
                )
            if leaf is not None and leaf.dtype.kind not in "biuf":
                raise ValueError(f"{leaf.name} is not numbers. Choose the observations with keys.")
        for _, leaf in columns.leaves((observations, arrays["actions"])):
            _hdf5.check_written(leaf)
        infos = {
            "done" if key == "dones" else key: tree
            for key, tree in arrays.items()
            if key not in _NOT_INFOS
            and all(leaf.shape[:1] == (length,) for _, leaf in columns.leaves(tree))
        }
        outcome: InfoColumns = {}
        if "success" in group.attrs:
            outcome["success"] = np.array([bool(group.attrs["success"])])
        return cls(
            length, observations, following, initial, arrays["actions"], rewards, infos, outcome
        )

    @property
    def has_final(self) -> bool:
        has_only_states = self.initial_state is not None and len(self.observations) == 1
        return has_only_states or self.next_observations is not None

    def forms(self) -> dict[KeyPath, tuple[int, ...]]:
        """The shape of a row of each array."""
        fields = {"obs": self.observations, "actions": self.actions, "infos": self.infos}
        return {key: leaf.shape[1:] for key, leaf in columns.leaves(fields)}

    def step_bytes(self) -> int:
        return columns.n_bytes((self.observations, self.actions, self.infos)) // self.length

    def read_rewards(self) -> np.ndarray:
        size = 8 * self.length if self.rewards is None else self.rewards.nbytes
        check_memory(size, f"A demo of {self.length:,} steps", "Leave it out with episodes.")
        if self.rewards is None:
            return np.zeros(self.length)
        rewards = self.rewards[()]
        return check_rewards(rewards[:, 0] if rewards.shape[1:] == (1,) else rewards, self.length)

    def read(
        self,
        env_spec: EnvSpec | None,
        last_type: int,
        infos: set[object],
        task: InfoColumns,
        image_size: tuple[int, int] | None,
    ) -> TrajectoryBatch:
        observations, actions = _read(self.observations), _read(self.actions)
        final = self.next_observations and _read(self.next_observations, slice(-1, None))
        if self.initial_state is not None:
            states = columns.concatenate([_read(self.initial_state), observations["states"]])
            observations["states"] = columns.take(states, slice(-1))
            if self.has_final:
                final = {"states": columns.take(states, slice(-1, None))}
        if image_size is not None:
            observations, final = (
                tree and columns.map_leaves(lambda leaf: _resized(leaf, image_size), tree)
                for tree in (observations, final)
            )
        env_infos = _read({key: tree for key, tree in self.infos.items() if key in infos})
        if "done" in env_infos:
            env_infos["done"] = env_infos["done"] != 0
        return make_episode(
            env_spec or EnvSpec(space_of(observations), space_of(actions)),
            observations,
            actions,
            self.read_rewards(),
            last_type,
            last_observations=final,
            env_infos=env_infos,
            episode_infos=task | self.episode_infos,
        )


def _resized(array: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    require("av", "lerobot")
    from trajkit.io._lerobot.frames import resize

    return resize(array, size) if are_frames(array) else array


def _select(arrays: dict[str, Any], keys: list[str], name: str) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    for key in keys:
        *parents, last = key.split("/")
        source, target = arrays, chosen
        for parent in parents:
            source = source[parent] if isinstance(source.get(parent), dict) else {}
            target = target.setdefault(parent, {})
        if last not in source:
            raise ValueError(f"{name} has no observation {key!r}, but {list(arrays)}")
        target[last] = source[last]
    return chosen


def _like(model: object, arrays: object) -> Any:
    """The datasets that match those of `model`, or None unless it has them all."""
    found = dict(columns.leaves({} if arrays is None else arrays))
    paths = [path for path, leaf in columns.leaves(model)]
    if not all(path in found for path in paths):
        return None
    ordered = iter(paths)
    return columns.map_leaves(lambda _: found[next(ordered)], model)


def _read(datasets: object, rows: slice = slice(None)) -> Any:
    return columns.map_leaves(lambda dataset: dataset[rows], datasets)
