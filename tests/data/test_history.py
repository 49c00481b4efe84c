"""`prev_*`, `history` and `chunk`."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Text
from hypothesis import given
from hypothesis import strategies as st

from tests.data import naive
from trajkit import TrajectoryBatch
from trajkit.testing import assert_batches_equal, make_env_spec, make_trajectory_batch
from trajkit.testing.strategies import trajectory_batches


@given(trajectory_batches())
def test_previous_actions_and_rewards(batch):
    for key in ("action", "reward"):
        found = (
            naive.plain(naive.row(getattr(batch, f"prev_{key}s"), row))
            for row in range(batch.n_steps)
        )
        for number, steps in enumerate(naive.trajectories(batch)):
            if batch.history is None:
                assert naive.is_blank(next(found))
            else:
                assert next(found) == naive.plain(naive.row(batch.history[key], number))
            assert [next(found) for _ in steps[1:]] == [step[f"{key}s"] for step in steps[:-1]]


@pytest.mark.parametrize("name", ["prev_actions", "prev_rewards"])
@pytest.mark.parametrize(
    "options", [{"lengths": [2, 2]}, {"lengths": [2, 1], "provenance": True}], ids=str
)
def test_a_fragment_without_history_refuses(name, options):
    batch = make_trajectory_batch(start_steps=[0, 4], **options)
    with pytest.raises(ValueError, match=f"{name} is unknown: trajectory 1"):
        getattr(batch, name)
    assert not getattr(batch[0], name)[0].any()


def test_concatenate_invents_no_history():
    known = make_trajectory_batch([2], start_steps=3, history=True)
    unknown = make_trajectory_batch([2], start_steps=3)
    with pytest.raises(ValueError, match="prev_rewards is unknown"):
        _ = TrajectoryBatch.concatenate(known, unknown).prev_rewards


@pytest.mark.parametrize("length", [2, 3])
def test_new_rewards_outdate_their_history(length):
    # Cut at 3, the last piece is a lone TERMINAL, as a whole episode of one step would be.
    batch = make_trajectory_batch([4]).chunk(length)
    scaled = batch.replace(rewards=batch.rewards * 10)
    assert np.array_equal(scaled.prev_actions, batch.prev_actions)
    with pytest.raises(ValueError, match="prev_rewards is unknown"):
        _ = scaled.prev_rewards


@given(trajectory_batches(), st.integers(1, 7))
def test_chunk(batch, length):
    pieces = [
        (number, start, steps[start : start + length])
        for number, steps in enumerate(naive.trajectories(batch))
        for start in range(0, len(steps), length)
    ]
    chunked = batch.chunk(length)
    assert naive.trajectories(chunked) == [steps for _, _, steps in pieces]
    assert naive.plain(chunked.prev_actions) == naive.plain(batch.prev_actions)
    assert chunked.prev_rewards.tolist() == batch.prev_rewards.tolist()
    assert chunked.replace() == chunked  # which validates it
    for index, (number, start, _) in enumerate(pieces):
        assert naive.plain(naive.row(chunked.episode_infos, index)) == naive.plain(
            naive.row(batch.episode_infos, number)
        )
        if batch.provenance is not None:
            expected = naive.row(batch.provenance, number)
            expected["start_step"] += start
            assert naive.row(chunked.provenance, index) == expected


@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(0, 4)), min_size=1, max_size=3),
    st.integers(2, 5),
    st.integers(1, 4),
)
def test_chunk_carries_stacked_frames(trajectories, frame_stack, length):
    lengths, start_steps = zip(*trajectories)
    spec = make_env_spec(Box(1, 2, ()))
    batch = make_trajectory_batch(
        lengths, env_spec=spec, start_steps=start_steps, frame_stack=frame_stack
    )
    expected = []
    for part in batch:
        frames = [*part.history["observations"][0], *part.observations]
        expected += [frames[cut : cut + frame_stack - 1] for cut in range(0, part.n_steps, length)]
    assert batch.chunk(length).history["observations"].tolist() == expected


def test_chunking_twice_is_chunking_once(any_trajectory_batch):
    batch = any_trajectory_batch
    assert_batches_equal(batch.chunk(4).chunk(2), batch.chunk(2), dtypes=True, provenance=True)


def test_a_cut_takes_its_last_agent_infos_from_the_next_step():
    batch = make_trajectory_batch(
        [5, 1],
        agent_infos={"value": np.arange(6.0), "rare": np.arange(6), "_rare": np.arange(6) == 4},
        last_agent_infos={
            "value": np.array([50.0, 60.0]),
            "rare": np.array([7, 8]),
            "only_last": np.array([1, 2]),
        },
    )
    infos = batch.chunk(2).last_agent_infos
    assert [naive.unmasked(naive.plain(naive.row(infos, index))) for index in range(4)] == [
        {"value": 2},
        {"value": 4, "rare": 4},
        {"value": 50, "rare": 7, "only_last": 1},
        {"value": 60, "rare": 8, "only_last": 2},
    ]


def test_text_actions_have_a_history():
    batch = make_trajectory_batch([3], env_spec=make_env_spec(None, Text(5))).chunk(2)
    assert batch.prev_actions.tolist() == ["", *batch.actions[:2]]
    assert batch == TrajectoryBatch.concatenate(*batch.split())


@pytest.mark.parametrize("length", [0, -1, 1.5, True, None])
def test_chunk_needs_a_count(trajectory_batch, length):
    with pytest.raises(ValueError, match="length must be an integer of at least 1"):
        trajectory_batch.chunk(length)


def test_chunks_keep_integer_provenance(make_trajectory_batch):
    batch = make_trajectory_batch([4], provenance={"start_step": np.uint64(0)})
    start_steps = batch.chunk(2).provenance["start_step"]
    assert (start_steps.dtype, start_steps.tolist()) == (np.int64, [0, 2])


def test_joined_batches_keep_integer_provenance():
    batch = make_trajectory_batch([4], provenance=True)
    unsigned = batch.replace(provenance={**batch.provenance, "episode_id": np.uint64([2**60 + 1])})
    ids = TrajectoryBatch.concatenate(unsigned, batch).provenance["episode_id"]
    assert (ids.dtype, int(ids[0])) == (np.int64, 2**60 + 1)
