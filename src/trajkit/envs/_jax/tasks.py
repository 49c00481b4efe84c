"""One lane of a gymnax or Brax env, or of a user's functions."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from trajkit._state import State
from trajkit._util.arguments import check_count, check_limit
from trajkit.data import EnvSpec
from trajkit.data._shared import check_samples, columns
from trajkit.envs._layers import layers
from trajkit.spaces import to_gymnasium

_BRAX_TRAINING_WRAPPERS = ("AutoResetWrapper", "EpisodeWrapper", "VmapWrapper")
LIMIT_NAMES = ("max_steps_in_episode", "max_timesteps")  # gymnax's, and Craftax's

Tree: TypeAlias = Any
"""A JAX pytree: arrays, alone or in dicts, tuples and registered classes."""


class Outcome(NamedTuple):
    """What one step of a task gave. Nothing in it has been reset."""

    state: Tree
    observation: Tree
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    info: dict[str, Tree]


class Task(Protocol):
    """One lane's spaces and pure functions.

    Attributes:
        env: The user's object, or None.
        params: gymnax's, or None.
        max_episode_length: The step at which an episode is truncated, or None.
    """

    env: object
    params: Tree
    max_episode_length: int | None

    def spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        """Those of observations and of actions."""

    def state(self) -> State:
        """The env and its parameters, for `task_from_state`."""

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        """A first state, and its observation."""

    def step(self, key: jax.Array, state: Tree, action: Tree) -> Outcome:
        """One step from `state`."""


def gymnax_task(env: Any, params: Any) -> Task:
    # gymnax's wrappers pass attribute lookups on, so their own step would be skipped unnoticed.
    if not hasattr(type(env), "step_env"):
        raise TypeError(
            f"from_gymnax needs a gymnax env with no wrapper, as in "
            f"from_gymnax(*gymnax.make('CartPole-v1'), n_envs=1024), but got {env!r:.200}"
        )
    for name in ("reset", "step"):
        _check_not_overridden(type(env), name)
    params = env.default_params if params is None else params
    return _GymnaxTask(env, params, _gymnax_limit(env, params))


def _check_not_overridden(kind: type, name: str) -> None:
    pure = f"{name}_env"
    owner = next(each for each in kind.__mro__ if vars(each).keys() & {name, pure})
    if pure not in vars(owner):
        raise TypeError(
            f"{owner.__name__} overrides {name}, but from_gymnax calls {pure} and would skip that "
            f"code. Override {pure} instead. To skip it on purpose, add to the class: "
            f"{pure} = {owner.__mro__[1].__name__}.{pure}"
        )


def _limit_names(params: object) -> list[str]:
    return [name for name in LIMIT_NAMES if hasattr(params, name)]


def _gymnax_limit(env: object, params: object) -> int | None:
    """The step by which every episode has ended, if the parameters tell."""
    limits = [
        check_limit(np.asarray(getattr(params, name)).item()) for name in _limit_names(params)
    ]
    if hasattr(env, "is_truncated"):  # since gymnax 1.0
        is_gymnaxs = getattr(env.is_truncated, "__module__", "").startswith("gymnax.")
        return limits[0] if limits and is_gymnaxs else None
    # Before that, an env applies its own limit. One that has none inherits an unused 1.
    return next((limit for limit in limits if limit != 1), None)


def brax_task(env: Any, max_episode_length: int | None) -> Task:
    advice = (
        "Give one lane with no training wrappers, from brax.envs.get_environment(name) or "
        "mujoco_playground.registry.load(name)."
    )
    if not all(hasattr(env, name) for name in ("reset", "step", "action_size")):
        raise TypeError(f"from_brax got {env!r:.200}, which is not a Brax env. {advice}")
    for layer in layers(env):
        if type(layer).__name__.endswith(_BRAX_TRAINING_WRAPPERS):
            raise ValueError(
                f"from_brax batches, truncates and resets lanes itself, but the env is "
                f"wrapped in {type(layer).__name__}. {advice}"
            )
    # Playground leaves this to a training wrapper, and has no public name for an env's config.
    repeat = getattr(getattr(env, "_config", None), "action_repeat", 1)
    return _BraxTask(env, max_episode_length, check_count("action_repeat", repeat))


def task_from_state(state: State) -> Task:
    if state["library"] is None:
        return OwnTask(state["reset"], state["step"], state["spec"])
    if state["library"] == "gymnax":
        return _GymnaxTask(state["env"], state["params"], state["limit"])
    return _BraxTask(state["env"], state["limit"], state["action_repeat"])


class _GymnaxTask:
    """A Task over `reset_env` and `step_env`, which unlike gymnax's `step` reset nothing."""

    def __init__(self, env: Any, params: Any, max_episode_length: int | None) -> None:
        self.env, self.params, self.max_episode_length = env, params, max_episode_length

    def spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        actions = _gymnasium_space(self.env.action_space(self.params))
        declared = _gymnasium_space(self.env.observation_space(self.params))
        return _fitted_space(declared, _first_observation(self)), actions

    def state(self) -> State:
        limit = self.max_episode_length
        return {"library": "gymnax", "env": self.env, "params": self.params, "limit": limit}

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        observation, state = self.env.reset_env(key, self.params)
        return state, observation

    def step(self, key: jax.Array, state: Tree, action: Tree) -> Outcome:
        observation, after, reward, done, info = self.env.step_env(key, state, action, self.params)
        terminated = done = _flag(done)
        if names := _limit_names(self.params):
            # Craftax and gymnax 0.0.9 have one flag for both endings. A termination is one that
            # would also happen with no limit. The compiler computes the common part once.
            endless = self.params.replace(**dict.fromkeys(names, np.iinfo(np.int32).max))
            terminated = done & _flag(self.env.step_env(key, state, action, endless)[3])
        truncated = done & ~terminated
        if hasattr(self.env, "is_truncated"):
            truncated |= _flag(self.env.is_truncated(after, self.params))
        return Outcome(after, observation, jnp.squeeze(reward), terminated, truncated, info)


