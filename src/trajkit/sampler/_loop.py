"""The one stepping loop."""

from typing import Any

import numpy as np

from trajkit.data import TrajectoryBatch
from trajkit.data._shared import Columns, check_infos, check_samples, columns, kind_of
from trajkit.envs._shared import NO_LANES, NO_LIMIT, BatchedEnv
from trajkit.policies._shared import BatchedPolicy
from trajkit.sampler._ledger import CUT, Ledger, Origin
from trajkit.sampler._tape import Tape

RUNAWAY = 1_000_000
"""The step at which a whole episode with no limit is taken to be endless."""


class Loop:
    """Steps a policy in the lanes of an env: `start`, `run` until it is enough, and `collect`.

    A lane is reset just before its next step, not when its episode ends, so that an update between
    two batches reaches the new episode. After an exception, call `abandon`.
    """

    def __init__(self, env: BatchedEnv, policy: BatchedPolicy) -> None:
        self.env = env
        self._n_lanes = len(env.limits)
        self._all = np.arange(self._n_lanes)
        self._everyone = np.ones(self._n_lanes, bool)
        self._all_cut = np.full(self._n_lanes, CUT, np.int8)
        self._spares: list[bytearray] = []
        self._is_plain = False  # whether the observations are one array of numbers
        self._tick = 0
        self._births = np.zeros(self._n_lanes, np.int64)
        self._quotas: np.ndarray | None = None
        self._use(policy)
        self.abandon()

    @property
    def n_ids(self) -> int:
        """Every episode so far has an id below this."""
        return (self._tick + 1) * self._n_lanes

    @property
    def n_ticks(self) -> int:
        """The ticks since `start`."""
        return self._tape.n_ticks

    @property
    def n_steps(self) -> int:
        """About how many steps there are since `start`: reset ticks count too."""
        return self._tape.n_rows

    def set_policy(self, policy: BatchedPolicy) -> None:
        """Go on with another policy, which takes over the state of the open episodes."""
        old, n_frames = self._policy, self._n_frames
        self._use(policy)
        if self._n_frames != n_frames:  # the frames that it would look back on are not known
            self.abandon()
        elif self._is_under_way:
            state = old.get_state()
            self._reset_policy(self._all)
            if _takes_over(policy, old, state):
                policy.set_state(state)

    def _use(self, policy: BatchedPolicy) -> None:
        self._policy = policy
        self._n_frames = policy.frame_stack - 1
        self._policy_is_new = True
        self._resets, self._observes, self._has_final_info = map(
            policy.has, ("reset", "observe", "final_info")
        )
        self._action_shape: tuple[int, ...] | None = None

    def abandon(self) -> None:
        """Drop the tape and the open episodes. Their ids are not used again."""
        self.env.restart()
        self._is_under_way = False
        self._ledger = Ledger(self.env.spec, self._n_lanes)
        self._tape = Tape(self._n_lanes, self._spares)
        self._observations: Columns = None
        self._ended, self._terminals = NO_LANES, NO_LANES  # at the last tick; not in the ledger
        self._waiting = self._all  # for a reset
        self._active: np.ndarray | None = None  # the lanes with work to do; None for all
        self._stepped: np.ndarray | None = None  # the same, as of the last turnover
        self._has_turnover = True
        self._next_limit = 0

    def start(self, quotas: np.ndarray | None = None) -> None:
        """Begin a batch of `quotas[i]` whole episodes in lane i; by default, of fragments."""
        if quotas is not None or self._quotas is not None or self._tape.n_ticks:
            self.abandon()
        self._quotas = None if quotas is None else np.array(quotas)
        if quotas is not None:
            self._waiting = self._narrow()

    def run(self, n_ticks: int) -> bool:
        """Take that many ticks, or fewer if the quotas are met. Returns whether they are."""
        env, policy, quotas, record = self.env, self._policy, self._quotas, self._tape.add
        if self._active is not None and not len(self._active):
            return True
        for _ in range(n_ticks):
            if self._has_turnover:
                self._turn_over()
            observations = self._observations
            live = self._live() if policy.uses_live else None
            shown = observations.copy() if self._is_plain else columns.snapshot(observations)
            actions, agent_infos = policy.get_actions(shown, live)
            if type(actions) is not np.ndarray or actions.shape != self._action_shape:
                self._check(actions, agent_infos)
            self._observations, rewards, self._ended, self._terminals, env_infos = env.step(
                actions, self._stepped
            )
            record(observations, actions, rewards, agent_infos, env_infos)
            if self._observes:
                policy.observe(columns.snapshot(actions), rewards.copy())
            self._tick += 1
            if self._tick >= self._next_limit:
                self._apply_limits()
            self._waiting = self._ended
            if len(self._ended):
                self._has_turnover = True
                if quotas is not None and self._count_off(quotas):
                    return True
        return False

    @property
    def has_steps(self) -> bool:
        """Whether `collect` would find any. A tick in which every lane resets has none."""
        n_ticks = self._tape.n_ticks
        return n_ticks > 1 or (n_ticks == 1 and len(self.env.resetting) < self._n_lanes)

    def collect(self, origin: Origin) -> TrajectoryBatch:
        """The steps since `start`. Episodes that are still open are cut, and can go on."""
        outcomes = self._all_cut.copy()
        if len(self._ended):
            outcomes[self._ended] = self._terminals
            self._ended = NO_LANES
        if (live := self._live()) is None:
            self._end(self._all, outcomes)
        elif len(lanes := live.nonzero()[0]):
            self._end(lanes, outcomes[lanes])
        tape, self._tape = self._tape, Tape(self._n_lanes, self._spares)
        batch = self._ledger.assemble(tape, self._tick - tape.n_ticks, self._n_frames, origin)
        self._is_under_way = self._quotas is None
        return batch

    def _turn_over(self) -> None:
        """Record the endings of the last tick, and start the episodes that follow them."""
        if len(self._ended):
            self._end(self._ended, self._terminals)
        self._observations, ready, infos = self.env.reset(self._waiting)
        self._has_turnover = len(self.env.resetting) > 0
        self._stepped = self._active
        self._is_under_way = True
        if len(ready):
            self._births[ready] = self._tick
            if infos:
                self._ledger.begin(self._tick, ready, infos)
            if self._resets:
                self._reset_policy(self._all if self._policy_is_new else ready)

    def _live(self) -> np.ndarray | None:
        """bool `[lanes]`: those for which this tick, or the last, is a real step. None for all."""
        resetting = self.env.resetting
        if self._stepped is None and not len(resetting):
            return None
        live = self._everyone.copy() if self._stepped is None else self._mask(self._stepped)
        live[resetting] = False
        return live

    def _end(self, lanes: np.ndarray, outcomes: Any) -> None:
        infos = None
        if self._has_final_info:
            infos = self._policy.final_info(columns.snapshot(self._observations), self._mask(lanes))
            infos = columns.take(check_infos("final_info", infos, self._n_lanes), lanes)
        observations = columns.take(self._observations, lanes)
        ending = self._tick, lanes, self._births[lanes], outcomes, observations, infos
        self._ledger.endings.append(ending)

    def _reset_policy(self, lanes: np.ndarray) -> None:
        self._policy.reset(self._mask(lanes))
        self._policy_is_new = False

    def _apply_limits(self) -> None:
        """End the episodes that have reached their limit, and work out when the next one can."""
        limits = self.env.limits
        if self._quotas is not None:
            patience = max(RUNAWAY, self.env.spec.max_episode_length or 0)
            limits = np.where(limits == NO_LIMIT, patience, limits)
        left = self._births + limits - self._tick
        live = self._live()
        going_on = self._everyone.copy() if live is None else live
        going_on[self._ended] = False
        due = np.flatnonzero(going_on & (left <= 0))
        if (self.env.limits[due] == NO_LIMIT).any():
            raise ValueError(
                f"An episode has not ended after {RUNAWAY:,} steps. Set a limit, as in "
                "max_episode_length=1000, or sample with FragmentWorker."
            )
        if len(due):
            going_on[due] = False
            self._terminals = np.concatenate([self._terminals, np.zeros(len(due))]).astype(bool)
            self._ended = np.concatenate([self._ended, due])
            order = self._ended.argsort()
            self._ended, self._terminals = self._ended[order], self._terminals[order]
        self._next_limit = self._tick + int(np.where(going_on, left, limits).min())

    def _count_off(self, quotas: np.ndarray) -> bool:
        """Count the episodes that ended. Returns whether that was the last of all."""
        if len(self._ended) == 1 and quotas[lane := self._ended[0]] > 1:  # the usual case, quickly
            quotas[lane] -= 1
            return False
        left = quotas[self._ended] = quotas[self._ended] - 1
        if np.count_nonzero(left) == len(left):
            return False
        self._waiting = self._ended[left > 0]
        return not len(self._narrow())

    def _narrow(self) -> np.ndarray:
        """Go on with the lanes that still owe episodes, and return them."""
        lanes = np.flatnonzero(self._quotas)  # type: ignore[arg-type]
        if len(lanes) < self._n_lanes:
            self._active = lanes
            self._tape.keep_only(lanes)
        return lanes

    def _check(self, actions: Columns, agent_infos: dict[Any, Any]) -> None:
        space = self.env.spec.action_space
        if isinstance(actions, tuple) and kind_of(space) != "tuple":
            raise ValueError(
                f"actions must conform to action_space: {space} takes arrays, not tuples"
            )
        check_samples("actions", actions, self.env.spec, "action_space", self._n_lanes)
        check_infos("agent_infos", agent_infos, self._n_lanes)
        seen = self._observations
        self._is_plain = type(seen) is np.ndarray and not seen.dtype.hasobject
        self._action_shape = getattr(actions, "shape", None)

    def _mask(self, lanes: np.ndarray) -> np.ndarray:
        mask = np.zeros(self._n_lanes, bool)
        mask[lanes] = True
        return mask


def _takes_over(new: BatchedPolicy, old: BatchedPolicy, state: Columns | None) -> bool:
    """False where the state is plainly that of another kind of policy."""
    if state is None or type(new.policy).__qualname__ == type(old.policy).__qualname__:
        return True
    own = new.get_state()
    return own is None or columns.describe(own) == columns.describe(state)
