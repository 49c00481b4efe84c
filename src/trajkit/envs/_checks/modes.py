"""What must hold for a vector env that declares next-step autoreset, or none."""

import numpy as np
from gymnasium.vector import VectorObservationWrapper, VectorRewardWrapper

from trajkit.data._shared import Columns, InfoColumns, columns
from trajkit.envs._adapters.protocol import NO_LANES
from trajkit.envs._adapters.vector import Tick, VectorLanes
from trajkit.envs._checks.base import DECLARE_SAME_STEP, VectorCheck, is_same, refuse
from trajkit.envs._kinds import is_functional
from trajkit.envs._layers import layers, name_of, step_module, unwrapped

_CHECKED_RESET_TICKS = 32
_SUSPECT_TIMES = 4


class ResetTicks(VectorCheck):
    """The step after an ending pays nothing and ends nothing."""

    _PROGRESS = ("_n_reset_ticks",)

    def __init__(self, lanes: VectorLanes) -> None:
        super().__init__(lanes)
        self._n_reset_ticks = 0
        self._rewards_tell = not _wrappers_may_add_rewards(self._env)

    def after_step(self, tick: Tick) -> bool:
        if len(lanes := tick.ended_before):
            self._n_reset_ticks += 1
            if len(tick.ended) and np.isin(tick.ended, lanes).any():
                raise ValueError(
                    f"A lane of {name_of(self._env)} ended an episode in the step that should have "
                    "reset it. It may never reset (AutoresetMode.DISABLED), or do so in the same "
                    f"step. {DECLARE_SAME_STEP}"
                )
            if self._rewards_tell and tick.rewards is not None and tick.rewards[lanes].any():
                refuse(
                    f"{name_of(self._env)} declares next-step autoreset, but paid a reward in the "
                    "step after an ending, as an env does that resets itself in the same step. "
                    f"{DECLARE_SAME_STEP}",
                    self._env,
                )
        return self._n_reset_ticks <= _CHECKED_RESET_TICKS


def _wrappers_may_add_rewards(env: object) -> bool:
    """Whether a wrapper may turn the zero that the env pays for a reset into something else."""
    return any(
        isinstance(layer, VectorRewardWrapper)
        or not step_module(layer).startswith(("gymnasium.", "trajkit."))
        for layer in list(layers(env))[:-1]
    )


class FrozenLanes(VectorCheck):
    """While some lanes reset, the others must go on."""

    _PROGRESS = ("_moved", "_n_ticks", "_n_frozen", "_env_state")

    def __init__(self, lanes: VectorLanes) -> None:
        self._given, self._env = lanes.env, unwrapped(lanes.env)
        self._is_functional = is_functional(self._env)
        self._moved = NO_LANES  # the lanes whose observation has changed in each ordinary step
        self._n_ticks = self._n_frozen = 0
        self._env_state: object = None

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        if not self._n_ticks:
            self._moved = np.arange(columns.n_rows(observations))
        self._env_state = getattr(self._env, "state", None) if self._is_functional else None
        return self._is_functional or not columns.has_tensors(observations)

    def after_step(self, tick: Tick) -> bool:
        self._n_ticks += 1
        if self._is_functional:
            return self._check_state(tick)
        if not len(tick.ended_before):
            if self._n_ticks <= _CHECKED_RESET_TICKS:
                self._moved = self._moved[_changed(tick.before, tick.after, self._moved)]
            return bool(len(self._moved))
        others = np.setdiff1d(self._moved, tick.ended_before)
        if _changed(tick.before, tick.after, others).any():
            return False
        self._n_frozen += bool(len(others))
        if self._n_frozen < _SUSPECT_TIMES:
            return self._n_frozen > 0 or len(tick.ended_before) < len(tick.terminated)
        refuse(
            f"Whenever a lane of {name_of(self._env)} has reset, its other lanes have repeated "
            "their observations. Have it step them in that tick too.",
            self._given,
        )
        return False

    def _check_state(self, tick: Tick) -> bool:
        """Its state is compared, since wrappers may change a repeated observation."""
        before, self._env_state = self._env_state, self._env.state
        if not 0 < len(tick.ended_before) < len(tick.terminated):
            return True
        others = np.setdiff1d(np.arange(len(tick.terminated)), tick.ended_before)
        if _changed(before, self._env_state, others).any():
            return False
        raise ValueError(
            f"{name_of(self._env)} has a bug of Gymnasium's FunctionalJaxVectorEnv: when one lane "
            "resets, the others freeze for that step and are still paid. Give its id to step "
            "single envs, or use gymnasium.make_vec(..., vectorization_mode='sync')."
        )


def _changed(before: object, after: object, lanes: np.ndarray) -> np.ndarray:
    """bool, for each of `lanes`: whether any of its numbers differ."""
    changed = np.zeros(len(lanes), bool)
    for (_, old), (_, new) in zip(columns.leaves(before), columns.leaves(after)):
        old, new = np.asarray(old), np.asarray(new)
        if old.dtype.hasobject:
            return ~changed
        changed |= (old[lanes] != new[lanes]).any(axis=tuple(range(1, old.ndim)))
    return changed


class ResetMask(VectorCheck):
    """With autoreset disabled, a reset of some lanes must leave the others alone."""

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        may_vary = any(isinstance(layer, VectorObservationWrapper) for layer in layers(self._env))
        return not (may_vary or columns.has_tensors(observations))

    def after_step(self, tick: Tick) -> bool:
        if not 0 < len(tick.ended) < len(tick.terminated):
            return True
        others = np.setdiff1d(np.arange(len(tick.terminated)), tick.ended)
        if not is_same(*columns.take((tick.after, tick.shown), others)):
            refuse(
                f"{name_of(self._env)} declares that autoreset is disabled, but a reset of some "
                "lanes changed the observations of the others. Have it reset only the lanes in "
                "options['reset_mask'], or declare the mode that it has.",
                self._env,
            )
        return False
