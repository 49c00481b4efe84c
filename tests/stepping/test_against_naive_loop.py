"""Every worker and adapter records what a naive loop records."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

from tests.data import naive
from tests.stepping.stories import Oracle, Story, checksum
from trajkit import StepType, TrajectoryBatch
from trajkit._loop import recorder
from trajkit.sampler import DefaultWorker, FragmentWorker, LocalSampler, VecSampler, VecWorker
from trajkit.testing import make_sampler, strategies

MODES = ["NextStep", "SameStep", "Disabled"]


def naive_episode(env, policy, number, limit):
    env.number = number - 1
    observation, first_info = env.reset()
    policy.reset()
    steps, step_type = [], None
    while step_type not in (StepType.TERMINAL, StepType.TIMEOUT):
        action, agent_info = policy.get_action(observation)
        following, reward, terminated, truncated, info = env.step(action)
        step_type = StepType.MID if steps else StepType.FIRST
        if terminated or truncated or len(steps) + 1 == limit:
            step_type = StepType.TERMINAL if terminated else StepType.TIMEOUT
        steps.append((observation, action, reward, info, agent_info, step_type, following))
        observation = following
    return first_info, steps


def naive_fields(batch, make, action_space, limit):
    """The fields that the naive loop gives for the same parts of the same episodes."""
    rows, ends = [], []
    where = batch.provenance["lane"], batch.episode_infos["number"], batch.provenance["start_step"]
    for lane, number, start, length in zip(*where, batch.lengths):
        first_info, steps = naive_episode(make(lane), Oracle(action_space), number, limit)
        blank = (*naive.zeros_like(steps[0][:2]), 0.0)
        before = [blank, blank, *steps][start : start + 2]
        last = steps[start + length - 1]
        rows += steps[start : start + length]
        final = {"memory": last[4]["memory"] + checksum(last[6])}
        frames = naive.stack([step[0] for step in before])
        ends.append((last[6], first_info, final, before[1][1], before[1][2], frames))
    observations, actions, rewards, env_infos, agent_infos, step_types, _ = zip(*rows)
    lasts, first_infos, finals, earlier_actions, earlier_rewards, frames = zip(*ends)
    return {
        "observations": naive.stack(observations),
        "last_observations": naive.stack(lasts),
        "actions": naive.stack(actions),
        "rewards": np.array(rewards),
        "env_infos": naive.stack_infos(env_infos),
        "agent_infos": naive.stack_infos(agent_infos),
        "step_types": np.array(step_types, np.int8),
        "episode_infos": naive.stack_infos(first_infos),
        "last_agent_infos": naive.stack_infos(finals),
        "history": {
            "action": naive.stack(earlier_actions),
            "reward": np.array(earlier_rewards),
            "observations": naive.stack(frames),
        },
    }


def assert_has_fields(batch, fields):
    found = {name: getattr(batch, name) for name in fields}
    assert naive.plain(found) == naive.plain(fields)
    expected = naive.leaves(fields)
    for path, column in naive.leaves(found).items():
        assert column.shape == expected[path].shape, path
        # A column of text may be wider than its longest string.
        is_text = column.dtype.kind == expected[path].dtype.kind == "U"
        assert is_text or column.dtype == expected[path].dtype, path
    batch.replace()  # validates


def assert_nothing_is_skipped(batches, may_skip_episodes):
    following, ids = {}, {}
    for batch in batches:
        lasts = batch.step_types[np.cumsum(batch.lengths) - 1]
        origins = [batch.provenance[key] for key in ("lane", "start_step", "episode_id")]
        for lane, start, episode_id, number, length, last in zip(
            *origins, batch.episode_infos["number"], batch.lengths, lasts, strict=True
        ):
            is_next = (number, start) == following.get(lane, (0, 0))
            assert is_next or (may_skip_episodes and not start)
            is_over = last >= StepType.TERMINAL
            following[lane] = (number + 1, 0) if is_over else (number, start + length)
            assert ids.setdefault(episode_id, (lane, number)) == (lane, number)
    assert len(set(ids.values())) == len(ids)


def check(make, action_space, adapter, worker, n_lanes, ticks, limit, sizes, vector=SyncVectorEnv):
    n_lanes = 1 if worker is DefaultWorker and adapter not in MODES else n_lanes
    arguments = {} if worker is DefaultWorker else {"n_envs": n_lanes}
    arguments.update({"timesteps_per_call": ticks} if worker is FragmentWorker else {})
    makers = [functools.partial(make, lane) for lane in range(2 * n_lanes)]
    envs, n_workers = [makers[:n_lanes], makers[n_lanes:]], 2
    if adapter in MODES:
        envs, n_workers = functools.partial(vector, makers[:n_lanes], autoreset_mode=adapter), 1
    with make_sampler(
        Oracle(action_space),
        envs,
        VecSampler if adapter == "merged" else LocalSampler,
        n_workers=n_workers,
        max_episode_length=limit,
        worker_class=worker,
        worker_args=arguments,
    ) as sampler:
        batches = [sampler.obtain_samples(0, size, None) for size in sizes]
    assert_naive_agrees(batches, sizes, make, action_space, adapter, worker, limit)


def assert_naive_agrees(batches, sizes, make, action_space, adapter, worker, limit):
    for batch, size in zip(batches, sizes):
        assert batch.n_steps >= size
        assert_has_fields(batch, naive_fields(batch, make, action_space, limit))
        if worker is not FragmentWorker:
            assert (batch.terminals | batch.timeouts).sum() == len(batch)
    assert len(TrajectoryBatch.concatenate(*batches)) == sum(map(len, batches))
    assert_nothing_is_skipped(batches, adapter in MODES and worker is not FragmentWorker)


@pytest.mark.parametrize("adapter", ["list", "merged", *MODES])
@given(
    spaces=st.tuples(strategies.spaces(), strategies.spaces(1)),
    longest=st.integers(1, 7),
    has_infos=st.booleans(),
    worker=st.sampled_from([FragmentWorker, VecWorker, DefaultWorker]),
    n_lanes=st.integers(1, 3),
    ticks=st.sampled_from([1, 2, 5]),
    limit=st.none() | st.integers(1, 5),
    sizes=st.lists(st.integers(1, 20), min_size=2, max_size=3),
)
def test_random_envs(adapter, spaces, longest, has_infos, worker, n_lanes, ticks, limit, sizes):
    make = functools.partial(Story, spaces, longest, has_infos)
    check(make, spaces[1], adapter, worker, n_lanes, ticks, limit, sizes)


@pytest.mark.parametrize("adapter", ["list", *MODES])
@pytest.mark.parametrize("worker", [FragmentWorker, VecWorker])
@pytest.mark.parametrize("shape", [(2,), (40, 40)])
def test_wide_rows_and_recordings_of_many_blocks(adapter, worker, shape, monkeypatch):
    monkeypatch.setattr(recorder, "_TICKS_IN_BLOCK", 3)
    spaces = gymnasium.spaces.Box(0, 255, shape, np.uint8), gymnasium.spaces.Discrete(3)
    check(functools.partial(Story, spaces, 9, True), spaces[1], adapter, worker, 3, 9, 7, [40, 9])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("worker", [FragmentWorker, VecWorker])
def test_async_vector_env(mode, worker):
    spaces = gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(3)
    make = functools.partial(Story, spaces, 6, True)
    check(make, spaces[1], mode, worker, 2, 4, 4, [20, 9], AsyncVectorEnv)
