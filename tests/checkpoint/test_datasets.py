"""A run that records its batches, and is resumed."""

import pickle

import gymnasium

from trajkit import Collector, load_checkpoint, save_checkpoint
from trajkit.io import Dataset
from trajkit.policies import RandomPolicy


def timed():
    """Its infos differ from run to run."""
    return gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))


def record(run, count):
    batches = [run["collector"].collect() for _ in range(count)]
    for batch in batches:
        run["dataset"].append(batch)
    return batches


def test_each_batch_is_recorded_once(tmp_path):
    path, dataset = tmp_path / "run", Dataset(tmp_path / "data", "a")
    collector = Collector(timed, RandomPolicy("CartPole-v1"), steps=64, n_envs=1, seed=0)
    run = {"collector": collector, "dataset": dataset}
    save_checkpoint(path, **run)
    batches, pickled = record(run, 3), pickle.dumps(dataset)
    record(run := load_checkpoint(path), 1)
    save_checkpoint(path, **run)
    batches += record(run := load_checkpoint(path), 4)[2:]
    assert list(Dataset(dataset.path).batches()) == batches

    run["dataset"].append(batches[-1])  # on purpose
    pickle.loads(pickled).append(batches[-1])
    assert list(Dataset(dataset.path).batches())[4:] == [batches[-1]] * 3
