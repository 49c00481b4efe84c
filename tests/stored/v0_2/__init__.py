"""What version 0.2 stored, and what its writers share."""

import contextlib

from tests.sampler.rays import NODE

COMMIT = "84b515b"


@contextlib.contextmanager
def ray_if(is_needed):
    if not is_needed:
        yield
        return
    import ray

    with ray.init(address="local", num_cpus=4, logging_level="warning", **NODE):
        yield
