"""A buffer as plain data. Saved files hold this, and every version must always load.

It says what the buffer holds, and nothing of how: no slots, pool rows, digests or sums. With S
steps, oldest first, and M distinct observations, it is a dict of:

    version        2 if it needs what is marked (2), and otherwise 1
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
                     first, then its next observation. -1 is zeros: before an episode's start, or
                     (2) a TERMINAL step's final observation that was lost.
        next         int64: the position among the S of the episode's next step, or -1
        episode_id   int64, from provenance, plus a digest of any stream_id; 0 without
        step         int64: the step's number in its episode, or -1 if that is not known
        next_episode (2) int64: at an ending, the position of its lane's next step; otherwise -1
        lane_key     (2) int64: at an ending that nothing follows yet, its key (see `_links`); or 0
    needs_hindsight   True, and only there, if it had a Hindsight that is not stored with it
    priorities     only if prioritized:
        masses       float64 [S]: priority ** alpha
        top_mass     the mass at which new steps enter

A pickle holds the same, or `_snapshot`'s form in the place of `observations` and `steps`.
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
from trajkit.replay._links import (
    ACROSS,
    BLANK,
    DIGEST,
    EPISODE,
    FRAMES,
    NEXT,
    NO_KEY,
    NONE,
    PREVIOUS,
    RESERVED,
    RESUMES_AT,
)
from trajkit.replay._place import Place
from trajkit.replay._store import Store

VERSION = 2
OPTIONS = ("capacity", "n_step", "discount", "frame_stack", "env_infos", "agent_infos", "keep_prev")
PRIORITY_OPTIONS = ("alpha", "beta")
NEEDS_HINDSIGHT = "needs_hindsight"

_KEYS = (
    *("version", "kind", "options", "total_steps", "generator", "last_indices"),
    *("observations", "steps"),
)
_STEP_KEYS = (
    *("actions", "rewards", "step_types", "env_infos", "agent_infos"),
    *("frames", "next", "episode_id", "step"),
)
_LANE_KEYS = ("next_episode", "lane_key")
_MAX_STEPS = 2**62
_WORD = 2**64
_HOST = Place()


def dump_store(store: Store) -> dict[str, object]:
    """The state's `version`, `observations` and `steps`. A store in files is copied to files."""
    if not store.added:
        return {"version": 1, "observations": None, "steps": None}
    new, model, oldest = store.place.new_tables, store.observation_model, store.oldest
    in_use = store.users > 0
    in_use[:RESERVED] = False
    positions, rows = np.cumsum(in_use) - 1, np.flatnonzero(in_use)
    observations = new(model, len(rows))
    for part in columns.chunks(len(rows), model):
        _HOST.write(observations, part, columns.fetch(store.pool.read(rows[part])))

    steps, is_newer = None, False
    for part in columns.chunks(store.size, (store.step_model, store.links)):
        slots = np.arange(oldest + part.start, oldest + part.stop) % store.capacity
        links, values = store.links[slots], columns.take(store.steps, slots)
        following = links[:, NEXT]
        is_waiting = (values["step_types"] >= TERMINAL) & (following == NONE)
        values = {
            **_layout.on_host(values, store.step_model),
            "frames": positions[links[:, FRAMES:]],
            "next": np.where(following < 0, -1, following - oldest),
            "episode_id": links[:, EPISODE],
            "step": np.where(links[:, RESUMES_AT] == NONE, -1, links[:, RESUMES_AT] - 1),
            "next_episode": np.where(following <= ACROSS, ACROSS - following - oldest, -1),
            "lane_key": np.where(is_waiting, links[:, DIGEST], NO_KEY),
        }
        has_lanes = values["lane_key"].any() or following.min() <= ACROSS
        is_newer = is_newer or bool(has_lanes) or BLANK in links[:, -1]
        steps = steps or new(values, store.size)
        _HOST.write(steps, part, values)
    assert steps is not None
    kept = {name: column for name, column in steps.items() if is_newer or name not in _LANE_KEYS}
    return {"version": 2 if is_newer else 1, "observations": observations, "steps": kept}


