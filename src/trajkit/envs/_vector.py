"""A Gymnasium VectorEnv as lanes, in each autoreset mode."""

import abc
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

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
    kind_of,
    map_space,
    snapshot_columns,
    snapshot_info,
    stack_infos,
    stack_samples,
    tensors,
)
from trajkit.envs import _vector_traits as traits
from trajkit.envs._arrays import EnvArrays, arrays_for, is_on_accelerator, with_finals
from trajkit.envs._protocol import NO_LANES, NO_LIMIT, LocalEnv, ResetResult, StepResult, smallest
from trajkit.envs._single import limits_of, seed_spaces, takes_seed
from trajkit.envs._unsupported import refuse_unsupported
from trajkit.envs._vector_checks import Tick, VectorCheck, checks_for
from trajkit.envs._vector_results import (
    check_observations,
    check_rewards,
    read_flags,
    shape_error,
)
from trajkit.spaces import to_akro

_BOOL = np.dtype(bool)
_END_TYPES = np.array([TIMEOUT, TERMINAL], np.int8)  # by whether the episode terminated
_FINAL_NAMES = ("final_obs", "final_observation", "final_info")
_FINAL_KEYS = frozenset({*_FINAL_NAMES, *[f"_{name}" for name in _FINAL_NAMES]})
# RecordEpisodeStatistics puts these beside the reset infos, though they belong to the last step.
_STATISTICS_KEYS = ("episode", "_episode")

_GivenInfos = Mapping[Any, Any] | Sequence[Info]


def batched_vector_env(
    env: object, limit: int | None, on_device: bool = False, allow_missing_final: bool = False
) -> "VectorLanes":
    """The adapter for the env's autoreset mode.

    Args:
        env: For which `is_vector_env` holds.
        limit: The caller's episode limit.
        on_device: Give the results of an env of tensors or JAX arrays as tensors, where they are.
        allow_missing_final: Go on if the env loses the final observation of an episode.
    """
    refuse_unsupported(env)
    adapters: dict[AutoresetMode, type[VectorLanes]] = {
        AutoresetMode.NEXT_STEP: _NextStep,
        AutoresetMode.SAME_STEP: _Simulator if traits.is_simulator(env) else _SameStep,
        AutoresetMode.DISABLED: _Disabled,
    }
    return adapters[traits.autoreset_mode_of(env)](env, limit, on_device, allow_missing_final)


