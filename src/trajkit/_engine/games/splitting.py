"""From the steps of games to the trajectories of their agents."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import numpy as np

from trajkit._engine.games.records import Moves, Position, Row, Visit, gather, stack_observations
from trajkit._engine.games.roster import AGENTS_PER_LANE, Roster
from trajkit._engine.games.scoring import Scorer
from trajkit._engine.games.turns import FINAL
from trajkit._state import State
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import (
    MID,
    Columns,
    InfoColumns,
    check_samples,
    columns,
    logged,
    stack_infos,
    stack_values,
)

_MOST_LANE_STEPS = 10**12


class Step(NamedTuple):
    """An agent's turn, its action, and its next visit. `version` is that of the policy."""

    turn: Visit
    move: Row
    version: int
    outcome: Visit


@dataclasses.dataclass(slots=True)
class Episode:
    """One agent's episode.

    Attributes:
        first: Its first turn.
        id: Given when it first reaches a batch.
        n_earlier: The steps in its fragments so far.
        earlier: The last of those, as many as a fragment's history needs.
        steps: Those since.
        open_step: The step whose outcome is not known yet.
    """

    first: Visit
    id: int | None = None
    n_earlier: int = 0
    earlier: list[Step] = dataclasses.field(default_factory=list)
    steps: list[Step] = dataclasses.field(default_factory=list)
    open_step: tuple[Visit, Row, int] | None = None


class Fragment(NamedTuple):
    """One trajectory of an agent. `game` is the number of its game's among the loop's."""

    episode: Episode
    game: int
    start_step: int
    lane_step: int
    earlier: list[Step]
    steps: list[Step]
    final: Row


@dataclasses.dataclass(slots=True)
class Lane:
    """The state of one lane of games that is kept from batch to batch.

    Attributes:
        episodes: The open ones, by agent.
        lane_steps: The steps so far of each agent that has played here.
        next_tick: The game's own `lane_step` at which the lane goes on without a gap.
    """

    episodes: dict[int, Episode] = dataclasses.field(default_factory=dict)
    lane_steps: dict[int, int] = dataclasses.field(default_factory=dict)
    next_tick: int = 0


