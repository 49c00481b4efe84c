"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.sampler._batches import Samples, join
from trajkit.sampler._env_kinds import GAME_OPTIONS, is_game, start_for_env
from trajkit.sampler._requests import finished_future, outcome_of
from trajkit.sampler._runner import Report, Runner
from trajkit.sampler._sampler import NotSavableNowError, reduce_exactly, run_jobs
from trajkit.sampler._scheduling.hosted import HostedWorker
from trajkit.sampler._workers import runner_of

__all__ = [
    "GAME_OPTIONS",
    "HostedWorker",
    "NotSavableNowError",
    "Report",
    "Runner",
    "Samples",
    "finished_future",
    "is_game",
    "join",
    "outcome_of",
    "reduce_exactly",
    "run_jobs",
    "runner_of",
    "start_for_env",
]
