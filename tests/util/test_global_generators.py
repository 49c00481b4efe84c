"""A worker's global generators go on from their state."""

import pickle
import random
import subprocess
import sys

import numpy as np
import pytest

from trajkit._util.global_generators import GlobalStreams

torch = pytest.importorskip("torch")


def draw():
    return random.random(), np.random.normal(), torch.rand(1).item()


@pytest.mark.parametrize("before", [None, list, draw, lambda: random.gauss(0, 1)])
@pytest.mark.parametrize("after", [list, draw, lambda: random.gauss(0, 1)])
def test_streams_go_on_from_their_state(before, after):
    streams = GlobalStreams(np.random.SeedSequence(0))
    if before:
        streams.run(before)
    copy = GlobalStreams.from_state(pickle.loads(pickle.dumps(streams.state())))
    for function in after, after, draw, draw:
        assert copy.run(function) == streams.run(function)


@pytest.mark.slow
def test_a_run_that_imports_torch_has_its_own_generator():
    program = (
        "import numpy, trajkit._util.global_generators as own\n"
        "def seed():\n"
        "    import torch\n"
        "    return torch.initial_seed()\n"
        "streams = [own.GlobalStreams(numpy.random.SeedSequence(0)) for _ in range(2)]\n"
        "assert streams[0].run(seed) == streams[1].run(seed) != seed()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
