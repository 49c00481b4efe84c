"""Several rollouts as one batch."""

import functools
from collections.abc import Callable

from trajkit._engine.protocol import Plan, Report
from trajkit._engine.samples import Samples, join, size_of
from trajkit._loop.destination import Destination, join_in_place

# Rollouts are joined this often, since a small batch takes more memory than the steps in it.
_BATCHES_IN_BLOCK = 64


def repeat(
    rollout: Callable[[], Samples],
    plan: Plan,
    report: Report | None,
    destination: Destination | None = None,
) -> Samples:
    """The plan's rollouts, which put their large columns in `destination` if there is one."""
    joined: Callable[..., Samples] = join
    if destination is not None:
        joined = functools.partial(join_in_place, arrays=dict(destination.free))
    blocks: list[Samples] = []
    batches: list[Samples] = []
    steps = 0
    for _ in range(plan.n_rollouts):
        if len(batches) == _BATCHES_IN_BLOCK:
            blocks.append(joined(batches))
            batches = []
        batches.append(rollout())
        steps += size_of(batches[-1])
        if plan.budget is not None and steps >= plan.budget:
            break
        if report is not None:
            report(steps)
    return joined(blocks + batches)
