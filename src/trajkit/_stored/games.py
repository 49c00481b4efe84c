"""0.2's games, teams and records of turns."""

from collections.abc import Callable

from trajkit._engine.games.storing import TAG, converted
from trajkit._state import State
from trajkit._stored.policies import adapter_state
from trajkit._stored.shell import Shell

# By old class: the kind of record, and a named tuple's fields.
_RECORDS = {
    "Episode": ("episode", ""),
    "Lane": ("lane", ""),
    "Moves": ("moves", ""),
    "Player": ("player", ""),
    "PolicyOutput": ("policy output", ""),
    "Position": ("position", ""),
    "Roster": ("roster", ""),
    "Step": ("step", "turn move version outcome"),
    "Visit": ("visit", "agent step_type observation reward info state"),
}


def with_plain_records(state: State) -> State:
    """An engine's state with dicts in place of the records' shells."""

    def convert(value: object, inner: Callable[[object], object]) -> object:
        if not isinstance(value, Shell):
            return value
        kind, names = _RECORDS[value.kind]
        fields = {**vars(value), **dict(zip(names.split(), value.fields))}
        return {TAG: kind, **{name: inner(own) for name, own in fields.items() if name != "fields"}}

    return converted(state, convert)


def game_state(game: Shell) -> State:
    """One that has not been reset has only its roster. None knew of agents that never acted."""
    return {
        **game.only("_roster _record_state"),
        **{
            name: getattr(game, f"_{name}", {})
            for name in ("observations", "rewards", "infos", "playing", "turns")
        },
        "n_moves": getattr(game, "_n_moves", 0),
        "present": frozenset(),
        "seen": set(),
        "yet_to_act": frozenset(),
        "unplayed": (),
    }


def turns_state(old: Shell) -> State:
    """That of a TurnTaker."""
    teams = {
        name: {
            **team.only("_is_taken _actions"),
            "policy": adapter_state(team.policy),
            "players": list(team._players.values()),
        }
        for name, team in old._teams.items()
    }
    own = old.only("policy _seed _total_steps _seen _roster")
    return {**own, "team_seeds": getattr(old, "_seeds", None), "teams": teams}


def agents_state(next_id: int = 0, lanes: dict[int, Shell] | None = None) -> State:
    """That of a Splitter, which kept no sums."""
    return {
        "next_id": next_id,
        "lanes": dict(lanes or {}),
        "totals": {},
        "open_games": {},
        "notes": [],
    }
