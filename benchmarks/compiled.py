"""A Collector with a JaxPolicy on gymnax, as a share of the speed of a hand-written `lax.scan`.

It needs gymnax, Flax and Optax, and runs on JAX's default device.
"""

import statistics
import tempfile
from typing import NamedTuple

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp

from benchmarks._timing import arguments, interleave, ratio, report
from examples import ppo_jax
from trajkit import Collector, StepType
from trajkit.envs import from_gymnax
from trajkit.jax import JaxPolicy, to_jax
from trajkit.performance import log_performance, log_to

ROWS = (  # env, lanes, ticks, target
    ("CartPole-v1", 16, 128, 0.65),
    ("CartPole-v1", 256, 128, 0.75),
    ("CartPole-v1", 4096, 32, 0.75),
    ("Breakout-MinAtar", 64, 128, 0.60),
)
STEPS_IN_A_ROUND = 50_000  # at least, so that a round outlasts the timer's noise


class Network(nn.Module):
    n_actions: int

    @nn.compact
    def __call__(self, observations):
        layers = [nn.Dense(64), nn.tanh, nn.Dense(64), nn.tanh, nn.Dense(self.n_actions)]
        return {"logits": nn.Sequential(layers)(observations.reshape(len(observations), -1))}


class Steps(NamedTuple):
    """What the hand-written scan records, under the names that the example's update reads."""

    observations: jax.Array
    actions: jax.Array
    rewards: jax.Array
    dones: jax.Array
    agent_infos: dict
    next_observations: jax.Array | None = None
    step_types: jax.Array | None = None


def by_hand(name, apply, n_lanes, n_ticks, for_update=False):
    """A function from params to the next rollout, over gymnax's own `step`."""
    env, env_params = gymnax.make(name)

    @jax.jit
    def rollout(params, carry):
        def tick(carry, _):
            key, state, observations = carry
            key, action_key, step_key = jax.random.split(key, 3)
            outputs = apply(params, observations)
            log_probs = jax.nn.log_softmax(outputs.pop("logits"))
            actions = jax.random.categorical(action_key, log_probs)
            outputs["log_prob"] = jnp.take_along_axis(log_probs, actions[:, None], 1)[:, 0]
            after, state, rewards, dones, *_ = jax.vmap(env.step, (0, 0, 0, None))(
                jax.random.split(step_key, n_lanes), state, actions, env_params
            )
            steps = Steps(observations, actions, rewards, dones, outputs)
            if for_update:
                step_types = jnp.where(dones, int(StepType.TERMINAL), int(StepType.MID))
                steps = steps._replace(next_observations=after, step_types=step_types)
            return (key, state, after), steps

        return jax.lax.scan(tick, carry, None, n_ticks)

    keys = jax.random.split(jax.random.key(0), n_lanes)
    observations, state = jax.vmap(env.reset, (0, None))(keys, env_params)
    carry = keys[0], jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), state), observations

    def run(params):
        nonlocal carry
        carry, steps = rollout(params, carry)
        return steps

    return run


def compare(row, target, work, n_steps, options):
    """`work` has a function for the scan and one for trajkit. Each takes `n_steps` steps."""
    n_calls = 1 if options.small else max(1, STEPS_IN_A_ROUND // n_steps)

    def timed(function):
        def run():
            for _ in range(n_calls):
                jax.block_until_ready(function())
            return n_calls * n_steps

        return run

    seconds = interleave({name: timed(each) for name, each in work.items()}, options.repeats)
    rates = ", ".join(f"{n} {1e-6 / statistics.median(own):.2f}" for n, own in seconds.items())
    report(
        f"{row} / the scan",
        ratio(seconds["scan"], seconds["trajkit"]),
        at_least=None if options.small else target,
        note=f"million steps/s on {jax.default_backend()}: {rates}",
    )


def sampling(name, n_lanes, n_ticks, target, options):
    """With new params before each batch."""
    env = from_gymnax(*gymnax.make(name), n_lanes)
    network = Network(int(env.single_action_space.n))
    params = network.init(jax.random.key(0), env.single_observation_space.sample()[None])
    policy, scan = (
        JaxPolicy(network.apply, params, env),
        by_hand(name, network.apply, n_lanes, n_ticks),
    )
    renewed = jax.jit(lambda params: jax.tree.map(jnp.copy, params))
    with Collector(env, policy, steps=n_lanes * n_ticks, seed=0) as collector:

        def ours():
            policy.params = renewed(params)
            return collector.collect().rewards

        work = {"scan": lambda: scan(renewed(params)), "trajkit": ours}
        compare(f"{name}, {n_lanes} x {n_ticks}", target, work, n_lanes * n_ticks, options)


def training(n_lanes, n_ticks, options):
    """The example's loop, logs included, and its update fed by the scan."""
    env, key = from_gymnax(*gymnax.make("CartPole-v1"), n_lanes), jax.random.key(0)
    policy = ppo_jax.make_policy(env, key)
    update, scan = (
        ppo_jax.make_update(policy),
        by_hand("CartPole-v1", policy.apply, n_lanes, n_ticks, True),
    )
    learners = dict.fromkeys(
        ["scan", "trajkit"], (policy.params, ppo_jax.OPTIMIZER.init(policy.params))
    )

    def theirs():
        learners["scan"] = update(*learners["scan"], scan(learners["scan"][0]), key)
        return learners["scan"]

    def ours():
        policy.params = learners["trajkit"][0]
        batch = collector.collect()
        log_performance(collector.total_env_steps, batch, ppo_jax.DISCOUNT)
        write_row()
        learners["trajkit"] = update(*learners["trajkit"], to_jax(batch.to_time_major()), key)
        return learners["trajkit"]

    with (
        Collector(env, policy, steps=n_lanes * n_ticks, seed=0) as collector,
        tempfile.TemporaryDirectory() as directory,
        log_to(directory, console=False) as write_row,
    ):
        work = {"scan": theirs, "trajkit": ours}
        compare(f"ppo_jax.py, {n_lanes} x {n_ticks}", 0.8, work, n_lanes * n_ticks, options)


def main(argv=None):
    parser = arguments(__doc__)
    parser.add_argument("--small", action="store_true", help="a quick run, with no targets")
    parser.add_argument(
        "--only", default="", help='rows whose name has this, as in "16 x" or "ppo"'
    )
    options = parser.parse_args(argv)
    for name, n_lanes, n_ticks, target in ROWS[::3] if options.small else ROWS:
        if options.only in f"{name}, {n_lanes} x {n_ticks}":
            sizes = (4, 8) if options.small else (n_lanes * options.scale, n_ticks)
            sampling(name, *sizes, target, options)
    if options.only in "ppo_jax.py":
        sizes = (4, 8) if options.small else (64 * options.scale, ppo_jax.FRAGMENT_LENGTH)
        training(*sizes, options)


if __name__ == "__main__":
    main()
