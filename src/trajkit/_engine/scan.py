"""A rollout as one compiled `lax.scan`. Importing this module imports JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trajkit._engine.block_rollout import Rollout
from trajkit._loop.blocks import BadCell, Block
from trajkit.data._shared import Columns, InfoColumns, columns
from trajkit.envs._shared import NO_LIMIT, VectorLanes, layers
from trajkit.policies._shared import INVALID_ACTION, Actor, Manner, PurePolicy, Tree


class _Tick(NamedTuple):
    """What is recorded of a tick. A Block has the first eight."""

    observations: Tree
    actions: Tree
    rewards: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    next_observations: Tree
    env_infos: Tree
    agent_infos: Tree
    is_valid: jax.Array
    next_state: Tree


def roll(lanes: VectorLanes, policy: PurePolicy, observations: Columns, n_ticks: int) -> Rollout:
    """With the first two arguments, a Roller. The env keeps its own `observations`."""
    *bounding, env = layers(lanes.env)
    limit = None if lanes.limits[0] == NO_LIMIT else int(lanes.limits[0])
    static = policy.actor, policy.manner, limit, tuple(own.actions for own in bounding)
    memory, keys = policy.memory, policy.memory._next_keys(n_ticks)
    shown, state, ticks, inputs = env._scan(
        _rollout, static, policy.inputs, policy.initial_state, memory._recall(env.num_envs), keys
    )
    memory.set_state({"state": state})
    if not (is_valid := np.asarray(ticks.is_valid)).all():
        tick, lane = divmod(int(is_valid.argmin()), env.num_envs)
        if np.isfinite(np.asarray(ticks.rewards)[:tick]).all():  # or else the env failed first
            ended = np.logical_or(ticks.terminated, ticks.truncated)
            raise BadCell(INVALID_ACTION, tick, lane, ended)
    block = Block(*(ticks[:8] if lanes._on_device else columns.snapshot(ticks[:8])))
    if inputs is not None:
        cells = ticks.next_observations, ticks.next_state
        block = block._replace(
            final_infos_of=functools.partial(_final_infos, policy.actor, inputs, cells)
        )
    return Rollout(block, shown)


def _rollout(
    step: Callable[..., Tree],
    lanes: Tree,
    actor: Actor,
    manner: Manner,
    limit: int | None,
    bounds: Sequence[Callable[[Tree], Tree]],
    inputs: Tree,
    initial_state: Tree,
    state: Tree,
    keys: jax.Array,
) -> tuple[Tree, Tree]:
    @jax.jit  # so that it is traced once
    def tick(carry: Tree, key: jax.Array) -> tuple[Tree, _Tick]:
        lanes, state = carry
        choice = actor.act(inputs, lanes.observations, state, key, manner)
        bounded = functools.reduce(lambda actions, bound: bound(actions), bounds, choice.actions)
        after, (_, observations, *results, infos) = step(lanes, bounded, limit)
        ended = results[1] | results[2]
        state = jax.tree.map(
            lambda first, own: jnp.where(ended.reshape(-1, *[1] * first.ndim), first, own),
            initial_state,
            choice.state,
        )
        return (after, state), _Tick(
            lanes.observations, choice.actions, *results, observations, infos, choice.infos,
            choice.is_valid, choice.state if bootstraps else None,
        )  # fmt: skip

    bootstraps = bool(jax.eval_shape(actor.final_info, inputs, lanes.observations, state))
    # A reset may give an integer where a step gives a float, and a scan's carry cannot change.
    (stepped, _), _ = jax.eval_shape(tick, (lanes, state), keys[0])
    lanes = jax.tree.map(
        lambda own, like: own if own.dtype == like.dtype else own.astype(like.dtype), lanes, stepped
    )
    (lanes, state), ticks = jax.lax.scan(tick, (lanes, state), keys)
    # Copies, since the learner may donate its params before the batch's final infos are read.
    kept = jax.tree.map(jnp.copy, inputs) if bootstraps else None
    return lanes, (lanes.observations, state, ticks, kept)


def _final_infos(
    actor: Actor, inputs: Tree, cells: Tree, ticks: np.ndarray, lanes: np.ndarray
) -> InfoColumns:
    """Those of `[N]` cells, a tick's worth of rows at a time, so that each N compiles nothing."""
    n_lanes = jax.tree.leaves(cells)[0].shape[1]
    indices = np.resize(np.stack([ticks, lanes], 1), (-(-len(ticks) // n_lanes), n_lanes, 2))
    parts = [_final_infos_at(actor, inputs, cells, own) for own in indices]
    return jax.tree.map(lambda *own: np.concatenate(own)[: len(ticks)], *parts)


@functools.partial(jax.jit, static_argnums=0)
def _final_infos_at(actor: Actor, inputs: Tree, cells: Tree, indices: jax.Array) -> Tree:
    return actor.final_info(inputs, *jax.tree.map(lambda leaf: leaf[tuple(indices.T)], cells))
