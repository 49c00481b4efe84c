"""A Gymnasium VectorEnv as lanes, in each autoreset mode."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from trajkit._util.arguments import check_limit
from trajkit.data import EnvSpec
from trajkit.data._shared import (
    TERMINAL,
    TIMEOUT,
    Columns,
    Info,
    InfoColumns,
    check_samples,
    columns,
    concatenate_infos,
    snapshot_columns,
    snapshot_info,
    stack_infos,
    stack_samples,
)
from trajkit.envs._protocol import NO_LANES, NO_LIMIT, LocalEnv, ResetResult, StepResult, smallest
from trajkit.envs._single import limits_of, seed_spaces, takes_seed
from trajkit.spaces import to_akro

_BOOL = np.dtype(bool)
_END_TYPES = np.array([TIMEOUT, TERMINAL], np.int8)  # by whether the episode terminated
_FINAL_KEYS = ("final_obs", "_final_obs", "final_info", "_final_info")
# RecordEpisodeStatistics puts these beside the reset infos, though they belong to the last step.
_STATISTICS_KEYS = ("episode", "_episode")

_GivenInfos = Mapping[Any, Any] | Sequence[Info]


def is_vector_env(value: object) -> bool:
    """Whether `value` is an env that steps a batch."""
    if isinstance(value, gymnasium.vector.VectorEnv):
        return True
    if isinstance(value, type) or not hasattr(value, "step"):
        return False
    is_pool = all(hasattr(type(value), name) for name in ("send", "recv", "__len__"))
    return is_pool or (hasattr(value, "num_envs") and not isinstance(value, gymnasium.Env))


def batched_vector_env(env: Any, limit: int | None) -> "VectorLanes":
    """The adapter for the env's autoreset mode."""
    if not isinstance(env, gymnasium.vector.VectorEnv) and hasattr(env, "step_wait"):
        raise TypeError(
            f"{type(env).__name__} is not a Gymnasium VectorEnv. Give one, or a single env."
        )
    # The attribute comes first, because ale-py's envs all write into one metadata dict.
    mode = getattr(env, "autoreset_mode", None)
    mode = mode or getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    mode = mode or getattr(env, "metadata", {}).get("autoreset_mode", AutoresetMode.NEXT_STEP)
    adapters: dict[AutoresetMode, type[VectorLanes]] = {
        AutoresetMode.NEXT_STEP: _NextStep,
        AutoresetMode.SAME_STEP: _SameStep,
        AutoresetMode.DISABLED: _Disabled,
    }
    return adapters[AutoresetMode(mode)](env, limit)


