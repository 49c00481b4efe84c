"""Valid batches with made-up values, for tests."""

import copy
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from trajkit._util.arguments import check_count
from trajkit.data import EnvSpec, StepType, TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import (
    HISTORY_SOURCES,
    Columns,
    Space,
    bounds_of,
    check_lengths,
    check_spec,
    columns,
    has_ending,
    map_space,
    step_types_of,
    totals,
)
from trajkit.policies._shared import sample_leaf

Ending: TypeAlias = str | StepType
Endings: TypeAlias = Ending | Sequence[Ending] | np.ndarray
Integers: TypeAlias = int | Sequence[int] | np.ndarray
Tasks: TypeAlias = Integers | str | Sequence[str]
Lengths: TypeAlias = Sequence[int] | np.ndarray

_LENGTHS = (10, 20, 7, 25, 25, 40, 10, 5)
_ENDINGS = {"terminal": StepType.TERMINAL, "timeout": StepType.TIMEOUT, "fragment": StepType.MID}


def make_env_spec(
    observation_space: Space | None = None,
    action_space: Space | None = None,
    max_episode_length: int | None = None,
) -> EnvSpec:
    """A new spec of akro spaces, as a sampler's are.

    By default observations are a float32 Box of shape (4, 3, 2), and actions are
    MultiDiscrete([2, 5]).
    """
    from gymnasium import spaces

    from trajkit.spaces import to_akro

    if observation_space is None:
        observation_space = spaces.Box(-1, 1, (4, 3, 2), np.float32)
    if action_space is None:
        action_space = spaces.MultiDiscrete([2, 5])
    return EnvSpec(to_akro(observation_space), to_akro(action_space), max_episode_length)


def make_trajectory_batch(
    lengths: Lengths | None = None,
    endings: Endings = "terminal",
    env_spec: EnvSpec | None = None,
    rewards: ArrayLike | None = None,
    tasks: Tasks | None = None,
    seed: int = 0,
    *,
    start_steps: Integers = 0,
    lanes: Integers | None = None,
    provenance: bool | dict[str, Integers] = False,
    history: bool | dict[str, Columns] = False,
    frame_stack: int = 1,
    **fields: object,
) -> TrajectoryBatch:
    """A valid batch whose values differ from row to row, so that off-by-one errors show.

    It has the env infos `goal` and `foo`, and the agent infos `hidden` and `prev_action`. For
    fragments that continue one another, give the result to `make_fragments`.

    `endings`, `tasks`, `start_steps` and `lanes` are one value, or one for each trajectory.

    Args:
        lengths: `[N]`. By default those of `rewards`, or else eight from 5 to 40, cut to the
            spec's limit.
        endings: "terminal", "timeout" or "fragment", or the StepType of the last row.
        env_spec: By default `make_env_spec()`.
        rewards: A number, a flat `[S]` or `[S, K]` column, or a list with a list for each
            trajectory. By default random float64s.
        tasks: Integers become the env info `task_id`, and strings `task_name`.
        seed: The same arguments and seed give the same batch.
        start_steps: Above 0, the trajectory starts in mid-episode, with MID. If it has provenance,
            logs count the steps before it, as paying nothing.
        lanes: For `provenance`, which this turns on. By default a lane for each trajectory.
        provenance: True adds it, with episode ids 0 to N - 1. A dict replaces some of its columns.
        history: True adds it: zeros at an episode's start, else random. A dict is used as given.
        frame_stack: Above 1, adds a history with `frame_stack - 1` earlier observations.
        **fields: Other arguments of TrajectoryBatch, in place of the made-up ones.
    """
    data = make_traj_data(
        lengths,
        endings,
        env_spec,
        rewards,
        tasks,
        seed,
        start_steps=start_steps,
        lanes=lanes,
        provenance=provenance,
        history=history,
        frame_stack=frame_stack,
        **fields,
    )
    batch = TrajectoryBatch(**{"copy": True, **data})
    if batch.provenance is not None and "episode_totals" not in fields:
        batch = _with_unpaid_past(batch, batch.provenance["start_step"].astype(np.int64))
    if "agent_infos" in fields or not ("actions" in fields or isinstance(history, dict)):
        return batch
    # Only now are the caller's actions and history known to be valid columns.
    before = (batch.history or {}).get("action", columns.zeros(batch.actions, len(batch)))
    previous = _prev_actions(batch.actions, batch._starts, before)
    return batch.replace(agent_infos={**batch.agent_infos, "prev_action": previous})


