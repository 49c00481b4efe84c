"""The one stepping loop."""

import contextlib
import functools

import numpy as np

from trajkit._loop.assembly import Origin, assemble
from trajkit._loop.devices import final_infos_of, place_batch
from trajkit._loop.recorder import ArrayRecorder
from trajkit._loop.recording import CUT, Endings, Recording
from trajkit._loop.state import IDLE, RESETTING, STEPPING, LoopState
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import (
    TIMEOUT,
    Columns,
    InfoColumns,
    check_infos,
    check_samples,
    columns,
    kind_of,
    tensors,
)
from trajkit.envs._shared import NO_LANES, NO_LIMIT, BatchedEnv
from trajkit.policies._shared import BatchedPolicy

ENDLESS = 1_000_000
"""The step at which a whole episode with no limit is taken to be endless."""
_MANY = 64  # lanes


class Loop:
    """Steps a policy in the lanes of an env: `start`, `run` until it is enough, and `collect`.

    A lane is reset just before its next step, not when its episode ends, so that an update between
    two batches reaches the new episode. After an exception, call `drop_open_episodes`.

    Args:
        env: The lanes.
        policy: Acts in all of them.
        state: To go on from: a new one, or that of another loop with this env and policy.
        on_device: Record tensors, if the env gives them or the policy is on a GPU.
    """

    def __init__(
        self,
        env: BatchedEnv,
        policy: BatchedPolicy,
        state: LoopState | None = None,
        on_device: bool = False,
    ) -> None:
        self.env = env
        self._on_device = on_device
        self._n_lanes = len(env.limits)
        self._all_lanes = np.arange(self._n_lanes)
        self._all_cut = np.full(self._n_lanes, CUT, np.int8)
        self._use(policy)
        if state is None:
            env.restart()
            state = LoopState.before_reset(new_recording(self._n_lanes), self._all_lanes)
        self.state = state
        self.recording = state.recording
        self._shares_recording = self.recording.n_lanes > self._n_lanes

    @property
    def n_ids(self) -> int:
        """Every episode so far has an id below this."""
        return (self.state.tick + 1) * self.recording.n_lanes

    @property
    def n_ticks(self) -> int:
        """The ticks since `start`."""
        return self.state.tick - self.recording.first_tick

    @property
    def has_steps(self) -> bool:
        """Whether `collect` would find any. A tick in which every lane resets has none."""
        if self.recording.endings or len(self.state.ended):
            return True
        stepping = self._stepping_mask()
        return self.n_ticks > 0 and (stepping is None or bool(stepping.any()))

    @property
    def is_done(self) -> bool:
        """Whether every lane has played its quota of whole episodes."""
        return self.state.active is not None and not len(self.state.active)

    def set_policy(self, policy: BatchedPolicy) -> None:
        """Go on with another policy, which takes over the state of the open episodes."""
        old, n_frames, deferred = self._policy, self.n_frames, self._defers_final_info
        old.check_actions()
        self._use(policy)
        self.state.policy_is_new = True
        # The frames that it would look back on are not known, or the batch's final infos so far.
        if self.n_frames != n_frames or (self.n_ticks and self._defers_final_info != deferred):
            self.drop_open_episodes()
        elif self.state.has_open_episodes:
            carried = old.get_state()
            self._reset_policy(self._all_lanes)
            if can_take_over(policy, old, carried):
                policy.set_state(carried)

    def drop_open_episodes(self) -> None:
        """Drop them, and the steps that were not collected. Their ids are not used again."""
        old = self.state
        self.env.restart()
        if old.has_open_episodes:
            self.recording.skip_a_step(old.lane_numbers)
        self.recording.clear(old.tick)
        self.state = LoopState.before_reset(self.recording, old.lane_numbers)
        self.state.policy_is_new = old.policy_is_new
        self.state.quotas = old.quotas
        with contextlib.suppress(ValueError):  # so that the dropped steps fail no later batch
            self._policy.check_actions()

    def start(self, quotas: np.ndarray | None = None) -> None:
        """Begin a batch of `quotas[i]` whole episodes in lane i; by default, of fragments."""
        if quotas is not None or self.state.quotas is not None or self.n_ticks:
            self.drop_open_episodes()
            self.state.quotas = None
        if len(self.env.resetting) and self.state.to_reset is None:  # lost since the last batch
            self.state.to_reset = NO_LANES
        if quotas is not None:
            self.state.quotas = np.array(quotas)
            self.state.to_reset = self._idle_lanes_without_quota(self.state.quotas)

    def finish_open_episodes(self) -> None:
        """Lower the quotas, so that each lane's present episode is its last."""
        if self.state.quotas is not None:
            self.state.quotas = np.minimum(self.state.quotas, 1)

    def run(self, n_ticks: int) -> bool:
        """Take that many ticks, or fewer if the quotas are met. Returns whether they are."""
        if self.is_done:
            return True
        for ticks_left in range(n_ticks, 0, -1):
            self.choose_actions(ticks_left == 1)
            if self.take_results():
                return True
        if self.recording.device is not None:  # an episode of NaN actions may never end
            self._policy.check_actions()
        return False

    def choose_actions(self, is_last: bool = True) -> None:
        """The first half of a tick: ask the policy, and let the env begin its step.

        Args:
            is_last: False promises that another tick follows this one at once.
        """
        state, policy = self.state, self._policy
        if state.to_reset is not None:
            self._reset_finished_lanes(state.to_reset)
        observations, active, device = state.observations, state.active, None
        if self._on_device:
            if not self.recording.steps.n_rows:
                place_batch(self.recording, observations, policy)
            if (device := self.recording.device) is not None:
                observations = columns.to_device(observations, device)
        if active is None:
            # The recorder copies them and the env replaces them, so the policy may overwrite them.
            self.recording.steps.add_observations(state.tick, state.recorded, observations)
        else:
            own = columns.take(observations, active)
            self.recording.steps.add_observations(state.tick, state.recorded, own)
            observations = self._copy(observations)
        if type(observations) is not np.ndarray:
            observations = columns.map_leaves(lambda leaf: leaf, observations)  # its own dicts
        live = self._stepping_mask() if policy.uses_live else None
        if device is None:
            actions, agent_infos = state.chosen = policy.get_actions(observations, live)
        else:
            actions, agent_infos = state.chosen = policy.get_tensor_actions(observations, live)
        if type(actions) is not np.ndarray or actions.shape != self._action_shape:
            self._check_actions(actions, agent_infos)
            if device is not None and not columns.has_tensors(state.observations):
                actions = columns.fetch(actions)  # with a numpy env, this is the tick's one wait
        # A limit would add lanes to the next reset, and a quota would take some away.
        resets_follow = not is_last and state.tick + 1 < state.next_limit_tick
        self.env.start_step(actions, active, resets_follow and state.quotas is None)

    def take_results(self) -> bool:
        """The second half: wait for the env, and record. Returns whether the quotas are met."""
        state = self.state
        assert state.chosen is not None, "choose_actions comes first"
        (actions, agent_infos), state.chosen = state.chosen, None
        try:
            result, steps, active = self.env.finish_step(), self.recording.steps, state.active
        except Exception:
            self._policy.check_actions()  # its NaN actions may be the cause
            raise
        state.observations = result.observations
        state.ended, state.end_types = result.ended, result.end_types
        if active is None:
            steps.add_results(actions, result.rewards, agent_infos, result.infos)
        else:
            steps.add_results(
                columns.take(actions, active),
                columns.take(result.rewards, active),
                columns.take(agent_infos, active),
                result.infos,
            )
        if self._policy_observes:
            self._policy.observe(self._copy(actions), self._copy(result.rewards))
        state.tick += 1
        if len(self.env.resetting):
            state.lanes[self.env.resetting] = RESETTING
            state.to_reset = state.ended
        if state.tick >= state.next_limit_tick:
            self._apply_limits()
        if len(state.ended):
            state.to_reset = state.ended
            if result.without_final is not None:
                self._note_unknown_finals(result.without_final)
            return state.quotas is not None and self._decrement_quotas(state.quotas)
        return False

    def collect(self, origin: Origin) -> TrajectoryBatch:
        """The steps since `start`. Episodes that are still open are cut, and can go on."""
        self.cut_open_episodes()
        return self.assemble(origin)

    def cut_open_episodes(self) -> None:
        """The first half of `collect`: end each lane's trajectory here."""
        state = self.state
        if self.recording.device is not None:
            self._policy.check_actions()
        end_types, lanes = self._all_cut.copy(), self._stepping_mask()
        if len(state.ended):
            end_types[state.ended] = state.end_types
        if lanes is None:
            self._record_endings(self._all_lanes, end_types)
        else:
            lanes[state.ended] = True
            if lanes.any():
                self._record_endings(lanes.nonzero()[0], end_types[lanes])
        state.ended, state.end_types = NO_LANES, []
        state.has_open_episodes = state.quotas is None

    def assemble(self, origin: Origin) -> TrajectoryBatch:
        """The second half, for all the loops that share the recording."""
        deferred = None
        if self._on_device and self._defers_final_info:
            deferred = functools.partial(final_infos_of, self._policy, n_lanes=self._n_lanes)
        env = self.env
        batch = assemble(
            self.recording,
            env.spec,
            self.n_ticks,
            self.n_frames,
            origin,
            env.has_false_records,
            deferred,
        )
        self.recording.first_tick = self.state.tick
        return batch

    @property
    def _defers_final_info(self) -> bool:
        """With many lanes an episode ends in most ticks, and asking each time doubles the cost."""
        recording = self.recording
        return self._is_stateless and (recording.device is not None or recording.n_lanes >= _MANY)

    def _use(self, policy: BatchedPolicy) -> None:
        self._policy = policy
        self.n_frames = policy.frame_stack - 1
        self._is_stateless = self._on_device and policy.is_stateless
        self._copy = columns.clone if self._on_device else columns.snapshot
        self._policy_resets = policy.has("reset") and not self._is_stateless
        self._policy_observes = policy.has("observe") and not self._is_stateless
        self._policy_has_final_info = policy.has("final_info")
        self._action_shape: tuple[int, ...] | None = None  # of the last actions that were checked

    def _reset_finished_lanes(self, lanes: np.ndarray) -> None:
        """Record the endings of the last tick, and start the episodes that follow them."""
        state, env = self.state, self.env
        if len(state.ended):
            self._record_endings(state.ended, state.end_types)
        had_resetting = len(env.resetting)
        result = env.reset(lanes)
        state.observations, ready = result.observations, result.ready
        state.to_reset, state.has_open_episodes = None, True
        if len(ready):
            state.episode_start_ticks[ready] = state.tick
            if had_resetting:
                state.lanes[ready] = STEPPING
                if state.active is not None:  # an env that replaces a process resets idle lanes too
                    state.lanes[state.quotas == 0] = IDLE
            if result.infos:
                episodes = self.recording.episode_numbers(state.tick, state.lane_numbers[ready])
                self.recording.reset_infos.append((episodes, result.infos))
            if result.lost is not None:
                lost = self.recording.episode_numbers(state.tick, state.lane_numbers[result.lost])
                self.recording.after_gaps.append(lost)
            if self._policy_resets:
                self._reset_policy(self._all_lanes if state.policy_is_new else ready)
        if len(env.resetting):
            state.lanes[env.resetting] = RESETTING

    def _stepping_mask(self) -> np.ndarray | None:
        """bool `[lanes]`: the STEPPING ones. None if that is all."""
        if self.state.active is None and not len(self.env.resetting):
            return None
        return self.state.lanes == STEPPING

    def _record_endings(self, lanes: np.ndarray, end_types: np.ndarray | list[int]) -> None:
        state = self.state
        infos: InfoColumns = {}
        if self._policy_has_final_info and not self._defers_final_info:
            infos = self._policy.final_info(self._copy(state.observations), self._mask(lanes))
            if infos:
                check_infos("final_info", columns.placeholders(infos), self._n_lanes)
                infos = columns.take(infos, lanes)
        start_ticks, last = (
            state.episode_start_ticks[lanes],
            columns.take(state.observations, lanes),
        )
        numbers = state.lane_numbers[lanes] if self._shares_recording else lanes
        self.recording.endings.append(
            Endings(state.tick, numbers, start_ticks, end_types, last, infos)
        )

    def _note_unknown_finals(self, lanes: np.ndarray) -> None:
        start_ticks, numbers = self.state.episode_start_ticks[lanes], self.state.lane_numbers[lanes]
        self.recording.without_final.append(self.recording.episode_numbers(start_ticks, numbers))

    def _reset_policy(self, lanes: np.ndarray) -> None:
        self._policy.reset(self._mask(lanes))
        self.state.policy_is_new = False

    def _apply_limits(self) -> None:
        """End the episodes that have reached their limit, and work out when the next one can."""
        state, limits = self.state, self.env.limits
        if state.quotas is not None:
            longest = max(ENDLESS, self.env.spec.max_episode_length or 0)
            limits = np.where(limits == NO_LIMIT, longest, limits)
        steps_left = state.episode_start_ticks + limits - state.tick
        going_on = state.lanes == STEPPING
        going_on[state.ended] = False
        due = np.flatnonzero(going_on & (steps_left <= 0))
        if (self.env.limits[due] == NO_LIMIT).any():
            raise ValueError(
                f"An episode has not ended after {ENDLESS:,} steps. Set a limit, as in "
                "max_episode_length=1000, or sample with FragmentWorker."
            )
        if len(due):
            going_on[due] = False
            ended = np.concatenate([state.ended, due])
            end_types = np.array([*state.end_types, *[TIMEOUT] * len(due)], np.int8)
            order = ended.argsort()
            state.ended, state.end_types = ended[order], end_types[order]
        state.next_limit_tick = state.tick + int(np.where(going_on, steps_left, limits).min())

    def _decrement_quotas(self, quotas: np.ndarray) -> bool:
        """Count the episodes that ended. Returns whether that was the last of all."""
        ended = self.state.ended
        if len(ended) == 1 and quotas[lane := ended[0]] > 1:  # the usual case, quickly
            quotas[lane] -= 1
            return False
        left = quotas[ended] = quotas[ended] - 1
        if np.count_nonzero(left) == len(left):
            return False
        self.state.to_reset = ended[left > 0]
        return not len(self._idle_lanes_without_quota(quotas))

    def _idle_lanes_without_quota(self, quotas: np.ndarray) -> np.ndarray:
        """Returns the other lanes."""
        lanes = np.flatnonzero(quotas)
        if len(lanes) < self._n_lanes:
            self.state.active, self.state.recorded = lanes, self.state.lane_numbers[lanes]
            self.state.lanes[quotas == 0] = IDLE
        return lanes

    def _check_actions(self, actions: Columns, agent_infos: InfoColumns) -> None:
        if self._on_device:
            if tensors.is_tensor(actions) and getattr(actions, "shape", ()) == self._action_shape:
                return
            actions, agent_infos = columns.placeholders((actions, agent_infos))
        space = self.env.spec.action_space
        if isinstance(actions, tuple) and kind_of(space) != "tuple":
            raise ValueError(
                f"actions must conform to action_space: {space} takes arrays, not tuples"
            )
        check_samples("actions", actions, self.env.spec, "action_space", self._n_lanes)
        check_infos("agent_infos", agent_infos, self._n_lanes)
        self._action_shape = getattr(actions, "shape", None)

    def _mask(self, lanes: np.ndarray) -> np.ndarray:
        mask = np.zeros(self._n_lanes, bool)
        mask[lanes] = True
        return mask


def new_recording(n_lanes: int) -> Recording:
    """An empty one, at tick 0."""
    return Recording(ArrayRecorder(n_lanes), n_lanes, first_tick=0)


def can_take_over(new: BatchedPolicy, old: BatchedPolicy, state: Columns | None) -> bool:
    """False where the state is plainly that of another kind of policy."""
    if state is None or type(new.policy).__qualname__ == type(old.policy).__qualname__:
        return True
    own = new.get_state()
    return own is None or columns.describe(own) == columns.describe(state)
