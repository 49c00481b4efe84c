"""`stream_id` and `lane_step` say which trajectories follow one another, and where gaps are."""

import functools
import os

import gymnasium
import numpy as np
import pytest

from tests.sampler import faults
from tests.sampler.parts import Constant, Counting, fragments, value
from trajkit import TrajectoryBatch
from trajkit.sampler import CentralSampler, LocalSampler
from trajkit.testing import make_sampler


def jumps(*batches):
    """The lanes, one for each time, in which a trajectory does not go on from the one before."""
    following, found = {}, []
    for batch in batches:
        keys = [batch.provenance[key].tolist() for key in ("stream_id", "lane", "lane_step")]
        for stream, lane, step, length in zip(*keys, batch.lengths.tolist()):
            if following.get(lane, (stream, 0)) != (stream, step):
                found.append(lane)
            following[lane] = stream, step + length
    return found


@pytest.mark.parametrize("ticks", [1, 4])
@pytest.mark.parametrize("mode", [None, "NextStep"])
def test_a_lane_counts_its_steps_through_resets_and_jumps_at_gaps(ticks, mode):
    env = [functools.partial(Counting, length) for length in (2, 5)]
    env = functools.partial(gymnasium.vector.SyncVectorEnv, env) if mode else [env, env]
    with make_sampler(Constant(), env, LocalSampler, n_workers=2, **fragments(2, ticks)) as sampler:
        batches = [sampler.obtain_samples(0, size, None) for size in (1, 30, 1, 1, 9)]
        assert jumps(*batches) == jumps(TrajectoryBatch.concatenate(*batches).chunk(1)) == []
        with pytest.raises(ArithmeticError):
            sampler.obtain_samples(0, 1, value(-1))
        batches.append(sampler.obtain_samples(0, 9, value(1)))
        assert sorted(jumps(*batches)) == [0, 1, 2, 3]
        batches.append(sampler.obtain_samples(0, 9, None, [Counting, None]))
        assert sorted(jumps(*batches)) == [0, 0, 1, 1, 2, 3]


def test_streams_follow_the_seed_and_are_kept_beside_data_without_them():
    def sample(seed):
        with make_sampler(Constant(), Counting, seed=seed, n_workers=2, **fragments()) as sampler:
            return sampler.obtain_samples(0, 1, None)

    first, again, other = (sample(seed).provenance["stream_id"].tolist() for seed in (1, 1, 2))
    assert first == again and len({*first, *other}) == 4
    batch = sample(1)
    keys = ["episode_id", "start_step", "lane", "policy_version"]
    older = batch.replace(provenance={key: batch.provenance[key] for key in keys})
    joined = TrajectoryBatch.concatenate(batch, older).provenance
    assert joined["stream_id"].tolist() == first + [-1] * len(older)
    assert joined["episode_id"].tolist() == 2 * batch.provenance["episode_id"].tolist()
    with pytest.raises(ValueError, match="both of"):
        batch.replace(provenance={**older.provenance, "lane_step": np.zeros(2, int)})


def test_a_lost_env_process_is_a_gap_in_its_lanes_alone():
    with make_sampler(
        faults.Constant(), faults.Faulty, CentralSampler, n_workers=2, **fragments(2, 3)
    ) as sampler:
        batches = [sampler.obtain_samples(0, 1, None)]
        os.kill(pid := int(batches[0].episode_infos["pid"][-1]), 9)
        faults.assert_all_end({pid})
        with pytest.warns(RuntimeWarning, match="Worker 1 was killed"):
            batches += [sampler.obtain_samples(0, 1, None) for _ in range(2)]
    assert jumps(*batches) == [2, 3]
    assert [batch.n_steps for batch in batches] == [12] * 3
