"""An env that goes wrong when told to, in real worker processes, which import this module."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil

from trajkit.sampler import WorkerFactory

LENGTH = 5


class Constant:
    """Its one parameter is its action."""

    def __init__(self, value=0.0):
        self.value = value

    def get_actions(self, observations):
        return np.full((len(observations), 1), self.value, np.float32), {}

    def set_param_values(self, values):
        self.value = values["value"]


class Faulty(gymnasium.Env):
    """Episodes of LENGTH steps, whose observations are filled with the step and rewards the task.

    On its third step it looks in `folder` for the faults that `arm` has left there.
    """

    def __init__(self, folder=None, width=1):
        self.observation_space = gymnasium.spaces.Box(0, LENGTH, (width,), np.float32)
        self.action_space = gymnasium.spaces.Box(-100, 100, (1,), np.float32)
        self.folder = folder and Path(folder)
        self.task = 0.0

    def set_task(self, task):
        self.task = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {"pid": os.getpid()}

    def step(self, action):
        self.steps += 1
        info = {}
        if self.steps == 3 and (fault := self._claim()):
            info = getattr(self, f"_{fault}")() or {}
        return self._observe(), self.task, self.steps == LENGTH, False, info

    def close(self):
        if self.folder:
            (self.folder / f"closed.{os.getpid()}").touch()
            if (self.folder / "stuck in close").exists():
                self._hang()

    def _observe(self):
        return np.full(self.observation_space.shape, self.steps, np.float32)

    def _claim(self):
        if self.folder is None:
            return None
        for path in self.folder.glob("always.*"):
            return path.suffix[1:]
        for path in self.folder.glob("once*"):
            with contextlib.suppress(FileNotFoundError):  # another worker came first
                path.rename(self.folder / f"struck.{os.getpid()}")
                return path.suffix[1:]
        return None

    def _raise(self):
        raise LookupError("the simulator has lost its marbles")

    def _kill(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def _exit(self):
        os._exit(7)

    def _sys_exit(self):
        sys.exit(7)

    def _hang(self):
        ctypes.PyDLL(None).sleep(600)  # in C, and holding the interpreter's lock

    def _wait(self):
        wait_until((self.folder / "go").exists)

    def _spawn(self):
        subprocess.Popen(["sleep", "600"])

    def _fork_and_kill(self):
        """The fork inherits the worker's socket, so the parent sees no end of file."""
        if not (pid := os.fork()):
            time.sleep(600)
            os._exit(0)
        (self.folder / f"fork.{pid}").touch()
        self._kill()

    def _kill_in_reply(self):
        _signal_in_reply(signal.SIGKILL)

    def _stop_in_reply(self):
        _signal_in_reply(signal.SIGSTOP)

    def _unpicklable_info(self):
        return {"thing": _Awkward(lambda: (str, (threading.Lock(),)))}

    def _unloadable_info(self):
        return {"thing": _Awkward(lambda: (int, ("no number",)))}


class _Awkward:
    def __init__(self, reduce):
        self._reduce = reduce

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        return self._reduce()


def _signal_in_reply(number):
    """Have this process signal itself when half of its next large array has been sent."""
    send = socket.socket.send

    def send_half(self, data, *flags):
        if len(data) < 100_000:
            return send(self, data, *flags)
        self.sendall(data[: len(data) // 2])
        os.kill(os.getpid(), number)

    socket.socket.send = send_half


def arm(folder, fault, *, always=False, times=1):
    """Make the Faulty envs of `folder` call their method `_<fault>`, so many times in all."""
    for name in ["always"] if always else [f"once{index}" for index in range(times)]:
        (folder / f"{name}.{fault}").touch()


def marks(folder, kind):
    """The ids of the processes that have left a mark: "struck", "closed" or "fork"."""
    return {int(path.suffix[1:]) for path in folder.glob(f"{kind}.*")}


def factory(n_workers=1, **options):
    return WorkerFactory(seed=0, n_workers=n_workers, max_episode_length=LENGTH, **options)


def pids_in(batch):
    return set(batch.episode_infos["pid"].tolist())


def assert_true_episodes(batch, count, *, action=0.0, task=0.0):
    """The batch is `count` whole episodes of Faulty, from this policy and this task."""
    assert batch.lengths.tolist() == [LENGTH] * count
    assert (np.tile(np.arange(LENGTH), count) == batch.observations.T).all()
    assert (batch.last_observations == LENGTH).all()
    assert (batch.actions == action).all()
    assert (batch.rewards == task).all()
    assert batch.terminals.sum() == len(set(batch.provenance["episode_id"])) == count


def is_running(pid):
    """A process shows as a zombie once its main thread ends, but ends only with its last."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} seconds in vain"
        time.sleep(0.01)


def assert_all_end(pids):
    assert pids
    wait_until(lambda: not any(map(is_running, pids)), 30)


def output_of(program):
    """What a program that ends well prints. Workers share its pipes, so they have ended too."""
    output, errors = program.communicate(timeout=60)
    assert (program.returncode, errors) == (0, "")
    return output


def descendants(program):
    return {child.pid for child in psutil.Process(program.pid).children(recursive=True)}
