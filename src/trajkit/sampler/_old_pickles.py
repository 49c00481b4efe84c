"""Workers that were pickled by version 0.1, whose insides have since been rebuilt."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from trajkit._loop.loop import Loop
from trajkit._loop.recorder import ArrayRecorder
from trajkit._loop.recording import CUT, Endings, Recording
from trajkit._loop.state import IDLE, RESETTING, STEPPING, LoopState
from trajkit.data._shared import TERMINAL, TIMEOUT, columns
from trajkit.sampler._runner import Runner

# By 0.1's outcome: False, True, or 3 for a cut.
_END_TYPES = np.array([TIMEOUT, TERMINAL, CUT, CUT], np.int8)


class OldObject(SimpleNamespace):
    """The attributes of a 0.1 Loop, Ledger, Tape or Track."""

    def add(self, rows: object) -> None:
        """A Tape holds this method of its Tracks, so unpickling looks it up."""


def upgraded_worker_state(old: dict[str, Any], runner: Runner | None = None) -> dict[str, Any]:
    """The attributes of a built-in worker of 0.1, with those that belong in a Runner in one."""
    state = dict(old)
    runner = runner or Runner(None, None, 0)
    runner.n_envs, runner.origin = state.pop("_n_envs"), state.pop("_origin")
    runner.ticks_per_rollout = state.pop("_ticks_per_rollout", None)
    runner.lanes, runner.env = state.pop("_lanes"), state.pop("_env")
    runner.lanes.adapt = vars(runner.lanes).pop("wrap")
    runner.policy.current, runner.policy.seeds = state.pop("_policy"), state.pop("_policy_seeds")
    loop, runner.in_rollout = state.pop("_loop"), state.pop("_is_rolling")
    runner.loop = loop and Loop(loop.env, loop._policy, _loop_state(loop))
    return {**state, "_runner": runner}


def _loop_state(old: OldObject) -> LoopState:
    n_lanes, ledger, first_tick = old._n_lanes, old._ledger, old._tick - old._tape.n_ticks
    endings = [
        Endings(tick, lanes, start_ticks, _END_TYPES.take(outcomes), observations, infos or {})
        for tick, lanes, start_ticks, outcomes, observations, infos in ledger.endings
    ]
    recorder = _recorder(old._tape, first_tick)
    lanes = np.full(n_lanes, STEPPING, np.int8)
    lanes[old.env.resetting] = RESETTING
    if old._active is not None:
        lanes[old._quotas == 0] = IDLE
    recording = Recording(
        recorder, n_lanes, first_tick, endings, ledger._reset_infos, ledger._before
    )
    recording.lose_earlier_steps()
    return LoopState(
        recording,
        old._all,
        lanes,
        old._births,
        recorded=old._all if old._active is None else old._active,
        to_reset=old._waiting if old._has_turnover else None,
        tick=old._tick,
        observations=old._observations,
        ended=old._ended,
        end_types=_END_TYPES.take(np.asarray(old._terminals, int)),
        quotas=old._quotas,
        active=old._active,
        has_open_episodes=old._is_under_way,
        policy_is_new=old._policy_is_new,
    )


def _recorder(tape: OldObject, first_tick: int) -> ArrayRecorder:
    """A recorder that has been given the ticks of a Tape again."""
    recorder, lanes = ArrayRecorder(tape._n_lanes), np.arange(tape._n_lanes)
    if not tape.n_ticks:
        return recorder
    if tape._tracks is None:
        *stored, agent_infos, env_infos = tape._first
        infos = [(len(stored[-1]), agent_infos, env_infos)]
    else:
        stored, infos = list(map(_rows_of, tape._columns)), [*tape._blocks, *tape._infos]
    row = row_in_block = 0
    for tick in range(tape.n_ticks):
        lanes = dict(tape._changes).get(tick, lanes)
        size, agent_infos, env_infos = infos[0]
        if size > len(lanes):  # a block of several ticks
            rows = slice(row_in_block, row_in_block + len(lanes))
            agent_infos, env_infos = columns.take(agent_infos, rows), columns.take(env_infos, rows)
        observations, actions, rewards = [
            columns.take(column, slice(row, row + len(lanes))) for column in stored
        ]
        recorder.add_observations(first_tick + tick, lanes, observations)
        recorder.add_results(actions, rewards, agent_infos, env_infos)
        row, row_in_block = row + len(lanes), (row_in_block + len(lanes)) % size
        infos = infos if row_in_block else infos[1:]
    return recorder


def _rows_of(track: OldObject) -> Any:
    """The columns in a Track: its parts, then its bytes up to `_start`, then its latest ticks."""
    if track._children is not None:
        return columns.map_leaves(_rows_of, track._children)
    parts = list(track._parts)
    if track._count:
        shape = -1, *track._shape[1:]
        parts.append(np.frombuffer(track._bytes[: track._start], track._dtype).reshape(shape))
        parts.append(track._ticks[: track._count].reshape(shape))
    return np.concatenate(parts)
