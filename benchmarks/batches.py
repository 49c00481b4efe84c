"""Operations on a large TrajectoryBatch, and the time that `import trajkit` takes."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable

import numpy as np
from gymnasium.spaces import Box

from benchmarks._timing import arguments, interleave, ratio, report
from trajkit import TrajectoryBatch
from trajkit.testing import make_env_spec, make_trajectory_batch

TARGETS = {"next_observations": 1.5, "split": 4, "concatenate": 4}


def make_batch(episodes: int, **options: object) -> TrajectoryBatch:
    """HalfCheetah's spaces, and episodes of 50 to 150 steps, 100 on average."""
    spread = np.random.default_rng(0).integers(0, 51, episodes // 2)
    spec = make_env_spec(Box(-1, 1, (17,)), Box(-1, 1, (6,)))
    return make_trajectory_batch(np.r_[100 - spread, 100 + spread], env_spec=spec, **options)


def operations(label: str, batch: TrajectoryBatch, repeats: int, targets: dict[str, float]) -> None:
    """Each timed call gets a batch object that has cached nothing."""
    fresh = [batch.replace() for _ in range(2 * (repeats + 1))]
    parts = batch.split()  # concatenate caches nothing on its arguments
    work: dict[str, Callable[[], object]] = {
        "copy": batch.observations.copy,
        "next_observations": lambda: fresh.pop().next_observations,
        "split": lambda: fresh.pop().split(),
        "concatenate": lambda: TrajectoryBatch.concatenate(*parts),
    }
    seconds = interleave(work, repeats)
    unit = seconds.pop("copy")
    for name, times in seconds.items():
        note = (
            f"{1e3 * statistics.median(times):.1f} ms; copy {1e3 * statistics.median(unit):.1f} ms"
        )
        row = f"{name}, {label}, of observations.copy()"
        report(row, ratio(times, unit), at_most=targets.get(name), note=note)


def imports(repeats: int) -> None:
    """Timed inside each new interpreter, so that its own start-up does not dilute the ratio."""
    seconds: dict[str, list[float]] = {"numpy": [], "trajkit": []}
    for _ in range(repeats + 1):
        for module, times in seconds.items():
            code = f"from time import perf_counter as t; s = t(); import {module}; print(t() - s)"
            environment = {**os.environ, "OMP_NUM_THREADS": "1"}
            times.append(
                float(subprocess.check_output([sys.executable, "-c", code], env=environment))
            )
    numpy, trajkit = (times[1:] for times in seconds.values())
    note = (
        f"{1e3 * statistics.median(trajkit):.0f} ms; numpy {1e3 * statistics.median(numpy):.0f} ms"
    )
    report("import trajkit, of import numpy", ratio(trajkit, numpy), at_most=1.5, note=note)


def main() -> None:
    args = arguments(__doc__).parse_args()
    episodes = 10_000 * args.scale
    plain = make_batch(episodes, env_infos={}, agent_infos={})
    operations("no infos", plain, args.repeats, TARGETS)
    # What a sampler adds to each trajectory, and two infos a step. Time grows with the columns.
    sampled = make_batch(
        episodes,
        env_infos={"success": plain.rewards > 2},
        agent_infos={"log_prob": plain.rewards.astype(np.float32)},
        provenance=True,
        history=True,
    )
    del plain
    operations("as sampled", sampled, args.repeats, TARGETS)
    imports(args.repeats)


if __name__ == "__main__":
    main()
