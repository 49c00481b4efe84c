"""MiniGrid's missions are text, which changes from one episode to the next."""

import gymnasium
import pytest

from trajkit import Collector
from trajkit.policies import RandomPolicy
from trajkit.sampler import CentralSampler

pytestmark = pytest.mark.outside


def test_a_final_observation_has_its_own_episode_s_mission():
    pytest.importorskip("minigrid")

    def make():
        return gymnasium.make("minigrid:MiniGrid-Fetch-5x5-N2-v0", max_steps=5)

    options = {"steps": 200, "n_envs": 2, "seed": 0, "sampler_class": CentralSampler}
    with Collector(make, RandomPolicy(make()), **options) as collector:
        batch = collector.collect()
    missions = batch.observations["mission"][batch.lengths.cumsum() - 1]
    assert len(set(missions)) > 1
    assert batch.last_observations["mission"].tolist() == missions.tolist()
