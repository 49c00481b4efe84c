"""What the reducers of all kinds are given, and what they give."""

import enum
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from trajkit._live.spans import Span

Reduction = tuple[Any, ...]
"""As `__reduce__` gives: a function, its arguments, and perhaps a state and how to set it."""

StorageKey = tuple[object, int, int]  # the device, address and size of a tensor's memory


class Purpose(enum.IntEnum):
    """What a value is reduced for."""

    PLAIN = enum.auto()  # so that plain pickle copes with lambdas and a script's classes
    MESSAGE = enum.auto()  # for another process, where tensors arrive on the CPU
    LANE = enum.auto()  # as a message, for the env or the policy of a lane
    COPY = enum.auto()  # for a lane in this process
    CHECK = enum.auto()  # as for a lane, but tensors and modules pickle in their own way
    EXACT = enum.auto()  # to go on bit for bit, on the device where it was
    DIGEST = enum.auto()  # to see whether it has changed; this pickle is never loaded
    TRIAL = enum.auto()  # to see whether an env can be captured


class PicklerView(Protocol):
    """The pickler, as reducers see it.

    Attributes:
        has_mujoco: Whether an array may be a view of a simulator that is in this pickle. Without
            its simulator, such a view, an info perhaps, is sent as a plain array.
        storages: What stands for each storage of tensors that has been met.
        shared_storages: Those that several tensors have been seen to use.
        whole_storages: Those to send whole, so that their tensors still share them on arrival.
        arrays: The numpy arrays that have been met.
        spans: The memory that several of them are known to use.
    """

    purpose: Purpose
    has_mujoco: bool
    storages: dict[StorageKey, object]
    shared_storages: set[StorageKey]
    whole_storages: frozenset[StorageKey]
    arrays: list[np.ndarray]
    spans: list[Span]

    def by_value(self, definition: type | Callable[..., object]) -> Reduction:
        """cloudpickle's reduction of a class or function, or NotImplemented if it is importable."""

    def holds(self, value: object) -> bool:
        """Whether a checkpoint has this mutable object other than as a function's global."""

    def can_capture(self, env: object) -> bool:
        """Whether the attributes of an `EzPickle` env hold all its state, and pickle."""
