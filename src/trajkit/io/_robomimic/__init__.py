"""Reading robomimic's HDF5 files, which Isaac Lab, LIBERO and MimicGen write too."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from trajkit._util.files import Path
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import TIMEOUT, InfoColumns, KeyPath, columns
from trajkit.io import _hdf5
from trajkit.io._demonstrations import Demonstrations, are_frames, choose_ending, choose_episodes
from trajkit.io._robomimic.demo import Demo

if TYPE_CHECKING:
    import h5py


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
    each step, are env infos too. `episode_infos` has the env's name as `task_name`, and
    Isaac Lab's `success`. Isaac Lab records `states` after each action, so they are moved one step
    later, behind its `initial_state`.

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
        return "actions" not in file and _hdf5.group_in(file, "data") is not None


def open_robomimic(
    path: Path,
    episodes: Iterable[int] | None = None,
    *,
    split: str | None = None,
    keys: Iterable[str] | None = None,
    ending: str | None = None,
    cameras: list[str] | None = None,
    image_size: tuple[int, int] | None = None,
) -> Demonstrations:
    """Check the chosen demos, and read only their rewards."""
    keys = keys if keys is None else [keys] if isinstance(keys, str) else list(keys)
    with _hdf5.open_hdf5(path) as file:
        if (data := _hdf5.group_in(file, "data")) is None:
            raise ValueError("it has no group `data`, so it is not robomimic's. See from_arrays.")
        names = _names(file, data, split)
        numbers = choose_episodes(episodes, len(names), path)
        names = [names[position] for position in numbers]
        if cameras is not None:
            keys = _keys_with(cameras, Demo.find(data, names[0], keys))
        lengths, endings, forms = [], [], []
        for name in names:
            demo = Demo.find(data, name, keys)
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
                episode = Demo.find(file["data"], name, keys).read(
                    env_spec, last_type, infos, task, image_size
                )
                env_spec = episode.env_spec
                yield episode
                del episode

    return Demonstrations(path, lengths, step_bytes, read, "keys", numbers)


def _names(file: h5py.File, data: h5py.Group, split: str | None) -> list[str]:
    """Those of the demos, by their numbers. HDF5 puts demo_10 before demo_2."""
    names = list(data)
    if split is not None:
        masks = _hdf5.group_in(file, "mask")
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


def _keys_with(cameras: list[str], demo: Demo) -> list[str]:
    """Those of its observations, less the other cameras."""
    arrays = {"/".join(map(str, key)): leaf for key, leaf in columns.leaves(demo.observations)}
    names = {key: key.rpartition("/")[2] for key in arrays if are_frames(arrays[key])}
    if missing := set(cameras) - set(names.values()):
        raise ValueError(f"it has no camera {min(missing)!r}, but {list(names.values())}")
    return [key for key in arrays if key not in names or names[key] in cameras]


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
