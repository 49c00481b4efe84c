"""What a request costs the parent process, in CPU time.

Each cost is a difference between two kinds of request, so the time that workers take is not in it.
"""

import statistics
import time

import gymnasium
import numpy as np

from benchmarks._timing import arguments, report
from benchmarks._workloads import start_ray
from trajkit.sampler import FragmentWorker, MultiprocessingSampler, RaySampler, WorkerFactory

LANES, TICKS, MEGABYTES = 4, 4, 4


class Blank(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, n_bytes):
        self.observation_space = gymnasium.spaces.Box(0, 255, (n_bytes,), np.uint8)
        self._observation = np.ones(n_bytes, np.uint8)

    def reset(self, *, seed=None, options=None):
        return self._observation, {}

    def step(self, action):
        return self._observation, 0.0, False, False, {}


class Idle:
    def get_actions(self, observations):
        return np.zeros(len(observations), np.int64), {}

    def set_param_values(self, values):
        pass


def cpu_seconds(sampler, n_weight_bytes, n_calls, repeats):
    """The parent's CPU time for a request, in all its threads."""
    weights, rounds = np.ones(n_weight_bytes, np.uint8), []
    for _ in range(repeats + 1):
        start = time.process_time()
        for _ in range(n_calls):
            sampler.obtain_samples(0, 1, weights)
        rounds.append((time.process_time() - start) / n_calls)
    return statistics.median(rounds[1:])


def costs(sampler_class, n_workers, repeats):
    """Seconds for a small request; and what a megabyte of weights, or of each reply, adds."""
    worker_args = {"n_envs": LANES, "timesteps_per_call": TICKS}
    factory = WorkerFactory(
        seed=0, n_workers=n_workers, worker_class=FragmentWorker, worker_args=worker_args
    )
    with sampler_class(factory, Idle(), Blank(16)) as sampler:
        small = cpu_seconds(sampler, 1000, 20, repeats)
        sending = cpu_seconds(sampler, MEGABYTES * 10**6, 2, repeats)
        # A reply has an observation for each step, and a last one for each lane.
        sampler.obtain_samples(0, 1, None, Blank(MEGABYTES * 10**6 // (LANES * (TICKS + 1))))
        receiving = cpu_seconds(sampler, 1000, 2, repeats)
    return np.array([small, (sending - small) / MEGABYTES, (receiving - small) / MEGABYTES])


def main():
    parser = arguments(__doc__)
    parser.add_argument("--workers", type=int, default=16, help="compared with 2 workers")
    parser.add_argument("--ray", action="store_true", help="RaySampler instead, on its own Ray")
    args = parser.parse_args()
    n_workers = args.workers * args.scale
    if n_workers <= 2:
        parser.error("--workers must be more than 2")
    sampler_class = RaySampler if args.ray else MultiprocessingSampler
    if args.ray:
        start_ray(n_workers)
    few, many = (costs(sampler_class, count, args.repeats) for count in (2, n_workers))
    each = (many - few) / (n_workers - 2)
    rows = {
        "ms for a small request to 2 workers": 1e3 * few[0],
        "ms for each further worker": 1e3 * each[0],
        "ms a MB of weights, to 2 workers": 1e3 * few[1],
        "ms a MB of weights, each further worker": 1e3 * each[1],
        "ms a MB of batch": 1e3 * many[2] / n_workers,
    }
    for row, value in rows.items():
        report(f"{sampler_class.__name__}: {row}", value)


if __name__ == "__main__":
    main()
