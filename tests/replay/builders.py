"""Small batches whose observations can be read at a glance."""

import numpy as np
from gymnasium import spaces

from trajkit import EnvSpec
from trajkit.data import _columns as columns
from trajkit.testing import make_trajectory_batch

SPEC = EnvSpec(spaces.Box(-np.inf, np.inf, ()), spaces.Discrete(3))


def counted(frames, ending="terminal", rewards=1.0, *, start=0, episode=0, **fields):
    """One trajectory with provenance. `frames` are its observations, and then its last."""
    frames = np.array(frames, fields.pop("dtype", np.float32))
    return make_trajectory_batch(
        [len(frames) - 1],
        ending,
        SPEC,
        rewards,
        start_steps=start,
        provenance={"episode_id": episode},
        observations=frames[:-1],
        last_observations=frames[-1:],
        **fields,
    )


def every_step(buffer):
    """A sample's columns, with one row for each stored step, oldest first."""
    sample = buffer.sample(30 * len(buffer))
    ids, rows = np.unique(sample.indices, return_index=True)
    assert len(ids) == len(buffer)
    return type(sample)(**columns.take(vars(sample), rows))
