"""RaySampler on a Ray that the user has started."""

import os
import signal
import time

import gymnasium
import numpy as np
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
from trajkit import evaluate, load, load_checkpoint, save_checkpoint
from trajkit._processes import pool
from trajkit.cli import main
from trajkit.envs import spec_of
from trajkit.policies import RandomPolicy
from trajkit.sampler import RaySampler, SetTaskUpdate, WorkerError
from trajkit.testing import assert_batches_equal

pytestmark = [pytest.mark.ray, pytest.mark.filterwarnings("error:Worker")]


@pytest.fixture(autouse=True)
def ray(local_ray):
    """Every test must leave Ray running, with all that it reserved given back."""
    yield local_ray
    assert local_ray.is_initialized()
    wait_until(lambda: local_ray.available_resources().get("CPU") == 16, 30)


def one_each(sampler, agent_update=None, env_update=None):
    return sampler.obtain_exact_trajectories(1, agent_update, env_update)


def test_a_lost_actor_comes_back_with_the_latest_updates(tmp_path):
    with RaySampler(factory(2), Constant(), Faulty(tmp_path)) as sampler:
        before = pids_in(one_each(sampler, None, SetTaskUpdate(Faulty, 4.0)))
        arm(tmp_path, "kill")
        with pytest.warns(RuntimeWarning, match=r"Worker \d was lost"):
            batch = one_each(sampler, {"value": 1.0})
        assert_true_episodes(batch, 2, action=1.0, task=4.0)
        [survivor] = before & pids_in(batch)

        os.kill(survivor, signal.SIGKILL)  # between calls
        with pytest.warns(RuntimeWarning, match=r"Worker \d was lost"):
            batch = one_each(sampler)
        assert_true_episodes(batch, 2, action=1.0, task=4.0)
    assert marks(tmp_path, "closed") == pids_in(batch)
    assert_all_end(pids_in(batch))


def test_an_actor_that_always_exits_is_given_up(tmp_path):
    with RaySampler(factory(), Constant(), Faulty(tmp_path), max_restarts=1) as sampler:
        arm(tmp_path, "sys_exit", always=True)
        with pytest.warns(RuntimeWarning), pytest.raises(WorkerError, match="max_restarts=1"):
            one_each(sampler)


def test_a_hung_actor_is_replaced_after_the_timeout(tmp_path):
    with RaySampler(factory(), Constant(), Faulty(tmp_path), timeout=2) as sampler:
        arm(tmp_path, "hang")
        with pytest.warns(RuntimeWarning, match="longer than timeout=2 seconds"):
            assert_true_episodes(one_each(sampler, {"value": 1.0}), 1, action=1.0)
        assert_all_end(marks(tmp_path, "struck"))


def test_a_hang_without_a_timeout_warns_once_and_the_call_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_SECONDS_TO_WARN", 0.5)
    monkeypatch.setattr(pool, "_TIMES_THE_USUAL", 2)
    with RaySampler(factory(2), Constant(), Faulty(tmp_path)) as sampler:
        pids = one_each(sampler).episode_infos["pid"].tolist()
        arm(tmp_path, "wait")
        with pytest.warns(RuntimeWarning) as caught:
            future = sampler.request(2 * LENGTH, None)
            wait_until(lambda: len(caught))
            time.sleep(3 * pool.POLL_SECONDS)
            assert not future.done()
            (tmp_path / "go").touch()
            assert_true_episodes(future.result(), 2)
    [stuck], [warning] = marks(tmp_path, "struck"), caught
    assert str(warning.message).startswith(f"Worker {pids.index(stuck)} has not answered")
    assert "ray stack" in str(warning.message)


def test_ctrl_z_for_longer_than_the_timeout_kills_no_actor(ray, launch, tmp_path):
    program = launch(
        f"""
        import ray, warnings

        warnings.filterwarnings("error", "Worker")
        ray.init(address={ray.get_runtime_context().gcs_address!r}, logging_level="error")
        arm(here, "wait")
        with RaySampler(factory(), Constant(), Faulty(here), timeout=2) as sampler:
            print(sampler.obtain_samples(0, 1, None).n_steps)
        """
    )
    wait_until(lambda: marks(tmp_path, "struck"))
    time.sleep(0.1)
    program.send_signal(signal.SIGSTOP)
    time.sleep(2.5)
    program.send_signal(signal.SIGCONT)
    time.sleep(0.5)  # Ctrl-Z stops a local Ray's actors too, so they have no answer yet
    (tmp_path / "go").touch()
    output, errors = program.communicate(timeout=60)
    assert (program.returncode, output) == (0, "5\n"), errors


