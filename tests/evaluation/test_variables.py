"""Evaluating leaves what a policy's code writes outside the policy as it was."""

import collections
import copy
import random

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Tuple

from trajkit import evaluate
from trajkit.envs import PointEnv
from trajkit.evaluation import MetaEvaluator
from trajkit.sampler import SetTaskSampler

steps_done = 0


def zeros(observations):
    return np.zeros((len(observations), 2), np.float32)


def select_action(observations):
    global steps_done
    steps_done += len(observations)
    return zeros(observations) + steps_done / 100


class Agent:
    total = 0

    def get_actions(self, observations):
        Agent.total += 1
        return select_action(observations) * (Agent.total > 0), {}


def play(policy, **options):
    return evaluate(policy, PointEnv, 2, seed=0, max_episode_length=3, **options)


@pytest.mark.parametrize("n_workers", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("policy", [select_action, Agent()])
def test_a_global_counter_counts_only_within_an_evaluation(policy, n_workers):
    for _ in range(2):
        first = play(policy, n_workers=n_workers)[0]
        assert np.allclose(first.actions[:, 0], [0.01, 0.02, 0.03])
        assert steps_done == Agent.total == 0


class Noise:
    def __init__(self):
        self.last, self.rng = np.zeros(2), np.random.default_rng(0)

    def __call__(self):
        if not hasattr(self, "scale"):
            self.scale = 0.1
        self.last += self.scale * self.rng.normal(size=2)
        return self.last


def test_closures_and_the_objects_that_they_lead_to_are_left_alone():
    count, noise, rng, norm = 0, Noise(), random.Random(0), torch.nn.BatchNorm1d(1)
    visits, recent, totals = collections.Counter(a=1), collections.deque([1], 2), {"n": [0]}

    def act(observations, calls=[0]):  # noqa: B006
        nonlocal count
        count, calls[0], act.calls = count + 1, calls[0] + 1, act.calls + 1
        visits["a"] += 1
        totals["n"][0] += 1
        recent.append(rng.random())
        norm(torch.tensor([[1.0], [2.0]]))
        bonus = count + act.calls + visits["a"] + totals["n"][0] + sum(recent)
        return zeros(observations) + noise() / bonus

    def state():
        held = vars(noise) | {"last": noise.last.tolist(), "rng": noise.rng.bit_generator.state}
        kept = visits, recent, totals, act.__defaults__, act.calls, rng.getstate()
        return copy.deepcopy((count, held, norm.running_mean.item(), *kept))

    act.calls = 0
    before = state()
    play(act)
    assert state() == before


def test_what_acting_only_records_can_be_read_afterwards():
    seen, by_name, count, last = [], {}, 0, None

    def act(observations):
        nonlocal count, last
        if len(seen) < 100:
            seen.append(observations.copy())
        if "sizes" not in by_name:
            by_name["sizes"] = []
        by_name["sizes"].append(len(observations))
        count += 1
        act.calls += 1
        last = seen_now = observations.copy()
        return select_action(seen_now)

    act.calls = 0
    batch = play(act)
    assert np.array_equal(np.concatenate(seen), batch.observations) and (last == seen[-1]).all()
    assert count == act.calls == sum(by_name["sizes"]) == 6 and steps_done == 0


def test_a_plan_that_acting_takes_from_is_put_back():
    plan = [np.full((1, 2), step / 100, np.float32) for step in range(6)]
    assert play(lambda _: plan.pop()).n_steps == len(plan) == 6


def test_a_generator_with_no_state_is_no_obstacle():
    rng = random.SystemRandom()
    assert play(lambda seen: zeros(seen) + rng.random() / 10).n_steps == 6


def test_they_are_put_back_after_an_error():
    def failing(observations):
        select_action(observations)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        play(failing)
    assert steps_done == 0


def test_what_others_write_in_the_meantime_stays():
    weights = np.zeros(2)

    class Teaching(PointEnv):
        def step(self, action):
            weights[0] += 1
            return super().step(action)

    evaluate(lambda seen: zeros(seen) + weights, Teaching, 1, seed=0, max_episode_length=3)
    assert weights[0] == 3


def test_a_meta_evaluation_leaves_them_too():
    class Algorithm:
        def get_exploration_policy(self):
            return select_action

        def adapt_policy(self, policy, batch):
            return Agent()

    tasks = SetTaskSampler(PointEnv)
    evaluator = MetaEvaluator(test_task_sampler=tasks, max_episode_length=3, n_test_tasks=1, seed=0)
    assert evaluator.evaluate(Algorithm()).n_steps == 3
    assert steps_done == Agent.total == 0


def test_state_that_is_unpacked_with_the_action_is_put_back():
    state = 0

    def recur(old):
        return old + 1, old / 100

    def act(observations):
        nonlocal state
        state, action = recur(state)
        return zeros(observations) + action

    assert play(act) == play(act) and state == 0


@pytest.mark.parametrize("space_seed", [None, 1])
def test_so_is_the_generator_of_a_space_that_it_samples(space_seed):
    space = Tuple([Box(-1, 1, (2,))])
    if space_seed is not None:
        space.seed(space_seed)
    twin = copy.deepcopy(space)

    def act(observations):
        return space.sample()[0][None]

    assert play(act) == play(act)
    assert space_seed is None or (space.sample()[0] == twin.sample()[0]).all()
