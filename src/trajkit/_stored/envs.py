"""Old envs, wrappers and adapters."""

import pickle

import numpy as np

from trajkit._live import dumps
from trajkit._state import State
from trajkit._stored.shell import Shell
from trajkit._stored.upgrade import take

_MODES = {
    "_NextStep": "NextStep",
    "_SameStep": "SameStep",
    "_Simulator": "SameStep",
    "_Disabled": "Disabled",
}
_ARRAY_TYPES = {"EnvArrays": "numpy", "TorchArrays": "torch", "JaxArrays": "jax"}


def bounds(attributes: State) -> State:
    """What `bound_actions` gave for an env or a VectorEnv of Gymnasium's."""
    old = attributes.pop("_bounds")
    return {"boxes": old._leaves, "rescale": old._rescale}


def duck_bounds(attributes: State) -> State:
    """What it gave for another env."""
    return {**bounds(attributes), **take(attributes, "env", "action_space")}


def jax_env(attributes: State) -> State:
    """What `from_gymnax` and `from_brax` gave."""
    old, lanes = pickle.loads(attributes.pop("_task")), attributes.pop("_lanes")
    task = {"library": "brax", "env": old._env, "limit": old.max_episode_length}
    if old.kind == "GymnaxTask":
        task.update(library="gymnax", params=old._params)
    else:
        task["action_repeat"] = 1
    fields = "keys", "states", "observations", "n_steps"
    lanes = None if lanes is None else dict(zip(fields, lanes))
    return {**take(attributes, "max_episode_steps"), "task": dumps(task), "lanes": lanes}


def unity_game(attributes: State) -> State:
    """What `from_unity` gave."""
    names = "_name _action_spec observation_space action_space names playing deciding _released"
    behaviors = [_values(old, names) for old in attributes.pop("_behaviors").values()]
    state = take(attributes, "_scene", "_add_group_reward", "has_held_decisions")
    state |= take(attributes, "metadata", "agents_by_behavior", "possible_agents")
    return {**state, "behaviors": behaviors}


def single_state(old: Shell) -> State:
    """The state of a SingleEnv, whose env is `old.env`."""
    return {**_values(old, "limit cut_at _seed"), "reset_gives_info": old._is_modern}


def batched_state(old: Shell) -> State:
    """The state of an EnvList, whose singles are `old._envs`, or of an adapter of `old._env`."""
    state = _values(old, "spec limits _observations")
    if old.kind == "EnvList":
        return {**state, "checks": _single_checks(old)}
    arrays = getattr(old, "_arrays", None)
    return {
        **state,
        **_values(old, "_seeds _ended _ready _ready_infos resetting"),
        "own_limit": old.spec.max_episode_length,  # only the smaller of the two limits was kept
        "autoreset_mode": _MODES[old.kind],
        "array_type": None if arrays is None else _ARRAY_TYPES[arrays.kind],
        "device": getattr(arrays, "_device", None),
        "keeps_tensors": getattr(arrays, "keeps_tensors", False),
        "on_device": getattr(old, "_on_device", False),
        "allow_missing_final": getattr(old, "_allows_missing_final", False),
        "has_warned": getattr(old, "_has_warned", False),
        "has_finals": getattr(old, "_has_finals", True),
        "reward_shape": getattr(old, "_reward_shape", None),
        "checks": {
            key: own
            for each in getattr(old, "_checks", ())
            for key, own in _vector_checks(each, len(old.limits)).items()
        },
    }


def _single_checks(old: Shell) -> State:
    watched: dict[int, State] = {}
    for lane, step in enumerate(old._steps):
        if isinstance(step, Shell) and step.kind == "_RefuseOwnEndings":
            watched[lane] = {}
        elif isinstance(step, Shell) and step._endings_left:
            watched[lane] = _values(step, "_endings_left _previous")
    has_begun = getattr(old, "_has_begun", old._observations is not None)
    endings = _endings(getattr(old, "_checks", None), 0 if has_begun else len(old._envs))
    return {"endings": endings, "watched": watched}


def _endings(old: Shell | None, n_lanes: int) -> State:
    """Where there is no `old`, the state of checks that are yet to begin in `n_lanes` lanes."""
    state: State = {"last_steps": {}, "repeating": set()}
    if old is not None:
        return {**state, "n_endings": old.lanes, **_values(old, "_starts _n_suspect _kinds_seen")}
    n_endings, n_suspect = dict.fromkeys(range(n_lanes), 0), [0] * n_lanes
    return dict(state, n_endings=n_endings, starts=None, n_suspect=n_suspect, kinds_seen=set())


def _vector_checks(old: Shell, n_lanes: int) -> State:
    """The states of those that do its work. Before its first reset, it lacked some attributes."""
    if old.kind == "_SubEnvs":
        return {"endings": _endings(old._endings, n_lanes)}
    if old.kind == "_Lives":
        state = _values(old, "_at_start _games_go_on")
        others = {"lives": state["at_start"], "spared": np.zeros(n_lanes, bool), "all_lost": False}
        return {"lives": {**state, **others}}
    if old.kind == "_FrozenLanes":
        state = _values(old, "_moved _n_ticks _n_frozen")
        return {"frozen_lanes": {**state, "env_state": getattr(old, "_state", None)}}
    if old.kind != "_ResetTicks":
        return {"changed_rewards" if old.kind == "_ChangedRewards" else "atari_clipping": {}}
    checks = {"reset_ticks": _values(old, "_n_reset_ticks")}
    if (starts := getattr(old, "_starts", None)) is not None:  # it declared no mode
        checks["endings"] = {**_endings(None, n_lanes), "starts": starts}
    return checks


def _values(old: Shell, names: str) -> State:
    """These attributes, each under its name less the underscore. None where one was not set."""
    return {name.lstrip("_"): getattr(old, name, None) for name in names.split()}
