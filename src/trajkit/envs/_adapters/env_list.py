"""Separate envs as lanes."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

from trajkit._state import State
from trajkit.data import EnvSpec
from trajkit.data._shared import (
    TERMINAL,
    TIMEOUT,
    Columns,
    Info,
    check_samples,
    columns,
    common_spec,
    snapshot_info,
    stack_infos,
    stack_samples,
)
from trajkit.envs._adapters.protocol import NO_LANES, NO_LIMIT, LocalEnv, ResetResult, StepResult
from trajkit.envs._adapters.shapes import shape_error
from trajkit.envs._adapters.single import SingleEnv, Step
from trajkit.envs._description import smallest
from trajkit.spaces import to_akro

_SCALARS = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32})
_LARGE_BYTES = 4096

OnEnding: TypeAlias = Callable[[int, Columns, Columns, Info], None]
"""Gets a lane that has ended, all observations before that step and after it, and its info."""


def adapt_singles(singles: Sequence[SingleEnv], limit: int | None) -> "EnvList":
    """The adapter for these envs, under the caller's episode limit."""
    spec = common_spec(
        [
            EnvSpec(each.env.observation_space, each.env.action_space, smallest(each.limit, limit))
            for each in singles
        ]
    )
    spaces = to_akro(spec.observation_space), to_akro(spec.action_space)
    limits = np.array([smallest(each.cut_at, limit, NO_LIMIT) for each in singles])
    return EnvList(singles, EnvSpec(*spaces, spec.max_episode_length), limits)


