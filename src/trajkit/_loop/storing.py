"""The state of loops that share a recording, between two ticks, as plain values."""

from collections.abc import Sequence

import numpy as np

from trajkit._loop.ledger import Ledger
from trajkit._loop.recorder import Recorder
from trajkit._loop.recording import Endings, Recording
from trajkit._loop.state import LoopState
from trajkit._loop.tensor_recorder import TensorRecorder
from trajkit._state import State

_OF_RECORDING = (
    *("first_tick", "reset_infos", "history", "without_final", "device", "lane_steps"),
    "after_gaps",
)
_OF_GROUP = (
    *("episode_start_ticks", "to_reset", "tick", "observations", "ended", "end_types"),
    *("quotas", "active", "next_limit_tick", "has_open_episodes", "policy_is_new"),
)


def state_of(loops: Sequence[LoopState]) -> State:
    """The batch so far, and for each group of lanes where its episodes stand."""
    recording = loops[0].recording
    return {
        **{name: getattr(recording, name) for name in _OF_RECORDING},
        "steps": recording.steps.state() if recording.steps.n_rows else None,
        "endings": list(map(tuple, recording.endings)),
        "ledger": recording.ledger.state(),
        "groups": [{name: getattr(loop, name) for name in _OF_GROUP} for loop in loops],
    }


def loop_states(lane_numbers: Sequence[np.ndarray], state: State | None = None) -> list[LoopState]:
    """For groups with these lanes: as in `state`, or else before their first reset."""
    n_lanes = sum(map(len, lane_numbers))
    if state is None:
        recording = Recording(Recorder(n_lanes), n_lanes, Ledger(n_lanes))
        return [LoopState.before_reset(recording, numbers) for numbers in lane_numbers]
    steps = Recorder(n_lanes) if state["device"] is None else TensorRecorder(n_lanes, None)
    if state["steps"] is not None:
        steps.load(state["steps"])
    recording = Recording(
        steps,
        n_lanes,
        Ledger(n_lanes, state["ledger"]),
        endings=list(map(Endings._make, state["endings"])),
        **{name: state[name] for name in _OF_RECORDING},
    )
    return [
        LoopState(
            recording,
            numbers,
            recorded=numbers if own["active"] is None else numbers[own["active"]],
            **{name: own[name] for name in _OF_GROUP},
        )
        for numbers, own in zip(lane_numbers, state["groups"])
    ]
