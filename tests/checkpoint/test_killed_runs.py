"""A run that is killed at five random moments ends with the bits of one that never was."""

import os
import pickle
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoint.runs import N_ITERATIONS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def start(name, directory):
    command = [sys.executable, "-m", "tests.checkpoint.runs", name, str(directory)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)


@pytest.mark.parametrize("name", ["Ppo", "Dqn", "Atari"])
def test_five_kills(name, tmp_path):
    unbroken, broken, rng = tmp_path / "unbroken", tmp_path / "broken", random.Random(name)
    for iteration in sorted(rng.sample(range(1, N_ITERATIONS - 8), 5)):
        with start(name, broken) as program:
            while int(program.stdout.readline()) < iteration:
                pass
            time.sleep(rng.uniform(0, 0.01))
            os.kill(program.pid, signal.SIGKILL)
        assert program.returncode == -signal.SIGKILL and not (broken / "result").exists()
    for directory in unbroken, broken:
        with start(name, directory) as program:
            assert int(program.stdout.read().split()[-1]) == N_ITERATIONS
        assert program.returncode == 0
    expected, actual = (pickle.loads((each / "result").read_bytes()) for each in (unbroken, broken))
    assert expected
    np.testing.assert_equal(actual, expected)
    log = (unbroken / "progress.csv").read_bytes()
    assert log.count(b"\n") == N_ITERATIONS + 1 and (broken / "progress.csv").read_bytes() == log
