"""The lanes in agents' provenance."""

import numpy as np

from tests.envs.everywhere import open_sampler
from tests.pickles_0_1.parts import Game
from trajkit.replay import ReplayBuffer
from trajkit.sampler import MultiAgentWorker


def test_an_agent_in_no_team_has_the_lane_of_its_whole_game():
    class Apart(Game):
        def _each(self, value):
            is_observation = isinstance(value, np.ndarray)
            return {"ann": value, "bob": value + 5 if is_observation else value}

    with open_sampler(Apart, worker_class=MultiAgentWorker, worker_args={"n_envs": 2}) as sampler:
        first, second = (sampler.obtain_exact_trajectories(2, None) for _ in range(2))
    assert [batch.provenance["lane"].tolist() for batch in first.values()] == [[0, 1], [0, 1]]

    # Though they share a lane, Bob's episode does not follow Ann's. Her own does.
    buffer = ReplayBuffer(first["ann"].env_spec, 99, seed=0)
    for batch in (first["ann"], second["bob"], second["ann"]):
        buffer.add(batch)
    runs = buffer.sample_sequences(200, 2, cross_episodes=True)
    pairs = {tuple(run) for run in runs.observations[runs.valids.all(1), :, 0].tolist()}
    assert pairs == {(0, 1), (1, 2), (2, 0), (5, 6), (6, 7)}
