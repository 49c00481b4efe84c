"""A lane's seed reaches every generator that its env holds, and none that the program holds."""

import functools
import gc
import random
import types

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from tests.sampler.multi_agent.games import Scripted, ones
from trajkit import Collector, evaluate, load_checkpoint, save_checkpoint
from trajkit.sampler import (
    CentralSampler,
    DefaultWorker,
    LocalSampler,
    MultiprocessingSampler,
    SetTaskUpdate,
)


def torch_draw(seed):
    import torch

    return functools.partial(torch.rand, (), generator=torch.Generator().manual_seed(seed or 0))


def seed_torch(seed):
    import torch

    torch.seed() if seed is None else torch.manual_seed(seed)


def draw_torch():
    import torch

    return torch.rand(())


def in_a_cycle(seed):
    model = types.SimpleNamespace(rng=np.random.default_rng(seed))
    model.agents = [types.SimpleNamespace(model=model)]
    return functools.partial(lambda agent: agent.model.rng.random(), model.agents[0])


DRAWS = {
    "Generator": lambda seed: np.random.default_rng(seed).random,
    "RandomState": lambda seed: np.random.RandomState(seed).randn,
    "Random": lambda seed: functools.partial(random.Random.random, random.Random(seed)),
    "space": lambda seed: Box(0, 1, (), np.float64, seed=seed).sample,
    "cycle": in_a_cycle,
    "torch": torch_draw,
}


class Lottery(gymnasium.Env):
    """Each episode is one step that pays `draw()`. It makes no use of the seed of reset."""

    observation_space = action_space = Discrete(2)

    def __init__(self, kind="Generator", seed=None):
        self.draw = DRAWS[kind](seed) if isinstance(kind, str) else kind

    def set_task(self, task):
        pass

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(self.draw()), True, False, {}


def collected(env, seed=0, **options):
    with Collector(env, ones, steps=8, seed=seed, **options) as collector:
        return collector.collect().rewards.tolist()


def evaluated(env, seed=0, **options):
    return evaluate(ones, env, 8, seed=seed, **options).rewards.tolist()


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind == "torch")) for kind in DRAWS]
)
@pytest.mark.parametrize("own_seed", [None, 42])
@pytest.mark.parametrize("as_instance", [True, False])
def test_lanes_and_episodes_differ_reproducibly(kind, own_seed, as_instance):
    def env():
        make = functools.partial(Lottery, kind, own_seed)
        return gymnasium.Wrapper(make()) if as_instance else make

    for play in collected, functools.partial(evaluated, n_envs=8):
        assert play(env()) == play(env())
        assert len({*play(env()), *play(env(), seed=1)}) == 16


@pytest.mark.parametrize("env", [Lottery(), functools.partial(Lottery, seed=42)])
def test_an_evaluation_s_episodes_do_not_depend_on_its_lanes(env):
    expected = evaluated(env)
    assert len(set(expected)) == 8
    assert evaluated(env, n_envs=3) == expected
    assert evaluated(env, n_workers=2, sampler_class=LocalSampler) == expected


@pytest.mark.slow
@pytest.mark.parametrize("env", [Lottery(), functools.partial(Lottery, seed=42)])
def test_workers_in_processes_agree_with_those_here(env):
    options = {"n_workers": 2, "n_envs": 2}
    local = collected(env, sampler_class=LocalSampler, **options)
    assert len(set(local)) == 8
    assert collected(env, sampler_class=MultiprocessingSampler, **options) == local
    assert collected(env, sampler_class=CentralSampler, **options) == collected(env, n_envs=2)
    assert evaluated(env, sampler_class=CentralSampler, **options) == evaluated(env)


def test_the_envs_inside_a_vector_env_differ():
    def make():
        return SyncVectorEnv([functools.partial(Lottery, seed=42)] * 4, autoreset_mode="SameStep")

    options = {"n_workers": 2, "sampler_class": LocalSampler}
    for play in collected, evaluated:
        assert len(set(play(make, **options))) == 8


