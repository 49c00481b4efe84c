"""This process's place in a data-parallel job."""

import os
import sys


def rank_and_size() -> tuple[int, int]:
    """torch.distributed's if it is running, else those that the launcher gave, else 0 and 1."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    # Some launchers set -1 outside a job.
    return int(rank) if rank.isdecimal() else 0, int(size) if size.isdecimal() else 1
