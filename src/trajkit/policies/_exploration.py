"""Wrappers that explore, and their schedules."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from trajkit._state import Stateful
from trajkit.data._shared import Columns, InfoColumns, columns, is_float_box, kind_of, tensors
from trajkit.policies import _draws as draws
from trajkit.policies._modes import EVALUATION, for_outer_layer, mode_in
from trajkit.policies._per_agent import PerAgentPolicy
from trajkit.policies._protocol import Policy
from trajkit.policies._seeding import child_seeds
from trajkit.policies._simple import RandomPolicy
from trajkit.policies._wrapper import SpaceSource, Wrapper, check_lanes, space_of

Level = float | np.ndarray | Callable[[int], float | np.ndarray]
"""A constant, or a function of the total number of env steps."""


@dataclasses.dataclass(frozen=True)
class LinearSchedule(Stateful):
    """Goes from `start` to `end` over `steps` env steps, and stays there.

    Any function of the total number of env steps is a schedule too.
    """

    _STORED = ("start", "end", "steps")

    start: float
    end: float
    steps: float

    def __post_init__(self) -> None:
        if not self.steps > 0:
            raise ValueError(f"steps must be positive, but got {self.steps!r}")

    def __call__(self, total_steps: int) -> float:
        share = min(max(total_steps / self.steps, 0.0), 1.0)
        return (1 - share) * self.start + share * self.end


class _Exploration(Wrapper):
    """Changes the wrapped policy's actions, by an amount that follows a schedule."""

    _STORED: ClassVar[tuple[str, ...]] = ("_space", "_schedule", "_level", "_rng")
    _WRITTEN_BY_ACTING = ("_level", "_random")

    def __init__(
        self, policy: Policy, env_spec: SpaceSource, schedule: Level, seed: int | None
    ) -> None:
        super().__init__(policy)
        self._space = space_of(env_spec, "action_space")
        self._seed_own(seed)
        self._use_schedule(schedule)

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        """The changed actions, and the wrapped policy's infos with `proposed_action`."""
        proposed, infos = self._inner_on_arrays().get_actions(observations, live)
        return self._with_proposal(self._explore(proposed, observations), infos, proposed)

    def get_tensor_actions(
        self, observations: Any, live: np.ndarray | None = None
    ) -> tuple[Any, dict[Any, Any]]:
        """`get_actions` for tensors, on their device."""
        proposed, infos = self._inner_on_tensors().get_actions(observations, live)
        return self._with_proposal(self._explore_tensors(proposed, observations), infos, proposed)

    @property
    def _is_stateless(self) -> bool:
        return self._STATE is None

    def set_total_steps(self, steps: int) -> None:
        """Set the schedules to this many env steps. Samplers call it."""
        self._follow(steps)
        super().set_total_steps(steps)

    def seed(self, seed: int) -> None:
        """Seed each wrapper and the policy separately. Samplers call it."""
        super().seed(seed)
        self._seed_own(child_seeds(seed, 2)[1])

    def _seed_own(self, seed: int | None) -> None:
        self._rng = np.random.default_rng(seed)

    def _use_schedule(self, schedule: Level) -> None:
        self._level = self._checked(schedule(0) if callable(schedule) else schedule)
        self._schedule = schedule

    def _follow(self, steps: int) -> None:
        schedule = self._schedule
        self._level = self._checked(schedule(steps) if callable(schedule) else schedule)

    def _with_proposal(
        self, actions: Columns, infos: InfoColumns, proposed: Columns
    ) -> tuple[Columns, InfoColumns]:
        added = {"proposed_action": proposed}
        if "mean" not in infos:
            added["mode"] = proposed  # what deterministic evaluation executes
        return for_outer_layer(actions, {**added, **infos})

    def _checked(self, level: float | np.ndarray) -> Any:
        raise NotImplementedError

    def _explore(self, proposed: Columns, observations: Columns) -> Columns:
        raise NotImplementedError

    def _explore_tensors(self, proposed: Columns, observations: Columns) -> Columns:
        raise NotImplementedError


def follow_schedules(policy: object, steps: int) -> None:
    """Bring these wrappers' schedules to this many env steps, and call no method of the user's."""
    if isinstance(policy, Wrapper):
        if isinstance(policy, _Exploration) and callable(policy._schedule):
            policy._follow(steps)
        follow_schedules(policy.policy, steps)
    elif isinstance(policy, PerAgentPolicy):
        for each in policy.policies.values():
            follow_schedules(each, steps)


