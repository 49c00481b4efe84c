"""Statistics over all the ranks of a torch.distributed job."""

import functools
import hashlib
import pickle
import traceback
from collections.abc import Callable, Hashable, Mapping
from typing import Protocol, TypeVar, overload

import torch
import torch.distributed as distributed

from trajkit._util.ranks import rank_and_size
from trajkit._util.running_moments import Moments
from trajkit.performance import EpisodeStatistics
from trajkit.performance._shared import LONE, Episodes, by_agent

T = TypeVar("T")
Agent = TypeVar("Agent", bound=Hashable)


class RunningStatistics(Protocol):
    """A NormalizeObservations or a RewardScaler. An update assigns attributes, and edits none."""

    _moments: dict[int, Moments]

    @property
    def update(self) -> Callable[..., None]: ...

    def _set_moments(self, moments: dict[int, Moments]) -> None: ...


@overload
def gather_episodes(batch: Episodes, discount: float) -> EpisodeStatistics: ...
@overload
def gather_episodes(
    batch: Mapping[Agent, Episodes], discount: float
) -> dict[Agent, EpisodeStatistics]: ...
def gather_episodes(batch: object, discount: float) -> object:
    """The episodes that ended in all ranks' batches, each whole, in the order of the ranks.

    Every rank must call it, and all get the same result, which `log_performance` and
    `log_multitask_performance` take in place of a batch. If one rank fails in it, all raise. Under
    NCCL, call `torch.cuda.set_device` first. Outside a job it gives this process's episodes.

    Args:
        batch: This rank's, as `log_performance` takes it. A game's mapping gives a dict.
        discount: From 0 to 1, and the same on every rank.
    """
    parts = _from_all_ranks("gather_episodes", lambda: by_agent(batch, discount, with_tasks=True))
    gathered = {
        agent: EpisodeStatistics.concatenate(*[part[agent] for part in parts if agent in part])
        for agent in dict.fromkeys(agent for part in parts for agent in part)
    }
    return gathered if isinstance(batch, Mapping) else gathered[LONE]


def update_across_ranks(
    normalizer_or_scaler: RunningStatistics, batch: object, **options: object
) -> None:
    """Add all ranks' batches to the statistics, which then have the same bits on every rank.

    Every rank must call it, in place of `update`. If one rank fails in it, all raise, and nothing
    changes. Under NCCL, call `torch.cuda.set_device` first. Outside a job it adds the one batch.

    Args:
        normalizer_or_scaler: A NormalizeObservations or a RewardScaler.
        batch: This rank's, as its `update` takes it, or None if this rank has nothing to add.
        **options: For its `update`, such as a RewardScaler's `rewards`.

    Raises:
        ValueError: The ranks' statistics were not the same before.
    """
    target, attributes = normalizer_or_scaler, dict(getattr(normalizer_or_scaler, "__dict__", {}))

    def measure() -> tuple[bytes, dict[int, Moments]]:
        """A checksum of the statistics so far, and those of this rank's batch alone."""
        if not hasattr(target, "_set_moments"):
            raise TypeError(
                "Expected a NormalizeObservations or a RewardScaler itself, but got a "
                f"{type(target).__name__}"
            )
        before = target._moments
        target._set_moments({key: Moments.empty(own.mean.shape) for key, own in before.items()})
        if batch is not None:
            target.update(batch, **options)
        checksum = hashlib.sha256(b"".join(own.to_bytes() for own in before.values())).digest()
        return checksum, target._moments

    try:
        checksums, parts = zip(*_from_all_ranks("update_across_ranks", measure))
        if len(set(checksums)) > 1:
            raise ValueError(
                f"The ranks' {type(target).__name__}s have different statistics already. Make "
                "every update with update_across_ranks, and none with update()."
            )
        target._set_moments(
            {
                key: functools.reduce(Moments.merged, [part[key] for part in parts], own)
                for key, own in attributes["_moments"].items()
            }
        )
    except BaseException:
        if attributes:
            vars(target).update(attributes)
        raise


def _from_all_ranks(call: str, compute: Callable[[], T]) -> list[T]:
    """Each rank's `compute()`. One that raises still takes part, so that none is left waiting."""
    if (size := rank_and_size()[1]) == 1:
        return [compute()]
    if not distributed.is_initialized():
        raise RuntimeError(
            f"This process is one of {size} ranks, but they are not connected. Call "
            f"torch.distributed.init_process_group() before {call}."
        )
    try:
        result = pickle.dumps(compute())
    except Exception:
        _exchange((call, b"", traceback.format_exc()))
        raise
    answers = _exchange((call, result, ""))
    for rank, (theirs, _, failure) in enumerate(answers):
        if failure:
            raise RuntimeError(f"{theirs} failed on rank {rank}:\n\n{failure}")
        if theirs != call:
            raise RuntimeError(
                f"This rank called {call}, but rank {rank} called {theirs}. Make the same calls on "
                "every rank, in the same order."
            )
    return [pickle.loads(result) for _, result, _ in answers]


def _exchange(own: T) -> list[T]:
    answers = [own] * distributed.get_world_size()
    with torch.inference_mode(False):  # gloo's threads could not write to tensors made in it
        distributed.all_gather_object(answers, own)
    return answers
