"""Logs, files and checks take a batch of text as it is."""

import pickle

import numpy as np
import pytest
from dowel import tabular

import trajkit
from tests.text.parts import Dice, play
from trajkit import TrajectoryBatch
from trajkit.io import Dataset, Episodes
from trajkit.performance import EpisodeTracker
from trajkit.returns import group_advantages
from trajkit.text import Completion, to_tokens


class Fragile(Dice):
    def step(self, action):
        if self.task == "a" and action < "3":
            raise OSError
        return super().step(action)


@pytest.fixture(scope="module")
def batch():
    return play(Fragile, group_size=8, on_error="skip")


def assert_same_for_a_learner(found, batch):
    assert found == batch
    rows = [to_tokens(own, advantages=group_advantages(own)) for own in (found, batch)]
    np.testing.assert_equal(*map(vars, rows))
    assert not any(cell.flags.writeable for cell in found.agent_infos["tokens"])


def test_files_datasets_pickles_and_fragments_give_it_back(batch, tmp_path):
    other = play(tasks=["漢字 " * 200], max_turns=2, seed=1)
    joined = TrajectoryBatch.concatenate(batch, other)
    trajkit.save(batch, tmp_path / "one.traj")
    dataset = Dataset(tmp_path / "both.traj", "a")
    dataset.append(batch)
    dataset.append(other)
    episodes = dataset.episodes()
    assert_same_for_a_learner(episodes[:], joined)
    assert episodes[len(batch)] == other[0] == Episodes(other)[0]
    np.testing.assert_array_equal(episodes.returns, joined.returns)
    for found in (
        TrajectoryBatch.concatenate(trajkit.load(tmp_path / "one.traj"), other),
        pickle.loads(pickle.dumps(joined)),
        TrajectoryBatch.from_trajectory_list(joined.env_spec, joined.to_trajectory_list()),
        joined.chunk(1).join_fragments(),
    ):
        assert_same_for_a_learner(found, joined)


def test_check_finds_only_unknown_logprobs(batch):
    async def model(prompt, **options):
        return Completion([57], [np.nan], "stop")

    assert batch.check() == []
    assert {found.field for found in play(model=model).check()} == {"agent_infos['logprobs']"}


def figures(prefix):
    keys = ("AverageReplyTokens", "CutReplyRate", "FailureRate")
    return [tabular.as_dict[f"{prefix}/{key}"] for key in keys]


def expected(batch, n_started):
    infos = batch.agent_infos
    n_tokens, is_cut = list(map(len, infos["tokens"])), infos["finish_reason"] == "length"
    return pytest.approx([np.mean(n_tokens), is_cut.mean(), 1 - len(batch) / n_started])


def test_logs_have_reply_tokens_cut_replies_and_failures(batch, performance_log):
    assert 8 < len(batch) < 16
    for source in (batch, batch.chunk(1), EpisodeTracker(1.0).update(batch)):
        tabular.clear()
        trajkit.log_performance(0, source, 1.0)
        assert figures("Evaluation") == expected(batch, 16)
    joined = TrajectoryBatch.concatenate(batch, play(tasks="c"))
    trajkit.log_multitask_performance(0, joined, 1.0)
    assert figures("Average") == expected(joined, 19)
    for task, n_started in ("a", 8), ("b", 8), ("c", 3):
        own = joined[joined.episode_infos["task_name"] == task]
        assert figures(task) == expected(own, n_started)
