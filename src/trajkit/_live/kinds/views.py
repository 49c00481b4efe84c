"""Pickling numpy arrays that share memory, so that they go on sharing it.

Which arrays do is known only once all have been met. So a value that has any is pickled twice.
"""

import numpy as np

from trajkit._live.kinds.origins import pickling_classes
from trajkit._live.reducing import PicklerView, Reduction
from trajkit._live.spans import restore_view, span_of


def is_plain_array(cls: type) -> bool:
    """Whether it is ndarray, or a subclass that pickles nothing more, as recarray and memmap."""
    return issubclass(cls, np.ndarray) and pickling_classes(cls) == {np.ndarray}


def reduce_view(array: np.ndarray, context: PicklerView) -> Reduction | None:
    if array.dtype.hasobject or not array.size:
        return None
    context.arrays.append(array)
    span = span_of(array, context.spans)
    return None if span is None else (restore_view, (span, *span.place_of(array), type(array)))
