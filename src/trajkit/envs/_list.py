"""Separate envs as lanes."""

import copy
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

    def seed(self, seeds: Sequence[int]) -> None:
        for env, seed in zip(self._envs, seeds):
            env.seed(seed)

    def restart(self) -> None:
        self._observations = None

    def reset(self, lanes: np.ndarray) -> tuple[Columns, np.ndarray, dict[Any, Any]]:
        observations, dtype, shape = self._next_rows()
        others, infos = {}, []
        for lane in lanes.tolist():
            observation, info = self._envs[lane].reset()
            if _fits(observation, dtype, shape):
                observations[lane] = observation
            else:
                others[lane] = _snapshot(observation)
            infos.append(snapshot_info(info) if info else columns.EMPTY)
        self._observations = self._write(observations, others) if others else observations
        return self._observations, lanes, stack_infos(infos)

    def step(
        self, actions: Columns, lanes: np.ndarray | None
    ) -> tuple[Columns, np.ndarray, np.ndarray, Any, Infos]:
        steps = self._steps
        chosen = range(len(steps)) if lanes is None else lanes.tolist()
        # Envs get a copy, since some clip their action in place.
        if type(actions) is np.ndarray:
            actions = actions.copy()
        else:
            actions = columns.snapshot(actions)
            actions = {lane: columns.take(actions, lane) for lane in chosen}
        observations, dtype, shape = self._next_rows()
        others, rewards, infos, ended, terminals = {}, [], [], [], []
        for lane in chosen:
            observation, reward, terminated, truncated, info = steps[lane](actions[lane])
            # `_fits`, spelt out: this is the hottest line in the library.
            if (
                type(observation) is np.ndarray
                and observation.dtype is dtype
                and observation.shape == shape
            ):
                observations[lane] = observation
            else:
                others[lane] = _snapshot(observation)
            rewards.append(reward if type(reward) in _SCALARS else columns.snapshot(reward))
            infos.append(snapshot_info(info) if info else columns.EMPTY)
            if terminated or truncated:
                ended.append(lane)
                terminals.append(bool(terminated))
        self._observations = self._write(observations, others) if others else observations
        paid = np.array(rewards)
        if lanes is not None:
            paid = columns.put(columns.zeros(paid, len(steps)), lanes, paid)
        return self._observations, paid, np.array(ended) if ended else NO_LANES, terminals, infos

    def _next_rows(self) -> tuple[Columns, Any, Any]:
        """A copy of the observations to write into, and the dtype and shape of a plain row."""
        current = self._observations
        if type(current) is np.ndarray:
            return current.copy(), current.dtype, current.shape[1:]
        return current and columns.map_leaves(np.ndarray.copy, current), None, None

    def _write(self, observations: Columns, samples: dict[int, Any]) -> Columns:
        """Put in the observations that are not arrays just like the earlier ones."""
        try:
            new = stack_samples(self.spec.observation_space, list(samples.values()))
            if observations is not None:
                rows = np.array(list(samples))
                return columns.map_leaves(
                    lambda old, leaf: _put(old, rows, leaf), observations, new
                )
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ValueError(
                f"The env's observations must conform to observation_space, "
                f"{self.spec.observation_space}, and keep their shape: {error}"
            ) from None
        check_samples("observations", new, self.spec, "observation_space", len(samples))
        # A lane that has not begun shows a real observation, which any policy can take.
        source = np.zeros(len(self._envs), np.int64)
        source[list(samples)] = np.arange(len(samples))
        return columns.take(new, source)


def _fits(observation: Any, dtype: Any, shape: Any) -> bool:
    return (
        type(observation) is np.ndarray
        and observation.dtype is dtype
        and observation.shape == shape
    )


def _put(old: np.ndarray, rows: np.ndarray, new: np.ndarray) -> np.ndarray:
    if new.shape[1:] != old.shape[1:]:  # numpy would broadcast some
        raise ValueError(f"got shape {new.shape[1:]} after shape {old.shape[1:]}")
    return columns.put(old, rows, new)


def _snapshot(observation: Any) -> Any:
    """A copy, taken before the next env steps: they may all write into one buffer."""
    if type(observation) in _SCALARS:
        return observation
    if type(observation) in (dict, tuple):
        return columns.map_leaves(_snapshot, observation)
    if hasattr(observation, "__array__"):
        return columns.snapshot(observation)
    return copy.deepcopy(observation)
