"""Episodes and their windows, against whole episodes that were never cut."""

import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
from hypothesis import given
from hypothesis import strategies as st

from tests.io.helpers import assert_identical
from trajkit import Collector, TrajectoryBatch, save
from trajkit.data import _columns as columns
from trajkit.envs import spec_of
from trajkit.io import Dataset, Episodes, FormatError, from_minari, to_minari
from trajkit.policies import RandomPolicy
from trajkit.replay import ReplayBuffer
from trajkit.testing import make_env_spec, make_trajectory_batch

NESTED = make_env_spec(
    Dict(eye=Box(0, 255, (37, 41), np.uint8), arm=Tuple([Box(-1, 1, (3,)), Discrete(5)])),
    Box(-1, 1, (2,)),
)


def written(path, batches):
    dataset = Dataset(path, "a")
    for batch in batches:
        dataset.append(batch)
    return dataset


def scattered(whole, length):
    """Batches with the first fragment of each episode, then the second, and so on."""
    pieces = whole.chunk(length)
    starts = pieces.provenance["start_step"]
    return [pieces[starts == start] for start in np.unique(starts)]


def naive_windows(episodes, before, after):
    for episode in episodes:
        last = episode.n_steps - 1
        for t in range(last + 1):
            seen = [max(step, 0) for step in range(t - before, t + 1)]
            taken = [min(step, last) for step in range(t, t + after)]
            yield {
                "observations": columns.take(episode.observations, seen),
                "actions": columns.take(episode.actions, taken),
                "rewards": episode.rewards[taken],
                "valids": np.array([step <= last for step in range(t, t + after)]),
            }


def stacked(windows):
    return columns.map_leaves(lambda *leaves: np.stack(leaves), *windows)


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.integers(3, 9),
    st.integers(0, 10),
    st.integers(1, 10),
    st.integers(0, 99),
)
def test_windows_are_slices_of_each_episode(tmp_path_factory, lengths, cut, before, after, seed):
    rng = np.random.default_rng(seed)
    endings = [*rng.choice(["terminal", "timeout"], len(lengths)), "fragment"]
    whole = make_trajectory_batch([*lengths, 4], endings, NESTED, seed=seed, provenance=True)
    batches = scattered(whole, cut)
    chosen = rng.integers(len(lengths), size=3)
    expected = list(naive_windows(whole[chosen], before, after))
    rows = rng.integers(-len(expected), len(expected), 5)
    dataset = written(tmp_path_factory.mktemp("data") / "data.traj", batches)
    for episodes in dataset.episodes(), Episodes(TrajectoryBatch.concatenate(*batches)):
        assert episodes.lengths.tolist() == lengths
        assert np.allclose(episodes.returns, whole[:-1].returns)
        assert episodes[chosen] == whole[chosen]
        windows = episodes.select(chosen).windows(before, after)
        assert len(windows) == len(expected)
        assert_identical(windows[rows[0]], expected[rows[0]])
        assert_identical(windows[rows], stacked([expected[row] for row in rows]))
        assert_identical(windows[:], stacked(expected))


def test_recorded_fragments_are_filtered_and_split_as_episodes(path):
    policy = RandomPolicy(spec_of("CartPole-v1"))
    with Collector("CartPole-v1", policy, steps=64, seed=0) as collector:
        batches = [collector.collect() for _ in range(12)][1:]  # some starts are missing
    joined = TrajectoryBatch.concatenate(*batches).join_fragments()
    whole = joined[joined.is_whole]
    episodes = written(path, batches).episodes()
    assert episodes[:] == whole and list(episodes) == whole.split()
    good = episodes.select(episodes.returns > 20)
    assert good[:] == whole[whole.returns > 20] and good.n_steps == good.returns.sum()

    def ids(part):
        return part[:].provenance["episode_id"].tolist()

    train, valid = episodes.split(0.8, seed=0)
    assert len(train) == round(0.8 * len(whole))
    assert sorted(ids(train) + ids(valid)) == sorted(ids(episodes))
    assert ids(episodes.split(0.8, 0)[1]) == ids(valid) != ids(episodes.split(0.8, 1)[1])
    repeated = episodes.select(np.arange(40) % 4).split(0.99, 0)
    assert [len(set(ids(part))) for part in repeated] == [3, 1]


