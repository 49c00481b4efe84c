"""A game's agents, teams and spaces."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium
import numpy as np

from trajkit.data import EnvSpec
from trajkit.data._shared import Space, kind_of, same_spaces
from trajkit.spaces import to_akro, to_gymnasium

Teams: TypeAlias = Mapping[Any, Sequence[Hashable]]
"""The agents of each team, by its name."""

MASK = "action_mask"
AGENTS_PER_LANE = 1_000_000
"""An agent's lane is its game's times this, plus its number, whatever other workers play."""


@dataclasses.dataclass(eq=False)
class Roster:
    """A game's agents, numbered team by team. An agent in no team is a team of its own.

    Attributes:
        names: Each agent's name.
        numbers: Each agent's number, by its name.
        team_of: Each agent's team.
        teams: The agents' numbers, by team.
        named_teams: The teams that are not just a lone agent.
        specs: Each team's EnvSpec.
        limit: The most moves in a game, or None. A parallel game's step is one move.
        mask_from_info: Whether observations are joined with the infos' action masks.
        is_turn_based: Whether one agent moves at a time.
        is_endless: Whether the game goes on even with no agents in it.
    """

    limit: int | None
    mask_from_info: bool
    is_turn_based: bool
    is_endless: bool
    named_teams: set[Hashable]
    names: list[Hashable] = dataclasses.field(default_factory=list)
    numbers: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    team_of: list[Hashable] = dataclasses.field(default_factory=list)
    teams: dict[Hashable, range] = dataclasses.field(default_factory=dict)
    specs: dict[Hashable, EnvSpec] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, game: object, teams: Teams, limit: int | None, mask_from_info: bool) -> "Roster":
        """That of a PettingZoo env."""
        if not hasattr(game, "possible_agents"):
            raise TypeError(f"Expected a PettingZoo env, with possible_agents, but got {game!r}")
        if len(game.possible_agents) > AGENTS_PER_LANE:
            raise ValueError(f"A game may have at most {AGENTS_PER_LANE:,} possible_agents")
        inner = getattr(game, "unwrapped", game)
        is_endless = getattr(inner, "goes_on_without_agents", False)
        teams = teams or getattr(inner, "agents_by_behavior", {})
        roster = cls(limit, mask_from_info, hasattr(game, "agent_iter"), is_endless, set(teams))
        for team, names in _all_teams(list(game.possible_agents), teams).items():
            roster.teams[team] = range(len(roster.names), len(roster.names) + len(names))
            roster.names += names
            roster.team_of += [team] * len(names)
            roster.specs[team] = roster._team_spec(game, team, names)
        roster.numbers.update((name, number) for number, name in enumerate(roster.names))
        return roster

    def check_same(self, other: "Roster") -> None:
        """Raise unless the two games can be played side by side."""
        if self.names != other.names:
            raise ValueError(
                f"A worker's games must have the same possible_agents, but got {self.names} and "
                f"{other.names}"
            )
        for team, spec in self.specs.items():
            if not same_spaces(spec, other.specs[team]):
                raise ValueError(
                    f"A worker's games must have the same spaces, but {team!r} has {spec} in one "
                    f"and {other.specs[team]} in another"
                )

    def _team_spec(self, game: Any, team: Hashable, names: list[Hashable]) -> EnvSpec:
        seen, actions = game.observation_space(names[0]), game.action_space(names[0])
        spec = self._spec_of(names[0], seen, actions)
        for name in names[1:]:
            own_seen, own_actions = game.observation_space(name), game.action_space(name)
            if own_seen is seen and own_actions is actions:
                continue
            if not same_spaces(spec, self._spec_of(name, own_seen, own_actions)):
                raise ValueError(
                    f"The agents of team {team!r} must all have the same spaces, but {names[0]!r} "
                    f"has {seen} and {actions}, and {name!r} has {own_seen} and {own_actions}"
                )
        return spec

    def _spec_of(self, name: Hashable, seen: Space, actions: Any) -> EnvSpec:
        if self.mask_from_info:
            if kind_of(actions) != "discrete":
                raise ValueError(
                    f"mask_from_info needs Discrete actions, but {name!r} has {actions}"
                )
            mask = gymnasium.spaces.Box(0, 1, (int(actions.n),), np.int8)
            seen = gymnasium.spaces.Dict({"observation": to_gymnasium(seen), MASK: mask})
        return EnvSpec(to_akro(seen), to_akro(actions), self.limit)


def _all_teams(agents: list[Hashable], teams: Teams) -> dict[Hashable, list[Hashable]]:
    listed = {name for names in teams.values() for name in names}
    alone = [name for name in agents if name not in listed]
    if (
        len(listed) < sum(map(len, teams.values()))
        or not listed.issubset(agents)
        or not all(teams.values())
        or not teams.keys().isdisjoint(alone)
    ):
        raise ValueError(
            f"teams must map names of their own to lists of the agents {agents}, each in at most "
            f"one, but got {dict(teams)}"
        )
    return {team: list(names) for team, names in teams.items()} | {name: [name] for name in alone}
