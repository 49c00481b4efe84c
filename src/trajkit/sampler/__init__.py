"""Samplers, which turn a policy and envs into TrajectoryBatches, and the workers in them."""

from trajkit._engine.env_updates import EnvUpdate, ExistingEnvUpdate, NewEnvUpdate, SetTaskUpdate
from trajkit._engine.samples import MultiAgentBatch
from trajkit._state import publish
from trajkit.sampler._base import Sampler
from trajkit.sampler._central_sampler import CentralSampler
from trajkit.sampler._collector import Collector
from trajkit.sampler._factory import WorkerFactory
from trajkit.sampler._game_worker import MultiAgentWorker
from trajkit.sampler._local import LocalSampler, VecSampler
from trajkit.sampler._multiprocessing import MultiprocessingSampler
from trajkit.sampler._ray import RaySampler
from trajkit.sampler._supervision.messages import WorkerError
from trajkit.sampler._task_samplers import (
    ConstructEnvsSampler,
    EnvPoolSampler,
    SetTaskSampler,
    TaskSampler,
)
from trajkit.sampler._worker import DefaultWorker, FragmentWorker, VecWorker, Worker

__all__ = [
    "CentralSampler",
    "Collector",
    "ConstructEnvsSampler",
    "DefaultWorker",
    "EnvPoolSampler",
    "EnvUpdate",
    "ExistingEnvUpdate",
    "FragmentWorker",
    "LocalSampler",
    "MultiAgentBatch",
    "MultiAgentWorker",
    "MultiprocessingSampler",
    "NewEnvUpdate",
    "RaySampler",
    "Sampler",
    "SetTaskSampler",
    "SetTaskUpdate",
    "TaskSampler",
    "VecSampler",
    "VecWorker",
    "Worker",
    "WorkerError",
    "WorkerFactory",
]

publish(__name__)