class _BraxTask:
    """A Task over a Brax or MuJoCo Playground env. A step is `action_repeat` of the env's."""

    params = None

    def __init__(self, env: Any, max_episode_length: int | None, action_repeat: int) -> None:
        self.env, self.max_episode_length, self._repeat = env, max_episode_length, action_repeat

    def spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        actions = gymnasium.spaces.Box(-1, 1, (self.env.action_size,))
        return _fitted_space(None, _first_observation(self)), actions

    def state(self) -> State:
        limit, repeat = self.max_episode_length, self._repeat
        return {"library": "brax", "env": self.env, "limit": limit, "action_repeat": repeat}

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        state = self.env.reset(key)
        return state, state.obs

    def step(self, key: jax.Array, state: Tree, action: Tree) -> Outcome:
        if self._repeat == 1:
            return self._step_once(state, action)

        def advance(before: Tree, _: None) -> tuple[Tree, Outcome]:
            outcome = self._step_once(before, action)
            return outcome.state, outcome._replace(state=None)

        # What follows an ending is dropped. So is its state, since the lane is then reset.
        after, outcomes = jax.lax.scan(advance, state, None, self._repeat)
        last = outcomes.terminated.at[-1].set(True).argmax()
        reward = outcomes.reward.sum(where=jnp.arange(self._repeat) <= last)
        return jax.tree.map(lambda each: each[last], outcomes)._replace(state=after, reward=reward)

    def _step_once(self, state: Tree, action: Tree) -> Outcome:
        after = self.env.step(state, action)
        # `done` is always a termination. Envs set info["time_out"] also where a pole has fallen.
        done, metrics = _flag(after.done), dict(after.metrics)
        return Outcome(after, after.obs, after.reward, done, jnp.array(False), metrics)


