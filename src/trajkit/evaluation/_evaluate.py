"""evaluate."""

import os
from typing import overload

from trajkit.data import TrajectoryBatch
from trajkit.evaluation._play import SamplerClass, play
from trajkit.evaluation._results import in_one_lane, in_order
from trajkit.policies import PerAgentPolicy
from trajkit.policies._shared import Policy
from trajkit.sampler import MultiAgentBatch


@overload
def evaluate(  # type: ignore[overload-overlap]
    policy: PerAgentPolicy, env: object, n_episodes: int, *, seed: int | None, **options: object
) -> MultiAgentBatch: ...
@overload
def evaluate(
    policy: Policy,
    env: object,
    n_episodes: int,
    *,
    seed: int | None,
    n_workers: int = ...,
    deterministic: bool = ...,
    max_episode_length: int | None = ...,
    sampler_class: SamplerClass | None = ...,
    progress: bool = ...,
    n_envs: int = ...,
    video: str | os.PathLike[str] | None = ...,
    **sampler_options: object,
) -> TrajectoryBatch: ...
def evaluate(  # type: ignore[misc]
    policy: Policy,
    env: object,
    n_episodes: int,
    *,
    seed: int | None,
    n_workers: int = 1,
    deterministic: bool = True,
    max_episode_length: int | None = None,
    sampler_class: SamplerClass | None = None,
    progress: bool = False,
    n_envs: int = 1,
    video: str | os.PathLike[str] | None = None,
    **sampler_options: object,
) -> TrajectoryBatch | MultiAgentBatch:
    """Play exactly `n_episodes` whole episodes. A game gives a mapping from agent to batch.

    Episode k is trajectory k, or has `game_id` k, and its env is seeded from `(seed, k)`. With one
    lane per worker, the policy and the global generators are seeded that way too, and the batch is
    the same for any number of workers. The policy and the env are copied, and are not changed.

    That takes an env whose episodes do not depend on earlier ones, and a network that rounds alike
    with any number of threads. In `provenance`, `episode_id` is k and `lane` is always 0.

    Args:
        policy: Any policy. For a game, a PerAgentPolicy or one that every agent plays.
        env: An env, a game, a constructor, a Gymnasium id or an EnvUpdate. With a list of them,
            episode k is in `env[k % len(env)]`. Their spaces must agree, except in the bounds of
            Boxes, of which the batch's spec has the widest. A VectorEnv is copied only if a sampler
            is using it. Its n lanes override `n_envs`: lane i plays episodes i, i + n and so on,
            and only the first is seeded. An ExistingEnvUpdate's env is never copied.
        n_episodes: The number of episodes, or of games.
        seed: Decides the episodes. None gives different ones each time.
        n_workers: The number of workers. With more than one, each runs in its own process.
        deterministic: Execute the agent info's `mode`, else its `mean`, else the sampled action.
            The other infos, such as `log_prob`, still describe the sampled one. Wrappers of your
            own get that action, and their result is executed.
        max_episode_length: Episodes time out at this or the env's own limit.
        sampler_class: By default, LocalSampler for one worker and MultiprocessingSampler for more.
            CentralSampler and VecSampler act for all workers' lanes in one call. Give those two as
            the class itself, not inside a function. CentralSampler's lanes wait for one another
            after each episode, and it takes neither vector envs nor games.
        progress: Show a progress bar.
        n_envs: The total number of lanes; each worker has at least one. A worker's lanes share a
            policy call and the global generators. So the batch depends on `n_envs` and `n_workers`
            only if the env draws from the global generators, or if the policy draws random numbers
            or lets one row affect another.
        video: A .gif or .mp4 file for the first episode. It needs `trajkit[video]`, and a Gymnasium
            id or a single env or game with `render_mode="rgb_array"`. That episode is played in
            this process. A GIF is held in memory, and shows at most 50 frames a second.
        **sampler_options: For the sampler, such as `on_device`, or a `timeout` for all of a
            worker's episodes. `teams`, `mask_from_info` and `record_state` are as for
            MultiAgentWorker.
    """
    parts = play(
        policy,
        env,
        n_episodes,
        seed=seed,
        n_envs=n_envs,
        n_workers=n_workers,
        deterministic=deterministic,
        max_episode_length=max_episode_length,
        sampler_class=sampler_class,
        progress=progress,
        video=video,
        sampler_options=sampler_options,
    )
    samples = in_order(list(parts))
    return in_one_lane(samples) if isinstance(samples, TrajectoryBatch) else samples
