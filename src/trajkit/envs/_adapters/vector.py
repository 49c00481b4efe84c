"""A Gymnasium VectorEnv as lanes: what is the same in every autoreset mode."""

import abc
import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium.vector import SyncVectorEnv

from trajkit._state import State
from trajkit.data import EnvSpec
from trajkit.data._shared import (
    TERMINAL,
    TIMEOUT,
    Columns,
    Info,
    InfoColumns,
    columns,
    concatenate_infos,
    kind_of,
    map_space,
    snapshot_info,
    stack_infos,
    stack_samples,
    tensors,
)
from trajkit.envs._adapters.arrays import (
    ArrayType,
    AtariArrays,
    EnvArrays,
    JaxArrays,
    JaxTensors,
    TorchArrays,
    find_arrays,
    is_on_accelerator,
)
from trajkit.envs._adapters.overrides import guard_processes, overrides_for
from trajkit.envs._adapters.protocol import NO_LANES, LocalEnv, ResetResult, StepResult
from trajkit.envs._adapters.shapes import check_observations, check_rewards, read_flags
from trajkit.envs._adapters.single import seed_spaces, takes_seed
from trajkit.envs._description import EnvDescription, refuse_longer_limit, sub_env_limits
from trajkit.envs._kinds import is_atari
from trajkit.envs._layers import unwrapped

_BOOL = np.dtype(bool)
_NO_OVERRIDES = contextlib.nullcontext()
# The attributes that change as the lanes step. A state has each under its name less the underscore.
_PROGRESS = (
    "_seeds",
    "_observations",
    "_ended",
    "_ready",
    "_ready_infos",
    "resetting",
    "_has_finals",
    "_reward_shape",
    "_has_warned",
)

GivenInfos: TypeAlias = Mapping[Any, Any] | Sequence[Info]


class Tick(NamedTuple):
    """One step of all lanes, as the env gave it.

    Attributes:
        before: The observations before it.
        after: The true ones after it.
        shown: Those that the env gave last: in this step, or in a reset of the lanes that ended.
        rewards: `[lanes, ...]`. For tensors, only whether each lane was paid; or None.
        terminated: bool `[lanes]`.
        ended: The lanes whose episode it ended.
        ended_before: The same for the step before it.
        infos: The step's.
        reset_infos: Those of `ended`, unless their reset takes the next step.
        has_idle_lanes: Whether some lanes have played their share of whole episodes.
    """

    before: Columns
    after: Columns
    shown: Columns
    rewards: np.ndarray | None
    terminated: np.ndarray
    ended: np.ndarray
    ended_before: np.ndarray
    infos: InfoColumns
    reset_infos: InfoColumns
    has_idle_lanes: bool