class VectorLanes(LocalEnv, abc.ABC):
    """A BatchedEnv over a VectorEnv. Lanes not asked to step do so unrecorded.

    A subclass's `_undo_autoreset` takes a step's results, and leaves in `_ready` and `_ready_infos`
    the lanes that now stand at the start of an episode.
    """

    _arrays = EnvArrays()
    _on_device = _allows_missing_final = _has_warned = _has_sample_tuples = False
    _given_flags: tuple[object, object] = None, None  # terminated and truncated, if not numpy's
    _has_finals = True  # whether the latest endings came with their final observations
    _checks: Sequence[VectorCheck] = ()
    # Those of the first observations and rewards, which later ones must keep.
    _shape: tuple[int, ...] | None = None
    _reward_shape: tuple[int, ...] | None = None

    def __init__(
        self, env: Any, limit: int | None, on_device: bool, allow_missing_final: bool
    ) -> None:
        self._env = env
        self._n_lanes = traits.n_lanes_of(env)
        self._on_device, self._allows_missing_final = on_device, allow_missing_final
        if traits.has_final_obs_turned_off(env):
            self._refuse_missing_final()
        can_cut = isinstance(self, _Disabled) or traits.can_reset_lanes(env)
        own = traits.limit_of(env)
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
        spaces = [traits.lane_space(env, name) for name in ("observation_space", "action_space")]
        self._has_sample_tuples = any(
            leaf for _, leaf in columns.leaves(map_space(_is_batched_as_tuple, spaces[0]))
        )
        self.spec = EnvSpec(to_akro(spaces[0]), to_akro(spaces[1]), smallest(own, limit))
        self._seeds: Sequence[int] | None = None
        self._checks = checks_for(env, self.has_reset_ticks)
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
            self._shape = getattr(self._observations, "shape", None)
            self._checks = [
                check for check in self._checks if check.after_reset(self._observations, infos)
            ]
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
        arrays, lanes = self._arrays, self._stepped_lanes
        results = arrays.read(self._env.step(arrays.give(self._actions)))
        observations, rewards, terminated, truncated, infos = results
        if self._has_sample_tuples:
            observations = _stack_tuples(self.spec.observation_space, observations)
        copy = columns.clone if arrays.keeps_tensors else columns.snapshot
        before, ended_before = self._observations, self._ended
        self._observations = observations = copy(observations)
        rewards = copy(rewards)
        if getattr(observations, "shape", ()) != self._shape:  # always, for a dict or a tuple
            check_observations(observations, before, self.spec, self._n_lanes)
        if getattr(rewards, "shape", ()) != self._reward_shape:
            self._reward_shape = check_rewards(rewards, self._reward_shape, self._n_lanes)
        paid = None
        if not (
            type(terminated) is type(truncated) is np.ndarray
            and terminated.dtype is _BOOL
            and terminated.shape == truncated.shape == self.limits.shape
        ):
            self._given_flags = terminated, truncated
            wanted = rewards if self._checks and self.has_reset_ticks else None
            terminated, truncated, paid = read_flags(terminated, truncated, wanted, self._n_lanes)
        self._ended = ended = (terminated | truncated).nonzero()[0]
        end_types = _END_TYPES.take(terminated[ended])
        observations, infos = self._undo_autoreset(observations, infos)
        if self._checks and before is not None:
            paid = rewards if type(rewards) is np.ndarray else paid
            is_idle = lanes is not None
            tick = Tick(before, observations, paid, terminated, ended, ended_before, infos, is_idle)
            self._checks = [check for check in self._checks if check.after_step(tick)]
        if lanes is not None:
            asked = np.isin(ended, lanes, kind="table")
            ended, end_types, infos = ended[asked], end_types[asked], columns.take(infos, lanes)
        without_final = None if self._has_finals else ended
        return StepResult(observations, rewards, ended, end_types, infos, without_final)

    @abc.abstractmethod
    def _undo_autoreset(
        self, observations: Columns, infos: _GivenInfos
    ) -> tuple[Columns, InfoColumns]:
        """The step's true next observations and its infos, for all lanes."""

    def _wrapped_envs(self) -> Sequence[object]:
        return [self._env]

    def _start_episodes(self, lanes: np.ndarray) -> tuple[np.ndarray, InfoColumns]:
        """The lanes that are ready, and their infos, now that `lanes` of `_ended` are wanted."""
        if lanes is self._ready or not len(lanes):
            return lanes, self._ready_infos if len(lanes) else {}
        return lanes, columns.take(self._ready_infos, np.searchsorted(self._ready, lanes))

    def _reset_all(self) -> tuple[Columns, InfoColumns]:
        options: dict[str, int | list[int]] = {}
        # EnvPool takes a seed only when it is made, and warns of any other.
        if self._seeds is not None and takes_seed(self._env) and not traits.is_pool(self._env):
            options["seed"] = (
                list(self._seeds) if traits.has_sub_envs(self._env) else self._seeds[0]
            )
        observations, infos = self._env.reset(**options)
        self._seeds = None
        self._arrays = arrays_for(observations, self._on_device, traits.is_simulator(self._env))
        if not self._on_device and not self._has_warned and is_on_accelerator(observations):
            self._has_warned = True
            warnings.warn(
                f"{type(traits.unwrapped(self._env)).__name__} gives observations on a GPU, and "
                "each step's are copied to the host, which is slow. LocalSampler and VecSampler "
                "keep them there with on_device=True.",
                stacklevel=1,
            )
        observations, infos = self._arrays.read((observations, infos))
        observations = self._copy(self._as_observations(observations))
        checked = check_samples(
            "observations",
            columns.placeholders(observations),
            self.spec,
            "observation_space",
            self._n_lanes,
        )
        return observations if self._arrays.keeps_tensors else checked, self._reset_infos(infos)

    def _reset_some(self, lanes: np.ndarray) -> InfoColumns:
        mask = np.zeros(self._n_lanes, bool)
        mask[lanes] = True
        observations, infos = self._arrays.read(self._env.reset(options={"reset_mask": mask}))
        assert self._observations is not None
        observations = self._as_observations(observations)
        check_observations(observations, self._observations, self.spec, self._n_lanes)
        first = columns.take(observations, lanes)
        self._observations = columns.put(self._copy(self._observations), lanes, first)
        return columns.take(self._reset_infos(infos), lanes)

    def _copy(self, values: Columns) -> Columns:
        return columns.clone(values) if self._arrays.keeps_tensors else columns.snapshot(values)

    def _as_observations(self, given: Any) -> Columns:
        """The env's observations of all lanes as columns, which may share its memory."""
        if self._has_sample_tuples:
            given = _stack_tuples(self.spec.observation_space, given)
        return columns.map_leaves(
            lambda leaf: (
                leaf.detach()
                if self._arrays.keeps_tensors and tensors.is_tensor(leaf)
                else columns.as_array(leaf)
            ),
            given,
        )

    def _reset_infos(self, infos: _GivenInfos | None) -> InfoColumns:
        return self._as_columns(infos)

    def _refuse_missing_final(self) -> None:
        if self._allows_missing_final:
            return
        remedy = "Have the env put them there, for all lanes"
        if hasattr(traits.unwrapped(self._env), "cfg"):
            remedy = "In Isaac Lab, set cfg.compute_final_obs = True before making the env"
        raise ValueError(
            f"{type(traits.unwrapped(self._env)).__name__} resets in the same step, but its infos "
            f"have no 'final_obs', so the last observation of each episode is lost. {remedy}. To "
            "go on without them, give the sampler allow_missing_final=True."
        )

    def _as_columns(self, infos: _GivenInfos | None) -> InfoColumns:
        """A copy with a row for each lane. A value for the whole env is repeated."""
        if not infos:
            return {}
        if not isinstance(infos, Mapping):  # from DictInfoToList
            return stack_infos([snapshot_info(row) for row in infos])

        def widen(leaf: Any) -> np.ndarray:
            if leaf.shape[:1] == (self._n_lanes,):
                return leaf
            if isinstance(leaf, np.ndarray):
                return leaf[None].repeat(self._n_lanes, 0)
            return leaf.expand(self._n_lanes, *leaf.shape)

        return columns.map_leaves(widen, snapshot_columns(infos, self._arrays.keeps_tensors))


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
                "its metadata['autoreset_mode'] to AutoresetMode.SAME_STEP, and keep the final "
                "observations in infos['final_obs']."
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
        if len(ended):
            observations = self._with_finals(observations, infos)
        return observations, self._step_infos(infos)

    def _with_finals(self, observations: Columns, infos: Mapping[Any, Any]) -> Columns:
        """A copy in which the lanes that ended show their final observations, or else zeros."""
        ended, final = self._ended, infos.get("final_obs", infos.get("final_observation"))
        self._has_finals = final is not None
        if final is None:
            self._refuse_missing_final()
            rows = columns.zeros(observations, len(ended))
        elif isinstance(final, np.ndarray) and final.dtype == object:
            try:
                rows = stack_samples(self.spec.observation_space, list(final[ended]))
            except ValueError as error:
                raise shape_error(self.spec, "final observations", str(error)) from None
            check_observations(rows, observations, self.spec, len(ended), is_final=True)
        else:  # dense, as in ale-py
            if (merged := with_finals(observations, final, self._given_flags)) is not None:
                return merged
            final = self._as_observations(final)
            check_observations(final, observations, self.spec, self._n_lanes, is_final=True)
            rows = columns.take(final, ended)
        return columns.put(self._copy(observations), ended, rows)

    def _step_infos(self, infos: Mapping[Any, Any]) -> InfoColumns:
        """An ended lane's are in `final_info`, and its others are those of its reset."""
        ended, plain = self._ended, self._as_columns(_without_finals(infos))
        if not len(ended) or not (plain or infos.get("final_info")):
            self._ready_infos = {}
            return plain
        self._ready_infos = columns.take(plain, ended)
        last = columns.take(self._as_columns(infos.get("final_info")), ended)
        for key in self._ready_infos.keys() & _STATISTICS_KEYS:
            if key not in last:
                last[key] = self._ready_infos.pop(key)
        source = np.arange(self._n_lanes)
        source[ended] = self._n_lanes + np.arange(len(ended))
        joined = concatenate_infos([plain, last], [self._n_lanes, len(ended)])
        return columns.take(joined, source)


