"""Evaluating in an env that a sampler is using."""

import threading

import gymnasium
import numpy as np
import pytest

from tests.sampler.parts import zeros
from trajkit import Collector, evaluate, load_checkpoint, save_checkpoint
from trajkit.evaluation import rollout
from trajkit.sampler import ExistingEnvUpdate


def make(mode="sync"):
    return gymnasium.make_vec("CartPole-v1", 2, vectorization_mode=mode)


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_training_is_as_if_there_were_no_evaluation(mode):
    env, expected = make(mode), evaluate(zeros, make(mode), 3, seed=0)
    with (
        Collector(env, zeros, steps=8, seed=1) as collector,
        Collector(make(mode), zeros, steps=8, seed=1) as undisturbed,
    ):
        for _ in range(3):
            assert evaluate(zeros, env, 3, seed=0) == expected
            assert collector.collect() == undisturbed.collect()


def test_nor_is_a_resumed_run_disturbed(tmp_path):
    with Collector(env := make(), zeros, steps=8, seed=1) as collector:
        collector.collect()
        save_checkpoint(tmp_path / "run", collector=collector, env=env)
        loaded = load_checkpoint(tmp_path / "run")
        evaluate(zeros, loaded["env"], 2, seed=0)
        with loaded["collector"] as resumed:
            assert resumed.collect() == collector.collect()


def test_one_that_cannot_be_copied_is_refused_until_it_is_free_or_lent():
    env = make()
    env.lock = threading.Lock()
    with Collector(env, zeros, steps=8, seed=1) as collector:
        collector.collect()
        with pytest.raises(ValueError, match=r"A sampler is using.*ExistingEnvUpdate\(env\)"):
            evaluate(zeros, env, 2, seed=0)
        assert collector.collect().provenance["start_step"].tolist() == [4, 4]
        starts = []
        for _ in range(2):
            evaluate(zeros, ExistingEnvUpdate(env), 2, seed=0)
            batch = collector.collect()
            assert not batch.provenance["start_step"].any()
            starts.append(batch.observations[0])
        assert not np.array_equal(*starts)
    assert len(evaluate(zeros, env, 2, seed=0)) == 2


def test_a_single_env_that_is_lent_to_both():
    env = gymnasium.make("CartPole-v1")
    with Collector(ExistingEnvUpdate(env), zeros, steps=4, n_envs=1, seed=1) as collector:
        starts = set()
        for _ in range(2):
            evaluate(zeros, ExistingEnvUpdate(env), 1, seed=0)
            starts.add(collector.collect().observations[0, 0])
        assert len(starts) == 2
        rollout(env, zeros)
        assert collector.collect().provenance["start_step"].tolist() == [0]
