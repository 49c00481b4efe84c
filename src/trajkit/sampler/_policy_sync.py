"""Working out the agent update that brings a Collector's workers up to date."""

import functools
import warnings
from collections.abc import Iterator

from trajkit._engine.agent_updates import replayed
from trajkit._live.numbers import watch_variables
from trajkit._state import State
from trajkit.policies import PerAgentPolicy
from trajkit.policies._shared import Changes, Known, Policy, Tracker, Wrapper
from trajkit.sampler._supervision.supervisor import Supervisor

_NOTHING = Changes(())
_LONGEST_JOURNAL = 8
_MANY_PARTS = 5_000


class PolicySync:
    """Sends what has changed on a policy.

    It compares the policy with a picture from the last call. After loading, or a call that failed,
    it compares it with the policy in the workers' journal.

    Args:
        policy: The user's own. One that holds its Collector may not be unpickled yet.
        is_here: Whether the workers' copies are in this process.
        known: As the Tracker gave it, or None if it is not known.
        version: The sampler's `policy_version` after the last call, or None if it is not known.
    """

    def __init__(
        self, policy: Policy, is_here: bool, known: Known | None = None, version: int | None = None
    ) -> None:
        self.policy, self.is_here = policy, is_here
        self._tracker = Tracker(policy, is_here, known)
        self._known, self._version = known, version
        self._is_pictured = self._has_warned = False

    def first_update(self) -> object:
        """What to make the sampler with. Then call `confirm`."""
        watch_variables(self.policy)
        if self.is_here:
            return self._tracker.with_caches(self._tracker.everything())
        self._tracker.start()
        self._tracker.with_caches(None)
        return self.policy

    def next_update(self, supervisor: Supervisor) -> Changes | None:
        """Call `confirm` once the sampler has taken it."""
        tracker, journal = self._tracker, supervisor.slots[0].agents
        is_whole = len(journal) > _LONGEST_JOURNAL
        is_pictured, known, version = self._is_pictured, self._known, self._version
        self._is_pictured, self._known, self._version = False, None, None
        if not is_pictured:
            watch_variables(self.policy)
        try:
            if version not in (None, supervisor.policy_version):  # the sampler was used directly
                return tracker.with_caches(tracker.everything())
            if is_pictured:
                changes = tracker.since_last(is_whole)
            elif (sent := replayed([update.packed for update in journal])) is None:
                return tracker.with_caches(tracker.everything())
            else:
                changes = tracker.since_copy(sent, known, is_whole)
            changes = tracker.with_caches(changes)
        except Exception:
            self._known, self._version = known, version
            raise
        assert tracker.picture is not None
        if changes and not self._has_warned and len(tracker.picture.nodes) > _MANY_PARTS:
            self._has_warned = True
            warnings.warn(
                f"{tracker.picture.largest_part()} is compared before each batch, which is slow. "
                "If acting does not need it, leave it out in its holder's __getstate__.",
                stacklevel=3,
            )
        is_new_version = self._has_parameters or tracker.picture.may_change_unseen
        return changes or (_NOTHING if is_new_version else None)

    def confirm(self, supervisor: Supervisor) -> None:
        """The workers have the latest update."""
        self._is_pictured, self._version = True, supervisor.policy_version

    def state(self) -> State:
        tracker, known = self._tracker, self._known
        known = tracker.known() if self._is_pictured else known and tracker.known_since(known)
        return {"policy": self.policy, "known": known, "version": self._version}

    @functools.cached_property
    def _has_parameters(self) -> bool:
        """Each batch of such a policy has a `policy_version` of its own."""
        names = "get_param_values", "set_param_values"
        return all(hasattr(part, name) for part in _innermost(self.policy) for name in names)


def _innermost(policy: Policy) -> Iterator[Policy]:
    """The policies inside trajkit's wrappers, which have every method whatever they wrap."""
    if isinstance(policy, PerAgentPolicy):
        for each in policy.policies.values():
            yield from _innermost(each)
    elif isinstance(policy, Wrapper):
        yield from _innermost(policy.policy)
    else:
        yield policy
