"""Where a loop keeps a batch, and the operations that follow from that."""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple, TypeVar

import numpy as np

from trajkit._loop.recorder import Recorder
from trajkit._loop.recording import Recording
from trajkit._loop.state import LoopState
from trajkit._loop.tensor_recorder import TensorRecorder
from trajkit.data._shared import Columns, InfoColumns, check_infos, columns, concatenate_infos
from trajkit.policies._shared import BatchedPolicy, Calls

T = TypeVar("T")

_MANY = 64  # lanes


class Operations(NamedTuple):
    """What a loop does in one way for arrays, and in another for tensors. Chosen for each batch.

    Attributes:
        calls: The policy's.
        copy: Copies what the policy is given.
        place: Puts observations where the batch is kept.
        for_env: Puts actions where the env takes them. With a numpy env, it is a tick's one wait.
        for_checks: Gives arrays of the same shapes and dtypes.
        defers_final_info: Whether `final_info` is left for the end of the batch. With many lanes an
            episode ends in most ticks, and asking each time doubles the cost.
    """

    calls: Calls
    copy: Callable[..., np.ndarray]
    place: Callable[[Columns], Columns]
    for_env: Callable[[Columns], Columns]
    for_checks: Callable[[tuple[Columns, InfoColumns]], tuple[Columns, InfoColumns]]
    defers_final_info: bool


def operations_for(policy: BatchedPolicy, state: LoopState, on_device: bool) -> Operations:
    """Those for the device that the recording has now."""
    device, may_defer = state.recording.device, on_device and policy.abilities.is_stateless
    if device is None:
        copy = columns.clone if on_device else columns.snapshot
        defers = may_defer and state.recording.n_lanes >= _MANY
        return Operations(policy, copy, _unchanged, _unchanged, _unchanged, defers)
    return Operations(
        policy.for_tensors(),
        copy=columns.clone,
        place=functools.partial(columns.to_device, device=device),
        for_env=_unchanged if columns.has_tensors(state.observations) else columns.fetch,
        for_checks=columns.placeholders,
        defers_final_info=may_defer,
    )


def place_batch(recording: Recording, observations: Columns, policy: BatchedPolicy) -> None:
    """Give a recording, if it is empty, the device and the recorder for its next batch.

    The env's device comes first, unless that is the CPU and the policy is on another.
    """
    if recording.steps.n_rows:  # a loop that shares it has begun the batch
        return
    device = columns.device_of(observations)
    if device is None or device.type == "cpu":
        wanted = policy.device
        device = device if wanted is None or wanted.type == "cpu" else wanted
    if device is not None:
        recording.steps = TensorRecorder(recording.n_lanes, recording.expected_ticks)
    elif recording.device is not None:
        recording.steps = Recorder(recording.n_lanes)
    if device != recording.device:
        for key in recording.history.keys() - {"reward"}:
            part = recording.history[key]
            recording.history[key] = (
                columns.fetch(part) if device is None else columns.to_device(part, device)
            )
    recording.device = device


def final_infos_of(policy: Calls, observations: Columns, n_lanes: int) -> InfoColumns:
    """A stateless policy's `final_info` for any number of rows.

    The policy gets `n_lanes` rows at a time, as in a tick. So it needs no more memory than then,
    and a compiled module meets no new shape.
    """
    count, parts = columns.n_rows(observations), []
    rows = np.arange(-(-count // n_lanes) * n_lanes)
    padded = columns.take(observations, rows % count)
    for own in (slice(start, start + n_lanes) for start in range(0, count, n_lanes)):
        parts.append(
            policy.final_info(columns.map_leaves(itemgetter(own), padded), rows[own] < count)
        )
    if any(
        getattr(info, "shape", ())[:1] != (n_lanes,) for part in parts for info in part.values()
    ):
        for part in parts:
            check_infos("final_info", columns.placeholders(part), n_lanes)
    infos = concatenate_infos(parts, [n_lanes] * len(parts))
    return columns.map_leaves(itemgetter(slice(count)), infos)


def _unchanged(values: T) -> T:
    return values
