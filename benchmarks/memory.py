"""Peak resident memory while sampling images, over the size of the batch. For Linux.

Each row runs in a new process, and counts what the peak adds to the memory of a started sampler,
in the parent and its workers together. The batch is read, so that it is resident in the parent
wherever it was written.
"""

import multiprocessing
import re
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import psutil

from benchmarks._timing import arguments, report
from trajkit.envs import spec_of
from trajkit.policies import RandomPolicy
from trajkit.sampler import (
    CentralSampler,
    FragmentWorker,
    LocalSampler,
    MultiprocessingSampler,
    VecSampler,
    VecWorker,
    WorkerFactory,
)

LANES, STEPS = 8, 8192
FRAGMENTS_TARGET, EPISODES_TARGET = 1.3, 2.2
# The sampler; its workers; the rollouts of fragments from each, or None for whole episodes.
ROWS = [
    (LocalSampler, 1, 1),
    (LocalSampler, 1, 8),
    (LocalSampler, 1, None),
    (LocalSampler, 2, 1),
    (LocalSampler, 2, 512),
    (VecSampler, 2, 1),
    (CentralSampler, 2, 1),
    (MultiprocessingSampler, 2, 1),
    (MultiprocessingSampler, 2, 8),
    (MultiprocessingSampler, 2, None),
]


class Images(gymnasium.Env):
    """Stacks of four 84x84 frames, in episodes of 100 to 200 steps."""

    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._left = int(self.np_random.integers(100, 201))
        return self._observe(), {}

    def step(self, action):
        self._left -= 1
        return self._observe(), 1.0, not self._left, False, {}

    def _observe(self):
        return np.full(self.observation_space.shape, self._left, np.uint8)


def status(pid, field):
    text = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", text)[1])


def peaks(sampler_class, n_workers, n_rollouts, n_steps):
    """The parent's peak and that of all processes together, in batches; and a batch's bytes."""
    worker_args = {"n_envs": LANES}
    if n_rollouts:
        worker_args["timesteps_per_call"] = n_steps // (LANES * n_workers * n_rollouts)
    factory = WorkerFactory(
        seed=0,
        n_workers=n_workers,
        max_episode_length=200,
        worker_class=FragmentWorker if n_rollouts else VecWorker,
        worker_args=worker_args,
    )
    with sampler_class(factory, RandomPolicy(spec_of(Images)), Images) as sampler:
        pids = [psutil.Process().pid, *(child.pid for child in psutil.Process().children())]
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before = [status(pid, "VmRSS") for pid in pids]
        sizes, totals, is_done = [], [], threading.Event()

        def watch():  # the kernel keeps no peak of a sum
            while not is_done.wait(0.001):
                totals.append(sum(status(pid, "VmRSS") for pid in pids) - sum(before))

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        for _ in range(3):  # so that what one call leaves behind counts too
            batch = sampler.obtain_samples(0, n_steps, None)
            sizes.append(batch.observations.nbytes + batch.last_observations.nbytes)
            batch.observations.max()
            del batch
        is_done.set()
        watcher.join()
    parent = status("self", "VmHWM") - before[0]
    return parent / max(sizes), max(parent, *totals) / max(sizes), max(sizes)


def main():
    args = arguments(__doc__).parse_args()
    for sampler_class, n_workers, n_rollouts in ROWS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            work = pool.submit(peaks, sampler_class, n_workers, n_rollouts, STEPS * args.scale)
            parent, total, size = work.result()
        kind = f"{n_rollouts} x fragments" if n_rollouts else "episodes"
        note = f"a batch is {size / 1e6:,.0f} MB"
        report(
            f"Peak memory, {sampler_class.__name__}, {n_workers} x {kind}",
            total,
            at_most=FRAGMENTS_TARGET if n_rollouts else EPISODES_TARGET,
            note=note
            if sampler_class in (LocalSampler, VecSampler)
            else f"{note}; the parent alone {parent:.2f}",
        )


if __name__ == "__main__":
    main()
