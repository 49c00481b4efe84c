"""What the values in dowel's table become in a row: numbers, text and charts."""

from __future__ import annotations

import enum
import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from trajkit.data._shared import columns

if TYPE_CHECKING:
    from dowel import TabularInput

_MOST_COLUMNS = 100  # for one array. A longer one is text.
MOST_ELEMENTS = 10_000  # more are a picture or a network's weights


def parts_of(key: str, value: object) -> Iterator[tuple[str, object]]:
    """A dict as `key/name`, a short array as `key_0`, `key_1` and so on, and an object as its text.

    A chart stays as it is, as does whatever no text would show: a huge array, or an object
    without a repr.
    """
    value = as_scalar(value)
    if is_scalar(value) or is_chart(value):
        yield key, value
    elif isinstance(value, Mapping):
        for name, own in value.items():
            yield from parts_of(f"{key}/{name}", own)
    elif isinstance(value, list | tuple | deque):
        size = sum(math.prod(own.shape) if getattr(own, "ndim", 0) else 1 for own in value)
        if size > MOST_ELEMENTS:
            yield key, value
        elif size > _MOST_COLUMNS:
            yield key, str([own.tolist() if hasattr(own, "tolist") else own for own in value])
        else:
            for index, own in enumerate(value):
                yield from parts_of(f"{key}_{index}", own)
    elif getattr(value, "ndim", 0):
        if math.prod(getattr(value, "shape", ())) > MOST_ELEMENTS:
            yield key, value
        else:
            array = columns.as_array(value)
            yield from parts_of(key, list(array if array.size > _MOST_COLUMNS else array.flat))
    else:
        yield key, value if str(value) == object.__repr__(value) else str(value)


def flattened(table: TabularInput) -> TabularInput:
    """A table of the parts that are numbers, text or None. Keys that have no others are marked."""
    from dowel import TabularInput

    flat = TabularInput()
    for key, value in table.as_dict.copy().items():
        parts = dict(parts_of(key, value))
        flat.as_dict.update({name: own for name, own in parts.items() if is_scalar(own)})
        if all(map(is_scalar, parts.values())):
            table.mark(key)
    return flat


def as_scalar(value: object) -> object:
    """The one number or text in an array, a tensor, a list or an enum; anything else as it is."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, list | tuple | deque) and len(value) == 1:
        return only if np.isscalar(only := as_scalar(value[0])) else value
    shape = getattr(value, "shape", None) if hasattr(value, "__array__") else None
    if isinstance(shape, tuple) and math.prod(shape) == 1 and not is_chart(value):
        return None if np.ma.is_masked(value) else columns.as_array(value).flat[0]
    return value


def is_scalar(value: object) -> bool:
    return value is None or np.isscalar(value)


def is_chart(value: object) -> bool:
    """Whether it is a histogram, a figure or one of scipy's distributions."""
    from dowel import Histogram
    from matplotlib.figure import Figure

    return isinstance(value, Histogram | Figure) or hasattr(value, "rvs")
