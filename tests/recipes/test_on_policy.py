"""Recipes for learners that train on each batch as it comes."""

import numpy as np
import pytest
import torch

from tests.recipes.networks import ActorCritic
from trajkit import Collector, log_performance
from trajkit.performance import log_to, read_log
from trajkit.returns import gae, vtrace
from trajkit.sampler import FragmentWorker, LocalSampler, MultiprocessingSampler, WorkerFactory
from trajkit.torch import TorchPolicy, to_torch


def test_time_major_arrays(cartpole):
    """Get the `[T, lanes]` arrays that many PPO implementations work on.

    `to_time_major` arranges any columns of your own in the same way. Here that is the value of each
    step's next observation, which is all that you need to bootstrap, both at a timeout and at the
    end of the batch.
    """
    policy = TorchPolicy(ActorCritic(), cartpole)
    with Collector(cartpole, policy, steps=80, n_envs=4, seed=0) as collector:
        earlier = collector.collect().to_time_major()
        batch = collector.collect()

    next_values = np.roll(batch.agent_infos["value"], -1)
    next_values[batch.lengths.cumsum() - 1] = batch.last_agent_infos["value"]
    view = batch.to_time_major(next_values=next_values * ~batch.terminals)
    bootstrap_values = view.next_values[-1]  # [lanes]

    assert view.observations.shape == (20, 4, 4) and view.valids.all()
    expected = policy.module(to_torch(view.next_observations[-1]))["value"].detach().numpy()
    assert np.allclose(bootstrap_values, expected * ~view.terminals[-1], atol=1e-5)

    # Previous actions and rewards continue across batches, and are zero at an episode's start.
    is_open = ~(earlier.terminals | earlier.timeouts)[-1]
    assert (view.prev_actions[0] == earlier.actions[-1] * is_open).all()
    assert (view.prev_rewards[1:] == view.rewards[:-1] * ~view.terminals[:-1]).all()

    # For a network that must never reset in mid-sequence, as with rlpyt's wait-reset collectors,
    # remove the provenance. Each trajectory then gets its own index on the second axis.
    padded = batch.replace(provenance=None).to_time_major()
    assert padded.valids.sum(0).tolist() == batch.lengths.tolist()


def test_intrinsic_rewards(cartpole, tmp_path):
    """Add an exploration bonus from random network distillation (RND).

    The critic has a head for the env's rewards and one for the bonus, each with its own discount.
    With `episodic=False`, the bonus's return goes on past the end of an episode. The batch keeps
    the env's rewards, so the log is not affected.

    With `extrinsic_weight=0`, nothing learns from the env's rewards. A policy with
    `prev_reward=True` would still get them as an input: to hide that too, wrap it in a
    PolicyWrapper whose `observe` passes on zeros.
    """
    policy = TorchPolicy(ActorCritic(n_values=2), cartpole)
    target, predictor = torch.nn.Linear(4, 8), torch.nn.Linear(4, 8)

    def learning_targets(batch, extrinsic_weight):
        """Advantages `[S]`, and returns `[S, 2]` for the two heads."""
        seen = to_torch(batch.next_observations)
        bonus = (predictor(seen) - target(seen)).square().mean(1).detach().numpy()
        values, last = batch.agent_infos["value"], batch.last_agent_infos["value"]
        rewards = extrinsic_weight * batch.rewards
        extrinsic = gae(batch, values[:, 0], last[:, 0], 0.999, 0.95, rewards=rewards)
        intrinsic = gae(batch, values[:, 1], last[:, 1], 0.99, 0.95, rewards=bonus, episodic=False)
        return extrinsic[0] + intrinsic[0], np.column_stack([extrinsic[1], intrinsic[1]])

    with Collector(cartpole, policy, steps=200, whole_episodes=True, seed=0) as collector:
        batch = collector.collect()
    advantages, returns = learning_targets(batch, extrinsic_weight=0)
    with log_to(tmp_path, console=False) as write_row:
        log_performance(0, batch, discount=0.99)
        write_row()

    assert returns.shape == (batch.n_steps, 2)
    # Larger env rewards change the advantages only if their weight is not 0.
    larger = batch.replace(rewards=100 * batch.rewards)
    assert (learning_targets(larger, 0)[0] == advantages).all()
    assert (learning_targets(larger, 1)[0] > advantages).all()
    assert read_log(tmp_path)["Evaluation/AverageReturn"] == batch.lengths.mean()  # 1 a step


@pytest.mark.slow
def test_sampling_while_learning(cartpole):
    """Sample the next batch while the learner trains on this one, as in IMPALA.

    `request` copies the parameters and returns a future at once. Every batch after the first is
    then one update behind the learner. V-trace corrects for that, from the log-probabilities that
    the workers recorded.
    """
    policy = TorchPolicy(ActorCritic(), cartpole)
    optimizer, lags, gaps = torch.optim.Adam(policy.module.parameters(), 0.01), [], []

    arguments = {"n_envs": 8, "timesteps_per_call": 16}
    factory = WorkerFactory(seed=0, n_workers=1, worker_class=FragmentWorker, worker_args=arguments)
    with MultiprocessingSampler(factory, policy, "CartPole-v1") as sampler:
        pending = sampler.request(128, None)
        for n_updates in range(4):
            batch = pending.result()
            pending = sampler.request(128, policy.get_param_values() if n_updates else None)

            data = to_torch(batch, dtype=torch.float32)
            outputs = policy.module(data.observations)
            last_values = policy.module(data.last_observations)["value"]
            log_probs = policy.distribution(outputs).log_prob(data.actions)
            log_ratios = log_probs.detach() - data.agent_infos["log_prob"]
            advantages, returns = vtrace(batch, outputs["value"], last_values, 0.99, log_ratios)
            optimizer.zero_grad()
            (-log_probs * advantages + (outputs["value"] - returns).square()).mean().backward()
            optimizer.step()

            # policy_version counts the agent updates that the sampler had been sent.
            lags.append(n_updates - batch.provenance["policy_version"].max())
            gaps.append(log_ratios.abs().max().item())

    assert lags == [0, 1, 1, 1]
    assert gaps[0] < 1e-5 and min(gaps[1:]) > 1e-3


class Linear:
    weights = np.zeros(4)

    def get_actions(self, observations):
        return (observations @ self.weights > 0).astype(int), {}

    def set_param_values(self, weights):
        self.weights = weights


def test_evolution_strategies(cartpole):
    """Evaluate many sets of parameters at once.

    A list as `agent_update` gives each worker its own, and `obtain_exact_trajectories` returns the
    episodes in the order of the workers. MultiprocessingSampler gives the same batches, in
    parallel.
    """
    rng, centre, progress = np.random.default_rng(0), np.zeros(4), []
    factory = WorkerFactory(seed=0, n_workers=8, max_episode_length=100)
    with LocalSampler(factory, Linear(), cartpole) as sampler:
        for _ in range(6):
            noise = rng.normal(size=(4, 4))
            noise = np.concatenate([noise, -noise])
            candidates = centre + 0.3 * noise
            batch = sampler.obtain_exact_trajectories(2, list(candidates))  # 2 for each worker
            fitness = batch.to_padded().rewards.sum(1).reshape(8, 2).mean(1)
            centre = centre + 0.5 * (fitness - fitness.mean()) @ noise / (8 * fitness.std() + 1e-8)
            progress.append(fitness.mean())

    for episode, weights in zip(batch, candidates.repeat(2, axis=0)):
        assert (episode.actions == (episode.observations @ weights > 0)).all()
    assert progress[-1] > 2 * progress[0]