@pytest.mark.parametrize(
    "kind", ["Generator", lambda: np.random.random(), lambda: random.random()], ids=list("gnr")
)
def test_and_so_do_those_in_forked_processes(kind):
    def make():
        lanes = [functools.partial(Lottery, kind, 42)] * 2
        return AsyncVectorEnv(lanes, autoreset_mode="SameStep")

    first = collected(make)
    assert first == collected(make) and len({*first, *evaluated(make)}) == 16


def test_garbage_does_not_make_a_generator_the_program_s():
    def make():
        env = Lottery(seed=42)
        garbage = [env.draw]
        garbage.append(garbage)
        return env

    gc.disable()
    try:
        assert collected(make) == collected(functools.partial(Lottery, seed=42))
    finally:
        gc.enable()


IN_MODULE = np.random.default_rng(0)


class Borrowing(Lottery):
    """Also draws from a generator in its class, and from one in its module."""

    in_class = np.random.default_rng(0)

    def step(self, action):
        draws = self.in_class.random(), IN_MODULE.random(), self.draw()
        return 0, 0.0, True, False, {"draws": np.array(draws)}


@pytest.mark.slow
@pytest.mark.parametrize("sampler_class", [MultiprocessingSampler, CentralSampler])
def test_processes_do_not_all_draw_from_copies_of_the_program_s_generators(sampler_class):
    make = functools.partial(Borrowing, np.random.default_rng(0).random)
    options = {"n_workers": 2, "n_envs": 2, "sampler_class": sampler_class}
    with Collector(make, ones, steps=8, seed=0, **options) as collector:
        assert len(np.unique(collector.collect().env_infos["draws"])) == 24


@pytest.mark.slow
@pytest.mark.parametrize("sampler_class", [MultiprocessingSampler, CentralSampler])
def test_nor_do_the_script_s_functions_that_an_env_holds_or_is_given(sampler_class):
    script = {"__name__": "__main__", "rng": np.random.default_rng(0)}
    make = functools.partial(Lottery, eval("lambda: rng.random()", script))
    options = {"n_workers": 2, "n_envs": 2, "sampler_class": sampler_class}
    with Collector(make, ones, steps=8, seed=0, **options) as collector:
        rewards = list(collector.collect().rewards)
        for _ in range(2):
            collector.set_attr("draw", eval("lambda: rng.random()", script))
            rewards += list(collector.collect().rewards)
    assert len(set(rewards)) == 24


class Raffle(Scripted):
    def __init__(self):
        super().__init__(ann="aT")
        self.rng = np.random.default_rng()

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, {"ann": self.rng.random()}, *rest


def test_copies_of_a_game_differ():
    first, second = (evaluate(ones, Raffle(), 4, seed=0, n_envs=4)["ann"] for _ in range(2))
    assert len(set(first.rewards)) == 4 and first == second


def test_np_random_is_seeded_even_if_reset_does_not():
    class Forgetful(Lottery):
        def step(self, action):
            return 0, self.np_random.random(), True, False, {}

    assert collected(Forgetful) == collected(Forgetful)


@pytest.mark.parametrize("own_seed", [None, 42])
@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        (np.random.seed, np.random.randn),
        (random.seed, random.random),
        pytest.param(seed_torch, draw_torch, marks=pytest.mark.slow),
    ],
)
def test_a_constructor_cannot_give_all_workers_one_global_stream(seed, draw, own_seed):
    def make():
        seed(own_seed)
        draw()
        return Lottery(lambda: draw())

    draw()
    options = {"n_workers": 2, "sampler_class": LocalSampler}
    assert len(set(collected(make, **options))) == 8
    assert collected(make, **options) == collected(make, **options)


@pytest.mark.parametrize("draw", [np.random.random, random.random])
def test_one_that_only_draws_leaves_the_stream_to_go_on(draw):
    def make():
        [draw() for _ in range(1000)]
        return Lottery(lambda: draw())

    late = Lottery(lambda: draw())
    with Collector(late, ones, steps=1016, n_envs=1, seed=0) as collector:
        assert set(collected(make, n_envs=1)) < set(collector.collect().rewards[1000:])


