"""Large observations go straight to their place, in memory that the batch then owns."""

import functools
import gc
import pickle
import re
import tracemalloc
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.vector import SyncVectorEnv

from tests.sampler.faults import Constant, Faulty, assert_true_episodes, output_of
from tests.sampler.parts import fragments
from tests.stepping.stories import Oracle, Story
from tests.stepping.test_against_naive_loop import assert_naive_agrees
from trajkit._engine import rollouts
from trajkit.sampler import (
    CentralSampler,
    FragmentWorker,
    LocalSampler,
    MultiprocessingSampler,
    VecSampler,
    VecWorker,
)
from trajkit.sampler._supervision import batch_memory
from trajkit.testing import assert_batches_equal, make_sampler

KINDS = [LocalSampler, VecSampler, MultiprocessingSampler, CentralSampler]
Box = gymnasium.spaces.Box
SPACES = (
    gymnasium.spaces.Dict(
        small=Box(0, 1, (3,)),
        pair=gymnasium.spaces.Tuple([Box(0, 255, (24, 24), np.uint8), Box(0, 1, (1100,))]),
    ),
    gymnasium.spaces.Discrete(3),
)


def n_shared_mappings(pid="self"):
    """A Python without memfd_create, such as conda's, maps temporary files that have no name."""
    return len(re.findall(r"memfd:trajkit|/#\d+ \(deleted", Path(f"/proc/{pid}/maps").read_text()))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [LocalSampler, MultiprocessingSampler, CentralSampler])
@pytest.mark.parametrize("ticks", [1, 7, None])
def test_placed_batches_are_those_of_a_naive_loop(kind, ticks, monkeypatch):
    monkeypatch.setattr(batch_memory, "_LARGE_COLUMN_BYTES", 1)
    monkeypatch.setattr(rollouts, "_BATCHES_IN_BLOCK", 2)
    make, worker = functools.partial(Story, SPACES, 9, True), FragmentWorker if ticks else VecWorker
    options = (
        fragments(3, ticks) if ticks else {"worker_class": worker, "worker_args": {"n_envs": 3}}
    )
    lanes = [[functools.partial(make, 3 * number + lane) for lane in range(3)] for number in (0, 1)]
    vectors = [functools.partial(SyncVectorEnv, own) for own in lanes]
    sizes = [1, 42, 50]
    with make_sampler(Oracle(SPACES[1]), None, kind, n_workers=2, **options) as sampler:
        for adapter, envs in ("list", lanes), ("NextStep", vectors):
            batches = [sampler.obtain_samples(0, n, None, envs if n == 1 else None) for n in sizes]
            assert_naive_agrees(batches, sizes, make, SPACES[1], adapter, worker, None)
            if ticks or kind is MultiprocessingSampler:  # never copied into an array of its own
                assert not any(batch.observations["pair"][1].flags.owndata for batch in batches[:2])


