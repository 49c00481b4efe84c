"""This process's place in a data-parallel job."""

import os
import sys

from trajkit._util.seeds import RANK, derived_seed


def rank_and_size() -> tuple[int, int]:
    """torch.distributed's if it is running, else those that the launcher gave, else 0 and 1."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    # Some launchers set -1 outside a job.
    return int(rank) if rank.isdecimal() else 0, int(size) if size.isdecimal() else 1


def seed_of_rank(seed: int | None) -> int | None:
    """A seed that differs between ranks. Rank 0's is the one given."""
    rank = rank_and_size()[0]
    return derived_seed(seed, 0, RANK, rank) if rank and seed is not None else seed
