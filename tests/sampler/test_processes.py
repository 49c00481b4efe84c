"""MultiprocessingSampler when things go wrong in its workers: real processes, real signals."""

import functools
import gc
import os
import pickle
import signal
import sys
import threading
import time

import gymnasium
import numpy as np
import psutil
import pytest

from tests.sampler.faults import (
    LENGTH,
    Constant,
    Faulty,
    arm,
    assert_all_end,
    assert_true_episodes,
    factory,
    is_running,
    marks,
    pids_in,
    wait_until,
)
from trajkit._processes import pool
from trajkit.sampler import (
    FragmentWorker,
    LocalSampler,
    MultiprocessingSampler,
    SetTaskUpdate,
    WorkerError,
)
from trajkit.testing import assert_batches_equal

pytestmark = pytest.mark.filterwarnings("error:Worker")
WIDE = 100_000  # floats in an observation, so that no batch fits in a socket's buffer


@pytest.fixture(autouse=True)
def nothing_is_left(request):
    me = psutil.Process()
    children, n_files = set(me.children()), me.num_fds()
    yield
    assert set(me.children()) <= children
    if "cuda" not in request.node.name:  # CUDA keeps its files open for good
        assert me.num_fds() <= n_files


@pytest.fixture
def start(tmp_path):
    """Makes samplers of Faulty envs that look in `tmp_path`."""
    samplers = []

    def start(n_workers=1, width=1, **options):
        env = functools.partial(Faulty, tmp_path, width)
        samplers.append(MultiprocessingSampler(factory(n_workers), Constant(), env, **options))
        return samplers[-1]

    yield start
    for sampler in samplers:
        sampler.close()


def one_each(sampler, agent_update=None, env_update=None):
    return sampler.obtain_exact_trajectories(1, agent_update, env_update)


def test_an_exception_brings_its_traceback_and_spares_the_workers(start, tmp_path):
    sampler = start(2)
    before = pids_in(one_each(sampler))
    arm(tmp_path, "raise")
    with pytest.raises(WorkerError, match=r"Worker \d raised LookupError: the simulator") as caught:
        one_each(sampler, {"value": 2.0})
    assert "faults.py" in str(caught.value) and "in _raise" in str(caught.value)
    batch = one_each(sampler)
    assert_true_episodes(batch, 2, action=2.0)
    assert pids_in(batch) == before


def test_a_worker_that_dies_comes_back_with_the_latest_updates(start, tmp_path):
    sampler = start(2, WIDE)
    faults = {
        "kill": "was killed by signal 9",
        "kill_in_reply": "was killed by signal 9",
        "sys_exit": "exited with status 7",
        "fork_and_kill": "was killed by signal 9",
    }
    for value, (fault, reason) in enumerate(faults.items(), 1):
        # The task comes in an earlier call, and the parameters in the one that goes wrong.
        before = pids_in(one_each(sampler, Constant(-1), SetTaskUpdate(Faulty, float(value))))
        arm(tmp_path, fault)
        with pytest.warns(RuntimeWarning, match=reason) as caught:
            batch = one_each(sampler, {"value": value})
        assert_true_episodes(batch, 2, action=value, task=value)
        assert batch.observations.shape[1] == WIDE
        assert len(caught) == len(before & pids_in(batch)) == 1
    assert_all_end(marks(tmp_path, "fork"))


def test_workers_killed_between_calls_come_back_with_their_own_updates(start):
    sampler = start(2)
    tasks = [SetTaskUpdate(Faulty, 3.0), SetTaskUpdate(Faulty, 4.0)]
    first = one_each(sampler, [{"value": 1.0}, Constant(2.0)], tasks)
    for pid in pids_in(first):
        os.kill(pid, signal.SIGKILL)
    assert_all_end(pids_in(first))
    with pytest.warns(RuntimeWarning, match="killed by signal 9") as caught:
        batch = one_each(sampler)
    assert len(caught) == 2
    assert_true_episodes(batch[:1], 1, action=1.0, task=3.0)
    assert_true_episodes(batch[1:], 1, action=2.0, task=4.0)
    assert set(first.provenance["episode_id"]).isdisjoint(batch.provenance["episode_id"])
    assert sampler.total_env_steps == 4 * LENGTH


