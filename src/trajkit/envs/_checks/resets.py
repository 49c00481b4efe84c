"""What a vector env's reset of some lanes must leave alone."""

import contextlib
from collections.abc import Callable

import gymnasium
import numpy as np
from gymnasium.vector import VectorObservationWrapper

from trajkit.data._shared import Columns, InfoColumns, columns, mask_keys, snapshot_info
from trajkit.envs._adapters.vector import Tick
from trajkit.envs._checks.base import VectorCheck, is_same, refuse
from trajkit.envs._layers import layers, name_of, unwrapped

_TRIAL_STEPS = 16


class ResetMask(VectorCheck):
    """With autoreset disabled: the other lanes."""

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        may_vary = any(isinstance(layer, VectorObservationWrapper) for layer in layers(self._env))
        return not (may_vary or columns.has_tensors(observations))

    def after_step(self, tick: Tick) -> bool:
        if not 0 < len(tick.ended) < len(tick.terminated):
            return True
        others = np.setdiff1d(np.arange(len(tick.terminated)), tick.ended)
        if not is_same(*columns.take((tick.after, tick.shown), others)):
            refuse(
                f"{name_of(self._env)} declares that autoreset is disabled, but a reset of some "
                "lanes changed the observations of the others. Have it reset only the lanes in "
                "options['reset_mask'], or declare the mode that it has.",
                self._env,
            )
        return False


class ReusedArrays(VectorCheck):
    """In a same-step AsyncVectorEnv: the last step's results, which it sends only after the reset.

    If a part of those equals the reset's, another env is made here to see whether that is chance.
    """

    def after_step(self, tick: Tick) -> bool:
        if not len(tick.ended):
            return True
        last = _leaves(*columns.take((tick.after, tick.infos), tick.ended))
        first = _leaves(columns.take(tick.shown, tick.ended), tick.reset_infos)
        is_suspect = any(is_same(last[path], first[path]) for path in last.keys() & first.keys())
        if is_suspect and _reset_overwrites(unwrapped(self._env).env_fns[tick.ended[0]]):
            raise ValueError(
                "An env of this AsyncVectorEnv reuses the arrays or dicts that it returns, so with "
                "same-step autoreset its reset overwrites the final observation or info. Make the "
                "AsyncVectorEnv with autoreset_mode='Disabled'."
            )
        return False


def _leaves(observations: Columns, infos: InfoColumns) -> dict[object, object]:
    values = {key: infos[key] for key in infos.keys() - mask_keys(infos)}
    return dict(columns.leaves((observations, values)))


def _reset_overwrites(make: Callable[[], gymnasium.Env]) -> bool:
    with contextlib.closing(make()) as env:
        env.reset(seed=0)
        env.action_space.seed(0)
        for _ in range(_TRIAL_STEPS):
            observation, _, terminated, truncated, info = env.step(env.action_space.sample())
            if terminated or truncated:
                break
        kept = _numbers(observation, info)
        env.reset()
        return not is_same(kept, _numbers(observation, info))


def _numbers(*results: object) -> object:
    """A copy of those that can be compared."""
    kinds = np.ndarray, np.generic, int, float, str, list
    return snapshot_info(
        {path: leaf for path, leaf in columns.leaves(results) if isinstance(leaf, kinds)}
    )
