"""Finding out whether an env can be captured, by pickling all of it but its large parts."""

import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import numpy as np

from trajkit._live.kinds import atari, drawing, physics
from trajkit._live.kinds.origins import origin, pickling_classes
from trajkit._live.reducing import Purpose
from trajkit._live.table import kinds_of

if TYPE_CHECKING:
    from ale_py import ALEInterface

_UNCAPTURED_CLASSES = {
    "AsyncVectorEnv": "its envs live in other processes (a SyncVectorEnv can be captured)",
    "AtariVectorEnv": "ale-py's vector env does not give out its state",
    "EnvPoolMixin": "EnvPool does not give out its state",
}
_LARGE_CLASSES = (("torch", "Tensor"), ("torch.nn", "Module"), ("jax", "Array"))


class _Obstacle(Exception):
    pass


class Trial:
    """Gives a pickler its two hooks, and says what came of it.

    In an `EzPickle` env, an object that has a `__del__` and does not say how to pickle it is an
    obstacle. It stands for something outside, such as a PyBullet client, which copies would share.

    Args:
        env: One layer of an env.
        check_inner: Is given the envs that it holds, which are not tried here.
    """

    def __init__(self, env: object, check_inner: Callable[[object], None] | None) -> None:
        cls: type = type(env)
        self._env, self._check_inner = env, check_inner
        self._is_ez_pickled = "EzPickle env" in kinds_of(cls, Purpose.EXACT)
        self._passed: list[object] = []
        loaded = [getattr(sys.modules.get(module), name, None) for module, name in _LARGE_CLASSES]
        self._large_classes = (type, types.ModuleType, *filter(None, loaded))

    def run(self, dump: Callable[[object], None], file: io.BytesIO) -> str | None:
        """The obstacle, or None. `dump` is the pickler's, and writes to `file`."""
        if not self._is_ez_pickled:
            return _failure(dump, self._env)
        for name, value in vars(self._env).items():
            if failure := _failure(dump, value):
                return f"{failure}, in its attribute {name!r}"
        try:
            self._load(file, len(vars(self._env)))
        except Exception as error:
            return f"its attributes cannot be unpickled ({error})"
        return None

    def pass_over(self, value: object) -> int | None:
        """As `persistent_id`, pass by reference what is large, and known to pickle."""
        cls: type = type(value)
        kinds = kinds_of(cls, Purpose.EXACT)
        # Other envs in an `EzPickle` env are parts of it: if they do not pickle, it is rebuilt.
        if "EzPickle env" in kinds or (not self._is_ez_pickled and self._is_other_env(value)):
            if self._check_inner:
                self._check_inner(value)
        elif "emulator" in kinds:
            if obstacle := atari.obstacle_in(cast("ALEInterface", value)):
                raise _Obstacle(obstacle)
        elif "MuJoCo owner" in kinds:
            physics.note_owner(value)
        elif not (
            isinstance(value, self._large_classes)
            or (type(value) is np.ndarray and not value.dtype.hasobject)
            or ("pygame" in kinds and drawing.is_supported(value))
        ):
            return None
        self._passed.append(value)
        return len(self._passed) - 1

    def refuse(self, value: object) -> object:
        """As `reducer_override`, raise for what would pickle without its state."""
        cls = type(value)
        for base in cls.__mro__:
            if base.__name__ in _UNCAPTURED_CLASSES:
                raise _Obstacle(_UNCAPTURED_CLASSES[base.__name__])
        if origin(cls)[0] == "Box2D":
            raise _Obstacle("Box2D does not give out its state")
        if self._is_ez_pickled and hasattr(cls, "__del__") and not pickling_classes(cls):
            raise _Obstacle(f"a {cls.__name__} stands for something outside the env")
        return NotImplemented

    def _is_other_env(self, value: object) -> bool:
        cls = type(value)
        return value is not self._env and hasattr(cls, "step") and hasattr(cls, "reset")

    def _load(self, file: io.BytesIO, n_values: int) -> None:
        passed = self._passed

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> object:
                return passed[index]

        file.seek(0)
        unpickler = Unpickler(file)
        for _ in range(n_values):
            unpickler.load()


def _failure(dump: Callable[[object], None], value: object) -> str | None:
    try:
        dump(value)
    except _Obstacle as obstacle:
        return str(obstacle)
    except Exception as error:
        return f"its state does not pickle ({error})"
    return None
