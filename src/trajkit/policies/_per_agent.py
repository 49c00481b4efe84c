"""PerAgentPolicy."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

from trajkit._state import State, Stateful
from trajkit.data._shared import Columns, InfoColumns
from trajkit.policies._abilities import OwnPolicy
from trajkit.policies._adapted import BatchedPolicy
from trajkit.policies._groups import batched, restore_policy
from trajkit.policies._protocol import Policy

Name = TypeVar("Name", bound=Hashable)


class PerAgentPolicy(OwnPolicy, Stateful):
    """A policy for each agent or team of a multi-agent env, for MultiAgentWorker.

    Each is an ordinary policy. It is called at most once a tick, with a row for each of its agents
    in each lane, and its state advances only in the rows whose turn it is. A team's rows are all
    the lanes of its first agent, then of its second, and so on; with more than 32 agents, there are
    rows only for as many as have played at once. An agent keeps its row for a whole episode.

    Args:
        policies: By the name of the agent, or of its team. One policy may have several names.
    """

    _NOT_STORED = ("policies", "_given")

    def __init__(self, policies: Mapping[Any, Policy]) -> None:
        if not isinstance(policies, Mapping) or not policies:
            raise TypeError(f"Expected a dict from agent or team to policy, but got {policies!r}")
        adapted = {id(policy): batched(policy) for policy in policies.values()}
        self._given = {name: adapted[id(policy)] for name, policy in policies.items()}

    @functools.cached_property
    def policies(self) -> dict[Hashable, Any]:
        """The policies, by name. Assign to an entry to replace that policy."""
        return {name: each.policy for name, each in self._given.items()}

    def get_actions(
        self, observations: Mapping[Name, Columns]
    ) -> tuple[dict[Name, Columns], dict[Name, InfoColumns]]:
        """Actions and infos by name, for the `[lanes, ...]` observations under each name given."""
        if not isinstance(observations, Mapping) or observations.keys() - self._policies.keys():
            raise ValueError(
                f"PerAgentPolicy takes observations for some of {list(self._policies)}. In a "
                "sampler, give worker_class=MultiAgentWorker, and put any wrappers inside it."
            )
        chosen = {name: self._policies[name].get_actions(own) for name, own in observations.items()}
        return (
            {name: actions for name, (actions, _) in chosen.items()},
            {name: infos for name, (_, infos) in chosen.items()},
        )

    def reset(self, do_resets: np.ndarray | None = None) -> None:
        """Start episodes for every policy, in these lanes (bool `[lanes]`) or in all."""
        for each in self._policies.values():
            each.reset(do_resets)

    def get_param_values(self) -> dict[Hashable, object]:
        """The parameters of the policies that have any, each under its first name."""
        values = {name: self._policies[name].get_param_values() for name in self._first_names()}
        return {name: own for name, own in values.items() if not _is_nothing(own)}

    def set_param_values(self, values: Mapping[Name, object]) -> None:
        """Take parameters for every policy that has any, under one of its names.

        All must be given, since a sampler keeps only the latest update for replacing a worker.
        """
        if not isinstance(values, Mapping) or values.keys() - self._policies.keys():
            given = list(values) if isinstance(values, Mapping) else type(values).__name__
            raise ValueError(
                f"Expected a dict of parameters for {list(self._policies)}, but got {given}"
            )
        shares = self._shares(values)
        for name in self._first_names():
            if name not in shares and not _is_nothing(self._policies[name].get_param_values()):
                raise ValueError(
                    f"The update has no parameters for {name!r}. Send all that get_param_values "
                    "gives, changed or not."
                )
        for name in self._first_names():
            if name in shares:
                self._policies[name].set_param_values(shares[name])

    def __repr__(self) -> str:
        return f"PerAgentPolicy({self.policies!r})"

    @property
    def _policies(self) -> dict[Hashable, BatchedPolicy]:
        """`policies` as they are now, adapted."""
        adapted = {id(each.policy): each for each in self._given.values()}
        for policy in self.policies.values():
            if id(policy) not in adapted:
                adapted[id(policy)] = batched(policy)
        self._given = {name: adapted[id(each)] for name, each in self.policies.items()}
        return self._given

    def _parts(self) -> dict[str, object]:
        return {".policies": self.policies}

    def _set_part(self, key: str, value: Any) -> None:
        self.policies = value

    def _to_state(self) -> State:
        # The names of one policy share one dict, in a pickle and in a copy too.
        policies = self._policies
        stored = {id(each): each.stored() for each in policies.values()}
        return {"policies": {name: stored[id(each)] for name, each in policies.items()}}

    def _from_state(self, state: State) -> None:
        adapted = {id(each): restore_policy(each) for each in state["policies"].values()}
        self._given = {name: adapted[id(each)] for name, each in state["policies"].items()}
        vars(self).pop("policies", None)

    def _first_names(self) -> list[Hashable]:
        """One name for each policy."""
        firsts: dict[int, Hashable] = {}
        for name, policy in self.policies.items():
            firsts.setdefault(id(policy), name)
        return list(firsts.values())

    def _shares(self, values: Mapping[Name, object]) -> dict[Hashable, object]:
        """`values` under every name of the policies that they are for."""
        policies = self.policies
        given = {id(policies[name]): own for name, own in values.items()}
        if len(given) < len(values):
            raise ValueError(
                f"Some of {list(values)} name one policy. Give its parameters once, or give "
                "PerAgentPolicy separate policies."
            )
        return {name: given[id(each)] for name, each in policies.items() if id(each) in given}


def _is_nothing(parameters: object) -> bool:
    return parameters is None or (isinstance(parameters, tuple | Mapping) and not parameters)
