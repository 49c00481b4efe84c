"""Pickling policies, envs and messages for another process."""

import io
import math
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any, SupportsIndex

import cloudpickle
import numpy as np
from typing_extensions import Self

from trajkit._live.classes import Pickler
from trajkit._live.copying import global_generator
from trajkit._live.lanes import reduce_for_lane
from trajkit._live.modules import reduce_compiled, reduce_module
from trajkit._live.reducers import reduce_live_env
from trajkit._live.tensors import TensorPacker
from trajkit._state import State

LARGE_BYTES = 32 * 1024
_GENERATORS = {id(global_generator(name)): name for name in ("random", "numpy")}

Reducer = Callable[[object], object]
"""As a pickler's `reducer_override`."""


def dumps_apart(
    value: object, large: float = LARGE_BYTES, reduce_env: Reducer = reduce_live_env
) -> tuple[bytes, list[memoryview]]:
    """A pickle, and the memory of the arrays of `large` bytes or more, which it leaves out.

    Live envs arrive as they are, and tensors and devices on the CPU.
    """
    data, buffers = ProcessPickler(tensors := TensorPacker(), reduce_env, large).dumps(value)
    if tensors.shared:  # known only now
        return ProcessPickler(TensorPacker(tensors.shared), reduce_env, large).dumps(value)
    return data, buffers


class ProcessPickler(Pickler):
    """Pickles one value, which may hold tensors, torch modules and live envs."""

    uses_script_classes = True
    # Without its simulator, a view of MuJoCo's memory, such as an info, is sent as a plain array.
    has_mujoco = False

    def __init__(self, tensors: TensorPacker, reduce_env: Reducer, large: float) -> None:
        buffers: list[memoryview] = []

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if view.nbytes >= large:
                buffers.append(view)
            return view.nbytes < large

        self._file, self._buffers = io.BytesIO(), buffers
        self._tensors, self._reduce_env = tensors, reduce_env
        super().__init__(self._file, 5, keep_in_band)

    def dumps(self, value: object) -> tuple[bytes, list[memoryview]]:
        """The pickle, and the memory of the large arrays that it leaves out."""
        self.dump(value)
        return self._file.getvalue(), self._buffers

    def reducer_override(self, value: object) -> object:
        if type(value) is np.ndarray:
            return self._reduce_env(value) if self.has_mujoco else NotImplemented
        if _is_importable(value):
            return NotImplemented
        if id(value) in _GENERATORS:  # a worker has its own
            return global_generator, (_GENERATORS[id(value)],)
        torch = sys.modules.get("torch")
        if torch and isinstance(value, getattr(torch, "Tensor", ())):
            return self._tensors.reduce(torch, value)
        if isinstance(value, getattr(torch, "device", ())):
            return NotImplemented if self._tensors.is_exact else (type(value), ("cpu",))
        if torch and isinstance(value, getattr(getattr(torch, "nn", None), "Module", ())):
            return reduce_module(torch, value, self._tensors.is_exact)
        if type(value).__name__ in ("MjModel", "MjData"):
            self.has_mujoco = True
        if (reduced := self._reduce_env(value)) is not NotImplemented:
            return reduced
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and type(value) is types.FunctionType:  # sent by value
            return reduce_compiled(value) or reduced
        return reduced


def _is_importable(value: object) -> bool:
    """A quick yes for the classes and functions in every message. cloudpickle is slow to say it."""
    return (
        (type(value) is type or type(value) is types.FunctionType)
        and f"{value.__module__}.".startswith(("trajkit.", "numpy."))
        and getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value
    )


class Pickled:
    """A snapshot of a value, which `open` gives a copy of in any process.

    Args:
        value: What to pickle.
        kind: What to call it in errors: "policy", "env" or "worker factory".
    """

    def __init__(self, value: object, kind: str) -> None:
        named = value if isinstance(value, type | types.FunctionType) else type(value)
        self._name = f"{kind} ({named.__name__})"
        if getattr(main := sys.modules.get("__main__"), "__name__", None) == "__mp_main__":
            # In a process that multiprocessing spawned, cloudpickle takes the script for a module.
            cloudpickle.register_pickle_by_value(main)
        try:
            self.data: bytes = dumps_apart(value, math.inf, reduce_for_lane)[0]
        except Exception as error:
            hint = " Give a function that makes it." if kind == "env" else ""
            raise TypeError(
                f"Cannot pickle the {self._name} to send it to the workers: {error}.{hint}"
            ) from error

    def open(self) -> Any:
        try:
            return pickle.loads(self.data)
        except Exception as error:
            raise TypeError(f"Cannot unpickle the {self._name} in a worker: {error!r}") from error

    def state(self) -> State:
        return {"name": self._name, "pickle": bytes(self.data)}

    @classmethod
    def from_state(cls, state: State) -> Self:
        pickled = cls.__new__(cls)
        pickled._name, pickled.data = state["name"], state["pickle"]
        return pickled

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        # As a buffer, the bytes can go to each worker without being copied for each.
        data = pickle.PickleBuffer(self.data) if int(protocol) >= 5 else bytes(self.data)
        return object.__new__, (Pickled,), {"_name": self._name, "data": data}
