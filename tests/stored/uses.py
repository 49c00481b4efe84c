"""Ways to go on with an opened object, each of which returns what came of it."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tests.pickles_0_1 import parts
from trajkit import EnvSpec, TimeStep, TimeStepBatch, TrajectoryBatch
from trajkit.envs import PointEnv
from trajkit.performance import EpisodeStatistics
from trajkit.replay import ReplaySample, SequenceSample

ROWS = np.arange(6, dtype=np.float32).reshape(3, 2) / 4
_STEPS = "observations actions rewards next_observations env_infos agent_infos"
_SAMPLE = f"{_STEPS} terminals discounts weights indices"
_FIELDS = {
    EnvSpec: "observation_space action_space max_episode_length",
    TimeStep: "env_spec observation action reward next_observation env_info agent_info step_type",
    TimeStepBatch: f"env_spec {_STEPS} step_types",
    TrajectoryBatch: f"env_spec {_STEPS} step_types lengths episode_infos last_agent_infos "
    "history provenance",
    EpisodeStatistics: "discount returns discounted_returns lengths terminated successes "
    "task_names task_ids episode_ids lanes",
    SequenceSample: f"{_SAMPLE} valids loss_mask initial_state prev_actions prev_rewards",
    ReplaySample: _SAMPLE,
}


def flatten(value, path=""):
    """Pairs of a path and `[dtype, shape, values]`, in terms that JSON has."""
    for kind, names in _FIELDS.items():
        if isinstance(value, kind):
            value = {name: getattr(value, name) for name in names.split()}
    if hasattr(value, "spaces"):
        value = value.spaces
    elif hasattr(value, "contains"):
        names = ("shape", "low", "high", "n", "nvec")
        value = {name: getattr(value, name) for name in names if hasattr(value, name)}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from flatten(child, f"{path}/{key}")
    else:
        array = np.asarray(value)
        yield path, [array.dtype.name, list(array.shape), array.ravel().tolist()]


def assert_results(results, file):
    """What `flatten` gave must be what the JSON file holds."""
    expected = json.loads(file.read_text(encoding="utf-8"))
    assert expected, file
    assert list(results) == list(expected), f"{results.keys() ^ expected.keys()}, or their order"
    for path, (dtype, shape, values) in expected.items():
        found = results[path]
        assert found[:2] == [dtype, shape], f"{path} is {found[:2]}, not {[dtype, shape]}"
        if dtype.startswith("float"):  # The last bits depend on the processor.
            np.testing.assert_allclose(found[2], values, 1e-5, 1e-6, err_msg=path)
        else:
            assert found[2] == values, f"{path} is {found[2]}, not {values}"


def itself(value):
    return value


def act(policy):
    """Three lanes, of which the second starts a new episode on the way."""
    results = []
    for tick in range(3):
        actions, infos = policy.get_actions(ROWS + tick)
        results.append((actions, infos))
        if hasattr(policy, "observe"):
            policy.observe(actions, ROWS[:, 0])
        if tick == 1 and hasattr(policy, "reset"):
            policy.reset(np.array([False, True, False]))
    return results


def act_alone(policy):
    return [policy.get_action(state) for state in (1, 2)]


def act_per_agent(policy):
    return [policy.get_actions({"ann": ROWS, "bob": ROWS + tick}) for tick in range(2)]


def step_with(action):
    def step(env):
        return env.step(action), env.reset(), env.step(action), env.action_space

    return step


def step_once(env):
    return env.step(np.array([0.5, -3], np.float32)), env.action_space


def probe(env):
    action = np.ones(env.action_space.shape, env.action_space.dtype)
    return env.step(action), [env.reset() for _ in range(4)], env.observations


def apply(update):
    env = update(PointEnv(goal=(3, 4)))
    return env.reset(seed=0), env.step(np.full(2, 0.1, np.float32))


def draw(task_sampler):
    return task_sampler.n_tasks, [apply(update) for update in task_sampler.sample(3)]


def sample(sampler):
    with sampler:
        before = sampler.total_env_steps
        return before, sampler.obtain_exact_trajectories(1, None), sampler.total_env_steps


def sample_fragments(sampler):
    with sampler:
        return sampler.total_env_steps, sampler.obtain_samples(1, 6, None)


def roll(worker):
    batches = [worker.rollout(), worker.rollout()]
    worker.shutdown()
    return batches


def equip_and_roll(worker):
    worker.update_agent(parts.homeward)
    worker.update_env(parts.Walk)
    return roll(worker)


def finish_rollout(worker):
    while not worker.step_rollout():
        pass
    return worker.collect_rollout(), roll(worker)


def add_and_sample(pair):
    buffer, batch = pair
    before = len(buffer), buffer.sample(3)
    buffer.add(batch)
    return before, buffer.total_steps, buffer.sample(3), buffer.sample_sequences(2, 2)


def track(pair):
    tracker, batch = pair
    return tracker.update(batch)


def scale(pair):
    scaler, batch = pair
    scaler.update(batch)
    return scaler.count, scaler.std, scaler.scale(batch.rewards)


def meta_evaluate(evaluator):
    from dowel import tabular

    tabular.clear()
    try:
        return evaluator.evaluate(parts.Algorithm()), tabular.as_dict["MetaTest/Average/Iteration"]
    finally:
        tabular.mark_all()
        tabular.clear()


def tensors(batch):
    return [column.numpy() for column in (batch.observations, batch.env_infos["left"])]


def append(pair):
    dataset, batch = pair
    dataset.append(batch)
    return dataset.n_steps, dataset[:]


def record(output, values):
    from dowel import TabularInput

    table = TabularInput()
    for key, value in values.items():
        table.record(key, value)
    output.record(table)
    return Path("log.csv").read_text(encoding="utf-8")


def padded(batch):
    names = ("observations", "actions", "rewards", "valids", "env_infos", "advantages")
    return [getattr(batch, name) for name in names]


def flatten_rows(space):
    rows = {"box": ROWS, "pair": (np.arange(3), np.ones((3, 2), int), np.ones((3, 2), np.int8))}
    return space, space["box"].flatten_n(rows["box"]), space["pair"].flatten_n(rows["pair"])
