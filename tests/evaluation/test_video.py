"""evaluate's video."""

import numpy as np
import pytest

from tests.evaluation.test_evaluate import assert_identical, vector_env
from tests.sampler.parts import Constant, Counting
from trajkit import evaluate
from trajkit.policies import RandomPolicy
from trajkit.sampler import LocalSampler

imageio = pytest.importorskip("imageio.v2")


class Shown(Counting):
    """Shows its count as a shade of grey, in one buffer."""

    def __init__(self, render_mode="rgb_array"):
        super().__init__()
        self.render_mode, self.metadata = render_mode, {"render_fps": 10}
        self.canvas = np.zeros((18, 22, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = int(self.np_random.integers(3, 9))
        return result

    def render(self):
        self.canvas[:] = 25 * self.count
        return self.canvas


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("new/a.gif", {}),
        ("100% $ä.GIF", {"n_envs": 2}),
        ("a.mp4", {"n_envs": 3, "n_workers": 2, "sampler_class": LocalSampler}),
    ],
)
def test_it_shows_the_first_episode_and_changes_no_episode(tmp_path, name, layout):
    if name.endswith("mp4"):
        pytest.importorskip("imageio_ffmpeg")
    policy = RandomPolicy(Counting())
    batch = evaluate(policy, Shown, 7, seed=0, video=tmp_path / name, **layout)
    assert_identical(batch, evaluate(policy, Shown, 7, seed=0, **layout))
    frames = np.array(imageio.mimread(tmp_path / name))
    assert frames.shape[:3] == (batch.lengths[0] + 1, 18, 22)
    assert frames[:, 0, 0, 0] == pytest.approx(25 * np.arange(len(frames)), abs=3)


def test_an_episode_that_is_cut_has_its_last_frame(tmp_path):
    evaluate(Constant(), Shown(), 1, seed=0, max_episode_length=2, video=tmp_path / "a.gif")
    assert [frame[0, 0, 0] for frame in imageio.mimread(tmp_path / "a.gif")] == [0, 25, 50]


class Blind(Shown):
    def render(self):
        return None


@pytest.mark.parametrize(
    ("env", "phrase"),
    [
        (Counting(), r"has None. Make it as in gymnasium.make\(env_id, render_mode='rgb_array'\)"),
        (Shown("human"), "has 'human'"),
        (Blind(), r"render\(\) must give a uint8"),
        (vector_env, "needs a single env"),
        ("Nowhere-v0", "Cannot make the env"),
    ],
)
def test_bad_input_leaves_an_older_video(tmp_path, env, phrase):
    (tmp_path / "a.gif").write_text("older")
    with pytest.raises(ValueError, match=phrase):
        evaluate(Constant(), env, 2, seed=0, video=tmp_path / "a.gif")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]
