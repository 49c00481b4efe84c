"""Where a loop with `on_device` keeps a batch, and the work that it leaves for the batch's end."""

import numpy as np

from trajkit._loop.recorder import ArrayRecorder
from trajkit._loop.recording import Recording
from trajkit._loop.tensor_recorder import TensorRecorder
from trajkit.data._shared import Columns, InfoColumns, check_infos, columns, concatenate_infos
from trajkit.policies._shared import BatchedPolicy


def place_batch(recording: Recording, observations: Columns, policy: BatchedPolicy) -> None:
    """Give an empty recording the device and the recorder for its next batch.

    The env's device comes first, unless that is the CPU and the policy is on another.
    """
    device = columns.device_of(observations)
    if device is None or device.type == "cpu":
        wanted = policy.device
        device = device if wanted is None or wanted.type == "cpu" else wanted
    if device is not None:
        recording.steps = TensorRecorder(recording.n_lanes, recording.expected_ticks)
    elif recording.device is not None:
        recording.steps = ArrayRecorder(recording.n_lanes)
    if device != recording.device:
        for key in recording.history.keys() - {"reward"}:
            part = recording.history[key]
            recording.history[key] = (
                columns.fetch(part) if device is None else columns.to_device(part, device)
            )
    recording.device = device


def final_infos_of(policy: BatchedPolicy, observations: Columns, n_lanes: int) -> InfoColumns:
    """A stateless policy's `final_info` for any number of rows.

    The policy gets `n_lanes` rows at a time, as in a tick. So it needs no more memory than then,
    and a compiled module meets no new shape.
    """
    count, parts = columns.n_rows(observations), []
    for start in range(0, count, n_lanes):
        rows = np.arange(start, start + n_lanes)
        infos = policy.final_info(columns.take(observations, rows % count), rows < count)
        check_infos("final_info", columns.placeholders(infos), n_lanes)
        parts.append(infos)
    return columns.take(concatenate_infos(parts, [n_lanes] * len(parts)), slice(count))
