"""Single envs that reset themselves, and so give a first observation in place of a final one."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from trajkit.data._shared import Info, columns, snapshot_info
from trajkit.envs._layers import layers, name_of, step_module

Step: TypeAlias = tuple[object, object, object, object, Info | None]
"""The observation, the reward, terminated, truncated and the info."""

_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_WATCHED_ENDINGS = 8
_DROP_THE_RESET = "Return the last observation from step, and leave the reset to the caller."


def self_reset_error(env: object, evidence: str, remedy: str = _DROP_THE_RESET) -> ValueError:
    return ValueError(
        f"{name_of(env)} resets itself in the same step in which an episode ends (autoreset), so "
        f"the final observation is lost: {evidence}. {remedy}"
    )


def gymnax_error(env: object) -> ValueError:
    return self_reset_error(
        env,
        "gymnax's wrappers do so, and report a timeout as terminated",
        "Give trajkit.envs.from_gymnax(env, params, n_envs) in place of the wrapper.",
    )


def known_self_reset(env: object) -> ValueError | None:
    """The error for a library's wrapper that is known to do so, in any of its layers."""
    for layer in layers(env):
        if step_module(layer).startswith("gymnax.wrappers"):
            return gymnax_error(env)
        if step_module(layer).startswith("brax.") and any(
            type(inner).__name__.endswith("AutoResetWrapper")
            for inner in layers(getattr(layer, "_env", None))
        ):
            return self_reset_error(
                env,
                "it has Brax's AutoResetWrapper",
                "Give trajkit.envs.from_brax(env, n_envs, max_episode_length) in place of the "
                "wrappers.",
            )
    return None


def watched(env: object, step: Callable[[object], Step]) -> Callable[[object], Step]:
    """`step` with a check, if the env may reset itself. Other envs pay nothing."""
    if known_self_reset(env) is not None:
        return _RefuseOwnEndings(env, step)
    if any(map(_step_mentions_reset, layers(env))):
        return _WatchResetCalls(env, step)
    return step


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


class _RefuseOwnEndings:
    """Until the env itself ends an episode its data are true, as under a shorter limit."""

    def __init__(self, env: object, step: Callable[[object], Step]) -> None:
        self._env, self._step = env, step

    def __call__(self, action: object) -> Step:
        result = self._step(action)
        has_ended = result[2] or (result[4] or {}).get("truncation")
        if has_ended and (error := known_self_reset(self._env)):
            raise error
        return result


class _WatchResetCalls:
    """Sees, in the first few episodes, whether a step ends with what a call of `reset` gave."""

    def __init__(self, env: object, step: Callable[[object], Step]) -> None:
        self._env, self._step = env, step
        self._endings_left = _WATCHED_ENDINGS
        self._previous: list[object] = []  # the last step's observation, if its episode goes on

    def __call__(self, action: object) -> Step:
        if not self._endings_left:
            return self._step(action)
        with _results_of_reset(self._env) as resets:
            result = self._step(action)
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
