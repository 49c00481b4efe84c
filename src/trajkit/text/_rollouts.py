"""Playing groups of episodes, each at its own pace."""

import asyncio
import contextlib
import logging
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal

from trajkit._util.arguments import check_count, check_seconds, check_seed
from trajkit.data import TrajectoryBatch
from trajkit.text._batch import to_batch
from trajkit.text._episode import Episode, Job, MakeEnv
from trajkit.text._protocols import ChatFormat, Model
from trajkit.text._running import run_to_end


def rollouts(
    make_env: MakeEnv,
    model: Model,
    chat: ChatFormat,
    tasks: Iterable[object],
    *,
    group_size: int,
    seed: int | None,
    max_turns: int,
    max_tokens: int,
    concurrency: int = 64,
    timeout: float | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    progress: bool | None = None,
) -> TrajectoryBatch:
    """Play `group_size` episodes of each task. A turn is a step, and its action is the reply.

    Episode j of task k is trajectory `k * group_size + j`, and `episode_infos["group"]` is k.
    `agent_infos` has each turn's new `context`, its sampled `tokens` and `logprobs`, and its
    `finish_reason`. `episode_infos` also has the reset's info, `reset_seed`, `group_size`,
    `n_failed`, `n_reply_tokens` and `n_cut_replies`; and `group_id` and `played_group`, which keep
    the groups of joined calls apart.

    Timing decides only `timeout` and a model's rounding. Where an event loop is running already,
    the episodes run in another thread.

    Args:
        make_env: `make_env(task)` gives a new env with Gymnasium's `reset` and `step`, whose
            observations are text. It is closed at the end. Any of these calls may be async, and one
            that waits should be. It has global generators of its own, also in tasks that it starts,
            but not in threads.
        model: `await model(prompt_tokens, max_tokens=..., seed=...)` gives a Completion.
        chat: Has `encode(observation, previous)` and `decode(tokens)`, as Chat does.
        tasks: Any objects, for `make_env`.
        group_size: The episodes of a task. They share a reset seed, and must start alike.
        seed: Decides the seeds of resets and replies, so give each call another.
        max_turns: An episode that reaches it ends with TIMEOUT.
        max_tokens: For one reply. One that is cut still goes to the env.
        concurrency: The most episodes that run at once.
        timeout: The seconds after which an episode fails. It cannot stop a plain call.
        on_error: "skip" leaves out an episode that fails, logs why, and counts it in its group's
            `episode_infos["n_failed"]`. A group that fails wholly still raises.
        progress: Show a progress bar. By default, only in a terminal or a notebook.

    Raises:
        RuntimeError: An episode failed. The message has the episode, the turn and the cause.
        ValueError: The same, where the cause is a ValueError, as it is for bad data.
    """
    work = rollouts_async(
        *(make_env, model, chat, tasks),
        group_size=group_size,
        seed=seed,
        max_turns=max_turns,
        max_tokens=max_tokens,
        concurrency=concurrency,
        timeout=timeout,
        on_error=on_error,
        progress=progress,
    )
    return run_to_end(work)


async def rollouts_async(
    make_env: MakeEnv,
    model: Model,
    chat: ChatFormat,
    tasks: Iterable[object],
    *,
    group_size: int,
    seed: int | None,
    max_turns: int,
    max_tokens: int,
    concurrency: int = 64,
    timeout: float | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    progress: bool | None = None,
) -> TrajectoryBatch:
    """`rollouts`, in the running event loop. Cancelling it ends the episodes and closes envs."""
    if isinstance(tasks, str | bytes | Mapping) or not (listed := list(tasks)):
        raise ValueError(f"tasks must be a list of at least one task, but got {tasks!r:.80}")
    if on_error not in ("raise", "skip"):
        raise ValueError(f'on_error must be "raise" or "skip", but got {on_error!r}')
    if not callable(make_env):
        raise TypeError(f"make_env must be a function from a task to a new env, not {make_env!r}")
    seed = check_seed(seed)
    job = Job(
        *(make_env, model, chat, listed),
        group_size=check_count("group_size", group_size),
        seed=secrets.randbits(64) if seed is None else seed,
        max_turns=check_count("max_turns", max_turns),
        max_tokens=check_count("max_tokens", max_tokens),
        timeout=check_seconds("timeout", timeout),
    )
    concurrency, total = check_count("concurrency", concurrency), len(listed) * job.group_size
    episodes = job.episodes
    ended: asyncio.Queue[Episode] = asyncio.Queue()
    n_failed = [0] * len(listed)
    try:
        with _progress_bar(total, progress) as advance:
            for n_ended in range(total):
                while len(episodes) < min(total, n_ended + concurrency):
                    episodes.append(Episode(job, len(episodes), ended.put_nowait))
                episode = await ended.get()
                if job.stopped_by is not None:
                    await asyncio.sleep(0)  # Ctrl-C's cancellation must not hit the closing envs
                    raise job.stopped_by
                episode.task.result()
                if (error := episode.error) is not None:
                    n_failed[episode.group] += 1
                    if on_error == "raise" or episode.is_fatal:
                        raise error
                    if n_failed[episode.group] == job.group_size:
                        message = f"Every episode of task {episode.group} failed. {error}"
                        raise type(error)(message) from error.__cause__
                    logging.getLogger("trajkit.text").warning("An episode is left out. %s", error)
                advance()
    except BaseException as error:
        job.stop(error)
        await asyncio.gather(*[episode.task for episode in episodes], return_exceptions=True)
        raise
    return to_batch(job, [episode for episode in episodes if episode.error is None])


@contextlib.contextmanager
def _progress_bar(total: int, is_shown: bool | None) -> Iterator[Callable[[], object]]:
    if is_shown is None:
        is_shown = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not is_shown:
        yield lambda: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit="episode", leave=False) as bar:
        yield bar.update
