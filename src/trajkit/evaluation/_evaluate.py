"""evaluate."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from trajkit._util.arguments import check_count, check_seed
from trajkit._util.streams import (
    derived_seed,
    seed_sequence,
)
from trajkit.data import TrajectoryBatch
from trajkit.evaluation._central import play_merged
from trajkit.evaluation._deterministic import executing
from trajkit.evaluation._single import check_single
from trajkit.evaluation._tasks import join_tasks
from trajkit.evaluation._worker import EpisodeWorker, PlayBlocks
from trajkit.policies._shared import Policy, batched
from trajkit.sampler import (
    CentralSampler,
    LocalSampler,
    MultiprocessingSampler,
    Sampler,
    VecSampler,
    VecWorker,
    WorkerFactory,
)
from trajkit.sampler._shared import run_jobs

# With a progress bar, the work is dealt in about this many parts.
_N_WAVES = 20


def evaluate(
    policy: Policy,
    env: object,
    n_episodes: int,
    *,
    seed: int | None,
    n_workers: int = 1,
    deterministic: bool = True,
    max_episode_length: int | None = None,
    sampler_class: Callable[..., Sampler] | None = None,
    progress: bool = False,
    **sampler_options: Any,
) -> TrajectoryBatch:
    """Exactly `n_episodes` whole episodes, the same for any number of workers.

    For episode k, which is trajectory k, the env, the policy and the global generators are seeded
    from `(seed, k)`. The policy and the env are copied, and stay as they were.

    Args:
        policy: Policy policy.
        env: An env, a constructor, a Gymnasium id or an EnvUpdate. With a list of them, episode k
            is in `env[k % len(env)]`. Their spaces must agree, except in the bounds of Boxes, of
            which the batch's spec has the widest.
        n_episodes: How many.
        seed: None gives other episodes each time.
        n_workers: Each has one lane.
        deterministic: Execute the agent info's `mode`, else its `mean`, else the sampled action.
            The other infos, such as `log_prob`, still describe the sampled one.
        max_episode_length: Episodes time out at this or the env's own limit.
        sampler_class: By default, LocalSampler for one worker and MultiprocessingSampler for more.
            CentralSampler and VecSampler act for all workers in one call. Their episodes are the
            same too, unless the policy draws, or its rows depend on how many there are.
        progress: Show a progress bar.
        **sampler_options: For the sampler, such as `timeout`.
    """
    waves = play_in_blocks(
        policy,
        env,
        n_episodes,
        seed=seed,
        n_lanes=1,
        n_workers=n_workers,
        deterministic=deterministic,
        max_episode_length=max_episode_length,
        sampler_class=sampler_class,
        progress=progress,
        **sampler_options,
    )
    batch = join_tasks(list(waves))
    assert batch.provenance is not None
    order = batch.provenance["episode_id"].argsort()
    return batch if (order == np.arange(len(batch))).all() else batch[order]


def play_in_blocks(
    policy: Policy,
    env: object,
    n_episodes: int,
    *,
    seed: int | None,
    n_lanes: int,
    deterministic: bool,
    max_episode_length: int | None,
    n_workers: int = 1,
    sampler_class: Callable[..., Sampler] | None = None,
    progress: bool = False,
    **sampler_options: Any,
) -> Iterator[TrajectoryBatch]:
    """The episodes of `evaluate`, in parts, with blocks of `n_lanes` that run side by side.

    The policy and the global generators are seeded once a block. A list of envs needs one lane.
    """
    n_episodes = check_count("n_episodes", n_episodes)
    n_workers = check_count("n_workers", n_workers)
    envs = list(env) if isinstance(env, list | tuple) else [env]
    if not envs or any(each is None or isinstance(each, list | tuple) for each in envs):
        raise ValueError(f"Expected an env, or a flat list of at least one, but got {env!r}")
    for each in envs:
        check_single(each)
    batched(policy)  # refuses what is not a policy, before any worker starts
    n_lanes = min(n_lanes, n_episodes)
    blocks = [range(n_episodes)[start : start + n_lanes] for start in range(0, n_episodes, n_lanes)]
    if sampler_class is None:
        sampler_class = LocalSampler if n_workers == 1 else MultiprocessingSampler
    n_workers = min(n_workers, len(blocks))
    entropy = cast(int, seed_sequence(check_seed(seed)).entropy)
    if _merges_workers(sampler_class):
        merged = WorkerFactory(
            seed=derived_seed(entropy),
            max_episode_length=max_episode_length,
            n_workers=n_workers,
            worker_class=VecWorker,
            worker_args={"n_envs": n_lanes},
        )
        agent = executing(policy, deterministic)
        make = functools.partial(sampler_class, merged, agent, **sampler_options)
        with _progress_bar(n_episodes, progress) as advance:
            for batch in play_merged(make, envs, n_episodes, n_workers * n_lanes, entropy):
                advance(len(batch))
                yield batch
        return
    factory = WorkerFactory(
        seed=0,
        max_episode_length=max_episode_length,
        n_workers=n_workers,
        worker_class=EpisodeWorker,
        # Apart from the factory's seed, which changes when a worker is replaced.
        worker_args={
            "entropy": entropy,
            "n_lanes": n_lanes,
            "deterministic": deterministic,
        },
    )
    size = n_workers * -(-len(blocks) // (n_workers * (_N_WAVES if progress else 1)))
    with (
        sampler_class(factory, policy, [envs] * n_workers, **sampler_options) as sampler,
        _progress_bar(n_episodes, progress) as advance,
    ):
        for start in range(0, len(blocks), size):
            wave = blocks[start : start + size]
            shares = filter(None, [wave[worker::n_workers] for worker in range(n_workers)])
            jobs = {worker: PlayBlocks(share) for worker, share in enumerate(shares)}
            batch = join_tasks(run_jobs(sampler, jobs))
            advance(len(batch))
            assert batch.provenance is not None
            yield batch if n_workers == 1 else batch[batch.provenance["episode_id"].argsort()]


def _merges_workers(sampler_class: object) -> bool:
    return isinstance(sampler_class, type) and issubclass(
        sampler_class, CentralSampler | VecSampler
    )


@contextlib.contextmanager
def _progress_bar(total: int, is_shown: bool) -> Iterator[Callable[[int], object]]:
    if not is_shown:  # even a disabled bar warns in a notebook that has no widgets
        yield lambda count: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit="episode", leave=False) as bar:
        yield bar.update
