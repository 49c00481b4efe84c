"""Finished episodes as a TrajectoryBatch."""

import hashlib
import itertools
import string
from collections.abc import Sequence

import numpy as np

from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import (
    TERMINAL,
    TIMEOUT,
    UNKNOWN,
    object_column,
    stack_infos,
    step_types_of,
)
from trajkit.text._episode import Episode, Job


def to_batch(job: Job, episodes: Sequence[Episode]) -> TrajectoryBatch:
    """`episodes` are those that did not fail, in order. Each task has one at least."""
    from gymnasium.spaces import Text

    groups = [list(group) for _, group in itertools.groupby(episodes, lambda own: own.group)]
    turns = [turn for episode in episodes for turn in episode.turns]
    observations, contexts, tokens, logprobs, reasons, actions, rewards, infos = zip(*turns)
    for array in contexts + tokens + logprobs:
        array.setflags(write=False)
    lengths = np.array([len(episode.turns) for episode in episodes])
    starts, sizes = lengths.cumsum() - lengths, np.array(list(map(len, groups)))
    endings = [TERMINAL if episode.terminated else TIMEOUT for episode in episodes]
    finish_reasons = np.array(reasons, "U6")
    added = {
        "group": np.arange(len(groups)).repeat(sizes),
        "played_group": np.arange(len(groups)).repeat(sizes),  # shows that groups were redrawn
        "group_id": np.repeat(list(map(_group_id, groups)), sizes),
        "group_size": np.full(len(episodes), job.group_size),
        "n_failed": (job.group_size - sizes).repeat(sizes),
        "reset_seed": np.array([episode.reset_seed for episode in episodes]),
        "n_reply_tokens": np.add.reduceat(list(map(len, tokens)), starts),
        "n_cut_replies": np.add.reduceat(finish_reasons == "length", starts),
    }
    reset_infos = stack_infos([episode.reset_info for episode in episodes])
    if taken := added.keys() & reset_infos.keys():
        raise ValueError(f"rollouts records the info {min(taken)!r}. Rename the one from reset.")
    indices, zeros = np.array([episode.index for episode in episodes]), np.zeros_like(lengths)
    known = np.array([episode.last_observation is not None for episode in episodes])
    # One space whatever the text is, so that any two batches can be joined.
    space = Text(2**20, min_length=0, charset=string.printable)
    return TrajectoryBatch(
        EnvSpec(space, space, job.max_turns),
        observations=object_column(observations),
        last_observations=object_column([episode.last_observation or "" for episode in episodes]),
        last_observation_known=None if known.all() else known,
        actions=object_column(actions),
        rewards=np.array(rewards),
        env_infos=stack_infos(infos),
        agent_infos={
            "context": object_column(contexts),
            "tokens": object_column(tokens),
            "logprobs": object_column(logprobs),
            "finish_reason": finish_reasons,
        },
        step_types=step_types_of(lengths, endings),
        lengths=lengths,
        episode_infos={**reset_infos, **added},
        provenance={
            "episode_id": indices,
            "start_step": zeros,
            "lane": indices,
            "policy_version": zeros + UNKNOWN,
            "stream_id": added["group_id"],
            "lane_step": zeros,
        },
    )


def _group_id(group: Sequence[Episode]) -> int:
    """62 bits from all that happened, which tell a group from those of other calls."""
    digest = hashlib.sha256()
    for episode in group:
        digest.update(f"{episode.index} {episode.reset_seed}".encode())
        for turn in episode.turns:
            digest.update(turn.context.tobytes() + turn.tokens.tobytes() + b"%a" % turn.reward)
    return int.from_bytes(digest.digest()[:8], "little") >> 2
