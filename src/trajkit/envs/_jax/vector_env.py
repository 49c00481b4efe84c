"""Lanes of a task, stepped together."""

import pickle
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from trajkit._live import dumps
from trajkit._state import State, Stateful
from trajkit.envs._jax.tasks import Task, Tree, task_from_state


class LaneStates(NamedTuple):
    """Each array has a row for each lane, except those of `states` that all lanes share."""

    keys: jax.Array
    states: Tree
    observations: Tree
    n_steps: jax.Array


class JaxVectorEnv(Stateful, gymnasium.vector.VectorEnv):
    """Lanes of a task, with same-step autoreset and a dense `final_obs`. Gives JAX arrays.

    Lane i's first key is `fold_in(PRNGKey(seed), i)`. Each reset and each step splits the lane's
    key in two, keeps the first, and gives the second to the task.
    """

    _KIND = "jax env"
    _STORED = ("max_episode_steps",)
    _NOT_STORED = ("_task", "_lanes", "_reset_all", "_reset_some", "_step")
    is_jax_env = True

    def __init__(self, task: Task, n_envs: int) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs = n_envs
        self.single_observation_space, self.single_action_space = task.spaces()
        self.observation_space = batch_space(self.single_observation_space, n_envs)
        self.action_space = batch_space(self.single_action_space, n_envs)
        self.max_episode_steps = task.max_episode_length
        self._task = task
        self._lanes: LaneStates | None = None
        self._compile()

    def reset(
        self, *, seed: int | None = None, options: dict[str, np.ndarray] | None = None
    ) -> tuple[Tree, dict[str, Tree]]:
        """Start new episodes in all lanes, or in those of `options["reset_mask"]`."""
        if options and "reset_mask" in options:
            self._lanes = self._reset_some(self._started(), options["reset_mask"])
        elif seed is None and self._lanes is not None:
            self._lanes = self._reset_all(self._lanes.keys)
        else:
            root = jax.random.PRNGKey(int(self.np_random.integers(2**31)) if seed is None else seed)
            fold_in = jax.vmap(jax.random.fold_in, (None, 0))
            keys = fold_in(root, jnp.arange(self.num_envs))
            # Committed to their device, as they would be after a step, to save a compilation.
            self._lanes = self._reset_all(jax.device_put(keys, keys.sharding))
        return self._lanes.observations, {}

    def step(self, actions: Tree) -> tuple[Tree, Any, Any, Any, dict[str, Tree]]:
        """Step all lanes. The infos are the step's, also where an episode ended."""
        self._lanes, *results, infos = self._step(self._started(), actions)
        rewards, terminated, truncated = results
        return self._lanes.observations, rewards, terminated, truncated, infos

    def _to_state(self) -> State:
        lanes = None if self._lanes is None else self._lanes._asdict()
        # A Brax env holds a module, which plain pickle cannot take.
        return {**super()._to_state(), "task": dumps(self._task.state()), "lanes": lanes}

    def _from_state(self, state: State) -> None:
        super()._from_state(state)
        self._task = task_from_state(pickle.loads(state["task"]))
        self._lanes = None if state["lanes"] is None else LaneStates(**state["lanes"])
        self._compile()

    def _started(self) -> LaneStates:
        if self._lanes is None:
            raise gymnasium.error.ResetNeeded("Reset all lanes first: call reset()")
        return self._lanes

    def _compile(self) -> None:
        task = self._task
        self._reset_all = jax.jit(lambda keys: _new_episodes(task, keys))
        self._reset_some = jax.jit(lambda lanes, mask: _reset_where(task, lanes, mask))
        self._step = jax.jit(lambda lanes, actions: _step_and_reset(task, lanes, actions))


def _split(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    pairs = jax.vmap(jax.random.split)(keys)
    return pairs[:, 0], pairs[:, 1]


def _new_episodes(task: Task, keys: jax.Array) -> LaneStates:
    keys, used = _split(keys)
    states, observations = jax.vmap(task.reset)(used)
    lanes = LaneStates(keys, states, observations, jnp.zeros(len(keys), jnp.int32))
    return _strongly_typed(lanes)


def _strongly_typed(lanes: LaneStates) -> LaneStates:
    """Python numbers give weakly typed arrays, for which the step would be compiled once more."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), lanes)


def _reset_where(task: Task, lanes: LaneStates, mask: jax.Array) -> LaneStates:
    def choose(new: jax.Array, old: jax.Array, single: jax.Array) -> jax.Array:
        # MuJoCo Warp has buffers that all lanes share, such as contacts. Each step refills them.
        if new.ndim == single.ndim:
            return old
        return jnp.where(mask.reshape(-1, *[1] * (old.ndim - 1)), new.astype(old.dtype), old)

    key = lanes.keys[0]
    state, observation = jax.eval_shape(task.reset, key)
    one_lane = LaneStates(key, state, observation, lanes.n_steps[0])
    return jax.tree.map(choose, _new_episodes(task, lanes.keys), lanes, one_lane)


def _step_and_reset(
    task: Task, lanes: LaneStates, actions: Tree
) -> tuple[LaneStates, jax.Array, jax.Array, jax.Array, dict[str, Tree]]:
    keys, used = _split(lanes.keys)
    outcome = jax.vmap(task.step)(used, lanes.states, actions)
    lanes = _strongly_typed(LaneStates(keys, outcome.state, outcome.observation, lanes.n_steps + 1))
    terminated, truncated = outcome.terminated, outcome.truncated
    if task.max_episode_length is not None:
        truncated |= lanes.n_steps >= task.max_episode_length
    ended = terminated | truncated
    lanes = jax.lax.cond(
        ended.any(), lambda old: _reset_where(task, old, ended), lambda old: old, lanes
    )
    infos = {**outcome.info, "final_obs": outcome.observation, "_final_obs": ended}
    return lanes, outcome.reward, terminated, truncated, infos
