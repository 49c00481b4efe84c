"""From batches to pytrees of JAX arrays."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np

from trajkit._loop.blocks import block_of
from trajkit._state import KEY, VERSION, State, Stateful
from trajkit.data import TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import PaddedBatch, columns, mask_key, mask_keys, starts_mid_episode
from trajkit.policies._shared import Tree

_IDS = ("indices", "step_ids", "provenance")  # which need 64 bits
_OF_STEPS = (*TimeStepBatch._FIELDS, "terminals")
_OF_TRAJECTORIES = (
    *(*_OF_STEPS, "timeouts", "prev_actions", "prev_rewards", "lengths", "last_observations"),
    *("last_observation_known", "episode_infos", "last_agent_infos", "history", "provenance"),
)
_IN_BLOCK = ("observations", "next_observations", "actions", "env_infos", "agent_infos")


def to_jax(x: object) -> Tree:
    """A batch, a padded batch or a replay sample as a pytree, with its fields as attributes.

    Give the result to a jitted function whole, or read only some fields: each is converted when it
    is first needed. The columns of a compiled rollout are with JAX already, and are not fetched.

    `to_jax(batch.to_time_major())` has the same shapes in every batch of fragments, so a learner
    compiles once. For that it leaves out the infos that only some steps have, with their masks.

    Floats and integers get JAX's width. Ids, and integers too large for it, stay numpy arrays. Text
    and objects become None.

    Args:
        x: One of those, or an array, which is copied; or dicts and tuples of any of them.
    """
    if isinstance(x, JaxBatch):
        return x
    if isinstance(x, PaddedBatch):
        names = _known(x._names(), cast(TrajectoryBatch, x._batch))
        return JaxBatch(names, functools.partial(_padded_column, x))
    if isinstance(x, TrajectoryBatch):
        return JaxBatch(_known(_OF_TRAJECTORIES, x), functools.partial(_flat_column, x))
    if isinstance(x, TimeStepBatch):
        return JaxBatch(_OF_STEPS, functools.partial(_column, x))
    if dataclasses.is_dataclass(x) and hasattr(x, "indices"):  # its arrays may be written to later
        fields = {field.name: _column(x, field.name) for field in dataclasses.fields(x)}
        return JaxBatch(fields, fields.__getitem__)
    if isinstance(x, dict | tuple):
        return columns.map_leaves(to_jax, x)
    if x is not None and not hasattr(x, "__array__") and not np.isscalar(x):
        raise TypeError(
            "Expected a batch, a padded batch, a replay sample, an array, or a dict or tuple of "
            f"arrays, but got a {type(x).__name__}"
        )
    return _array(x)


@jax.tree_util.register_pytree_with_keys_class
class JaxBatch(Stateful):
    """A pytree with named fields. An extra column of a padded batch can also be read by key."""

    _KIND = "jax batch"
    __iter__ = None  # or Python would iterate by calling __getitem__ with 0, 1, ...

    def __init__(self, names: Iterable[str], read: Callable[[str], Tree]) -> None:
        vars(self).update(_names=tuple(names), _read=read)

    def __getattr__(self, name: str) -> Tree:
        if name.startswith("_") or name not in self._names:
            raise AttributeError(
                f"The result of to_jax has no {name!r}, but {list(vars(self).get('_names', ()))}"
            )
        with jax.ensure_compile_time_eval():  # a jitted function may close over this object
            return vars(self).setdefault(name, self._read(name))

    def __getitem__(self, name: str) -> Tree:
        if not isinstance(name, str):
            raise TypeError("To choose rows, use jax.tree.map(lambda column: column[rows], batch)")
        return getattr(self, name)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"Cannot set {name!r}: keep the array in a variable of your own")

    def __dir__(self) -> list[str]:
        return list(self._names)

    def __repr__(self) -> str:
        return f"JaxBatch({', '.join(self._names)})"

    def __getstate__(self) -> State:
        return {KEY: (VERSION, {name: getattr(self, name) for name in self._names})}

    def _from_state(self, state: State) -> None:
        JaxBatch.__init__(self, state, state.__getitem__)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, Tree]], tuple[str, ...]]:
        keys = map(jax.tree_util.GetAttrKey, self._names)
        return [(key, getattr(self, key.name)) for key in keys], self._names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], fields: Iterable[Tree]) -> "JaxBatch":
        batch = cls(names, dict(zip(names, fields := list(fields))).__getitem__)
        vars(batch).update(zip(names, fields))
        return batch


def _known(names: Iterable[str], batch: TrajectoryBatch) -> list[str]:
    """Without `prev_actions` or `prev_rewards`, where the batch lacks the history for them."""
    lacking = {"action", "reward"}.difference(batch.history or ())
    unknown = [f"prev_{key}s" for key in lacking if starts_mid_episode(batch).any()]
    return [name for name in names if name not in unknown]


def _column(batch: object, name: str) -> Tree:
    column = getattr(batch, name)
    return columns.map_leaves(lambda leaf: leaf if name in _IDS else _array(leaf), column)


def _flat_column(batch: TrajectoryBatch, name: str) -> Tree:
    if (block := block_of(batch)) is None or name not in (*_IN_BLOCK, "last_observations"):
        return _column(batch, name)
    if name == "last_observations":
        return _rows(block.next_observations, batch._stops - 1)
    return _rows(getattr(block, name))


def _padded_column(padded: PaddedBatch, name: str) -> Tree:
    batch = cast(TrajectoryBatch, padded._batch)
    if name in padded._passed_on:
        return _flat_column(batch, name)
    if (block := block_of(batch)) is not None and name in _IN_BLOCK:
        if not padded._passed_on:
            return _copied(getattr(block, name))
        rows = np.zeros(padded.valids.shape, np.int32)
        rows[padded._cells] = np.arange(batch.n_steps)
        return _rows(getattr(block, name), rows, padded.valids)
    if name.endswith("_infos") and not padded._passed_on and name not in padded._extra:
        flat = _in_every_step(getattr(batch, name))
        return columns.map_leaves(lambda leaf: _array(padded._lay_out(leaf)), flat)
    return _column(padded, name)


@jax.jit
def _copied(cells: Tree) -> Tree:
    """A learner may donate these, and the batch still has its own."""
    return jax.tree.map(jnp.copy, cells)


@jax.jit
def _rows(cells: Tree, rows: jax.Array | None = None, valids: jax.Array | None = None) -> Tree:
    """Rows of the flat columns, from `[T, lanes, ...]`. Zeros where they are not valid."""

    def take(leaf: jax.Array) -> jax.Array:
        if rows is None:
            return leaf.swapaxes(0, 1).reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:])
        taken = leaf[rows % len(leaf), rows // len(leaf)]
        return (
            taken if valids is None else jnp.where(valids.T, taken.T, jnp.zeros((), leaf.dtype)).T
        )

    return jax.tree.map(take, cells)


def _in_every_step(infos: Mapping[Hashable, Tree]) -> dict[Hashable, Tree]:
    """Without records of episodes either, which lack a mask if every step was an ending."""
    masks = mask_keys(infos)
    return {
        key: _in_every_step(column) if isinstance(column, dict) else column
        for key, column in infos.items()
        if key not in masks and mask_key(key) not in masks
        if key != "episode" or not isinstance(column, dict)
    }


def _array(leaf: object) -> jax.Array | np.ndarray | None:
    if leaf is None or isinstance(leaf, jax.Array):
        return leaf
    array = columns.as_array(leaf)
    if array.dtype.kind not in "biufc":
        return None
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype and not array.flags.writeable:
        return jax.device_put(array)
    own = array.astype(dtype)  # on a CPU, JAX may use the very memory that it is given
    return array if dtype.kind in "iu" and not np.array_equal(own, array) else jax.device_put(own)
