"""Samplers among threads, forks, Ctrl-C, Ctrl-Z and envs that hang."""

import functools
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.sampler import faults
from tests.sampler.faults import arm, descendants, marks, output_of, wait_until
from tests.sampler.parts import Constant, Counting, Drawing, fragments, value
from trajkit import evaluate
from trajkit._processes import pool
from trajkit._util import global_generators
from trajkit.sampler import CentralSampler, LocalSampler, MultiprocessingSampler, VecSampler
from trajkit.testing import make_sampler

PROCESSES = [MultiprocessingSampler, CentralSampler]


@pytest.fixture
def quick_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def generators():
    torch = sys.modules.get("torch")
    name, keys, *rest = np.random.get_state()
    own = np.random.get_bit_generator(), name, keys.tobytes(), rest
    return random.getstate(), own, torch and torch.get_rng_state().numpy().tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [LocalSampler, VecSampler, *PROCESSES])
def test_threads_take_turns_at_one_sampler(kind, quick_switches):
    def sample(number):
        for _ in range(60):
            batch = sampler.obtain_samples(0, 1, value(number))
            assert set(batch.actions.ravel()) == {number}
            assert (batch.next_observations == batch.observations + 1).all()

    with make_sampler(Constant(), Counting(7), kind, n_workers=2, **fragments(2, 5)) as sampler:
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(sample, [1, 2, 3]))
        assert sampler.total_env_steps == 3 * 60 * 20


def test_samplers_in_threads_leave_the_callers_generators_as_they_were(quick_switches):
    pytest.importorskip("torch")
    meeting = threading.Barrier(2, timeout=30)

    class Meeting(Drawing):
        def reset(self, **options):
            meeting.wait()  # so both are inside a call, and neither may wait for the other's end
            return super().reset(**options)

    def sample(seed):
        with make_sampler(Constant(), lambda: Meeting(10**6), seed=seed, **fragments()) as sampler:
            for _ in range(200):
                sampler.obtain_samples(0, 1, None)
        evaluate(Constant(), Drawing, 20, seed=seed)

    np.random.normal()  # leaves a spare one
    before = generators()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(sample, [1, 2]))
    assert generators() == before


def test_ctrl_c_at_any_instruction_of_the_swap_leaves_the_callers_generators(monkeypatch):
    pytest.importorskip("torch")
    # Unlike a signal, a trace function can raise just before a `with` lets go of its lock.
    monkeypatch.setattr(global_generators._swaps, "lock", threading.RLock())

    def interrupt_at(count):
        def trace(frame, event, argument):
            nonlocal count
            if frame.f_code.co_filename != global_generators.__file__:
                return None
            if event in ("call", "line", "return") and (count := count - 1) == 0:
                raise KeyboardInterrupt
            return trace

        return trace

    np.random.normal()
    before, n_interrupted = generators(), 0
    with make_sampler(Constant(), Drawing, **fragments()) as sampler:
        while True:
            sampler.obtain_samples(0, 1, None)
            sys.settrace(interrupt_at(n_interrupted + 1))
            try:
                sampler.obtain_samples(0, 1, None)
                break
            except KeyboardInterrupt:
                n_interrupted += 1
            finally:
                sys.settrace(None)
            assert generators() == before, f"at event {n_interrupted}"
    assert n_interrupted > 40


@pytest.mark.slow
def test_real_interrupts_at_random_moments(launch):
    program = launch(
        """
        import random, numpy as np, torch
        from tests.sampler.parts import Drawing, Constant
        from tests.sampler.test_threads_and_signals import generators
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        workers = factory(worker_class=FragmentWorker, worker_args=dict(n_envs=1))
        sampler = LocalSampler(workers, Constant(), Drawing)
        before, rng, n_changed = generators(), random.Random(0), 0
        for _ in range(1000):
            sampler.obtain_samples(0, 1, None)
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
                for _ in range(50):
                    sampler.obtain_samples(0, 1, None)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                n_changed += generators() != before
        print(n_changed)
        """
    )
    assert program.communicate(timeout=100)[0] == "0\n"


def test_a_forked_child_cannot_take_its_parents_workers(launch):
    program = launch(
        """
        import warnings
        warnings.simplefilter("error", RuntimeWarning)
        for kind in MultiprocessingSampler, CentralSampler, LocalSampler:
            with kind(factory(), Constant(), Faulty) as sampler:
                workers = pids_in(sampler.obtain_samples(0, 1, None))
                if not (pid := os.fork()):
                    try:
                        print(sampler.obtain_samples(0, 1, None).n_steps)
                    except RuntimeError as error:
                        print(error)
                    sampler.close()
                    os._exit(0)
                os.waitpid(pid, 0)
                assert pids_in(sampler.obtain_samples(0, 1, None)) == workers
        """
    )
    *refusals, local = output_of(program).splitlines()
    assert len(refusals) == 2 and all("was forked from" in line for line in refusals)
    assert local == "5"


@pytest.mark.slow
@pytest.mark.parametrize("kind", PROCESSES)
def test_ctrl_z_for_longer_than_the_timeout_kills_no_worker(kind, launch, tmp_path):
    program = launch(
        f"""
        class Talkative(Faulty):
            def _wait(self):
                super()._wait()
                return dict(ballast=np.ones(500_000))

        arm(here, "wait")
        with {kind.__name__}(factory(), Constant(), lambda: Talkative(here), timeout=2) as sampler:
            print(sampler.obtain_samples(0, 1, None).n_steps)
        """
    )
    wait_until(lambda: marks(tmp_path, "struck"))
    assert marks(tmp_path, "struck") == descendants(program)
    program.send_signal(signal.SIGSTOP)
    (tmp_path / "go").touch()
    time.sleep(2.5)
    program.send_signal(signal.SIGCONT)
    assert output_of(program) == "5\n"


@pytest.mark.slow
@pytest.mark.parametrize("kind", PROCESSES)
def test_a_hang_without_a_timeout_warns_with_the_workers_stack(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_SECONDS_TO_WARN", 0.5)
    monkeypatch.setattr(pool, "_TIMES_THE_USUAL", 2)
    with kind(
        faults.factory(2), faults.Constant(), functools.partial(faults.Faulty, tmp_path)
    ) as sampler:
        pids = sampler.obtain_exact_trajectories(1, None).episode_infos["pid"].tolist()
        arm(tmp_path, "hang")
        with pytest.warns(RuntimeWarning) as caught:
            future = sampler.request(10, None)
            wait_until(lambda: len(caught))
            [stuck] = marks(tmp_path, "struck")
            assert not future.done()  # asking for its stack has not woken it
            os.kill(stuck, signal.SIGKILL)
            faults.assert_true_episodes(future.result(), 2)
    message = str(caught[0].message)
    assert message.startswith(f"Worker {pids.index(stuck)} has not answered")
    assert "faults.py" in message and "in _hang" in message


def test_close_from_another_thread_ends_a_call(tmp_path):
    env = functools.partial(faults.Faulty, tmp_path)
    sampler = MultiprocessingSampler(faults.factory(), faults.Constant(), env)
    arm(tmp_path, "hang")
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(sampler.obtain_samples, 0, 1, None)
        wait_until(lambda: marks(tmp_path, "struck"))
        sampler.close()
        assert "closed before" in str(call.exception())
    faults.assert_all_end(marks(tmp_path, "struck"))
