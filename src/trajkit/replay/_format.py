"""A buffer as plain data. Pickles and saved files hold this, so version 1 must always load.

It says what the buffer holds, and nothing of how: no slots, pool rows, digests or sums. With S
steps, oldest first, and M distinct observations, it is a dict of:

    version        1
    kind           "uniform" or "prioritized"
    options        the constructor's arguments: OPTIONS, and if prioritized PRIORITY_OPTIONS.
                   `beta` is a float, or else the schedule itself: the one value that is not plain.
    total_steps    steps ever added. The S steps have the last S indices below it.
    generator      uint64 [6]: PCG64's state and increment, high word first; has_uint32; uinteger
    last_indices   int64 [B] of the last sample, or None
    observations   [M, ...] columns, or None if S is 0
    steps          None if S is 0, or else [S, ...] columns:
        actions, rewards, step_types, env_infos, agent_infos
        prev_actions, prev_rewards    only with keep_prev
        frames       int64 [S, frame_stack + 1] rows of `observations`: the step's stack, oldest
                     first, then its next observation. -1 is zeros, before an episode's start.
        next         int64: the position among the S of the episode's next step, or -1
        episode_id   int64, from provenance; 0 without
        step         int64: the step's number in its episode, from provenance; -1 without
    priorities     only if prioritized:
        masses       float64 [S]: priority ** alpha
        top_mass     the mass at which new steps enter
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from trajkit._util.arguments import check_count
from trajkit.data import EnvSpec
from trajkit.data._shared import (
    FIRST,
    TERMINAL,
    Columns,
    check_infos,
    check_rewards,
    check_same_form,
    check_samples,
    check_step_types,
    columns,
)
from trajkit.replay import _layout, _links
from trajkit.replay._links import BLANK, EPISODE, FRAMES, NEXT, NONE, PREVIOUS, RESERVED, RESUMES_AT
from trajkit.replay._pool import assign
from trajkit.replay._store import Store

VERSION = 1
OPTIONS = ("capacity", "n_step", "discount", "frame_stack", "env_infos", "agent_infos", "keep_prev")
PRIORITY_OPTIONS = ("alpha", "beta")

_KEYS = (
    *("version", "kind", "options", "total_steps", "generator", "last_indices"),
    *("observations", "steps"),
)
_STEP_KEYS = (
    *("actions", "rewards", "step_types", "env_infos", "agent_infos"),
    *("frames", "next", "episode_id", "step"),
)
_MOST_STEPS = 2**62
_WORD = 2**64


def slots_by_age(store: Store) -> np.ndarray:
    """The slots in use, oldest first."""
    return np.arange(store.oldest, store.added) % store.capacity


def dump_store(store: Store) -> dict[str, Columns | None]:
    """The state's `observations` and `steps`."""
    if not store.added:
        return {"observations": None, "steps": None}
    slots = slots_by_age(store)
    links = store.links[slots]
    rows = RESERVED + np.flatnonzero(store.users[RESERVED:])
    positions = np.full(len(store.users), -1, np.int64)
    positions[rows] = np.arange(len(rows))
    return {
        "observations": store.pool.read(rows),
        "steps": {
            **columns.take(store.steps, slots),
            "frames": positions[links[:, FRAMES:]],
            "next": np.where(links[:, NEXT] == NONE, -1, links[:, NEXT] - store.oldest),
            "episode_id": links[:, EPISODE].copy(),
            "step": np.where(links[:, RESUMES_AT] == NONE, -1, links[:, RESUMES_AT] - 1),
        },
    }


def load_store(store: Store, env_spec: EnvSpec, state: dict[str, Any], keep_prev: bool) -> None:
    """Check the state's steps and observations, and copy them into a new `store`."""
    total = check_count("total_steps", state["total_steps"], 0)
    _require(total < _MOST_STEPS, f"total_steps must be less than {_MOST_STEPS}")
    if not total:
        is_empty = state["steps"] is None and state["observations"] is None
        _require(is_empty, "it has steps, but total_steps is 0")
        return
    size, given = min(total, store.capacity), state["steps"]
    _check_keys("steps", given, _STEP_KEYS + ("prev_actions", "prev_rewards") * keep_prev)
    steps = _read_columns(env_spec, given, size)
    steps["step_types"] = step_types = check_step_types(given["step_types"], size)
    frames = _array("frames", given["frames"], np.int64, (size, store.frame_stack + 1))
    following, episodes, numbers = (
        _array(name, given[name], np.int64, (size,)) for name in ("next", "episode_id", "step")
    )
    _require(
        frames.min() >= -1 and frames[:, -2:].min() >= 0 and frames.max() < frames.size,
        "frames must be rows of observations",
    )
    users = np.bincount(frames.ravel() + 1)
    _require(users[1:].all(), "every observation must belong to a step")
    n_observations = len(users) - 1
    observations = check_samples(
        "observations", state["observations"], env_spec, "observation_space", n_observations
    )
    _require(numbers.min() >= -1 and numbers.max() < _MOST_STEPS, "step is out of range")
    linked = _check_links(following, frames, step_types)

    store.shape_for(steps, [observations])
    if (lacking := RESERVED + n_observations - len(store.users)) > 0:
        store.grow_pool(lacking)
    store.pool.write(RESERVED + np.arange(n_observations), observations)
    store.users[BLANK], store.users[RESERVED : RESERVED + n_observations] = users[0], users[1:]
    store.counters[_links.ADDED], store.counters[_links.TOUCHED] = total, RESERVED + n_observations
    slots, links = slots_by_age(store), store.links
    assign(store.steps, slots, steps)
    links[slots, FRAMES:] = np.where(frames < 0, BLANK, RESERVED + frames)
    links[slots, NEXT] = np.where(following < 0, NONE, store.oldest + following)
    links[slots, PREVIOUS] = NONE
    links[slots[following[linked]], PREVIOUS] = store.oldest + linked
    links[slots, EPISODE] = episodes
    links[slots, RESUMES_AT] = np.where(numbers < 0, NONE, numbers + 1)
    store.index_open_steps()


