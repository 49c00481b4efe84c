"""The stepping loop's state, moved on by a whole block of ticks."""

import functools

import numpy as np

from trajkit._engine.tensor_rollout import tensor_roller
from trajkit._loop.assembly import Origin
from trajkit._loop.blocks import BadCell, Roller, assemble_block
from trajkit._loop.devices import place_batch
from trajkit._loop.loop import Loop
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import InfoColumns, columns
from trajkit.envs._shared import BoundVectorActions, VectorLanes, layers, unchecked_lanes
from trajkit.policies._shared import BatchedPolicy, pure_policy


class BlockLoop(Loop):
    """A Loop that can also hand a rollout to a Roller. Each way goes on where the other stops."""

    def roll(self, n_ticks: int, origin: Origin) -> TrajectoryBatch | None:
        """After `start`: `run` and `collect` in one. None if the ticks must be taken one by one."""
        state, recording = self.state, self.recording
        if state.to_reset is not None:
            self._reset_finished_lanes(state.to_reset)
        if (lanes := unchecked_lanes(self.env)) is None:
            return None
        policy = self._policy
        roller = scan_roller(lanes, policy) or tensor_roller(lanes, policy, state.observations)
        if roller is None:
            return None
        first_tick = state.tick
        state.tick += n_ticks  # so that after an error no episode's id is used again
        try:
            block, shown, reset_infos = roller(state.observations, n_ticks)
        except BadCell as bad:
            step = bad.step(first_tick - state.episode_start_ticks)
            raise ValueError(
                f"{bad.problem} in {origin.name_of(bad.lane)}, step {step} of the episode"
            ) from None
        device = columns.device_of(block.observations)
        if device != recording.device:
            place_batch(recording, block.observations, policy)
            self._choose_operations()
        latest_infos: InfoColumns = {}
        for tick, ended, infos in reset_infos:
            if tick == n_ticks - 1:
                latest_infos = infos
            else:
                episodes = recording.episode_numbers(first_tick + tick + 1, ended)
                recording.reset_infos.append((episodes, infos))
        starts, env = state.episode_start_ticks, self.env
        batch = assemble_block(
            block, recording, starts, env.spec, origin, self.n_frames, env.has_false_records
        )
        ended = np.flatnonzero(starts == state.tick)
        state.observations = lanes.go_on_from(shown, ended, latest_infos)
        state.to_reset, state.next_limit_tick = ended if len(ended) else None, 0
        return batch


def scan_roller(lanes: VectorLanes, policy: BatchedPolicy) -> Roller | None:
    """One compiled scan, if both are pure JAX functions. It skips none of the user's own code."""
    if type(policy) is not BatchedPolicy or (pure := pure_policy(policy.policy)) is None:
        return None
    *wrappers, env = layers(lanes.env)
    is_pure = hasattr(type(env), "is_jax_env") and "step" not in vars(env)
    if not is_pure or any(type(each) is not BoundVectorActions for each in wrappers):
        return None
    from trajkit._engine.scan import roll  # which imports JAX

    return functools.partial(roll, lanes, pure)
