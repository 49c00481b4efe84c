"""The pure functions that reset and step all lanes of a task.

Their `params` are the task's, with a row for each lane; or None for the task's own.
"""

import copy
from typing import NamedTuple

import jax
import jax.numpy as jnp

from trajkit.data import EnvSpec
from trajkit.data._shared import check_samples
from trajkit.envs._jax.tasks import Outcome, Task, Tree, placeholders


class LaneStates(NamedTuple):
    """Each array has a row for each lane, except those of `states` that all lanes share."""

    keys: jax.Array
    states: Tree
    observations: Tree
    n_steps: jax.Array


def new_episodes(task: Task, params: Tree, keys: jax.Array) -> LaneStates:
    keys, used = _split(keys)
    states, observations = jax.vmap(lambda own, key: _with(task, own).reset(key))(params, used)
    return _strongly_typed(LaneStates(keys, states, observations, jnp.zeros(len(keys), jnp.int32)))


def reset_where(task: Task, params: Tree, lanes: LaneStates, mask: jax.Array) -> LaneStates:
    def choose(new: jax.Array, old: jax.Array, single: jax.Array) -> jax.Array:
        # MuJoCo Warp has buffers that all lanes share, such as contacts. Each step refills them.
        if new.ndim == single.ndim:
            return old
        return jnp.where(mask.reshape(-1, *[1] * (old.ndim - 1)), _typed_as(new, old), old)

    key = lanes.keys[0]
    state, observation = jax.eval_shape(task.reset, key)
    one_lane = LaneStates(key, state, observation, lanes.n_steps[0])
    return jax.tree.map(choose, new_episodes(task, params, lanes.keys), lanes, one_lane)


def step_and_reset(
    task: Task, params: Tree, lanes: LaneStates, actions: Tree, limit: int | None = None
) -> tuple[LaneStates, Outcome]:
    """The lanes after any resets, and the step without its states. `limit` adds to the task's."""
    keys, used = _split(lanes.keys)
    step = jax.vmap(lambda own, *arguments: _with(task, own).step(*arguments))
    outcome = step(params, used, lanes.states, actions)
    lanes = _strongly_typed(LaneStates(keys, outcome.state, outcome.observation, lanes.n_steps + 1))
    truncated = outcome.truncated
    for each in filter(None, {task.max_episode_length, limit}):
        truncated |= lanes.n_steps >= each
    ended = outcome.terminated | truncated
    lanes = jax.lax.cond(
        ended.any(), lambda old: reset_where(task, params, old, ended), lambda old: old, lanes
    )
    return lanes, outcome._replace(state=None, truncated=truncated)


def checked_step(
    spec: EnvSpec, task: Task, params: Tree, lanes: LaneStates, actions: Tree, limit: int | None
) -> tuple[LaneStates, Outcome]:
    """`step_and_reset`, for traced actions that nothing else has looked at."""
    check_samples("actions", placeholders(actions), spec, "action_space", len(lanes.keys))
    return step_and_reset(task, params, lanes, actions, limit)


def typed_like(lanes: LaneStates, stepped: LaneStates) -> LaneStates:
    """A reset may give an integer where a step gives a float, but a scan's carry cannot change."""
    return jax.tree.map(_typed_as, lanes, stepped)


def _typed_as(own: jax.Array, like: jax.Array) -> jax.Array:
    return own if own.dtype == like.dtype else own.astype(like.dtype)  # which a key lacks


def _with(task: Task, params: Tree) -> Task:
    if params is not None:
        task = copy.copy(task)
        task.params = params
    return task


def _split(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    pairs = jax.vmap(jax.random.split)(keys)
    return pairs[:, 0], pairs[:, 1]


def _strongly_typed(lanes: LaneStates) -> LaneStates:
    """Python numbers give weakly typed arrays, for which the step would be compiled once more."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), lanes)