class EnvList(LocalEnv):
    """A BatchedEnv with one env a lane. Lanes can idle, and any limit can be honoured."""

    def __init__(
        self,
        singles: Sequence[SingleEnv],
        spec: EnvSpec,
        limits: np.ndarray,
        observations: Columns | None = None,
    ) -> None:
        super().__init__([each.env for each in singles], spec, limits)
        self.singles = list(singles)
        self._steps = [each.step for each in singles]
        self._no_infos: list[Info] = [columns.EMPTY] * len(singles)
        self.restart()
        self._show(observations)

    def state(self) -> State:
        return {"spec": self.spec, "limits": self.limits, "observations": self._observations}

    def seed(self, seeds: Sequence[int]) -> None:
        for env, seed in zip(self.singles, seeds):
            env.seed(seed)

    def restart(self) -> None:
        self._observations: Any = None  # columns, from the first reset on
        # Of one observation, where they are plain arrays.
        self._dtype: np.dtype | None = None
        self._shape: tuple[int, ...] = ()

    def reset(self, lanes: np.ndarray) -> ResetResult:
        others, infos = {}, {}
        for lane in lanes.tolist():
            observation, info = (single := self.singles[lane]).reset()
            if single.cut_at and single.cut_at == self.limits[lane]:
                single.refuse_risen_limit()
            if (
                type(observation) is ndarray
                and observation.dtype is self._dtype
                and observation.shape == self._shape
            ):
                self._observations[lane] = observation
            else:
                others[lane] = _snapshot(observation)
            if info:
                infos[lane] = snapshot_info(info)
        if others:
            self._write(list(others), list(others.values()))
        stacked = stack_infos([infos.get(lane, {}) for lane in lanes.tolist()]) if infos else {}
        return ResetResult(self._observations, lanes, stacked)

    def finish_step(
        self, steps: Sequence[Callable[[object], Step]] = (), on_ending: OnEnding | None = None
    ) -> StepResult:
        """A layer above may give `steps` to call in place of the lanes' own, and `on_ending`."""
        lanes = self._stepped_lanes
        actions: Any = self._actions  # columns at first, and then one action a lane
        steps, infos, dtype = steps or self._steps, self._no_infos, self._dtype
        if lanes is not None:
            steps, infos = [steps[lane] for lane in lanes.tolist()], infos[: len(lanes)]
            actions = columns.take(actions, lanes)
        # Envs get copies, since some clip their action in place. A scalar is one already.
        if type(actions) is not ndarray:
            actions = columns.snapshot(actions)
            actions = [columns.take(actions, row) for row in range(len(steps))]
        elif actions.dtype.hasobject:
            actions = columns.snapshot(actions)
        elif actions.ndim > 1:
            actions = actions.copy()

        # Each result is copied before the next env steps, since all may write into one buffer.
        # Bytes are the quickest copy of a small array, and a large one goes straight to its row.
        shape, is_alone = self._shape, len(steps) == 1
        is_large = not is_alone and dtype is not None and self._n_bytes >= _LARGE_BYTES
        plain = np.empty((len(steps), *shape), dtype) if is_large else NO_LANES
        rewards: list[object] = []
        pieces, others, rows, end_types = [], {}, [], []
        for step, action in zip(steps, actions):
            observation, reward, terminated, truncated, info = step(action)
            if (
                type(observation) is not ndarray
                or observation.dtype is not dtype
                or observation.shape != shape
            ):
                others[len(rewards)] = _snapshot(observation)
            elif is_alone:
                plain = observation[None].copy()
            elif is_large:
                plain[len(rewards) - len(others)] = observation
            else:
                pieces.append(observation.tobytes())
            if info:
                infos = infos.copy() if infos is self._no_infos else infos
                infos[len(rewards)] = snapshot_info(info)
            if terminated or truncated:
                rows.append(len(rewards))
                end_types.append(TERMINAL if terminated else TIMEOUT)
            rewards.append(reward if type(reward) in _SCALARS else _snapshot(reward))

        before = self._observations
        if pieces:
            plain = ndarray((len(pieces), *shape), dtype, bytearray().join(pieces))
        if lanes is None and not others:
            self._observations = plain
        elif not others:
            self._observations = self._observations.copy()
            self._observations[lanes] = plain
        else:
            self._observations = columns.map_leaves(ndarray.copy, self._observations)
            rest = iter(plain)
            self._write(
                np.arange(len(steps)) if lanes is None else lanes,
                [others[row] if row in others else next(rest) for row in range(len(steps))],
            )
        try:
            paid = np.array(rewards)
        except ValueError:
            shapes = sorted({np.asarray(reward).shape for reward in rewards})
            raise ValueError(f"The envs' rewards must have one shape, but have {shapes}") from None
        ended = NO_LANES
        if rows:
            ended = np.array(rows)
            if on_ending is not None:
                for row in rows:
                    lane = row if lanes is None else int(lanes[row])
                    on_ending(lane, before, self._observations, infos[row])
        if lanes is not None:
            paid = columns.put(columns.zeros(paid, len(self._steps)), lanes, paid)
            ended = lanes[ended]
        return StepResult(self._observations, paid, ended, end_types, infos)

    def _write(self, lanes: list[int] | np.ndarray, samples: Sequence[object]) -> None:
        """Put samples of any form into those rows of the observations, or make the first ones."""
        old = self._observations
        try:
            new = stack_samples(self.spec.observation_space, samples)
            if old is not None:
                new = columns.map_leaves(lambda leaf, own: _put(leaf, lanes, own), old, new)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise shape_error(self.spec, "observations", str(error)) from None
        if old is None:
            check_samples("observations", new, self.spec, "observation_space", len(lanes))
            # A lane that has not begun shows a real observation, which any policy can take.
            source = np.zeros(len(self.singles), np.int64)
            source[lanes] = np.arange(len(lanes))
            new = columns.take(new, source)
        self._show(new)

    def _show(self, new: Columns | None) -> None:
        self._observations = new
        if type(new) is ndarray and new.dtype.kind in "biuf":
            self._dtype, self._shape = new.dtype, new.shape[1:]
            self._n_bytes = new.nbytes // len(new)


def _put(old: np.ndarray, rows: list[int] | np.ndarray, new: np.ndarray) -> np.ndarray:
    if new.shape[1:] != old.shape[1:]:  # numpy would broadcast some
        raise ValueError(f"got shape {new.shape[1:]} after shape {old.shape[1:]}")
    return columns.put(old, rows, new)


def _snapshot(observation: object) -> object:
    if type(observation) in _SCALARS:
        return observation
    if type(observation) is dict:
        return {key: _snapshot(value) for key, value in observation.items()}
    if type(observation) is tuple:  # not a named one, such as a graph
        return tuple(map(_snapshot, observation))
    if hasattr(observation, "__array__"):
        return columns.snapshot(observation)
    return copy.deepcopy(observation)