class _Simulator(_SameStep):
    """Same-step autoreset as Isaac Lab and ManiSkill have it, with infos that have no masks."""

    def _step_infos(self, infos: Mapping[Any, Any]) -> InfoColumns:
        """The infos are the step's in every lane, unless `final_info` holds those for all lanes."""
        if not len(self._ended) or "final_info" not in infos:
            self._ready_infos = {}
            return self._as_columns(_without_finals(infos))
        self._ready_infos = columns.take(self._reset_infos(infos), self._ended)
        return self._as_columns(infos["final_info"])

    def _reset_infos(self, infos: _GivenInfos | None) -> InfoColumns:
        if isinstance(infos, Mapping):
            infos = _without_finals(infos)
            infos.pop("_elapsed_steps", None)  # ManiSkill's copy of the endings
        return self._as_columns(infos)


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


def _without_finals(infos: Mapping[Any, object]) -> dict[Any, object]:
    return {key: value for key, value in infos.items() if key not in _FINAL_KEYS}


def _is_batched_as_tuple(space: object) -> bool:
    """Gymnasium gives a tuple of samples for Text, Sequence, Graph and custom spaces."""
    return kind_of(space) == "other" and getattr(space, "shape", None) is None


def _stack_tuples(space: Any, batched: Any) -> Columns:
    """A VectorEnv's observations, with a column in place of each tuple of samples."""
    if kind_of(space) == "dict":
        return {key: _stack_tuples(space.spaces[key], part) for key, part in batched.items()}
    if kind_of(space) == "tuple":
        return tuple(map(_stack_tuples, space.spaces, batched))
    if _is_batched_as_tuple(space) and isinstance(batched, tuple):
        return stack_samples(space, batched)
    return batched
