import pytest

from trajkit.replay import ReplayBuffer
from trajkit.testing import make_trajectory_batch


@pytest.mark.slow
def test_buffers_with_one_seed_draw_differently_on_each_rank(monkeypatch):
    batch = make_trajectory_batch(rewards=[range(40)])

    def draw():
        (buffer := ReplayBuffer(batch.env_spec, 100, seed=0)).add(batch)
        return buffer.sample(16).rewards.tobytes()

    alone, drawn = draw(), []
    for rank in "0121":
        monkeypatch.setenv("RANK", rank)
        drawn.append(draw())
    assert drawn[0] == alone and drawn[1] == drawn[3] and len(set(drawn)) == 3
