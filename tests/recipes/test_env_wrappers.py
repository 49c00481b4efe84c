"""Recipes that change when episodes end."""

import gymnasium
import numpy as np
import pytest

from trajkit import Collector, log_performance
from trajkit.performance import log_to, read_log
from trajkit.policies import RandomPolicy


class EndAtLostLife(gymnasium.Wrapper):
    paused = None

    def reset(self, *, seed=None, options=None):
        start, self.paused = self.paused, None
        if start is None or seed is not None:
            start = self.env.reset(seed=seed, options=options)
        self.lives = start[1]["lives"]
        return start

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if info["lives"] < self.lives and not (terminated or truncated):
            self.paused, terminated = (observation, info), True
        return observation, reward, terminated, truncated, info


@pytest.mark.slow
def test_atari_lives_as_episodes(tmp_path):
    """End an episode at each lost life, and go on with the same game at the next reset.

    Returns, replay buffers and recurrent states then all treat a life as an episode.
    RecordEpisodeStatistics goes inside the wrapper, where it still sees whole games, so the log's
    AverageScore is the score of a whole game.
    """
    pytest.importorskip("ale_py")

    def breakout():
        env = gymnasium.make("ale_py:ALE/Breakout-v5", obs_type="ram")
        return EndAtLostLife(gymnasium.wrappers.RecordEpisodeStatistics(env))

    policy = RandomPolicy(gymnasium.spaces.Discrete(4))
    with Collector(breakout, policy, steps=600, n_envs=1, seed=0) as collector:
        batch = collector.collect()
    with log_to(tmp_path, console=False) as write_row:
        log_performance(0, batch, 0.99)
        write_row()

    game_overs = np.flatnonzero(batch.env_infos["_episode"])  # the steps with the info "episode"
    games = np.split(np.arange(batch.n_steps), game_overs + 1)[:-1]
    assert len(games) > 1 and all(batch.terminals[rows].sum() == 5 for rows in games)  # five lives
    scores = [batch.rewards[rows].sum() for rows in games]
    assert read_log(tmp_path)["Evaluation/AverageScore"] == np.mean(scores) > 0


class EndByModel(gymnasium.vector.VectorWrapper):
    def __init__(self, env, model):
        super().__init__(env)
        self.model = model

    def step(self, actions):
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        return observations, rewards, terminated | self.model(observations), truncated, infos


def test_termination_by_a_model(cartpole):
    """Let a learned model, such as a safety classifier, end episodes.

    A vector env's wrapper sees all lanes at once, so the model runs once in each tick. With
    autoreset disabled, the sampler resets the lanes that the wrapper ends, and records their true
    final observations.
    """
    sizes = []

    def is_unsafe(observations):  # in place of a classifier
        sizes.append(len(observations))
        return np.abs(observations[:, 2]) > 0.1

    disabled = {"autoreset_mode": gymnasium.vector.AutoresetMode.DISABLED}
    envs = gymnasium.make_vec("CartPole-v1", 8, vectorization_mode="sync", vector_kwargs=disabled)
    envs = EndByModel(envs, is_unsafe)
    with Collector(envs, RandomPolicy(cartpole), steps=400, seed=0) as collector:
        batch = collector.collect()

    assert sizes == [8] * 50  # one call in each tick
    assert batch.terminals.any() and (batch.terminals == is_unsafe(batch.next_observations)).all()
    assert not is_unsafe(batch.observations).any()
