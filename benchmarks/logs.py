"""Performance logs of 1M steps in 10,000 episodes, in units of `observations.copy()`."""

import functools
import statistics
from collections.abc import Callable

import numpy as np
from dowel import tabular
from gymnasium.spaces import Box, Discrete

from benchmarks._timing import arguments, interleave, ratio, report
from trajkit import TrajectoryBatch, log_multitask_performance, log_performance
from trajkit.performance import EpisodeTracker
from trajkit.testing import make_env_spec

N_TASKS = 50
DISCOUNT = 0.99


def make_fields(n_episodes: int) -> dict:
    """Whole episodes of uneven lengths, 100 steps on average, with a float `success`."""
    rng = np.random.default_rng(0)
    n_steps = 100 * n_episodes
    cuts = np.sort(rng.choice(n_steps - 1, n_episodes - 1, replace=False)) + 1
    terminals = np.zeros(n_steps, bool)
    terminals[np.append(cuts, n_steps) - 1] = True
    episodes = np.arange(n_episodes)
    return {
        "env_spec": make_env_spec(Box(-np.inf, np.inf, (17,)), Discrete(4)),
        "observations": rng.random((n_steps, 17), np.float32),
        "last_observations": rng.random((n_episodes, 17), np.float32),
        "actions": rng.integers(4, size=n_steps),
        "rewards": rng.normal(size=n_steps),
        "env_infos": {"success": (rng.random(n_steps) < 0.01).astype(float)},
        "agent_infos": {},
        "terminals": terminals,
        "lengths": np.diff(cuts, prepend=0, append=n_steps),
        "provenance": {
            "episode_id": episodes,
            "start_step": np.zeros_like(episodes),
            "lane": episodes % 16,
            "policy_version": np.zeros_like(episodes),
        },
    }


def on_fresh(batch: TrajectoryBatch, work: Callable, repeats: int) -> Callable[[], object]:
    """A job that gets a new batch object each round, so that nothing cached on it helps."""
    batches = [batch.replace() for _ in range(repeats + 1)]
    return lambda: work(batches.pop())


def main() -> None:
    args = arguments(__doc__).parse_args()
    batch = TrajectoryBatch(**make_fields(10_000 * args.scale))
    ids = np.repeat(np.random.default_rng(1).integers(N_TASKS, size=len(batch)), batch.lengths)
    names = np.array([f"pick-and-place-{task}" for task in range(N_TASKS)])
    by_id = batch.replace(env_infos={**batch.env_infos, "task_id": ids})
    by_name = batch.replace(env_infos={**batch.env_infos, "task_name": names[ids]})
    log = functools.partial(log_performance, 0, discount=DISCOUNT)
    log_tasks = functools.partial(
        log_multitask_performance, 0, discount=DISCOUNT, name_map=dict(enumerate(names.tolist()))
    )
    rows = {
        "log_performance": (batch, log, 1),
        "50-task log, by task_id": (by_id, log_tasks, 2),
        "50-task log, by task_name": (by_name, log_tasks, 2),
        "EpisodeTracker and log_performance, 64-step fragments": (
            batch.chunk(64),
            lambda fragments: log(EpisodeTracker(DISCOUNT).update(fragments)),
            None,
        ),
    }
    work = {row: on_fresh(data, job, args.repeats) for row, (data, job, _) in rows.items()}
    seconds = interleave({"copy": batch.observations.copy, **work}, args.repeats)
    assert tabular.as_dict["Evaluation/NumTrajs"] == len(batch)
    assert sum(tabular.as_dict[f"{name}/NumTrajs"] for name in names) == len(batch)

    milliseconds = {row: 1000 * statistics.median(times) for row, times in seconds.items()}
    for row, (_, _, target) in rows.items():
        note = f"{milliseconds[row]:.1f} ms; a copy takes {milliseconds['copy']:.1f} ms"
        report(row, ratio(seconds[row], seconds["copy"]), at_most=target, note=note)


if __name__ == "__main__":
    main()