def make_traj_data(
    lengths: Lengths | None = None,
    endings: Endings = "terminal",
    env_spec: EnvSpec | None = None,
    rewards: ArrayLike | None = None,
    tasks: Tasks | None = None,
    seed: int = 0,
    *,
    start_steps: Integers = 0,
    lanes: Integers | None = None,
    provenance: bool | dict[str, Integers] = False,
    history: bool | dict[str, Columns] = False,
    frame_stack: int = 1,
    **fields: object,
) -> dict[str, Any]:
    """What `make_trajectory_batch` passes to TrajectoryBatch: plain dicts, writable arrays."""
    rng = np.random.default_rng(seed)
    spec = make_env_spec() if env_spec is None else check_spec(env_spec)
    lengths, rewards = _lengths_and_rewards(lengths, rewards, spec.max_episode_length)
    count, steps = len(lengths), int(lengths.sum())
    stops = np.cumsum(lengths)
    starts = stops - lengths
    start_steps = np.array(
        [check_count("start_steps", step, 0) for step in _each("start_steps", start_steps, count)]
    )

    # One stream of T + 1 observations a trajectory, so that the last differs from its neighbours.
    stream = distinct_samples(spec.observation_space, steps + count, rng)
    actions = distinct_samples(spec.action_space, steps, rng)
    drawn_rewards = rng.normal(size=steps)
    last_types = list(map(_last_type, _each("endings", endings, count)))
    data: dict[str, Any] = {
        "env_spec": spec,
        "observations": columns.take(stream, columns.ranges(starts + np.arange(count), lengths)),
        "last_observations": columns.take(stream, stops + np.arange(count)),
        "actions": actions,
        "rewards": drawn_rewards if rewards is None else rewards,
        "env_infos": {"goal": rng.normal(size=(steps, 2)), "foo": np.arange(steps)},
        "agent_infos": {"hidden": rng.normal(size=(steps, 3)).astype(np.float32)},
        "step_types": step_types_of(lengths, last_types, start_steps == 0),
        "lengths": lengths,
    }
    before = _made_up_history(data, start_steps, check_count("frame_stack", frame_stack), rng)
    data["agent_infos"]["prev_action"] = _prev_actions(actions, starts, before["action"])
    if isinstance(history, dict):
        data["history"] = history
    elif history or frame_stack > 1:
        data["history"] = columns.snapshot(before)  # a batch would copy views
    if provenance or lanes is not None:
        given = provenance if isinstance(provenance, dict) else {}
        made_up = {
            "episode_id": range(count),
            "start_step": start_steps,
            "lane": range(count) if lanes is None else lanes,
            "policy_version": 0,
        }
        data["provenance"] = {
            key: np.array(_each(key, value, count)) for key, value in {**made_up, **given}.items()
        }
    if "terminals" in fields:
        del data["step_types"]
    data.update(fields)
    if tasks is not None:
        data["env_infos"] = {**data["env_infos"], **_task_column(tasks, lengths)}
    return data


def make_timestep_data(**options: Any) -> dict[str, Any]:
    """Arguments for TimeStepBatch: the steps of `make_trajectory_batch(**options)`, writable."""
    steps = TimeStepBatch.from_trajectory_batch(make_trajectory_batch(**options))
    return {"env_spec": steps.env_spec, **columns.snapshot(steps._fields())}


def make_single_step_data(**options: Any) -> dict[str, Any]:
    """Arguments for TimeStep: the first step of `make_trajectory_batch(**options)`, writable."""
    data = make_timestep_data(**options)
    spec = data.pop("env_spec")
    step = {name.removesuffix("s"): columns.take(value, 0) for name, value in data.items()}
    step = copy.deepcopy(step)  # a TimeStep keeps its arrays only if they are not views
    return {"env_spec": spec, **step, "step_type": StepType(step["step_type"])}


def distinct_samples(space: Space, count: int, rng: np.random.Generator) -> Columns:
    """`count` samples as columns. Neighbours differ in every leaf that has two values."""
    return map_space(lambda leaf: _distinct_leaf(leaf, count, rng), space)


def _distinct_leaf(space: Space, count: int, rng: np.random.Generator) -> Columns:
    bounds = bounds_of(space)
    if bounds is None:  # such a space is sampled by reseeding it
        return sample_leaf(copy.deepcopy(space), count, rng)
    values = np.asarray(sample_leaf(space, count, rng))
    if values.dtype.kind == "f" or not values.size:
        return values
    # Integers repeat by chance, so the element with the most values never stands still.
    low, high = (np.broadcast_to(bound, values.shape[1:]).ravel() for bound in bounds)
    widest = np.argmax(high.astype(float) - low.astype(float))
    span = min(int(high[widest]) - int(low[widest]) + 1, 2**31)
    if span >= count:
        offsets = rng.choice(span, count, replace=False)
    else:
        offsets = np.cumsum(rng.integers(1, max(span, 2), count)) % span
    values.reshape(count, -1)[:, widest] = offsets.astype(values.dtype) + low[widest]
    return values


