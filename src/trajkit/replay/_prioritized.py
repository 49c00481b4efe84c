"""PrioritizedReplayBuffer, and making a buffer of either kind from a file's contents."""

import numbers
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from trajkit._state import State
from trajkit._util.arguments import check_fraction
from trajkit._util.files import Path
from trajkit.data import EnvSpec
from trajkit.data._shared import columns
from trajkit.replay import _format
from trajkit.replay._buffer import ReplayBuffer
from trajkit.replay._hindsight import Hindsight
from trajkit.replay._pickling import picklable
from trajkit.replay._store import do_whole
from trajkit.replay._sum_tree import SumTree


class PrioritizedReplayBuffer(ReplayBuffer):
    """Samples each step with a probability P in proportion to its `priority ** alpha`.

    A new step gets the highest priority so far, which starts at 1. A step with priority 0 is never
    drawn, unless `alpha` is 0. A sample's `weights` are `P ** -beta`, divided by the largest in
    that sample. See Schaul et al., "Prioritized Experience Replay" (2016).

    Args:
        alpha: The priority exponent. 0 samples uniformly, and 1 in proportion to the priorities.
        beta: The importance-sampling exponent, from 0 (no correction) to 1. It may be a function of
            `total_steps`, such as `trajkit.policies.LinearSchedule`.

    The other arguments are those of `ReplayBuffer`.
    """

    _SAMPLING = "prioritized"
    _NOT_STORED = ("_alpha", "_beta", "_tree", "_top", "_entered")

    def __init__(
        self,
        env_spec: EnvSpec,
        capacity: int,
        *,
        n_step: int = 1,
        discount: float = 0.99,
        frame_stack: int = 1,
        env_infos: Iterable[Hashable] = (),
        agent_infos: Iterable[Hashable] = (),
        keep_prev: bool = False,
        seed: int | None = None,
        alpha: float = 0.6,
        beta: float | Callable[[int], float] = 0.4,
        device: object = None,
        directory: Path | None = None,
        hindsight: Hindsight | None = None,
    ) -> None:
        super().__init__(
            env_spec,
            capacity,
            n_step=n_step,
            discount=discount,
            frame_stack=frame_stack,
            env_infos=env_infos,
            agent_infos=agent_infos,
            keep_prev=keep_prev,
            seed=seed,
            device=device,
            directory=directory,
            hindsight=hindsight,
        )
        self._start_priorities(alpha, beta)

    @property
    def alpha(self) -> float:
        """The exponent of the priorities."""
        return self._alpha

    @property
    def beta(self) -> float:
        """The current exponent of the weights. It can be set to a number or a schedule."""
        if not callable(self._beta):
            return self._beta
        steps = self.total_steps
        return check_fraction(f"beta({steps})", self._beta(steps))

    @beta.setter
    def beta(self, beta: float | Callable[[int], float]) -> None:
        self._beta = beta if callable(beta) else check_fraction("beta", beta)

    def _start_priorities(self, alpha: float, beta: float | Callable[[int], float]) -> None:
        is_number = isinstance(alpha, numbers.Real) and not isinstance(alpha, bool)
        if not is_number or not 0 <= alpha <= sys.float_info.max:
            raise ValueError(f"alpha must be a finite number of at least 0, but got {alpha!r}")
        self._alpha = float(alpha)
        self.beta = beta
        self._tree = SumTree(self.capacity)  # of masses: priority ** alpha
        self._top = 1.0  # the greatest mass so far
        self._entered = 0  # the steps from this id on are not in the tree yet

    @property
    def _greatest_mass(self) -> float:
        """The most that every step could have without the sum overflowing."""
        return sys.float_info.max / (2 * self.capacity)

    def _enter_new_steps(self) -> None:
        """Call before using the tree. Leaving this until then keeps frequent small adds cheap."""
        store = self._store
        if self._entered < store.added:
            slots = np.arange(max(self._entered, store.oldest), store.added) % store.capacity
            self._tree.set(slots, np.full(len(slots), self._top))
            self._entered = store.added

    def _draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        self._enter_new_steps()
        tree, oldest, beta = self._tree, self._store.oldest, self.beta
        if not tree.total:
            raise ValueError(
                "Cannot sample: every step's priority is 0. Add a small number to the priorities."
            )
        ids, ratios = tree.draw(self._rng.random(count), oldest)
        ratios **= beta
        return ids, ratios

    def _prioritize(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        with np.errstate(over="ignore", under="ignore"):
            masses = priorities**self._alpha
        self._enter_new_steps()
        slots, top = self._tree.held(ids, masses, self._store.oldest, self._greatest_mass)
        if top > self._greatest_mass:
            raise ValueError(
                f"priorities must be small enough to sum, but {priorities.max()} ** alpha is not"
            )

        def change() -> None:
            self._tree.set(slots, masses)
            self._top = max(self._top, top)

        do_whole(change)

    def _options(self) -> dict[str, object]:
        return {**super()._options(), "alpha": self._alpha, "beta": self._beta}

    def _header(self) -> dict[str, object]:
        self._enter_new_steps()
        masses = np.roll(self._tree.masses[: len(self)], -self._store.oldest)
        return {**super()._header(), "priorities": {"masses": masses, "top_mass": self._top}}

    def _restore(
        self,
        env_spec: EnvSpec,
        state: dict[str, Any],
        snapshot: dict[str, Any] | None,
        others: Mapping[str, object],
    ) -> None:
        super()._restore(env_spec, state, snapshot, others)
        self._start_priorities(state["options"]["alpha"], state["options"]["beta"])
        masses, self._top = _format.read_priorities(state, len(self), self._greatest_mass)
        oldest = self._store.oldest
        for part in columns.chunks(len(masses), 0):
            ids = np.arange(oldest + part.start, oldest + part.stop)
            self._tree.set(ids % self.capacity, masses[part])
        self._entered = self._store.added

    def _to_state(self) -> State:
        state = super()._to_state()
        state["header"]["options"]["beta"] = picklable(self._beta)
        return state


def from_contents(
    env_spec: EnvSpec, state: dict[str, Any], device: object = None, directory: Path | None = None
) -> ReplayBuffer:
    """The buffer, of either kind, whose `_contents` are `state`. Its arrays are copied, not kept.

    Raises ValueError if `state` is not valid, and MemoryError if the capacity cannot fit.
    """
    is_uniform = _format.check_header(state) == ReplayBuffer._SAMPLING
    buffer = object.__new__(ReplayBuffer if is_uniform else PrioritizedReplayBuffer)
    buffer._restore(env_spec, state, None, {"device": device, "directory": directory})
    return buffer