def test_the_program_s_generators_keep_their_streams():
    expected = np.random.default_rng(5).random(9).tolist()
    env = Lottery(seed=5)
    collected(env)
    assert env.draw() == expected[0]

    shared = types.SimpleNamespace(rng=np.random.default_rng(5))
    draw = functools.partial(lambda holder: holder.rng.random(), shared)
    assert evaluated(lambda: Lottery(draw)) == expected[:8]
    assert shared.rng.random() == expected[8]


def test_an_env_that_holds_a_global_generator_leaves_it_unseeded():
    env = Lottery()
    env.rng = np.random.get_state.__self__
    np.random.seed(0)
    DefaultWorker(seed=0, max_episode_length=None, worker_number=0).update_env(env)
    assert np.random.random() == np.random.RandomState(0).random()


def test_a_constructor_that_takes_the_lane_s_seed_keeps_its_generators():
    seeds = []

    def make(seed):
        seeds.append(seed)
        return Lottery(seed=seed)

    assert collected(make) == [np.random.default_rng(seed).random() for seed in seeds]


def test_lanes_differ_after_a_task_has_seeded_them_alike():
    class Tasked(Lottery):
        def set_task(self, task):
            self.draw = np.random.default_rng(task).random

    with Collector(SetTaskUpdate(Tasked, 1), ones, steps=8, seed=0) as collector:
        batches = [collector.collect(SetTaskUpdate(Tasked, 1)) for _ in range(2)]
    assert len({reward for batch in batches for reward in batch.rewards}) == 16


def test_an_env_may_opt_out():
    env = Lottery(seed=5)
    env.ignores_seed = True
    assert collected(env) == [np.random.default_rng(5).random()] * 8
    lanes = SyncVectorEnv([lambda: env], autoreset_mode="SameStep")
    assert collected(lanes) == np.random.default_rng(5).random(8).tolist()


def test_a_checkpoint_goes_on_with_the_same_draws(tmp_path):
    with Collector(Lottery, ones, steps=8, seed=0) as collector:
        collector.collect()
        save_checkpoint(tmp_path / "run", collector=collector)
        with load_checkpoint(tmp_path / "run")["collector"] as resumed:
            for update in None, SetTaskUpdate(Lottery, 0):
                assert resumed.collect(update) == collector.collect(update)


@pytest.mark.filterwarnings("ignore:builtin type .* has no __module__")
def test_an_env_with_swig_objects_is_searched_too():
    assert collected("LunarLander-v3", n_envs=2) == collected("LunarLander-v3", n_envs=2)


@pytest.mark.parametrize("n_workers", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("space_seed", [None, 1])
def test_a_function_that_samples_the_program_s_env_follows_the_seed(n_workers, space_seed):
    def sampled():
        env = gymnasium.make("Pendulum-v1")
        if space_seed is not None:
            env.action_space.seed(space_seed)

        def act(observations):
            return np.array([env.action_space.sample() for _ in observations])

        with Collector(env, act, steps=8, n_envs=2, n_workers=n_workers, seed=0) as collector:
            return collector.collect().actions.ravel().tolist()

    first = sampled()
    assert first == sampled() and len(set(first)) == 8


@pytest.mark.parametrize("in_object", [False, True])
def test_a_seeded_space_deep_in_a_policy_differs_between_lanes(in_object):
    class Sampling:
        def get_action(self, observation):
            return (self.held.space if in_object else self.held[0]).sample(), {}

    space, policy = Box(-1, 1, (1,), seed=0), Sampling()
    policy.held = types.SimpleNamespace(space=space) if in_object else [space]
    with Collector("Pendulum-v1", policy, steps=8, n_envs=4, seed=0) as collector:
        assert len(np.unique(collector.collect().actions)) == 8
    assert space.sample() == Box(-1, 1, (1,), seed=0).sample()
