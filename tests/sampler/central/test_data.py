"""CentralSampler records what a naive loop records, and what VecSampler does."""

import functools
import pickle
import random
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sampler.central.parts import Growing, Numbered, Telling
from tests.sampler.parts import Constant, Counting, fragments
from tests.stepping.stories import Oracle, Story
from tests.stepping.test_against_naive_loop import MODES, assert_naive_agrees
from trajkit import evaluate
from trajkit.envs import spec_of
from trajkit.policies import RandomPolicy
from trajkit.sampler import (
    CentralSampler,
    DefaultWorker,
    FragmentWorker,
    MultiAgentWorker,
    VecSampler,
    VecWorker,
    WorkerError,
    WorkerFactory,
)
from trajkit.testing import assert_batches_equal, make_sampler, strategies

both = pytest.mark.parametrize("overlap", [True, False], ids=["overlap", "lockstep"])
LAYOUTS = {
    "fragments": (FragmentWorker, {"n_envs": 3, "timesteps_per_call": 5}, None),
    "single ticks": (FragmentWorker, {"n_envs": 2, "timesteps_per_call": 1}, 4),
    "episodes": (VecWorker, {"n_envs": 3}, 4),
    "one lane each": (DefaultWorker, {}, None),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "overlap"), [*((name, True) for name in LAYOUTS), ("fragments", False)]
)
def test_random_envs_with_a_recurrent_policy(layout, overlap):
    worker, arguments, limit = LAYOUTS[layout]
    n_lanes = arguments.get("n_envs", 1)
    options = {"worker_class": worker, "worker_args": arguments, "max_episode_length": limit}

    @settings(max_examples=25)
    @given(
        spaces=st.tuples(strategies.spaces(), strategies.spaces(1)),
        longest=st.integers(1, 7),
        has_infos=st.booleans(),
        adapter=st.sampled_from(["list", "list", *MODES]),
        sizes=st.lists(st.integers(1, 40), min_size=2, max_size=3),
    )
    def check(spaces, longest, has_infos, adapter, sizes):
        make = functools.partial(Story, spaces, longest, has_infos)
        makers = [functools.partial(make, lane) for lane in range(2 * n_lanes)]
        envs = [makers[:n_lanes], makers[n_lanes:]]
        if adapter in MODES:
            envs = [functools.partial(SyncVectorEnv, own, autoreset_mode=adapter) for own in envs]
        batches = [sampler.obtain_samples(0, sizes[0], Oracle(spaces[1]), envs)]
        batches += [sampler.obtain_samples(0, size, None) for size in sizes[1:]]
        assert_naive_agrees(batches, sizes, make, spaces[1], adapter, worker, limit)

    with make_sampler(
        None, None, CentralSampler, n_workers=2, overlap=overlap, **options
    ) as sampler:
        check()


def balancing(observations):
    return (observations[:, 2] + observations[:, 0] > 0).astype(int)


@pytest.mark.slow
@both
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_bits_are_vec_samplers(layout, overlap):
    """With overlap that takes a policy that draws nothing; without, any will do."""
    worker, arguments, limit = LAYOUTS[layout]
    options = {"worker_class": worker, "worker_args": arguments, "n_workers": 3, "seed": 4}
    policy = balancing if overlap else RandomPolicy(spec_of("CartPole-v1"))
    runs = []
    for kind, own in (VecSampler, {}), (CentralSampler, {"overlap": overlap}):
        limited = {"max_episode_length": limit and 20, **options, **own}
        with make_sampler(policy, "CartPole-v1", kind, **limited) as sampler:
            runs.append(
                [
                    sampler.obtain_samples(0, 300, None),
                    sampler.obtain_samples(0, 1, policy),
                    sampler.obtain_samples(0, 99, None, [None, "CartPole-v1", None]),
                    sampler.obtain_exact_trajectories(2, None),
                    sampler.request(200, None).result(),
                ]
            )
    for central, vec in zip(*runs):
        assert_batches_equal(central, vec, dtypes=True, provenance=True)


class Watching(Constant):
    """Says how many rows it was given, and which lane's env each came from."""

    def get_actions(self, observations):
        rows = np.pad(observations[:, 0], (0, 9 - len(observations)), constant_values=-1)
        return np.zeros((len(observations), 1)), {"saw": np.tile(rows, (len(observations), 1))}


def test_groups_are_fixed_halves_of_each_worker():
    def lanes(*numbers):
        return [functools.partial(Numbered, 9, number) for number in numbers]

    def groups(envs):
        saw = sampler.obtain_samples(0, 1, None, envs).agent_infos["saw"]
        return sorted({tuple(row[row >= 0]) for row in saw})

    with make_sampler(Watching(), None, CentralSampler, n_workers=2, **fragments(3)) as sampler:
        assert groups([lanes(0, 1, 2), lanes(3, 4, 5)]) == [(0, 1, 3, 4), (2, 5)]
        vectors = [functools.partial(SyncVectorEnv, own) for own in (lanes(0, 1), lanes(2, 3, 4))]
        assert groups(vectors) == [(0, 1), (2, 3, 4)]


