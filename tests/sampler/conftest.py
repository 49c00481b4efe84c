"""A Ray for the tests that carry the marker `ray`."""

import pytest

from tests.sampler.rays import NODE


@pytest.fixture(scope="module")
def local_ray():
    """The `ray` module, initialised as a user would, with room for 16 workers."""
    ray = pytest.importorskip("ray")
    # Ray starts an idle process for each CPU that it is told of, unless it is told not to.
    config = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}
    ray.init(address="local", num_cpus=16, logging_level="warning", _system_config=config, **NODE)
    yield ray
    ray.shutdown()
