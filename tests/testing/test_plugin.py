"""The plugin as another project gets it: through the entry point, in a pytest of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

from trajkit.testing import AWKWARD_CASES


def run(directory, arguments, **files):
    for name, text in files.items():
        (directory / f"{name}.py").write_text(textwrap.dedent(text))
    environment = {key: value for key, value in os.environ.items() if "PYTEST" not in key}
    result = subprocess.run(
        [sys.executable, *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )
    return result.stdout + result.stderr


PROJECT = """
    import numpy as np
    from trajkit import TimeStepBatch, TrajectoryBatch, log_performance
    from trajkit.policies import RandomPolicy

    def test_data(env_spec, traj_data, timestep_data, trajectory_batch, make_trajectory_batch):
        assert TrajectoryBatch(**traj_data).n_steps == len(TimeStepBatch(**timestep_data))
        assert trajectory_batch.env_spec == make_trajectory_batch([2]).env_spec == env_spec

    def test_cases(any_trajectory_batch):
        assert TrajectoryBatch.concatenate(*any_trajectory_batch.split()) == any_trajectory_batch

    def test_log(make_trajectory_batch, performance_log):
        log_performance(0, make_trajectory_batch(rewards=[[1, 2], [5]]), 0.5)
        assert performance_log.rows()[0]["Evaluation/AverageReturn"] == 4

    def test_critic(probe_env, make_sampler):
        batch = make_sampler(RandomPolicy(probe_env), probe_env).obtain_samples(0, 64, None)
        done = batch.terminals | batch.timeouts  # the bug
        q = np.zeros((4, 2))
        for _ in range(4):
            future = q[batch.next_observations.argmax(1)].max(1)
            q[batch.observations.argmax(1), batch.actions] = batch.rewards + 0.9 * ~done * future
        probe_env.assert_solved(discount=0.9, q_value=lambda o, a: q[o.argmax(1), a])
"""


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["-n", "2"]], ids=["plain", "xdist"])
def test_a_project_with_no_conftest_finds_its_timeout_bug(tmp_path, options):
    if options:
        pytest.importorskip("xdist")
    output = run(tmp_path, ["-m", "pytest", "-q", *options], test_project=PROJECT)
    assert f"1 failed, {2 + len(AWKWARD_CASES) + 4} passed in" in output, output
    assert "test_critic[Timeout]" in output
    assert "a TIMEOUT is treated as TERMINAL" in output


def test_a_project_that_does_not_use_it_is_left_alone(tmp_path):
    output = run(
        tmp_path,
        ["-m", "pytest", "-q", "-W", "error", "-p", "early"],
        early="""
            import pytest

            @pytest.fixture(scope="session")
            def env_spec():
                return "early"

            @pytest.fixture(name="traj_data", params=[1, 2])
            def renamed(request):
                return request.param
        """,
        conftest="""
            import pytest

            @pytest.fixture
            def make_sampler():
                return "conftest"
        """,
        test_project="""
            import sys

            def test_own_fixtures_win(env_spec, traj_data, make_sampler):
                assert (env_spec, make_sampler) == ("early", "conftest") and traj_data in (1, 2)

            def test_nothing_is_used_or_loaded(request):
                assert request.config.pluginmanager.has_plugin("trajkit")
                assert "performance_log" not in request.fixturenames
                heavy = {"akro", "cloudpickle", "dowel", "gym", "gymnasium", "numba", "torch"}
                assert not heavy & sys.modules.keys()
        """,
    )
    assert "3 passed in" in output, output


def test_builders_and_checks_need_neither_pytest_nor_hypothesis(tmp_path):
    script = """
        import sys

        sys.modules.update(pytest=None, _pytest=None, hypothesis=None)
        from trajkit import policies, sampler, testing
        from trajkit.testing.probes import ActionProbe

        batch = testing.make_trajectory_batch()
        testing.assert_batches_equal(batch, batch)
        testing.check_env(ActionProbe)
        testing.check_policy(policies.RandomPolicy(batch.env_spec), batch)
        testing.check_worker(sampler.DefaultWorker)
        print("checked")
        import trajkit.testing.strategies
    """
    output = run(tmp_path, ["script.py"], script=script)
    assert output.startswith("checked"), output
    assert "Install trajkit[testing]" in output
