"""The pickler, which reduces what the table has a row for."""

import functools
import io
import pickle
import sys
import types
from collections.abc import Callable

import cloudpickle
import numpy as np

from trajkit._live.kinds.envs import reachable
from trajkit._live.reducing import Purpose, Reduction, StorageKey
from trajkit._live.spans import Span, shared_spans
from trajkit._live.table import STORED_NAMES, reduce_live, restorer
from trajkit._live.trial import Trial

LARGE_BYTES = 32 * 1024
_WITHOUT_MUJOCO = (Purpose.MESSAGE, Purpose.LANE)  # until a simulator is met


class Pickler(cloudpickle.Pickler):
    """Pickles one value. It is the `PicklerView` of its reducers.

    Args:
        purpose: Chooses the rows of the table.
        large: Arrays of so many bytes or more are left out of the pickle.
        reduce_first: Is asked about each object before the table is, as a `reducer_override`.
        persistent_id: As pickle's. It is no method, since that would slow every pickle.
    """

    def __init__(
        self,
        purpose: Purpose,
        large: int | None = None,
        reduce_first: Callable[[object], object] | None = None,
        persistent_id: Callable[[object], int | None] | None = None,
    ) -> None:
        buffers: list[memoryview] = []

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if large is None or view.nbytes < large:
                return True
            buffers.append(view)
            return False

        self.file, self._buffers = io.BytesIO(), buffers
        self.purpose, self._reduce_first = purpose, reduce_first
        self.has_mujoco = purpose not in _WITHOUT_MUJOCO
        self.storages: dict[StorageKey, object] = {}
        self.shared_storages: set[StorageKey] = set()
        self.whole_storages: frozenset[StorageKey] = frozenset()
        self.arrays: list[np.ndarray] = []
        self.spans: list[Span] = []
        self._root: object = None
        super().__init__(self.file, 5, keep_in_band)
        if persistent_id is not None:
            self.persistent_id = persistent_id

    def dumps(self, value: object) -> tuple[bytes, list[memoryview]]:
        """The pickle, and the memory of the large arrays that it leaves out."""
        self._root = value
        self.dump(value)
        self.spans = shared_spans(self.arrays)
        if self.spans or self.shared_storages:  # known only now
            self.whole_storages, self.storages = frozenset(self.shared_storages), {}
            self.clear_memo()
            self.file.seek(0)
            self.file.truncate()
            self._buffers.clear()
            self.dump(value)
        return self.file.getvalue(), self._buffers

    def reducer_override(self, value: object) -> object:
        if self._reduce_first and (first := self._reduce_first(value)) is not NotImplemented:
            return first
        cls = type(value)
        if cls is np.ndarray and self.purpose is Purpose.MESSAGE and not self.has_mujoco:
            return NotImplemented
        if (cls is type or cls is types.FunctionType) and _is_importable(value):
            return (restorer, (STORED_NAMES[value],)) if value in STORED_NAMES else NotImplemented
        reduced = reduce_live(value, self)
        return super().reducer_override(value) if reduced is None else reduced

    def by_value(self, definition: type | Callable[..., object]) -> Reduction:
        return super().reducer_override(definition)

    def holds(self, value: object) -> bool:
        is_mutable = not isinstance(value, int | float | str | bytes | tuple | None)
        return self.purpose is Purpose.EXACT and is_mutable and id(value) in self._held

    @functools.cached_property
    def _held(self) -> set[int]:
        return set(map(id, reachable([self._root])))

    def can_capture(self, env: object) -> bool:
        return obstacle_in(env) is None


def obstacle_in(env: object, check_inner: Callable[[object], None] | None = None) -> str | None:
    """Why `env` cannot be captured, or None. The envs that it holds only go to `check_inner`."""
    trial = Trial(env, check_inner)
    pickler = Pickler(Purpose.TRIAL, reduce_first=trial.refuse, persistent_id=trial.pass_over)
    return trial.run(pickler.dump, pickler.file)


def _is_importable(definition: object) -> bool:
    """A quick yes for the classes and functions in every message. cloudpickle is slow to say it."""
    module = definition.__module__
    return (
        f"{module}.".startswith(("trajkit.", "numpy."))
        and getattr(sys.modules.get(module), definition.__qualname__, None) is definition  # type: ignore[attr-defined]
    )