class EpsilonGreedy(_Exploration):
    """Replaces each lane's action by a uniformly random one, with probability epsilon.

    `agent_infos["proposed_action"]` keeps the wrapped policy's choice.

    Args:
        policy: The policy to wrap.
        env_spec: An EnvSpec, an env, or an action space of any kind.
        epsilon: A probability, or a function of the total env steps such as `LinearSchedule`.
        mask_key: For Discrete actions, the entry of a Dict observation that is nonzero for the
            legal ones. Random actions are then legal.
        seed: Matters only outside a sampler, since a sampler seeds each of its copies.
    """

    _STORED = ("_mask_key", "_random")

    def __init__(
        self,
        policy: Policy,
        env_spec: SpaceSource,
        epsilon: float | Callable[[int], float] = 0.1,
        *,
        mask_key: str | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(policy, env_spec, epsilon, seed)
        if mask_key is not None and kind_of(self._space) != "discrete":
            raise ValueError(f"mask_key needs a Discrete action space, but got {self._space}")
        self._mask_key = mask_key

    @property
    def epsilon(self) -> float:
        """The current probability. A Collector advances it, but a sampler only its own copies'."""
        return self._level

    @epsilon.setter
    def epsilon(self, level: Level) -> None:
        self._use_schedule(level)

    def _seed_own(self, seed: int | None) -> None:
        super()._seed_own(seed)
        self._random = RandomPolicy(self._space, int(self._rng.integers(2**63)))

    def _checked(self, level: float | np.ndarray) -> float:
        if np.ndim(level) or not 0 <= level <= 1:
            raise ValueError(f"epsilon must be a number from 0 to 1, but got {level!r}")
        return float(level)

    def _explore(self, proposed: Columns, observations: Columns) -> Columns:
        return self._replace_some(columns.snapshot(proposed), observations, _legal_choices)

    def _explore_tensors(self, proposed: Columns, observations: Columns) -> Columns:
        return self._replace_some(columns.clone(proposed), observations, _legal_tensor_choices)

    def _replace_some(
        self, actions: Columns, observations: Any, legal_choices: Callable[..., np.ndarray]
    ) -> Columns:
        chosen = np.flatnonzero(self._rng.random(columns.n_rows(actions)) < self._level)
        if not len(chosen):
            return actions
        if self._mask_key is None:
            random = self._random.get_actions(chosen)[0]
        else:
            choices = legal_choices(observations[self._mask_key], chosen, self._rng)
            random = choices + int(getattr(self._space, "start", 0))
        columns.map_leaves(
            lambda given, drawn: _check_shape(given, drawn.shape[1:]), actions, random
        )
        return columns.put(actions, chosen, random)


class _AdditiveNoise(_Exploration):
    @property
    def sigma(self) -> float | np.ndarray:
        """The current scale. A Collector advances it, but a sampler only its own copies'."""
        return self._level

    @sigma.setter
    def sigma(self, level: Level) -> None:
        self._use_schedule(level)

    def _checked(self, level: float | np.ndarray) -> float | np.ndarray:
        space = self._space
        if not is_float_box(space):
            raise ValueError(
                f"{type(self).__name__} needs a Box of floats, but the action space is {space}. "
                "EpsilonGreedy works with any."
            )
        sigma = np.array(level, np.float64)
        if sigma.shape not in ((), space.shape) or not np.all((sigma >= 0) & (sigma < np.inf)):
            raise ValueError(
                f"sigma must be a number or an array of shape {space.shape}, finite and not "
                f"negative, but got {level!r}"
            )
        return sigma if sigma.ndim else float(sigma)

    def _explore(self, proposed: Columns, observations: Columns) -> np.ndarray:
        proposed = _check_shape(proposed, self._space.shape)
        noise = self._noise(self._level * self._rng.standard_normal(proposed.shape))
        return self._clipped(proposed + noise)

    def _explore_tensors(self, proposed: Any, observations: Columns) -> Columns:
        if not tensors.is_tensor(proposed):  # the wrapped policy takes none
            return self._explore(proposed, observations)
        _check_shape(proposed, self._space.shape)
        level = tensors.constant(np.asarray(self._level, np.float64), proposed.device)
        noise = self._noise(level * draws.normal(self._rng, proposed, wide=True))
        return self._clipped(proposed + noise)

    def _with_proposal(
        self, actions: Columns, infos: InfoColumns, proposed: Columns
    ) -> tuple[Columns, InfoColumns]:
        if EVALUATION.get():
            infos = {**infos, "mode": self._clipped(mode_in(infos, proposed))}
        return super()._with_proposal(actions, infos, proposed)

    def _clipped(self, actions: Any) -> Any:
        space = self._space
        if not tensors.is_tensor(actions):
            return np.minimum(np.maximum(actions, space.low), space.high).astype(space.dtype)
        low, high = (
            tensors.constant(np.asarray(bound, np.float64), actions.device)
            for bound in (space.low, space.high)
        )
        return actions.clamp(low, high).to(tensors.torch_dtype(np.dtype(space.dtype)))

    def _noise(self, normal: np.ndarray) -> np.ndarray:
        return normal


class GaussianNoise(_AdditiveNoise):
    """Adds independent normal noise to Box actions, and clips them to the bounds.

    `agent_infos["proposed_action"]` keeps the wrapped policy's choice.

    Args:
        policy: The policy to wrap.
        env_spec: An EnvSpec, an env, or an action space.
        sigma: The standard deviation, in the actions' units: a number, an array with an action's
            shape, or a function of the total env steps such as `LinearSchedule`.
        seed: Matters only outside a sampler, since a sampler seeds each of its copies.
    """

    def __init__(
        self, policy: Policy, env_spec: SpaceSource, sigma: Level = 0.1, *, seed: int | None = None
    ) -> None:
        super().__init__(policy, env_spec, sigma, seed)


class OrnsteinUhlenbeckNoise(_AdditiveNoise):
    """Adds noise that is correlated in time to Box actions, and clips them to the bounds.

    Each lane's noise x is 0 when its episode starts, and before each action
    `x += -theta * x * dt + sigma * sqrt(dt) * normal()`.
    `agent_infos["proposed_action"]` keeps the wrapped policy's choice.

    Args:
        policy: The policy to wrap.
        env_spec: An EnvSpec, an env, or an action space.
        sigma: In the actions' units: a number, an array with an action's shape, or a function of
            the total env steps such as `LinearSchedule`.
        theta: How fast the noise returns to 0. `theta * dt` must be from 0 to 1.
        dt: The time that one step takes.
        seed: Matters only outside a sampler, since a sampler seeds each of its copies.
    """

    _STATE = "ornstein_uhlenbeck"
    _STORED = ("_kept", "_root_dt")
    _state: np.ndarray | None

    def __init__(
        self,
        policy: Policy,
        env_spec: SpaceSource,
        sigma: Level = 0.2,
        *,
        theta: float = 0.15,
        dt: float = 1.0,
        seed: int | None = None,
    ) -> None:
        if not (dt > 0 and 0 <= theta * dt <= 1):
            raise ValueError(
                f"dt must be positive and theta * dt from 0 to 1, but got theta={theta}, dt={dt}"
            )
        super().__init__(policy, env_spec, sigma, seed)
        self._kept = 1 - theta * dt
        self._root_dt = math.sqrt(dt)

    def _noise(self, normal: np.ndarray) -> np.ndarray:
        noise = self._root_dt * normal
        if self._state is not None:
            check_lanes(self._state, len(normal))
            if type(self._state) is not np.ndarray or type(noise) is not np.ndarray:
                self._move_state(columns.device_of(noise))
            noise += self._kept * self._state
        self._state = noise
        return noise


def _legal_choices(masks: object, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each of these rows of `masks`, the position of a random entry that is not 0."""
    legal = np.asarray(masks)[rows] != 0
    return np.where(legal, rng.random(legal.shape), -1).argmax(1)


def _legal_tensor_choices(masks: Any, rows: np.ndarray, rng: np.random.Generator) -> Any:
    if not tensors.is_tensor(masks):
        return _legal_choices(masks, rows, rng)
    legal = columns.take(masks, rows) != 0
    return tensors.upload(rng.random(legal.shape), masks.device).where(legal, -1).argmax(1)


def _check_shape(actions: Any, shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(actions, dict | tuple) or actions.shape[1:] != shape:
        raise ValueError(
            f"The wrapped policy must give actions of the action space's shape, {list(shape)}, "
            f"but gave {columns.describe(actions)}"
        )
    return actions
