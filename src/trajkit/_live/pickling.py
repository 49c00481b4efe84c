"""Pickling for each purpose."""

import pickle
import sys
import types
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeVar

import cloudpickle
from typing_extensions import Self

from trajkit._live.lending import with_code_of
from trajkit._live.pickler import LARGE_BYTES, Pickler, obstacle_in
from trajkit._live.reducing import Purpose
from trajkit._live.script import Script, resuming
from trajkit._state import State

T = TypeVar("T")


def dumps(value: object) -> bytes:
    """As `cloudpickle.dumps`, but loading it leaves the loading process's own classes alone."""
    return Pickler(Purpose.PLAIN).dumps(value)[0]


def dumps_apart(
    value: object, purpose: Purpose = Purpose.MESSAGE, large: int | None = LARGE_BYTES
) -> tuple[bytes, list[memoryview]]:
    """A pickle, and the memory of the arrays of `large` bytes or more, which it leaves out.

    Live envs arrive as they are, and tensors and devices on the CPU.
    """
    return Pickler(purpose, large).dumps(value)


def dumps_exactly(value: object) -> bytes:
    """A pickle of `value`, with the state of any live envs in it, and tensors on their devices."""
    return Pickler(Purpose.EXACT).dumps(value)[0]


def pickled_if_possible(value: object) -> bytes | None:
    """For what holds an env that is known not to be captured, and may not pickle at all."""
    try:
        return dumps_exactly(value)
    except Exception:
        return None


def repickled(value: T) -> T:
    """`value` as another process would get it, but with its tensors on their own devices."""
    return pickle.loads(Pickler(Purpose.CHECK).dumps(value)[0])


def why_not_captured(env: object) -> str | None:
    """A sentence that names the env and says why no pickle of it goes on exactly, or None.

    It looks at all that `env` holds, so through wrappers and vector envs, and changes nothing.
    A class with its own `__getstate__` or `__reduce__` is trusted to pickle whole.
    """
    seen: dict[int, object] = {}
    obstacles: list[str] = []

    def check(layer: object) -> None:  # each is tried separately, so that the right one is named
        if id(layer) not in seen and not obstacles:
            seen[id(layer)] = layer
            if obstacle := obstacle_in(layer, check):
                obstacles.append(f"{_name(layer)}: {obstacle}")

    check(env)
    return obstacles[0] if obstacles else None


def uncaptured(envs: Sequence[object]) -> list[str]:
    """For each kind of env whose state a checkpoint cannot hold, its name and the reason."""
    return list(dict.fromkeys(filter(None, map(why_not_captured, envs))))


def _name(env: object) -> str:
    given = getattr(getattr(env, "__dict__", {}).get("spec"), "id", None)
    return f"{type(env).__name__} ({given})" if isinstance(given, str) else type(env).__name__


class Pickled:
    """A snapshot of a value, which `open` gives a copy of in any process.

    Args:
        value: What to pickle.
        kind: What to call it in errors: "policy", "env" or "worker factory".
    """

    _script: Script | None = None  # the one that loaded it from a checkpoint

    def __init__(self, value: object, kind: str) -> None:
        named = value if isinstance(value, type | types.FunctionType) else type(value)
        self._name = vars(named).get("_KIND") or f"{kind} ({named.__name__})"
        if getattr(main := sys.modules.get("__main__"), "__name__", None) == "__mp_main__":
            # In a process that multiprocessing spawned, cloudpickle takes the script for a module.
            cloudpickle.register_pickle_by_value(main)
        try:
            self.data: bytes = dumps_apart(value, Purpose.LANE, None)[0]
        except Exception as error:
            hint = " Give a function that makes it." if kind == "env" else ""
            raise TypeError(
                f"Cannot pickle the {self._name} to send it to the workers: {error}.{hint}"
            ) from error

    def open(self) -> Any:
        try:
            return pickle.loads(with_code_of(self._script, self.data))
        except Exception as error:
            raise TypeError(f"Cannot unpickle the {self._name} in a worker: {error!r}") from error

    def state(self) -> State:
        return {"name": self._name, "pickle": bytes(self.data)}

    @classmethod
    def from_state(cls, state: State) -> Self:
        pickled = cls.__new__(cls)
        pickled._name, pickled.data = state["name"], state["pickle"]
        pickled._script = resuming.get()
        return pickled

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        # As a buffer, the bytes can go to each worker without being copied for each.
        own = with_code_of(self._script, self.data)
        data = pickle.PickleBuffer(own) if int(protocol) >= 5 else bytes(own)
        return object.__new__, (Pickled,), {"_name": self._name, "data": data}
