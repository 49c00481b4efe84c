"""Writing episodes as a local Minari dataset."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from trajkit._util.files import atomic_directory
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import (
    TERMINAL,
    TIMEOUT,
    Columns,
    columns,
    common_spec,
    kind_of,
    starts_mid_episode,
    totals,
)
from trajkit.io._dataset import Dataset
from trajkit.io._episodes import Episodes
from trajkit.io._fragments import join_fragments
from trajkit.io._minari import OUR_METADATA, import_minari, namespace_of
from trajkit.io._minari_infos import write_infos
from trajkit.io._text_spaces import with_text_spaces
from trajkit.io._values import encode
from trajkit.spaces import to_akro, to_gymnasium

if TYPE_CHECKING:
    import gymnasium
    from gymnasium.envs.registration import EnvSpec as GymnasiumSpec
    from minari import MinariDataset

_METADATA = (
    "algorithm_name",
    "author",
    "author_email",
    "code_permalink",
    "description",
    "ref_max_score",
    "ref_min_score",
    "requirements",
)


def to_minari(
    batches: TrajectoryBatch | Dataset | Episodes | Iterable[TrajectoryBatch],
    dataset_id: str,
    *,
    env: str | GymnasiumSpec | gymnasium.Env | None = None,
    drop_unknown: bool = False,
    **metadata: str | float | Iterable[str] | None,
) -> MinariDataset:
    """Write a local Minari dataset atomically, and return its MinariDataset.

    Fragments are joined into episodes by their provenance. One whose ending never comes is marked
    truncated, as Minari's own are, and `from_minari` gives it back as the fragment that it was.
    Images are kept exactly. A None in the infos is written as absent; other infos that HDF5 cannot
    hold raise ValueError, naming the key.

    Minari's `infos` get T + 1 rows: `episode_infos`, and then `env_infos`. `infos["agent_infos"]`
    has each row beside its observation. A whole episode's `provenance` and `episode_totals` are
    not stored, nor is a Discrete space's dtype.

    Args:
        batches: A batch, a Dataset, Episodes or an iterable of batches. Only unfinished episodes
            are kept in memory.
        dataset_id: As in "cartpole/expert-v0". It must not exist yet.
        env: A Gymnasium id, spec or env, for Minari's `recover_environment`.
        drop_unknown: Minari needs every final observation, so an episode whose last one is unknown
            raises ValueError. With this, its last step is left out and it is marked truncated.
        **metadata: Minari's `algorithm_name`, `author`, `author_email`, `code_permalink`,
            `description`, `ref_max_score`, `ref_min_score` and `requirements`.
    """
    minari = import_minari()
    namespace = namespace_of(minari, dataset_id)
    checked = _check_metadata(metadata)
    target = minari.storage.get_dataset_path(dataset_id)
    if target.exists():
        raise FileExistsError(
            f"Minari already has {dataset_id}, at {target}. Use another id, or call "
            f"minari.delete_dataset({dataset_id!r})."
        )
    episodes = _with_final_observations(join_fragments(batches), drop_unknown)
    if (first := next(episodes, None)) is None:
        raise ValueError("Give at least one TrajectoryBatch to to_minari")
    spec = with_text_spaces(first.env_spec, first)

    def to_buffer(episode: TrajectoryBatch) -> object:
        nonlocal spec
        spec = common_spec([spec, with_text_spaces(episode.env_spec, like=spec)])
        return minari.data_collector.EpisodeBuffer(**_buffer_arguments(episode, spec))

    # Minari's own functions write in place, so a failure would leave the id taken.
    with atomic_directory(target, build_in=minari.storage.get_dataset_path()) as temporary:
        storage = minari.dataset.minari_storage.MinariStorage.new(
            os.path.join(temporary, "data"),
            _minari_space(minari, spec, "observation_space"),
            _minari_space(minari, spec, "action_space"),
            _gymnasium_spec(env),
            jpeg_encoding=False,
        )
        storage.update_metadata(
            {**checked, "dataset_id": dataset_id, "minari_version": minari.__version__}
        )
        storage.update_episodes(map(to_buffer, itertools.chain([first], episodes)))
        storage.update_metadata({OUR_METADATA: {"max_episode_length": spec.max_episode_length}})
        if namespace and namespace not in minari.namespace.list_local_namespaces():
            minari.namespace.create_namespace(namespace)
    return minari.load_dataset(dataset_id)


def _check_metadata(metadata: dict[str, Any]) -> dict[str, object]:
    checked: dict[str, object] = {}
    for key, value in metadata.items():
        if key not in _METADATA:
            raise TypeError(f"to_minari takes the metadata {', '.join(_METADATA)}, not {key!r}")
        if value is None:
            continue
        if key.endswith("_score"):
            checked[key] = float(value)
        elif key.startswith("author") or key == "requirements":
            names = [value] if isinstance(value, str) else list(value)
            checked[key] = names if key == "requirements" else set(names)
        elif isinstance(value, str):
            checked[key] = value
        else:
            raise TypeError(f"{key} must be text, but got {value!r:.60}")
    return checked


def _gymnasium_spec(env: object) -> object:
    import gymnasium

    spec = gymnasium.spec(env) if isinstance(env, str) else getattr(env, "spec", env)
    if env is not None and not isinstance(spec, gymnasium.envs.registration.EnvSpec):
        raise TypeError(f"env must be a Gymnasium id, a spec or an env that has one, not {env!r}")
    return spec


def _minari_space(minari: ModuleType, env_spec: EnvSpec, side: str) -> gymnasium.Space:
    space = to_gymnasium(getattr(env_spec, side))
    try:
        minari.serialization.serialize_space(space)
        _check_keys(space)
    except (NotImplementedError, TypeError) as error:
        raise ValueError(f"Minari cannot hold the {side}: {error}") from None
    return space


def _check_keys(space: Any) -> None:
    """Minari would write such a key as a path, and then fail to read it."""
    kind = kind_of(space)
    if kind == "dict":
        for key in space.spaces:
            if not isinstance(key, str) or key in ("", ".") or "/" in key or "\0" in key:
                raise TypeError(f"its key {key!r} is not a name that HDF5 allows")
    if kind in ("dict", "tuple"):
        for part in space.spaces.values() if kind == "dict" else space.spaces:
            _check_keys(part)


def _with_final_observations(
    episodes: Iterable[TrajectoryBatch], drop_unknown: bool
) -> Iterator[TrajectoryBatch]:
    for number, episode in enumerate(episodes):
        if episode.last_observation_known[0]:
            yield episode
        elif not drop_unknown:
            raise ValueError(
                f"Minari needs every final observation, but that of episode {number} is "
                "unknown (see batch.last_observation_known). Give drop_unknown=True to leave "
                "out the last step of such episodes, with its reward, and mark them truncated."
            )
        elif episode.n_steps > 1:
            shorter = episode.chunk(episode.n_steps - 1)[0]
            yield shorter.replace(step_types=np.append(shorter.step_types[:-1], TIMEOUT))


def _buffer_arguments(episode: TrajectoryBatch, spec: EnvSpec) -> dict[str, object]:
    """Those of Minari's EpisodeBuffer."""
    truncations = np.zeros(episode.n_steps, bool)
    truncations[-1] = not episode.terminals[-1]
    seen = columns.concatenate([episode.observations, episode.last_observations])
    return {
        "observations": _unflattened("observations", seen, spec.observation_space),
        "actions": _unflattened("actions", episode.actions, spec.action_space),
        "rewards": episode.rewards,
        "terminations": episode.terminals,
        "truncations": truncations,
        "infos": write_infos(episode),
        "options": {OUR_METADATA: _note_on(episode)},
    }


