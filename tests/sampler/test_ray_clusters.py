"""RaySampler where Ray itself comes and goes: connections, and nodes that are lost."""

import os
import pickle
import random
import signal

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
    marks,
    pids_in,
    wait_until,
)
from tests.sampler.rays import NODE
from trajkit import load_checkpoint, save_checkpoint
from trajkit.cli import main
from trajkit.envs import spec_of
from trajkit.policies import RandomPolicy
from trajkit.sampler import RaySampler, SetTaskUpdate

pytestmark = [pytest.mark.ray, pytest.mark.filterwarnings("error:Worker")]


@pytest.fixture
def ray(monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert not ray.is_initialized()
    yield ray
    ray.shutdown()


@pytest.fixture
def cluster(ray):
    """A cluster whose head has one CPU. This process has not joined it."""
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, **NODE})
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture
def address(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)


def test_its_connection_ends_with_the_last_sampler_and_batches_stay(ray, address, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    monkeypatch.setenv("MKL_NUM_THREADS", "5")

    def count_threads(observations):
        import torch

        return observations * 0 + torch.get_num_threads()

    state, options = random.getstate(), {"actor_options": {"num_cpus": 0}}
    with RaySampler(factory(), Constant(1.0), Faulty(width=100_000), **options) as first:
        assert random.getstate() == state
        with RaySampler(factory(), count_threads, Faulty) as second:
            assert_true_episodes(second.obtain_samples(0, 1, None), 1, action=1)
        batch = first.obtain_samples(0, 1, None)
    assert not ray.is_initialized()
    assert os.environ["OMP_NUM_THREADS"] == "5"
    assert_all_end(pids_in(batch))
    assert_true_episodes(batch, 1, action=1.0)
    address = batch.observations.ctypes.data
    for mapping in psutil.Process().memory_maps(grouped=False):
        start, stop = (int(bound, 16) for bound in mapping.addr.split("-"))
        assert not (start <= address < stop and "plasma" in mapping.path)


def test_the_program_s_handler_of_sigterm_is_kept(address):
    received = []
    before = signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    try:
        with RaySampler(factory(), Constant(), Faulty):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert received == [True, True]


@pytest.mark.parametrize("value", [None, ""])
def test_it_neither_starts_a_ray_nor_joins_one_unasked(ray, cluster, monkeypatch, capsys, value):
    if value is not None:
        monkeypatch.setenv("RAY_ADDRESS", value)
    with pytest.raises(RuntimeError, match=r"Call ray.init\(\) first, or set RAY_ADDRESS"):
        RaySampler(factory(), Constant(), Faulty)
    assert main(["rollout", "CartPole-v1", "--ray"]) == 2
    assert "--ray needs RAY_ADDRESS" in capsys.readouterr().err
    assert not ray.is_initialized()


def test_a_loaded_sampler_connects_at_its_first_call(ray, cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    with RaySampler(factory(), RandomPolicy(spec_of("CartPole-v1")), "CartPole-v1") as sampler:
        save_checkpoint(tmp_path / "run", sampler=sampler)
        pickled, expected = pickle.dumps(sampler), sampler.obtain_samples(0, 1, None)
    pickle.loads(pickled).close()
    save_checkpoint(tmp_path / "run", **load_checkpoint(tmp_path / "run"))
    with load_checkpoint(tmp_path / "run")["sampler"] as loaded:
        assert not ray.is_initialized()
        monkeypatch.delenv("RAY_ADDRESS")
        with pytest.raises(RuntimeError, match="needs a Ray"):
            loaded.obtain_samples(0, 1, None)
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        assert loaded.obtain_samples(0, 1, None) == expected


def test_workers_do_not_outlive_a_killed_parent(address, launch, tmp_path):
    program = launch("""
        sampler = RaySampler(factory(), Constant(), Faulty(here))
        arm(here, "hang")
        sampler.obtain_exact_trajectories(1, None)
    """)
    wait_until(lambda: marks(tmp_path, "struck"))
    program.kill()
    assert_all_end(marks(tmp_path, "struck"))


def test_it_needs_no_close_and_no_dev_shm(ray, launch, tmp_path, with_tiny_shm):
    code = """
        import ray
        ray.init("local", include_dashboard=False, logging_level="warning")
        sampler = RaySampler(factory(), lambda rows: rows[:, :1] * 0 + 1, Faulty(here, 100_000))
        assert_true_episodes(sampler.obtain_samples(0, 1, None), 1, action=1.0)
    """
    program = launch(code, *with_tiny_shm)
    errors = program.communicate(timeout=100)[1]
    assert program.returncode == 0 and "Traceback" not in errors, errors
    assert marks(tmp_path, "closed")
    assert_all_end(marks(tmp_path, "closed"))


def test_a_sampler_that_fails_to_start_disconnects(ray, address):
    with pytest.raises(ValueError, match="cannot place"):
        RaySampler(factory(), Constant(), Faulty, actor_options={"resources": {"x": 1}})
    assert not ray.is_initialized()


def test_a_sampler_says_that_its_ray_was_shut_down(ray, cluster):
    ray.init(cluster.address)
    with RaySampler(factory(), Constant(), Faulty) as sampler:
        sampler.obtain_samples(0, 1, {"value": 1.0})
        ray.shutdown()
        with pytest.raises(RuntimeError, match="Ray was shut down"):
            sampler.obtain_samples(0, 1, None)
        assert not ray.is_initialized()
        ray.init(cluster.address)
        with pytest.raises(RuntimeError, match="Ray was shut down"):
            sampler.obtain_samples(0, 1, None)
        with pickle.loads(pickle.dumps(sampler)) as restored:
            assert_true_episodes(restored.obtain_samples(0, 1, None), 1, action=1.0)
    assert ray.is_initialized()


def test_a_node_that_is_lost_in_mid_request_is_made_up_for(ray, cluster, tmp_path, monkeypatch):
    node = cluster.add_node(num_cpus=1, **NODE)
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    with RaySampler(factory(2), Constant(), Faulty(tmp_path, width=100_000)) as sampler:
        before = pids_in(sampler.obtain_exact_trajectories(1, None, SetTaskUpdate(Faulty, 3.0)))
        arm(tmp_path, "wait", times=2)
        future = sampler.request(2 * LENGTH, {"value": 2.0})
        wait_until(lambda: len(marks(tmp_path, "struck")) == 2)
        with pytest.warns(RuntimeWarning, match=r"Worker \d was lost"):
            cluster.remove_node(node, allow_graceful=False)
            (tmp_path / "go").touch()
            cluster.add_node(num_cpus=1, **NODE)
            batch = future.result(100)
    assert_true_episodes(batch, 2, action=2.0, task=3.0)
    assert len(before & pids_in(batch)) == 1
    # It has left the cluster that RAY_ADDRESS names, and not stopped it.
    assert not ray.is_initialized()
    assert cluster.remaining_processes_alive()
