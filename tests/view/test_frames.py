"""Which arrays are pictures, and what the page makes of them."""

import numpy as np
import pytest

from tests.view.pages import pixels
from trajkit._view.frames import camera, is_picture

RGB = np.random.default_rng(0).integers(0, 256, (2, 6, 8, 3), np.uint8)


def camera_of(frames, room=1_000_000):
    return camera("eye", frames, None, np.arange(len(frames)), room)


def test_what_is_a_picture():
    for shape in (84, 84), (84, 84, 1), (7, 7, 3), (3, 64, 64), (4, 84, 84), (2, 64, 64, 3):
        assert is_picture(np.zeros((1, *shape))), shape
    for shape in (), (100,), (100, 1), (3, 3), (100, 3), (4, 3, 2), (0, 8, 8):
        assert not is_picture(np.zeros((1, *shape))), shape
    assert not is_picture(np.full((1, 8, 8), "a"))


@pytest.mark.parametrize("frames", [RGB, RGB.transpose(0, 3, 1, 2), RGB / 255, RGB / 127.5 - 1])
def test_frames_that_fit_are_exact(frames):
    np.testing.assert_array_equal(list(map(pixels, camera_of(frames).images)), RGB)


def test_a_stack_is_shown_side_by_side():
    planes = np.uint8([50, 100, 150, 200])[None, :, None, None] + np.zeros((6, 8), np.uint8)
    result = camera_of(planes)
    assert pixels(result.images[0])[0, ::9, 0].tolist() == [50, 100, 150, 200]
    assert "4 of 4 planes" in result.note


def test_a_grids_codes_are_not_all_black():
    result = camera_of(3 * np.eye(5, dtype=np.uint8)[None])
    np.testing.assert_array_equal(pixels(result.images[0])[..., 0], 255 * np.eye(5))
    assert "black is 0, white 3" in result.note


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_nan_and_infinity_do_not_set_the_scale():
    depth = np.full((1, 5, 5), 2.0)
    depth[0, 0] = np.nan, np.inf, -np.inf, 7, 3
    assert pixels(camera_of(depth).images[0])[0, :, 0].tolist() == [0, 255, 0, 255, 51]
    assert not pixels(camera_of(np.full((1, 5, 5), np.nan)).images[0]).any()


def test_frames_are_thinned_to_their_room():
    noise = np.random.default_rng(0).integers(0, 256, (50, 32, 32, 3), np.uint8)
    result = camera_of(noise, 10_000)
    assert sum(map(len, result.images)) <= 10_000
    assert (result.steps[0], result.steps[-1]) == (0, 49)
    assert f"{len(result.steps)} of 50 frames, compressed" in result.note


def test_large_frames_are_shrunk():
    result = camera_of(np.zeros((1, 600, 800, 3), np.uint8))
    assert pixels(result.images[0]).shape == (300, 400, 3) and "shrunk" in result.note
