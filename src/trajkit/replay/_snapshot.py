"""A store's own arrays, as pickles hold them: views, so that pickling needs no second copy.

Pickles must go on loading, so a change to this form, or to the columns of `links`, needs a new
`_format.VERSION` and a migration. With S steps held and M pool rows ever used, it is a dict of:

    counters       int64 [3], as `_links` describes
    links          int64 [S, ...], by slot. Digests of observations, and chains, are made again.
    users          int32 [M]
    free           int64: the stack of unused pool rows
    steps          [S, ...] columns by slot, or None if S is 0
    observations   a tuple of one or two blocks of columns, which end to end are the M pool rows

Unlike a file, a pickle is trusted, and none of this is checked.
"""

import weakref
from typing import Any

import numpy as np

from trajkit.data._shared import Columns, columns
from trajkit.replay import _layout
from trajkit.replay._links import N_FREE, TOUCHED
from trajkit.replay._store import Store


def views_of(store: Store) -> dict[str, Any]:
    """The snapshot, with tensors left where they are. A later write to the store changes it."""
    touched = store.counters.item(TOUCHED)
    blocks: list[Columns] = []
    if store.added:
        pool = store.pool
        blocks.append(columns.take(pool.main, slice(touched)))
        if touched > pool.n_main:
            blocks.append(columns.take(pool.spare, slice(touched - pool.n_main)))
    return {
        "counters": store.counters.copy(),
        "links": store.links[: store.size],
        "users": store.users[:touched],
        "free": store.free[: store.counters[N_FREE]],
        "steps": columns.take(store.steps, slice(store.size)) if store.added else None,
        "observations": tuple(blocks),
    }


def for_pickle(store: Store) -> tuple[dict[str, object], list[weakref.ref[np.ndarray]]]:
    """The snapshot as arrays, and its views. While any is alive, the store must not be written."""
    snapshot = views_of(store)
    is_fetched = store.place.device is not None and str(store.place.device) != "cpu"
    if is_fetched:  # so that the next add need not copy the store on a device that has no room
        snapshot = columns.map_leaves(_copy_if_array, snapshot)
    if store.added:
        model = store.observation_model
        snapshot["steps"] = _layout.on_host(snapshot["steps"], store.step_model)
        blocks = snapshot["observations"]
        snapshot["observations"] = tuple(_layout.on_host(block, model) for block in blocks)
    views = [leaf for _, leaf in columns.leaves(snapshot) if leaf is not None and not is_fetched]
    for view in views:  # so that a checkpoint maps them when it is loaded, rather than reads them
        view.setflags(write=False)
    return snapshot, list(map(weakref.ref, views))


def _copy_if_array(leaf: object) -> object:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def load(store: Store, snapshot: dict[str, Any], like: Store | None = None) -> None:
    """Copy a snapshot into a new store. `like` gives the dtypes, if the snapshot has tensors."""
    steps, blocks = snapshot["steps"], snapshot["observations"]
    if steps is None:
        return
    if like is None:
        store.allocate_for(steps, [blocks[0]])
    else:
        store.allocate_for(like.step_model, [like.observation_model])
    touched = len(snapshot["users"])
    if touched > len(store.users):
        store.grow_pool(touched - len(store.users))
    store.place.copy(store.steps, steps, len(snapshot["links"]))
    first = 0
    for block in blocks:
        count = columns.n_rows(block)
        for rows in columns.chunks(count, store.observation_model):
            values = store.place.accept(columns.take(block, rows))
            store.pool.write(np.arange(first + rows.start, first + rows.stop), values)
        first += count
    for name in ("links", "users", "free", "counters"):
        getattr(store, name)[: len(snapshot[name])] = snapshot[name]
    store.index_open_steps()