def _each(name: str, value: Any, count: int) -> list[Any]:
    """One value for each trajectory, from that or from one for all."""
    if isinstance(value, str) or not hasattr(value, "__len__"):
        return [value] * count
    if len(value) != count:
        raise ValueError(
            f"{name} must be one value, or one for each of the {count} trajectories, "
            f"but got {len(value)}"
        )
    return list(value)


def _lengths_and_rewards(
    lengths: Lengths | None, rewards: Any, limit: int | None
) -> tuple[np.ndarray, np.ndarray | None]:
    is_sequence = isinstance(rewards, list | tuple)
    nested = is_sequence and len(rewards) > 0 and all(np.ndim(part) for part in rewards)
    own = [len(part) for part in rewards] if nested else None
    if lengths is None:
        if rewards is None or not (is_sequence or np.ndim(rewards)):
            lengths = np.minimum(_LENGTHS, limit or max(_LENGTHS))
        else:
            lengths = own or [len(rewards)]
    lengths = check_lengths(lengths).astype(np.int64)
    if rewards is None:
        return lengths, None
    if own == lengths.tolist():
        rewards = np.concatenate(rewards, dtype=float)
    elif own is not None and len(set(own)) > 1:
        raise ValueError(f"rewards has lists of lengths {own}, but lengths is {lengths.tolist()}")
    rewards = np.array(rewards, None if isinstance(rewards, np.ndarray) else float)
    return lengths, np.full(lengths.sum(), rewards) if rewards.ndim == 0 else rewards


def _last_type(ending: Ending) -> int:
    found = _ENDINGS.get(ending.lower()) if isinstance(ending, str) else ending
    if isinstance(found, bool | np.bool_) or found not in list(StepType):
        raise ValueError(
            f"An ending must be a StepType or one of {list(_ENDINGS)}, but got {ending!r}"
        )
    return StepType(found)


def _with_unpaid_past(batch: TrajectoryBatch, start_steps: np.ndarray) -> TrajectoryBatch:
    if not len(rows := np.flatnonzero(has_ending(batch) & (start_steps > 0))):
        return batch
    carried, counts = totals.with_whole_episodes(batch, rows), (start_steps + batch.lengths)[rows]
    spans, rewards = totals.spans_of(counts), columns.zeros(batch.rewards, int(counts.sum()))
    own = columns.ranges(batch._starts[rows], batch.lengths[rows])
    rewards[columns.ranges(spans[:, 1] - batch.lengths[rows], batch.lengths[rows])] = batch.rewards[
        own
    ]
    carried = totals.put(carried, len(batch), rows, totals.with_rewards(rewards, spans))
    return batch.replace(episode_totals=columns.freeze(carried))


def _prev_actions(actions: Columns, starts: np.ndarray, before: Columns) -> Columns:
    shifted = columns.map_leaves(lambda flat: np.roll(flat, 1, 0), actions)
    return columns.put(shifted, starts, before)


def _made_up_history(
    data: dict[str, Any], start_steps: np.ndarray, frame_stack: int, rng: np.random.Generator
) -> dict[str, Columns]:
    """Random where the episode had begun, and zeros before that."""
    spec, count = data["env_spec"], len(start_steps)
    history = {
        "action": distinct_samples(spec.action_space, count, rng),
        "reward": rng.normal(size=(count, *data["rewards"].shape[1:])).astype(
            data["rewards"].dtype
        ),
    }
    blank = dict.fromkeys(history, start_steps == 0)
    if depth := frame_stack - 1:
        history["observations"] = columns.map_leaves(
            lambda leaf: leaf.reshape(count, depth, *leaf.shape[1:]),
            distinct_samples(spec.observation_space, count * depth, rng),
        )
        blank["observations"] = start_steps[:, None] + np.arange(-depth, 0) < 0
    return {
        key: columns.put(part, blank[key], columns.zeros(data[HISTORY_SOURCES[key]], 1))
        for key, part in history.items()
    }


def _task_column(tasks: Tasks, lengths: np.ndarray) -> dict[str, np.ndarray]:
    tasks = _each("tasks", tasks, len(lengths))
    for key, kind in (("task_name", str), ("task_id", int | np.integer)):
        if all(isinstance(task, kind) for task in tasks):
            return {key: np.repeat(tasks, lengths)}
    raise ValueError(f"tasks must be all integers or all strings, but got {tasks}")