def test_a_pending_request_burns_no_cpu_and_ends_with_close(tmp_path):
    with RaySampler(factory(), Constant(), Faulty(tmp_path)) as sampler:
        arm(tmp_path, "hang")
        future = sampler.request(1, None)
        wait_until(lambda: marks(tmp_path, "struck"))
        before = time.process_time()
        time.sleep(1)
        assert time.process_time() - before < 0.2
    with pytest.raises(RuntimeError, match="closed before the request was done"):
        future.result(0)
    assert_all_end(marks(tmp_path, "struck"))


def test_ctrl_c_stops_the_call_and_the_sampler_goes_on():
    parent = os.getpid()

    def press_ctrl_c(observations):
        os.kill(parent, signal.SIGINT)
        time.sleep(600)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with RaySampler(factory(), Constant(), Faulty) as sampler:
            before = pids_in(one_each(sampler))
            with pytest.raises(KeyboardInterrupt):
                one_each(sampler, press_ctrl_c)
            assert_all_end(before)
            assert_true_episodes(one_each(sampler, Constant(2.0)), 1, action=2.0)
    finally:
        signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize(
    ("n_workers", "options", "room"),
    [
        (17, {}, 16),
        (3, {"num_cpus": 6}, 2),
        (1, {"num_gpus": 1}, 0),
        (1, {"resources": {"x": 1}}, 0),
    ],
)
def test_more_than_the_cluster_holds_is_refused(n_workers, options, room):
    with pytest.raises(ValueError, match=f"cannot place {n_workers} workers.*room for {room}"):
        RaySampler(factory(n_workers), Constant(), Faulty, actor_options=options)


def test_a_busy_cluster_is_waited_for_only_so_long(ray, monkeypatch):
    with RaySampler(factory(), Constant(), Faulty, actor_options={"num_cpus": 16}):
        wait_until(lambda: "CPU" not in ray.available_resources())
        monkeypatch.setattr(pool, "_SECONDS_TO_WARN_AT_FIRST", 0.1)  # waiting for room is no hang
        with pytest.raises(WorkerError, match=r"did not place worker 0.*placement_timeout"):
            RaySampler(factory(), Constant(), Faulty, placement_timeout=1)


def test_an_option_that_ray_does_not_know_is_named():
    with pytest.raises(ValueError, match="num_cores"):
        RaySampler(factory(), Constant(), Faulty, actor_options={"num_cores": 1})


def test_weights_are_stored_once_for_all_workers(ray, monkeypatch):
    with RaySampler(factory(3), Constant(), Faulty) as sampler:
        stored, put = [], ray.put
        monkeypatch.setattr(ray, "put", lambda value: stored.append(value) or put(value))
        batch = one_each(sampler, {"value": 1.0, "ballast": np.zeros(1_000_000)})
    assert len(stored) == 1
    assert_true_episodes(batch, 3, action=1.0)


def test_evaluate_gives_the_same_episodes():
    policy = RandomPolicy(spec_of("CartPole-v1"))
    batch = evaluate(policy, "CartPole-v1", 5, seed=1, n_workers=2, sampler_class=RaySampler)
    assert_batches_equal(batch, evaluate(policy, "CartPole-v1", 5, seed=1), dtypes=True)


def test_rollout_gives_the_same_episodes(tmp_path):
    (tmp_path / "on_ray.py").write_text(
        "def act(rows):\n"
        "    import os, ray\n"
        "    if ray.is_initialized() and ray.get_runtime_context().get_actor_id():\n"
        "        open(f'{os.path.dirname(__file__)}/struck.{os.getpid()}', 'w').close()\n"
        "    return (rows[:, 2] > 0).astype(int)\n"
    )
    command = ["rollout", "CartPole-v1", "--episodes", "4", "--ray", "--workers", "2"]
    policy, path = f"{tmp_path / 'on_ray.py'}:act", tmp_path / "episodes.traj"
    assert main([*command, "--policy", policy, "--save", str(path)]) == 0
    expected = evaluate(lambda rows: (rows[:, 2] > 0).astype(int), "CartPole-v1", 4, seed=0)
    assert_batches_equal(load(path), expected)
    assert len(marks(tmp_path, "struck")) == 2


def test_progress_is_shown(capsys):
    with RaySampler(factory(), Constant(), Faulty, progress=True) as sampler:
        assert_true_episodes(sampler.obtain_samples(0, 2 * LENGTH, None), 2)
    assert "Sampling" in capsys.readouterr().err


def test_workers_from_a_checkpoint_get_the_parent_s_registry(tmp_path, monkeypatch):
    class Looking(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"is_known": "Late-v0" in gymnasium.registry}

    with RaySampler(factory(2), Constant(), Looking(Faulty(tmp_path))) as sampler:
        save_checkpoint(tmp_path / "run", sampler=sampler)
    spec = gymnasium.envs.registration.EnvSpec("Late-v0", "tests.sampler.faults:Faulty")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with load_checkpoint(tmp_path / "run")["sampler"] as loaded:
        assert one_each(loaded).env_infos["is_known"].all()