def test_a_death_abandons_only_that_workers_open_episodes():
    workers = factory(2, worker_class=FragmentWorker, worker_args={"n_envs": 1})
    with MultiprocessingSampler(workers, Constant(), Faulty) as sampler:
        first = sampler.obtain_samples(0, 1, None)
        os.kill(first.episode_infos["pid"][1], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="Worker 1 was killed"):
            second = sampler.obtain_samples(0, 1, None)
    assert second.provenance["start_step"].tolist() == [1, 0]
    goes_on = first.provenance["episode_id"] == second.provenance["episode_id"]
    assert goes_on.tolist() == [True, False]


def test_a_worker_that_always_exits_is_given_up(start, tmp_path):
    sampler = start()
    arm(tmp_path, "exit", always=True)
    with (
        pytest.warns(RuntimeWarning, match="exited with status 7") as caught,
        pytest.raises(WorkerError, match=r"exited with status 7.*max_restarts=3"),
    ):
        one_each(sampler, {"value": 5.0})
    assert len(caught) == 3
    assert not any("trajkit.sampler" in str(p.cmdline()) for p in psutil.Process().children())
    (tmp_path / "always.exit").unlink()
    assert_true_episodes(one_each(sampler), 1, action=5.0)


@pytest.mark.slow
def test_a_worker_that_stalls_is_replaced_after_the_timeout(start, tmp_path):
    sampler = start(1, WIDE, timeout=1)
    stalled = pids_in(one_each(sampler))
    os.kill(*stalled, signal.SIGSTOP)  # so that it does not even read its large order
    arm(tmp_path, "hang")
    arm(tmp_path, "stop_in_reply")
    with pytest.warns(RuntimeWarning, match="longer than timeout=1 seconds") as caught:
        batch = one_each(sampler, {"value": 1.0, "ballast": np.zeros(2_000_000)})
    assert_true_episodes(batch, 1, action=1.0)
    assert len(caught) == 3
    assert_all_end(stalled | marks(tmp_path, "struck"))


def test_a_pending_request_survives_a_kill_and_burns_no_cpu(start, tmp_path):
    sampler = start(2)
    workers = pids_in(one_each(sampler))
    arm(tmp_path, "wait")
    future = sampler.request(2 * LENGTH, {"value": 1.0})
    wait_until(lambda: marks(tmp_path, "struck"))
    idle = psutil.Process(*workers - marks(tmp_path, "struck"))

    def cpu_seconds():
        return time.process_time() + sum(idle.cpu_times()[:2])

    before = cpu_seconds()
    time.sleep(1)
    assert cpu_seconds() - before < 0.1
    assert not future.done()
    with pytest.warns(RuntimeWarning, match="killed by signal 9"):
        os.kill(*marks(tmp_path, "struck"), signal.SIGKILL)
        assert_true_episodes(future.result(60), 2, action=1.0)


def test_close_ends_a_pending_request(start, tmp_path):
    sampler = start()
    arm(tmp_path, "hang")
    future = sampler.request(1, None)
    wait_until(lambda: marks(tmp_path, "struck"))
    sampler.close()
    with pytest.raises(RuntimeError, match="closed before the request was done"):
        future.result(0)
    assert not is_running(*marks(tmp_path, "struck"))
    with pytest.raises(RuntimeError, match="MultiprocessingSampler is closed"):
        one_each(sampler)


@pytest.mark.slow
def test_close_closes_the_envs_and_does_not_wait_for_ever(start, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "SECONDS_TO_EXIT", 1)
    sampler = start(2)
    arm(tmp_path, "spawn")
    workers = pids_in(one_each(sampler))
    [grandchild] = psutil.Process(*marks(tmp_path, "struck")).children()
    (tmp_path / "stuck in close").touch()
    sampler.close()
    assert marks(tmp_path, "closed") == workers
    assert_all_end({*workers, grandchild.pid})


def test_a_sampler_that_is_dropped_closes(tmp_path):
    workers = pids_in(one_each(MultiprocessingSampler(factory(), Constant(), Faulty(tmp_path))))
    assert marks(tmp_path, "closed") == workers


def test_workers_outlive_the_thread_that_started_them(start):
    made = []
    thread = threading.Thread(target=lambda: made.append(start()))
    thread.start()
    thread.join()
    assert_true_episodes(one_each(made[0]), 1)


