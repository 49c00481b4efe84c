"""The layer that checks an adapter's envs, and takes itself off when it is done."""

import functools
import operator
from collections.abc import Callable

import numpy as np
from gymnasium.vector import AutoresetMode

from trajkit._state import State
from trajkit.data._shared import Columns, Info, InfoColumns
from trajkit.envs._adapters.autoreset import SameStepLanes
from trajkit.envs._adapters.env_list import EnvList
from trajkit.envs._adapters.protocol import NO_LANES, BatchedEnv, ResetResult, StepResult
from trajkit.envs._adapters.vector import Tick, VectorLanes
from trajkit.envs._checks.base import VectorCheck
from trajkit.envs._checks.endings import EndingChecks, VectorEndings
from trajkit.envs._checks.lives import Lives
from trajkit.envs._checks.modes import FrozenLanes, ResetMask, ResetTicks
from trajkit.envs._checks.rewards import AtariClipping, ChangedRewards
from trajkit.envs._checks.watchers import watcher_for
from trajkit.envs._kinds import is_atari, is_functional, is_mjlab, is_pool
from trajkit.envs._layers import unwrapped

# By their keys in a state, in the order in which they run. A key that is not here is ignored.
_VECTOR_CHECKS: dict[str, type[VectorCheck]] = {
    "changed_rewards": ChangedRewards,
    "atari_clipping": AtariClipping,
    "endings": VectorEndings,
    "lives": Lives,
    "frozen_lanes": FrozenLanes,
    "reset_ticks": ResetTicks,
    "reset_mask": ResetMask,
}


def unchecked_lanes(env: BatchedEnv) -> SameStepLanes | None:
    """The adapter of a same-step vector env, once no check needs to see its steps."""
    if type(env) is CheckedVector and not env._checks and isinstance(env._adapter, SameStepLanes):
        return env._adapter
    return None


class _Layer:
    """A BatchedEnv whose methods are its adapter's own, so that it adds no call to a step.

    While there are checks, a subclass gives `reset` and `finish_step` their callbacks. Its
    checks are new, unless it is given `progress`, a state's `checks`.
    """

    def __init__(self, adapter: EnvList | VectorLanes) -> None:
        self._adapter = adapter
        self.spec, self.limits = adapter.spec, adapter.limits
        self.has_reset_ticks = adapter.has_reset_ticks
        self.seed, self.restart = adapter.seed, adapter.restart
        self.has_false_records = adapter.has_false_records
        self._take_off()

    def state(self) -> State:
        return {**self._adapter.state(), "checks": self._progress()}

    def _progress(self) -> State:
        raise NotImplementedError

    def _take_off(self) -> None:
        self.start_step: Callable[[Columns, np.ndarray | None, bool], None]
        self.start_step = self._adapter.start_step
        self.reset: Callable[[np.ndarray], ResetResult] = self._adapter.reset
        self.finish_step: Callable[[], StepResult] = self._adapter.finish_step


class CheckedSingles(_Layer):
    resetting = NO_LANES

    def __init__(self, adapter: EnvList, progress: State | None = None) -> None:
        super().__init__(adapter)
        self._endings = EndingChecks([single.env for single in adapter.singles])
        self._watchers = {
            lane: watcher
            for lane, single in enumerate(adapter.singles)
            if (progress is None or lane in progress["watched"])
            and (watcher := watcher_for(single))
        }
        if progress is not None:
            self._endings.resume(progress["endings"])
            for lane, watcher in self._watchers.items():
                watcher.resume(progress["watched"][lane])
        if self._endings.n_endings or self._watchers:
            steps = [
                self._watchers.get(lane, each.step) for lane, each in enumerate(adapter.singles)
            ]
            self.reset, self.start_step = self._first_reset, self._start_step
            self.finish_step = functools.partial(adapter.finish_step, steps, self._on_ending)

    def _progress(self) -> State:
        watched = {
            lane: each.state() for lane, each in self._watchers.items() if not each.is_done()
        }
        return {"endings": self._endings.state(), "watched": watched}

    def _first_reset(self, lanes: np.ndarray) -> ResetResult:
        result = self._adapter.reset(lanes)
        if len(lanes):
            self._endings.begin(result.observations)
            self.reset = self._adapter.reset
        return result

    def _start_step(self, actions: Columns, lanes: np.ndarray | None, resets_follow: bool) -> None:
        if self._endings.last_steps:
            self._endings.follow(self._adapter.state()["observations"])
        self._adapter.start_step(actions, lanes, resets_follow)

    def _on_ending(self, lane: int, before: Columns, after: Columns, info: Info) -> None:
        if lane in self._endings.n_endings:
            self._endings.check(lane, before, after, info)
        if lane in self._watchers and self._watchers[lane].is_done():
            del self._watchers[lane]
        if not (self._endings.n_endings or self._watchers):
            self._take_off()


class CheckedVector(_Layer):
    resetting = property(operator.attrgetter("_adapter.resetting"))

    def __init__(self, adapter: VectorLanes, progress: State | None = None) -> None:
        super().__init__(adapter)
        wanted = _reasons(adapter) if progress is None else progress
        self._checks = {key: new(adapter) for key, new in _VECTOR_CHECKS.items() if key in wanted}
        if progress is not None:
            for key, check in self._checks.items():
                check.resume(progress[key])
        if self._checks:
            self.reset = functools.partial(adapter.reset, on_start=self._on_start)
            self.finish_step = functools.partial(adapter.finish_step, self._on_tick)

    def _progress(self) -> State:
        return {key: check.state() for key, check in self._checks.items()}

    def _on_start(self, observations: Columns, infos: InfoColumns) -> None:
        checks = self._checks.items()
        self._checks = {key: each for key, each in checks if each.after_reset(observations, infos)}
        if not self._checks:
            self._take_off()

    def _on_tick(self, tick: Tick) -> None:
        self._checks = {key: each for key, each in self._checks.items() if each.after_step(tick)}
        if not self._checks:
            self._take_off()


def _reasons(adapter: VectorLanes) -> list[str]:
    """The keys of the checks that this env gives a reason for."""
    base, description = unwrapped(adapter.env), adapter.description
    mode, keys = description.autoreset_mode, ["changed_rewards"]
    if description.has_sub_envs:
        return [*keys, "endings"]
    keys.append("lives")
    if is_atari(base):
        return [*keys, "atari_clipping"]
    if is_functional(base):  # it pays for its true resets
        return [*keys, "frozen_lanes"]
    if is_pool(base) or is_mjlab(base) or hasattr(base, "is_jax_env"):
        return keys
    if mode is AutoresetMode.SAME_STEP:
        return keys if adapter.allows_missing_final else [*keys, "endings"]
    own = ["frozen_lanes", "reset_ticks"] if adapter.has_reset_ticks else ["reset_mask"]
    return [*keys, "endings", *own]
