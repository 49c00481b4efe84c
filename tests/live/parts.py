"""A policy for worker processes. Apart from the tests, so that they need not import pytest."""

from tests.sampler.parts import Constant
from trajkit import save_checkpoint


class Reporting(Constant):
    """Saves the parameters as they arrive, since a checkpoint keeps devices and strides."""

    def set_param_values(self, values):
        path, value = values
        save_checkpoint(path, value=value)
