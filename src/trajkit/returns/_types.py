"""The types of the estimators' arguments and results.

An argument typed `Array | Numbers` may be a tensor, which makes `Array`, the type of the result, a
tensor too. If no argument is a tensor, the result is a numpy array.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar

import numpy as np

from trajkit.data._shared import Columns


class Tensor(Protocol):
    """A torch tensor, described without importing torch."""

    def detach(self) -> object: ...


class StandardArray(Protocol):
    """An array that follows the array API standard, such as JAX's."""

    def __array_namespace__(self) -> object: ...


Numbers: TypeAlias = Columns | StandardArray | float | Sequence["Numbers"]
"""Anything but a tensor. It includes Columns so that `batch.agent_infos["value"]` fits."""

if TYPE_CHECKING:
    import typing_extensions  # `typing` has defaults from Python 3.13

    Array = typing_extensions.TypeVar("Array", bound=np.ndarray | Tensor, default=np.ndarray)
else:
    Array = TypeVar("Array")

Array_co = TypeVar("Array_co", covariant=True)


class Trajectories(Protocol[Array_co]):
    """A TrajectoryBatch, or what `to_torch` makes of one."""

    @property
    def rewards(self) -> Array_co: ...

    @property
    def lengths(self) -> Array_co: ...

    @property
    def step_types(self) -> Array_co: ...
