"""Single envs that reset themselves, and so give a first observation in place of a final one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from trajkit.data._shared import snapshot_info
from trajkit.envs._adapters.single import SingleEnv, Step
from trajkit.envs._checks.base import Check, is_same
from trajkit.envs._layers import layers
from trajkit.envs._unsupported import known_self_reset, self_reset_error

_WATCHED_ENDINGS = 8


class Watcher(Check):
    """Is called in place of a SingleEnv's `step`."""

    def __init__(self, single: SingleEnv) -> None:
        self._env, self._step = single.env, single.step
        self._as_step: Callable[[Any], Any] = tuple
        if single.step == single.step_any:  # converting afterwards saves a frame above the env's
            self._step, self._as_step = single.env.step, single.as_step

    def __call__(self, action: object) -> Step:
        raise NotImplementedError

    def is_done(self) -> bool:
        return False


def watcher_for(single: SingleEnv) -> Watcher | None:
    """None unless the env may reset itself, so that other envs pay nothing."""
    if known_self_reset(single.env) is not None:
        return _RefuseOwnEndings(single)
    if any(map(_step_mentions_reset, layers(single.env))):
        return _WatchResetCalls(single)
    return None


class WatchedEnv(SingleEnv):
    """A SingleEnv with its watcher, for a caller that steps it without a batched env."""

    def __init__(self, env: object) -> None:
        super().__init__(env)
        self.step = watcher_for(self) or self.step


class _RefuseOwnEndings(Watcher):
    """Until the env itself ends an episode its data are true, as under a shorter limit."""

    def __call__(self, action: object) -> Step:
        result = self._as_step(self._step(action))
        has_ended = result[2] or (result[4] or {}).get("truncation")
        if has_ended and (error := known_self_reset(self._env)):
            raise error
        return result


class _WatchResetCalls(Watcher):
    """Sees, in the first few episodes, whether a step ends with what a call of `reset` gave."""

    _PROGRESS = ("_endings_left", "_previous")

    def __init__(self, single: SingleEnv) -> None:
        super().__init__(single)
        self._endings_left = _WATCHED_ENDINGS
        self._previous: list[object] = []  # the last step's observation, if its episode goes on

    def __call__(self, action: object) -> Step:
        if not self._endings_left:
            return self._as_step(self._step(action))
        with _results_of_reset(self._env) as resets:
            result = self._as_step(self._step(action))
        observation, _, terminated, truncated, _ = result
        if not (terminated or truncated):
            self._previous = [snapshot_info(observation)]
            if resets:  # its way to draw each observation, as in a contextual bandit
                self._endings_left = 0
            return result
        previous, self._previous = self._previous, []
        # An episode of one step, or one whose observation is constant, has lost nothing.
        if previous and not is_same(previous[0], observation):
            for given in resets:
                first = given[0] if isinstance(given, tuple) and len(given) == 2 else given
                if is_same(given, observation) or is_same(first, observation):
                    raise self_reset_error(self._env, "step calls reset, and returns its result")
        self._endings_left -= 1
        return result

    def is_done(self) -> bool:
        return not self._endings_left


def _step_mentions_reset(layer: object) -> bool:
    code = getattr(getattr(type(layer), "step", None), "__code__", None)
    return code is not None and "reset" in code.co_names


@contextlib.contextmanager
def _results_of_reset(env: object) -> Iterator[list[object]]:
    """Inside it, what any layer's `reset` returns is added to the list."""
    results: list[object] = []

    def noting(reset: Callable[..., object]) -> Callable[..., object]:
        def noting_reset(*arguments: object, **options: object) -> object:
            results.append(reset(*arguments, **options))
            return results[-1]

        return noting_reset

    changed = []
    try:
        for layer in layers(env):
            own = getattr(layer, "__dict__", None)
            if isinstance(own, dict) and "reset" not in own and hasattr(layer, "reset"):
                own["reset"] = noting(layer.reset)
                changed.append(own)
        yield results
    finally:
        for own in changed:
            own.pop("reset", None)
