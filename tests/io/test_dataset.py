import os
import pickle
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from tests.io.helpers import assert_identical, objects
from tests.performance.threads import in_threads
from trajkit import TimeStepBatch, TrajectoryBatch, load, save
from trajkit.data import _columns as columns
from trajkit.io import Dataset, FormatError
from trajkit.testing import make_env_spec, make_trajectory_batch
from trajkit.testing.strategies import env_specs, trajectory_batches


def filled(path, batches):
    dataset = Dataset(path, "a")
    for batch in batches:
        dataset.append(batch)
    return dataset


def wide_batches(count, width=256):
    spec = make_env_spec(spaces.Box(-1, 1, (width,)))
    return [make_trajectory_batch([70, 1, 129], env_spec=spec, seed=seed) for seed in range(count)]


def assert_steps_match(minibatches, whole):
    """Each step comes once, with its own values. Returns the order."""
    flat = TimeStepBatch.from_trajectory_batch(whole)
    order = []
    for rows, steps in minibatches:
        order += rows.tolist()
        for name in ("observations", "next_observations", "actions", "rewards", "step_types"):
            expected = columns.take(getattr(flat, name), np.asarray(rows))
            assert_identical(getattr(steps, name), expected, name)
    assert sorted(order) == list(range(whole.n_steps))
    return order


@given(data=st.data())
def test_agrees_with_a_list_of_batches(tmp_path_factory, data):
    spec = data.draw(env_specs())
    batches = data.draw(st.lists(trajectory_batches(spec), min_size=1, max_size=3))
    path = tmp_path_factory.mktemp("dataset") / "data"
    for batch in batches:
        Dataset(path, "a").append(batch)
    dataset, whole = load(path), TrajectoryBatch.concatenate(*batches)
    singles = [single for batch in batches for single in batch]

    assert (len(dataset), dataset.n_steps, dataset.env_spec) == (len(whole), whole.n_steps, spec)
    assert_identical(list(dataset.batches()), batches)
    assert_identical(list(dataset), singles)
    assert_identical([dataset[index] for index in range(len(dataset))], singles)
    assert dataset[:] == whole
    chosen = data.draw(st.lists(st.integers(-len(whole), len(whole) - 1), min_size=1, max_size=4))
    assert dataset[chosen] == TrajectoryBatch.concatenate(*[singles[index] for index in chosen])
    max_bytes = data.draw(st.sampled_from([1, 1 << 20]))
    assert_steps_match(dataset.minibatches(3, 0, max_bytes=max_bytes), whole)


def test_indexing_is_as_a_batch_s(trajectory_batch, path):
    dataset = filled(path, [trajectory_batch[:3], trajectory_batch[3:]])
    for index in (np.int8(-1), slice(None, None, -3), trajectory_batch.lengths > 10, [4, 4, 0]):
        assert dataset[index] == trajectory_batch[index]
    for index, error in [(8, IndexError), ([0, -9], IndexError), (slice(0), ValueError)]:
        with pytest.raises(error):
            dataset[index]
    for index in ("rewards", 1.0, True, None, (0, 1), [True]):
        with pytest.raises(TypeError, match="Index a dataset"):
            dataset[index]


def test_an_empty_dataset(path):
    Dataset(path, "a")
    dataset = Dataset(path)
    assert (len(dataset), dataset.n_steps, dataset.env_spec) == (0, 0, None)
    assert list(dataset) == list(dataset.minibatches(4, 0)) == []
    with pytest.raises(IndexError):
        dataset[0]


def test_a_saved_batch_can_be_read_but_not_appended_to(trajectory_batch, path):
    save(trajectory_batch, path)
    dataset = Dataset(path)
    assert dataset[2:5] == trajectory_batch[2:5]
    with pytest.raises(ValueError, match="holds a saved TrajectoryBatch"):
        Dataset(path, "a")
    save(trajectory_batch[::-1], path)  # the same size, and other lengths
    with pytest.raises(FileNotFoundError, match="was replaced"):
        dataset[0]


