"""CentralSampler when its processes are killed or stopped: real signals, at any point of a tick."""

import functools
import os
import random
import signal
import threading
import time

import numpy as np
import psutil
import pytest
from gymnasium.vector import SyncVectorEnv

from tests.sampler.central.parts import Frames, Seeded, Tearing
from tests.sampler.faults import (
    LENGTH,
    Constant,
    Faulty,
    arm,
    assert_all_end,
    assert_true_episodes,
    descendants,
    factory,
    marks,
    pids_in,
    wait_until,
)
from tests.sampler.test_processes import nothing_is_left  # noqa: F401
from trajkit import Collector, TrajectoryBatch, evaluate
from trajkit.policies import RandomPolicy
from trajkit.sampler import (
    CentralSampler,
    FragmentWorker,
    SetTaskUpdate,
    VecWorker,
    WorkerError,
    WorkerFactory,
)

pytestmark = pytest.mark.filterwarnings("error:Worker")
both = pytest.mark.parametrize("overlap", [True, False], ids=["overlap", "lockstep"])


@pytest.fixture
def start(tmp_path):
    """Makes samplers with two workers of two Faulty envs each, which look in `tmp_path`."""
    samplers = []

    def start(**options):
        workers = factory(2, worker_class=VecWorker, worker_args={"n_envs": 2})
        env = functools.partial(Faulty, tmp_path, 100_000)
        samplers.append(CentralSampler(workers, Constant(), env, **options))
        return samplers[-1]

    yield start
    for sampler in samplers:
        sampler.close()


def two_each(sampler, agent_update=None, env_update=None):
    return sampler.obtain_exact_trajectories(2, agent_update, env_update)


def assert_true_fragments(batch, progress, victims):
    """`progress` has each lane's open episode and its next step. Only `victims` may lose theirs."""
    origins = [batch.provenance[key].tolist() for key in ("lane", "episode_id", "start_step")]
    for part, lane, episode, start in zip(batch, *origins):
        stop = start + part.n_steps
        assert (part.observations == np.arange(start, stop)[:, None]).all()
        assert (part.last_observations == stop).all()
        if progress.get(lane) != (episode, start):
            assert start == 0 and episode not in progress["ids"]
            assert progress.get(lane) is None or lane // 2 in victims
        progress["ids"].add(episode)
        progress[lane] = None if part.terminals[-1] else (episode, stop)


