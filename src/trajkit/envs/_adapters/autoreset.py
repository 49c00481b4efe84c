"""The adapter of a vector env for each autoreset mode."""

import operator
import weakref
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from trajkit._state import State
from trajkit.data._shared import (
    Columns,
    Info,
    InfoColumns,
    columns,
    concatenate_infos,
    stack_samples,
)
from trajkit.envs._adapters.arrays import are_alike, flags_on, with_finals
from trajkit.envs._adapters.protocol import NO_LIMIT
from trajkit.envs._adapters.shapes import check_observations, check_rewards, shape_error
from trajkit.envs._adapters.vector import (
    GivenInfos,
    VectorLanes,
    list_infos_error,
    missing_final_error,
)
from trajkit.envs._description import (
    EnvDescription,
    describe,
    describe_as,
    smallest,
    sub_env_limits,
    vector_spec,
)
from trajkit.envs._kinds import is_mjlab
from trajkit.envs._layers import is_from, name_of, unwrapped

if TYPE_CHECKING:
    from torch import Tensor

_FINAL_NAMES = ("final_obs", "final_observation", "final_info")
_FINAL_KEYS = frozenset({*_FINAL_NAMES, *[f"_{name}" for name in _FINAL_NAMES]})
_OBSERVATION_KEYS = _FINAL_KEYS - {"final_info"}
# RecordEpisodeStatistics puts these beside the reset infos, though they belong to the last step.
_STATISTICS_KEYS = ("episode", "_episode")
_MOST_TRIES = 100
_form_of = operator.attrgetter("shape", "dtype", "is_cpu", "requires_grad")
# Whichever sampler stepped them.
_with_pending_resets: "weakref.WeakSet[object]" = weakref.WeakSet()

StepAhead: TypeAlias = tuple[Columns, "Tensor", "Tensor", "Tensor", Columns | None, InfoColumns]
"""Tensors that the env's next step may overwrite: what it shows, the rewards, both flags, and the
final observations, whose rows count only where an episode ended. Then a copy of its infos."""


def adapt_vector(
    env: object, limit: int | None, on_device: bool, allow_missing_final: bool
) -> VectorLanes:
    """The adapter for the env's mode. The arguments are those of `batch_vector`."""
    description = describe(env)
    if description.autoreset_mode is None:  # its data could not show it
        raise _undeclared_error(env)
    if description.has_final_obs_off and not allow_missing_final:
        raise missing_final_error(env)
    limits = _limits(env, description, limit)
    spec = vector_spec(env, smallest(description.limit, limit))
    return _adapter(env, description)(
        env, description, spec, limits, on_device, allow_missing_final
    )


def vector_from_state(env: object, state: State) -> VectorLanes:
    """The adapter that gave `state`."""
    description = describe_as(env, AutoresetMode(state["autoreset_mode"]), state["own_limit"])
    options = state["on_device"], state["allow_missing_final"]
    adapter = _adapter(env, description)(env, description, state["spec"], state["limits"], *options)
    adapter.resume(state)
    return adapter


def _adapter(env: object, description: EnvDescription) -> type[VectorLanes]:
    if is_mjlab(env):
        return _Mjlab
    if description.autoreset_mode is AutoresetMode.SAME_STEP:
        return _Simulator if description.is_simulator else SameStepLanes
    if description.autoreset_mode is not AutoresetMode.NEXT_STEP:
        return _Disabled
    is_piped = isinstance(base := unwrapped(env), AsyncVectorEnv) and not base.shared_memory
    return _Piped if is_piped else _NextStep


def _limits(env: object, description: EnvDescription, limit: int | None) -> np.ndarray:
    """`[lanes]`: the step at which the caller must cut an episode."""
    own, can_cut = description.limit, description.can_reset_lanes
    if limit is not None and (own is None or limit < own) and not can_cut:
        raise ValueError(
            f"Cannot cut the episodes of {type(env).__name__} at max_episode_length={limit}, "
            f"since it cannot reset one lane alone; its own limit is {own or 'unknown'}. Set "
            "the limit in the env itself, and leave max_episode_length out."
        )
    limits = np.full(description.n_lanes, limit if limit and can_cut else NO_LIMIT)
    if description.has_sub_envs:
        return limits.clip(max=[cut_at or NO_LIMIT for _, cut_at in sub_env_limits(unwrapped(env))])
    return limits


