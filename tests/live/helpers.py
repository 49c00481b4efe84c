"""Ways to copy an env, and to see that the copy goes on as the env does."""

import copy
import tempfile
import warnings
from pathlib import Path

import numpy as np

from tests.sampler.parts import Counting
from trajkit import load_checkpoint, save_checkpoint
from trajkit._live import Pickled
from trajkit.sampler import DefaultWorker


def repickled(value):
    """As a checkpoint gives it back."""
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Cannot capture")
        save_checkpoint(path := Path(directory, "checkpoint"), exact=False, value=value)
        return load_checkpoint(path)["value"]


def why_not_captured(value):
    """The reason for which an exact checkpoint refuses it, or None."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            save_checkpoint(Path(directory, "checkpoint"), exact=True, value=value)
        except ValueError as error:
            return str(error).removeprefix("Cannot capture the state of ")
    return None


def deep_copy(value):
    """As a lane gets it. It travels inside another env, so that it is neither seeded nor reset."""
    carrier = Counting()
    carrier.cargo, carrier.ignores_seed = value, True
    worker = DefaultWorker(seed=0, max_episode_length=None, worker_number=0)
    worker.update_env(carrier)
    return worker.env.cargo


def sent(value):
    """As a worker's process gets it. No public call hands that copy back unchanged."""
    return Pickled(value, "env").open()


COPIERS = [repickled, deep_copy, sent]


def bits(value):
    """What is equal only for equal bits. The wall-clock time of an episode is left out."""
    if isinstance(value, dict):
        return {key: bits(each) for key, each in value.items() if key != "t"}
    if isinstance(value, list | tuple):
        return list(map(bits, value))
    array = np.asarray(value)
    if array.dtype.hasobject:
        return bits(array.tolist()) if array.ndim else repr(value)
    return str(array.dtype), array.shape, array.tobytes()


def draw_actions(env, count, seed=0):
    space = copy.deepcopy(env.action_space)
    space.seed(seed)
    return [space.sample() for _ in range(count)]


def play(env, actions):
    """All that the env gives. A vector env resets its lanes as its autoreset mode asks."""
    results = []
    for action in actions:
        results.append(bits(result := env.step(action)))
        ended = np.asarray(result[2]) | np.asarray(result[3])
        if ended.any() and not ended.ndim:
            results.append(bits(env.reset()))
        elif ended.any() and env.metadata["autoreset_mode"].name == "DISABLED":
            results.append(bits(env.reset(options={"reset_mask": ended})))
    return results


def started(env, steps=30):
    env.reset(seed=3)
    play(env, draw_actions(env, steps, seed=1))
    return env


def assert_goes_on_alike(env, copied, steps=100):
    actions = draw_actions(env, steps)
    assert play(copied, actions) == play(env, actions)
