import numpy as np
import pytest
from hypothesis import given

from tests.data import naive
from trajkit import StepType, TimeStepBatch
from trajkit.testing import assert_batches_equal
from trajkit.testing.strategies import trajectory_batches


@given(trajectory_batches())
def test_conversions(batch):
    expected = naive.steps(batch)
    steps = TimeStepBatch.from_trajectory_batch(batch)
    assert [naive.step_at(steps, row) for row in range(len(steps))] == expected
    assert steps.terminals.tolist() == [s["step_types"] == StepType.TERMINAL for s in expected]

    assert [naive.step_at(part, 0) for part in steps.split()] == expected
    assert_batches_equal(TimeStepBatch.concatenate(*steps.split()), steps, dtypes=True)

    listed = steps.to_time_step_list()
    assert all(len(array) == 1 for step in listed for array in naive.arrays(step))
    rebuilt = TimeStepBatch.from_time_step_list(batch.env_spec, listed)
    assert_batches_equal(rebuilt, steps, dtypes=True)


def test_steps_may_come_in_any_order(timestep_data):
    timestep_data["step_types"][:] = StepType.TERMINAL
    assert TimeStepBatch(**timestep_data).terminals.all()


def test_from_time_step_list_copies(timestep_data):
    spec = timestep_data.pop("env_spec")
    steps = TimeStepBatch.from_time_step_list(spec, [timestep_data])
    for array in naive.arrays(timestep_data):
        array[...] = 0
    assert np.all(steps.rewards != 0)


def test_from_time_step_list_names_what_is_missing(timestep_data):
    spec = timestep_data.pop("env_spec")
    lacking = {name: value for name, value in timestep_data.items() if name != "rewards"}
    with pytest.raises(ValueError, match=r"ts_samples\[1\] lacks rewards"):
        TimeStepBatch.from_time_step_list(spec, [timestep_data, lacking])


def test_the_two_kinds_of_batch_do_not_mix(trajectory_batch):
    steps = TimeStepBatch.from_trajectory_batch(trajectory_batch)
    assert steps != trajectory_batch
    with pytest.raises(TypeError, match="got a TrajectoryBatch"):
        TimeStepBatch.concatenate(steps, trajectory_batch)
