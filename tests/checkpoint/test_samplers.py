"""A sampler from a checkpoint goes on bit for bit, and taking one changes nothing."""

import functools
import os
import pickle
import signal
import threading

import gymnasium
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from tests.checkpoint.parts import Locked, Rebuilt, normalised_pendulum
from tests.sampler.conftest import launch, local_ray  # noqa: F401
from tests.sampler.faults import Faulty, output_of
from tests.sampler.parts import Constant, Counting, Drawing, Remembering, fragments, value
from trajkit import Collector, load_checkpoint, save_checkpoint
from trajkit.envs import spec_of
from trajkit.policies import FrameStack, OrnsteinUhlenbeckNoise, RandomPolicy
from trajkit.sampler import (
    CentralSampler,
    LocalSampler,
    MultiprocessingSampler,
    RaySampler,
    VecSampler,
    VecWorker,
)
from trajkit.testing import assert_batches_equal, make_sampler

RAY = pytest.param(RaySampler, marks=pytest.mark.ray)
KINDS = [LocalSampler, VecSampler, MultiprocessingSampler, CentralSampler, RAY]
WORKERS = {
    "fragments": fragments(2, 7),
    "episodes": {"worker_class": VecWorker, "worker_args": {"n_envs": 2}},
}


@pytest.fixture
def kind(request):
    if request.param is RaySampler:
        request.getfixturevalue("local_ray")
    return request.param


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_batches_equal(ours, theirs, dtypes=True, provenance=True)


def noisy_memory():
    return OrnsteinUhlenbeckNoise(Remembering(), spec_of("Pendulum-v1"), 0.3)


@pytest.mark.parametrize("kind", KINDS, indirect=True)
@pytest.mark.parametrize("worker", WORKERS)
def test_it_goes_on_as_the_unbroken_run_does(kind, worker, path):
    def first(sampler):
        return [sampler.obtain_samples(0, size, None) for size in (30, 1)]

    def rest(sampler):
        return [
            sampler.obtain_samples(0, 1, None),
            sampler.request(50, noisy_memory()).result(),
            sampler.obtain_samples(0, 9, None, [None, functools.partial(normalised_pendulum)]),
            sampler.obtain_exact_trajectories(3, None),
        ]

    arguments = noisy_memory(), normalised_pendulum, kind
    with make_sampler(*arguments, n_workers=2, **WORKERS[worker]) as sampler:
        expected = first(sampler) + rest(sampler)
    with make_sampler(*arguments, n_workers=2, **WORKERS[worker]) as sampler:
        before = first(sampler)
        save_checkpoint(path, exact=True, sampler=sampler)
        assert_same(before + rest(sampler), expected)
    with load_checkpoint(path)["sampler"] as unused:  # saved again before its first call
        save_checkpoint(path, exact=True, sampler=unused)
    with load_checkpoint(path)["sampler"] as loaded:
        assert loaded.pending is None and loaded.total_env_steps == sum(b.n_steps for b in before)
        assert_same(before + rest(loaded), expected)


@pytest.mark.parametrize("kind", KINDS, indirect=True)
def test_the_workers_global_generators_and_a_pending_batch_are_kept(kind, path):
    policy = RandomPolicy(Drawing())
    with make_sampler(policy, Drawing(5), kind, n_workers=2, **fragments(2, 3)) as sampler:
        future = sampler.request(1, None)
        save_checkpoint(path, sampler=sampler, future=future)
        assert sampler.pending is future
        expected = [future.result(), sampler.obtain_samples(0, 20, None)]
        sampler.request(1, None).result()
        assert sampler.pending is None
    saved = load_checkpoint(path)
    with saved["sampler"] as loaded:
        assert loaded.pending is saved["future"] and loaded.pending.done()
        assert_same([loaded.pending.result(), loaded.obtain_samples(0, 20, None)], expected)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env_that_the_caller_also_saves_stays_one_env(mode, path):
    env = gymnasium.vector.SyncVectorEnv([normalised_pendulum] * 3, autoreset_mode=mode)
    policy = FrameStack(lambda frames: frames[:, 0, :1], 3)
    with make_sampler(policy, env, VecSampler, **fragments(1, 3)) as sampler:
        for _ in range(5):  # one of these is taken just before a reset tick
            sampler.obtain_samples(0, 1, None)
            save_checkpoint(path, exact=True, sampler=sampler, env=env)
            saved = load_checkpoint(path)
            twins = [each.obtain_samples(0, 1, None) for each in (saved["sampler"], sampler)]
            assert_same(twins[:1], twins[1:])
            assert saved["env"].envs[0].env.obs_rms.count == env.envs[0].env.obs_rms.count


