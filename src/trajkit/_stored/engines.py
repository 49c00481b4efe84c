"""Old built-in workers, and what was inside them, as the states of today's engines."""

import functools
import pickle
from collections.abc import Callable

from trajkit._engine.env_updates import ExistingEnvUpdate
from trajkit._engine.protocol import GameOptions, Setup
from trajkit._engine.ticks import TickEngine
from trajkit._state import State
from trajkit._stored.envs import batched_state, single_state
from trajkit._stored.games import agents_state, game_state, turns_state, with_plain_records
from trajkit._stored.loops import episodes_state, episodes_state_of_0_1
from trajkit._stored.policies import adapter_state
from trajkit._stored.shell import Shell
from trajkit._stored.upgrade import take
from trajkit._util.seeds import stream_id


def worker_state(attributes: State) -> State:
    """That of a built-in worker of either version."""
    state = take(attributes, "_seed", "_max_episode_length", "_worker_number")
    if "_runner" not in attributes:
        return state | _worker_of_0_1(attributes, *state.values())
    runner = attributes.pop("_runner")
    state |= {"n_envs": runner.n_envs, "n_ticks": runner.ticks_per_rollout, "games": None}
    if runner.kind == "GameRunner":
        teams, mask_from_info, state["n_ticks"], record_state = runner._game_options.fields
        state["games"] = GameOptions(teams, mask_from_info, record_state)._asdict()
    if runner.kind == "CentralRunner":
        state["n_envs"] = runner._arguments[2]
    return state | {"engine": _engine_state(runner)}


def converted_later(convert: Callable[..., State], old: bytes) -> bytes:
    """A pickle that opens as `convert(old's content)`, in the process that its envs belong in.

    It names the function, so a checkpoint that was saved again before its first call does too.
    """
    return pickle.dumps(_CallOnLoad(convert, _CallOnLoad(pickle.loads, old)))


def env_process_state(old: tuple[Shell, Shell, dict[int, Shell], int, object, State]) -> State:
    """That of one of CentralSampler's processes."""
    lanes, whole, groups, n_envs, group_sizes, generators = old
    return {
        "lanes": _lanes_state(lanes, whole, n_envs),
        "group_sizes": group_sizes,
        "groups": {group: batched_state(env) for group, env in groups.items() if env is not whole},
        "generators": generators,
    }


class _CallOnLoad:
    def __init__(self, function: Callable[..., object], argument: object) -> None:
        self._reduced = function, (argument,)

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced


def _engine_state(runner: Shell) -> State:
    plays_games, is_central = runner.kind == "GameRunner", runner.kind == "CentralRunner"
    holders = runner._policies if is_central else [runner.policy]
    state = {
        **runner.only("in_rollout _steps_per_row"),
        **_origin_state(runner.origin),
        "lanes": _remote_lanes_state(runner)
        if is_central
        else _lanes_state(runner.lanes, runner.env, runner.n_envs, getattr(runner, "roster", None)),
        "episodes": runner.loop and episodes_state(runner.loop),
        "agents": agents_state(),
        "plays_games": plays_games,
        "policies": [_policy_states(holder.current, plays_games) for holder in holders],
        "policy_generators": [holder.seeds for holder in holders],
    }
    if not plays_games:
        return state
    state["agents"] = agents_state(runner.splitter.next_id, runner.splitter._lanes)
    return with_plain_records(state)


def _origin_state(origin: Shell) -> State:
    return {"first_id": origin.fields[1], "stream": next(iter(origin.fields[5:]), None)}


def _policy_states(policy: Shell | None, plays_games: bool) -> list[State]:
    members = [] if policy is None else policy.members if policy.kind == "PolicyGroup" else [policy]
    return [turns_state(each.policy) if plays_games else adapter_state(each) for each in members]


def _lanes_state(
    lanes: Shell, env: Shell | None, n_envs: int, roster: Shell | None = None
) -> State:
    singles = env._envs if env is not None and env.kind == "EnvList" else []
    return {
        "n_envs": n_envs,
        "generator": lanes._rng,
        "envs": [] if env is None else lanes.envs,
        "borrowed": lanes._borrowed,
        "were_used_elsewhere": True,  # which both versions assumed, outside a sampler
        "must_reseed": False,
        "roster": env and roster,
        "games": roster and [game_state(single.env) for single in singles],
        "singles": list(map(single_state, singles)),
        "batched": env and batched_state(env),
    }


def _remote_lanes_state(runner: Shell) -> State | None:
    if not runner._groups:
        return None
    processes = runner.workers
    names = "spec", "limits", "has_reset_ticks", "is_vector_env"
    saved = {number: own.saved.fields for number, own in enumerate(processes.workers) if own.saved}
    later = functools.partial(converted_later, env_process_state)
    return {
        "generator": processes._rng,
        # Each process says whether its records are false when it is started.
        "facts": [
            dict(zip(names, own.fields), has_false_records=True) for own in processes.layouts
        ],
        "saved": {
            number: {"content": pickled and later(pickled), "reasons": reasons}
            for number, (pickled, reasons) in saved.items()
        },
        "groups": [
            {
                **group.only("_seeds _observations _rewards"),
                "workers": [(part.incarnation, part.resetting) for part in group._parts],
            }
            for group in runner._groups
        ],
    }


def _worker_of_0_1(attributes: State, seed: int | None, limit: int | None, number: int) -> State:
    """Its attributes were those of the runner, under other names."""
    n_ticks = attributes.pop("_ticks_per_rollout", None)
    old = take(attributes, "_n_envs", "_origin", "_lanes", "_env", "_policy", "_loop")
    old |= take(attributes, "_policy_seeds", "_is_rolling")
    n_envs, lanes, loop, policy = old["n_envs"], old["lanes"], old["loop"], old["policy"]
    plays_games = "_teams" in attributes
    state = {
        **_origin_state(old["origin"]),
        "in_rollout": old["is_rolling"],
        "steps_per_row": 1.0,
        "lanes": _lanes_state(lanes, None if plays_games else old["env"], n_envs),
        "episodes": None if plays_games else loop and episodes_state_of_0_1(loop),
        "agents": agents_state(attributes.pop("_next_id", 0)),
        "plays_games": plays_games,
        "policies": [[] if plays_games else _policy_states(policy, plays_games)],
        "policy_generators": [old["policy_seeds"]],
    }
    if not plays_games:
        return {"n_envs": n_envs, "n_ticks": n_ticks, "games": None, "engine": state}
    # Its games were never open between two rollouts, so a new engine takes them, and seeds them.
    options = GameOptions(attributes.pop("_teams"), attributes.pop("_mask_from_info"))
    attributes.pop("_roster", None)
    state["first_id"] += (loop._tick + 1) * loop._n_lanes if loop else 0
    state["stream"] = stream_id(seed, number)
    engine = TickEngine(Setup(seed, limit, number, n_envs, None, options), state)
    engine.update(
        [list(map(ExistingEnvUpdate, lanes.envs)) or None], [policy and policy.policy.policy]
    )
    state = engine.state()
    state["lanes"]["borrowed"] = lanes._borrowed
    return {"n_envs": n_envs, "n_ticks": None, "games": options._asdict(), "engine": state}
