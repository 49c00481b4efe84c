"""Pickles, and the plain state that they and saved files hold."""

import copy
import pickle

import numpy as np
import pytest

from tests.replay.builders import SPEC, counted, every_step, in_stream
from tests.stored import V0_1, V0_2
from trajkit import load
from trajkit.data import _columns as columns
from trajkit.replay import PrioritizedReplayBuffer, ReplayBuffer
from trajkit.replay._shared import from_contents
from trajkit.testing import make_awkward_batch, make_trajectory_batch

NESTED = make_awkward_batch("dict").env_spec
PIECES = make_trajectory_batch([9, 14, 12], "timeout", NESTED, provenance=True).chunk(2).split()


class Named(PrioritizedReplayBuffer):
    def __init__(self, name):
        super().__init__(SPEC, 5)
        self.name = name


def used(kind=PrioritizedReplayBuffer, **options):
    """Wrapped around, in mid-episode, and with a sample that awaits its priorities."""
    options |= {"env_infos": ["foo"], "keep_prev": True, "seed": 0}
    buffer = kind(NESTED, 11, n_step=3, frame_stack=2, **options)
    for piece in PIECES[:8]:
        buffer.add(piece)
        buffer.update_priorities(buffer.sample(3).indices, [0.5, 2, 7])
    return buffer


def future_of(buffer):
    buffer.update_batch_priorities([3, 4, 9])
    results = []
    for piece in PIECES[8:]:
        buffer.add(piece)
        results += [vars(buffer.sample(5)), vars(buffer.sample_sequences(3, 2, 1))]
        results.append(buffer.sample_trajectories(2)._fields())
    return results


@pytest.mark.parametrize(
    "make",
    [used, lambda: used(ReplayBuffer), lambda: used(beta=lambda steps: steps / 100)],
    ids=["prioritized", "uniform", "lambda"],
)
@pytest.mark.parametrize(
    "clone",
    [
        lambda buffer: pickle.loads(pickle.dumps(buffer)),
        copy.deepcopy,
        copy.copy,
        lambda buffer: from_contents(NESTED, buffer._contents()),
    ],
    ids=["pickle", "deepcopy", "copy", "state"],
)
def test_a_clone_goes_on_exactly_as_the_original(make, clone):
    buffer = make()
    twin = clone(buffer)
    assert type(twin) is type(buffer)
    assert columns.equal(future_of(twin), future_of(buffer))


def test_a_pickle_holds_only_what_has_been_added():
    buffer = PrioritizedReplayBuffer(SPEC, 10**6, seed=0)
    empty = pickle.loads(pickle.dumps(buffer))
    for each in (buffer, empty):
        each.add(counted([0, 1, 2]))
    assert len(pickle.dumps(buffer)) < 5000
    assert columns.equal(vars(empty.sample(9)), vars(buffer.sample(9)))


def test_a_subclass_keeps_its_class_and_attributes():
    twin = pickle.loads(pickle.dumps(Named("demonstrations")))
    assert (type(twin), twin.name, twin.capacity) == (Named, "demonstrations", 5)


def test_a_pickle_of_version_1_opens_and_goes_on():
    """Never regenerate the file. It had frames 1 to 6, of which it holds the last 4 steps."""
    buffer = pickle.loads((V0_1 / "buffer_v1.pickle").read_bytes())
    assert buffer.sample(6).indices.tolist() == [4, 3, 3, 1, 2, 1]
    buffer.add(counted([6, 7], start=5))
    steps = every_step(buffer)
    assert steps.observations.tolist() == [[2, 3], [3, 4], [4, 5], [5, 6]]
    assert steps.rewards.tolist() == [1.5, 1.5, 1.5, 1]
    assert steps.weights.tolist() == [1, 0.5, 0.25, 0.25]
    assert steps.env_infos["foo"].tolist() == [2, 3, 4, 0]


