"""What a vector env's steps are checked for, until there is no more reason to."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from trajkit.data._shared import Columns, InfoColumns, columns
from trajkit.envs import _vector_traits as traits
from trajkit.envs._layers import is_from, name_of
from trajkit.envs._protocol import NO_LANES
from trajkit.envs._scores import (
    changes_rewards,
    layer_names,
    warn_of_atari_clipping,
    warn_of_changed_rewards,
)
from trajkit.envs._self_reset import (
    gymnax_error,
    is_same,
    known_self_reset,
    reported_final,
    self_reset_error,
)
from trajkit.envs._single_checks import EndingChecks

_CHECKED_RESET_TICKS = 32
_SUSPECT_TIMES = 4
_FUNCTIONAL = "gymnasium.envs.functional_jax_env"
_DECLARE_THE_MODE = (
    "If it does, set metadata['autoreset_mode'] = AutoresetMode.SAME_STEP, and put the final "
    "observations in infos['final_obs']. For gymnax and Brax, use trajkit.envs.from_gymnax and "
    "from_brax. If it resets in the next step, say so with AutoresetMode.NEXT_STEP."
)


class Tick(NamedTuple):
    """One step of all lanes, as the env gave it. A check must not read what is on a device.

    Attributes:
        before: The observations before it.
        after: The true ones after it.
        rewards: `[lanes, ...]`. For tensors, only whether each lane was paid; or None.
        terminated: bool `[lanes]`.
        ended: The lanes whose episode it ended.
        ended_before: The same for the step before it.
        infos: The step's.
        has_idle_lanes: Whether some lanes have played their share of whole episodes.
    """

    before: Columns
    after: Columns
    rewards: np.ndarray | None
    terminated: np.ndarray
    ended: np.ndarray
    ended_before: np.ndarray
    infos: InfoColumns
    has_idle_lanes: bool


class VectorCheck(Protocol):
    """Raises or warns. Each method returns whether the check is still needed."""

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        """All lanes have been reset."""
        return True

    def after_step(self, tick: Tick) -> bool:
        """All lanes have stepped."""


def checks_for(env: object, has_reset_ticks: bool) -> list[VectorCheck]:
    """Those that this env gives a reason for."""
    checks: list[VectorCheck] = [_ChangedRewards(env)]
    if is_from(traits.unwrapped(env), "ale_py.vector_env"):
        checks.append(_AtariClipping(env))
    if traits.has_sub_envs(env):
        checks.append(_SubEnvs(env))
    else:
        checks.append(_Lives(name_of(env)))
        if has_reset_ticks and not traits.is_pool(traits.unwrapped(env)):
            checks.append(_FrozenLanes(env))
            if not is_from(traits.unwrapped(env), _FUNCTIONAL):  # it pays for its true resets
                checks.append(_ResetTicks(env))
    return checks


class _Jumps:
    """Where the observations jump: in the step that ends an episode, or in the one after it."""

    def __init__(self) -> None:
        self._at_latest_ending = self._at_endings = self._after_endings = 0.0

    def add(self, tick: Tick) -> None:
        if columns.has_tensors((tick.before, tick.after)):
            return
        if len(tick.ended_before):
            self._at_endings += self._at_latest_ending
            self._after_endings += _distance(tick.before, tick.after, tick.ended_before)
        if len(tick.ended):
            self._at_latest_ending = _distance(tick.before, tick.after, tick.ended)

    @property
    def show_next_step(self) -> bool:
        """Whether they have moved at least twice as far in the steps after the endings."""
        return self._after_endings > 0 and self._after_endings >= 2 * self._at_endings


def _distance(before: Columns, after: Columns, lanes: np.ndarray) -> float:
    """The sum of the absolute changes in those lanes' numbers."""
    pairs = zip(columns.leaves(before), columns.leaves(after))
    return sum(
        float(np.abs(new[lanes].astype(np.float64) - old[lanes]).sum())
        for (_, old), (_, new) in pairs
        if old.dtype.kind in "biuf"
    )


