"""The one stepping loop."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

from trajkit._loop.assembly import Origin, assemble
from trajkit._loop.devices import final_infos_of, operations_for, place_batch
from trajkit._loop.limits import apply_limits, decrement_quotas, idle_lanes_without_quota
from trajkit._loop.recording import CUT, Endings
from trajkit._loop.state import LoopState
from trajkit._loop.storing import loop_states
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import Columns, InfoColumns, check_infos, check_samples, columns, kind_of
from trajkit.envs._shared import NO_LANES, BatchedEnv, StepResult
from trajkit.policies._shared import BatchedPolicy, RaggedCalls, has_ragged_parts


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
        self._all_true = np.ones(self._n_lanes, bool)
        if state is None:
            env.restart()
            state = loop_states([self._all_lanes])[0]
        self.state = state
        self.recording = state.recording
        self._shares_recording = self.recording.n_lanes > self._n_lanes
        self._has_ragged_actions = has_ragged_parts(env.spec.action_space)
        self._use(policy)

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
        old, n_frames, deferred = self._policy, self.n_frames, self._operations.defers_final_info
        self.check_actions()
        self._use(policy)
        self.state.policy_is_new = True
        # The frames that it would look back on are not known, or the batch's final infos so far.
        defers = self._operations.defers_final_info
        if self.n_frames != n_frames or (self.n_ticks and defers != deferred):
            self.drop_open_episodes()
        elif self.state.has_open_episodes:
            carried = old.get_state()
            self._reset_policy(self._all_lanes)
            if policy.can_take_over(old, carried):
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
            self.check_actions()

    def start(self, quotas: np.ndarray | None = None) -> None:
        """Begin a batch of `quotas[i]` whole episodes in lane i; by default, of fragments."""
        if quotas is not None or self.state.quotas is not None or self.n_ticks:
            self.drop_open_episodes()
            self.state.quotas = None
        if len(self.env.resetting) and self.state.to_reset is None:  # lost since the last batch
            self.state.to_reset = NO_LANES
        if quotas is not None:
            self.state.quotas, self.recording.expected_ticks = np.array(quotas), None
            self.state.to_reset = idle_lanes_without_quota(self.state, self.state.quotas)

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
            try:
                result = self.env.finish_step()
            except Exception:
                self.check_actions()  # NaN actions may be the cause
                raise
            if self.take_results(result):
                return True
        self._operations.calls.check_actions()  # an episode of NaN actions may never end
        return False

    def run_first_episode(self, watch: Callable[[], object]) -> None:
        """After `start` with quotas: call `watch` at the start of lane 0's, and after each step."""
        state = self.state
        assert state.quotas is not None and state.to_reset is not None
        self._reset_finished_lanes(state.to_reset)
        watch()
        quota = state.quotas[0]
        while state.quotas[0] == quota:
            self.run(1)
            watch()

    def check_actions(self) -> None:
        """Raise what the policy has put off checking, so as not to wait for its device."""
        self._operations.calls.check_actions()

    def choose_actions(self, is_last: bool = True) -> None:
        """The first half of a tick: ask the policy, and let the env begin its step.

        Args:
            is_last: False promises that another tick follows this one at once.
        """
        state = self.state
        if state.to_reset is not None:
            self._reset_finished_lanes(state.to_reset)
        if self._on_device and state.tick == self.recording.first_tick:
            place_batch(self.recording, state.observations, self._policy)
            if not (self._operations_are_for_host and self.recording.device is None):
                self._choose_operations()
        operations, active = self._operations, state.active
        observations = state.observations
        if not self._operations_are_for_host:
            observations = operations.place(observations)
        if active is None:
            # The recorder copies them and the env replaces them, so the policy may overwrite them.
            self.recording.steps.add_observations(state.tick, state.recorded, observations)
        else:
            own = columns.take(observations, active)
            self.recording.steps.add_observations(state.tick, state.recorded, own)
            observations = operations.copy(observations)
        if type(observations) is not np.ndarray:
            observations = columns.map_leaves(lambda leaf: leaf, observations)  # its own dicts
        live = self._stepping_mask() if self._takes_live else None
        actions, agent_infos = state.chosen = operations.calls.get_actions(observations, live)
        if type(actions) is not np.ndarray or actions.shape != self._action_shape:
            self._check_samples(actions, agent_infos)
            actions = operations.for_env(actions)
        # A limit would add lanes to the next reset, and a quota would take some away.
        resets_follow = not is_last and state.tick + 1 < state.next_limit_tick
        self.env.start_step(actions, active, resets_follow and state.quotas is None)

    def take_results(self, result: StepResult) -> bool:
        """The second half: record the env's `finish_step`. Returns whether the quotas are met."""
        state = self.state
        assert state.chosen is not None, "choose_actions comes first"
        (actions, agent_infos), state.chosen = state.chosen, None
        steps, active = self.recording.steps, state.active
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
            copy = self._operations.copy
            self._operations.calls.observe(copy(actions), copy(result.rewards))
        state.tick += 1
        if state.tick >= state.next_limit_tick:
            apply_limits(state, self.env)
        if len(state.ended):
            state.to_reset = state.ended
            if result.without_final is not None:
                self._note_unknown_finals(result.without_final)
            return state.quotas is not None and decrement_quotas(state, state.quotas)
        if len(self.env.resetting):
            state.to_reset = state.ended
        return False

    def collect(self, origin: Origin) -> TrajectoryBatch:
        """The steps since `start`. Episodes that are still open are cut, and can go on."""
        self.cut_open_episodes()
        return self.assemble(origin)

    def cut_open_episodes(self) -> None:
        """The first half of `collect`: end each lane's trajectory here."""
        state = self.state
        self._operations.calls.check_actions()
        end_types, lanes = self._all_cut, self._stepping_mask()
        if len(state.ended):
            end_types = end_types.copy()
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
        env, operations, deferred = self.env, self._operations, None
        if operations.defers_final_info:
            deferred = functools.partial(final_infos_of, operations.calls, n_lanes=self._n_lanes)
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

    def _use(self, policy: BatchedPolicy) -> None:
        self._policy, abilities = policy, policy.abilities
        self._choose_operations()
        self.n_frames = abilities.frame_stack - 1
        self._takes_live = abilities.takes_live
        needs_hooks = not (self._on_device and abilities.is_stateless)
        self._policy_resets = abilities.resets and needs_hooks
        self._policy_observes = abilities.observes and needs_hooks
        self._policy_has_final_info = abilities.has_final_info
        self._action_shape: tuple[int, ...] | None = None  # of the last actions that were checked

    def _choose_operations(self) -> None:
        self._operations = operations_for(self._policy, self.state, self._on_device)
        self._operations_are_for_host = self.recording.device is None
        if self._has_ragged_actions:
            calls = RaggedCalls(self._operations.calls, self.env.spec.action_space)
            self._operations = self._operations._replace(calls=calls)

    def _reset_finished_lanes(self, lanes: np.ndarray) -> None:
        """Record the endings of the last tick, and start the episodes that follow them."""
        state, env = self.state, self.env
        if len(state.ended):
            self._record_endings(state.ended, state.end_types)
        result = env.reset(lanes)
        state.observations, ready = result.observations, result.ready
        state.to_reset, state.has_open_episodes = None, True
        if len(ready):
            state.episode_start_ticks[ready] = state.tick
            if result.infos:
                episodes = self.recording.episode_numbers(state.tick, state.lane_numbers[ready])
                self.recording.reset_infos.append((episodes, result.infos))
            if result.lost is not None:
                lost = self.recording.episode_numbers(state.tick, state.lane_numbers[result.lost])
                self.recording.after_gaps.append(lost)
            if self._policy_resets:
                self._reset_policy(self._all_lanes if state.policy_is_new else ready)

    def _stepping_mask(self) -> np.ndarray | None:
        """bool `[lanes]`: those that take a step in the latest tick. None if that is all."""
        resetting = self.env.resetting
        if self.state.active is None and not len(resetting):
            return None
        return self.state.stepping(resetting)

    def _record_endings(self, lanes: np.ndarray, end_types: np.ndarray | list[int]) -> None:
        state, operations = self.state, self._operations
        infos: InfoColumns = {}
        if self._policy_has_final_info and not operations.defers_final_info:
            observations = operations.copy(state.observations)
            infos = operations.calls.final_info(observations, self._mask(lanes))
            if infos:
                check_infos("final_info", columns.placeholders(infos), self._n_lanes)
                infos = columns.take(infos, lanes)
        start_ticks, last = state.episode_start_ticks, state.observations
        if type(last) is not np.ndarray:
            start_ticks, last = start_ticks[lanes], columns.take(last, lanes)
        elif lanes is self._all_lanes:
            start_ticks, last = start_ticks.copy(), last.copy()
        else:
            start_ticks, last = start_ticks[lanes], last.take(lanes, 0)
        numbers = state.lane_numbers[lanes] if self._shares_recording else lanes
        fields = state.tick, numbers, start_ticks, end_types, last, infos
        self.recording.endings.append(tuple.__new__(Endings, fields))  # twice as quick as a call

    def _note_unknown_finals(self, lanes: np.ndarray) -> None:
        start_ticks, numbers = self.state.episode_start_ticks[lanes], self.state.lane_numbers[lanes]
        self.recording.without_final.append(self.recording.episode_numbers(start_ticks, numbers))

    def _reset_policy(self, lanes: np.ndarray) -> None:
        self._policy.reset(self._mask(lanes))
        self.state.policy_is_new = False

    def _check_samples(self, actions: Columns, agent_infos: InfoColumns) -> None:
        if getattr(actions, "shape", ()) == self._action_shape:
            return
        actions, agent_infos = self._operations.for_checks((actions, agent_infos))
        space = self.env.spec.action_space
        if isinstance(actions, tuple) and kind_of(space) != "tuple":
            raise ValueError(
                f"actions must conform to action_space: {space} takes arrays, not tuples"
            )
        check_samples("actions", actions, self.env.spec, "action_space", self._n_lanes)
        check_infos("agent_infos", agent_infos, self._n_lanes)
        self._action_shape = getattr(actions, "shape", None)

    def _mask(self, lanes: np.ndarray) -> np.ndarray:
        if lanes is self._all_lanes:
            return self._all_true.copy()
        mask = np.zeros(self._n_lanes, bool)
        mask[lanes] = True
        return mask