def test_what_cannot_be_pickled_is_named_and_changes_nothing(start, tmp_path):
    env, policy = Faulty(), Constant(9.0)
    env.lock = policy.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"Cannot pickle the env \(Faulty\).*lock.*a function"):
        MultiprocessingSampler(factory(), Constant(), env)
    sampler = start()
    with pytest.raises(TypeError, match=r"Cannot pickle the policy \(Constant\).*lock"):
        one_each(sampler, policy)
    with pytest.raises(TypeError, match="Cannot pickle the env"):
        one_each(sampler, Constant(9.0), env)
    arm(tmp_path, "unpicklable_info")
    with pytest.raises(WorkerError, match=r"Cannot pickle the batch.*info"):
        one_each(sampler)
    arm(tmp_path, "unloadable_info")
    with pytest.raises(WorkerError, match="Cannot unpickle a worker's batch"):
        one_each(sampler)
    assert_true_episodes(one_each(sampler), 1)


def test_a_failure_at_the_start_is_named(monkeypatch):
    with pytest.raises(WorkerError, match=r"while taking its env and policy.*'Missing-v0'"):
        MultiprocessingSampler(factory(), Constant(), "Missing-v0")
    monkeypatch.setitem(sys.modules, "only_here", module := type(sys)("only_here"))
    module.Policy = type("Policy", (Constant,), {"__module__": "only_here"})
    with pytest.raises(WorkerError, match=r"unpickle the policy \(Policy\).*only_here"):
        MultiprocessingSampler(factory(), module.Policy(), Faulty)


@pytest.mark.parametrize(
    "option",
    [
        {"timeout": 0},
        {"timeout": "5"},
        {"timeout": float("nan")},
        {"max_restarts": -1},
        {"threads_per_worker": 0},
    ],
    ids=str,
)
def test_bad_options_are_refused(start, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        start(**option)


def test_workers_follow_ids_and_paths_that_are_added_later(start, tmp_path, monkeypatch):
    sampler = start()
    (tmp_path / "added_later.py").write_text("def act(rows):\n    return rows * 0 + 6\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert_true_episodes(one_each(sampler, __import__("added_later").act), 1, action=6.0)
    spec = gymnasium.envs.registration.EnvSpec("Later-v0", lambda: Faulty(width=3))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert one_each(sampler, Constant(), "Later-v0").observations.shape == (LENGTH, 3)


def test_a_progress_bar_changes_no_batch(start, tmp_path, capsys):
    with LocalSampler(factory(2), Constant(), Faulty) as local:
        expected = local.obtain_samples(0, 3000, None)
    batch = start(2, progress=True).obtain_samples(0, 3000, None)
    assert_batches_equal(batch.replace(episode_infos={}), expected.replace(episode_infos={}))
    assert "Sampling" in capsys.readouterr().err


@pytest.mark.slow
def test_workers_have_one_math_thread_unless_told_otherwise(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    monkeypatch.setenv("MKL_NUM_THREADS", "5")

    def by_torch(observations):
        import torch

        return observations * 0 + torch.get_num_threads()

    def by_setting(observations):
        return observations * 0 + int(os.environ["OMP_NUM_THREADS"])

    with MultiprocessingSampler(factory(), by_torch, Faulty) as sampler:
        assert_true_episodes(one_each(sampler), 1, action=1)
    with MultiprocessingSampler(factory(), by_setting, Faulty, threads_per_worker=3) as sampler:
        assert_true_episodes(one_each(sampler), 1, action=3)


def test_workers_collect_garbage():
    with MultiprocessingSampler(
        factory(), lambda seen: seen * 0 + gc.isenabled(), Faulty
    ) as sampler:
        assert_true_episodes(one_each(sampler), 1, action=1)


def test_a_cuda_policy_works_with_cpu_workers():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    from trajkit.envs import spec_of
    from trajkit.torch import TorchPolicy

    class Reporting(torch.nn.Linear):
        def forward(self, observations):
            assert not torch.cuda.is_initialized()
            return super().forward(observations)

    def weights(bias):
        return {"weight": torch.zeros(1, 1).cuda(), "bias": torch.full((1,), bias).cuda()}

    net = Reporting(1, 1).cuda()
    net.load_state_dict(weights(1.0))
    policy = TorchPolicy(net, spec_of(Faulty), deterministic=True)
    with MultiprocessingSampler(factory(), policy, Faulty) as sampler:
        assert_true_episodes(one_each(sampler), 1, action=1.0)
        net.load_state_dict(weights(2.0))
        assert_true_episodes(one_each(sampler, policy.get_param_values()), 1, action=2.0)
        with pickle.loads(pickle.dumps(sampler)) as restored:
            assert_true_episodes(one_each(restored), 1, action=2.0)
    assert net.weight.is_cuda