class _ResetTicks(VectorCheck):
    """With next-step autoreset, the step after an ending pays nothing and ends nothing."""

    _jumps: _Jumps | None = None

    def __init__(self, env: object) -> None:
        self._env = env
        self._is_declared = traits.declares_mode(env)
        self._rewards_tell = not traits.wrappers_may_add_rewards(env)
        self._n_reset_ticks = self._n_ticks = self._n_suspect = 0
        self._has_ended = self._has_warned = self._lengths_vary = False
        self._starts: Columns | None = None
        self._jumps = None if self._is_declared else _Jumps()

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        if self._has_ended and not self._n_reset_ticks and not self._is_declared:
            self._warn("no step has followed an ending, so that cannot be checked")
        if not self._is_declared and not columns.has_tensors(observations):
            self._starts = columns.snapshot(observations)
        self._start_ticks = np.full(columns.n_rows(observations), self._n_ticks)
        self._first_lengths = np.zeros(len(self._start_ticks), np.int64)
        return True

    def after_step(self, tick: Tick) -> bool:
        self._n_ticks += 1
        if self._jumps and self._n_reset_ticks <= _CHECKED_RESET_TICKS:
            self._jumps.add(tick)
        if len(tick.ended) and not self._has_ended:
            self._has_ended = True
            if error := known_self_reset(self._env):
                raise error
            if not self._is_declared and reported_final(tick.infos):
                self._warn("its infos hold final observations")
        if len(lanes := tick.ended_before):
            self._n_reset_ticks += 1
            self._check_reset_tick(tick, lanes)
            self._start_ticks[lanes] = self._n_ticks
        if self._n_reset_ticks > _CHECKED_RESET_TICKS:
            self._starts = None
            return not self._is_declared
        if len(tick.ended) and not (self._is_declared or self._lengths_vary):
            self._check_lengths(tick.ended)
        return True

    def _check_reset_tick(self, tick: Tick, lanes: np.ndarray) -> None:
        if len(tick.ended) and np.isin(tick.ended, lanes).any():
            raise ValueError(
                f"A lane of {name_of(self._env)} ended an episode in the step that should have "
                f"reset it. It may never reset (AutoresetMode.DISABLED), or do so in the same "
                f"step. {_DECLARE_THE_MODE}"
            )
        if tick.rewards is not None and tick.rewards[lanes].any():
            resets_here = self._jumps is not None and self._jumps.show_next_step
            if self._rewards_tell and not (self._is_declared or resets_here):
                evidence = (
                    "it declares no autoreset mode, and paid a reward in the step after an ending, "
                    "which would be a reset in the next-step mode"
                )
                raise self_reset_error(self._env, evidence, _DECLARE_THE_MODE)
            if not self._is_declared:
                self._warn("it or a wrapper pays a reward in the step after an ending")
            elif self._rewards_tell:
                self._rewards_tell = False
                warnings.warn(
                    f"{name_of(self._env)} declares next-step autoreset, but paid a reward in the "
                    "step after an ending. That step is taken for a reset and is not recorded. If "
                    "it is a real one, use same-step autoreset.",
                    stacklevel=1,
                )
        if self._starts is not None:
            starts = columns.take(self._starts, lanes)
            before, after = columns.take((tick.before, tick.after), lanes)
            if is_same(before, starts) and not is_same(after, starts):
                self._add_evidence(len(lanes), "its episodes end on their first observation")
            else:
                self._starts = None

    def _check_lengths(self, lanes: np.ndarray) -> None:
        """Under a time limit, a step that is taken for a reset makes later episodes one shorter."""
        lengths, first = self._n_ticks - self._start_ticks[lanes], self._first_lengths[lanes]
        self._first_lengths[lanes] = np.where(first, first, lengths)
        if (later := first != 0).any():
            if (lengths[later] == first[later] - 1).all():
                evidence = "each episode after a lane's first is one step shorter than that"
                self._add_evidence(int(later.sum()) * (2 if lengths.min() >= 10 else 1), evidence)
            else:
                self._lengths_vary = True

    def _add_evidence(self, weight: int, evidence: str) -> None:
        self._n_suspect += weight
        if self._n_suspect >= _SUSPECT_TIMES:
            self._warn(evidence)

    def _warn(self, evidence: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{name_of(self._env)} declares no autoreset mode and is taken to reset in the "
                f"next step, but {evidence}. It may reset in the same step. {_DECLARE_THE_MODE}",
                stacklevel=1,
            )


