"""Whether the observation that ends an episode is in truth the next one's first."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from trajkit._live import deep_copy
from trajkit.data._shared import Columns, Info, InfoColumns, columns, snapshot_info
from trajkit.envs._adapters.single import SingleEnv
from trajkit.envs._adapters.vector import Tick, VectorLanes
from trajkit.envs._checks.base import (
    DECLARE_SAME_STEP,
    Check,
    VectorCheck,
    is_checked,
    is_same,
    refuse,
    reported_final,
)
from trajkit.envs._checks.rewards import warn_of_changed_rewards
from trajkit.envs._kinds import is_vector_env
from trajkit.envs._layers import call_in_processes, layers, name_of, unwrapped
from trajkit.envs._scores import layer_names
from trajkit.envs._unsupported import (
    DROP_THE_RESET,
    gymnax_error,
    known_self_reset,
    self_reset_error,
)

_SUSPECT_ENDINGS = 3  # in a row, in one lane
_MOST_ENDINGS = 16
_TRIAL_RESETS = 64


class EndingChecks(Check):
    """Refuses an env whose episodes all end with a move to their first observation.

    An env is cleared, with all of its kind, by an ending elsewhere, by making the same move in the
    middle of an episode, as an agent does that turns on the spot, or by having other starts too.

    Attributes:
        n_endings: For each lane that is still looked at, its endings so far.
        last_steps: For each suspect lane, the observation before its latest ending.
    """

    _PROGRESS = ("n_endings", "last_steps", "_repeating", "_starts", "_n_suspect", "_kinds_seen")
    _remedy = DROP_THE_RESET

    def __init__(self, envs: Sequence[object], owner: object = None) -> None:
        self._envs, self._owner = list(envs), owner
        self.n_endings = dict.fromkeys(range(len(envs)), 0)
        self.last_steps: dict[int, object] = {}
        self._repeating: set[int] = set()  # the lanes that show their last step's observation
        self._starts: Any = None  # columns: the observations that the first episodes began with
        self._n_suspect = [0] * len(envs)
        self._kinds_seen: set[tuple[str, ...]] = set()

    def begin(self, observations: Columns) -> None:
        """The lanes have been reset. Only the first time counts."""
        if self._starts is None and self.n_endings:
            self._starts = columns.snapshot(observations)

    def check(self, lane: int, before: Columns, after: Columns, info: Info) -> None:
        """Look at a lane's ending, given all lanes' observations before that step and after it."""
        env = self._envs[lane]
        if not self.n_endings[lane]:
            self._compare_with_info(env, columns.take(after, lane), info)
            if (kind := _kind(env)) not in self._kinds_seen:
                self._kinds_seen.add(kind)
                warn_of_changed_rewards(kind, info)
        self._compare_with_start(lane, before, after)

    def follow(self, observations: Columns) -> None:
        """Look at what the lanes show within their episodes."""
        for lane, last in list(self.last_steps.items()):
            shown = columns.take(observations, lane)
            if lane in self._repeating and is_same(shown, columns.take(self._starts, lane)):
                self._clear(lane)
                return
            (self._repeating.add if is_same(shown, last) else self._repeating.discard)(lane)

    def _compare_with_start(self, lane: int, before: Columns, after: Columns) -> None:
        final, last = columns.take(after, lane), columns.take(before, lane)
        self.n_endings[lane] += 1
        self._repeating.discard(lane)
        is_start = is_same(final, columns.take(self._starts, lane))
        if not is_start or self.n_endings[lane] > _MOST_ENDINGS:
            self._clear(lane)
        elif not is_same(final, last):
            self._n_suspect[lane] += 1
            self.last_steps[lane] = columns.take(columns.snapshot(before), lane)
            if self._n_suspect[lane] >= _SUSPECT_ENDINGS:
                env = self._envs[lane]
                if is_checked(env, self._owner) and not _has_random_starts(env):
                    refuse(
                        f"Each episode of {name_of(env)} so far has ended on its first observation"
                        ", or the next one's. It seems that it resets itself in the same step "
                        f"(autoreset), and that its final observations are lost. {self._remedy}"
                    )
                self._clear(lane)

    def _clear(self, lane: int) -> None:
        kind = _kind(self._envs[lane])
        for other in [each for each in self.n_endings if _kind(self._envs[each]) == kind]:
            del self.n_endings[other]
            self.last_steps.pop(other, None)
        if not self.n_endings:
            self._starts = None

    def _compare_with_info(self, env: object, final: object, info: Info) -> None:
        """Refuse an env whose info holds another observation than the one that it returned."""
        # A wrapper that changes observations leaves the one in the info as it was.
        is_changed = any(hasattr(type(layer), "observation") for layer in layers(env))
        if is_changed or (found := reported_final(info)) is None or is_same(found[1], final):
            return
        key, reported = found
        theirs, ours = _arrays_in(reported), _arrays_in(final)
        error = self_reset_error(env, f"it is only in info[{key!r}]", self._remedy)
        if _layout(theirs) == _layout(ours):
            if not all(_is_close(theirs[path], ours[path]) for path in ours):
                raise error
        elif any(isinstance(leaf, np.ndarray) for _, leaf in columns.leaves(reported)):
            refuse(str(error), env, self._owner)


class VectorEndings(EndingChecks, VectorCheck):
    """The same for the lanes of a vector env, or for the single envs that it steps."""

    def __init__(self, lanes: VectorLanes) -> None:
        self._base = base = unwrapped(lanes.env)
        description = lanes.description
        envs = getattr(base, "envs", None) if description.has_sub_envs else None
        super().__init__(envs or [base] * description.n_lanes, lanes.env)
        self._mode = description.autoreset_mode
        self._is_native = not description.has_sub_envs
        if self._is_native:
            self._remedy = DECLARE_SAME_STEP

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        if is_on_host := not columns.has_tensors(observations):
            self.begin(observations)
            self._repeating.clear()
        return is_on_host

    def after_step(self, tick: Tick) -> bool:
        ended = tick.ended.tolist()
        self._repeating.difference_update(ended)
        self.follow(tick.after)
        for lane in ended:
            if lane in self.n_endings:
                self._check_lane(lane, tick)
        return bool(self.n_endings)

    def _check_lane(self, lane: int, tick: Tick) -> None:
        if not self.n_endings[lane]:
            if tick.terminated[lane] and not self._is_native:
                self._refuse_known(lane)
            if self._owner is self._base and (self._is_native or hasattr(self._base, "envs")):
                final, info = columns.take((tick.after, tick.infos), lane)
                self._compare_with_info(self._envs[lane], final, info)
        if self._is_native and self._mode is AutoresetMode.SAME_STEP:
            self._starts = columns.put(self._starts, [lane], columns.take(tick.shown, [lane]))
        self._compare_with_start(lane, tick.before, tick.after)
        if self._is_native and self._mode is AutoresetMode.NEXT_STEP:
            self._repeating.add(lane)  # so that a true reset clears it

    def _refuse_known(self, lane: int) -> None:
        if hasattr(self._base, "envs"):
            if error := known_self_reset(self._base.envs[lane]):
                raise error
        elif "GymnaxToGymWrapper" in layer_names(self._base):
            raise gymnax_error(self._base)


def _has_random_starts(env: object) -> bool:
    """Whether a copy of it does. Ending on the first one was then chance, or a constant's doing."""
    if isinstance(env, AsyncVectorEnv):
        return any(call_in_processes(env, _has_random_starts, [()] * env.num_envs))
    if is_vector_env(env):
        return False
    try:
        copy = SingleEnv(deep_copy(env))
    except Exception:
        return False
    first = snapshot_info(copy.reset()[0])
    return not all(is_same(first, copy.reset()[0]) for _ in range(_TRIAL_RESETS))


def _kind(env: object) -> tuple[str, ...]:
    return tuple(type(layer).__name__ for layer in layers(env))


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
