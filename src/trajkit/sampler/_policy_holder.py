"""A worker's policy, and how agent updates change it."""

from collections.abc import Iterable

import numpy as np

from trajkit.policies._shared import (
    BatchedPolicy,
    Policy,
    PolicyGroup,
    batched,
    copy_policy,
    is_policy,
)


class ForEachGroup:
    """Agent updates for a worker that stands in for several: one for each group of its lanes."""

    def __init__(self, updates: Iterable[object]) -> None:
        self.updates = list(updates)


class PolicyHolder:
    """Takes agent updates, and seeds each policy that comes.

    Attributes:
        seeds: Where the policies' seeds come from.
        current: The policy, after the first update.
    """

    def __init__(self, seeds: np.random.Generator) -> None:
        self.seeds = seeds
        self.current: BatchedPolicy | None = None

    @property
    def agent(self) -> Policy | None:
        """The policy as the user gave it."""
        return self.current and self.current.policy

    def update(self, update: object, n_lanes: int) -> bool:
        """Take a policy, which is used as given, or parameters. Returns whether it is replaced."""
        before = self.current
        if isinstance(update, ForEachGroup):
            self._update_groups(update.updates, n_lanes)
        elif is_policy(update):
            self.current = self._seeded(update)
        elif update is not None:
            if self.current is None or isinstance(update, type | str):
                raise TypeError(
                    "Expected a policy (an instance with get_action or get_actions, or a "
                    f"function), or later its parameters, but got {update!r:.200}"
                )
            self.current.set_param_values(update)
        return self.current is not before

    def resize(self, n_lanes: int) -> None:
        """Share a new number of lanes among the workers' policies, if each has its own."""
        if type(self.current) is PolicyGroup:
            self.current = self.current.resized(n_lanes)

    def _seeded(self, policy: Policy) -> BatchedPolicy:
        adapted = batched(policy)
        adapted.seed(int(self.seeds.integers(2**31)))
        return adapted

    def _update_groups(self, updates: list[object], n_lanes: int) -> None:
        present = self.current.members if type(self.current) is PolicyGroup else None
        members = []
        for index, update in enumerate(updates):
            if is_policy(update):
                members.append(self._seeded(update))
                continue
            if self.agent is None:
                raise TypeError(f"Expected a policy for each worker, but got {update!r:.200}")
            members.append(present[index] if present else self._seeded(copy_policy(self.agent)))
            if update is not None:
                members[-1].set_param_values(update)
        if members != present:
            self.current = PolicyGroup(members, 1).resized(n_lanes)
