"""A worker's global generators go on from their state."""

import pickle
import random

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
