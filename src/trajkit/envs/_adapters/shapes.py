"""The shapes of what a vector env returns. numpy would broadcast many that are wrong."""

import sys

import numpy as np

from trajkit.data import EnvSpec
from trajkit.data._shared import columns, tensors


def shape_error(spec: EnvSpec, what: str, detail: str) -> ValueError:
    return ValueError(
        f"The env's {what} must conform to observation_space, {spec.observation_space}, and keep "
        f"their shape: {detail}"
    )


def check_observations(
    new: object, old: object, spec: EnvSpec, n_rows: int, is_final: bool = False
) -> None:
    """`new` must have `n_rows` rows, each like a row of `old`."""
    wanted = {path: (n_rows, *leaf.shape[1:]) for path, leaf in columns.leaves(old)}
    found = {path: leaf.shape for path, leaf in columns.leaves(new)}
    if found == wanted:
        return
    path = next(path for path in {**wanted, **found} if found.get(path) != wanted.get(path))
    got, expected = [
        f"shape {tuple(shapes[path])}" if path in shapes else "nothing"
        for shapes in (found, wanted)
    ]
    where = f" in {columns.path_name('observations', path)}" if path else ""
    what = "final observations" if is_final else "observations"
    raise shape_error(spec, what, f"expected {expected}{where} for {n_rows} lanes, but got {got}")


def check_rewards(rewards: object, before: tuple[int, ...] | None, n_lanes: int) -> tuple[int, ...]:
    """Returns the shape of an env's first rewards. Later ones must have it too."""
    shape = tuple(getattr(rewards, "shape", ()))
    if before is not None or shape[:1] != (n_lanes,) or len(shape) > 2:
        expected = f"({n_lanes},) or ({n_lanes}, K)" if before is None else f"{before}, as before"
        raise ValueError(f"The env's rewards must have shape {expected}, but have shape {shape}")
    return shape


def read_flags(
    terminated: object, truncated: object, rewards: object, n_lanes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Both flags as bool `[lanes]`; and, if all three are tensors, which lanes got a reward."""
    given = [terminated, truncated]
    if all(map(tensors.is_tensor, (terminated, truncated, rewards))):
        given.append(sys.modules["torch"].ne(rewards, 0).reshape(n_lanes, -1).any(1))
    fetched = _fetch_bools(given)
    return (
        _flags("terminated", fetched[0], n_lanes),
        _flags("truncated", fetched[1], n_lanes),
        fetched[2] if len(fetched) > 2 else None,
    )


def _fetch_bools(values: list[object]) -> list[np.ndarray]:
    """Tensors of one shape on one device take one wait for it."""
    forms = {(getattr(value, "device", None), getattr(value, "shape", None)) for value in values}
    if len(forms) == 1 and all(map(tensors.is_tensor, values)):
        return list(columns.as_array(sys.modules["torch"].stack(values)).astype(bool))
    return [columns.as_array(value).astype(bool) for value in values]


def _flags(name: str, flags: np.ndarray, n_lanes: int) -> np.ndarray:
    if flags.shape == (n_lanes,):
        return flags
    if flags.shape in ((), (n_lanes, 1)):
        return np.broadcast_to(flags, (n_lanes, 1))[:, 0]
    raise ValueError(f"The env's {name} must have shape ({n_lanes},), but has shape {flags.shape}")