def test_an_episode_that_lacks_a_fragment_is_left_out(path):
    first, _, third = scattered(make_trajectory_batch([2, 6], provenance=True), 2)
    episodes = written(path, [first, third]).episodes()
    assert episodes.lengths.tolist() == [2]
    assert episodes.select([]).n_steps_left_out == 4 and "4 steps are in no" in repr(episodes)
    with pytest.raises(ValueError, match="needs two whole episodes, but got 1"):
        episodes.split(0.5, 0)


def test_no_episodes(path):
    for empty in Dataset(path, "a").episodes(), Episodes(make_trajectory_batch()).select([]):
        assert len(empty) == len(empty.returns) == len(empty.windows()) == 0
        assert list(empty) == list(empty.windows()) == []


def test_using_steps_of_which_no_episode_is_whole_names_the_cause():
    none = Episodes(make_trajectory_batch([3, 4], "fragment"))
    assert len(none) == len(none.returns) == 0 and list(none) == []
    add = ReplayBuffer(none.env_spec, 10).add
    for use in none.windows, lambda: none[:], lambda: none.split(0.5, 0), lambda: add(none):
        with pytest.raises(ValueError, match="None of these 7 steps is in a whole episode"):
            use()


@pytest.mark.parametrize("order", ["in turn", "run again", "cut elsewhere"])
def test_samplers_with_one_seed_that_played_alike_both_give_their_episodes(path, order):
    whole = make_trajectory_batch([7, 2, 5], "terminal", NESTED, provenance=True)
    parts = scattered(whole, 2)
    batches, copies = {
        "in turn": ([part for part in parts for _ in range(2)], [2, 2, 2]),
        "run again": (parts[:2] + parts, [1, 2, 1]),
        "cut elsewhere": (scattered(whole, 4)[:1] + parts, [1, 2, 1]),
    }[order]
    joined = TrajectoryBatch.concatenate(*batches)
    for episodes in written(path, batches).episodes(), Episodes(joined):
        by_id = np.argsort(episodes[:].provenance["episode_id"])
        expected = whole[np.repeat(range(3), copies)]
        assert episodes[by_id] == expected
        assert np.allclose(episodes.returns[by_id], expected.returns)


def test_a_fragment_that_fits_two_different_pasts_is_refused(path):
    first, second = scattered(make_trajectory_batch([4], provenance=True), 2)
    batches = [first, first.replace(rewards=first.rewards + 1), second]
    for source in written(path, batches), TrajectoryBatch.concatenate(*batches):
        with pytest.raises(ValueError, match=r"trajectories \[0, 1\].*one seed"):
            Episodes(source)


def test_returns_may_be_vectors_and_count_pay_before_the_first_turn(path):
    paid = {"reward_before_first_step": np.array([5.0, 7.0])}
    batch = make_trajectory_batch([3, 4], rewards=1.0, episode_infos=paid, provenance=True)
    assert written(path, scattered(batch, 2)).episodes().returns.tolist() == [8, 11]
    batch = make_trajectory_batch([3, 4], rewards=np.ones((7, 2)), provenance=True)
    assert Episodes(batch.chunk(2)).returns.tolist() == [[3, 3], [4, 4]]


def test_appends_may_differ_in_dtype_and_hold_text(path):
    spec = make_env_spec(Dict(task=Text(30), x=Box(-1, 1, (2,))), Box(-1, 1, (2,)))
    first, second = (make_trajectory_batch([3, 2], env_spec=spec, seed=seed) for seed in (0, 1))
    first = first.replace(rewards=first.rewards.astype(np.float32))
    windows = written(path, [first, second]).episodes().windows(1, 2)
    both = TrajectoryBatch.concatenate(first, second)
    assert columns.equal(windows[:], stacked(naive_windows(both, 1, 2)))
    assert windows[0]["rewards"].dtype == np.float64


@pytest.mark.parametrize("up_front", [0, 10**9])
def test_windows_notice_damage_and_a_file_that_shrinks(path, monkeypatch, up_front):
    monkeypatch.setattr("trajkit.io._file_column._MOST_BYTES_UP_FRONT", up_front)
    batch = make_trajectory_batch([30], env_spec=NESTED)
    save(batch, path)
    data = bytearray(path.read_bytes())
    for row in 10, 29:  # the last page is shorter
        data[data.find(batch.observations["eye"][row].tobytes()) + 1500] ^= 1
    path.write_bytes(data)
    windows = Dataset(path).episodes().windows()
    assert np.array_equal(windows[20]["observations"]["eye"][0], batch.observations["eye"][20])
    for row in 10, 10, 29:
        with pytest.raises(FormatError, match=r"is damaged: observations\['eye'\] fails its"):
            windows[[0, row]]
    with open(path, "r+b") as file:
        file.truncate(100)
    with pytest.raises(FormatError, match="is truncated"):
        windows[20]


