"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.sampler._batches import join
from trajkit.sampler._lanes import Lanes
from trajkit.sampler._runner import Report
from trajkit.sampler._sampler import run_jobs
from trajkit.sampler._scheduling.hosted import HostedWorker

__all__ = ["HostedWorker", "Lanes", "Report", "join", "run_jobs"]