def load_store(store: Store, env_spec: EnvSpec, state: dict[str, Any], keep_prev: bool) -> None:
    """Check the state's steps and observations, and copy them into a new `store`."""
    total = check_count("total_steps", state["total_steps"], 0)
    _require(total < _MAX_STEPS, f"total_steps must be less than {_MAX_STEPS}")
    if not total:
        is_empty = state["steps"] is None and state["observations"] is None
        _require(is_empty, "it has steps, but total_steps is 0")
        return
    size, given = min(total, store.capacity), state["steps"]
    is_newer = state["version"] > 1
    keys = _STEP_KEYS + ("prev_actions", "prev_rewards") * keep_prev + _LANE_KEYS * is_newer
    _check_keys("steps", given, keys)
    steps = _read_columns(env_spec, given, size)
    steps["step_types"] = step_types = check_step_types(given["step_types"], size)
    frames = _array("frames", given["frames"], np.int64, (size, store.frame_stack + 1))
    following, episodes, numbers = (
        _array(name, given[name], np.int64, (size,)) for name in ("next", "episode_id", "step")
    )
    has_outcome = (frames[:, -1] >= 0) | (is_newer & (step_types == TERMINAL))
    _require(
        frames.min() >= -1
        and frames[:, -2].min() >= 0
        and has_outcome.all()
        and frames.max() < frames.size,
        "frames must be rows of observations",
    )
    users = np.bincount(frames.ravel() + 1)
    _require(users[1:].all(), "every observation must belong to a step")
    n_observations = len(users) - 1
    observations = check_samples(
        "observations", state["observations"], env_spec, "observation_space", n_observations
    )
    _require(numbers.min() >= -1 and numbers.max() < _MAX_STEPS, "step is out of range")
    linked = _check_links(following, frames, step_types)

    store.allocate_for(steps, [observations])
    if (lacking := RESERVED + n_observations - len(store.users)) > 0:
        store.grow_pool(lacking)
    for part in columns.chunks(n_observations, observations):
        store.pool.write(
            RESERVED + np.arange(part.start, part.stop), columns.take(observations, part)
        )
    store.users[BLANK], store.users[RESERVED : RESERVED + n_observations] = users[0], users[1:]
    store.counters[_links.ADDED], store.counters[_links.TOUCHED] = total, RESERVED + n_observations
    slots, links = np.arange(store.oldest, total) % store.capacity, store.links
    for part in columns.chunks(size, steps):
        store.place.write(store.steps, slots[part], columns.take(steps, part))
    links[slots, FRAMES:] = np.where(frames < 0, BLANK, RESERVED + frames)
    links[slots, NEXT] = np.where(following < 0, NONE, store.oldest + following)
    links[slots, PREVIOUS] = NONE
    links[slots[following[linked]], PREVIOUS] = store.oldest + linked
    links[slots, EPISODE] = episodes
    links[slots, RESUMES_AT] = np.where(numbers < 0, NONE, numbers + 1)
    if is_newer:
        _load_lanes(store, given, slots, following)
    store.index_open_steps()


def _load_lanes(
    store: Store, given: Mapping[str, object], slots: np.ndarray, following: np.ndarray
) -> None:
    across, keys = (_array(name, given[name], np.int64, slots.shape) for name in _LANE_KEYS)
    endings = _check_later("next_episode", across)
    _require(
        (store.steps["step_types"][slots[endings]] >= TERMINAL).all()
        and not np.isin(across[endings], following).any(),
        "next_episode must join an ending to the start of an episode",
    )
    store.links[slots, DIGEST] = keys
    store.links[slots[endings], NEXT] = ACROSS - (store.oldest + across[endings])
    store.links[slots[across[endings]], PREVIOUS] = ACROSS - (store.oldest + endings)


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
    more = ("priorities",) * is_prioritized + (NEEDS_HINDSIGHT,) * (NEEDS_HINDSIGHT in state)
    _check_keys("it", state, _KEYS + more)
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


def _check_later(name: str, following: np.ndarray) -> np.ndarray:
    """The positions of the steps that have a link."""
    linked = np.flatnonzero(following != -1)
    later = following[linked]
    _require(
        ((later > linked) & (later < len(following))).all() and (np.bincount(later) < 2).all(),
        f"{name} must be the positions of later steps, each at most once",
    )
    return linked


def _check_links(following: np.ndarray, frames: np.ndarray, step_types: np.ndarray) -> np.ndarray:
    """The positions of the steps that have a next one."""
    linked = _check_later("next", following)
    later = following[linked]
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