class Splitter:
    """Follows each agent through the batches of a loop that plays Games.

    Args:
        record_state: Whether to put the visits' states in the env infos.
    """

    def __init__(self, record_state: bool) -> None:
        self._next_id = 0  # each agent's episode has its own, and not that of its game
        self._record_state = record_state
        self._lanes: dict[int, Lane] = collections.defaultdict(Lane)
        self._scorer = Scorer()

    def state(self) -> State:
        """The agents' open episodes."""
        return {"next_id": self._next_id, "lanes": dict(self._lanes), **self._scorer.state()}

    def load(self, state: State) -> None:
        """Go on with those of a state."""
        self._next_id = state["next_id"]
        self._lanes.update(state["lanes"])
        self._scorer.load(state)

    def split(
        self,
        games: TrajectoryBatch,
        roster: Roster,
        n_frames: int,
        are_fragments: bool,
        first_id: int,
    ) -> dict[Hashable, TrajectoryBatch]:
        """Each team's steps whose outcome is known. The others wait for the next call.

        Args:
            games: The loop's next batch.
            roster: That of the games.
            n_frames: The most earlier observations that a history may need.
            are_fragments: Whether to say which games are over.
            first_id: The least that a new episode may have.
        """
        self._next_id = max(self._next_id, first_id)
        fragments: list[Fragment] = []
        for game in range(len(games)):
            fragments += self._follow(games, game, max(n_frames, 1))
        by_team = collections.defaultdict(list)
        for fragment in sorted(fragments, key=lambda each: each.episode.first.agent):
            episode = fragment.episode
            if episode.id is None:
                episode.id, self._next_id = self._next_id, self._next_id + 1
            by_team[roster.team_of[episode.first.agent]].append(fragment)
        batches = {
            team: self._batch(games, own, roster, team, are_fragments)
            for team, own in by_team.items()
        }
        return self._scorer.scored(games, batches, roster)

    def _follow(self, games: TrajectoryBatch, game: int, n_kept: int) -> list[Fragment]:
        """The agents' trajectories in one of the games'."""
        assert games.provenance is not None
        origin = {key: int(column[game]) for key, column in games.provenance.items()}
        lane, is_continued = self._lanes[origin["lane"]], origin["start_step"] > 0
        first_tick = origin.get("lane_step", lane.next_tick)
        if (lane.episodes and not is_continued) or first_tick != lane.next_tick:
            lane.lane_steps = {agent: count + 1 for agent, count in lane.lane_steps.items()}
        if not is_continued:
            lane.episodes = {}
        lane.next_tick = first_tick + int(games.lengths[game])
        episodes, fragments = lane.episodes, []

        def take_outcomes(position: Position, finals: dict[int, Row]) -> None:
            for visit in position.endings:
                _close_step(episodes[visit.agent], visit)
                end_fragment(episodes.pop(visit.agent), finals[visit.agent])
            for visit in position.turns:
                if visit.step_type == MID:
                    _close_step(episodes[visit.agent], visit)
            for agent, final in finals.items():
                if agent in episodes and episodes[agent].steps:
                    end_fragment(episodes[agent], final)

        def end_fragment(own: Episode, final: Row) -> None:
            agent, steps = own.first.agent, own.steps
            lane_step = lane.lane_steps.get(agent, 0)
            fragments.append(
                Fragment(own, game, own.n_earlier, lane_step, own.earlier, steps, final)
            )
            lane.lane_steps[agent] = lane_step + len(steps)
            own.n_earlier += len(steps)
            own.earlier, own.steps = (own.earlier + steps[-n_kept:])[-n_kept:], []

        rows = slice(games._starts[game], games._stops[game])
        positions = cast(Sequence[Position], games.observations[rows])
        for index, moves in enumerate(cast(Sequence[Moves], games.actions[rows])):
            if index or not is_continued:  # or else the last batch ended with this position
                take_outcomes(positions[index], moves.finals)
            for visit in positions[index].turns:
                if visit.step_type != MID:
                    episodes[visit.agent] = Episode(visit)
                move = moves.actions[visit.agent]
                episodes[visit.agent].open_step = visit, move, origin["policy_version"]
        last_moves = cast(Moves, games.last_agent_infos[FINAL][game])
        take_outcomes(cast(Position, games.last_observations[game]), last_moves.finals)
        return fragments

    def _batch(
        self,
        games: TrajectoryBatch,
        fragments: list[Fragment],
        roster: Roster,
        team: Hashable,
        are_fragments: bool,
    ) -> TrajectoryBatch:
        assert games.provenance is not None
        spec = roster.specs[team]
        turns, moves, _, outcomes = zip(*[step for each in fragments for step in each.steps])
        lengths = np.array([len(each.steps) for each in fragments])
        owners = np.array([each.game for each in fragments])
        firsts = [each.episode.first for each in fragments]
        provenance = columns.take(games.provenance, owners)

        episode_infos = stack_infos([visit.info for visit in firsts])
        if any(early := [visit.reward for visit in firsts]):
            episode_infos[logged.EARLY_PAY] = np.array(early)
        episode_infos["game_id"] = provenance["episode_id"]
        if are_fragments:
            episode_infos["game_over"] = games.terminals[games._stops[owners] - 1]
        if team in roster.named_teams:
            episode_infos["agent"] = stack_values([roster.names[visit.agent] for visit in firsts])

        # A step is FIRST or MID as its turn is, unless its outcome is an ending.
        step_types = np.array([visit.step_type for visit in outcomes], np.int8)
        goes_on = step_types == MID
        step_types[goes_on] = np.array([visit.step_type for visit in turns])[goes_on]

        observations = stack_observations(spec, turns)
        last_observations = stack_observations(spec, [each.steps[-1].outcome for each in fragments])
        check_samples("observations", observations, spec, "observation_space", len(turns))
        check_samples("observations", last_observations, spec, "observation_space", len(lengths))
        actions, agent_infos = gather(moves)
        last_infos = gather([each.final for each in fragments])[1]
        is_unknown = np.array([each.steps[-1].outcome.is_blind for each in fragments])
        optional = {}
        if is_unknown.any():
            optional["last_observation_known"] = ~is_unknown
            for part in (last_observations, last_infos):
                columns.put(part, is_unknown, columns.zeros(part, 1))
        history = _history(fragments, actions)
        if n_frames := moves[-1][0].n_frames:
            history["observations"] = _earlier_frames(fragments, observations, spec, n_frames)
        return TrajectoryBatch._trusted(
            spec,
            observations=observations,
            last_observations=last_observations,
            actions=actions,
            rewards=np.array([visit.reward for visit in outcomes]),
            env_infos=self._env_infos(turns, outcomes),
            agent_infos=agent_infos,
            step_types=step_types,
            lengths=lengths,
            episode_infos=episode_infos,
            last_agent_infos=last_infos,
            history=history,
            provenance=_provenance(
                fragments, provenance, are_fragments or team in roster.named_teams
            ),
            **optional,
        )

    def _env_infos(self, turns: Sequence[Visit], outcomes: Sequence[Visit]) -> InfoColumns:
        infos = stack_infos([visit.info for visit in outcomes])
        if self._record_state:
            for key, visits in (("state", turns), ("next_state", outcomes)):
                if key in infos:
                    raise ValueError(
                        f"record_state needs env_infos[{key!r}], but the game's own infos have "
                        "that key. Rename it in a wrapper, or leave record_state off."
                    )
                infos[key] = stack_values([visit.state for visit in visits])
        return infos