class OwnTask:
    """A Task over the functions that `from_jax` was given."""

    params = None

    def __init__(
        self, reset: Callable[..., Tree], step: Callable[..., Tree], spec: EnvSpec
    ) -> None:
        self._reset, self._step, self._spec = reset, step, spec
        self.env: object = getattr(step, "__self__", None)
        self.max_episode_length = spec.max_episode_length

    def spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        return to_gymnasium(self._spec.observation_space), to_gymnasium(self._spec.action_space)

    def state(self) -> State:
        return {"library": None, "reset": self._reset, "step": self._step, "spec": self._spec}

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        state, observation = _unpacked("reset", self._reset(key), "state, observation")
        return state, self._checked("reset", observation)

    def step(self, key: jax.Array, state: Tree, action: Tree) -> Outcome:
        names = "state, observation, reward, terminated, truncated, info"
        after, observation, reward, *flags, info = _unpacked(
            "step", self._step(key, state, action), names
        )
        old, new = (jax.tree.map(lambda leaf: str(jnp.shape(leaf)), own) for own in (state, after))
        if old != new:
            raise ValueError(f"step must keep the state's shapes, {old}, but returned {new}")
        if any(jnp.size(flag) != 1 for flag in flags) or not isinstance(info, Mapping):
            raise ValueError(
                f"step must return {names} for one lane, with one bool for each flag and a dict "
                f"for the info, but the last three are {flags} and {info!r:.200}"
            )
        observation, (terminated, truncated) = self._checked("step", observation), map(_flag, flags)
        return Outcome(after, observation, reward, terminated, truncated, dict(info))

    def _checked(self, name: str, observation: Tree) -> Tree:
        arrays = columns.map_leaves(jnp.asarray, observation)
        field = f"The observation of {name}"
        check_samples(field, placeholders(arrays), self._spec, "observation_space", None)
        return arrays


def placeholders(tree: Tree) -> Tree:
    """For checks of traced arrays: numpy's zeros of their shapes."""
    return columns.map_leaves(lambda leaf: columns.as_array(np.zeros(leaf.shape, leaf.dtype)), tree)


def _unpacked(function: str, results: Tree, names: str) -> tuple[Tree, ...]:
    if not isinstance(results, tuple) or len(results) != len(names.split()):
        got = f"{len(results)} values" if isinstance(results, tuple) else "no tuple"
        raise TypeError(f"{function} must return {names}, but returned {got}")
    return results


def _flag(value: Tree) -> jax.Array:
    return jnp.asarray(value, bool).reshape(())


def _first_observation(task: Task) -> Tree:
    """Its shapes and dtypes. Nothing is computed."""
    return jax.eval_shape(task.reset, jax.random.PRNGKey(0))[1]


def _gymnasium_space(space: Any) -> gymnasium.Space:
    if hasattr(space, "n"):
        return gymnasium.spaces.Discrete(int(space.n))
    if isinstance(getattr(space, "spaces", None), dict):
        return gymnasium.spaces.Dict(
            {key: _gymnasium_space(child) for key, child in space.spaces.items()}
        )
    if hasattr(space, "spaces"):
        return gymnasium.spaces.Tuple(map(_gymnasium_space, space.spaces))
    shape = tuple(map(int, np.atleast_1d(space.shape)))
    dtype = jax.dtypes.canonicalize_dtype(space.dtype)
    low, high = (np.broadcast_to(bound, shape).astype(dtype) for bound in (space.low, space.high))
    return gymnasium.spaces.Box(low, high, shape, dtype.type)


def _fitted_space(declared: gymnasium.Space | None, observation: Any) -> gymnasium.Space:
    """The declared space if it has the observation's shape. Otherwise one without bounds."""
    if isinstance(observation, dict):
        children = getattr(declared, "spaces", {})
        return gymnasium.spaces.Dict(
            {key: _fitted_space(children.get(key), part) for key, part in observation.items()}
        )
    if isinstance(observation, tuple):
        children = getattr(declared, "spaces", [None] * len(observation))
        return gymnasium.spaces.Tuple(map(_fitted_space, children, observation))
    if declared is not None and declared.shape == observation.shape:
        return declared
    if observation.dtype.kind in "iu":
        limits = np.iinfo(observation.dtype)
        return gymnasium.spaces.Box(limits.min, limits.max, observation.shape, observation.dtype)
    return gymnasium.spaces.Box(-np.inf, np.inf, observation.shape)
