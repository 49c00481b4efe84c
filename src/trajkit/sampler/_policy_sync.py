"""Working out the agent update that brings a sampler's copies of a policy up to date."""

import warnings
from collections.abc import Iterator

from trajkit._live import digest
from trajkit._state import State
from trajkit.policies import PerAgentPolicy
from trajkit.policies._shared import Policy, Wrapper, batched


class PolicySync:
    """Sends a policy's parameters, or, if they do not cover it, the policy whenever it has changed.

    A policy that is sent is seeded anew, and keeps only the state that `get_state` gives. So one
    that has not changed is not sent.

    Args:
        policy: The user's own.
        has_open_episodes: Whether episodes go on from one batch to the next.
        shares_classes: Whether the copies are in this process, and so see changes to a class.
        is_sent: Whether the sampler has the policy as it is now.
        sends_parameters: From a state. A policy that holds its Collector cannot be asked yet.
    """

    def __init__(
        self,
        policy: Policy,
        has_open_episodes: bool,
        shares_classes: bool,
        is_sent: bool,
        sends_parameters: bool | None,
    ) -> None:
        self._shares_classes = shares_classes
        self.policy = policy
        self._has_open_episodes = has_open_episodes
        if sends_parameters is None:
            sends_parameters = all(
                hasattr(part, "set_param_values") and batched(part).get_param_values() is not None
                for part in _innermost(policy)
            )
        self._sends_parameters = sends_parameters
        self._sent = self._pending = self._digest() if is_sent else None

    def next_update(self) -> object:
        """An agent update, or None. Call `confirm` once the sampler has taken it."""
        if self._sends_parameters:
            return batched(self.policy).get_param_values()
        self._pending = self._digest()
        if self._pending is not None and self._pending == self._sent:
            return None
        self._sent = None  # if the call fails, nobody knows which policy the workers have
        for part in _innermost(self.policy):
            if self._has_open_episodes and _has_hidden_state(part):
                warnings.warn(
                    f"{type(part).__name__} has changed, so it is copied anew and reset in "
                    "mid-episode. To keep its lanes' state, give it get_param_values and "
                    "set_param_values, or get_state and set_state.",
                    RuntimeWarning,
                    stacklevel=3,
                )
        return self.policy

    def confirm(self) -> None:
        """The workers have the latest update."""
        self._sent = self._pending

    def state(self) -> State:
        """A loaded policy need not pickle to the same bytes, so no digest is in it."""
        is_sent = self._sent is not None and self._sent == self._digest()
        return {
            "policy": self.policy,
            "is_sent": is_sent,
            "sends_parameters": self._sends_parameters,
        }

    def _digest(self) -> bytes | None:
        """None where parameters are sent, and for a policy that cannot be pickled."""
        if self._sends_parameters:
            return None
        try:
            return digest(self.policy, self._shares_classes)
        except Exception:  # in this process it need only be copied
            return None


def _innermost(policy: Policy) -> Iterator[Policy]:
    """The policies inside trajkit's wrappers, which have every method whatever they wrap."""
    if isinstance(policy, PerAgentPolicy):
        for each in policy.policies.values():
            yield from _innermost(each)
    elif isinstance(policy, Wrapper):
        yield from _innermost(policy.policy)
    else:
        yield policy


def _has_hidden_state(policy: Policy) -> bool:
    abilities = batched(policy).abilities
    return abilities.resets and not (abilities.gets_state or abilities.is_stateless)
