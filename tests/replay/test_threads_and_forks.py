"""Calls on one buffer take turns, and a forked child has its own copy or an error."""

import multiprocessing
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.replay.builders import SPEC, as_arrays, counted, every_step
from trajkit.replay import PrioritizedReplayBuffer, ReplayBuffer, _store

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def in_child(work):
    """What `work` gives or raises in a forked process."""

    def run():
        try:
            writer.send(work())
        except Exception as error:
            writer.send(error)

    reader, writer = multiprocessing.Pipe(False)
    child = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    child.start()
    try:
        assert reader.poll(60), "the child hangs"
        return reader.recv()
    finally:
        child.join(5)
        child.kill()


@pytest.mark.parametrize("place", ["memory", "directory", "device"])
def test_threads_that_add_sample_write_and_pickle_get_true_data(place, tmp_path):
    options = {"memory": {}, "directory": {"directory": tmp_path}, "device": {"device": "cpu"}}
    buffer = PrioritizedReplayBuffer(
        SPEC, 16, n_step=2, discount=1, agent_infos=["state"], **options[place]
    )

    def pieces(lane):
        frames = np.arange(1, 302) + 1000 * lane
        infos = {"state": frames[:-1] * 1.0}
        return (
            counted(frames, "fragment", frames[:-1], episode=lane, agent_infos=infos)
            .chunk(3)
            .split()
        )

    def check(source):
        sample = as_arrays(source.sample(16))
        first, after = sample.observations, sample.next_observations
        assert np.array_equal(sample.rewards, (first + after - 1) * (after - first) / 2)
        assert np.array_equal(np.abs(sample.agent_infos["state"]), first)
        source.update_agent_infos(sample.indices, {"state": -first})
        source.update_priorities(sample.indices, first % 5 + 1)

    def until_done(source):
        check(source())
        while not all(actor.done() for actor in actors):
            check(source())

    buffer.add(pieces(0)[0])
    check(pickle.loads(pickle.dumps(buffer)))  # which compiles
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            actors = [pool.submit(list, map(buffer.add, pieces(lane))) for lane in (1, 2)]
            sources = (lambda: buffer, lambda: pickle.loads(pickle.dumps(buffer, 5)))
            for future in [*[pool.submit(until_done, source) for source in sources], *actors]:
                future.result()
    finally:
        sys.setswitchinterval(interval)
    assert buffer.total_steps == 603


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_child_has_its_own_copy(device):
    buffer = ReplayBuffer(SPEC, 2, device=device)
    buffer.add(counted([1, 2, 3]))

    def overwrite():
        buffer.add(counted([7, 8]))
        return every_step(buffer).observations.tolist()

    assert in_child(overwrite) == [2, 7]
    assert every_step(buffer).observations.tolist() == [1, 2]


def test_a_fork_waits_for_another_threads_add(monkeypatch):
    buffer = ReplayBuffer(SPEC, 2)
    buffer.add(counted([1, 2, 3]))
    is_half_done, has_forked, write = threading.Event(), threading.Event(), _store.Store._write

    def slow_write(*args, **options):
        is_half_done.set()
        has_forked.wait(0.3)
        write(*args, **options)

    monkeypatch.setattr(_store.Store, "_write", slow_write)
    adder = threading.Thread(target=buffer.add, args=[counted([7, 8, 9])])
    adder.start()
    is_half_done.wait(60)
    seen = in_child(lambda: every_step(buffer).observations.tolist())
    has_forked.set()
    adder.join()
    assert seen == [7, 8]


def test_a_buffer_in_a_directory_is_an_error_in_the_child_alone(tmp_path):
    held = [PrioritizedReplayBuffer(SPEC, 2, agent_infos=["state"], directory=tmp_path)]
    held[0].add(counted([1, 2, 3]))
    files = os.listdir(tmp_path)
    uses = [
        lambda buffer: buffer.add(counted([7, 8])),
        lambda buffer: buffer.sample(1),
        lambda buffer: buffer.sample_sequences(1, 1),
        lambda buffer: buffer.sample_trajectories(1),
        lambda buffer: buffer.update_priorities([0], [1]),
        lambda buffer: buffer.update_agent_infos([0], {"state": [1]}),
        lambda buffer: buffer.to(),
        lambda buffer: buffer._contents(),
        pickle.dumps,
    ]

    def try_all():
        for use in uses:
            with pytest.raises(RuntimeError, match="process that this one was forked from"):
                use(held[0])
        held.clear()
        return "refused"

    assert in_child(try_all) == "refused"
    assert os.listdir(tmp_path) == files
    assert every_step(held[0]).observations.tolist() == [1, 2]


def hundred_steps(kind=ReplayBuffer):
    buffer = kind(SPEC, 100, seed=0)
    buffer.add(counted(range(101)))
    buffer.sample(1)  # so that no child compiles
    return buffer


def test_each_child_draws_for_itself():
    buffer, twin = hundred_steps(), hundred_steps()
    drawn = [in_child(lambda: tuple(buffer.sample(9).indices)) for _ in range(2)]
    own = tuple(buffer.sample(9).indices)
    assert len({own, *drawn}) == 3
    assert own == tuple(twin.sample(9).indices)
    assert own == in_child(lambda: tuple(hundred_steps().sample(9).indices))


class Minibatches:
    def __init__(self, buffer):
        self.buffer = buffer

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return str(self.buffer.sample(9).indices)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("kind", "start"),
    [
        (PrioritizedReplayBuffer, "fork"),
        pytest.param(ReplayBuffer, "spawn", marks=pytest.mark.slow),
    ],
)
def test_a_data_loaders_workers_and_epochs_draw_independently(kind, start):
    import torch

    def epochs(count):
        options = {"multiprocessing_context": start, "generator": torch.Generator().manual_seed(0)}
        source = Minibatches(hundred_steps(kind))
        loader = torch.utils.data.DataLoader(source, None, num_workers=2, **options)
        return [rows for _ in range(count) for rows in loader]

    drawn = epochs(2 if start == "fork" else 1)
    assert len(set(drawn)) == len(drawn)
    assert start == "spawn" or epochs(1) == drawn[:4]
