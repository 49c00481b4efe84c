"""Step types, specs and batches. Everything here is exported from `trajkit`."""

from trajkit.data._spec import EnvSpec
from trajkit.data._step_type import StepType
from trajkit.data._time_step import TimeStep, TimeStepBatch
from trajkit.data._trajectory_batch import TrajectoryBatch

__all__ = ["EnvSpec", "StepType", "TimeStep", "TimeStepBatch", "TrajectoryBatch"]
