"""The one validator, shared by TrajectoryBatch, TimeStepBatch and TimeStep.

Each function returns its field, converted only where it is not yet an array of the right kind.
Downstream tests match on the phrases in these messages.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard, overload

import numpy as np

from trajkit.data import _columns as columns
from trajkit.data._infos import stack_samples
from trajkit.data._nested import Columns, InfoColumns, KeyPath
from trajkit.data._spec import EnvSpec, Space, flat_dim, kind_of
from trajkit.data._step_type import FIRST, MID, TERMINAL, TIMEOUT

PROVENANCE_KEYS = ("episode_id", "start_step", "lane", "policy_version")
STREAM_KEYS = ("stream_id", "lane_step")


def check_spec(env_spec: object) -> EnvSpec:
    if not isinstance(env_spec, EnvSpec):
        raise ValueError(
            f"env_spec must be a trajkit.EnvSpec, but got {type(env_spec).__name__}. "
            "trajkit.envs.spec_of(env) gives an env's."
        )
    return env_spec


def check_lengths(lengths: object) -> np.ndarray:
    if lengths is None:
        raise ValueError("lengths is required. Lengths tensor must be a tensor of shape (N,)")
    lengths = _array("lengths", lengths)
    if lengths.ndim != 1 or not len(lengths):
        raise ValueError(
            "Lengths tensor must be a tensor of shape (N,) with at least one trajectory, "
            f"but lengths has shape {lengths.shape}"
        )
    if lengths.dtype.kind not in "iu":
        raise ValueError(
            f"Lengths tensor must have an integer dtype, but lengths has dtype {lengths.dtype}"
        )
    if lengths.min() < 1:
        index = lengths.argmin()
        raise ValueError(f"lengths must be at least 1, but trajectory {index} has {lengths[index]}")
    return lengths


@overload
def check_samples(
    field: str, value: object, env_spec: EnvSpec, side: str, rows: int
) -> Columns: ...
@overload
def check_samples(
    field: str, value: object, env_spec: EnvSpec, side: str, rows: None
) -> object: ...
def check_samples(
    field: str, value: object, env_spec: EnvSpec, side: str, rows: int | None
) -> object:
    """Columns of `rows` samples of `env_spec.<side>`; with `rows=None`, one bare sample."""
    space = getattr(env_spec, side)
    if rows is not None and _is_list_of_samples(value, space):
        try:
            value = stack_samples(space, list(value))
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(_space_mismatch(field, side, (), str(error))) from None
    return _check_nested(field, value, space, side, rows, ())


def _is_list_of_samples(value: object, space: Space) -> TypeGuard[Iterable[object]]:
    if isinstance(value, np.ndarray):
        return value.dtype == object and kind_of(space) in ("dict", "tuple") and value.size > 0
    return isinstance(value, list) and len(value) > 0


def _space_mismatch(field: str, side: str, path: KeyPath, detail: str) -> str:
    where = f"in {columns.path_name(field, path)}, " if path else ""
    return (
        f"{field} must conform to {side}: {field} should have the same dimensionality as the "
        f"space or its flat form; {where}{detail}"
    )


def _check_nested(
    field: str, value: object, space: Any, side: str, rows: int | None, path: KeyPath
) -> object:
    _check_depth(field, path)
    kind = kind_of(space)
    if kind == "dict" and isinstance(value, Mapping):
        if value.keys() != space.spaces.keys():
            detail = f"expected the keys {list(space.spaces)}, but got {list(value)}"
            raise ValueError(_space_mismatch(field, side, path, detail))
        checked = {
            key: _check_nested(field, child, space.spaces[key], side, rows, (*path, key))
            for key, child in value.items()
        }
        unchanged = isinstance(value, dict) and all(checked[key] is value[key] for key in value)
        return value if unchanged else checked
    if kind == "tuple" and isinstance(value, tuple):
        if len(value) != len(space.spaces):
            detail = f"expected a tuple of {len(space.spaces)}, but got one of {len(value)}"
            raise ValueError(_space_mismatch(field, side, path, detail))
        items = tuple(
            _check_nested(field, child, space.spaces[index], side, rows, (*path, index))
            for index, child in enumerate(value)
        )
        return value if all(new is old for new, old in zip(items, value)) else items
    if isinstance(value, Mapping):
        raise ValueError(_space_mismatch(field, side, path, f"expected {space}, but got a dict"))

    shape = () if kind == "discrete" else getattr(space, "shape", None)
    if kind == "other" and shape is None and rows is None:
        return value
    array = value if isinstance(value, np.ndarray) else _array(field, value)
    if rows is not None and (array.ndim == 0 or len(array) != rows):
        raise ValueError(
            f"Expected the batch dimension of {columns.path_name(field, path)} to be {rows}, "
            f"but got shape {array.shape}"
        )
    if kind != "other" or shape is not None:
        found = array.shape if rows is None else array.shape[1:]
        if found != shape and found != (flat_dim(space),):
            own = f"a {kind}" if kind in ("dict", "tuple") else f"shape {shape}"
            flat = "" if shape == (flat_dim(space),) else f" or shape ({flat_dim(space)},)"
            detail = f"expected {own}{flat} a step, but got {found}"
            raise ValueError(_space_mismatch(field, side, path, detail))
        if kind != "other" and array.dtype.kind not in "biuf":
            detail = f"expected numbers, but got dtype {array.dtype}"
            raise ValueError(_space_mismatch(field, side, path, detail))
    return value if rows is None else array


def check_rewards(rewards: object, rows: int, field: str = "rewards") -> np.ndarray:
    rewards = _array(field, rewards)
    if rewards.ndim not in (1, 2) or len(rewards) != rows or not rewards.size:
        raise ValueError(
            f"Rewards tensor must have shape ({rows},) or ({rows}, K): expected the batch "
            f"dimension of {field} to be {rows}, but got shape {rewards.shape}"
        )
    if rewards.dtype.kind not in "biuf":
        raise ValueError(f"Rewards tensor must hold numbers, but {field} has dtype {rewards.dtype}")
    row = first_non_finite(rewards)
    if row is not None:
        raise ValueError(f"Rewards tensor must be finite, but {field}[{row}] is {rewards[row]}")
    return rewards


def first_non_finite(rewards: np.ndarray) -> int | None:
    """The first row with NaN or infinity, if any."""
    finite = np.isfinite(rewards)
    if 0 not in finite.tobytes():  # quicker than any numpy call, for a few rewards
        return None
    return int(np.nonzero(~finite)[0][0])


def check_infos(field: str, infos: object, rows: int) -> InfoColumns:
    if infos is None:
        return columns.EMPTY
    if not isinstance(infos, dict):
        raise ValueError(f"{field} must be a dict of arrays, but got {type(infos).__name__}")
    _check_entries(field, infos, rows, ())
    return infos


def _check_entries(field: str, value: object, rows: int, path: KeyPath) -> None:
    _check_depth(field, path)
    if isinstance(value, dict | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            _check_entries(field, child, rows, (*path, key))
    elif not isinstance(value, np.ndarray):
        raise ValueError(
            f"Each entry in {field} must be a numpy array or a dict of them, but "
            f"{columns.path_name(field, path)} is a {type(value).__name__}"
        )
    elif value.ndim == 0 or len(value) != rows:
        raise ValueError(
            f"Each entry in {field} must have a batch dimension of {rows}, but the batch "
            f"dimension of {columns.path_name(field, path)} differs: its shape is {value.shape}"
        )


def check_step_types(step_types: object, rows: int) -> np.ndarray:
    step_types = _array("step_types", step_types)
    if step_types.shape != (rows,):
        raise ValueError(
            f"step_types tensor must have shape ({rows},): expected the batch dimension of "
            f"step_types to be {rows}, but got shape {step_types.shape}"
        )
    problem = None
    if step_types.dtype == object:
        for value in step_types:
            if isinstance(value, bool) or not isinstance(value, int | np.integer):
                problem = repr(value)
    elif step_types.dtype.kind not in "iu":
        problem = f"dtype {step_types.dtype}"
    if problem is None and not FIRST <= step_types.min() <= step_types.max() <= TIMEOUT:
        problem = f"values from {step_types.min()} to {step_types.max()}"
    if problem is not None:
        raise ValueError(
            "step_types tensor must be dtype StepType: each of step_types must be a StepType "
            f"(0 to 3), but got {problem}"
        )
    return step_types.astype(np.int8, copy=False)


def check_endings(
    step_types: object, terminals: object, lengths: np.ndarray, limit: int | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """A TrajectoryBatch's step types, and its terminals if they were given.

    Only `terminals` can put a TERMINAL before a trajectory's last row, as garage allows.
    """
    stops = np.cumsum(lengths, dtype=np.int64)
    starts, rows = stops - lengths.astype(np.int64), int(stops[-1])
    if terminals is not None:
        terminals = _array("terminals", terminals)
        if terminals.shape != (rows,):
            raise ValueError(
                f"terminals tensor must have shape ({rows},): expected the batch dimension of "
                f"terminals to be {rows}, but got shape {terminals.shape}"
            )
        if terminals.dtype != bool:
            raise ValueError(f"terminals tensor must be dtype bool, but got {terminals.dtype}")

    if step_types is None:
        if terminals is None:
            raise ValueError("Give step_types, or terminals=, to say how each trajectory ends")
        step_types = np.full(rows, MID, np.int8)
        step_types[starts] = FIRST
        if limit is not None:
            step_types[stops[lengths >= limit] - 1] = TIMEOUT
        step_types[terminals] = TERMINAL
        return step_types, terminals

    step_types = check_step_types(step_types, rows)
    is_ending = step_types >= TERMINAL if terminals is None else step_types == TIMEOUT
    for misplaced, allowed, rule in (
        (is_ending, stops - 1, "an ending (TERMINAL or TIMEOUT) only on its last"),
        (step_types == FIRST, starts, "FIRST only on its first"),
    ):
        misplaced[allowed] = False
        if misplaced.any():
            row = misplaced.argmax()
            index = np.searchsorted(stops, row, "right")
            raise ValueError(
                f"step_types: a trajectory may have {rule} row, but trajectory {index} of "
                f"length {lengths[index]} has it at step {row - starts[index]}"
            )
    if terminals is not None and not np.array_equal(terminals, step_types == TERMINAL):
        raise ValueError("terminals must be True exactly where step_types is TERMINAL")
    return step_types, terminals


def check_known(known: object, rows: int) -> np.ndarray:
    known = _array("last_observation_known", known)
    if known.dtype != bool or known.shape != (rows,):
        raise ValueError(
            f"last_observation_known must be bool with shape ({rows},), one for each trajectory, "
            f"but got dtype {known.dtype} and shape {known.shape}"
        )
    return known


def check_provenance(
    provenance: dict[str, np.ndarray] | None, rows: int
) -> dict[str, np.ndarray] | None:
    if provenance is None:
        return None
    check_infos("provenance", provenance, rows)
    if set(provenance) not in ({*PROVENANCE_KEYS}, {*PROVENANCE_KEYS, *STREAM_KEYS}):
        raise ValueError(
            f"provenance must have the keys {PROVENANCE_KEYS}, not {list(provenance)}. It may also "
            f"have both of {STREAM_KEYS}."
        )
    for key, column in provenance.items():
        if not isinstance(column, np.ndarray) or column.ndim != 1 or column.dtype.kind not in "iu":
            raise ValueError(f"provenance[{key!r}] must be {rows} integers, but got {column!r}")
    return provenance


def check_history(
    history: object, rows: int, flat: Mapping[str, Columns]
) -> dict[str, Columns] | None:
    """`flat` holds the batch's checked observations, actions and rewards."""
    if history is None:
        return None
    history = check_infos("history", history, rows)
    if history.keys() - {"action", "reward", "observations"}:
        raise ValueError(
            f"history may have the keys action, reward and observations, but got {list(history)}"
        )
    for key in history.keys() - {"observations"}:
        check_same_form(f"history[{key!r}]", history[key], f"{key}s", flat[f"{key}s"])
    if "observations" in history:
        frames = history["observations"]
        depths = {leaf.shape[1:2] for _, leaf in columns.leaves(frames)}
        if len(depths) != 1 or depths & {(), (0,)}:
            raise ValueError("history['observations'] must have shape [N, frames, ...]")
        newest = columns.map_leaves(lambda leaf: leaf[:, -1], frames)
        check_same_form("history['observations']", newest, "observations", flat["observations"])
    return history


def check_same_form(field: str, value: Columns, model_name: str, model: Columns) -> None:
    """Refuse flat beside structured columns: each fits the space, but they cannot be joined."""
    shapes, expected = (
        {path: leaf.shape[1:] for path, leaf in columns.leaves(tree)} for tree in (value, model)
    )
    if shapes != expected:
        is_observations = model_name == "observations"
        lead = f"{field} must conform to observation_space in one form: " if is_observations else ""
        raise ValueError(
            f"{lead}{field} should have the same dimensionality as {model_name}, "
            f"{columns.describe(model)}, but got {columns.describe(value)}"
        )


def check_nesting(field: str, value: object, path: KeyPath = ()) -> None:
    """Refuse dicts and tuples that are nested too deep, or that hold themselves."""
    _check_depth(field, path)
    if isinstance(value, dict | tuple):
        for child in value.values() if isinstance(value, dict) else value:
            check_nesting(field, child, (*path, None))


def _check_depth(field: str, path: KeyPath) -> None:
    if len(path) > columns.MAX_DEPTH:
        raise ValueError(f"{field} must be nested at most {columns.MAX_DEPTH} deep")


def _array(field: str, value: object) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    try:
        return columns.as_array(value)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{field} must be an array, but cannot be made one: {error}") from None