def _undeclared_error(env: object) -> ValueError:
    known = ""
    if is_from(env, "pufferlib"):
        known = (
            " PufferLib's native envs reset in the same step and report no final observations, "
            "so they also need allow_missing_final=True; its emulated ones reset in the next."
        )
    return ValueError(
        f"{name_of(env)} does not declare its autoreset mode. Give it a dict of its own: "
        "env.metadata = {'autoreset_mode': AutoresetMode.NEXT_STEP} if the step after an "
        "ending resets the lane, SAME_STEP if the step that ends it does, or DISABLED if only "
        f"reset(options={{'reset_mask': mask}}) does. It is in gymnasium.vector.{known}"
    )


class _NextStep(VectorLanes):
    """The step after an ending is a reset, whatever its action."""

    has_reset_ticks = True

    def _undo_autoreset(
        self, observations: Columns, infos: GivenInfos
    ) -> tuple[Columns, InfoColumns]:
        self._ready = self.resetting
        if not infos:
            self._ready_infos = infos = {}
        elif "final_obs" in infos or "final_observation" in infos:
            raise ValueError(
                f"{type(self.env).__name__} resets in the same step, but does not say so. Set "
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


class _Piped(_NextStep):
    """An AsyncVectorEnv without shared memory, whose `reset` does not cancel a lane's autoreset."""

    def _undo_autoreset(
        self, observations: Columns, infos: GivenInfos
    ) -> tuple[Columns, InfoColumns]:
        pending = _with_pending_resets
        (pending.add if len(self._ended) else pending.discard)(unwrapped(self.env))
        return super()._undo_autoreset(observations, infos)

    def _reset_all(self) -> tuple[Columns, InfoColumns]:
        base = unwrapped(self.env)
        for _ in range(_MOST_TRIES):
            if base not in _with_pending_resets:
                return super()._reset_all()
            base.reset()
            if not np.any(base.step(base.action_space.sample())[2:4]):
                _with_pending_resets.discard(base)
        raise ValueError(
            "An AsyncVectorEnv without shared memory cannot be reset while episodes keep ending in "
            "their first step. Make it with autoreset_mode='Disabled'."
        )


class SameStepLanes(VectorLanes):
    """An ending shows the next episode's start, and keeps its own end in the infos.

    An env of tensors can also be stepped ahead, without waiting to learn which lanes end.
    """

    _usual_forms: object = None  # of results that were taken as they came

    def step_ahead(self, actions: Columns) -> StepAhead:
        """Step all lanes. `go_on_from` must follow the last such step."""
        arrays = self._arrays
        *results, infos = arrays.read(self.env.step(arrays.give(actions)))
        infos = infos if type(infos) is dict else self._as_mapping(infos)
        results.append(infos.get("final_obs", infos.get("final_observation")))
        try:
            forms = list(map(_form_of, results))
        except AttributeError:  # nested, absent or not a tensor
            forms = []
        if not forms or forms != self._usual_forms:
            given, results = results, self._conforming(results, infos)
            self._usual_forms = forms if all(map(operator.is_, given, results)) else None
        kept = {} if infos.keys() <= _OBSERVATION_KEYS else self._copy_infos(infos)
        return cast(StepAhead, (*results, kept))

    def split_infos(self, infos: InfoColumns, ended: np.ndarray) -> tuple[InfoColumns, InfoColumns]:
        """From those of a `step_ahead`: the step's infos, and the reset infos of `ended`."""
        self._ended = ended
        return self._step_infos(infos), self._ready_infos

    def check_missing_finals(self) -> None:
        """Episodes have ended without their final observations."""
        if not self.allows_missing_final:
            raise missing_final_error(self.env)

    def go_on_from(self, shown: Columns, ended: np.ndarray, infos: InfoColumns) -> Columns:
        """The env has been stepped ahead. Returns its observations, for the loop.

        It has just reset the lanes `ended`, with these infos.
        """
        self._observations = self._arrays.results.copy(self._arrays.read(shown))
        self._ended = self._ready = ended
        self._ready_infos = infos
        return self._observations

    def _conforming(self, results: list[Any], infos: Info) -> list[Any]:
        """Those results, checked and on the device. Only finals of another form take a wait."""
        shown, rewards, terminated, truncated, final = results
        device, n_lanes = self._arrays.device, self._n_lanes
        shown, rewards = self._as_observations(shown), self._arrays.results.as_column(rewards)
        check_observations(shown, self._observations, self.spec, n_lanes)
        if getattr(rewards, "shape", None) != self._reward_shape:
            self._reward_shape = check_rewards(rewards, self._reward_shape, n_lanes)
        shown, rewards = columns.to_device((shown, rewards), device)
        flags = flags_on(device, (terminated, truncated), n_lanes)
        if final is not None and not are_alike(shown, final):
            self._ended = np.flatnonzero(columns.as_array(flags[0] | flags[1]))
            self._given_flags = None, None
            final = self._with_finals(shown, infos) if len(self._ended) else shown
        return [shown, rewards, *flags, final]

    def _copy_infos(self, infos: Mapping[Any, Any]) -> InfoColumns:
        copied = self._arrays.results.copy_infos(_without_finals(infos))
        if isinstance(last := infos.get("final_info"), Mapping):
            copied["final_info"] = self._arrays.results.copy_infos(last)
        elif "final_info" in infos:
            copied["final_info"] = self._as_columns(last)
        return copied

    def _as_mapping(self, infos: GivenInfos) -> Info:
        if not isinstance(infos, Mapping) and any(infos or ()):
            raise list_infos_error(self.env, "a list, with same-step autoreset")
        return infos if isinstance(infos, Mapping) else {}

    def _undo_autoreset(
        self, observations: Columns, infos: GivenInfos
    ) -> tuple[Columns, InfoColumns]:
        self._ready = ended = self._ended
        infos = self._as_mapping(infos)
        if len(ended):
            observations = self._with_finals(observations, infos)
        return observations, self._step_infos(infos)

    def _with_finals(self, observations: Columns, infos: Info) -> Columns:
        """A copy in which the lanes that ended show their final observations, or else zeros."""
        ended, final = self._ended, infos.get("final_obs", infos.get("final_observation"))
        self._has_finals = final is not None
        if final is None:
            self.check_missing_finals()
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
        return columns.put(self._arrays.results.copy(observations), ended, rows)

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


class _Simulator(SameStepLanes):
    """Same-step autoreset as Isaac Lab and ManiSkill have it, with infos that have no masks."""

    def _step_infos(self, infos: Mapping[Any, Any]) -> InfoColumns:
        """The infos are the step's in every lane, unless `final_info` holds those for all lanes."""
        if not len(self._ended) or "final_info" not in infos:
            self._ready_infos = {}
            return self._as_columns(_without_finals(infos))
        self._ready_infos = columns.take(self._reset_infos(infos), self._ended)
        return self._as_columns(infos["final_info"])

    def _reset_infos(self, infos: GivenInfos | None) -> InfoColumns:
        if isinstance(infos, Mapping):
            infos = _without_finals(infos)
            infos.pop("_elapsed_steps", None)  # ManiSkill's copy of the endings
        return self._as_columns(infos)


class _Disabled(VectorLanes):
    """Lanes reset only when told, and must be told before they step again."""

    def _undo_autoreset(
        self, observations: Columns, infos: GivenInfos
    ) -> tuple[Columns, InfoColumns]:
        infos = self._as_columns(infos)
        self._ready = self._ended
        if len(self._ended):
            self._ready_infos = self._reset_some(self._ended)
        return observations, infos


class _Mjlab(_Disabled):
    """It takes the numbers of the lanes to reset, and ignores a mask."""

    def _reset_env_lanes(self, lanes: np.ndarray) -> tuple[object, GivenInfos]:
        return self.env.reset(env_ids=self._arrays.give(lanes))


def _without_finals(infos: Info) -> dict[Hashable, object]:
    return {key: value for key, value in infos.items() if key not in _FINAL_KEYS}
