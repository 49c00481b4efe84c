"""PerAgentPolicy."""

from collections.abc import Mapping
from typing import Any

from trajkit.policies._batched import batched


class PerAgentPolicy:
    """A policy for each agent or team of a multi-agent env, for MultiAgentWorker.

    Each is an ordinary policy. It is called once a tick, with a row for each of its agents in each
    lane, and its state advances only in the rows whose turn it is.

    Args:
        policies: By the name of the agent, or of its team. One policy may have several names.
    """

    def __init__(self, policies: Mapping[Any, Any]) -> None:
        if not isinstance(policies, Mapping) or not policies:
            raise TypeError(f"Expected a dict from agent or team to policy, but got {policies!r}")
        self._policies = {name: batched(policy) for name, policy in policies.items()}

    @property
    def policies(self) -> dict[Any, Any]:
        """The policies, by name."""
        return {name: each.policy for name, each in self._policies.items()}

    def get_actions(self, observations: Mapping[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Actions and infos by name, for the `[lanes, ...]` observations under each name given."""
        if not isinstance(observations, Mapping) or observations.keys() - self._policies.keys():
            raise ValueError(
                f"PerAgentPolicy takes observations for some of {list(self._policies)}. In a "
                "sampler, give worker_class=MultiAgentWorker."
            )
        chosen = {name: self._policies[name].get_actions(own) for name, own in observations.items()}
        return (
            {name: actions for name, (actions, _) in chosen.items()},
            {name: infos for name, (_, infos) in chosen.items()},
        )

    def get_param_values(self) -> dict[Any, Any]:
        """The parameters of those that have any, by name. An update may leave names out."""
        values = {name: each.get_param_values() for name, each in self._policies.items()}
        return {name: own for name, own in values.items() if own is not None}

    def set_param_values(self, values: Mapping[Any, Any]) -> None:
        """Take what `get_param_values` gave."""
        if not isinstance(values, Mapping) or values.keys() - self._policies.keys():
            raise ValueError(f"Expected a dict of parameters for some of {list(self._policies)}")
        for name, own in values.items():
            self._policies[name].set_param_values(own)
