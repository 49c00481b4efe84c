"""A small env and small policies in plain JAX, which compile quickly."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from tests.outside.jax_by_hand import SEED, assert_brax_lanes_match
from trajkit import Collector, EnvSpec, TrajectoryBatch
from trajkit._loop.blocks import block_of
from trajkit.envs import from_brax, from_jax
from trajkit.jax import JaxPolicy
from trajkit.testing import assert_batches_equal

SEEN = Box(-np.inf, np.inf, (3,))
PUSH, CHOICE = Box(-1, 1, (2,)), Discrete(2)


class Walk:
    """It shows a position and the time, and ends by chance. Its first state has an integer."""

    def __init__(self, ending=0.2):
        self.ending, self.pay = ending, 1.0

    def reset(self, key):
        position = jax.random.normal(key, (2,))
        return {"position": position, "time": 0}, jnp.append(position, 0)

    def step(self, key, state, action):
        position, time = state["position"] + 0.1 * action, state["time"] + 1.0
        chance = jax.random.uniform(key, (2,))
        info = {"success": position[0] > 0, "nested": {"time": time}}
        seen, reward = jnp.append(position, time), self.pay * (1 + position[0])
        flags = chance[0] < self.ending, chance[1] < self.ending / 4
        return {"position": position, "time": time}, seen, reward, *flags, info

    def double_pay(self):
        self.pay *= 2


def lanes_of(walk, actions=CHOICE, n_lanes=4, limit=6):
    return from_jax(walk.reset, walk.step, EnvSpec(SEEN, actions, limit), n_lanes)


def stepped(env):
    """With a `step` of the user's own, which no compiled rollout may skip."""
    env.unwrapped.step = env.unwrapped.step
    return env


def seeded(env):
    """With the keys that `assert_lanes_match` expects, and no wrapper."""
    reset = env.reset
    env.reset = lambda seed=None, options=None: reset(seed=SEED, options=options)
    return env


def assert_brax_compiles(env, limit):
    """A Flax Gaussian's compiled rollouts are the env's own steps. Returns them."""
    import flax.linen as nn

    layer, lanes = nn.Dense(env.action_size), seeded(from_brax(env, 3, limit))
    pushes = np.array([[0], [1], [-0.7]])
    params = layer.init(jax.random.key(0), lanes.single_observation_space.sample())
    policy = JaxPolicy(
        lambda params, seen: {"mean": layer.apply(params, seen) / 9 + pushes, "log_std": -3.0},
        params,
        lanes,
    )
    with Collector(lanes, policy, steps=24, seed=0) as collector:
        batches = [collector.collect() for _ in range(2)]
    assert all(block_of(batch) is not None for batch in batches)
    batch = TrajectoryBatch.concatenate(*batches)
    assert_brax_lanes_match(batch, env, limit, tolerance=1e-3)
    return batch


def new_params(seed=0):
    rng = np.random.default_rng(seed)
    return {"w": jnp.asarray(rng.normal(size=(3, 2)), "float32"), "b": jnp.full(2, -0.5)}


def categorical(params, seen):
    return {"logits": seen @ params["w"] + params["b"], "value": seen.sum(1, keepdims=True)}


def gaussian(params, seen):
    return {"mean": jnp.tanh(seen @ params["w"]), "log_std": params["b"]}


def squashed(params, seen, key):
    mean = seen @ params["w"]
    return {"action": jnp.tanh(mean + jax.random.normal(key, mean.shape)), "mode": jnp.tanh(mean)}


def recurrent(params, seen, state):
    """Its state is the steps so far, and the sum of what it has seen."""
    count, total = state[0] + 1, state[1] + seen
    return {"logits": total @ params["w"], "value": count + seen[:, 0], "state": (count, total)}


def policy_of(apply, **options):
    if apply is recurrent:
        options["initial_state"] = 0, np.zeros(3)
    return JaxPolicy(apply, new_params(), space_of(apply), **options)


def space_of(apply):
    return PUSH if apply in (gaussian, squashed) else CHOICE


def assert_alike(batch, other):
    assert_batches_equal(batch, other, rtol=1e-4, atol=1e-4)
    np.testing.assert_equal(dict(batch.provenance), dict(other.provenance))


@contextlib.contextmanager
def compilations():
    """Gives a list, with an entry for each time that XLA compiles."""
    found, is_open = [], [True]

    def note(event, seconds, **details):
        if is_open and event.endswith("backend_compile_duration"):
            found.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield found
    finally:
        is_open.clear()
