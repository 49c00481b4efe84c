"""MultiprocessingSampler in whole programs: how they start, are interrupted and end."""

import os
import signal
import sys

import pytest

from tests.sampler.faults import assert_all_end, descendants, marks, output_of, wait_until


def test_a_script_needs_no_main_guard_and_no_close(launch, tmp_path):
    program = launch("""
        import gymnasium
        print("top")

        class Mine(Faulty):
            def set_task(self, task):
                print("in a worker")
                self.task = SCALE * task

        SCALE = 2
        gymnasium.register("Mine-v0", Mine, kwargs={"folder": str(here)})
        sampler = MultiprocessingSampler(factory(), lambda rows: rows * 0 + SCALE, "Mine-v0")
        batch = sampler.obtain_samples(0, 1, None, SetTaskUpdate("Mine-v0", 4.0))
        assert_true_episodes(batch, 1, action=2, task=8)
    """)
    assert output_of(program) == "top\nin a worker\n"
    assert_all_end(marks(tmp_path, "closed"))


def test_a_sampler_works_in_a_pool_of_runs(launch):
    program = launch("""
        import multiprocessing

        class Mine(Faulty):
            pass

        def run(value):
            with MultiprocessingSampler(factory(), Constant(value), Mine) as sampler:
                return sampler.obtain_samples(0, 1, None)

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert_true_episodes(pool.apply(run, [2.0]), 1, action=2.0)
    """)
    output_of(program)


def test_a_program_can_exit_with_a_request_pending(launch, tmp_path):
    program = launch("""
        sampler = MultiprocessingSampler(factory(), Constant(), Faulty(here))
        arm(here, "hang")
        sampler.request(1, None)
        wait_until(lambda: marks(here, "struck"))
    """)
    output_of(program)
    assert_all_end(marks(tmp_path, "struck"))


def test_ctrl_c_stops_the_call_and_the_sampler_goes_on(launch, tmp_path):
    program = launch("""
        sampler = MultiprocessingSampler(factory(2), Constant(), Faulty(here))
        arm(here, "hang")
        try:
            sampler.obtain_exact_trajectories(1, {"value": 3.0})
        except KeyboardInterrupt:
            assert not is_running(*marks(here, "struck"))
        assert_true_episodes(sampler.obtain_exact_trajectories(1, None), 2, action=3.0)
        arm(here, "hang")
        sampler.obtain_exact_trajectories(1, None)
    """)
    for count in (1, 2):
        wait_until(lambda: len(marks(tmp_path, "struck")) == count)  # noqa: B023
        workers = descendants(program)
        os.killpg(program.pid, signal.SIGINT)  # as a terminal does
    errors = program.communicate(timeout=60)[1]
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
    assert_all_end(workers)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, a thread has to notice")
def test_nothing_outlives_a_killed_parent(launch, tmp_path):
    program = launch("""
        sampler = MultiprocessingSampler(factory(2), Constant(), Faulty(here))
        arm(here, "spawn", times=2)
        sampler.obtain_exact_trajectories(1, None)
        if not (fork := os.fork()):  # as a DataLoader makes; it must not keep the workers alive
            wait_until((here / "go").exists)
            os._exit(0)
        for path in here.glob("struck.*"):
            path.unlink()
        print(fork)
        arm(here, "hang")
        sampler.obtain_exact_trajectories(1, None)
    """)
    fork = int(program.stdout.readline())
    wait_until(lambda: marks(tmp_path, "struck"))
    others = descendants(program) - {fork}
    assert len(others) == 4  # a hung worker, an idle one, and a child of each
    program.kill()
    assert_all_end(others)
    (tmp_path / "go").touch()
    assert_all_end({fork})


def test_a_fork_that_exits_leaves_the_workers_alone(launch):
    program = launch("""
        with MultiprocessingSampler(factory(), Constant(), Faulty) as sampler:
            before = pids_in(sampler.obtain_samples(0, 1, None))
            if not (fork := os.fork()):
                sys.exit()
            os.waitpid(fork, 0)
            print(pids_in(sampler.obtain_samples(0, 1, None)) == before)
    """)
    assert output_of(program) == "True\n"


def test_a_full_dev_shm_breaks_nothing(launch, with_tiny_shm):
    code = """
        import shutil
        Path("/dev/shm/filler").write_bytes(bytes(os.sysconf("SC_PAGE_SIZE")))
        print(shutil.disk_usage("/dev/shm").free)
        with MultiprocessingSampler(factory(), Constant(), Faulty(width=500_000)) as sampler:
            batch = sampler.obtain_samples(0, 10, {"value": 1.0, "ballast": np.ones(1_000_000)})
        assert_true_episodes(batch, 2, action=1.0)
    """
    assert output_of(launch(code, *with_tiny_shm)) == "0\n"
