"""A PettingZoo game, turn-based or parallel, as one env.

An agent is *visited* in the step that brings its next turn, or its ending. Only then does its
observation change, and only then is it paid, for all that it earned since it last acted.
"""

import contextlib
import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np

from trajkit._engine.games.records import UNPLAYED, Moves, Position, Unplayed, Visit
from trajkit._engine.games.roster import MASK, Roster
from trajkit._state import State
from trajkit.data._shared import FIRST, MID, TERMINAL, TIMEOUT, Info, columns, snapshot_info

_RECORDS: gymnasium.Space[object] = gymnasium.Space()
_STORED = (
    *("roster", "record_state", "observations", "rewards", "infos", "playing", "turns"),
    *("present", "seen", "yet_to_act", "unplayed", "n_moves"),
)


class Game(gymnasium.Env):
    """Its observation is a Position, and its action is Moves. It always ends by terminating."""

    observation_space = action_space = _RECORDS

    def __init__(self, game: Any, roster: Roster, record_state: bool) -> None:
        if record_state:
            _check_state(game)
        self._game, self._roster, self._record_state = game, roster, record_state
        self._begin_game()

    def state(self) -> State:
        """All but the game itself."""
        return {name: getattr(self, f"_{name}") for name in _STORED}

    @classmethod
    def from_state(cls, game: object, state: State) -> "Game":
        """Go on with `game` where `state` was taken."""
        restored = cls(game, state["roster"], record_state=False)
        vars(restored).update({f"_{name}": state[name] for name in _STORED})
        return restored

    def _begin_game(self) -> None:
        # What the game has said of each agent since its last visit.
        self._observations: dict[Hashable, object] = {}
        self._rewards: dict[Hashable, float] = {}
        self._infos: dict[Hashable, Info] = {}
        # The last visit of each agent that has acted, and has had no ending since.
        self._playing: dict[Hashable, Visit] = {}
        self._present: frozenset[Hashable] = frozenset()  # its `agents`, when last looked at
        self._seen: set[Hashable] = set()  # all that were ever there
        self._yet_to_act: frozenset[Hashable] = frozenset()  # have neither acted nor ended since
        self._unplayed: tuple[Visit, ...] = ()  # such agents' endings, until a step reports them
        self._n_moves = 0
        self._begin_tick()

    def _begin_tick(self) -> None:
        self._turns: dict[Hashable, Visit] = {}
        self._endings: list[Visit] = []
        self._state: object = None  # until a visit needs it

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[Position, dict[str, object]]:
        game = self._game
        if seed is not None:
            # The first two offsets are those of this env's own spaces.
            spaces = [game.action_space(name) for name in self._roster.names]
            for offset, space in {id(own): (i, own) for i, own in enumerate(spaces, 3)}.values():
                space.seed(seed + (offset << 32))
        result = game.reset(seed=seed)
        self._begin_game()
        if self._roster.is_turn_based:
            self._next_turn()
        else:
            self._take_parallel_step(result[0], {}, {}, {}, result[1])
        return Position([], sorted(self._turns.values()), False), {}

    def step(self, action: Moves) -> tuple[Position, float, bool, bool, dict[str, object]]:
        game, roster = self._game, self._roster
        moves = {
            roster.names[number]: _own_copy(columns.take(output.values, index))
            for number, (output, index) in action.actions.items()
        }
        self._playing.update(self._turns)
        if self._yet_to_act:
            self._yet_to_act = self._yet_to_act.difference(self._turns)
        self._begin_tick()
        if roster.is_turn_based:
            if moves:
                game.step(*moves.values())
            self._next_turn()
            is_over = not game.agents
        else:
            ended = self._take_parallel_step(*game.step(moves))
            if roster.is_endless and game.unwrapped.has_held_decisions:
                self._take_parallel_step(*game.step({}))
            # Some games keep listing the agents that have ended.
            is_over = not roster.is_endless and ended.issuperset(game.agents)
        self._n_moves += bool(moves) or not roster.is_turn_based
        is_over = is_over or self._n_moves == roster.limit
        leaving = self._playing.keys() - (() if is_over else game.agents)
        for name in sorted(leaving, key=self._number):
            self._cut(name)
        for name in sorted(self._yet_to_act if is_over else (), key=self._number):
            self._cut(name)
        turns = [] if is_over else sorted(self._turns.values())
        info: dict[str, object] = {UNPLAYED: Unplayed([*self._unplayed])} if self._unplayed else {}
        self._unplayed = ()
        return Position(self._endings, turns, is_over), 0.0, is_over, False, info

    def _note_arrivals(self, names: Iterable[Hashable]) -> None:
        """Some games keep listing the agents that have ended, so only a new name is an arrival."""
        present = frozenset(names)
        if present != self._present:
            arrivals = (present - self._present).difference(self._playing)
            self._present = present
            self._seen |= arrivals
            self._yet_to_act |= {name for name in arrivals if name in self._roster.numbers}

    def _next_turn(self) -> None:
        """Let the agents whose episodes have ended leave, up to one that has a move to make."""
        game, left = self._game, set()
        while game.agents:
            self._note_arrivals(game.agents)
            name = game.agent_selection
            if name in left:
                return  # it is back already, and has its turn in the next tick
            observation, reward, terminated, truncated, info = game.last()
            self._store_result(name, observation, reward, info)
            self._visit(name, TERMINAL if terminated else TIMEOUT if truncated else MID)
            if not (terminated or truncated):
                return
            left.add(name)
            self._present -= {name}
            game.step(None)
            self._state = None

    def _take_parallel_step(
        self,
        observations: Mapping[Hashable, object],
        rewards: Mapping[Hashable, float],
        terminations: Mapping[Hashable, bool],
        truncations: Mapping[Hashable, bool],
        infos: Mapping[Hashable, Info],
    ) -> set[Hashable]:
        """Take a parallel step's results, and return who ended. Those not shown do not act."""
        ended, present = set(), set(self._game.agents)
        self._note_arrivals(present)
        for name in dict.fromkeys([*observations, *rewards, *terminations, *truncations]):
            if name not in self._roster.numbers and name not in present:
                continue  # such as the "common" or "__all__" of some games
            self._store_result(name, observations.get(name), rewards.get(name, 0), infos.get(name))
            if terminations.get(name) or truncations.get(name):
                self._visit(name, TERMINAL if terminations.get(name) else TIMEOUT)
                ended.add(name)
            elif name in observations and name in present:
                self._visit(name, MID)
        return ended

    def _cut(self, name: Hashable) -> None:
        """End the episode of an agent that the game has not given an ending."""
        game, ending = self._game, TIMEOUT
        if name in self._turns:
            self._end(name, self._turns.pop(name)._replace(step_type=TIMEOUT))
            return
        if self._roster.is_turn_based and name in game.agents:
            # What `last` would show at its turn.
            self._store_result(
                name, game.observe(name), game._cumulative_rewards[name], game.infos[name]
            )
            ending = TERMINAL if game.terminations[name] else TIMEOUT
        self._visit(name, ending)

    def _store_result(
        self, name: Hashable, observation: object, reward: float | np.ndarray, info: Info | None
    ) -> None:
        """Keep what the game says of an agent, for its next visit."""
        if not isinstance(reward, int | float):
            if np.size(reward) != 1:
                raise ValueError(f"An agent's reward must be one number, but {name!r} got {reward}")
            reward = np.ravel(reward)[0]
        if not math.isfinite(reward):
            raise ValueError(
                f"Rewards must be finite, but {name!r} got {reward} at move {self._n_moves}"
            )
        if reward:
            self._rewards[name] = self._rewards.get(name, 0.0) + float(reward)
        if observation is not None:
            self._observations[name] = _own_copy(observation)
        if info:
            self._infos[name] = snapshot_info(info)
        elif info is not None:
            self._infos.pop(name, None)

    def _visit(self, name: Hashable, step_type: int) -> None:
        number, previous = self._number(name), self._playing.get(name)
        reward, info = self._rewards.pop(name, 0.0), self._infos.pop(name, columns.EMPTY)
        observation = self._observations.pop(name, None)
        if previous is None and step_type != MID:
            if name in self._yet_to_act or (reward and name not in self._seen):
                self._seen |= {name}
                self._end(name, Visit(number, step_type, None, reward, info, None))
            return
        if is_blind := observation is None:
            if previous is None or step_type == MID:
                which = "its first" if previous is None else "a"
                raise ValueError(f"The agent {name!r} has {which} turn, but no observation")
            observation = previous.observation
        elif self._roster.mask_from_info:
            observation = {"observation": observation, MASK: self._mask(name, info, step_type)}
        if self._record_state and self._state is None:
            self._state = _own_copy(self._game.state())
        step_type = FIRST if previous is None else step_type
        visit = Visit(number, step_type, observation, reward, info, self._state, is_blind)
        if step_type <= MID:
            self._turns[name] = visit
        else:
            self._end(name, visit)

    def _end(self, name: Hashable, visit: Visit) -> None:
        if self._playing.pop(name, None) is not None:
            self._endings.append(visit)
        else:
            self._yet_to_act -= {name}
            self._unplayed += (visit,)

    def _mask(self, name: Hashable, info: Info, step_type: int) -> np.ndarray:
        if info.get(MASK) is not None:
            return np.asarray(info[MASK]).astype(bool).astype(np.int8)
        if step_type == MID:
            raise ValueError(
                f"mask_from_info needs {MASK!r} in the info at each turn, but that of {name!r} "
                f"has {list(info)}"
            )
        return np.ones(self._game.action_space(name).n, np.int8)

    def _number(self, name: Hashable) -> int:
        if name not in self._roster.numbers:
            raise ValueError(f"The agent {name!r} is not in the env's possible_agents")
        return self._roster.numbers[name]


def _own_copy(value: object) -> object:
    """A copy of an observation, a state or an action, which the game may go on to overwrite."""
    if type(value) is np.ndarray:
        return columns.snapshot(value)
    return tuple(map(_own_copy, value)) if type(value) is tuple else snapshot_info(value)


def _check_state(game: Any) -> None:
    """Every PettingZoo env inherits a `state`, so only a call shows whether it has one."""
    with contextlib.suppress(Exception):  # most games have none before their first reset
        if game.state() is not None:
            return
    game.reset()
    cause = None
    try:
        if game.state() is not None:
            return
    except (NotImplementedError, AttributeError) as error:
        cause = error
    raise ValueError(
        "record_state needs a game with state(), but this one gives none. Define it in a wrapper, "
        "or leave record_state off."
    ) from cause
