"""PPO in JAX on gymnax's CartPole-v1. Each rollout is one compiled scan, and so is each update.

pip install gymnax flax optax
python examples/ppo_jax.py --seed 1
trajkit plot runs/ppo-jax-1
"""

import argparse
import math

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax

from trajkit import Collector, log_performance
from trajkit.envs import from_gymnax
from trajkit.jax import JaxPolicy, gae, to_jax
from trajkit.performance import log_to

FRAGMENT_LENGTH = 128
DISCOUNT, GAE_LAMBDA = 0.99, 0.95
EPOCHS, N_MINIBATCHES, LEARNING_RATE = 4, 4, 3e-3
CLIP, VALUE_WEIGHT, MAX_GRADIENT = 0.2, 0.5, 0.5
OPTIMIZER = optax.chain(optax.clip_by_global_norm(MAX_GRADIENT), optax.adam(LEARNING_RATE))


class ActorCritic(nn.Module):
    n_actions: int

    @nn.compact
    def __call__(self, observations):
        def mlp(size):
            layers = [nn.Dense(64), nn.tanh, nn.Dense(64), nn.tanh, nn.Dense(size)]
            return nn.Sequential(layers)(observations.reshape(len(observations), -1))

        # Values are at most 1 / (1 - DISCOUNT) rewards, so the critic's outputs stay near 1.
        return {"logits": mlp(self.n_actions), "value": mlp(1)[:, 0] / (1 - DISCOUNT)}


def make_update(policy):
    def loss(params, observations, actions, old_log_probs, gains, returns):
        outputs = policy.apply(params, observations)
        ratios = jnp.exp(policy.distribution(outputs).log_prob(actions) - old_log_probs)
        objective = jnp.minimum(ratios * gains, ratios.clip(1 - CLIP, 1 + CLIP) * gains)
        errors = (outputs["value"] - returns) * (1 - DISCOUNT)
        return VALUE_WEIGHT * jnp.mean(errors**2) - objective.mean()

    @jax.jit
    def update(params, optimizer_state, data, key):
        """`data` has `[T, lanes, ...]` columns."""
        # The next observations are the true ones, so timeouts bootstrap.
        next_values = jax.vmap(policy.apply, (None, 0))(params, data.next_observations)["value"]
        advantages, returns = gae(
            data.rewards,
            data.agent_infos["value"],
            next_values,
            data.step_types,
            DISCOUNT,
            GAE_LAMBDA,
        )
        gains = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        columns = data.observations, data.actions, data.agent_infos["log_prob"], gains, returns
        flat = [column.reshape(gains.size, *column.shape[2:]) for column in columns]

        def step(carry, rows):
            params, optimizer_state = carry
            gradients = jax.grad(loss)(params, *(column[rows] for column in flat))
            changes, optimizer_state = OPTIMIZER.update(gradients, optimizer_state)
            return (optax.apply_updates(params, changes), optimizer_state), None

        orders = jax.vmap(jax.random.permutation, (0, None))(
            jax.random.split(key, EPOCHS), gains.size
        )
        minibatches = orders.reshape(EPOCHS * N_MINIBATCHES, -1)
        return jax.lax.scan(step, (params, optimizer_state), minibatches)[0]

    return update


def make_policy(env, key):
    network = ActorCritic(int(env.single_action_space.n))
    params = network.init(key, env.single_observation_space.sample()[None])
    return JaxPolicy(network.apply, params, env)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--env", default="CartPole-v1", help="of gymnax, with Discrete actions")
    parser.add_argument("--lanes", type=int, default=64)
    parser.add_argument("--steps", type=int, default=1_000_000, help="stop after so many env steps")
    parser.add_argument("--target", type=float, default=475, help="or at this mean return")
    parser.add_argument("--log-dir", help="by default, runs/ppo-jax-SEED")
    parser.add_argument("--quiet", action="store_true", help="write the CSV and print no tables")
    args = parser.parse_args(argv)

    env = from_gymnax(*gymnax.make(args.env), n_envs=args.lanes)
    first_key, key = jax.random.split(jax.random.key(args.seed))
    policy = make_policy(env, first_key)
    update, optimizer_state = make_update(policy), OPTIMIZER.init(policy.params)
    steps = args.lanes * FRAGMENT_LENGTH
    returns, score = [], np.nan

    with (
        Collector(env, policy, steps=steps, seed=args.seed) as collector,
        log_to(args.log_dir or f"runs/ppo-jax-{args.seed}", console=not args.quiet) as write_row,
    ):
        for itr in range(math.ceil(args.steps / steps)):
            batch = collector.collect()
            returns = (returns + log_performance(itr, batch, DISCOUNT, prefix="Train"))[-100:]
            score = np.mean(returns) if returns else np.nan
            write_row(TotalEnvSteps=collector.total_env_steps, RecentReturn=score)
            if score >= args.target:
                break
            policy.params, optimizer_state = update(
                policy.params,
                optimizer_state,
                to_jax(batch.to_time_major()),
                jax.random.fold_in(key, itr),
            )
        print(f"Last {len(returns)} episodes: {score:.1f}, after {collector.total_env_steps} steps")
    return policy


if __name__ == "__main__":
    main()