def _close_step(episode: Episode, outcome: Visit) -> None:
    assert episode.open_step is not None
    episode.steps.append(Step(*episode.open_step, outcome))
    episode.open_step = None


def _provenance(
    fragments: Sequence[Fragment], of_games: dict[str, np.ndarray], has_own_lanes: bool
) -> dict[str, np.ndarray]:
    """The agents' own, with the keys that their games' has."""
    agents = [each.episode.first.agent for each in fragments]
    own = {
        "episode_id": [each.episode.id for each in fragments],
        "start_step": [each.start_step for each in fragments],
        "lane": of_games["lane"] * AGENTS_PER_LANE + agents,
        "policy_version": [each.steps[0].version for each in fragments],
        "lane_step": [each.lane_step for each in fragments],
    }
    if not has_own_lanes:
        # Agents that share the game's lane count their steps far apart, so that a buffer for all
        # of them never takes one's episode to follow another's.
        own["lane"] = of_games["lane"]
        own["lane_step"] = np.array(agents, np.int64) * _MOST_LANE_STEPS + own["lane_step"]
    return {key: np.array(own.get(key, column)) for key, column in of_games.items()}


def _history(fragments: Sequence[Fragment], actions: Columns) -> dict[str, Columns]:
    """`[N, ...]`: the action and the reward before each fragment. Zeros where an episode starts."""
    before = {row: each.earlier[-1] for row, each in enumerate(fragments) if each.earlier}
    actions, rewards = columns.zeros(actions, len(fragments)), np.zeros(len(fragments))
    if before:
        earlier, _ = gather([step.move for step in before.values()])
        actions = columns.put(actions, list(before), earlier)
        rewards[list(before)] = [step.outcome.reward for step in before.values()]
    return {"action": actions, "reward": rewards}


def _earlier_frames(
    fragments: Sequence[Fragment], observations: Columns, spec: EnvSpec, n_frames: int
) -> Columns:
    """`[N, n_frames, ...]`: the observations before each fragment. Zeros before its episode."""
    frames = columns.zeros(observations, len(fragments) * n_frames)
    known = {
        (row + 1) * n_frames - age: step.turn
        for row, each in enumerate(fragments)
        for age, step in enumerate(each.earlier[::-1][:n_frames], 1)
    }
    if known:
        frames = columns.put(frames, list(known), stack_observations(spec, list(known.values())))
    return columns.map_leaves(
        lambda leaf: leaf.reshape(len(fragments), n_frames, *leaf.shape[1:]), frames
    )
