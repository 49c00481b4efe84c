"""The manual's recipes do what they say, with the manual's own code."""

import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from tests.sampler.steering.test_new_workers import unpickled
from trajkit import Collector, TrajectoryBatch

pytestmark = pytest.mark.slow
DOCS = Path(__file__).parents[3] / "docs"


def run(page, *headings):
    """The variables that the code under these headings leaves."""
    pytest.importorskip("torch")
    variables = {"__name__": "__main__"}
    for heading in headings:
        section = (DOCS / page).read_text().split(f"# {heading}\n")[1].split("\n## ")[0]
        for code in re.findall(r"```python\n(.*?)```", section, re.S):
            exec(code, variables)
    return variables


def test_level_replay_scores_whole_episodes_of_the_right_levels():
    recipe = run("recipes.md", "Setup", "Level replay")
    played = np.flatnonzero(recipe["priorities"] != 1)
    lengths = 100 / recipe["priorities"][played]
    assert len(played) > 4 and lengths.max() > 10 and np.allclose(lengths, lengths.round())


def test_the_curriculum_learns_the_whole_corridor(performance_log):
    recipe = run("recipes.md", "Setup", "A curriculum")
    assert np.allclose(recipe["q"][1:, 0], 0.9 ** np.arange(5))


def test_the_merged_statistics_are_those_of_all_that_the_lanes_saw():
    recipe = run("recipes.md", "Setup", "Evaluating with running statistics")
    seen = []

    class Noting(gymnasium.ObservationWrapper):
        def observation(self, observation):
            seen.append(observation)
            return observation

    def make():
        return gymnasium.wrappers.NormalizeObservation(Noting(gymnasium.make("CartPole-v1")))

    with Collector(make, recipe["policy"], steps=400, seed=0) as collector:
        collector.collect()
    merged = recipe["env"].obs_rms
    assert round(merged.count) == len(seen)
    assert np.allclose(merged.mean, np.mean(seen, 0), atol=1e-5)
    assert np.allclose(merged.var, np.var(seen, 0), atol=1e-5)


@pytest.mark.parametrize("n_workers", [1, 2])
def test_each_reply_in_a_game_is_by_the_opponent_that_the_batch_names(n_workers):
    pytest.importorskip("pettingzoo")
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    recipe = run("steering.md", "Steering a live run", "Self-play against a pool")
    past, batches = recipe["past"], []
    make, policy = recipe["AgainstPool"], recipe["policy"]
    with Collector(make, policy, steps=8, n_workers=n_workers, seed=0) as collector:
        for itr in range(16):
            collector.set_attr("pool", {itr % 8: past[itr % 8]})  # which drops those that play
            batches.append(collector.collect())
        with unpickled(collector.sampler) as copy:
            assert (copy.obtain_samples(0, 1, None).env_infos["opponent"] == 7).all()

    games = TrajectoryBatch.concatenate(*batches).join_fragments()
    for game in games:
        (name,) = set(game.env_infos["opponent"])
        boards = game.observations["observation"], game.next_observations["observation"]
        for before, after in zip(*boards):
            reply = (after - before)[..., 1].ravel()
            if reply.any():
                shown = np.stack([before[..., 1], after[..., 0]], -1)
                mask = 1 - shown.sum(-1).reshape(1, 9)
                rows = {"observation": torch.tensor(shown[None]), "action_mask": torch.tensor(mask)}
                assert past[name](rows)["logits"].argmax() == reply.argmax()
    assert {-1, 1} <= set(games[games.is_whole].returns)
