"""Reading and building columns one row at a time, with none of the code under test."""

import numpy as np


def row(columns, index):
    if isinstance(columns, dict):
        return {key: row(value, index) for key, value in columns.items()}
    if isinstance(columns, tuple):
        return tuple(row(value, index) for value in columns)
    return columns[index]


def arrays(value):
    """Every array in nested dicts and tuples."""
    if isinstance(value, dict | tuple):
        for child in value.values() if isinstance(value, dict) else value:
            yield from arrays(child)
    elif isinstance(value, np.ndarray):
        yield value


def leaves(value, path=()):
    """The values in nested dicts and tuples, by their path of keys and positions."""
    if not isinstance(value, dict | tuple):
        return {path: value}
    found = {}
    for key in value if isinstance(value, dict) else range(len(value)):
        found.update(leaves(value[key], (*path, key)))
    return found


def stack(rows):
    """Columns from rows that have one structure."""
    if isinstance(rows[0], dict):
        return {key: stack([each[key] for each in rows]) for key in rows[0]}
    if isinstance(rows[0], tuple):
        return tuple(stack(items) for items in zip(*rows, strict=True))
    return np.stack(rows)


def stack_infos(rows):
    """Columns from infos. A key that some rows lack is blank there, and has a mask."""
    stacked = {}
    for key in {key: None for info in rows for key in info}:
        given = [info[key] for info in rows if key in info]
        if isinstance(given[0], dict):
            stacked[key] = stack_infos([info.get(key, {}) for info in rows])
        else:
            stacked[key] = np.stack([info.get(key, zeros_like(given[0])) for info in rows])
        if len(given) < len(rows):
            stacked[f"_{key}"] = np.array([key in info for info in rows])
    return stacked


def zeros_like(value):
    if isinstance(value, dict):
        return {key: zeros_like(child) for key, child in value.items()}
    if isinstance(value, tuple):
        return tuple(zeros_like(child) for child in value)
    return np.zeros_like(value)


def plain(value):
    """Python lists and numbers, which `==` compares."""
    if isinstance(value, dict):
        return {key: plain(child) for key, child in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(map(plain, value))
    return plain(value.tolist()) if isinstance(value, np.ndarray | np.generic) else value


def is_blank(value):
    if isinstance(value, dict | tuple | list):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    return not value


def unmasked(info):
    """One plain row of infos as the env gave it: no masks, and nothing that they hide."""
    if not isinstance(info, dict):
        return info
    return {
        key: unmasked(value)
        for key, value in info.items()
        if not key.startswith("_") and info.get(f"_{key}", True)
    }


def trajectories(batch):
    """A list of steps for each trajectory. A step is a dict of plain values."""
    result, index = [], 0
    for number, length in enumerate(batch.lengths.tolist()):
        result.append([])
        for step in range(length):
            if step == length - 1:
                following = row(batch.last_observations, number)
            else:
                following = row(batch.observations, index + 1)
            result[-1].append(step_at(batch, index, following))
            index += 1
    return result


def steps(batch):
    return [step for trajectory in trajectories(batch) for step in trajectory]


def step_at(source, index, following=None):
    """One step of anything that has a TimeStepBatch's columns."""
    step = {
        name: plain(row(getattr(source, name), index))
        for name in ("observations", "actions", "rewards", "step_types", "env_infos", "agent_infos")
    }
    for name in ("env_infos", "agent_infos"):
        step[name] = unmasked(step[name])
    if following is None:
        following = row(source.next_observations, index)
    return {**step, "next_observations": plain(following)}