def _note_on(episode: TrajectoryBatch) -> str:
    """What Minari has no place for."""
    note: dict[str, object] = {
        "max_episode_length": episode.env_spec.max_episode_length,
        "has_start": not starts_mid_episode(episode)[0],
        "has_ending": bool(episode.step_types[-1] >= TERMINAL),
    }
    if not (note["has_start"] and note["has_ending"]):
        fields = {"provenance": episode.provenance, "history": episode.history}
        note["fields"] = encode(
            fields | {"episode_totals": totals.compacted(episode.episode_totals)}
        )
    return json.dumps(note)


def _unflattened(field: str, samples: Columns, space: Any) -> object:
    """Samples in the space's own form. Minari knows no flat one."""
    if isinstance(samples, Mapping):
        return {key: _unflattened(field, samples[key], space.spaces[key]) for key in samples}
    if isinstance(samples, tuple):
        return tuple(_unflattened(field, *pair) for pair in zip(samples, space.spaces))
    if kind_of(space) == "other":  # Text
        return samples.tolist()
    if samples.shape[1:] == space.shape:
        return samples
    space = to_akro(space)
    restored = space.unflatten_n(samples)
    if not columns.equal(space.flatten_n(restored), samples):
        raise ValueError(
            f"Minari cannot hold these {field}: they are flat, and no sample of {space} flattens "
            "to them. Describe them with a Box, through batch.replace(env_spec=...)."
        )
    return restored