class VectorLanes(LocalEnv, abc.ABC):
    """A BatchedEnv over a VectorEnv. Lanes not asked to step do so unrecorded.

    A subclass's `_undo_autoreset` takes a step's results, and leaves in `_ready` and `_ready_infos`
    the lanes that now stand at the start of an episode.
    """

    def __init__(self, env: Any, limit: int | None) -> None:
        self._env = env
        self._n_lanes = int(env.num_envs if hasattr(env, "num_envs") else len(env))
        # Others may ignore reset_mask, as CartPoleVectorEnv does, and wrappers may not expect it.
        can_cut = isinstance(self, _Disabled) or isinstance(env, SyncVectorEnv | AsyncVectorEnv)
        own = _limit_of(env)
        if limit is not None and (own is None or limit < own) and not can_cut:
            raise ValueError(
                f"Cannot cut the episodes of {type(env).__name__} at max_episode_length={limit}, "
                f"since it cannot reset one lane alone; its own limit is {own or 'unknown'}. Set "
                "the limit in the env itself, and leave max_episode_length out."
            )
        self.limits = np.full(self._n_lanes, limit if limit and can_cut else NO_LIMIT)
        if isinstance(env, SyncVectorEnv):
            self.limits = self.limits.clip(
                max=[limits_of(each)[1] or NO_LIMIT for each in env.envs]
            )
        # EnvPool's spaces are those of one lane.
        spaces = [
            getattr(env, f"single_{name}" if hasattr(env, f"single_{name}") else name)
            for name in ("observation_space", "action_space")
        ]
        self.spec = EnvSpec(to_akro(spaces[0]), to_akro(spaces[1]), smallest(own, limit))
        self._seeds: Sequence[int] | None = None
        self.restart()

    def seed(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        names = ("action_space", "single_action_space", "single_observation_space")
        seed_spaces(seeds[0], *[getattr(self._env, name, None) for name in names])
        if isinstance(base := getattr(self._env, "unwrapped", None), SyncVectorEnv):
            for env, seed in zip(base.envs, seeds):
                seed_spaces(seed, env.action_space, env.observation_space)

    def restart(self) -> None:
        self._observations: Columns | None = None
        self._ended = self._ready = self.resetting = NO_LANES
        self._ready_infos: InfoColumns = {}

    def reset(self, lanes: np.ndarray) -> ResetResult:
        if self._observations is None:
            self._observations, infos = self._reset_all()
            return ResetResult(self._observations, lanes, columns.take(infos, lanes))
        cut = NO_LANES
        if lanes is not self._ended:
            has_ended = np.isin(lanes, self._ended)
            lanes, cut = lanes[has_ended], lanes[~has_ended]
        ready, infos = self._start_episodes(lanes)
        if len(cut):
            infos = concatenate_infos([infos, self._reset_some(cut)], [len(ready), len(cut)])
            ready = np.concatenate([ready, cut])
        return ResetResult(self._observations, ready, infos)

    def finish_step(self) -> StepResult:
        actions, lanes = columns.snapshot(self._actions), self._stepped_lanes
        observations, rewards, terminated, truncated, infos = self._env.step(actions)
        if type(terminated) is not np.ndarray or terminated.dtype is not _BOOL:
            terminated = columns.as_array(terminated).astype(bool)
            truncated = columns.as_array(truncated).astype(bool)
        self._observations = observations = columns.snapshot(observations)
        self._ended = ended = (terminated | truncated).nonzero()[0]
        rewards, end_types = columns.snapshot(rewards), _END_TYPES.take(terminated[ended])
        observations, infos = self._undo_autoreset(observations, infos)
        if lanes is not None:
            asked = np.isin(ended, lanes, kind="table")
            ended, end_types, infos = ended[asked], end_types[asked], columns.take(infos, lanes)
        return StepResult(observations, rewards, ended, end_types, infos)

    @abc.abstractmethod
    def _undo_autoreset(
        self, observations: Columns, infos: _GivenInfos
    ) -> tuple[Columns, InfoColumns]:
        """The step's true next observations and its infos, for all lanes."""

    def _start_episodes(self, lanes: np.ndarray) -> tuple[np.ndarray, InfoColumns]:
        """The lanes that are ready, and their infos, now that `lanes` of `_ended` are wanted."""
        if lanes is self._ready or not len(lanes):
            return lanes, self._ready_infos if len(lanes) else {}
        return lanes, columns.take(self._ready_infos, np.searchsorted(self._ready, lanes))

    def _reset_all(self) -> tuple[Columns, InfoColumns]:
        options: dict[str, int | list[int]] = {}
        if self._seeds is not None and takes_seed(self._env):
            base = getattr(self._env, "unwrapped", None)
            has_sub_envs = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
            options["seed"] = list(self._seeds) if has_sub_envs else self._seeds[0]
        observations, infos = self._env.reset(**options)
        self._seeds = None
        observations = columns.snapshot(observations)
        observations = check_samples(
            "observations", observations, self.spec, "observation_space", self._n_lanes
        )
        return observations, self._as_columns(infos)

    def _reset_some(self, lanes: np.ndarray) -> InfoColumns:
        mask = np.zeros(self._n_lanes, bool)
        mask[lanes] = True
        observations, infos = self._env.reset(options={"reset_mask": mask})
        assert self._observations is not None
        self._observations = columns.put(
            columns.snapshot(self._observations),
            lanes,
            columns.take(columns.map_leaves(columns.as_array, observations), lanes),
        )
        return columns.take(self._as_columns(infos), lanes)

    def _as_columns(self, infos: _GivenInfos | None) -> InfoColumns:
        """A copy with a row for each lane. A value for the whole env is repeated."""
        if not infos:
            return {}
        if not isinstance(infos, Mapping):  # from DictInfoToList
            return stack_infos([snapshot_info(row) for row in infos])

        def widen(leaf: np.ndarray) -> np.ndarray:
            fits = leaf.shape[:1] == (self._n_lanes,)
            return leaf if fits else leaf[None].repeat(self._n_lanes, 0)

        return columns.map_leaves(widen, snapshot_columns(infos))


class _NextStep(VectorLanes):
    """The step after an ending is a reset, whatever its action."""

    has_reset_ticks = True

    def _undo_autoreset(
        self, observations: Columns, infos: _GivenInfos
    ) -> tuple[Columns, InfoColumns]:
        self._ready = self.resetting
        if not infos:
            self._ready_infos = infos = {}
        elif "final_obs" in infos or "final_observation" in infos:
            raise ValueError(
                f"{type(self._env).__name__} resets in the same step, but does not say so. Set "
                "its metadata['autoreset_mode'] to AutoresetMode.SAME_STEP."
            )
        else:
            infos = self._as_columns(infos)
            self._ready_infos = columns.take(infos, self._ready) if len(self._ready) else {}
        return observations, infos

    def _start_episodes(self, lanes: np.ndarray) -> tuple[np.ndarray, InfoColumns]:
        self.resetting = lanes
        return self._ready, self._ready_infos


class _SameStep(VectorLanes):
    """An ending shows the next episode's start, and keeps its own end in the infos."""

    def _undo_autoreset(
        self, observations: Columns, infos: _GivenInfos
    ) -> tuple[Columns, InfoColumns]:
        self._ready = ended = self._ended
        if not isinstance(infos, Mapping):
            raise ValueError("With same-step autoreset, infos must be a dict: drop DictInfoToList")
        plain = self._as_columns({key: infos[key] for key in infos if key not in _FINAL_KEYS})
        if not len(ended):
            return observations, plain
        if "final_obs" not in infos:
            raise ValueError(
                f"{type(self._env).__name__} resets in the same step, but its infos have no "
                "'final_obs', so the last observation of each episode is lost"
            )
        final = infos["final_obs"]
        if getattr(final, "dtype", None) == np.dtype(object):
            final = stack_samples(self.spec.observation_space, list(final[ended]))
        else:  # dense, as in ale-py
            final = columns.take(columns.map_leaves(columns.as_array, final), ended)
        observations = columns.put(columns.snapshot(observations), ended, final)

        self._ready_infos = columns.take(plain, ended)
        last = columns.take(self._as_columns(infos.get("final_info")), ended)
        for key in self._ready_infos.keys() & _STATISTICS_KEYS:
            if key not in last:
                last[key] = self._ready_infos.pop(key)
        source = np.arange(self._n_lanes)
        source[ended] = self._n_lanes + np.arange(len(ended))
        joined = concatenate_infos([plain, last], [self._n_lanes, len(ended)])
        return observations, columns.take(joined, source)


class _Disabled(VectorLanes):
    """Lanes reset only when told, and must be told before they step again."""

    def _undo_autoreset(
        self, observations: Columns, infos: _GivenInfos
    ) -> tuple[Columns, InfoColumns]:
        infos = self._as_columns(infos)
        self._ready = self._ended
        if len(self._ended):
            self._ready_infos = self._reset_some(self._ended)
        return observations, infos


def _limit_of(env: Any) -> int | None:
    base = getattr(env, "unwrapped", env)
    if isinstance(base, SyncVectorEnv):
        limits = [limits_of(each)[0] for each in base.envs]
    elif isinstance(base, AsyncVectorEnv):
        # Asking for an attribute that they may lack would end its processes.
        limits = [getattr(spec, "max_episode_steps", None) for spec in base.get_attr("spec")]
    elif hasattr(base, "max_episode_steps"):
        limits = [base.max_episode_steps]
    elif isinstance(getattr(base, "config", None), Mapping):  # EnvPool
        limits = [base.config.get("max_episode_steps")]
    else:
        limits = [getattr(getattr(base, "spec", None), "max_episode_steps", None)]
    return None if None in limits else check_limit(max(filter(None, limits), default=None))
