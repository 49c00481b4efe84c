"""Finding out whether an env can be captured, by pickling all of it but its large parts."""

import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import cloudpickle
import numpy as np

from trajkit._live import atari, drawing, physics
from trajkit._live.kinds import Kind, kind_of, origin, pickling_classes
from trajkit._live.parts import reduce_part

if TYPE_CHECKING:
    from ale_py import ALEInterface

_UNCAPTURED_CLASSES = {
    "AsyncVectorEnv": "its envs live in other processes (a SyncVectorEnv can be captured)",
    "AtariVectorEnv": "ale-py's vector env does not give out its state",
    "EnvPoolMixin": "EnvPool does not give out its state",
}
_LARGE_CLASSES = (("torch", "Tensor"), ("torch.nn", "Module"), ("jax", "Array"))


def find_obstacle(outermost: object) -> str | None:
    """As `why_not_captured`. Each layer is tried separately, so that the right one is named."""
    seen: dict[int, object] = {}
    obstacles: list[str] = []

    def check_inner(env: object) -> None:
        if id(env) not in seen and not obstacles:
            seen[id(env)] = env
            if obstacle := obstacle_in(env, check_inner):
                obstacles.append(f"{_name(env)}: {obstacle}")

    check_inner(outermost)
    return obstacles[0] if obstacles else None


def obstacle_in(env: object, check_inner: Callable[[object], None] | None = None) -> str | None:
    """Why `env` cannot be captured, or None. The envs that it holds only go to `check_inner`."""
    trial = _TrialPickler(env, check_inner)
    if kind_of(env) is not Kind.REBUILT_ENV:
        return trial.failure(env)
    for name, value in vars(env).items():
        if failure := trial.failure(value):
            return f"{failure}, in its attribute {name!r}"
    try:
        trial.load(len(vars(env)))
    except Exception as error:
        return f"its attributes cannot be unpickled ({error})"
    return None


class _Obstacle(Exception):
    pass


class _TrialPickler(cloudpickle.Pickler):
    """Passes by reference what is large, and known to pickle.

    In an `EzPickle` env, an object that has a `__del__` and does not say how to pickle it is an
    obstacle. It stands for something outside, such as a PyBullet client, which copies would share.
    """

    def __init__(self, env: object, check_inner: Callable[[object], None] | None) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, 5)
        self._env, self._check_inner = env, check_inner
        self._refuses_handles = kind_of(env) is Kind.REBUILT_ENV
        self._passed: list[object] = []
        loaded = [getattr(sys.modules.get(module), name, None) for module, name in _LARGE_CLASSES]
        self._large_classes = (type, types.ModuleType, *filter(None, loaded))

    def failure(self, value: object) -> str | None:
        try:
            self.dump(value)
        except _Obstacle as obstacle:
            return str(obstacle)
        except Exception as error:
            return f"its state does not pickle ({error})"
        return None

    def persistent_id(self, value: object) -> int | None:
        kind = kind_of(value)
        # Other envs in an `EzPickle` env are parts of it: if they do not pickle, it is rebuilt.
        if kind is Kind.REBUILT_ENV or (not self._refuses_handles and self._is_other_env(value)):
            if self._check_inner:
                self._check_inner(value)
        elif kind is Kind.EMULATOR:
            if obstacle := atari.obstacle_in(cast("ALEInterface", value)):
                raise _Obstacle(obstacle)
        elif kind is Kind.MUJOCO_OWNER:
            physics.note_owner(value)
        elif not (
            isinstance(value, self._large_classes)
            or (type(value) is np.ndarray and not value.dtype.hasobject)
            or (kind is Kind.PYGAME and drawing.is_supported(value))
        ):
            return None
        self._passed.append(value)
        return len(self._passed) - 1

    def reducer_override(self, value: object) -> object:
        cls = type(value)
        for base in cls.__mro__:
            if base.__name__ in _UNCAPTURED_CLASSES:
                raise _Obstacle(_UNCAPTURED_CLASSES[base.__name__])
        if origin(cls)[0] == "Box2D":
            raise _Obstacle("Box2D does not give out its state")
        if self._refuses_handles and hasattr(cls, "__del__") and not pickling_classes(cls):
            raise _Obstacle(f"a {cls.__name__} stands for something outside the env")
        return reduce_part(value, kind_of(value)) or super().reducer_override(value)

    def _is_other_env(self, value: object) -> bool:
        cls = type(value)
        return value is not self._env and hasattr(cls, "step") and hasattr(cls, "reset")

    def load(self, n_values: int) -> None:
        passed = self._passed

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> object:
                return passed[index]

        self._file.seek(0)
        unpickler = Unpickler(self._file)
        for _ in range(n_values):
            unpickler.load()


def _name(env: object) -> str:
    given = getattr(getattr(env, "__dict__", {}).get("spec"), "id", None)
    return f"{type(env).__name__} ({given})" if isinstance(given, str) else type(env).__name__
