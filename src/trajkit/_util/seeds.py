"""Deriving a random stream for each purpose from one seed."""

import numpy as np

ENVS, POLICY, GLOBALS, RESTART, EPISODE, STREAM_ID, RANK = range(7)


def seed_sequence(seed: int | None, *key: int) -> np.random.SeedSequence:
    """The stream of `seed` that `key` names. With no seed, a new one each time."""
    return np.random.SeedSequence(seed, spawn_key=key)


def stream_id(seed: int | None, worker_number: int) -> int:
    """A worker's number in `provenance["stream_id"]`, with room to add an episode id."""
    return int(seed_sequence(seed, worker_number, STREAM_ID).generate_state(1, np.uint64)[0]) >> 2


def derived_seed(seed: int | None, *key: int) -> int:
    """A seed from that stream, small enough for a simulator that takes only an int32."""
    return int(seed_sequence(seed, *key).generate_state(1)[0] >> 1)