@pytest.mark.parametrize("name", ["buffer_v2.pickle", "buffer_v2.traj"])
def test_version_2_opens_and_goes_on(name):
    """Never regenerate the files. Stream 9 had 1-4, then 10-11 and a lost end; 8 had 20-21."""
    path = V0_2 / name
    buffer = load(path) if name.endswith("traj") else pickle.loads(path.read_bytes())
    assert buffer.sample(6).indices.tolist() == [5, 3, 4, 2, 2, 2]
    runs = buffer.sample_sequences(50, 4, cross_episodes=True)
    assert runs.next_observations[runs.indices.argmin()].tolist() == [
        [2, 3],
        [3, 4],
        [10, 11],
        [11, 0],
    ]
    assert not buffer.sample_trajectories(30).last_observation_known.all()
    buffer.add(in_stream(counted([30, 31], episode=2), 9, 5))
    buffer.add(in_stream(counted([21, 22], start=1), 8, 1))
    runs = buffer.sample_sequences(50, 2, cross_episodes=True)
    pairs = {tuple(run) for run in runs.observations[..., 1].tolist()}
    assert pairs == {(10, 11), (11, 30), (20, 21), (21, 0), (30, 0)}


def test_a_state_is_of_version_1_unless_it_needs_more():
    assert used()._contents()["version"] == 1
    state = load(V0_2 / "buffer_v2.traj")._contents()
    assert state["version"] == 2
    for links in (
        [0, -1, -1, -1, -1],
        [-1, 9, -1, -1, -1],
        [2, -1, -1, -1, -1],
        [-1, 3, -1, -1, -1],
    ):
        bad = changed(state, ("steps", "next_episode"), lambda _, links=links: np.array(links))
        with pytest.raises(ValueError, match="next_episode must"):
            from_contents(SPEC, bad)


def test_a_newer_version_says_so():
    with pytest.raises(ValueError, match="newer trajkit, as version 3"):
        from_contents(NESTED, {**used()._contents(), "version": 3})


def changed(state, path, change):
    state = columns.map_leaves(lambda leaf: leaf, state)
    parent = state
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = change(parent[path[-1]])
    return state


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        (("kind",), lambda _: "uniform", "must be a dict with the keys"),
        (("total_steps",), lambda _: 3, "batch dimension"),
        (("generator",), np.zeros_like, "PCG64"),
        (("last_indices",), lambda ids: ids + 100, "last_indices"),
        (("options", "frame_stack"), lambda _: 3, "frames must be an array"),
        (("observations", "img"), lambda img: img[1:], "batch dimension of observations"),
        (("steps", "frames"), lambda frames: frames + 100, "rows of observations"),
        (("steps", "frames"), lambda frames: frames[::-1], "must follow from"),
        (("steps", "next"), np.zeros_like, "positions of later steps"),
        (("steps", "step_types"), lambda types: types * 0 + 2, "join two episodes"),
        (("steps", "rewards"), lambda rewards: rewards * np.nan, "must be finite"),
        (("priorities", "masses"), np.negative, "masses must be from 0"),
        (("priorities", "top_mass"), lambda _: np.inf, "top_mass"),
    ],
)
def test_a_bad_state_is_refused(path, change, message):
    with pytest.raises(ValueError, match=message):
        from_contents(NESTED, changed(used()._contents(), path, change))


def test_any_damage_gives_an_error_or_a_working_buffer():
    state = used()._contents()
    paths = {path[:end] for path, _ in columns.leaves(state) for end in range(1, len(path) + 1)}
    values = [None, -1, 0, 2**70, 0.5, "text", {}, [[]], np.ones(11), np.ones((11, 3), int)]
    changes = [lambda _, value=value: value for value in values]
    changes.append(lambda old: np.roll(old, 1) if isinstance(old, np.ndarray) else (old,))
    for path in sorted(paths):
        for change in changes:
            try:
                buffer = from_contents(NESTED, changed(state, path, change))
            except (ValueError, MemoryError):
                continue
            assert len(buffer) == 11
            assert buffer.sample_trajectories(3).replace().n_steps >= 3
            assert len(buffer.sample_sequences(3, 2, 2)) == 3
