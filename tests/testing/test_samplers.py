"""make_sampler, as a function and as a fixture."""

import pytest

from trajkit.policies import RandomPolicy
from trajkit.sampler import FragmentWorker, VecSampler
from trajkit.testing.probes import DiscountProbe


def test_it_is_seeded_and_passes_options_on(make_sampler):
    def sample(**options):
        sampler = make_sampler(
            RandomPolicy(DiscountProbe()),
            DiscountProbe,
            VecSampler,
            n_workers=2,
            max_episode_length=3,
            worker_class=FragmentWorker,
            worker_args={"n_envs": 4, "timesteps_per_call": 3},
            **options,
        )
        return sampler.obtain_samples(0, 1, None)

    assert sample().timeouts.sum() == 8
    assert sample() == sample() != sample(seed=1)


@pytest.fixture
def closed_by_then():
    """Asked for before `make_sampler`, so torn down after it."""
    samplers = []
    yield samplers
    with pytest.raises(RuntimeError, match="closed"):
        samplers[0].obtain_samples(0, 1, None)


def test_the_fixture_closes_its_samplers(closed_by_then, make_sampler):
    closed_by_then.append(make_sampler(RandomPolicy(DiscountProbe()), DiscountProbe))
    assert closed_by_then[0].obtain_samples(0, 1, None).n_steps == 4
