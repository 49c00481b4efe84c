"""garage's helpers, which use the env and the policy themselves: no copies, and no seeding."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from trajkit._engine.local_lanes import note_outside_use
from trajkit._loop.assembly import Origin
from trajkit._loop.limits import ENDLESS
from trajkit._loop.loop import Loop
from trajkit._util.arguments import check_count, check_limit
from trajkit.data import TrajectoryBatch
from trajkit.envs._shared import (
    SingleEnv,
    batch_singles,
    close,
    construct,
    is_constructor,
    is_vector_env,
)
from trajkit.evaluation._deterministic import executing
from trajkit.policies._shared import Policy, batched

_SECONDS_A_FRAME = 0.05


def rollout(
    env: object,
    agent: Policy,
    *,
    max_episode_length: float | None = None,
    animated: bool = False,
    speedup: float = 1,
    deterministic: bool = False,
) -> dict[str, Any]:
    """Play one episode, and return a dict of `[T, ...]` columns. Nothing is copied or seeded.

    They are those of `TrajectoryBatch.to_trajectory_list`, and `dones`, True if TERMINAL.

    Args:
        env: An env, a constructor or a Gymnasium id.
        agent: Any policy.
        max_episode_length: The episode times out at this or the env's own limit.
        animated: Call `env.render()` after each step, at 20 frames a second.
        speedup: Multiplies that rate.
        deterministic: As for `evaluate`.
    """
    if not speedup > 0:
        raise ValueError(f"speedup must be above 0, but got {speedup!r}")
    with _started(env, agent, deterministic, max_episode_length, 1) as (played, loop):
        is_done = False
        while not is_done:
            is_done = loop.run(1)
            if animated:
                played.render()
                time.sleep(_SECONDS_A_FRAME / speedup)
        batch = loop.collect(Origin())
    steps = batch.replace(episode_infos={}, last_agent_infos={}, history=None, episode_totals={})
    return {**steps.to_trajectory_list()[0], "dones": batch.terminals}


def obtain_evaluation_samples(
    policy: Policy, env: object, max_episode_length: int | None = 1000, num_trajs: int = 100
) -> TrajectoryBatch:
    """Play `num_trajs` deterministic episodes, one after another. Nothing is copied or seeded.

    `evaluate` does the same on seeded copies, and can use several processes.
    """
    count = check_count("num_trajs", num_trajs)
    with _started(env, policy, True, max_episode_length, count) as (_, loop):
        while not loop.run(ENDLESS):
            pass
        return loop.collect(Origin())


@contextlib.contextmanager
def _started(
    env: object, policy: Policy, deterministic: bool, limit: float | None, n_episodes: int
) -> Iterator[tuple[Any, Loop]]:
    with contextlib.ExitStack() as stack:
        if is_constructor(env):
            env = construct(env)
            stack.callback(close, env)
        if is_vector_env(env) or hasattr(env, "possible_agents"):
            given = "a VectorEnv" if is_vector_env(env) else "a game"
            raise ValueError(
                f"This needs single envs with one agent, but got {given}. Use trajkit.evaluate."
            )
        note_outside_use(env)
        lanes = batch_singles([SingleEnv(env)], check_limit(limit))
        loop = Loop(lanes, batched(executing(policy, deterministic)))
        loop.start(np.array([n_episodes]))
        yield env, loop
