"""A PettingZoo game, turn-based or parallel, as one env whose parts are its agents.

An agent is *visited* in the step that brings its next turn, or its ending. Only then does its
observation change, and only then is it paid, for all that it earned since it last acted.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from trajkit.data import EnvSpec
from trajkit.data._infos import snapshot_info
from trajkit.data._spec import bounds_of, kind_of, map_space, same_spaces
from trajkit.data._step_type import MID, TERMINAL, TIMEOUT
from trajkit.spaces import to_akro, to_gymnasium

WAITS, BEGINS, ACTS = range(3)
"""An agent's turn: none, its first of this life, or a later one."""


class Game(gymnasium.Env):
    """Agents are numbered team by team.

    The observation is `(turns, observations)` and the action is `actions`, each with an item for
    each agent. So has the reward. The info has `visits`: for each agent 0, or MID, TERMINAL or
    TIMEOUT; and under each visited agent's number, its info.

    Attributes:
        teams: The agents' numbers, by team. An agent in none is a team of its own.
        names: Each agent's name.
        specs: Each team's EnvSpec.
    """

    def __init__(self, game: Any, teams: Mapping[Any, Sequence[Any]], limit: int | None) -> None:
        if not hasattr(game, "possible_agents"):
            raise TypeError(f"Expected a PettingZoo env, with possible_agents, but got {game!r}")
        self._game = game
        self.max_episode_length = limit
        rosters = _rosters(list(game.possible_agents), teams)
        self.names = [name for roster in rosters.values() for name in roster]
        self._numbers = {name: number for number, name in enumerate(self.names)}
        self.teams = {team: [self._numbers[name] for name in own] for team, own in rosters.items()}
        specs = [
            EnvSpec(to_akro(game.observation_space(name)), to_akro(game.action_space(name)), limit)
            for name in self.names
        ]
        self.specs = {team: specs[numbers[0]] for team, numbers in self.teams.items()}
        for team, numbers in self.teams.items():
            if not all(same_spaces(self.specs[team], specs[number]) for number in numbers):
                raise ValueError(f"The agents of team {team!r} must all have the same spaces")
        spaces = gymnasium.spaces
        self.observation_space = spaces.Tuple(
            [
                spaces.MultiDiscrete([3] * len(specs), np.int8),
                spaces.Tuple([to_gymnasium(spec.observation_space) for spec in specs]),
            ]
        )
        self.action_space = spaces.Tuple([to_gymnasium(spec.action_space) for spec in specs])
        self._blanks = [blank(spec.observation_space) for spec in specs]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[Any, Any]]:
        game = self._game
        result = game.reset(seed=seed)
        if seed is not None:
            for number, name in enumerate(self.names, 3):
                game.action_space(name).seed(seed + (number << 32))
        self._observations = list(self._blanks)
        self._unpaid = np.zeros(len(self.names))
        self._infos: dict[Any, Any] = {}
        self._playing: set[Any] = set()
        self._n_steps = 0
        self._begin_tick()
        if hasattr(game, "agent_iter"):
            self._next_turn()
        else:
            self._hear(result[0], {}, {}, {}, result[1])
        return self._observe(), self._info

    def step(self, actions: Any) -> tuple[Any, Any, bool, bool, dict[Any, Any]]:
        game = self._game
        moves = {self.names[number]: actions[number] for number in self._turns.nonzero()[0]}
        self._playing.update(moves)
        self._begin_tick()
        if hasattr(game, "agent_iter"):
            if moves:
                game.step(*moves.values())
            self._next_turn()
        else:
            self._hear(*game.step(moves))
        self._n_steps += 1
        is_over = not game.agents or self._is_over
        is_over = is_over or self._n_steps == self.max_episode_length
        for name in sorted(self._playing, key=self._numbers.__getitem__):
            if is_over or name not in game.agents:
                self._cut(name)
        return self._observe(), self._rewards, is_over, False, self._info

    def _begin_tick(self) -> None:
        self._turns = np.zeros(len(self.names), np.int8)
        self._rewards = np.zeros(len(self.names))
        self._info: dict[Any, Any] = {"visits": np.zeros(len(self.names), np.int8)}
        self._is_over = False

    def _next_turn(self) -> None:
        """Let the agents whose episodes have ended leave, up to one that has a move to make."""
        game = self._game
        while game.agents:
            name = game.agent_selection
            if self._info["visits"][self._number(name)]:
                return  # it has just left and is back: its ending needs a tick to itself
            observation, reward, terminated, truncated, info = game.last()
            self._note(name, observation, reward, info)
            self._visit(name, TERMINAL if terminated else TIMEOUT if truncated else MID)
            if not (terminated or truncated):
                return
            game.step(None)

    def _hear(
        self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any
    ) -> None:
        """Take a parallel step's results. Agents that it does not show make no decision."""
        ended = set()
        for name in dict.fromkeys([*observations, *rewards, *terminations, *truncations]):
            self._note(name, observations.get(name), rewards.get(name, 0), infos.get(name))
            if terminations.get(name) or truncations.get(name):
                self._visit(name, TERMINAL if terminations.get(name) else TIMEOUT)
                ended.add(name)
            elif name in observations and name in self._game.agents:
                self._visit(name, MID)
        self._is_over = ended.issuperset(self._game.agents)

    def _cut(self, name: Any) -> None:
        """End the episode of an agent that the game has not given an ending."""
        game, ending = self._game, TIMEOUT
        is_seen = self._info["visits"][self._numbers[name]]
        if hasattr(game, "agent_iter") and name in game.agents and not is_seen:
            # What `last` would show at its turn.
            self._note(name, game.observe(name), game._cumulative_rewards[name], game.infos[name])
            ending = TERMINAL if game.terminations[name] else TIMEOUT
        self._visit(name, ending)

    def _note(self, name: Any, observation: Any, reward: Any, info: Any) -> None:
        number = self._number(name)
        self._unpaid[number] += reward
        if observation is not None:
            self._observations[number] = snapshot_info(observation)
        if info is not None:
            self._infos[name] = snapshot_info(info)

    def _visit(self, name: Any, step_type: int) -> None:
        number = self._numbers[name]
        self._info["visits"][number] = step_type
        if info := self._infos.pop(name, None):
            self._info[number] = info
        self._rewards[number] += self._unpaid[number]
        self._unpaid[number] = 0
        if step_type == MID:
            self._turns[number] = ACTS if name in self._playing else BEGINS
        else:
            self._playing.discard(name)

    def _number(self, name: Any) -> int:
        if name not in self._numbers:
            raise ValueError(f"The agent {name!r} is not in the env's possible_agents")
        return self._numbers[name]

    def _observe(self) -> tuple[np.ndarray, tuple[Any, ...]]:
        return self._turns, tuple(self._observations)


def blank(space: Any) -> Any:
    """A sample that stands in for an agent that has none."""

    def leaf(own: Any) -> Any:
        if kind_of(own) == "other":
            return own.sample()
        return np.clip(np.zeros(own.shape), *bounds_of(own)).astype(own.dtype)  # type: ignore[misc]

    return map_space(leaf, space)


def _rosters(agents: list[Any], teams: Mapping[Any, Sequence[Any]]) -> dict[Any, list[Any]]:
    listed = [name for roster in teams.values() for name in roster]
    alone = [name for name in agents if name not in listed]
    if (
        len(set(listed)) < len(listed)
        or not set(agents).issuperset(listed)
        or not all(teams.values())
        or not teams.keys().isdisjoint(alone)
    ):
        raise ValueError(
            f"teams must map names of their own to lists of the agents {agents}, each in at most "
            f"one, but got {dict(teams)}"
        )
    return {**{team: list(roster) for team, roster in teams.items()}, **{n: [n] for n in alone}}
