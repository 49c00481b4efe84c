"""Files that an earlier trajkit wrote must open for good. Never write those in format_1/ again."""

import shutil
from collections import OrderedDict

import numpy as np
import pytest
from gymnasium import spaces

from tests.io.helpers import assert_identical, objects
from tests.stored import V0_1
from trajkit import TimeStepBatch, TrajectoryBatch, load
from trajkit.io import Dataset
from trajkit.replay import PrioritizedReplayBuffer
from trajkit.testing import make_env_spec

FILES = V0_1 / "format_1"


def stored_batch():
    """A whole episode of three steps, and a fragment of two from the middle of another."""
    pair = spaces.Tuple([spaces.MultiBinary(1), spaces.MultiDiscrete([9])])
    space = spaces.Dict(OrderedDict(pos=spaces.Box(0, np.inf, (1,)), pair=pair))

    def observations(*values):
        column = np.array(values, np.int64)[:, None]
        return {"pos": column.astype(np.float32), "pair": ((column % 2).astype(np.int8), column)}

    notes = [None, [1, -np.inf, 2**70, 1j], {"a": (b"b", {3})}, np.float16(2), np.ones(2, "u1")]
    return TrajectoryBatch(
        make_env_spec(space, spaces.Discrete(3, start=-1), 10),
        observations(0, 1, 2, 5, 6),
        observations(3, 7),
        np.array([-1, 0, 1, 0, 1]),
        np.array([1.0, 2, 4, 8, 16]),
        {"task": {"名/a.b": np.array(["a", "bé", "", "c", "d"])}, "note": objects(*notes)},
        {"value": np.arange(5, dtype=np.float32)},
        np.array([0, 1, 2, 1, 1]),
        np.array([3, 2]),
        episode_infos={"level": np.array([4, 5])},
        last_agent_infos={"value": np.array([0, 9], np.float32)},
        history={"action": np.array([0, 1]), "reward": np.array([0, 0.5])},
        provenance={
            "episode_id": np.array([0, 1]),
            "start_step": np.array([0, 5]),
            "lane": np.array([0, 1]),
            "policy_version": np.array([2, 2]),
        },
    )


@pytest.mark.parametrize("mmap", [False, True])
def test_batches(mmap):
    assert_identical(load(FILES / "batch.traj", mmap), stored_batch())
    steps = TimeStepBatch.from_trajectory_batch(stored_batch())
    assert_identical(load(FILES / "time_steps.traj", mmap), steps)


def test_the_dataset_opens_and_takes_more(path):
    batch = stored_batch()
    shutil.copyfile(FILES / "dataset.traj", path)
    Dataset(path, "a").append(batch[0])
    assert_identical(list(Dataset(path).batches()), [batch, batch[1], batch[0]])


def test_the_replay_buffer():
    buffer = load(FILES / "replay.traj")
    assert type(buffer) is PrioritizedReplayBuffer
    assert (len(buffer), buffer.total_steps, buffer.n_step, buffer.alpha) == (4, 5, 2, 1)
    assert buffer.beta == 0.75  # half way from 0.5 to 1

    # Of the steps from 1, 2, 5 and 6, those from 1 and 6 have the priorities 1 and 8; the rest 0.
    sample = buffer.sample(64)
    seen = sample.observations["pos"][:, 0]
    assert set(seen) == {1, 6}
    # The draws that the buffer went on to make after it was saved.
    assert np.flatnonzero(seen == 1).tolist() == [0, 4, 7, 20, 46, 53, 56]
    assert sample.rewards.tolist() == np.where(seen == 1, 2 + 4 / 2, 16).tolist()
    assert sample.discounts.tolist() == np.where(seen == 1, 0, 0.5).tolist()
    assert sample.agent_infos["value"].tolist() == np.where(seen == 1, 1, 4).tolist()
    np.testing.assert_allclose(sample.weights, np.where(seen == 1, 1, 8**-0.75), 1e-6)
