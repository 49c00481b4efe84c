"""Pickling numpy arrays that share memory, so that they go on sharing it.

Which arrays do is known only once all have been met. So a value that has any is pickled twice.
"""

import functools

import numpy as np

from trajkit._live.kinds.origins import pickling_classes
from trajkit._live.reducing import PicklerView, Purpose, Reduction
from trajkit._live.spans import restore_view, span_of


def is_plain_array(cls: type) -> bool:
    """Whether it is ndarray, or a subclass that pickles nothing more, as recarray and memmap."""
    return issubclass(cls, np.ndarray) and pickling_classes(cls) == {np.ndarray}


def reduce_view(array: np.ndarray, context: PicklerView) -> Reduction | None:
    if not array.size:
        return None
    context.arrays.append(array)
    if (span := span_of(array, context.spans)) is None:
        return None
    if not array.dtype.hasobject:
        return restore_view, (span, *span.place_of(array), type(array))
    if context.purpose is Purpose.EXACT and array.flags.writeable:
        raise TypeError("it has views of one array of objects, which would come back apart")
    return None


def reduce_masked(array: "np.ma.MaskedArray", context: PicklerView) -> Reduction:
    """By its two arrays, which numpy would copy."""
    cls: type = type(array)
    make = functools.partial(cls, fill_value=array.fill_value, hard_mask=array.hardmask)
    return make, (array.data, np.ma.getmask(array))
