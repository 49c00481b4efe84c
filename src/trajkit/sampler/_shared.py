"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.sampler._batches import join
from trajkit.sampler._lanes import Lanes
from trajkit.sampler._requests import finished_future, outcome_of
from trajkit.sampler._runner import Report, uncaptured
from trajkit.sampler._sampler import reduce_exactly, run_jobs
from trajkit.sampler._scheduling.hosted import HostedWorker

__all__ = [
    "HostedWorker",
    "Lanes",
    "Report",
    "finished_future",
    "join",
    "outcome_of",
    "reduce_exactly",
    "run_jobs",
    "uncaptured",
]
