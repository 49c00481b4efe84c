"""Custom spaces of sentences are stored as Text."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from trajkit import EnvSpec, TimeStepBatch, TrajectoryBatch, load, save
from trajkit.io import Dataset, from_minari, to_minari
from trajkit.replay import ReplayBuffer
from trajkit.testing import make_sampler


class Sentences(spaces.Space):
    def sample(self):
        return "go"

    def contains(self, x):
        return isinstance(x, str)


def talk(*sentences):
    """One step between two sentences, in a space that does not declare its dtype."""
    first, last = ((np.array([text]), np.zeros(1, int)) for text in sentences)
    spec = EnvSpec(spaces.Tuple([Sentences(), spaces.Discrete(2)]), Sentences())
    return TrajectoryBatch(spec, first, last, np.array(["a"]), np.ones(1), {}, {}, [2], [1])


def minigrid():
    pytest.importorskip("minigrid")
    with make_sampler(
        lambda observations: np.zeros(len(observations["direction"]), int),
        lambda: gymnasium.make("minigrid:MiniGrid-Fetch-5x5-N2-v0", max_steps=4),
    ) as sampler:
        return sampler.obtain_exact_trajectories(2, None)


@pytest.mark.parametrize(
    ("make", "key"), [(minigrid, "mission"), (lambda: talk("é " * 900, "去"), 0)]
)
def test_every_kind_of_file(path, make, key):
    batch = make()
    own = batch.env_spec.observation_space[key]
    buffer = ReplayBuffer(batch.env_spec, 100)
    buffer.add(batch)
    save(buffer, path)
    assert set(load(path).sample(9).observations[key]) <= set(batch.observations[key])

    save(TimeStepBatch.from_trajectory_batch(batch), path)
    assert load(path).next_observations[key].tolist() == batch.next_observations[key].tolist()

    save(batch, path)
    loaded = load(path)
    space = loaded.env_spec.observation_space[key]
    assert isinstance(space, spaces.Text)
    assert all(map(space.contains, [*batch.observations[key], *batch.last_observations[key]]))
    assert loaded == batch.replace(env_spec=loaded.env_spec)
    assert batch.env_spec.observation_space[key] is own

    path.unlink()
    for _ in range(2):
        Dataset(path, "a").append(batch)
    assert Dataset(path)[:] == TrajectoryBatch.concatenate(loaded, loaded)


def test_minari(tmp_path, monkeypatch):
    pytest.importorskip("minari", minversion="0.6")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    loaded = from_minari(to_minari([talk("a b", "c"), talk("d", "e!")], "talk-v0"))
    assert loaded.last_observations[0].tolist() == ["c", "e!"]
