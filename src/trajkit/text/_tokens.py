"""A batch of turns as rows of tokens, for a learner."""

import bisect
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from trajkit._state import Stateful
from trajkit._util.arguments import check_count
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import columns as arrays
from trajkit.data._shared import starts_mid_episode


class TokenRows(Stateful):
    """What `to_tokens` gives: `[rows, length]` arrays, as attributes or as `rows["name"]`.

    Position i of each describes `tokens[:, i]`, which a model predicts from position i - 1.

    Attributes:
        tokens: int64, with 0 as padding at the end of a row.
        loss_mask: bool: True on sampled tokens alone.
        logprobs: float32, as recorded. Like the extra columns, it is 0 off the mask.
        position_ids: int64, from 0 in each trajectory. They are 0 on padding.
        trajectory: int64: the token's trajectory in the batch, or -1 on padding.
    """

    tokens: np.ndarray
    loss_mask: np.ndarray
    logprobs: np.ndarray
    position_ids: np.ndarray
    trajectory: np.ndarray

    _STORED = ("tokens", "loss_mask", "logprobs", "position_ids", "trajectory")

    def __init__(self, /, **columns: np.ndarray) -> None:
        vars(self).update(columns)

    def __getitem__(self, name: str) -> np.ndarray:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __repr__(self) -> str:
        return f"TokenRows({', '.join(self)}: {list(self.tokens.shape)})"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> np.ndarray: ...


def to_tokens(
    batch: TrajectoryBatch, *, pack: int | None = None, **columns: ArrayLike
) -> TokenRows:
    """Each trajectory's tokens as the model saw them: a turn's context, its reply, and so on.

    Args:
        batch: From `rollouts`.
        pack: The length of rows that hold several trajectories each, in any order. Attention must
            then stay within each trajectory. By default, row i is trajectory i.
        columns: Numbers for each trajectory, `[N, ...]`, or each turn, `[S, ...]`, such as
            advantages. Each is spread over its sampled tokens.
    """
    contexts, replies, logprobs = _read_turns(batch)
    n_context, n_reply = (np.array(list(map(len, cells))) for cells in (contexts, replies))
    turn_stops = (n_context + n_reply).cumsum()  # as if all trajectories lay end to end
    sizes = np.add.reduceat(n_context + n_reply, batch._starts)
    starts = sizes.cumsum() - sizes
    if pack is None:
        width = int(sizes.max())
        places = np.arange(len(batch)) * width
    elif len(long := np.flatnonzero(sizes > (width := check_count("pack", pack)))):
        turn = turn_stops.searchsorted(starts[long[0]] + width, "right") - batch._starts[long[0]]
        raise ValueError(
            f"The episode in trajectory {long[0]} has {sizes[long[0]]} tokens, and passes "
            f"pack={width} in turn {turn}. Give pack={sizes.max()} or more: nothing is cut."
        )
    else:
        places = _pack(sizes, width)
    reply_places = turn_stops - n_reply + (places - starts).repeat(batch.lengths)
    filled, sampled = arrays.ranges(places, sizes), arrays.ranges(reply_places, n_reply)
    n_rows = int(places.max()) // max(width, 1) + 1

    def lay_out(cells: np.ndarray, values: np.ndarray, blank: int = 0) -> np.ndarray:
        flat = np.full((n_rows * width, *values.shape[1:]), blank, values.dtype)
        flat[cells] = values
        return flat.reshape(n_rows, width, *values.shape[1:])

    pieces = [piece for turn in zip(contexts, replies) for piece in turn]
    return TokenRows(
        tokens=lay_out(filled, np.concatenate(pieces).astype(np.int64, copy=False)),
        loss_mask=lay_out(sampled, np.ones(len(sampled), bool)),
        logprobs=lay_out(sampled, np.concatenate(logprobs, dtype=np.float32)),
        position_ids=lay_out(filled, filled - places.repeat(sizes)),
        trajectory=lay_out(filled, np.arange(len(batch)).repeat(sizes), -1),
        **{
            name: lay_out(sampled, _per_turn(name, column, batch).repeat(n_reply, 0))
            for name, column in columns.items()
        },
    )


def _read_turns(batch: TrajectoryBatch) -> list[list[np.ndarray]]:
    """Each turn's context, tokens and logprobs."""
    keys, infos = ("context", "tokens", "logprobs"), getattr(batch, "agent_infos", {})
    if not isinstance(batch, TrajectoryBatch) or any(
        key not in infos or not np.all(infos.get(f"_{key}", True)) for key in keys
    ):
        raise ValueError(
            f"Expected a batch from rollouts, with the agent_infos {keys} in every step, but got "
            f"{batch!r:.80}"
        )
    if (is_late := starts_mid_episode(batch)).any():
        raise ValueError(
            f"Trajectory {is_late.argmax()} starts in mid-episode, so it lacks the tokens that its "
            "replies followed. Give whole episodes, such as batch.join_fragments()."
        )
    turns = [list(infos[key]) for key in keys]
    for step, (tokens, logprobs) in enumerate(zip(*turns[1:])):
        if len(tokens) != len(logprobs):
            index = batch._stops.searchsorted(step, "right")
            raise ValueError(
                f"The episode in trajectory {index} has {len(tokens)} tokens, but {len(logprobs)} "
                f"logprobs, in turn {step - batch._starts[index]}"
            )
    return turns


def _per_turn(name: str, column: ArrayLike, batch: TrajectoryBatch) -> np.ndarray:
    values = arrays.as_array(column)
    if name in TokenRows._STORED:
        raise ValueError(f"The result has its own {name}. Give your column another name.")
    if values.dtype.kind not in "biuf" or values.shape[:1] not in ((len(batch),), (batch.n_steps,)):
        raise ValueError(
            f"{name} must be numbers for the {len(batch)} trajectories or the {batch.n_steps} "
            f"turns, but got dtype {values.dtype} and shape {values.shape}"
        )
    return values if len(values) == batch.n_steps else values.repeat(batch.lengths, 0)


def _pack(sizes: np.ndarray, width: int) -> np.ndarray:
    """`[N]`: each one's `row * width + column`. The longest go first, to the fullest row."""
    places, n_rows = np.zeros_like(sizes), 0
    gaps: list[tuple[int, int]] = []  # each row's room and next place, sorted
    for index in np.argsort(-sizes, kind="stable").tolist():
        size = int(sizes[index])
        if (found := bisect.bisect_left(gaps, (max(size, 1), 0))) < len(gaps):
            room, place = gaps.pop(found)
        else:
            room, place, n_rows = width, n_rows * width, n_rows + 1
        places[index] = place
        bisect.insort(gaps, (room - size, place + size))
    return places
