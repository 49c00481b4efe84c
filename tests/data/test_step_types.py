import numpy as np
import pytest

from trajkit import StepType, TimeStep, TrajectoryBatch
from trajkit.testing import make_env_spec, make_traj_data

FIRST, MID, TERMINAL, TIMEOUT = StepType


def test_values_and_dtype():
    assert {member.name: member for member in StepType} == {
        "FIRST": 0,
        "MID": 1,
        "TERMINAL": 2,
        "TIMEOUT": 3,
    }
    assert np.array([FIRST, TIMEOUT], dtype=StepType).dtype == np.int8


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, object])
def test_other_arrays_are_converted(traj_data, dtype):
    expected = traj_data["step_types"]
    given = np.array([StepType(value) for value in expected], dtype)
    batch = TrajectoryBatch(**{**traj_data, "step_types": given})
    assert batch.step_types.dtype == np.int8
    assert batch.step_types.tolist() == expected.tolist()


def test_terminals_and_timeouts(make_trajectory_batch):
    batch = make_trajectory_batch([2, 1, 2], ["timeout", "terminal", "fragment"])
    assert batch.terminals.tolist() == [False, False, True, False, False]
    assert batch.timeouts.tolist() == [False, True, False, False, False]


def test_step_types_from_terminals():
    terminals = np.array([0, 0, 1, 0, 0, 0, 0, 0, 1, 0], bool)
    spec = make_env_spec(max_episode_length=3)
    batch = TrajectoryBatch(**make_traj_data([3, 3, 2, 1, 1], env_spec=spec, terminals=terminals))
    assert batch.terminals is terminals
    assert [part.step_types.tolist() for part in batch] == [
        [FIRST, MID, TERMINAL],
        [FIRST, MID, TIMEOUT],
        [FIRST, MID],
        [TERMINAL],
        [FIRST],
    ]


@pytest.mark.parametrize(
    ("step_type", "true"),
    [
        (FIRST, {"first"}),
        (MID, {"mid"}),
        (TERMINAL, {"terminal", "last"}),
        (np.int8(3), {"timeout", "last"}),
    ],
)
def test_time_step_flags(single_step_data, step_type, true):
    step = TimeStep(**{**single_step_data, "step_type": step_type})
    flags = ("first", "mid", "terminal", "timeout", "last")
    assert {flag for flag in flags if getattr(step, flag)} == true
