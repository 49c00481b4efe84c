"""What the checks have in common."""

from collections.abc import Mapping
from typing import ClassVar

from trajkit._state import State, declared
from trajkit.data._shared import Columns, InfoColumns, columns, snapshot_info
from trajkit.envs._adapters.vector import Tick, VectorLanes
from trajkit.envs._layers import find_attribute

_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
DECLARE_SAME_STEP = (
    "If it does, declare AutoresetMode.SAME_STEP, and put the observations from before the reset "
    "in infos['final_obs']."
)


class Check:
    """Raises or warns.

    Attributes:
        _PROGRESS: The attributes that hold what it has seen so far. It adds to that of the bases.
    """

    _PROGRESS: ClassVar[tuple[str, ...]] = ()

    def state(self) -> State:
        return {name.lstrip("_"): getattr(self, name) for name in declared(type(self), "_PROGRESS")}

    def resume(self, state: State) -> None:
        for name in declared(type(self), "_PROGRESS"):
            setattr(self, name, state[name.lstrip("_")])


class VectorCheck(Check):
    """A check of a vector env. Each method returns whether it is still needed."""

    def __init__(self, lanes: VectorLanes) -> None:
        self._env = lanes.env

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        """All lanes have been reset."""
        return True

    def after_step(self, tick: Tick) -> bool:
        """All lanes have stepped."""
        raise NotImplementedError


def is_checked(*envs: object) -> bool:
    """Whether the user has vouched for none of them."""
    return not any(find_attribute(env, "trajkit_checks") is False for env in envs)


def refuse(problem: str, *envs: object) -> None:
    """Raise on evidence that a right env can give too, unless the user has vouched for it."""
    if is_checked(*envs):
        raise ValueError(f"{problem} If the env is right as it is, set env.trajkit_checks = False.")


def is_same(first: object, second: object) -> bool:
    """Whether two observations are equal. Objects that cannot be compared are not."""
    try:
        return columns.equal(snapshot_info(first), snapshot_info(second))
    except (ValueError, TypeError):
        return False


def reported_final(info: object) -> tuple[str, object] | None:
    """The key and the value of a final observation that an info holds."""
    if isinstance(info, Mapping):
        for key in _FINAL_KEYS:
            if info.get(key) is not None:
                return key, info[key]
    return None
