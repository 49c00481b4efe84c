"""The stepping loop, for batches of one tick."""

import functools

import numpy as np
from numpy import ndarray

from trajkit._loop.assembly import Origin, checked_rewards
from trajkit._loop.loop import Loop
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import MID, FrozenDict, check_infos, columns, frozen_infos


class OneTickLoop(Loop):
    """A Loop over separate envs in this process, whose batches have one step in each lane.

    Off-policy learners ask for such a batch before every update. While no episode starts or ends,
    it is much like the one before it, and is made from that with no recorder and no assembly.
    """

    _latest: TrajectoryBatch | None = None  # if all its episodes go on
    _latest_key: tuple[object, ...] = ()  # says what may follow it

    def step(self, origin: Origin) -> TrajectoryBatch | None:
        """After `start`: `run(1)` and `collect` in one. None if they must be called instead."""
        state, recording, env, latest = self.state, self.recording, self.env, self._latest
        if latest is None or self._latest_key != (state.tick, origin.first_lane):
            return None
        if self._on_device and self._policy.device != self._policy_device:
            return None
        shown: ndarray = state.observations  # type: ignore[assignment]
        observations, policy, fields = shown.copy(), self._policy, latest.__dict__
        actions, agent_infos = policy.get_actions(shown, None)
        if type(actions) is not ndarray or actions.shape != self._action_shape:
            self._check_samples(actions, agent_infos)
        env.start_step(actions, None, False)
        result = env.finish_step()
        shown = result.observations  # type: ignore[assignment]
        if (
            result.end_types
            or state.tick + 1 >= state.next_limit_tick
            or not (type(actions) is type(shown) is ndarray)
            or actions.dtype.hasobject
            or shown.dtype.hasobject
        ):
            recording.steps.add_observations(state.tick, state.recorded, observations)
            state.chosen = actions, agent_infos
            self.take_results(result)
            return self.collect(origin)

        if self._policy_observes:
            policy.observe(actions.copy(), columns.snapshot(result.rewards))
        state.observations = shown
        state.tick = recording.first_tick = state.tick + 1
        lanes, ones, freeze = self._all_lanes, fields["lengths"], columns.freeze
        last_infos = self._policy_has_final_info and policy.final_info(
            shown.copy(), self._all_true.copy()
        )
        if last_infos:
            last_infos = columns.take(check_infos("final_info", last_infos, len(lanes)), lanes)
        if agent_infos:
            check_infos("agent_infos", agent_infos, len(lanes))
        before = fields["provenance"]
        start_steps, lane_steps = before["start_step"] + ones, recording.lane_steps
        rewards = checked_rewards(result.rewards, origin, lanes, start_steps, ones)
        env_infos = frozen_infos(result.infos)  # type: ignore[arg-type]
        totals = recording.ledger.add_tick(lanes, start_steps, self._all_cut, rewards, env_infos)
        if "episode" in env_infos and env.has_false_records():
            totals["false_record"] = ~self._all_true
        last, versions = shown.copy(), ones.copy()
        versions.fill(origin.policy_version)
        for column in (observations, last, actions, rewards, start_steps, lane_steps, versions):
            column.setflags(False)  # type: ignore[call-arg, union-attr]
        self._latest = TrajectoryBatch._of_frozen(
            {
                "env_spec": env.spec,
                "observations": observations,
                "actions": actions,
                "rewards": rewards,
                "agent_infos": freeze(agent_infos) if agent_infos else columns.EMPTY,
                "env_infos": env_infos,
                "step_types": self._all_mid,
                "last_observations": last,
                "lengths": ones,
                "episode_infos": fields["episode_infos"],
                "last_agent_infos": freeze(last_infos) if last_infos else columns.EMPTY,
                "history": FrozenDict(recording.history),
                "provenance": FrozenDict(
                    before, start_step=start_steps, policy_version=versions, lane_step=lane_steps
                ),
                **({"episode_totals": freeze(totals)} if totals else {}),
            }
        )
        self._latest_key = state.tick, origin.first_lane
        recording.history = {"action": actions, "reward": rewards}
        recording.lane_steps = lane_steps + ones
        return self._latest

    def collect(self, origin: Origin) -> TrajectoryBatch:
        self._latest, state, is_one_tick = None, self.state, self.n_ticks == 1
        batch = super().collect(origin)
        if (
            is_one_tick
            and state.to_reset is None
            and state.quotas is None
            and origin.stream is not None
            and self.recording.device is None
            and not (self.n_frames or self._has_ragged_actions)
            and type(batch.last_observations) is type(batch.actions) is ndarray
            and not batch.last_observations.dtype.hasobject
        ):
            self._latest, self._latest_key = batch, (state.tick, origin.first_lane)
            self._policy_device = self._policy.device if self._on_device else None
        return batch

    def drop_open_episodes(self) -> None:
        self._latest = None
        super().drop_open_episodes()

    @functools.cached_property
    def _all_mid(self) -> ndarray:
        return columns.freeze(np.full(self._n_lanes, MID, np.int8))
