"""Running one env through each sampler, and hearing its warnings wherever they are raised."""

import contextlib
import warnings

import pytest

from tests.sampler.parts import fragments, zeros
from trajkit import sampler as samplers
from trajkit.envs import spec_of
from trajkit.testing import check_env

IN_PROCESSES = ["MultiprocessingSampler", "CentralSampler"]


def open_sampler(env, ticks=None, *, policy=zeros, kind="LocalSampler", n_envs=1, **factory):
    """Of fragments with `ticks` ticks, or of whole episodes."""
    worker = {} if ticks is None else fragments(n_envs, ticks)
    factory = samplers.WorkerFactory(**{"seed": 1, "n_workers": 1, **worker, **factory})
    return getattr(samplers, kind)(factory, policy, env)


def sample(env, ticks=None, steps=1, **options):
    with open_sampler(env, ticks, **options) as sampler:
        return sampler.obtain_samples(0, steps, None)


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", ".*precision lowered")  # Gymnasium, of EnvPool's spaces
        yield


@contextlib.contextmanager
def one_warning(pattern):
    with pytest.warns(UserWarning, match=pattern) as caught:
        yield
    # From Python 3.12, AsyncVectorEnv's fork gives a DeprecationWarning if there are other threads.
    messages = [str(each.message) for each in caught if "fork()" not in str(each.message)]
    assert len(messages) == 1, messages


def refusal_of(env):
    """The one line that a sampler, `spec_of` and `check_env` all raise."""
    messages = set()
    for use in (sample, spec_of, check_env):
        with pytest.raises(TypeError) as caught:
            use(env)
        messages.add(str(caught.value))
    [message] = messages
    assert "\n" not in message
    return message
