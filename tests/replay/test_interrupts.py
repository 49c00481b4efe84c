"""Ctrl-C at any line of an update leaves all of it or none."""

import copy
import itertools
import os
import sys

import numpy as np
import pytest

import trajkit
from tests.replay.builders import SPEC, counted
from trajkit.data import _columns as columns
from trajkit.replay import PrioritizedReplayBuffer

SOURCE = os.path.dirname(trajkit.__file__)
IDS = np.arange(3)
UPDATES = {
    "priorities": lambda buffer: buffer.update_priorities(IDS, [5, 6, 7]),
    "infos": lambda buffer: buffer.update_agent_infos(IDS, {"a": IDS + 1.0, "b": IDS + 2.0}),
    "new info": lambda buffer: buffer.update_agent_infos(IDS, {"a": IDS + 1.0, "new": IDS}),
}


def is_interrupted(update, buffer, line):
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(f"{SOURCE}/replay") else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        update(buffer)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def future_of(buffer):
    buffer.add(counted([7, 8], episode=1))  # at the highest priority so far
    return vars(buffer.sample(30))


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_an_update_is_all_or_nothing(update):
    start = PrioritizedReplayBuffer(SPEC, 4, agent_infos=["a", "b", "new"], seed=0)
    start.add(counted([1, 2, 3, 4], agent_infos={"a": np.zeros(3), "b": np.zeros(3)}))
    updated = copy.deepcopy(start)
    update(updated)
    outcomes, seen = [future_of(copy.deepcopy(start)), future_of(updated)], set()
    for line in itertools.count():
        if not is_interrupted(update, buffer := copy.deepcopy(start), line):
            break
        found = future_of(buffer)
        seen.add(tuple(columns.equal(found, outcome) for outcome in outcomes))
        while buffer._lock._is_owned():  # a trace can raise where a signal cannot
            buffer._lock.release()
    assert seen == {(True, False), (False, True)}