def dump_generator(rng: np.random.Generator) -> np.ndarray:
    """The state's `generator`."""
    state = rng.bit_generator.state
    words = [*divmod(state["state"]["state"], _WORD), *divmod(state["state"]["inc"], _WORD)]
    return np.array([*words, state["has_uint32"], state["uinteger"]], np.uint64)


def load_generator(rng: np.random.Generator, saved: object) -> None:
    """Check the state's `generator`, and put `rng` in that state."""
    words = _array("generator", saved, np.uint64, (6,)).tolist()
    _require(words[3] % 2 and words[4] < 2 and words[5] < 2**32, "generator is not PCG64's state")
    rng.bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": words[0] * _WORD + words[1], "inc": words[2] * _WORD + words[3]},
        "has_uint32": words[4],
        "uinteger": words[5],
    }


def check_header(state: Any) -> str:
    """Check the version and the outer keys, and return the kind."""
    _require(isinstance(state, dict), f"expected a dict, but got a {type(state).__name__}")
    version = check_count("A replay buffer's stored version", state.get("version"))
    if version > VERSION:
        raise ValueError(
            f"This replay buffer was stored by a newer trajkit, as version {version}, and this "
            f"one reads up to version {VERSION}. Upgrade trajkit."
        )
    kind = state.get("kind")
    _require(isinstance(kind, str) and kind in ("uniform", "prioritized"), "its kind is unknown")
    is_prioritized = kind == "prioritized"
    _check_keys("it", state, _KEYS + ("priorities",) * is_prioritized)
    _check_keys("options", state["options"], OPTIONS + PRIORITY_OPTIONS * is_prioritized)
    _require(isinstance(state["options"]["keep_prev"], bool), "keep_prev must be a bool")
    return kind


def read_last_indices(given: object, total_steps: int) -> np.ndarray | None:
    """A checked copy of the state's `last_indices`."""
    if given is None:
        return None
    ids = _array("last_indices", given, np.int64, (getattr(given, "size", 0),))
    _require(
        len(ids) and ids.min() >= 0 and ids.max() < total_steps,
        "last_indices must be below total_steps",
    )
    return ids


def read_priorities(state: dict[str, Any], size: int, greatest: float) -> tuple[np.ndarray, float]:
    """The checked masses, and the top one."""
    _check_keys("priorities", state["priorities"], ("masses", "top_mass"))
    masses = _array("masses", state["priorities"]["masses"], np.float64, (size,))
    top = state["priorities"]["top_mass"]
    _require(isinstance(top, float) and 0 < top <= greatest, "top_mass is out of range")
    _require(((masses >= 0) & (masses <= top)).all(), "masses must be from 0 to top_mass")
    return masses, top


def _read_columns(env_spec: EnvSpec, given: Mapping[str, object], size: int) -> dict[str, Columns]:
    """The checked actions, rewards and infos."""
    steps: dict[str, Columns] = {}
    for name, value in given.items():
        if name.endswith("actions"):
            steps[name] = check_samples(name, value, env_spec, "action_space", size)
        elif name.endswith("rewards"):
            steps[name] = _layout.as_rewards(check_rewards(value, size, name))
        elif name.endswith("_infos"):
            steps[name] = check_infos(name, value, size)
    for name in ("actions", "rewards"):
        if f"prev_{name}" in steps:
            check_same_form(f"prev_{name}", steps[f"prev_{name}"], name, steps[name])
    return steps


def _check_links(following: np.ndarray, frames: np.ndarray, step_types: np.ndarray) -> np.ndarray:
    """The positions of the steps that have a next one."""
    linked = np.flatnonzero(following != -1)
    later = following[linked]
    _require(
        ((later > linked) & (later < len(following))).all() and (np.bincount(later) < 2).all(),
        "next must be the positions of later steps, each at most once",
    )
    _require(
        (step_types[linked] < TERMINAL).all() and (step_types[later] != FIRST).all(),
        "next must not join two episodes",
    )
    _require(
        np.array_equal(frames[linked, 1:], frames[later, :-1]),
        "a step's frames must follow from those of the step before",
    )
    return linked


def _array(name: str, value: object, dtype: type, shape: tuple[int, ...]) -> np.ndarray:
    """A copy in this machine's byte order."""
    _require(
        isinstance(value, np.ndarray)
        and np.can_cast(value.dtype, dtype, "equiv")
        and value.shape == shape,
        f"{name} must be an array of {np.dtype(dtype)} with shape {shape}",
    )
    return np.array(value, dtype, order="C")


def _check_keys(name: str, value: object, keys: Collection[str]) -> None:
    is_right = isinstance(value, dict) and value.keys() == set(keys)
    _require(is_right, f"{name} must be a dict with the keys {', '.join(keys)}")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(f"Not a valid replay buffer: {problem}")
