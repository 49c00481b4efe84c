"""mpe2's games, against their own actions played again."""

import numpy as np
import pytest

from tests.envs.everywhere import open_sampler
from tests.outside.checks import assert_episode_is, assert_survives_log_file_and_replay
from trajkit.sampler import MultiAgentWorker

pytestmark = pytest.mark.outside


@pytest.mark.parametrize("form", ["parallel_env", "env"])
def test_from_sampling_to_replay(form, tmp_path):
    spread, seeds = pytest.importorskip("mpe2.simple_spread_v4"), []

    def make():
        game = getattr(spread, form)(max_cycles=10)
        reset = game.reset
        game.reset = lambda seed=None, options=None: seeds.append(seed) or reset(seed=seed)
        return game

    def policy(observations):
        return np.random.randint(5, size=len(observations))

    with open_sampler(make, policy=policy, worker_class=MultiAgentWorker) as sampler:
        batches = sampler.obtain_exact_trajectories(3, None)
    game = spread.parallel_env(max_cycles=10)
    assert list(batches) == game.possible_agents

    for number, seed in enumerate(seeds[-3:]):
        episodes = {agent: batch.split()[number] for agent, batch in batches.items()}
        first = game.reset(seed=seed)[0]
        ticks = [
            game.step({agent: episode.actions[time] for agent, episode in episodes.items()})[:4]
            for time in range(10)
        ]
        for agent, episode in episodes.items():
            steps = [[part[agent] for part in tick] for tick in ticks]
            assert_episode_is(episode, first[agent], steps)
    for agent, batch in batches.items():
        (tmp_path / agent).mkdir()
        assert_survives_log_file_and_replay(batch, tmp_path / agent)