def test_the_statistics_of_gymnasiums_normalising_wrappers_go_on(path):
    def env():
        return NormalizeReward(NormalizeObservation(gymnasium.make("Pendulum-v1")))

    with make_sampler(Constant(), env, **fragments(1, 1000)) as sampler:
        sampler.obtain_samples(0, 1, None)
        save_checkpoint(path, sampler=sampler)
        restarted = pickle.loads(pickle.dumps(sampler)).obtain_samples(0, 1, None)
        expected = sampler.obtain_samples(0, 1, None).rewards[0]
    assert load_checkpoint(path)["sampler"].obtain_samples(0, 1, None).rewards[0] == expected
    assert abs(expected) < 1 < abs(restarted.rewards[0])  # a plain pickle starts afresh


def test_after_a_failed_call_and_with_a_failed_request(path):
    with make_sampler(Constant(1), Drawing(9), n_workers=2, **fragments(2, 2)) as sampler:
        sampler.obtain_samples(0, 1, None)
        sampler.request(1, value(-1))
        save_checkpoint(path, sampler=sampler)
        loaded = load_checkpoint(path)["sampler"]
        assert isinstance(loaded.pending.exception(), ArithmeticError)
        twins = [each.obtain_samples(0, 1, value(2)) for each in (loaded, sampler)]
    assert_same(twins[:1], twins[1:])


class Exiting(Constant):
    def get_actions(self, observations):
        raise KeyboardInterrupt


def test_after_a_request_that_was_interrupted(path):
    with make_sampler(Exiting(), Drawing(9)) as sampler:
        with pytest.raises(KeyboardInterrupt):
            sampler.request(1, None)
        assert sampler.pending is None  # or saving would wait for it for ever
        with pytest.warns(RuntimeWarning, match="interrupted"):
            save_checkpoint(path, sampler=sampler, exact=False)
    assert load_checkpoint(path)["sampler"].obtain_samples(0, 1, Constant(2)).actions[0] == 2


@pytest.mark.slow
def test_a_request_is_done_whatever_ends_its_thread():
    with make_sampler(Exiting(), Drawing(9), sampler_class=CentralSampler) as sampler:
        assert isinstance(sampler.request(1, None).exception(timeout=20), KeyboardInterrupt)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [LocalSampler, MultiprocessingSampler, CentralSampler], indirect=True
)
@pytest.mark.parametrize("env", [Locked, Rebuilt])
def test_an_env_that_cannot_be_captured_is_named_and_starts_again(kind, env, path):
    envs = [functools.partial(Drawing, 50), env]
    with make_sampler(Constant(), envs, kind, n_workers=2, **fragments(2, 3)) as sampler:
        first = sampler.obtain_samples(0, 1, None)
        with pytest.raises(ValueError, match=f"Cannot capture the state of {env.__name__}"):
            save_checkpoint(path, sampler=sampler)
        assert not path.exists()
        with pytest.warns(RuntimeWarning, match=f"{env.__name__}.* start new episodes"):
            save_checkpoint(path, exact=False, sampler=sampler)
        assert sampler.obtain_samples(0, 1, None).provenance["start_step"].tolist() == [3] * 4
    batches = []
    for _ in range(2):
        with load_checkpoint(path)["sampler"] as loaded:
            batches.append(loaded.obtain_samples(0, 1, None))
    assert batches[0].provenance["start_step"].tolist() == [3, 3, 0, 0]
    assert set(batches[0].env_infos["own"]).isdisjoint(first.env_infos["own"])
    assert_same(batches[:1], batches[1:])


class Opening(Constant):
    def get_actions(self, observations):
        self.handle = threading.Lock()
        return super().get_actions(observations)


@pytest.mark.parametrize("kind", [LocalSampler, MultiprocessingSampler])
def test_a_sampler_that_cannot_be_saved_is_named_and_goes_on(kind, path):
    with make_sampler(Opening(), Counting(9), kind, **fragments(1, 2)) as sampler:
        sampler.obtain_samples(0, 1, None)
        with pytest.raises(TypeError, match=rf"(?s)Cannot save 'mine' \({kind.__name__}\).*lock"):
            save_checkpoint(path, step=1, mine=sampler)
        assert sampler.obtain_samples(0, 1, None).observations.ravel().tolist() == [2, 3]
    with pytest.raises(RuntimeError, match="is closed"):
        save_checkpoint(path, mine=sampler)


def test_games_go_on(path):
    pytest.importorskip("pettingzoo")
    from tests.sampler.multi_agent import games
    from trajkit.sampler import MultiAgentWorker

    game = games.classic("tictactoe").env
    with make_sampler(games.legal, game, worker_class=MultiAgentWorker) as sampler:
        sampler.obtain_samples(0, 20, None)
        save_checkpoint(path, exact=True, sampler=sampler)
        expected = sampler.obtain_samples(0, 20, None)
    actual = load_checkpoint(path)["sampler"].obtain_samples(0, 20, None)
    assert_same(actual.values(), expected.values())


def test_an_uncaptured_env_is_found_inside_other_objects(path):
    with pytest.raises(ValueError, match="Cannot capture the state of Rebuilt"):
        save_checkpoint(path, exact=True, envs={"test": [Rebuilt()]})