class VectorLanes(LocalEnv, abc.ABC):
    """A BatchedEnv over a VectorEnv. Lanes not asked to step do so unrecorded.

    A subclass's `_undo_autoreset` takes a step's results, and leaves in `_ready` and `_ready_infos`
    the lanes that now stand at the start of an episode.
    """

    def __init__(
        self,
        env: Any,
        description: EnvDescription,
        spec: EnvSpec,
        limits: np.ndarray,
        on_device: bool,
        allow_missing_final: bool,
    ) -> None:
        super().__init__([env], spec, limits)
        self.env, self.description, self._n_lanes = env, description, description.n_lanes
        self._on_device, self.allows_missing_final = on_device, allow_missing_final
        are_tuples = map_space(_is_batched_as_tuple, spec.observation_space)
        self._has_sample_tuples = any(leaf for _, leaf in columns.leaves(are_tuples))
        self._overrides = overrides_for(env) or _NO_OVERRIDES
        at_limit = TERMINAL if description.is_finite_horizon else TIMEOUT
        self._end_types = np.array([at_limit, TERMINAL], np.int8)  # by whether it terminated
        self._all_false = bytes(self._n_lanes)
        self._all_terminal = columns.freeze(np.full(self._n_lanes, TERMINAL, np.int8))
        self._use_arrays(None, None, False)  # until the first reset shows them
        self._seeds: Sequence[int] | None = None
        self._has_warned = False
        self._has_finals = True  # whether the latest endings came with their final observations
        self._given_flags: tuple[object, object] = None, None  # the latest that were not numpy's
        # Those of the first observations and rewards, which later ones must keep.
        self._shape: tuple[int, ...] | None = None
        self._reward_shape: tuple[int, ...] | None = None
        # The lanes whose episodes are cut at their sub-env's own limit, and not at the caller's.
        declared = sub_env_limits(unwrapped(env)) if description.has_sub_envs else []
        self._cut_at_own = {lane for lane, (_, own) in enumerate(declared) if own == limits[lane]}
        self.restart()

    def state(self) -> State:
        assert self.description.autoreset_mode is not None
        return {
            "spec": self.spec,
            "limits": self.limits,
            "own_limit": self.description.limit,
            "autoreset_mode": self.description.autoreset_mode.value,
            "array_type": self._array_type,
            "device": self._arrays.device,
            "keeps_tensors": self._arrays.keeps_tensors,
            "on_device": self._on_device,
            "allow_missing_final": self.allows_missing_final,
            **{name.lstrip("_"): getattr(self, name) for name in _PROGRESS},
        }

    def resume(self, state: State) -> None:
        """Go on from where the adapter that gave `state` was."""
        self._use_arrays(state["array_type"], state["device"], state["keeps_tensors"])
        for name in _PROGRESS:
            setattr(self, name, state[name.lstrip("_")])
        self._shape = getattr(self._observations, "shape", None)

    def seed(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        names = ("action_space", "single_action_space", "single_observation_space")
        seed_spaces(seeds[0], *[getattr(self.env, name, None) for name in names])
        if isinstance(base := getattr(self.env, "unwrapped", None), SyncVectorEnv):
            for env, seed in zip(base.envs, seeds):
                seed_spaces(seed, env.action_space, env.observation_space)

    def restart(self) -> None:
        self._observations: Columns | None = None
        self._ended = self._ready = self.resetting = NO_LANES
        self._ready_infos: InfoColumns = {}

    def reset(
        self, lanes: np.ndarray, on_start: Callable[[Columns, InfoColumns], None] | None = None
    ) -> ResetResult:
        """A layer above may give `on_start`, to see each reset of all lanes."""
        if self._observations is None:
            self._observations, infos = self._reset_all()
            self._shape = getattr(self._observations, "shape", None)
            if on_start is not None:
                on_start(self._observations, infos)
            return ResetResult(self._observations, lanes, columns.take(infos, lanes))
        cut = NO_LANES
        if lanes is not self._ended:
            has_ended = np.isin(lanes, self._ended)
            lanes, cut = lanes[has_ended], lanes[~has_ended]
        ready, infos = self._start_episodes(lanes)
        if len(cut):
            self._refuse_risen_limits(cut)
            infos = concatenate_infos([infos, self._reset_some(cut)], [len(ready), len(cut)])
            ready = np.concatenate([ready, cut])
        return ResetResult(self._observations, ready, infos)

    def finish_step(self, on_tick: Callable[[Tick], None] | None = None) -> StepResult:
        """A layer above may give `on_tick`, to see the step of all lanes."""
        arrays, lanes = self._arrays, self._stepped_lanes
        if type(arrays) is EnvArrays and self._overrides is _NO_OVERRIDES:
            results = self.env.step(columns.snapshot(self._actions))
        else:
            with self._overrides:
                results = arrays.read(self.env.step(arrays.give(self._actions)))
        observations, rewards, terminated, truncated, infos = results
        if self._has_sample_tuples:
            observations = _stack_tuples(self.spec.observation_space, observations)
        if type(observations) is type(rewards) is np.ndarray and not (
            observations.dtype.hasobject or rewards.dtype.hasobject
        ):
            observations, rewards = observations.copy(), rewards.copy()
        else:
            observations, rewards = arrays.results.copy((observations, rewards))
        before, ended_before = self._observations, self._ended
        self._observations = self._shown = observations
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
            wanted = rewards if on_tick and self.has_reset_ticks else None
            terminated, truncated, paid = read_flags(terminated, truncated, wanted, self._n_lanes)
        if truncated.tobytes() == self._all_false:  # as in most ticks
            self._ended = ended = terminated.nonzero()[0]
            end_types = self._all_terminal[: len(ended)]
        else:
            self._ended = ended = (terminated | truncated).nonzero()[0]
            end_types = self._end_types.take(terminated[ended])
        observations, infos = self._undo_autoreset(observations, infos)
        if on_tick and before is not None:
            paid = rewards if type(rewards) is np.ndarray else paid
            seen = before, observations, self._shown, paid, terminated, ended, ended_before, infos
            on_tick(
                Tick(*seen, {} if self.has_reset_ticks else self._ready_infos, lanes is not None)
            )
        if lanes is not None:
            asked = np.isin(ended, lanes, kind="table")
            ended, end_types, infos = ended[asked], end_types[asked], columns.take(infos, lanes)
        without_final = None if self._has_finals else ended
        return StepResult(observations, rewards, ended, end_types, infos, without_final)

    @abc.abstractmethod
    def _undo_autoreset(
        self, observations: Columns, infos: GivenInfos
    ) -> tuple[Columns, InfoColumns]:
        """The step's true next observations and its infos, for all lanes."""

    def _start_episodes(self, lanes: np.ndarray) -> tuple[np.ndarray, InfoColumns]:
        """The lanes that are ready, and their infos, now that `lanes` of `_ended` are wanted."""
        if lanes is self._ready or not len(lanes):
            return lanes, self._ready_infos if len(lanes) else {}
        return lanes, columns.take(self._ready_infos, np.searchsorted(self._ready, lanes))

    def _refuse_risen_limits(self, cut: np.ndarray) -> None:
        if lanes := self._cut_at_own.intersection(cut.tolist()):
            declared = sub_env_limits(unwrapped(self.env))
            for lane in lanes:
                refuse_longer_limit(f"envs[{lane}]", int(self.limits[lane]), declared[lane][0])

    def _reset_all(self) -> tuple[Columns, InfoColumns]:
        options: dict[str, int | list[int]] = {}
        # EnvPool takes a seed only when it is made, and warns of any other.
        if self._seeds is not None and takes_seed(self.env) and not self.description.is_pool:
            options["seed"] = list(self._seeds) if self.description.has_sub_envs else self._seeds[0]
        if self._seeds is not None:
            guard_processes(self.env)
        with self._overrides:
            observations, infos = self.env.reset(**options)
        self._seeds = None
        self._use_arrays(*find_arrays(observations, self._on_device, self.description.is_simulator))
        if not self._on_device and not self._has_warned and is_on_accelerator(observations):
            self._has_warned = True
            warnings.warn(
                f"{type(unwrapped(self.env)).__name__} gives observations on a GPU, and "
                "each step's are copied to the host, which is slow. LocalSampler and VecSampler "
                "keep them there with on_device=True.",
                stacklevel=1,
            )
        observations, infos = self._arrays.read((observations, infos))
        observations = self._arrays.results.copy(self._as_observations(observations))
        observations = self._arrays.results.checked(observations, self.spec, self._n_lanes)
        return observations, self._reset_infos(infos)

    def _reset_some(self, lanes: np.ndarray) -> InfoColumns:
        with self._overrides:
            observations, infos = self._arrays.read(self._reset_env_lanes(lanes))
        assert self._observations is not None
        self._shown = observations = self._as_observations(observations)
        check_observations(observations, self._observations, self.spec, self._n_lanes)
        first = columns.take(observations, lanes)
        self._observations = columns.put(
            self._arrays.results.copy(self._observations), lanes, first
        )
        return columns.take(self._reset_infos(infos), lanes)

    def _reset_env_lanes(self, lanes: np.ndarray) -> tuple[object, GivenInfos]:
        mask = np.zeros(self._n_lanes, bool)
        mask[lanes] = True
        return self.env.reset(options={"reset_mask": mask})

    def _use_arrays(
        self, array_type: ArrayType | None, device: tensors.Device | None, keeps_tensors: bool
    ) -> None:
        self._array_type = array_type
        self._arrays: EnvArrays
        if array_type == "torch":
            self._arrays = TorchArrays(device, keeps_tensors, self.description.is_simulator)
        elif array_type == "jax":
            self._arrays = JaxTensors(device, True) if keeps_tensors else JaxArrays()
        elif array_type == "numpy" and is_atari(self.env):
            self._arrays = AtariArrays(self.spec.action_space.dtype)
        else:
            self._arrays = EnvArrays()

    def _as_observations(self, given: object) -> Columns:
        """The env's observations of all lanes as columns, which may share its memory."""
        if self._has_sample_tuples:
            given = _stack_tuples(self.spec.observation_space, given)
        return columns.map_leaves(self._arrays.results.as_column, given)

    def _reset_infos(self, infos: GivenInfos | None) -> InfoColumns:
        return self._as_columns(infos)

    def _as_columns(self, infos: GivenInfos | None) -> InfoColumns:
        """A copy with a row for each lane. A value for the whole env is repeated."""
        if not infos:
            return {}
        if not isinstance(infos, Mapping):  # from DictInfoToList
            if len(infos) != self._n_lanes:
                raise list_infos_error(
                    self.env, f"a list of {len(infos)} for {self._n_lanes} lanes"
                )
            return stack_infos([snapshot_info(row) for row in infos])

        def widen(leaf: Any) -> np.ndarray:
            if leaf.shape[:1] == (self._n_lanes,):
                return leaf
            if isinstance(leaf, np.ndarray):
                return leaf[None].repeat(self._n_lanes, 0)
            return leaf.expand(self._n_lanes, *leaf.shape)

        return columns.map_leaves(widen, self._arrays.results.copy_infos(infos))


def list_infos_error(env: object, given: str) -> ValueError:
    return ValueError(
        f"The infos of {type(env).__name__} must be a dict of arrays with a row for each lane, but "
        f"are {given}. Drop DictInfoToList if it has that. PufferLib's do not say which lane each "
        "is from: have its envs return none, or give the sampler the Gymnasium env that it wraps."
    )


def missing_final_error(env: object) -> ValueError:
    remedy = "Have the env put them there, for all lanes"
    if hasattr(unwrapped(env), "cfg"):
        remedy = "In Isaac Lab, set cfg.compute_final_obs = True before making the env"
    return ValueError(
        f"{type(unwrapped(env)).__name__} resets in the same step, but its infos have no "
        f"'final_obs', so the last observation of each episode is lost. {remedy}. To go on "
        "without them, give the sampler allow_missing_final=True."
    )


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
