"""Many requests to each sampler with processes, while its workers are killed at random moments.

It exits with an error on a hang, a wrong batch, a process left over, or growth in memory or files.
"""

import argparse
import ctypes
import faulthandler
import functools
import gc
import random
import threading
import time
import warnings

import gymnasium
import numpy as np
import psutil

from benchmarks._timing import report
from trajkit.sampler import (
    CentralSampler,
    FragmentWorker,
    MultiprocessingSampler,
    SetTaskUpdate,
    VecWorker,
    WorkerFactory,
)

N_WORKERS, STEPS, SECONDS_TO_HANG, MEGABYTES = 2, 256, 60, 10
SAMPLERS = {
    "processes": MultiprocessingSampler,
    "central": CentralSampler,
    "lockstep": functools.partial(CentralSampler, overlap=False),
}


class Counter(gymnasium.Env):
    """Observes its step, a thousand times over, and pays its task."""

    observation_space = gymnasium.spaces.Box(0, 100, (1000,), np.float32)
    action_space = gymnasium.spaces.Box(0, np.inf, (1,), np.float32)
    task = 0.0

    def set_task(self, task):
        self.task = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._step, self._length = 0, self.np_random.integers(5, 30)
        return np.zeros(1000, np.float32), {}

    def step(self, action):
        self._step += 1
        observation = np.full(1000, self._step, np.float32)
        return observation, self.task, self._step == self._length, False, {}


class Constant:
    value = 0.0

    def get_actions(self, observations):
        return np.full((len(observations), 1), self.value, np.float32), {}

    def set_param_values(self, values):
        self.value = values["value"]


def check(batch, value, task, progress):
    """`progress` has the next step of each lane's episode, by lane and episode id."""
    batch.replace(rewards=batch.rewards)  # validates it
    assert batch.n_steps >= STEPS
    assert (batch.actions == value).all(), "steps from an old policy"
    assert (batch.rewards == task).all(), "steps from an old task"
    columns = [batch.provenance[key].tolist() for key in ("lane", "episode_id", "start_step")]
    for trajectory, lane, episode, start in zip(batch.split(), *columns):
        stop = start + trajectory.n_steps
        assert (np.arange(start, stop)[:, None] == trajectory.observations).all()
        assert (trajectory.last_observations == stop).all()
        last_episode, last_stop = progress.get(lane, (-1, 0))
        assert (episode, start) == (last_episode, last_stop) or (
            episode > last_episode and not start
        )
        progress[lane] = episode, stop


def usage():
    """The megabytes and open files of this process, and the megabytes of the largest worker."""
    gc.collect()
    # glibc keeps a few batches' worth of freed memory for each thread, which is no leak.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    me = psutil.Process()
    worker = max(child.memory_info().rss for child in me.children())
    return np.array([me.memory_info().rss / 1e6, me.num_fds(), worker / 1e6])


def soak(name, make_sampler, worker_class, worker_args, n_requests, n_kills, rng):
    factory = WorkerFactory(
        seed=0, n_workers=N_WORKERS, worker_class=worker_class, worker_args=worker_args
    )
    warm = n_requests // 10
    # Never two in a row, so that every victim is alive.
    doomed = set(rng.sample(range(warm + 1, n_requests - 2, 2), n_kills))
    progress, task, value, durations = {}, 0, 0, [0.0]
    with (
        make_sampler(factory, Constant(), Counter) as sampler,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        for index in range(n_requests):
            faulthandler.dump_traceback_later(SECONDS_TO_HANG, exit=True)
            agent_update = env_update = killer = None
            if rng.random() < 0.5:
                agent_update = {"value": (value := index), "ballast": np.zeros(100_000)}
            if rng.random() < 0.05:
                env_update = SetTaskUpdate(Counter, task := index)
            if index in doomed:
                # Before, during or after the request.
                victim = rng.choice(psutil.Process().children())
                killer = threading.Timer(rng.uniform(0, 1.3 * np.median(durations)), victim.kill)
                killer.start()
            start = time.perf_counter()
            if index % 2:
                batch = sampler.request(STEPS, agent_update, env_update).result()
            else:
                batch = sampler.obtain_samples(index, STEPS, agent_update, env_update)
            durations.append(time.perf_counter() - start)
            if killer is not None:
                killer.join()
            check(batch, value, task, progress)
            if index == warm:
                del batch
                before = usage()
        del batch
        memory, files, worker_memory = usage() - before
    faulthandler.cancel_dump_traceback_later()
    n_replaced = sum("takes over its share" in str(each.message) for each in caught)
    n_left = len(psutil.Process().children(recursive=True))
    note = f"{n_requests:,} requests, {n_kills} kills, {n_replaced} replacements"
    rows = [
        ("longest request, seconds", max(durations), SECONDS_TO_HANG),
        ("growth of the parent, MB", memory, MEGABYTES),
        ("growth of a worker, MB", worker_memory, MEGABYTES),
        ("growth in open files", files, 0),
        ("processes left", n_left, 0),
    ]
    for row, figure, limit in rows:
        report(f"Soak, {name}, {worker_class.__name__}: {row}", figure, at_most=limit, note=note)
        note = ""
    return all(figure <= limit for _, figure, limit in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=1, help="multiply the counts by this")
    parser.add_argument("--requests", type=int, default=2000, help="half of them for fragments")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    args = parser.parse_args()
    size = args.requests * args.scale // 2, args.kills * args.scale // 2, random.Random(args.seed)
    passed = [
        soak(name, SAMPLERS[name], worker_class, {"n_envs": 4, **more}, *size)
        for name in args.samplers
        for worker_class, more in [(FragmentWorker, {"timesteps_per_call": 32}), (VecWorker, {})]
    ]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
