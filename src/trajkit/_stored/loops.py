"""Old stepping loops: the batch so far, and where each lane's episode stands."""

from collections.abc import Sequence

import numpy as np

from trajkit._state import State
from trajkit._stored.shell import Shell
from trajkit.data._shared import TERMINAL, TIMEOUT, Columns, columns

# By 0.1's outcome: False, True, or 3 for a cut.
_END_TYPES = np.array([TIMEOUT, TERMINAL, -1, -1], np.int8)


def episodes_state(old: Shell) -> State:
    """That of 0.2's Loop, or OverlappedLoops."""
    loops = old.loops if old.kind == "OverlappedLoops" else [old]
    recording = loops[0].recording
    return {
        **recording.only("first_tick reset_infos history without_final device"),
        **recording.only("lane_steps after_gaps"),
        "steps": _steps(recording.steps) if recording.steps.n_rows else None,
        "endings": [each.fields for each in recording.endings],
        "ledger": _lost_ledger(recording.n_lanes),
        "groups": [
            loop.state.only(
                "lanes episode_start_ticks to_reset tick observations ended end_types quotas "
                "active next_limit_tick has_open_episodes policy_is_new"
            )
            for loop in loops
        ],
    }


def episodes_state_of_0_1(old: Shell) -> State:
    """That of 0.1's Loop."""
    ledger, first_tick = old._ledger, old._tick - old._tape.n_ticks
    group = {
        **old.only("_tick _observations _ended _quotas _active _policy_is_new"),
        "episode_start_ticks": old._births,
        "to_reset": old._waiting if old._has_turnover else None,
        "end_types": _END_TYPES.take(np.asarray(old._terminals, int)),
        "next_limit_tick": 0,
        "has_open_episodes": old._is_under_way,
    }
    return {
        "first_tick": first_tick,
        "reset_infos": ledger._reset_infos,
        "history": ledger._before,
        "without_final": [],
        "device": None,
        "lane_steps": None,
        "after_gaps": [],
        "steps": _steps_on_tape(old._tape, first_tick) if old._tape.n_ticks else None,
        "endings": [
            (tick, own, start_ticks, _END_TYPES.take(outcomes), observations, infos or {})
            for tick, own, start_ticks, outcomes, observations, infos in ledger.endings
        ],
        "ledger": _lost_ledger(old._n_lanes),
        "groups": [group],
    }


def _lost_ledger(n_lanes: int) -> State:
    """Neither version kept the rewards of open episodes."""
    return {
        "rewards": np.zeros((n_lanes, 0), np.float16),
        "figures": {"is_lost": np.ones(n_lanes, bool)},
        "lives": {},
    }


def _steps(recorder: Shell) -> State:
    if recorder.kind == "ArrayRecorder":
        observations = _buffered(recorder._observations)
    elif recorder._table is None:
        observations = columns.concatenate(recorder._parts, "observations")
    else:
        n_ticks = recorder.n_rows // recorder._n_lanes
        observations = columns.map_leaves(
            lambda table: table[:, :n_ticks].swapaxes(0, 1).flatten(0, 1), recorder._table
        )
    return {
        **recorder.only("_blocks _ticks _has_vector_masks"),
        "spans": [span.fields for span in recorder._spans],
        "observations": observations,
    }


def _buffered(buffer: Shell) -> Columns:
    """The rows in a ColumnBuffer."""
    if buffer._children:
        parts = {key: _buffered(child) for key, child in buffer._children.items()}
        return tuple(parts.values()) if buffer._is_tuple else parts
    latest = [buffer._array[: buffer._n_rows]] if buffer._n_rows else []
    return columns.concatenate([*buffer._parts, *latest], "observations")


def _steps_on_tape(tape: Shell, first_tick: int) -> State:
    stored: Sequence[Columns]
    if tape._tracks is None:
        *stored, agent_infos, env_infos = tape._first
        infos = [(len(stored[-1]), agent_infos, env_infos)]
    else:
        stored, infos = list(map(_rows_of, tape._columns)), [*tape._blocks, *tape._infos]
    changes = {0: np.arange(tape._n_lanes), **dict(tape._changes)}
    spans, ticks, row, row_in_block = [], [], 0, 0
    for tick in range(tape.n_ticks):
        if tick in changes:
            spans.append((row, first_tick + tick, changes[tick]))
        count, (size, agent_infos, env_infos) = len(spans[-1][2]), infos[0]
        if size > count:  # a block of several ticks
            rows = slice(row_in_block, row_in_block + count)
            agent_infos, env_infos = columns.take((agent_infos, env_infos), rows)
        actions, rewards = [columns.take(each, slice(row, row + count)) for each in stored[1:]]
        ticks.append((actions, rewards, agent_infos, env_infos))
        row, row_in_block = row + count, (row_in_block + count) % size
        infos = infos if row_in_block else infos[1:]
    return {
        "spans": spans,
        "observations": columns.take(stored[0], slice(row)),
        "blocks": [],
        "ticks": ticks,
        "has_vector_masks": False,
    }


def _rows_of(track: Shell) -> Columns:
    """The columns in a Track: its parts, then its bytes up to `_start`, then its latest ticks."""
    if track._children is not None:
        return columns.map_leaves(_rows_of, track._children)
    parts = list(track._parts)
    if track._count:
        shape = -1, *track._shape[1:]
        parts.append(np.frombuffer(track._bytes[: track._start], track._dtype).reshape(shape))
        parts.append(track._ticks[: track._count].reshape(shape))
    return np.concatenate(parts)
