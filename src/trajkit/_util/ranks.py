"""This process's place in a data-parallel job."""

import contextlib
import os
import sys
import time

from trajkit._util.seeds import RANK, derived_seed


def rank_and_size() -> tuple[int, int]:
    """torch.distributed's if it is running, else those that the launcher gave, else 0 and 1."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    # Some launchers set -1 outside a job.
    return int(rank) if rank.isdecimal() else 0, int(size) if size.isdecimal() else 1


def start_of_job() -> int:
    """When one of the job's ranks first asked, in milliseconds, or 0 if they are not connected."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        store = distributed.distributed_c10d._get_default_store()
        with contextlib.suppress(RuntimeError):  # the rank that served it has exited
            return int(store.compare_set("trajkit/start", "", str(time.time_ns() // 10**6)))
    return 0


def seed_of_rank(seed: int | None) -> int | None:
    """A seed that differs between ranks. Rank 0's is the one given."""
    rank = rank_and_size()[0]
    return derived_seed(seed, 0, RANK, rank) if rank and seed is not None else seed