def test_a_replaced_dataset_is_noticed(trajectory_batch, path):
    old = filled(path, [trajectory_batch])
    path.unlink()
    filled(path, [trajectory_batch[::-1]])
    for use in (lambda: old[0], lambda: old.append(trajectory_batch)):
        with pytest.raises(FileNotFoundError, match="was replaced"):
            use()


def test_a_foreign_file_is_not_appended_to(path):
    path.write_text("notes")
    with pytest.raises(FormatError, match="not a trajkit file"):
        Dataset(path, "a")
    assert path.read_text() == "notes"


def test_refused_appends_change_nothing(path):
    good = make_trajectory_batch([2])
    dataset = filled(path, [good])
    before = path.read_bytes()
    flat = good.replace(actions=good.env_spec.action_space.flatten_n(good.actions))
    for batch, message in (
        (make_trajectory_batch(env_spec=make_env_spec(spaces.Discrete(2))), "same spaces"),
        (flat, "the dataset's actions"),
        (good.replace(rewards=np.ones((2, 3))), "the dataset's rewards"),
        (good.replace(env_infos={"sim": objects(1, object())}), "'sim'"),
    ):
        with pytest.raises(ValueError, match=message):
            dataset.append(batch)
    with pytest.raises(TypeError, match="Expected a TrajectoryBatch"):
        dataset.append([good])
    with pytest.raises(ValueError, match="open for reading"):
        Dataset(path).append(good)
    assert (path.read_bytes(), len(dataset)) == (before, 1)


def test_each_append_keeps_its_limit_and_the_dataset_has_the_widest(path):
    specs = [make_env_spec(max_episode_length=limit) for limit in (5, 9, 7)]
    filled(path, [make_trajectory_batch([2], env_spec=spec) for spec in specs])
    assert [batch.env_spec for batch in Dataset(path)] == specs
    assert Dataset(path).env_spec == specs[1]


def test_a_crash_at_any_byte_of_an_append_loses_only_that_append(trajectory_batch, path):
    first, lost, later = trajectory_batch[0], trajectory_batch[1:], trajectory_batch[7]
    dataset = filled(path, [first])
    before = path.read_bytes()
    dataset.append(lost)
    tail = path.read_bytes()[len(before) :]
    for size in [1, 15, 16, *range(200, len(tail), 3001), len(tail)]:
        path.write_bytes(before + tail[:size])
        assert list(Dataset(path).batches()) == [first]
        assert list(filled(path, [later]).batches()) == [first, later]


