import pickle

import numpy as np
import pytest

from tests.text.parts import play
from trajkit import TrajectoryBatch
from trajkit.text import Completion, to_tokens


@pytest.fixture(scope="module")
def batch():
    return play(tasks="abcd")


def naive_rows(batch, by_episode, by_turn):
    """For each trajectory, (token, mask, logprob, position, by_episode, by_turn) of each token."""
    rows, step, infos = [], 0, batch.agent_infos
    for index, length in enumerate(batch.lengths):
        rows.append(row := [])
        for _ in range(length):
            for token in infos["context"][step]:
                row.append((token, False, 0, len(row), 0, 0))
            for token, logprob in zip(infos["tokens"][step], infos["logprobs"][step]):
                row.append((token, True, logprob, len(row), by_episode[index], by_turn[step]))
            step += 1
    return rows


def assert_like_a_loop(batch, pack):
    by_episode, by_turn = np.arange(len(batch)) + 0.5, np.arange(batch.n_steps) + 1
    rows = to_tokens(batch, pack=pack, advantages=by_episode, turn=by_turn)
    names = ("tokens", "loss_mask", "logprobs", "position_ids", "advantages", "turn")
    for index, expected in enumerate(naive_rows(batch, by_episode, by_turn)):
        where = rows.trajectory == index
        assert list(zip(*[rows[name][where] for name in names])) == expected
        row, column = where.nonzero()
        assert (np.diff(column) == 1).all() and set(row) == {row[0] if pack else index}
    assert not any(getattr(rows, name)[rows.trajectory == -1].any() for name in names)
    return rows


def test_rows_are_those_of_a_naive_loop_packed_or_not(batch):
    n_rows, longest = assert_like_a_loop(batch, None).tokens.shape
    assert n_rows == len(batch)
    for pack in (longest, longest + 7, 3 * longest, 100 * longest):
        rows = assert_like_a_loop(batch, pack)
        assert rows.tokens.shape[1] == pack
        assert len(rows.tokens) <= 1.25 * (rows.trajectory >= 0).sum() / pack + 1
    assert_like_a_loop(TrajectoryBatch.concatenate(batch[::-2], play(max_turns=1)), 100)


def test_empty_replies_have_no_loss():
    async def silent(prompt, **options):
        return Completion([], [], "stop")

    assert not assert_like_a_loop(play(model=silent), 200).loss_mask.any()


def test_a_trajectory_longer_than_pack_names_its_episode_and_turn(batch):
    two = batch[[batch.lengths.argmin(), batch.lengths.argmax()]]
    pack = to_tokens(two.cut(1, 0, 3)).tokens.size
    with pytest.raises(ValueError, match=rf"trajectory 1 .*pack={pack} in turn 3"):
        to_tokens(two, pack=pack)


def test_what_would_give_wrong_rows_is_refused(batch):
    bare = batch.replace(agent_infos={})
    shifted = {**batch.agent_infos, "logprobs": batch.agent_infos["context"]}
    for bad, columns, message in [
        (batch.chunk(1), {}, "mid-episode"),
        (bare, {}, "from rollouts"),
        (TrajectoryBatch.concatenate(batch, bare), {}, "from rollouts"),
        (batch.replace(agent_infos=shifted), {}, "trajectory 0 .*logprobs, in turn 0"),
        (batch, {"advantages": np.ones(5)}, "advantages must be numbers for the 12 trajectories"),
        (batch, {"logprobs": np.ones(12)}, "another name"),
    ]:
        with pytest.raises(ValueError, match=message):
            to_tokens(bad, **columns)


def test_rows_and_completions_pickle_under_public_names(batch):
    rows, reply = to_tokens(batch, returns=batch.returns), Completion([3], [-1.0], "stop")
    data = pickle.dumps((rows, reply))
    assert b"trajkit.text._" not in data
    loaded_rows, loaded_reply = pickle.loads(data)
    np.testing.assert_equal(vars(loaded_rows), vars(rows))
    assert loaded_reply == reply


def test_the_rows_list_their_names():
    rows = to_tokens(batch := play(), returns=batch.returns)
    assert "returns" in rows and "advantages" not in rows
    assert [rows[name].shape for name in rows] == [rows.tokens.shape] * 6