class _FrozenLanes(VectorCheck):
    """While some lanes reset, the others must go on."""

    def __init__(self, env: object) -> None:
        self._env = traits.unwrapped(env)
        self._is_functional = is_from(self._env, _FUNCTIONAL)
        self._moved = NO_LANES  # the lanes whose observation has changed in each ordinary step
        self._n_ticks = self._n_frozen = 0

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        if not self._n_ticks:
            self._moved = np.arange(columns.n_rows(observations))
        self._state = getattr(self._env, "state", None) if self._is_functional else None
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
        warnings.warn(
            f"Whenever a lane of {name_of(self._env)} has reset, its other lanes have repeated "
            "their observations. If they freeze in that step, its data are wrong.",
            stacklevel=1,
        )
        return False

    def _check_state(self, tick: Tick) -> bool:
        """Its state is compared, since wrappers may change a repeated observation."""
        before, self._state = self._state, self._env.state
        if not 0 < len(tick.ended_before) < len(tick.terminated):
            return True
        others = np.setdiff1d(np.arange(len(tick.terminated)), tick.ended_before)
        if _changed(before, self._state, others).any():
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


class _SubEnvs(VectorCheck):
    """The single envs in a SyncVectorEnv or an AsyncVectorEnv must not reset themselves either."""

    def __init__(self, env: object) -> None:
        self._env = traits.unwrapped(env)
        self._endings: EndingChecks | None = None

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        if self._endings is None:
            envs = getattr(self._env, "envs", [self._env] * self._env.num_envs)
            self._endings = EndingChecks(envs, columns.fetch(observations))
        return not columns.has_tensors(observations)

    def after_step(self, tick: Tick) -> bool:
        if not len(tick.ended):
            return True
        assert self._endings is not None
        for lane in tick.ended.tolist():
            if lane in self._endings.lanes:
                if tick.terminated[lane] and not self._endings.lanes[lane]:
                    self._refuse_known(lane)
                self._endings.compare_with_start(lane, tick.before, tick.after)
        return bool(self._endings.lanes)

    def _refuse_known(self, lane: int) -> None:
        if hasattr(self._env, "envs"):
            if error := known_self_reset(self._env.envs[lane]):
                raise error
        elif "GymnaxToGymWrapper" in layer_names(self._env):
            raise gymnax_error(self._env)


class _Lives(VectorCheck):
    """Where an episode is a life, resetting all lanes for whole episodes restarts the games."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._has_lost_a_life = self._games_go_on = False

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        if self._has_lost_a_life:
            return self._warn()
        self._at_start = _lives(infos)
        return self._at_start is not None

    def after_step(self, tick: Tick) -> bool:
        lives = _lives(tick.infos)
        if lives is None or self._at_start is None:
            return False
        if len(lanes := tick.ended_before) and not self._games_go_on:
            # The step after a lane's first ending shows whether a new game has begun.
            if not (lives[lanes] < self._at_start[lanes]).any():
                return False
            self._games_go_on = self._has_lost_a_life = True
        if len(tick.ended) and (lives[tick.terminated] > 0).any():
            self._has_lost_a_life = True
        return self._warn() if self._games_go_on and tick.has_idle_lanes else True

    def _warn(self) -> bool:
        warnings.warn(
            f"{self._name} ends an episode at each lost life, and each wave of whole episodes "
            "restarts its games, so later lives are sampled too rarely. Sample fragments, with "
            "FragmentWorker.",
            stacklevel=1,
        )
        return False


def _lives(infos: InfoColumns) -> np.ndarray | None:
    lives = infos.get("lives")
    is_count = isinstance(lives, np.ndarray) and lives.ndim == 1 and lives.dtype.kind in "iuf"
    return np.asarray(lives) if is_count else None


class _ChangedRewards(VectorCheck):
    def __init__(self, env: object) -> None:
        self._layer_names = layer_names(env)

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        return changes_rewards(self._layer_names)

    def after_step(self, tick: Tick) -> bool:
        if len(tick.ended):
            warn_of_changed_rewards(self._layer_names, tick.infos)
        return not len(tick.ended)


class _AtariClipping(VectorCheck):
    """ale-py keeps no record of `reward_clipping`, unless `make_vec` made the env."""

    def __init__(self, env: object) -> None:
        self._arguments = getattr(traits.unwrapped(env).spec, "kwargs", None)

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        if not isinstance(self._arguments, Mapping):
            return True
        if self._arguments.get("reward_clipping", True):
            warn_of_atari_clipping(is_certain=True)
        return False

    def after_step(self, tick: Tick) -> bool:
        if tick.rewards is None or not tick.rewards.any():
            return tick.rewards is not None
        if np.abs(tick.rewards).max() <= 1:
            warn_of_atari_clipping(is_certain=False)
        return False
