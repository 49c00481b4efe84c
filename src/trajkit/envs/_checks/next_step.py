"""What must hold for a vector env that resets in the step after an ending."""

import warnings
from typing import Any, ClassVar

import numpy as np
from gymnasium.vector import VectorRewardWrapper

from trajkit.data._shared import Columns, InfoColumns, columns
from trajkit.envs._adapters.protocol import NO_LANES
from trajkit.envs._adapters.vector import Tick
from trajkit.envs._checks.base import VectorCheck
from trajkit.envs._layers import is_from, layers, name_of, step_module, unwrapped
from trajkit.envs._unsupported import known_self_reset

CHECKED_RESET_TICKS = 32
SUSPECT_TIMES = 4
FUNCTIONAL = "gymnasium.envs.functional_jax_env"
DECLARE_THE_MODE = (
    "If it does, set metadata['autoreset_mode'] = AutoresetMode.SAME_STEP, and put the final "
    "observations in infos['final_obs']. For gymnax and Brax, use trajkit.envs.from_gymnax and "
    "from_brax. If it resets in the next step, say so with AutoresetMode.NEXT_STEP."
)


class ResetTicks(VectorCheck):
    """The step after an ending pays nothing and ends nothing."""

    _PROGRESS: ClassVar[tuple[str, ...]] = ("_n_reset_ticks", "_has_ended", "_rewards_tell")

    def __init__(self, env: object) -> None:
        super().__init__(env)
        self._n_reset_ticks, self._has_ended = 0, False
        self._rewards_tell = not _wrappers_may_add_rewards(env)

    def after_step(self, tick: Tick) -> bool:
        if len(tick.ended) and not self._has_ended:
            self._has_ended = True
            if error := known_self_reset(self._env):
                raise error
        if len(lanes := tick.ended_before):
            self._n_reset_ticks += 1
            if len(tick.ended) and np.isin(tick.ended, lanes).any():
                raise ValueError(
                    f"A lane of {name_of(self._env)} ended an episode in the step that should have "
                    "reset it. It may never reset (AutoresetMode.DISABLED), or do so in the same "
                    f"step. {DECLARE_THE_MODE}"
                )
            if tick.rewards is not None and tick.rewards[lanes].any():
                self._report_pay()
        return self._n_reset_ticks <= CHECKED_RESET_TICKS

    def _report_pay(self) -> None:
        if self._rewards_tell:
            self._rewards_tell = False
            warnings.warn(
                f"{name_of(self._env)} declares next-step autoreset, but paid a reward in the "
                "step after an ending. That step is taken for a reset and is not recorded. If "
                "it is a real one, use same-step autoreset.",
                stacklevel=1,
            )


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

    def __init__(self, env: object) -> None:
        self._env: Any = unwrapped(env)
        self._is_functional = is_from(self._env, FUNCTIONAL)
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
            if self._n_ticks <= CHECKED_RESET_TICKS:
                self._moved = self._moved[_changed(tick.before, tick.after, self._moved)]
            return bool(len(self._moved))
        others = np.setdiff1d(self._moved, tick.ended_before)
        if _changed(tick.before, tick.after, others).any():
            return False
        self._n_frozen += bool(len(others))
        if self._n_frozen < SUSPECT_TIMES:
            return self._n_frozen > 0 or len(tick.ended_before) < len(tick.terminated)
        warnings.warn(
            f"Whenever a lane of {name_of(self._env)} has reset, its other lanes have repeated "
            "their observations. If they freeze in that step, its data are wrong.",
            stacklevel=1,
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