@pytest.mark.slow
@both
def test_a_signal_at_any_moment_costs_only_that_workers_open_episodes(overlap):
    arguments = {"n_envs": 2, "timesteps_per_call": 20}
    workers = WorkerFactory(seed=0, n_workers=2, worker_class=FragmentWorker, worker_args=arguments)
    rng, progress = random.Random(0), {"ids": set()}
    with CentralSampler(workers, Constant(), Frames, overlap=overlap, timeout=2) as sampler:
        start = time.perf_counter()
        batch = sampler.obtain_samples(0, 80, None)
        seconds = time.perf_counter() - start
        assert_true_fragments(batch, progress, ())
        for number in [signal.SIGKILL] * 5 + [signal.SIGSTOP]:
            victim = rng.randrange(2)
            pid = batch.episode_infos["pid"][batch.provenance["lane"] // 2 == victim][-1]
            timer = threading.Timer(rng.uniform(0, seconds / 2), os.kill, (pid, number))
            with pytest.warns(RuntimeWarning, match=f"Worker {victim} (was killed|took)") as caught:
                timer.start()
                while not caught:
                    batch = sampler.obtain_samples(0, 80, None)
                    assert batch.n_steps >= 80
                    assert_true_fragments(batch, progress, [victim])
            assert len(caught) == 1
            assert_all_end({int(pid)})
            assert_true_fragments(batch := sampler.obtain_samples(0, 80, None), progress, [victim])
            assert batch.n_steps == 80


@both
def test_no_torn_frame_reaches_a_batch(tmp_path, overlap):
    workers = factory(2, worker_class=VecWorker, worker_args={"n_envs": 2})
    env = functools.partial(Tearing, tmp_path, 1000)
    with CentralSampler(workers, Constant(), env, overlap=overlap) as sampler:
        arm(tmp_path, "tear")
        with pytest.warns(RuntimeWarning, match="killed by signal 9"):
            assert_true_episodes(sampler.obtain_exact_trajectories(3, None), 6)


@pytest.mark.slow
def test_a_worker_that_dies_comes_back_with_the_latest_updates(start, tmp_path):
    sampler = start(timeout=2)
    faults = {"kill": "signal 9", "fork_and_kill": "signal 9", "hang": "longer than timeout=2"}
    for value, (fault, reason) in enumerate(faults.items(), 1):
        before = pids_in(two_each(sampler, Constant(-1), SetTaskUpdate(Faulty, float(value))))
        arm(tmp_path, fault)
        with pytest.warns(RuntimeWarning, match=reason) as caught:
            batch = two_each(sampler, {"value": value})
        assert_true_episodes(batch, 4, action=value, task=value)
        assert len(caught) == len(before & pids_in(two_each(sampler))) == 1
    assert_all_end(marks(tmp_path, "fork"))
    os.kill(pids_in(two_each(sampler)).pop(), signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="signal 9"):
        assert_true_episodes(
            two_each(sampler, None, SetTaskUpdate(Faulty, 9.0)), 4, action=3, task=9
        )


def test_errors_spare_the_workers_and_one_that_always_exits_is_given_up(start, tmp_path):
    sampler = start(max_restarts=1)
    before = pids_in(two_each(sampler))
    for fault, message in [
        ("raise", r"(?s)Worker \d raised LookupError: the simulator.*in _raise"),
        ("unpicklable_info", "Cannot pickle a step's results"),
        ("unloadable_info", "Cannot unpickle a worker's results"),
    ]:
        arm(tmp_path, fault)
        with pytest.raises(WorkerError, match=message):
            two_each(sampler)
        assert_true_episodes(batch := two_each(sampler), 4)
        assert pids_in(batch) == before
    arm(tmp_path, "exit", always=True)
    with (
        pytest.warns(RuntimeWarning, match="exited with status 7"),
        pytest.raises(WorkerError, match=r"exited with status 7.*max_restarts=1"),
    ):
        two_each(sampler)
    (tmp_path / "always.exit").unlink()
    assert_true_episodes(two_each(sampler), 4)


@pytest.mark.slow
def test_waiting_burns_no_cpu_and_close_ends_a_pending_request(start, tmp_path):
    sampler = start()
    workers = pids_in(two_each(sampler))
    arm(tmp_path, "hang")
    future = sampler.request(4 * LENGTH, None)
    wait_until(lambda: marks(tmp_path, "struck"))
    idle = psutil.Process(*workers - marks(tmp_path, "struck"))
    before = time.process_time() + sum(idle.cpu_times()[:2])
    time.sleep(1)
    assert time.process_time() + sum(idle.cpu_times()[:2]) - before < 0.1
    sampler.close()
    with pytest.raises(RuntimeError, match="closed before the request was done"):
        future.result(0)
    assert_all_end(workers)


@pytest.mark.slow
def test_ctrl_c_then_a_killed_parent_with_a_tiny_dev_shm(launch, with_tiny_shm, tmp_path):
    program = launch(
        """
        sampler = CentralSampler(factory(2), Constant(), lambda: Faulty(here, 100_000))
        for _ in range(2):
            assert_true_episodes(sampler.obtain_exact_trajectories(2, None), 4)
            arm(here, "hang")
            try:
                sampler.obtain_exact_trajectories(1, None)
            except KeyboardInterrupt:
                print("interrupted")
        """,
        *with_tiny_shm,
    )
    wait_until(lambda: marks(tmp_path, "struck"))
    first = descendants(program)
    os.killpg(program.pid, signal.SIGINT)
    assert program.stdout.readline() == "interrupted\n"
    assert_all_end(first)
    wait_until(lambda: len(marks(tmp_path, "struck")) == 2)
    second = descendants(program)
    program.kill()
    assert len(second) == 2
    assert_all_end(second)


class Counter:
    """Acts with the number of steps that each lane's episode has had."""

    def __init__(self):
        self.counts = 0

    def reset(self, do_resets):
        self.counts = np.where(do_resets, 0, self.counts)

    def get_actions(self, observations):
        self.counts = self.counts + 1
        return (self.counts[:, None] - 1).astype(np.float32), {}


def faulty_vector(folder):
    return SyncVectorEnv([lambda: Faulty(folder)] * 2, autoreset_mode="SameStep")


@pytest.mark.parametrize(
    ("ticks", "n_workers", "overlap", "make"),
    [
        (10, 2, True, Faulty),
        pytest.param(7, 2, False, functools.partial(Faulty, width=50_000), marks=pytest.mark.slow),
        pytest.param(1, 2, True, Faulty, marks=pytest.mark.slow),
        pytest.param(3, 1, False, Faulty, marks=pytest.mark.slow),
        pytest.param(6, 2, True, faulty_vector, marks=pytest.mark.slow),
    ],
)
def test_a_collector_s_batch_is_full_though_a_worker_is_lost(
    tmp_path, ticks, n_workers, overlap, make
):
    n_lanes, progress, batches = 2 * n_workers, {"ids": set()}, []
    options = {"n_envs": n_lanes, "n_workers": n_workers, "overlap": overlap, "seed": 0}
    env, steps = functools.partial(make, tmp_path), ticks * n_lanes
    with Collector(env, Counter(), steps=steps, sampler_class=CentralSampler, **options) as sampled:
        batches.append(sampled.collect())
        arm(tmp_path, "kill")
        with pytest.warns(RuntimeWarning, match="signal 9") as caught:
            batches += [sampled.collect() for _ in range(6)]
    [victim] = [int(str(each.message).split()[1]) for each in caught]
    for batch in batches:
        assert batch.n_steps == steps
        assert batch.to_time_major().rewards.shape == (ticks, n_lanes)
        assert (np.diff(batch.provenance["lane"]) >= 0).all()
        assert (batch.actions[:, 0] == batch.observations[:, 0]).all()
        assert_true_fragments(batch, progress, [victim])
    joined = TrajectoryBatch.concatenate(*batches).join_fragments()
    assert joined.lengths.max() == LENGTH and set(joined.lengths[joined.is_whole]) == {LENGTH}
    assert len(set(joined.provenance["stream_id"])) == 1


@pytest.mark.slow
def test_an_evaluation_is_the_same_though_a_worker_is_lost(tmp_path):
    def play():
        env = functools.partial(Seeded, tmp_path)
        options = {"n_workers": 2, "sampler_class": CentralSampler}
        return evaluate(RandomPolicy(env()), env, 4, seed=0, **options)

    expected = play()
    arm(tmp_path, "kill")
    with pytest.warns(RuntimeWarning, match="signal 9"):
        assert play() == expected