@pytest.mark.parametrize("field", ["observations", "last_observations"])
def test_damage_where_fragments_meet_does_not_lose_their_episode_silently(path, field):
    whole = make_trajectory_batch([4], provenance=True)
    written(path, scattered(whole, 2))
    data = bytearray(path.read_bytes())
    find = data.rfind if field == "observations" else data.find
    data[find(whole.observations[2].tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(FormatError, match=f"is damaged: {field} fails"):
        Dataset(path).episodes()


def test_a_pickle_holds_no_steps_and_later_appends_change_nothing(path):
    batch = make_trajectory_batch([40, 50], env_spec=NESTED)
    dataset = written(path, [batch])
    episodes = dataset.episodes()
    windows = episodes.windows(1, 3)
    expected = windows[:]
    dataset.append(batch)
    pickled = pickle.dumps((episodes, windows))
    assert len(pickled) < batch.observations["eye"].nbytes / 10
    episodes, windows = pickle.loads(pickled)
    assert episodes[:] == batch
    assert_identical(windows[:], expected)


@pytest.mark.parametrize(
    "start", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ("fork", "spawn"))]
)
def test_a_data_loader_gives_each_window_once(path, start):
    torch = pytest.importorskip("torch")
    whole = make_trajectory_batch([7, 1, 12], env_spec=NESTED, provenance=True)
    windows = written(path, scattered(whole, 5)).episodes().windows(1, 4)
    workers = {"num_workers": 2, "multiprocessing_context": start} if start else {}
    order = np.random.default_rng(0).permutation(20).tolist()
    loader = torch.utils.data.DataLoader(windows, 8, sampler=order, **workers)
    expected = list(naive_windows(whole, 1, 4))
    assert len(loader) == 3
    for first, found in zip(range(0, 20, 8), loader, strict=True):
        found["observations"]["arm"] = tuple(found["observations"]["arm"])  # torch makes a list
        wanted = stacked([expected[row] for row in order[first : first + 8]])
        assert_identical(columns.map_leaves(torch.Tensor.numpy, found), wanted)


def test_a_buffer_takes_the_chosen_episodes(path):
    whole = make_trajectory_batch([5, 6, 7], provenance=True)
    episodes = written(path, scattered(whole, 3)).episodes()
    ours, theirs = (ReplayBuffer(whole.env_spec, 100, n_step=3, seed=0) for _ in range(2))
    ours.add(episodes.select([]))
    ours.add(episodes.select([0, 2]))
    theirs.add(whole[[0, 2]])
    assert len(ours) == 12
    found, expected = ours.sample(50), theirs.sample(50)
    for name in "observations", "rewards", "discounts", "next_observations":
        assert_identical(getattr(found, name), getattr(expected, name))


@pytest.mark.slow
def test_minari_takes_the_chosen_episodes(path, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(path.parent / "minari"))
    (path.parent / "minari").mkdir()
    whole = make_trajectory_batch([5, 6, 7], provenance=True)
    to_minari(written(path, scattered(whole, 3)).episodes().select([2, 0]), "chosen-v0")
    assert np.array_equal(from_minari("chosen-v0").actions, whole[[2, 0]].actions)


def test_bad_arguments():
    batch = make_trajectory_batch([2, 3])
    episodes = Episodes(batch)
    for error, message, call in [
        (TypeError, "agent", lambda: Episodes({"red": batch})),
        (TypeError, "but got a str", lambda: Episodes("data.traj")),
        (TypeError, "mask of 2", lambda: episodes.select([True])),
        (IndexError, "No episode 2", lambda: episodes[2]),
        (ValueError, "chose none", lambda: episodes[:0]),
        (ValueError, "from 0 to 1, but got 80", lambda: episodes.split(80, 0)),
        (ValueError, "after must be", lambda: episodes.windows(after=0)),
        (ValueError, "before must be", lambda: episodes.windows(before=-1)),
        (IndexError, "No window 5", lambda: episodes.windows()[[0, 5]]),
    ]:
        with pytest.raises(error, match=message):
            call()
