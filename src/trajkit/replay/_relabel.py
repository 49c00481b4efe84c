"""Giving sampled windows new goals, and the rewards and endings that follow from them."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from trajkit._util.jit import kernel
from trajkit.data import EnvSpec
from trajkit.data._shared import TERMINAL, Columns, columns, kind_of, map_space
from trajkit.replay import _layout, _windows
from trajkit.replay._goals import GoalIndex
from trajkit.replay._hindsight import STRATEGIES, Hindsight
from trajkit.replay._links import BLANK, FRAMES, NEXT
from trajkit.replay._store import Store
from trajkit.replay._windows import NStepWindows


class _Steps(NamedTuple):
    """The steps of the relabelled windows, end to end."""

    owners: np.ndarray  # each one's window, among the relabelled
    slots: np.ndarray
    outcomes: np.ndarray  # the pool rows of their next observations


def check_hindsight(hindsight: object, env_spec: EnvSpec) -> Hindsight:
    """`hindsight`, if it is one and the observations have its keys."""
    if not isinstance(hindsight, Hindsight):
        raise TypeError(
            f"hindsight must be None or a trajkit.replay.Hindsight, but got {hindsight!r:.80}"
        )
    space, keys = env_spec.observation_space, (hindsight.achieved_key, hindsight.desired_key)
    parts = getattr(space, "spaces", {}) if kind_of(space) == "dict" else {}
    if not all(key in parts for key in keys):
        found = f"they have {list(parts)}" if parts else f"the space is {space}"
        raise ValueError(
            f"Hindsight needs Dict observations with the keys {keys[0]!r} and {keys[1]!r}, but "
            f"{found}. Name yours with achieved_key= and desired_key=."
        )
    achieved, desired = (map_space(lambda leaf: str(leaf.shape), parts[key]) for key in keys)
    if achieved != desired:
        raise ValueError(
            f"Hindsight puts {keys[0]!r} in the place of {keys[1]!r}, so they must have one "
            f"shape, but have {achieved} and {desired}"
        )
    return hindsight


def check_observations(hindsight: Hindsight, observations: Columns) -> None:
    """Refuse flat columns, which fit a Dict space too."""
    if not isinstance(observations, dict):
        raise ValueError(
            f"Hindsight needs observations with the keys {hindsight.achieved_key!r} and "
            f"{hindsight.desired_key!r}, but these are flat. Unflatten them first."
        )


def read(
    index: GoalIndex,
    hindsight: Hindsight,
    windows: NStepWindows,
    weights: np.ndarray,
    fractions: np.ndarray,
    n_step: int,
    discount: float,
) -> dict[str, Any]:
    """As `_windows.read`, with new goals where `fractions`, from 0 to 1, are small enough."""
    store, strategy = index.store, STRATEGIES.index(hindsight.strategy)
    chosen, rows = index.choose(windows.slots, fractions, hindsight.probability, strategy)
    if not len(chosen):
        return _windows.read(store, windows, weights)
    goals = store.pool.read(rows, hindsight.achieved_key)
    steps = _list_steps(store, windows, chosen, min(n_step, store.capacity))
    rewards, terminals = _outcomes(store, hindsight, steps, goals)
    _recompute_windows(
        store.links, chosen, steps.owners, steps.slots, rewards, terminals, discount, *windows[1:]
    )
    fields: dict[str, Any] = _windows.read(store, windows, weights)
    for name, frames in zip(("observations", "next_observations"), windows.frames):
        _set_goals(store, fields[name][hindsight.desired_key], frames, chosen, goals)
    return fields


def _list_steps(store: Store, windows: NStepWindows, chosen: np.ndarray, n_step: int) -> _Steps:
    slots = windows.slots.take(chosen)
    if n_step == 1:
        return _Steps(np.arange(len(chosen)), slots, windows.frames[1, :, -1].take(chosen))
    room = len(slots) * min(n_step, 8)
    while True:
        steps = np.empty((3, room), np.int64)
        count = _fill_steps(store.links, slots, n_step, steps)
        if count <= room:
            return _Steps(steps[0, :count], steps[1, :count], steps[2, :count])
        room = count


def _outcomes(
    store: Store, hindsight: Hindsight, steps: _Steps, goals: Columns
) -> tuple[np.ndarray, np.ndarray]:
    """Each step's float64 `[S, K]` reward for its new goal, and whether it is terminal."""
    desired = columns.take(_on_host(store, goals, hindsight.desired_key), steps.owners)
    achieved = _fetch(store, steps.outcomes, hindsight.achieved_key)
    infos: Columns = {}
    if kept := store.steps["env_infos"]:
        infos = _layout.on_host(columns.take(kept, steps.slots), store.step_model["env_infos"])
    arguments = (achieved, desired, columns.snapshot(infos) if store.has_objects else infos)
    terminals = store.steps["step_types"].take(steps.slots) == TERMINAL
    if (function := hindsight.compute_terminated) is not None:
        # An ending that the old goal does not explain, such as a fall, happens with any goal.
        if len(ends := np.flatnonzero(terminals)):
            old_goals = _fetch(store, steps.outcomes[ends], hindsight.desired_key)
            as_recorded = columns.take((achieved, desired, infos), ends)
            terminals[ends] = ~_terminated(function, (as_recorded[0], old_goals, as_recorded[2]))
        terminals |= _terminated(function, arguments)
    rewards = columns.as_array(hindsight.compute_reward(*arguments))
    shape = (len(terminals), *store.steps["rewards"].shape[1:])
    if rewards.shape != shape or rewards.dtype.kind not in "biuf":
        raise ValueError(
            f"compute_reward must give numbers of shape {shape}, a reward for each row of its "
            f"arguments, but gave {rewards.dtype} of shape {rewards.shape}. Reduce over the last "
            "axis only, as in np.linalg.norm(achieved - desired, axis=-1)."
        )
    if np.count_nonzero(finite := np.isfinite(rewards)) < rewards.size:
        raise ValueError(f"compute_reward must give finite numbers, but gave {rewards[~finite][0]}")
    return np.array(rewards, np.float64).reshape(len(rewards), -1), terminals


