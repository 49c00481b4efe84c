"""Small batches whose observations can be read at a glance."""

import numpy as np
from gymnasium import spaces

from trajkit import EnvSpec
from trajkit.data import _columns as columns
from trajkit.testing import make_trajectory_batch

SPEC = EnvSpec(spaces.Box(-np.inf, np.inf, ()), spaces.Discrete(3))
POINT = spaces.Box(-np.inf, np.inf, (2,))
GOALS = EnvSpec(
    spaces.Dict(observation=spaces.Box(-1, 1, (3,)), achieved_goal=POINT, desired_goal=POINT),
    spaces.Discrete(3),
)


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


def in_stream(batch, stream, lane_steps):
    """The batch with the provenance that lets sequences cross its episodes."""
    more = {"stream_id": np.full(len(batch), stream), "lane_step": np.array(lane_steps, ndmin=1)}
    return batch.replace(provenance={**batch.provenance, **more})


def goal_episodes(lengths, ending="timeout", **options):
    """Episodes of one lane, one after another, with a state."""
    states = {"state": np.arange(2.0 * sum(lengths)).reshape(-1, 2)}
    batch = make_trajectory_batch(
        lengths, ending, GOALS, provenance={"lane": 0}, agent_infos=states, **options
    )
    return in_stream(batch, 7, np.cumsum(lengths) - lengths)


def near(achieved, desired, _):
    return -np.abs(achieved - desired).sum(-1)


def on_device(batch, device):
    """The batch as a sampler with `on_device=True` gives it."""
    fields = batch._fields()
    for name in fields.keys() & {"observations", "last_observations", "next_observations"}:
        fields[name] = columns.to_device(fields[name], device)
    for name in ("actions", "env_infos", "agent_infos"):
        fields[name] = columns.to_device(fields[name], device)
    if history := fields.get("history"):
        fields["history"] = {
            key: part if key == "reward" else columns.to_device(part, device)
            for key, part in history.items()
        }
    return type(batch)._trusted(batch.env_spec, **fields)


def as_arrays(sample):
    return type(sample)(**columns.fetch(vars(sample)))


def every_step(buffer):
    """A sample's columns, with one row for each stored step, oldest first."""
    sample = as_arrays(buffer.sample(30 * len(buffer)))
    ids, rows = np.unique(sample.indices, return_index=True)
    assert len(ids) == len(buffer)
    return type(sample)(**columns.take(vars(sample), rows))
