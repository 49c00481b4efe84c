"""Reading robomimic's HDF5 files, which Isaac Lab, LIBERO and MimicGen write too."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from trajkit._util.files import Path
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import TIMEOUT, InfoColumns, KeyPath, check_rewards, columns
from trajkit.io import _hdf5
from trajkit.io._demonstrations import (
    Demonstrations,
    check_memory,
    choose_ending,
    choose_episodes,
    make_episode,
)
from trajkit.io._spaces import space_of

if TYPE_CHECKING:
    import h5py

_NOT_INFOS = ("obs", "next_obs", "states", "initial_state", "actions", "rewards")


def from_robomimic(
    path: Path,
    episodes: Iterable[int] | None = None,
    *,
    split: str | None = None,
    keys: Iterable[str] | None = None,
    ending: str | None = None,
) -> TrajectoryBatch:
    """Read the demos of a robomimic file into one batch, in the order of their numbers.

    Every row is a step. Observations are a Dict of the arrays in `obs`, or else of `states`. The
    final observation is the last of `next_obs`, and without that is marked unknown. Missing rewards
    are 0. `dones` is only the env info `done`, and other arrays that every demo has, with a row for
    each step, are env infos too. The env's name is `episode_infos["task_name"]`.

    Args:
        path: The HDF5 file.
        episodes: Positions among the demos of the file or of `split`, such as `range(10)`.
        split: The name of a list of demos in the group `mask`, such as "train".
        keys: The observations to read: names in `obs`, paths such as "arm/joints", or "states".
        ending: "terminal" or "timeout", for every episode. By default they are TIMEOUT, but it must
            be given if a last step with no final observation holds an episode's only reward.
    """
    return open_robomimic(path, episodes, split=split, keys=keys, ending=ending).to_batch()


def is_robomimic(path: Path) -> bool:
    if _hdf5.first_bytes(path) != _hdf5.HDF5_START:
        return False
    with _hdf5.open_hdf5(path) as file:
        return "actions" not in file and _group(file, "data") is not None


def open_robomimic(
    path: Path,
    episodes: Iterable[int] | None = None,
    *,
    split: str | None = None,
    keys: Iterable[str] | None = None,
    ending: str | None = None,
) -> Demonstrations:
    """Check the chosen demos, and read only their rewards."""
    keys = keys if keys is None else [keys] if isinstance(keys, str) else list(keys)
    with _hdf5.open_hdf5(path) as file:
        if (data := _group(file, "data")) is None:
            raise ValueError("it has no group `data`, so it is not robomimic's. See from_arrays.")
        names = _names(file, data, split)
        names = [names[position] for position in choose_episodes(episodes, len(names), path)]
        lengths, endings, forms = [], [], []
        for name in names:
            demo = _Demo.find(data, name, keys)
            forms.append(demo.forms())
            _check_alike(name, forms[-1], names[0], forms[0])
            rewards, is_known = demo.read_rewards(), demo.has_final
            endings.append(choose_ending(ending, TIMEOUT, rewards, name, is_final_known=is_known))
            lengths.append(demo.length)
        if (
            episodes is None
            and split is None
            and data.attrs.get("total") not in (None, sum(lengths))
        ):
            raise ValueError(
                f"its total is {data.attrs['total']} steps, but its demos have {sum(lengths)}. To "
                f"read them anyway, give episodes=range({len(names)}) (--episodes 0:{len(names)})."
            )
        task = _task(data)
        step_bytes = demo.step_bytes()
    infos = {key[1] for key in forms[0] if key[0] == "infos"}
    infos -= {key[1] for form in forms for key, _ in form.items() ^ forms[0].items()}

    def read() -> Iterator[TrajectoryBatch]:
        env_spec = None
        with _hdf5.open_hdf5(path) as file:
            for name, last_type in zip(names, endings):
                episode = _Demo.find(file["data"], name, keys).read(
                    env_spec, last_type, infos, task
                )
                env_spec = episode.env_spec
                yield episode
                del episode

    return Demonstrations(path, lengths, step_bytes, read, "keys")


@dataclasses.dataclass
class _Demo:
    """One demo's datasets, in nested dicts, all with `length` rows.

    Attributes:
        initial_state: Isaac Lab's `states` are those after each action, and this one comes first.
    """

    length: int
    observations: dict[str, Any]
    next_observations: dict[str, Any] | None
    initial_state: object
    actions: object
    rewards: h5py.Dataset | None
    infos: dict[str, Any]

    @classmethod
    def find(cls, data: h5py.Group, name: str, keys: list[str] | None) -> _Demo:
        group = _group(data, name)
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
        return cls(length, observations, following, initial, arrays["actions"], rewards, infos)

    @property
    def has_final(self) -> bool:
        has_only_states = self.initial_state is not None and len(self.observations) == 1
        return has_only_states or self.next_observations is not None

    def forms(self) -> dict[KeyPath, tuple[int, ...]]:
        """The shape of a row of each array."""
        fields = {"obs": self.observations, "actions": self.actions, "infos": self.infos}
        return {key: leaf.shape[1:] for key, leaf in columns.leaves(fields)}

    def step_bytes(self) -> int:
        leaves = columns.leaves((self.observations, self.actions, self.infos))
        return sum(leaf.nbytes for _, leaf in leaves) // self.length

    def read_rewards(self) -> np.ndarray:
        size = 8 * self.length if self.rewards is None else self.rewards.nbytes
        check_memory(size, f"A demo of {self.length:,} steps", "Leave it out with episodes.")
        if self.rewards is None:
            return np.zeros(self.length)
        rewards = self.rewards[()]
        return check_rewards(rewards[:, 0] if rewards.shape[1:] == (1,) else rewards, self.length)

    def read(
        self, env_spec: EnvSpec | None, last_type: int, infos: set[object], task: InfoColumns
    ) -> TrajectoryBatch:
        observations, actions = _read(self.observations), _read(self.actions)
        final = self.next_observations and _read(self.next_observations, slice(-1, None))
        if self.initial_state is not None:
            states = columns.concatenate([_read(self.initial_state), observations["states"]])
            observations["states"] = columns.take(states, slice(-1))
            if self.has_final:
                final = {"states": columns.take(states, slice(-1, None))}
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
            episode_infos=task,
        )


def _group(parent: h5py.Group, name: str) -> h5py.Group | None:
    found = _hdf5.member(parent, name) if name in parent else None
    return found if isinstance(found, Mapping) else None


def _names(file: h5py.File, data: h5py.Group, split: str | None) -> list[str]:
    """Those of the demos, by their numbers. HDF5 puts demo_10 before demo_2."""
    names = list(data)
    if split is not None:
        masks = _group(file, "mask")
        lists = {} if masks is None else _hdf5.datasets_in(masks)
        if split not in lists:
            raise ValueError(f"it has no split {split!r}, but {list(lists) or 'none at all'}")
        if len(lists[split].shape) != 1 or len(lists[split]) > 10 * len(names):
            raise ValueError(
                f"mask/{split} has the shape {lists[split].shape}, for {len(names)} demos"
            )
        chosen = {name.decode() for name in lists[split][()].astype(bytes)}
        if missing := chosen - set(names):
            raise ValueError(f"mask/{split} names {min(missing)}, which is not in `data`")
        names = list(chosen)
    return sorted(names, key=lambda name: ([*map(int, re.findall(r"\d+", name))], name))


def _select(arrays: dict[str, Any], keys: list[str], name: str) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    for key in keys:
        *parents, last = key.split("/")
        source, target = arrays, chosen
        for parent in parents:
            source, target = source.get(parent), target.setdefault(parent, {})
            if not isinstance(source, dict):
                source = {}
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


def _check_alike(
    name: str, forms: Mapping[KeyPath, object], first: str, model: Mapping[KeyPath, object]
) -> None:
    for key in sorted(forms.keys() | model.keys(), key=str):
        if key[0] != "infos" and forms.get(key) != model.get(key):
            raise ValueError(
                f"rows of {'/'.join(map(str, key))} are {forms.get(key, 'missing')} in {name}, but "
                f"{model.get(key, 'missing')} in {first}. Choose others with keys or episodes."
            )


def _task(data: h5py.Group) -> InfoColumns:
    arguments = json.loads(data.attrs.get("env_args") or "{}")
    name = arguments.get("env_name") if isinstance(arguments, dict) else None
    return {"task_name": np.array([name])} if name and isinstance(name, str) else {}


def _read(datasets: object, rows: slice = slice(None)) -> Any:
    return columns.map_leaves(lambda dataset: dataset[rows], datasets)
