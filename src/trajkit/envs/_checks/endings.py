"""What separate envs are checked for when their first episodes end."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from trajkit.data._shared import Columns, Info, InfoColumns, columns
from trajkit.envs._adapters.vector import Tick
from trajkit.envs._checks.base import Check, VectorCheck, is_same, reported_final
from trajkit.envs._checks.rewards import warn_of_changed_rewards
from trajkit.envs._layers import layers, name_of, unwrapped
from trajkit.envs._scores import layer_names
from trajkit.envs._unsupported import gymnax_error, known_self_reset, self_reset_error

_SUSPECT_ENDINGS = 3  # in a row, in one lane
_MOST_ENDINGS = 16


class EndingChecks(Check):
    """Looks at each lane until one of its endings shows that it does not reset itself.

    Attributes:
        n_endings: For each lane that is still looked at, its endings so far.
    """

    _PROGRESS = ("n_endings", "_starts", "_n_suspect", "_kinds_seen")

    def __init__(self, envs: Sequence[object]) -> None:
        self._envs = list(envs)
        self.n_endings = dict.fromkeys(range(len(envs)), 0)
        self._starts: Any = None  # columns: the observations that the first episodes began with
        self._n_suspect = [0] * len(envs)
        self._kinds_seen: set[tuple[str, ...]] = set()

    def begin(self, observations: Columns) -> None:
        """The lanes have been reset. Only the first time counts."""
        if self._starts is None and self.n_endings:
            self._starts = columns.snapshot(observations)

    def check(self, lane: int, before: Columns, after: Columns, info: Info) -> None:
        """Look at a lane's ending, given all lanes' observations before that step and after it."""
        if not self.n_endings[lane]:
            self._check_wrappers(self._envs[lane], columns.take(after, lane), info)
        self.compare_with_start(lane, before, after)

    def compare_with_start(self, lane: int, before: Columns, after: Columns) -> None:
        """The part of `check` that needs only the observations."""
        env, final = self._envs[lane], columns.take(after, lane)
        self.n_endings[lane] += 1
        if self.n_endings[lane] > _MOST_ENDINGS or not is_same(
            final, columns.take(self._starts, lane)
        ):
            del self.n_endings[lane]
        elif not is_same(final, columns.take(before, lane)):
            self._n_suspect[lane] += 1
            if self._n_suspect[lane] == _SUSPECT_ENDINGS:
                self.n_endings.clear()
                warnings.warn(
                    f"Each episode of {name_of(env)} so far has ended on its first observation. "
                    "If it resets itself (autoreset), its final observations are lost. "
                    "trajkit.testing.check_env can tell.",
                    stacklevel=1,
                )
        if not self.n_endings:
            self._starts = None

    def _check_wrappers(self, env: object, final: object, info: Info) -> None:
        reported = reported_final(info)
        # A wrapper that changes observations leaves the one in the info as it was.
        if reported and not any(hasattr(type(layer), "observation") for layer in layers(env)):
            _compare_finals(env, *reported, final)
        names = tuple(type(layer).__name__ for layer in layers(env))
        if names not in self._kinds_seen:
            self._kinds_seen.add(names)
            warn_of_changed_rewards(names, info)


class SubEnvs(EndingChecks, VectorCheck):
    """The single envs in a SyncVectorEnv or an AsyncVectorEnv must not reset themselves either."""

    def __init__(self, env: object) -> None:
        self._base = base = unwrapped(env)
        super().__init__(getattr(base, "envs", [base] * base.num_envs))

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        if is_on_host := not columns.has_tensors(observations):
            self.begin(observations)
        return is_on_host

    def after_step(self, tick: Tick) -> bool:
        for lane in tick.ended.tolist():
            if lane in self.n_endings:
                if tick.terminated[lane] and not self.n_endings[lane]:
                    self._refuse_known(lane)
                self.compare_with_start(lane, tick.before, tick.after)
        return bool(self.n_endings)

    def _refuse_known(self, lane: int) -> None:
        if hasattr(self._base, "envs"):
            if error := known_self_reset(self._base.envs[lane]):
                raise error
        elif "GymnaxToGymWrapper" in layer_names(self._base):
            raise gymnax_error(self._base)


def _compare_finals(env: object, key: str, reported: object, final: object) -> None:
    """Refuse an env whose info holds another observation than the one that it returned."""
    if is_same(reported, final):
        return
    theirs, ours = _arrays_in(reported), _arrays_in(final)
    if _layout(theirs) != _layout(ours):
        warnings.warn(
            f"info[{key!r}] of {name_of(env)} is unlike its observations, so they cannot be "
            "compared. If it resets itself (autoreset), its final observations are lost. "
            "trajkit.testing.check_env can tell.",
            stacklevel=1,
        )
    elif not all(_is_close(theirs[path], ours[path]) for path in ours):
        raise self_reset_error(env, f"it is only in info[{key!r}]")


def _arrays_in(observation: object) -> dict[object, np.ndarray]:
    try:
        return {path: columns.as_array(leaf) for path, leaf in columns.leaves(observation)}
    except ValueError:  # a ragged list
        return {}


def _layout(arrays: dict[object, np.ndarray]) -> dict[object, object]:
    return {path: (array.shape, array.dtype.kind in "iuf") for path, array in arrays.items()}


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    """Equal, but for the rounding of a cast to float32."""
    if first.dtype.kind == second.dtype.kind == "f":
        return np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)
    return is_same(first, second)