class Widening(Faulty):
    """Gives float32, as its space says, until its third step."""

    def _observe(self):
        return super()._observe() + (np.float64(2**-30) if self.steps > 2 else 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_dtype_that_is_not_the_spaces_loses_nothing(kind):
    env = functools.partial(Widening, None, 40_000)
    with make_sampler(Constant(), env, kind, n_workers=2, **fragments(2, 5)) as sampler:
        for _ in range(2):
            expected = [0, 1, 2, 3 + 2**-30, 4 + 2**-30] * 4
            assert (expected == sampler.obtain_samples(0, 1, None).observations.T).all()


@pytest.mark.parametrize("kind", [LocalSampler, VecSampler, CentralSampler])
@pytest.mark.parametrize(("ticks", "rounds"), [(200, 1), (25, 8), (1, 100)])
def test_the_peak_is_little_more_than_the_batch(kind, ticks, rounds):
    class Endless(Faulty):
        def step(self, action):
            return self._observe(), 0.0, False, False, {}

    env = functools.partial(Endless, None, 10_000)
    with make_sampler(Constant(), env, kind, n_workers=2, **fragments(2, ticks)) as sampler:
        tracemalloc.start()
        try:
            batch = sampler.obtain_samples(0, 4 * ticks * rounds, None)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert 1 <= peak / (batch.observations.nbytes + batch.last_observations.nbytes) < 1.15


@pytest.mark.parametrize(
    "options", [fragments(2, 10), {"worker_class": VecWorker}], ids=["fragments", "episodes"]
)
def test_the_parent_neither_receives_nor_joins_frames_and_the_batch_owns_them(options):
    env, me = functools.partial(Faulty, None, 100_000), psutil.Process()
    gc.collect()
    n_mappings, n_files = n_shared_mappings(), me.num_fds()
    with make_sampler(Constant(), env, MultiprocessingSampler, n_workers=2, **options) as sampler:
        sampler.obtain_samples(0, 40, None)
        tracemalloc.start()
        try:
            batch = sampler.obtain_samples(0, 40, None)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 2.5 * batch.last_observations.nbytes < batch.observations.nbytes
        kept = pickle.loads(pickle.dumps(batch))
        others = [sampler.obtain_samples(0, 40, None) for _ in range(3)]
        for worker in me.children():
            assert n_shared_mappings(worker.pid) == 0
    assert_true_episodes(batch, len(batch))
    assert_batches_equal(batch, kept)
    with pytest.raises(ValueError, match="read-only"):
        batch.observations[0] = 1
    assert (n_shared_mappings(), me.num_fds()) == (n_mappings + 4, n_files)
    part = batch[0]
    del batch, others
    assert n_shared_mappings() == n_mappings + 1
    assert_true_episodes(part, 1)


@pytest.mark.slow
def test_5000_batches_run_out_of_nothing(monkeypatch):
    monkeypatch.setattr(batch_memory, "_LARGE_COLUMN_BYTES", 1)
    env, n_files = functools.partial(Faulty, None, 200), psutil.Process().num_fds()
    with make_sampler(Constant(), env, MultiprocessingSampler, **fragments(1, 5)) as sampler:
        batches = [sampler.obtain_samples(0, 1, None) for _ in range(5000)]
    assert n_shared_mappings() >= 5000 and psutil.Process().num_fds() <= n_files
    assert_true_episodes(batches[0], 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [fragments(1, 5), {}], ids=["fragments", "episodes"])
def test_a_batch_beyond_the_machine_is_refused_at_once(kind, options):
    env = functools.partial(Faulty, None, 100_000)
    with make_sampler(Constant(), env, kind, **options) as sampler:
        with pytest.raises(MemoryError, match=r"10,000,000,000 steps need .* Ask for fewer"):
            sampler.obtain_samples(0, 10**10, None)
        assert_true_episodes(sampler.obtain_samples(0, 1, None), 1)


def test_memory_that_runs_out_is_an_error_and_the_sampler_goes_on(launch):
    program = launch(
        """
        import psutil, resource
        arguments = dict(n_envs=1, timesteps_per_call=5)
        workers = factory(2, worker_class=FragmentWorker, worker_args=arguments)
        for kind in MultiprocessingSampler, CentralSampler:
            with kind(workers, Constant(), lambda: Faulty(None, 100_000)) as sampler:
                before = resource.getrlimit(resource.RLIMIT_AS)
                room = psutil.Process().memory_info().vms + 2**28
                resource.setrlimit(resource.RLIMIT_AS, (room, before[1]))
                try:
                    sampler.obtain_samples(0, 2000, None)
                except MemoryError as error:
                    print(error)
                assert_true_episodes(sampler.obtain_samples(0, 1, None), 2)
                resource.setrlimit(resource.RLIMIT_AS, before)
        """
    )
    shared, private = output_of(program).splitlines()
    assert "Cannot get 762.9 MiB of memory" in shared and "Unable to allocate" in private
