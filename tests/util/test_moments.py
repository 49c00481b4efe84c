import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from trajkit._util.running_moments import Moments


@given(st.lists(st.integers(0, 9), max_size=5), st.sampled_from([0, 1e8]))
def test_moments_in_pieces_are_those_of_the_whole(sizes, offset):
    rows = np.random.default_rng(0).normal(offset, 1, (sum(sizes) + 2, 3))
    moments = Moments.empty((3,))
    for piece in np.split(rows, np.cumsum(sizes, dtype=int)):
        moments = moments.including(piece)
    assert moments.n == len(rows)
    assert_allclose(moments.mean, rows.mean(0))
    assert_allclose(moments.variance, rows.var(0), 1e-6)


def test_images_are_taken_in_blocks_without_wrapping_around():
    rows = np.random.default_rng(0).integers(0, 256, (40, 200, 200), np.uint8)
    moments = Moments.empty((200, 200)).including(rows)
    assert_allclose(moments.variance, rows.var(0))