@pytest.mark.parametrize("interrupts", [False, True])
def test_saving_in_a_call_is_refused_and_after_ctrl_c_is_not_exact(path, interrupts):
    def policy(observations):
        if interrupts:
            raise KeyboardInterrupt
        with pytest.raises(RuntimeError, match="in the middle of a call"):
            save_checkpoint(path, sampler=sampler)  # as a signal handler would
        return observations

    with make_sampler(policy, Counting, **fragments()) as sampler:
        if interrupts:
            with pytest.raises(KeyboardInterrupt):
                sampler.obtain_samples(0, 1, None)
            with pytest.raises(ValueError, match="worker 0, whose last call was interrupted"):
                save_checkpoint(path, exact=True, step=1, all=[sampler])
        else:
            assert sampler.obtain_samples(0, 1, None).n_steps == 1
    assert not path.exists()


SCRIPT = """
import numpy as np, trajkit
from tests.sampler.parts import Counting

class Pushing:
    def get_actions(self, observations):
        return np.full((len(observations), 1), PUSH) + self.rng.random(), {}

    def seed(self, seed):
        self.rng = np.random.default_rng(seed)

if Path("run.ckpt").exists():
    run = trajkit.load_checkpoint("run.ckpt")
else:
    run = {"collector": trajkit.Collector(Counting, Pushing(), steps=1, n_envs=1, seed=0)}
    PUSH = 0
    run["collector"].collect()
    trajkit.save_checkpoint("run.ckpt", exact=True, **run)
for PUSH in 0, 1, 2:
    print(run["collector"].collect().actions.item(), isinstance(run["collector"].policy, Pushing))
"""


def test_a_scripts_classes_are_those_of_the_loading_script_or_else_copies(launch, tmp_path):  # noqa: F811
    unbroken = output_of(launch(SCRIPT))
    assert output_of(launch(SCRIPT)) == unbroken and unbroken.count("True") == 3
    with load_checkpoint(tmp_path / "run.ckpt")["collector"] as collector:
        assert type(collector.policy).__name__ == "Pushing" and collector.collect().actions < 1


@pytest.mark.slow
def test_saving_an_instance_of_a_class_that_the_policy_reads_does_not_send_it_anew(path):
    class Config:
        scale = 2.0

    def policy(observations):
        return observations * Config.scale

    with Collector(
        Counting, policy, steps=1, n_envs=1, sampler_class=MultiprocessingSampler
    ) as collector:
        save_checkpoint(path, collector=collector, config=Config())
        assert collector.collect().provenance["policy_version"].tolist() == [0]


@pytest.mark.slow
def test_a_central_env_that_first_imports_torch_after_a_resume_is_seeded(path):
    pytest.importorskip("torch")

    class LateImport(Faulty):
        def step(self, action):
            if action[0]:
                import torch

                self.task = torch.rand(()).item()
            return super().step(action)

    def acting(observations):
        return observations * 0 + 1

    with make_sampler(lambda seen: seen * 0, LateImport, CentralSampler) as sampler:
        sampler.obtain_samples(0, 1, None)
        save_checkpoint(path, exact=True, sampler=sampler)
        expected = sampler.obtain_samples(0, 1, acting)
    with load_checkpoint(path)["sampler"] as sampler:
        assert expected.rewards.all()
        assert sampler.obtain_samples(0, 1, acting).rewards.tolist() == expected.rewards.tolist()


def test_by_default_statistics_that_would_start_over_are_not_saved(path):
    def env():
        inner = gymnasium.make("Pendulum-v1")
        inner.unwrapped.lock = threading.Lock()
        return NormalizeObservation(inner)

    with make_sampler(Constant(), env, **fragments(1, 3)) as sampler:
        sampler.obtain_samples(0, 1, None)
        with pytest.raises(ValueError, match=r"PendulumEnv.*lock.*exact=False"):
            save_checkpoint(path, sampler=sampler)
    assert not path.exists()


class Pressing(Counting):
    """Presses Ctrl-C in a process as it is saved, if a file says so."""

    def __init__(self, fuse, pid):
        super().__init__(50)
        self.fuse, self.pid = fuse, pid

    def __getstate__(self):
        if self.fuse.exists():
            self.fuse.unlink()
            os.kill(self.pid, signal.SIGINT)
        return vars(self)


@pytest.mark.parametrize(
    "kind",
    [LocalSampler, VecSampler, *[pytest.param(k, marks=pytest.mark.slow) for k in KINDS[2:4]], RAY],
    indirect=True,
)
def test_ctrl_c_while_saving_leaves_the_run_as_it_was(kind, path, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    env = functools.partial(Pressing, fuse := path.with_name("fuse"), os.getpid())
    with make_sampler(Constant(), env, kind, **fragments(1, 2)) as sampler:
        sampler.obtain_samples(0, 1, None)
        fuse.touch()
        with pytest.raises(KeyboardInterrupt):
            save_checkpoint(path, sampler=sampler)
        assert not path.exists()
        save_checkpoint(path, sampler=sampler)
        assert sampler.obtain_samples(0, 1, None).observations.ravel().tolist() == [2, 3]
