"""Objects that hold the user's lambdas, and that plain pickle must cope with."""

import contextlib
import pickle

from trajkit._live import dumps
from trajkit._state import KEY, VERSION, State, Stateful, fill, is_ours, with_attributes

_PICKLE = "cloudpickle"
_PICKLING_METHODS = {"__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"}


class StatefulByValue(Stateful):
    """Its state goes through cloudpickle, except in a checkpoint, which does so itself."""

    def __getstate__(self) -> State:
        return {KEY: (VERSION, {_PICKLE: dumps(super().__getstate__())})}

    def _from_state(self, state: State) -> None:
        if _PICKLE in state:
            Stateful.__setstate__(self, pickle.loads(state[_PICKLE]))
        else:
            super()._from_state(state)
            self._finish_loading(state)

    def _finish_loading(self, state: State) -> None:
        """Make the attributes that are not stored."""

    def _checkpointed(self, held: contextlib.ExitStack, reasons: list[str]) -> object:
        """As `__reduce__`, for a checkpoint. A subclass that pickles in its own way still does."""
        theirs = [vars(each) for each in type(self).__mro__[:-1] if not is_ours(each)]
        if any(_PICKLING_METHODS.intersection(each) for each in theirs):
            return NotImplemented
        return self._reduced(self._to_state())

    def _reduced(self, state: State) -> tuple[object, ...]:
        return object.__new__, (type(self),), with_attributes(self, state), None, None, fill
