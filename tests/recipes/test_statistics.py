"""Recipes for logs and evaluation."""

import numpy as np
from dowel import tabular

from trajkit import Collector, log_performance
from trajkit.envs import PointEnv
from trajkit.performance import EpisodeTracker, log_to, read_log
from trajkit.policies import RandomPolicy


def test_custom_statistics(tmp_path):
    """Log a number of your own for each episode.

    What you give to `write_row`, or record in `dowel.tabular` before it, goes into the same row.
    Use numpy's `reduceat` on a column, or iterate over the batch. With fragments, keep a running
    total in an env wrapper instead, and put it in the last step's info.
    """
    env = PointEnv(goal=(0.3, 0.3), max_episode_length=30)
    collector = Collector(env, RandomPolicy(env), steps=300, whole_episodes=True, seed=0)
    with collector, log_to(tmp_path, console=False) as write_row:
        for itr in range(2):
            batch = collector.collect()
            starts = batch.lengths.cumsum() - batch.lengths
            distances = batch.next_observations[:, 2]  # to the goal
            nearest = np.minimum.reduceat(distances, starts)
            effort = [np.square(episode.actions).sum() for episode in batch]

            log_performance(itr, batch, discount=0.99)
            with tabular.prefix("Evaluation/"):
                tabular.record_misc_stat("Nearest", list(nearest))  # Average, Std, Median, Min, Max
            write_row({"Evaluation/AverageEffort": np.mean(effort)})

    log = read_log(tmp_path)
    # A reward is minus the distance.
    expected = np.mean([-episode.rewards.max() for episode in batch])
    assert np.isclose(log["Evaluation/NearestAverage"][-1], expected)
    expected = np.square(batch.actions).sum() / len(batch)
    assert np.isclose(log["Evaluation/AverageEffort"][-1], expected)


def test_evaluation_with_a_step_budget(cartpole, tmp_path):
    """Evaluate for a fixed number of steps, where `evaluate` plays a fixed number of episodes.

    A tracker separates the episodes that ended from those that were cut off. Report both, because
    those that were cut off tend to be the long ones. Use a new Collector, or an env update, for
    each evaluation, so that every lane starts from a reset.
    """
    budget = 400
    with Collector(cartpole, RandomPolicy(cartpole), steps=budget, seed=0) as collector:
        batch = collector.collect()

    tracker = EpisodeTracker(discount=0.99)
    finished = tracker.update(batch)
    with log_to(tmp_path, console=False) as write_row:
        log_performance(0, finished, 0.99, prefix="Finished")
        log_performance(0, tracker.unfinished, 0.99, prefix="Unfinished")
        write_row()

    log = read_log(tmp_path)
    assert finished.lengths.sum() + tracker.unfinished.lengths.sum() == batch.n_steps == budget
    assert log["Finished/NumTrajs"] == (batch.terminals | batch.timeouts).sum() > 0
    assert log["Unfinished/NumTrajs"] == len(batch) - len(finished) > 0
