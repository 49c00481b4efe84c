"""Recipes for learners that use a replay buffer, with the networks left out."""

import numpy as np

from trajkit import Collector, evaluate
from trajkit.envs import spec_of
from trajkit.io import Dataset
from trajkit.policies import RandomPolicy
from trajkit.replay import PrioritizedReplayBuffer, ReplayBuffer, ReplaySample

SPEC = spec_of("CartPole-v1")


def batches(seed, count):
    """Batches of fragments, with 64 steps from each of 8 lanes."""
    with Collector("CartPole-v1", RandomPolicy(SPEC), steps=512, seed=seed) as collector:
        yield from (collector.collect() for _ in range(count))


def test_sequences_for_a_world_model():
    """Train on sequences of one length that go on across episodes, as Dreamer does.

    Each starts from a stored recurrent state, and the states that the model computes are written
    back for next time. A recurrent TorchPolicy records `agent_infos["state"]` itself. The random
    policy here does not, so the first `update_agent_infos` creates that info.
    """
    buffer = ReplayBuffer(SPEC, 100_000, agent_infos=["state"], keep_prev=True, seed=0)
    for batch in batches(seed=0, count=10):
        buffer.add(batch)
        sample = buffer.sample_sequences(16, 64, cross_episodes=True)
        state = np.zeros((16, 4)) if sample.initial_state is None else sample.initial_state
        states = []
        for t in range(64):
            state = np.where(sample.is_first[:, t, None], 0, state)
            states.append(state)  # the state before step t, as a policy would record it
            inputs = sample.observations[:, t] + sample.prev_actions[:, t, None]
            state = np.tanh(state + inputs)  # your model
        # Train it to predict next_observations, rewards and ~terminals, where valids is True.
        buffer.update_agent_infos(sample.step_ids, {"state": np.stack(states, 1)})
    # A sequence is short only if it reaches its lane's newest step.
    assert sample.valids.mean() > 0.8
    assert sample.initial_state.any()


def test_filtered_demonstrations(tmp_path):
    """Fine-tune online from the best episodes of a dataset.

    Half of each minibatch is from each buffer, so online steps never overwrite offline ones. If the
    dataset is larger than memory, give its buffer a `directory`.
    """
    dataset = Dataset(tmp_path / "demonstrations.traj", "a")
    for batch in batches(seed=1, count=4):
        dataset.append(batch)
    episodes = dataset.episodes()
    good = episodes.select(episodes.returns > 20)

    offline = ReplayBuffer(SPEC, good.n_steps, n_step=3, seed=0)
    offline.add(good)
    online = PrioritizedReplayBuffer(SPEC, 100_000, n_step=3, seed=1)
    for batch in batches(seed=2, count=4):
        online.add(batch)
        sample = ReplaySample.concatenate(offline.sample(128), online.sample(128))
        values = next_values = np.full(256, 10.0)  # from your networks
        errors = np.abs(sample.rewards + sample.discounts * next_values - values)
        online.update_priorities(sample.indices[128:], errors[128:] + 1e-6)  # only the online half

    assert 0 < len(good) < len(episodes) and len(offline) == good.n_steps
    demonstrated = {row.tobytes() for k in range(len(good)) for row in good[k].observations}
    is_offline = [row.tobytes() in demonstrated for row in sample.observations]
    assert is_offline == [True] * 128 + [False] * 128


def test_action_chunks():
    """Learn to predict the next H actions, with a critic that values a whole chunk.

    A sequence stays within one episode, so mask the loss with `valids`. The critic's target is
    `rewards + discounts * value(next_observations)`.
    """
    offline = ReplayBuffer(SPEC, 10_000, n_step=3, seed=0)
    offline.add(evaluate(RandomPolicy(SPEC), "CartPole-v1", n_episodes=20, seed=0))

    horizon = 8
    sample = offline.sample_sequences(256, horizon)
    observations, chunks = sample.observations[:, 0], sample.actions  # [B, ...] and [B, H, ...]
    rows, last = np.arange(len(sample)), sample.valids.sum(1) - 1
    rewards = sample.rewards @ offline.discount ** np.arange(horizon)
    discounts = offline.discount**last * sample.discounts[rows, last]  # 0 after a termination
    next_observations = sample.next_observations[rows, last]

    assert observations.shape == next_observations.shape == (256, 4) and chunks.shape == (256, 8)
    position, _, angle, _ = np.abs(next_observations).T
    has_fallen = (position > 2.4) | (angle > np.radians(12))
    assert has_fallen.any() and has_fallen[last < horizon - 1].all()
    assert np.allclose(discounts, offline.discount**horizon * ~has_fallen)
    assert np.allclose(rewards, np.cumsum(offline.discount ** np.arange(horizon))[last])  # 1 a step