def test_a_killed_writer_keeps_every_finished_append(trajectory_batch, path):
    filled(path, [trajectory_batch])
    script = """
import itertools, sys
from trajkit.io import Dataset
dataset = Dataset(sys.argv[1], "a")
batch = dataset[:]
for count in itertools.count(2):
    dataset.append(batch)
    print(count, flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script, path], stdout=subprocess.PIPE) as writer:
        try:
            for _ in range(5):
                finished = int(writer.stdout.readline())
                assert len(Dataset(path)) >= finished * len(trajectory_batch)
        finally:
            writer.kill()
        finished = max([finished, *map(int, writer.stdout)])
    batches = list(filled(path, [trajectory_batch]).batches())
    assert len(batches) in (finished + 1, finished + 2)
    assert all(batch == trajectory_batch for batch in batches)


def test_a_full_disk_loses_only_that_append(path, room_for):
    small, *others = wide_batches(9)
    large = TrajectoryBatch.concatenate(*others)
    dataset = filled(path, [small])
    before = path.read_bytes()
    with pytest.raises(OSError, match="too large"), room_for(1 << 20):
        dataset.append(large)
    assert path.read_bytes() == before
    dataset.append(large)
    assert list(Dataset(path).batches()) == [small, large]


def test_writers_take_turns(path):
    batches = [make_trajectory_batch([3], rewards=index) for index in range(24)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(filled, [path] * 4, [batches[start::4] for start in range(4)]))
    assert sorted(Dataset(path), key=lambda batch: batch.rewards[0]) == batches
    assert os.listdir(path.parent) == [path.name]


def test_a_pickle_holds_no_data_and_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    batches = wide_batches(2)
    pickled = pickle.dumps(filled("relative", batches))
    monkeypatch.chdir(tmp_path.parent)
    assert len(pickled) < batches[0].observations.nbytes / 10
    assert list(pickle.loads(pickled).batches()) == batches


def test_minibatches_are_whole_seeded_and_mixed(path):
    batches = wide_batches(10)
    dataset, whole = filled(path, batches), TrajectoryBatch.concatenate(*batches)
    epochs = [list(dataset.minibatches(64, seed, max_bytes=1 << 21)) for seed in (0, 0, 1)]
    first, again, other = (assert_steps_match(epoch, whole) for epoch in epochs)
    assert first == again != other
    assert [len(rows) for rows, _ in epochs[0]] == [64] * 31 + [16]
    assert all(len(set(rows // 200)) >= 7 for rows, _ in epochs[0][:-1])
    assert abs(np.corrcoef(first, range(2000))[0, 1]) < 0.2
    for rows, steps in epochs[0]:
        assert_identical(steps.env_infos, columns.take(whole.env_infos, rows))

    shards = [dataset.minibatches(64, part, shard=(part, 3)) for part in range(3)]
    assert_steps_match([each for shard in shards for each in shard], whole)


def test_minibatches_keep_to_their_memory(path):
    dataset = filled(path, wide_batches(1, 8192) * 3)
    max_bytes = 4 << 20
    assert path.stat().st_size > 4 * max_bytes
    tracemalloc.start()
    try:
        count = sum(len(rows) for rows, _ in dataset.minibatches(4, 0, max_bytes=max_bytes))
        assert tracemalloc.get_traced_memory()[1] < 1.3 * max_bytes
    finally:
        tracemalloc.stop()
    assert count == dataset.n_steps


@pytest.mark.parametrize("options", [{"size": 0}, {"max_bytes": 0.5}, {"shard": (2, 2)}])
def test_bad_minibatch_options_raise_at_once(options, trajectory_batch, path):
    with pytest.raises(ValueError, match=next(iter(options))):
        filled(path, [trajectory_batch]).minibatches(**{"size": 4, "rng": 0, **options})


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", [0, 2])
def test_data_loaders(workers, path):
    torch = pytest.importorskip("torch")
    batches = wide_batches(4)
    dataset, whole = filled(path, batches), TrajectoryBatch.concatenate(*batches)
    options = {"num_workers": workers, "persistent_workers": workers > 0}

    by_trajectory = torch.utils.data.DataLoader(dataset, 5, collate_fn=Dataset.collate, **options)
    assert list(by_trajectory) == [whole[:5], whole[5:10], whole[10:]]

    def two_epochs():
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(dataset.torch_minibatches(128), None, **options)
        return [assert_steps_match(loader, whole) for _ in range(2)]

    with torch.random.fork_rng(devices=[]):
        first, second = two_epochs()
        assert first != second
        assert two_epochs() == [first, second]


def test_threads_read_while_others_append(path):
    batch = make_trajectory_batch([2, 3])
    dataset = Dataset(path, "a")
    dataset.append(batch)

    def append():
        for _ in range(40):
            dataset.append(batch)

    def read():
        deadline = time.monotonic() + 60
        while len(dataset) < 162 and time.monotonic() < deadline:
            assert dataset[-1] == batch[1]
            assert next(dataset.batches()) == batch
            dataset.minibatches(4, 0)

    in_threads(append, append, read, read)
    assert (len(dataset), len(Dataset(path))) == (162, 162)