def _fetch(store: Store, rows: np.ndarray, key: Hashable) -> Columns:
    return _on_host(store, store.pool.read(rows, key), key)


def _on_host(store: Store, values: Columns, key: Hashable) -> Columns:
    """As arrays, in the dtypes that the observations have under `key`."""
    model: Any = store.observation_model
    return _layout.on_host(values, model[key])


def _terminated(function: Callable[..., ArrayLike], arguments: tuple[Columns, ...]) -> np.ndarray:
    """bool `[S]`. A function that returns one value is not batched, so it is called by row."""
    count = columns.n_rows(arguments[0])
    flags = columns.as_array(function(*columns.snapshot(arguments)))
    if not flags.ndim:
        by_row = [_rows_of(argument, count) for argument in columns.snapshot(arguments)]
        flags = np.array(list(map(function, *by_row)))
    if flags.shape != (count,) or flags.dtype.kind not in "biuf":
        raise ValueError(
            f"compute_terminated must give bools of shape {(count,)}, one for each row of its "
            f"arguments, but gave {flags.dtype} of shape {flags.shape}"
        )
    return flags.astype(bool)


def _rows_of(values: Columns, count: int) -> list[object]:
    if isinstance(values, np.ndarray):
        return list(values)
    return [columns.take(values, row) for row in range(count)]


def _set_goals(
    store: Store, desired: Columns, frames: np.ndarray, chosen: np.ndarray, goals: Columns
) -> None:
    """In every frame of the chosen stacks, but the zeros before an episode's start."""
    if store.frame_stack > 1:
        owners, positions = np.nonzero(frames[chosen] != BLANK)
        chosen, goals = chosen[owners] * store.frame_stack + positions, columns.take(goals, owners)
        desired = columns.map_leaves(
            lambda leaf: leaf.reshape(frames.size, *leaf.shape[2:]), desired
        )
    store.place.write(desired, chosen, goals)


@kernel
def _fill_steps(links: np.ndarray, slots: np.ndarray, n_step: int, steps: np.ndarray) -> int:
    """Fill in the rows of _Steps as far as there is room, and return how many steps there are.

    A window stops before a step whose outcome is unknown, since that has no reward for a new goal.
    """
    count = 0
    for index in range(len(slots)):
        slot = slots[index]
        for _ in range(n_step):
            if links[slot, -1] == BLANK:
                break
            if count < steps.shape[1]:
                steps[0, count], steps[1, count], steps[2, count] = index, slot, links[slot, -1]
            count += 1
            if links[slot, NEXT] < 0:
                break
            slot = links[slot, NEXT] % len(links)
    return count


@kernel
def _recompute_windows(
    links: np.ndarray,
    chosen: np.ndarray,
    owners: np.ndarray,
    slots: np.ndarray,
    step_rewards: np.ndarray,
    step_terminals: np.ndarray,
    discount: float,
    frames: np.ndarray,
    sums: np.ndarray,
    discounts: np.ndarray,
    terminals: np.ndarray,
) -> None:
    """Overwrite the chosen windows with the sums of their steps, up to the first terminal one."""
    scale = 1.0
    for step in range(len(owners)):
        index = chosen[owners[step]]
        if step == 0 or owners[step] != owners[step - 1]:
            scale = 1.0
            for part in range(sums.shape[1]):
                sums[index, part] = 0.0
        elif terminals[index]:
            continue
        for part in range(sums.shape[1]):
            sums[index, part] += scale * step_rewards[step, part]
        scale *= discount
        for frame in range(frames.shape[2]):
            frames[1, index, frame] = links[slots[step], FRAMES + frame + 1]
        terminals[index] = step_terminals[step]
        discounts[index] = 0.0 if step_terminals[step] else scale
