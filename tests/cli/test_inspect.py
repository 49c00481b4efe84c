import io
import sys

import numpy as np
import pytest
from gymnasium import spaces

from trajkit import TimeStepBatch, save
from trajkit.cli import main
from trajkit.io import Dataset
from trajkit.replay import PrioritizedReplayBuffer
from trajkit.testing import make_env_spec, make_fragments, make_trajectory_batch


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.traj"


@pytest.fixture
def inspect(path, capsys):
    """Save what is given, and return the exit status and the lines, their spacing evened."""

    def run(content=None):
        if content is not None:
            save(content, path)
        status = main(["inspect", str(path)])
        output = capsys.readouterr()
        return status, [" ".join(line.split()) for line in (output.out + output.err).splitlines()]

    return run


def with_nan(batch, row):
    observations = batch.observations.copy()
    observations[row] = np.nan
    return batch.replace(observations=observations)


def test_a_batch(inspect):
    spec = make_env_spec(spaces.Box(-1, 1, (4,)), spaces.Discrete(2), 3)
    rewards, endings = [[1, 1], [2, 2, 2], [100]], ["terminal", "timeout", "fragment"]
    status, lines = inspect(make_trajectory_batch(None, endings, spec, rewards))
    assert status == 0
    assert lines[1:10] == [
        "observation space Box(-1.0, 1.0, (4,), float32)",
        "action space Discrete(2)",
        "episode limit 3",
        "steps 6",
        "trajectories 3 (1 terminal, 1 timeout, 1 unfinished)",
        "whole episodes 2 (steps in partial ones, left out: 1)",
        "return mean 4 std 2 min 2 median 4 max 6",
        "length mean 2.5 std 0.5 min 2 median 2.5 max 3",
        "columns observations float32 [4] 96 B",
    ]
    assert lines[-1] == "check no bad values"


def test_awkward_batches_are_fine(inspect, any_trajectory_batch):
    status, lines = inspect(any_trajectory_batch)
    assert status == 0
    assert f"steps {any_trajectory_batch.n_steps}" in lines


def test_a_dataset_s_fragments_count_as_episodes_and_findings_use_its_indices(inspect, path):
    dataset = Dataset(path, "a")
    assert inspect()[1][1:] == ["steps 0 (0 terminal, 0 timeout)", "check no bad values"]
    head, tail = make_trajectory_batch([6], rewards=np.ones((6, 2)) * [1, 2], lanes=0).chunk(3)
    dataset.append(head)
    dataset.append(with_nan(tail, 1))
    status, lines = inspect()
    assert status == 1
    assert "whole episodes 1" in lines
    assert "return[1] mean 12 std 0 min 12 median 12 max 12" in lines
    assert lines[-2:] == ["check 1 found", "observations is NaN at trajectory 1, step 1"]


def test_samplers_that_append_by_turns_lose_no_episode(inspect, path):
    """Both use lane 0 and episode id 0. Only their observations tell them apart."""
    first, second = (
        make_trajectory_batch([6], rewards=reward, lanes=0, seed=reward).chunk(2)
        for reward in (1, 3)
    )
    dataset = Dataset(path, "a")
    for pair in zip(first, second):
        for fragment in pair:
            dataset.append(fragment)
    dataset.append(first[1:].replace(episode_totals=None))  # an episode without its start
    lines = inspect()[1]
    assert "whole episodes 2 (steps in partial ones, left out: 4)" in lines
    assert "return mean 12 std 6 min 6 median 12 max 18" in lines


def test_a_later_batch_of_fragments_agrees_with_the_log(inspect):
    _, later = make_fragments(
        make_trajectory_batch(rewards=[[1, 2, 4], [8, 8]]), n_envs=1, ticks=2
    )[:2]
    lines = inspect(later)[1]
    assert "whole episodes 1 (steps in partial ones, left out: 1)" in lines
    assert "return mean 7 std 0 min 7 median 7 max 7" in lines


def test_time_steps(inspect):
    status, lines = inspect(
        TimeStepBatch.from_trajectory_batch(with_nan(make_trajectory_batch(), 3))
    )
    assert status == 1
    assert lines[-2:] == ["next_observations is NaN at step 2", "observations is NaN at step 3"]


def test_a_replay_buffer(inspect):
    batch = with_nan(make_trajectory_batch([3, 4], rewards=np.arange(7.0)), 3)
    buffer = PrioritizedReplayBuffer(batch.env_spec, 5)
    assert inspect(buffer)[0] == 0
    buffer.add(batch)
    status, lines = inspect(buffer)
    assert status == 1
    assert "PrioritizedReplayBuffer" in lines[0]
    assert lines[1].startswith("options capacity 5 n_step 1")
    assert {"steps ever added 7", "steps 5 (2 terminal, 0 timeout)"} < set(lines)
    assert "reward mean 4 std 1.41421 min 2 median 4 max 6" in lines
    assert lines[-2:] == ["check 1 found", "observations is NaN at step 1"]


def test_many_findings_are_counted_and_not_all_shown(inspect):
    lines = inspect(with_nan(make_trajectory_batch([1] * 25), slice(None)))[1]
    assert (lines[-22], lines[-1]) == ("check 25 found", "and 5 more")


def test_damage_in_the_observations_is_found(inspect, path, trajectory_batch):
    save(trajectory_batch, path)
    data = bytearray(path.read_bytes())
    data[data.index(trajectory_batch.observations.tobytes())] ^= 1
    path.write_bytes(data)
    status, (line,) = inspect()
    assert status == 2
    assert "is damaged: observations fails its checksum" in line


def test_any_text_prints_in_any_terminal(path, monkeypatch):
    spec = make_env_spec(spaces.Text(2, charset="a\x1b"))
    save(make_trajectory_batch([2], env_spec=spec, env_infos={"报酬\x1b": np.ones(2)}), path)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["inspect", str(path)]) == 0
    printed = sys.stdout.buffer.getvalue()
    assert rb"env_infos['\u62a5\u916c\x1b']" in printed
    assert b"\x1b" not in printed


def test_an_option_of_other_formats_is_not_ignored(tmp_path, capsys):
    save(make_trajectory_batch(), path := tmp_path / "batch.traj")
    assert main(["inspect", str(path), "--episodes", "0:2"]) == 2
    assert "--episodes does not apply to a trajkit file" in capsys.readouterr().err
