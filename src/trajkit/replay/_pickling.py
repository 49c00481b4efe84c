"""Pickling the functions in a buffer's options, lambdas included."""

import pickle
from collections.abc import Callable


def picklable(value: object) -> object:
    """`value` or, for a lambda or a local function, a stand-in that unpickles as it."""
    if not callable(value):
        return value
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return _ByValue(value)
    return value


class _ByValue:
    """Pickles a function's code. `copy.copy` keeps the stand-in, so it can be called too."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function

    def __call__(self, *args: object) -> object:
        return self.function(*args)

    def __reduce__(self) -> tuple[object, ...]:
        from trajkit._live import dumps  # which imports cloudpickle

        return pickle.loads, (dumps(self.function),)
