import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from numpy.testing import assert_allclose, assert_array_equal

from trajkit.policies import FrameStack, NormalizeObservations
from trajkit.testing import make_env_spec, make_trajectory_batch

LINE = Box(-np.inf, np.inf, (1,))
NESTED = Dict(arm=Dict(pos=Box(0, 9, (2,), np.float64)), img=Box(0, 255, (3,), np.uint8))


def at_mean_10_std_2(**options):
    policy = NormalizeObservations(lambda observations: observations, LINE, **options)
    policy.update(np.array([[8.0], [12.0]]))
    return policy


def test_acting_normalises_clips_and_learns_nothing():
    policy = at_mean_10_std_2(clip=3)
    assert_allclose(policy.get_actions(np.array([[12.0], [99.0]]))[0], [[1], [3]])
    assert (policy.count, policy.mean, policy.std) == (2, 10, 2)


def test_statistics_travel_with_the_parameters_through_other_wrappers():
    worker = FrameStack(NormalizeObservations(lambda stacks: stacks[:, -1], LINE), 2)
    worker.set_param_values(FrameStack(at_mean_10_std_2(), 2).get_param_values())
    assert_allclose(worker.get_action(np.array([12.0]))[0], [1])


def test_only_floats_are_normalised_unless_keys_say_otherwise():
    batch = make_trajectory_batch([20, 30], env_spec=make_env_spec(NESTED))
    floats, images = (NormalizeObservations(len, NESTED, keys=keys) for keys in (None, ["img"]))
    for policy in (floats, images):
        for trajectory in batch:
            policy.update(trajectory)
    pos, img = batch.observations["arm"]["pos"], batch.observations["img"]
    shown = floats.normalize(batch.observations)
    assert_allclose(shown["arm"]["pos"], (pos - pos.mean(0)) / pos.std(0), 1e-6)
    assert_array_equal(shown["img"], img, strict=True)
    shown = images.normalize(batch.observations)
    assert_allclose(shown["img"], (img - img.mean(0)) / img.std(0), 1e-5)
    assert_array_equal(shown["arm"]["pos"], pos)


def test_a_value_that_never_varies_becomes_zero():
    policy = NormalizeObservations(len, LINE)
    policy.update(np.full((5, 1), 3.0))
    assert policy.normalize(np.array([3.0])) == 0


@pytest.mark.parametrize("bad", [[[np.nan]], [[1], [np.inf]], [[1, 2]]])
def test_bad_observations_change_nothing(bad):
    policy = at_mean_10_std_2()
    with pytest.raises(ValueError, match="observations must"):
        policy.update(np.array(bad))
    assert (policy.count, policy.mean, policy.std) == (2, 10, 2)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="outermost wrapper"):
        at_mean_10_std_2().set_param_values({"weight": np.ones(1)})
    with pytest.raises(ValueError, match="statistics of the shapes"):
        NormalizeObservations(len, NESTED).set_param_values(at_mean_10_std_2().get_param_values())
    with pytest.raises(ValueError, match="a Box of floats"):
        NormalizeObservations(len, Discrete(3))
    with pytest.raises(ValueError, match="'leg'"):
        NormalizeObservations(len, NESTED, keys=["arm", "leg"])
    with pytest.raises(ValueError, match=r"top-level keys \['pos'\]"):
        NormalizeObservations(len, NESTED, keys=["pos"])
    with pytest.raises(TypeError, match="Expected an EnvSpec"):
        NormalizeObservations(len, 3)
    with pytest.raises(TypeError, match=r"got a TrajectoryBatch\. Give its observations"):
        at_mean_10_std_2().normalize(make_trajectory_batch(env_spec=make_env_spec(LINE)))


@pytest.mark.parametrize("method", ["normalize", "update"])
@pytest.mark.parametrize(
    ("space", "observations", "message"),
    [
        (NESTED, np.ones((4, 5)), r"observations must be a dict with the entries \['arm', 'img'\]"),
        (NESTED, {"arm": {"vel": 0}, "img": 0}, r"observations\['arm'\] must .* got \['vel'\]"),
        (Tuple([LINE, LINE]), np.ones((2, 1)), "must be a tuple"),
        (Tuple([LINE, LINE]), (np.ones((2, 1)),), r"with the entries \[0, 1\]"),
    ],
)
def test_observations_of_another_structure_are_refused(method, space, observations, message):
    with pytest.raises(ValueError, match=message):
        getattr(NormalizeObservations(len, space), method)(observations)
