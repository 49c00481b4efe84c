"""Separate envs as lanes."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from trajkit.data import EnvSpec
from trajkit.data import _columns as columns
from trajkit.data._columns import Columns
from trajkit.data._infos import snapshot_info, stack_infos, stack_samples
from trajkit.data._spec import common_spec
from trajkit.data._validation import check_samples
from trajkit.envs._protocol import NO_LANES, NO_LIMIT, BatchedEnv, Infos, smallest
from trajkit.envs._single import SingleEnv
from trajkit.spaces import to_akro

_SCALARS = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32})


class EnvList(BatchedEnv):
    """One env a lane. Lanes can idle, and any limit can be honoured."""

    def __init__(self, envs: Sequence[SingleEnv], limit: int | None) -> None:
        self._envs = list(envs)
        self._steps = [env.step for env in envs]
        limits = [smallest(env.limit, limit) for env in envs]
        self.limits = np.array([NO_LIMIT if own is None else own for own in limits])
        spec = common_spec(
            [
                EnvSpec(each.env.observation_space, each.env.action_space, own)
                for each, own in zip(envs, limits)
            ]
        )
        self.spec = EnvSpec(
            to_akro(spec.observation_space), to_akro(spec.action_space), spec.max_episode_length
        )
        self._observations: Columns = None
        self._shape: tuple[int, ...] | None = None  # of the observations, if they are one array
        self._is_careful = True
        self._no_infos: list[Any] = [columns.EMPTY] * len(envs)

    def seed(self, seeds: Sequence[int]) -> None:
        for env, seed in zip(self._envs, seeds):
            env.seed(seed)

    def restart(self) -> None:
        self._observations = None

    def reset(self, lanes: np.ndarray) -> tuple[Columns, np.ndarray, dict[Any, Any]]:
        observations = self._observations
        is_plain = type(observations) is np.ndarray
        observations = observations.copy() if is_plain else _copy(observations)
        others, infos = {}, []
        for lane in lanes.tolist():
            observation, info = self._envs[lane].reset()
            if (
                is_plain
                and type(observation) is np.ndarray
                and observation.dtype is observations.dtype
                and observation.shape == observations.shape[1:]
            ):
                observations[lane] = observation
            else:
                others[lane] = _snapshot(observation)
            infos.append(snapshot_info(info) if info else None)
        if others:
            observations = self._write(observations, list(others), list(others.values()))
        self._observations = observations
        return (
            observations,
            lanes,
            stack_infos([info or {} for info in infos]) if any(infos) else {},
        )

    def step(
        self, actions: Columns, lanes: np.ndarray | None
    ) -> tuple[Columns, np.ndarray, np.ndarray, Any, Infos]:
        steps = self._steps
        chosen = range(len(steps)) if lanes is None else lanes.tolist()
        # Envs get copies, since some clip their action in place. A scalar is one already.
        if type(actions) is not np.ndarray:
            actions = columns.snapshot(actions)
            actions = [columns.take(actions, lane) for lane in chosen]
        elif lanes is not None:
            actions = actions.take(lanes, 0)
        elif actions.ndim > 1:
            actions = actions.copy()
        if lanes is not None:
            steps = [steps[lane] for lane in chosen]

        results: list[Any] = []
        infos = blank = self._no_infos if lanes is None else self._no_infos[: len(steps)]
        if self._is_careful:
            self._step_carefully(steps, actions, results, infos := blank.copy())
        else:
            for step, action in zip(steps, actions):
                result = step(action)
                if result[4]:
                    infos = blank.copy() if infos is blank else infos
                    infos[len(results)] = snapshot_info(result[4])
                results.append(result)
        samples, rewards, terminated, truncated, _ = zip(*results)

        observations, paid = None, np.array(rewards)
        if lanes is not None:
            paid = columns.put(columns.zeros(paid, len(self._steps)), lanes, paid)
        elif self._shape is not None:
            try:
                observations = np.array(samples)
            except ValueError:
                observations = None  # for `_write` to explain
        if observations is None or observations.shape != self._shape:
            observations = self._write(_copy(self._observations), list(chosen), samples)
        self._observations = observations
        if not (any(terminated) or any(truncated)):
            return observations, paid, NO_LANES, (), infos
        ended = [row for row, result in enumerate(results) if result[2] or result[3]]
        terminals = [bool(terminated[row]) for row in ended]
        return (
            observations,
            paid,
            np.array(ended) if lanes is None else lanes[ended],
            terminals,
            infos,
        )

    def _step_carefully(
        self, steps: Any, actions: Any, results: list[Any], infos: list[Any]
    ) -> None:
        """Copy each env's results before the next steps, until it is clear that none share memory.

        Envs may all write into one buffer, such as a global one in a simulator.
        """
        given = []
        for step, action in zip(steps, actions):
            observation, reward, terminated, truncated, info = step(action)
            if info:
                infos[len(results)] = snapshot_info(info)
            results.append((_snapshot(observation), _snapshot(reward), terminated, truncated, None))
            given += observation, reward
        if self._shape is not None and len(steps) >= min(2, len(self._steps)):
            arrays = [value for value in given[:4] if type(value) not in _SCALARS]
            self._is_careful = any(type(value) is not np.ndarray for value in arrays) or any(
                itertools.starmap(np.may_share_memory, itertools.combinations(arrays, 2))
            )

    def _write(self, observations: Columns, lanes: list[int], samples: Sequence[Any]) -> Columns:
        """Put samples of any form into those rows of `observations`, or make the first ones."""
        try:
            new = stack_samples(self.spec.observation_space, samples)
            if observations is not None:
                rows = np.array(lanes)
                return columns.map_leaves(lambda old, own: _put(old, rows, own), observations, new)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ValueError(
                f"The env's observations must conform to observation_space, "
                f"{self.spec.observation_space}, and keep their shape: {error}"
            ) from None
        check_samples("observations", new, self.spec, "observation_space", len(lanes))
        # A lane that has not begun shows a real observation, which any policy can take.
        source = np.zeros(len(self._envs), np.int64)
        source[lanes] = np.arange(len(lanes))
        observations = columns.take(new, source)
        is_plain = type(new) is np.ndarray and new.dtype.kind in "biuf"
        self._shape = observations.shape if is_plain else None
        return observations


def _copy(observations: Columns) -> Columns:
    return None if observations is None else columns.map_leaves(np.ndarray.copy, observations)


def _put(old: np.ndarray, rows: np.ndarray, new: np.ndarray) -> np.ndarray:
    if new.shape[1:] != old.shape[1:]:  # numpy would broadcast some
        raise ValueError(f"got shape {new.shape[1:]} after shape {old.shape[1:]}")
    return columns.put(old, rows, new)


def _snapshot(observation: Any) -> Any:
    if type(observation) in _SCALARS:
        return observation
    if type(observation) in (dict, tuple):
        return columns.map_leaves(_snapshot, observation)
    if hasattr(observation, "__array__"):
        return columns.snapshot(observation)
    return copy.deepcopy(observation)