def test_text_and_graphs_cross_too():
    def policy(observations):
        return np.zeros(len(observations["word"]), int)

    with make_sampler(policy, Telling, CentralSampler, n_workers=2, **fragments(2, 8)) as sampler:
        batch = sampler.obtain_samples(0, 1, None)
    counts = [0, 1, 2, 0, 1, 2, 0, 1] * 4
    assert batch.observations["word"].tolist() == ["a" * count for count in counts]
    assert [len(graph.nodes) - 1 for graph in batch.observations["graph"]] == counts
    assert (np.array(counts) / 2 == batch.observations["image"].T).all()
    finals = [3, 3, 2] * 4
    assert batch.last_observations["word"].tolist() == ["a" * count for count in finals]
    assert [len(graph.nodes) - 1 for graph in batch.last_observations["graph"]] == finals
    assert list(map(len, batch.last_observations["items"])) == finals


def test_the_policy_stays_here_and_workers_import_no_torch():
    torch = pytest.importorskip("torch")
    from trajkit.torch import TorchPolicy

    def env():

        made = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformReward(made, lambda _: float("torch" in sys.modules))

    policy = TorchPolicy(torch.nn.Linear(4, 2), spec_of("CartPole-v1"))
    runs = []
    for _ in range(2):
        with make_sampler(policy, env, CentralSampler, n_workers=2, **fragments(2, 30)) as sampler:
            runs.append(sampler.request(1, policy.get_param_values()).result())
    assert not runs[0].rewards.any()
    assert_batches_equal(*runs, provenance=True)
    by_lane = runs[0].to_time_major().actions.T
    assert len({row.tobytes() for row in by_lane}) == 4


def test_a_request_leaves_the_global_generators_to_the_learner():
    def policy(observations):
        return np.full((len(observations), 1), random.random())

    with make_sampler(policy, Counting, CentralSampler, **fragments(1, 2)) as sampler:
        random.seed(3)
        own = sampler.obtain_samples(0, 1, None).actions.ravel().tolist()
        shared = sampler.request(1, None).result().actions.ravel().tolist()
    learner = random.Random(3)
    assert shared == [learner.random(), learner.random()] != own


def test_evaluate_gives_the_same_episodes():
    envs = ["CartPole-v1", lambda: gymnasium.make("CartPole-v1", sutton_barto_reward=True)]
    expected = evaluate(balancing, envs, 7, seed=2)
    for kind in CentralSampler, VecSampler:
        batch = evaluate(balancing, envs, 7, seed=2, n_workers=3, sampler_class=kind)
        assert_batches_equal(batch, expected, dtypes=True)
        assert batch.provenance["episode_id"].tolist() == list(range(7))
    with pytest.raises(ValueError, match="needs single envs"):
        vector = functools.partial(gymnasium.make_vec, "CartPole-v1", 2)
        evaluate(balancing, vector, 2, seed=0, sampler_class=CentralSampler)


def test_bad_input_is_named_and_the_sampler_goes_on():
    with pytest.raises(TypeError, match="takes DefaultWorker, VecWorker and FragmentWorker"):
        make_sampler(Constant(), Counting, CentralSampler, worker_class=MultiAgentWorker)
    with make_sampler(
        Constant(), Counting, CentralSampler, n_workers=2, **fragments(2, 3)
    ) as sampler:
        with pytest.raises(WorkerError, match=r"Worker 1 .* must conform to observation_space"):
            sampler.obtain_samples(0, 1, None, [None, Growing])
        with pytest.raises(TypeError, match=r"Cannot pickle the env \(Counting\)"):
            sampler.obtain_samples(0, 1, None, Counting(reward=(each for each in ())))
        with pytest.raises(ValueError, match="same spaces"):
            sampler.obtain_samples(0, 1, None, [Counting, "CartPole-v1"])
        assert sampler.obtain_samples(0, 1, None, Counting).observations.sum() == 4 * 3
        saved = pickle.dumps(sampler)
    with pickle.loads(saved) as restored:
        assert restored.obtain_samples(0, 1, None).n_steps == 12


@pytest.mark.slow
def test_workers_with_a_policy_each_need_equal_numbers_of_lanes():
    envs = [functools.partial(SyncVectorEnv, [Counting] * count) for count in (1, 3)]
    factory = WorkerFactory(seed=0, n_workers=2, **fragments())
    with (
        pytest.raises(ValueError, match="must have equal numbers of lanes"),
        CentralSampler(factory, [Constant(1.0), Constant(2.0)], envs, overlap=False) as sampler,
    ):
        sampler.obtain_samples(0, 1, None)
