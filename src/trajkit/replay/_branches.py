"""Making the copies of a buffer in forks and in a DataLoader's workers draw independently."""

import os
import sys

import numpy as np

_forks = [0]  # for each ancestor and then for this process, how often it had forked


def current_branch() -> tuple[int, ...]:
    """Differs between processes that got one buffer, and repeats when a program is run again."""
    loading = sys.modules.get("torch.utils.data._utils.worker")
    if loading is not None and (worker := loading.get_worker_info()) is not None:
        return 0, worker.seed
    return tuple(_forks[:-1])


def branch_off(rng: np.random.Generator, branch: tuple[int, ...]) -> None:
    """Move a copied generator to a stream of its own."""
    seeds = np.random.SeedSequence(rng.integers(2**63, size=2).tolist(), spawn_key=branch)
    rng.bit_generator.state = np.random.PCG64(seeds).state


def _count_fork() -> None:
    _forks[-1] += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=lambda: _forks.append(0))
