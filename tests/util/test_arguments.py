"""Every consumer treats the same bad argument alike."""

import numpy as np
import pytest

from trajkit.io import Dataset, to_minari
from trajkit.performance import EpisodeTracker
from trajkit.replay import ReplayBuffer
from trajkit.returns import discounted_returns, gae


def test_a_fraction_may_be_a_0_d_array_but_no_bool(make_trajectory_batch):
    batch = make_trajectory_batch(rewards=[1, 1])
    for take, expected in (
        (lambda value: ReplayBuffer(batch.env_spec, 4, discount=value).discount, 0.5),
        (lambda value: EpisodeTracker(value).update(batch).discounted_returns[0], 1.5),
        (lambda value: gae(batch, np.zeros(2), np.zeros(1), 1, value)[0][0], 1.5),
    ):
        assert take(np.array(0.5)) == expected
        for bad in (True, np.nan, -0.1, 1.1, "0.5", [0.5]):
            with pytest.raises(ValueError, match="must be a number from 0 to 1"):
                take(bad)


@pytest.mark.parametrize("consumer", ["replay", "returns", "dataset", "minari"])
def test_a_mapping_of_agents_is_refused(consumer, trajectory_batch, tmp_path, monkeypatch):
    if consumer == "minari":
        pytest.importorskip("minari")
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    consume = {
        "replay": ReplayBuffer(trajectory_batch.env_spec, 4).add,
        "returns": lambda batch: discounted_returns(batch, 0.5),
        "dataset": Dataset(tmp_path / "dataset", "a").append,
        "minari": lambda batch: to_minari(batch, "game-v0"),
    }[consumer]
    with pytest.raises(TypeError, match=r"the keys \['ann'\]\. \w+ each agent's"):
        consume({"ann": trajectory_batch})
