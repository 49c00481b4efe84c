"""How an agent update changes an engine's policies."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from trajkit._engine.lanes import Group
from trajkit._engine.protocol import Packed
from trajkit._live import Pickled
from trajkit.policies._shared import (
    BatchedPolicy,
    Changes,
    Policy,
    PolicyGroup,
    batched,
    copy_policy,
    edit_policy,
    is_policy,
)


class ByWorker(NamedTuple):
    """An update for an engine that stands in for several workers: one, or None, for each."""

    parts: Sequence[Packed | None]

    def open(self) -> "ByWorker":
        """Each part is opened where it is used."""
        return self


def updated(
    policies: list[BatchedPolicy],
    update: object,
    adapt: Callable[[Policy], BatchedPolicy],
    agent: Policy | None,
) -> list[BatchedPolicy]:
    """The policies after an update. It is the same list if only their parameters have changed.

    Args:
        policies: None yet, one for all lanes, or one for each worker.
        update: A policy, which is used as given; parameters; or a ByWorker of those.
        adapt: Adapts and seeds a policy.
        agent: The first of `policies`, as the user gave it.
    """
    if type(update) is ByWorker:
        new = []
        for number, part in enumerate(update.parts):
            own = part and part.open()
            if is_policy(own):
                new.append(adapt(own))
                continue
            if agent is None:
                raise TypeError(f"Expected a policy for each worker, but got {own!r:.200}")
            new.append(policies[number] if len(policies) > 1 else adapt(copy_policy(agent)))
            if own is not None:
                new[-1].set_param_values(own)
        return policies if new == policies else new
    if is_policy(update):
        return [adapt(update)]
    if not policies or isinstance(update, type | str):
        raise TypeError(
            "Expected a policy (an instance with get_action or get_actions, or a function), or "
            f"later its parameters, but got {update!r:.200}"
        )
    for policy in policies:
        policy.set_param_values(update)
    return policies


def policy_in(changes: Changes) -> Policy:
    """A worker's own copy of the whole policy in them."""
    policy = copy_policy(
        changes.policy, {id(each): each for each in changes.shared}, changes.shared
    )
    edit_policy(Changes((), changes.parameters), policy)
    return cast(Policy, policy)


def replayed(journal: Sequence[Packed]) -> Policy | None:
    """The policy that these updates give a new worker, or None if they give it several."""
    policy: Any = None
    for packed in journal:
        # Opened as in a worker, a checkpoint's pickle would write to the script's own classes.
        update = pickle.loads(packed.data) if isinstance(packed, Pickled) else packed.open()
        if type(update) is ByWorker:
            return None
        if type(update) is Changes and update.policy is None:
            edit_policy(update, policy)
        elif type(update) is Changes or is_policy(update):
            policy = policy_in(update) if type(update) is Changes else update
        else:
            batched(policy := copy_policy(policy)).set_param_values(update)
    return policy


def acting_in(group: Group, policies: Sequence[BatchedPolicy]) -> BatchedPolicy:
    """The one policy of a group's loop. Each worker's has an equal share of the lanes."""
    if len(policies) == 1:
        return policies[0]
    members = [policies[number] for number in group.worker_numbers]
    width, rest = divmod(len(group.lane_numbers), len(members))
    if rest:
        raise ValueError(
            f"Cannot share {len(group.lane_numbers)} lanes among {len(members)} policies"
        )
    return PolicyGroup(members, width)
