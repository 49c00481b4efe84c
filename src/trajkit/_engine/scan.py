"""A rollout as one compiled `lax.scan`. Importing this module imports JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trajkit._loop.blocks import BadCell, Block, Rollout
from trajkit.data._shared import Columns, InfoColumns, columns
from trajkit.envs._shared import NO_LIMIT, VectorLanes, layers
from trajkit.policies._shared import INVALID_ACTION, Actor, Manner, PurePolicy, Tree


class _Actor(NamedTuple):
    """What a compilation knows of a policy. Its inputs are the actor's, and the filters'."""

    actor: Actor
    manner: Manner
    filters: tuple[Callable[[Tree, Tree], Tree], ...]

    def act(self, inputs: Tree, observations: Tree, state: Tree, noise: Tree) -> Tree:
        seen = self._filtered(inputs, observations)
        return self.actor.act(inputs[0], seen, state, noise, self.manner)

    def final_info(self, inputs: Tree, observations: Tree, state: Tree) -> Tree:
        return self.actor.final_info(inputs[0], self._filtered(inputs, observations), state)

    def _filtered(self, inputs: Tree, observations: Tree) -> Tree:
        for function, own in zip(self.filters, inputs[1]):
            observations = function(own, observations)
        return observations


def roll(lanes: VectorLanes, policy: PurePolicy, observations: Columns, n_ticks: int) -> Rollout:
    """With the first two arguments, a Roller. The env keeps its own `observations`."""
    *bounding, env = layers(lanes.env)
    actor, memory = _Actor(policy.actor, policy.manner, policy.filters), policy.memory
    limit = None if lanes.limits[0] == NO_LIMIT else int(lanes.limits[0])
    cells, shown, state, is_valid, for_finals = env._scan(
        _rollout,
        (actor, limit, tuple(own.actions for own in bounding)),
        (policy.inputs, policy.filter_inputs),
        policy.initial_state,
        memory._recall(env.num_envs),
        memory._next_keys(n_ticks),
    )
    memory.set_state({"state": state})
    block = Block(*(cells if lanes._on_device else columns.snapshot(cells)))
    block = block._replace(actions=cells[1])  # the assembly fetches them, and widens them
    if for_finals is not None:
        block = block._replace(final_infos_of=functools.partial(_final_infos, actor, *for_finals))
    if not (is_valid := np.asarray(is_valid)).all():
        tick, lane = divmod(int(is_valid.argmin()), env.num_envs)
        if np.isfinite(np.asarray(block.rewards)[:tick]).all():  # or else the env failed first
            ended = np.logical_or(block.terminated, block.truncated)
            raise BadCell(INVALID_ACTION, tick, lane, ended)
    return Rollout(block, shown)


def _rollout(
    step: Callable[..., Tree],
    lanes: Tree,
    actor: _Actor,
    limit: int | None,
    bounds: Sequence[Callable[[Tree], Tree]],
    inputs: Tree,
    initial_state: Tree,
    state: Tree,
    keys: jax.Array,
) -> tuple[Tree, Tree]:
    @jax.jit  # so that it is traced once
    def tick(carry: Tree, noise: Tree) -> Tree:
        lanes, state = carry
        actions, outputs, next_state = actor.act(inputs, lanes.observations, state, noise)
        bounded = functools.reduce(lambda actions, bound: bound(actions), bounds, actions)
        after, (_, observations, rewards, *flags, infos) = step(lanes, bounded, limit)
        ended = flags[0] | flags[1]
        state = jax.tree.map(
            lambda first, own: jnp.where(ended.reshape(-1, *[1] * first.ndim), first, own),
            initial_state,
            next_state,
        )
        cells = lanes.observations, actions, rewards, *flags, observations, infos
        return (after, state), (cells, outputs, next_state)

    noise = jax.vmap(functools.partial(actor.actor.draw, n_lanes=len(lanes.keys)))(keys)
    # A reset may give an integer where a step gives a float, but a scan's carry cannot change.
    (stepped, _), _ = jax.eval_shape(tick, (lanes, state), jax.tree.map(lambda own: own[0], noise))
    lanes = jax.tree.map(
        lambda own, like: own.astype(like.dtype) if own.dtype != like.dtype else own, lanes, stepped
    )
    (lanes, state), (cells, outputs, next_states) = jax.lax.scan(
        tick, (lanes, state), noise, len(keys)
    )
    agent_infos, is_valid = jax.vmap(actor.actor.describe)(cells[1], outputs)
    for_finals = None
    # It is traced now, so that whatever `apply` closes over is as the scan has it.
    finals, indices = (cells[5], next_states), jnp.zeros((len(lanes.keys), 2), int)
    if _final_infos_at.eval_shape(actor, inputs, finals, indices):
        # Copies, since the learner may donate its params before the final infos are read.
        for_finals = jax.tree.map(jnp.copy, inputs), finals
    return lanes, ((*cells, agent_infos), lanes.observations, state, is_valid, for_finals)


def _final_infos(
    actor: _Actor, inputs: Tree, cells: Tree, ticks: np.ndarray, lanes: np.ndarray
) -> InfoColumns:
    """Those of `[N]` cells, a tick's worth of rows at a time, so that each N compiles nothing."""
    n_lanes = jax.tree.leaves(cells)[0].shape[1]
    indices = np.resize(np.stack([ticks, lanes], 1), (-(-len(ticks) // n_lanes), n_lanes, 2))
    parts = [_final_infos_at(actor, inputs, cells, own) for own in indices]
    return jax.tree.map(lambda *own: np.concatenate(own)[: len(ticks)], *parts)


@functools.partial(jax.jit, static_argnums=0)
def _final_infos_at(actor: _Actor, inputs: Tree, cells: Tree, indices: jax.Array) -> Tree:
    return actor.final_info(inputs, *jax.tree.map(lambda leaf: leaf[tuple(indices.T)], cells))
