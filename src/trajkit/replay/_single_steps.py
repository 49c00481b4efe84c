"""Adding one step for each lane, as off-policy learners do before every update, in one call."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from trajkit.data import TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import Columns
from trajkit.replay import _links
from trajkit.replay._store import Store

_COLUMNS = operator.itemgetter(
    "observations", "last_observations", "actions", "rewards", "step_types"
)
_NUMBERS = operator.itemgetter("episode_id", "start_step", "stream_id", "lane", "lane_step")
_FORM = operator.attrgetter("dtype", "shape")


class SingleSteps:
    """Adds batches like the one that a store has just taken, until it takes another kind.

    That one has a step in each trajectory, and a single array of numbers for each column.
    """

    def __init__(self, store: Store, batch: TrajectoryBatch) -> None:
        pool, steps, given = store.pool, store.steps, _COLUMNS(vars(batch))
        spare = pool.main[:0] if pool.spare is None else pool.spare
        stored = pool.main, spare, steps["actions"], steps["rewards"], steps["step_types"]
        tables = store.links, store.buckets, store.users, store.free, store.counters
        self.store, self._spec, self._count = store, batch.env_spec, len(batch)
        kernel: Callable[..., bool] = _links.add_single_steps
        self._kernel = functools.partial(kernel, *tables, *map(_as_bytes, stored))
        self._forms = list(map(_FORM, given))
        self._n_bytes = 40 * len(batch) + sum(column.nbytes for column in given)

    @classmethod
    def after(cls, store: Store, batch: TrajectoryBatch) -> "SingleSteps | None":
        """None if the batch is not of that kind, or the store keeps more of it, or converts it."""
        if not _has_numbers(batch) or len(batch) < batch.n_steps or store.place.device is not None:
            return None
        model, observations = store.step_model, store.observation_model
        models = observations, observations, model["actions"], model["rewards"], model["step_types"]
        is_plain = all(map(_is_stored_as_it_is, models, _COLUMNS(vars(batch))))
        return cls(store, batch) if is_plain else None

    def add(self, batch: TrajectoryBatch | TimeStepBatch) -> bool:
        """Returns False, and changes nothing, if the batch needs `Store.add`."""
        if batch.env_spec is not self._spec or not _has_numbers(batch):
            return False
        given = _COLUMNS(batch.__dict__)
        try:
            if list(map(_FORM, given)) != self._forms:
                return False
        except AttributeError:  # a dict or a tuple, where the last batch had it flattened
            return False
        data = b"".join(map(np.ndarray.tobytes, _NUMBERS(batch.__dict__["provenance"]) + given))
        is_whole = len(data) == self._n_bytes  # so its provenance has 64 bits, and a row a step
        return is_whole and self._kernel(data, self._count)


def _has_numbers(batch: TrajectoryBatch | TimeStepBatch) -> bool:
    """Whether it is on the host, with all of its provenance and of its last observations."""
    fields = batch.__dict__
    return (
        "stream_id" in (fields.get("provenance") or ())
        and "_on_device" not in fields
        and "last_observation_known" not in fields
    )


def _is_stored_as_it_is(model: Columns, column: Columns) -> bool:
    return (
        type(model) is type(column) is np.ndarray
        and model.dtype == column.dtype
        and model.dtype.kind in "biuf"
        and column.size > 0
    )


def _as_bytes(column: np.ndarray) -> np.ndarray:
    return column.reshape(len(column), math.prod(column.shape[1:])).view(np.uint8)
