"""Infos that would make huge or unsavable columns."""

import itertools
import tracemalloc

import gymnasium
import numpy as np
import pytest

import trajkit
from trajkit import TrajectoryBatch
from trajkit.data._shared import columns, stack_infos
from trajkit.policies import RandomPolicy
from trajkit.sampler import FragmentWorker, MultiprocessingSampler, VecSampler, WorkerFactory
from trajkit.testing import make_trajectory_batch

LONG = "x" * 5000
SPACE = gymnasium.spaces.Discrete(2)


class Reporting(gymnasium.Env):
    observation_space = action_space = SPACE

    def __init__(self, report):
        self._report = report

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0.0, False, False, self._report()


def sample(report, n_steps, vector=False, sampler_class=VecSampler):
    """Two lanes, whose steps' infos are `report(0)`, `report(1)` and so on."""
    steps = itertools.count()

    def make():
        return Reporting(lambda: report(next(steps)))

    env = (lambda: gymnasium.vector.SyncVectorEnv([make] * 2)) if vector else make
    arguments = {"n_envs": 2, "timesteps_per_call": n_steps // 2}
    factory = WorkerFactory(
        seed=0,
        max_episode_length=10_000,
        n_workers=1,
        worker_class=FragmentWorker,
        worker_args=arguments,
    )
    with sampler_class(factory, RandomPolicy(SPACE), env) as sampler:
        return sampler.obtain_samples(0, n_steps, None)


def saved_and_loaded(batch, folder):
    trajkit.save(batch, folder / "batch.traj")
    return trajkit.load(folder / "batch.traj")


REPORTS = {
    "among short ones": lambda step: {"note": LONG if step == 7 else "ok"},
    "alone": lambda step: {"note": LONG} if step == 7 else {},
    "in a list": lambda step: {"note": [LONG if step == 7 else "ok", "b"]},
}


@pytest.mark.slow
@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("name", REPORTS)
def test_one_long_string_does_not_widen_every_row(name, vector, tmp_path):
    sample(REPORTS[name], 2, vector)
    tracemalloc.start()
    try:
        batch = sample(REPORTS[name], 2400, vector)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2400 * len(LONG)  # a quarter of the column at a fixed width
    assert np.count_nonzero(batch.env_infos["note"] == LONG) == 1
    assert saved_and_loaded(batch, tmp_path) == batch


@pytest.mark.parametrize("others", [{"note": np.full(500, "ok")}, {}])
def test_joining_batches_does_not_widen_every_row(others, tmp_path):
    long = make_trajectory_batch([1], env_infos={"note": np.array([LONG])})
    joined = TrajectoryBatch.concatenate(make_trajectory_batch([500], env_infos=others), long)
    notes = joined.env_infos["note"]
    assert notes.dtype == object and notes[-1] == LONG
    assert saved_and_loaded(joined, tmp_path) == joined


def test_text_observations_do_not_either():
    short, long = np.full(500, "ok"), np.array([LONG])
    assert columns.concatenate([short, long]).tolist() == ["ok"] * 500 + [LONG]
    assert columns.concatenate([short, long]).dtype == columns.put(short, [0], long).dtype == object


def test_short_strings_and_evenly_long_ones_keep_a_fixed_width():
    assert stack_infos([{"a": "x" * 256}] + [{"a": ""}] * 99)["a"].dtype == "U256"
    assert stack_infos([{"a": LONG}, {"a": LONG[9:]}, {}])["a"].dtype == "U5000"


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("wrap", [lambda info: info, lambda info: {"inner": info}])
def test_keys_that_keep_changing_are_refused(vector, wrap):
    with pytest.raises(ValueError, match=r"only some rows.*limit is 1,000.*TRAJKIT_MAX_INFO_KEYS"):
        sample(lambda step: wrap({f"episode_{step // 2}": 1}), 2400, vector)


def test_the_limit_on_keys_can_be_raised_for_workers_too(monkeypatch):
    monkeypatch.setenv("TRAJKIT_MAX_INFO_KEYS", "1010")
    batch = sample(lambda step: {str(step // 2): 1}, 2020, sampler_class=MultiprocessingSampler)
    assert len(batch.env_infos) == 2 * 1010
    monkeypatch.setenv("TRAJKIT_MAX_INFO_KEYS", "many")
    with pytest.raises(ValueError, match="TRAJKIT_MAX_INFO_KEYS must be an integer"):
        stack_infos([{key: 1} for key in range(1001)])


def test_keys_that_every_row_has_are_not_limited():
    row = dict.fromkeys(range(1500), 1)
    assert len(stack_infos([row, {**row, "more": 1}])) == 1502


@pytest.mark.outside
@pytest.mark.parametrize("vector", [False, True])
def test_jax_values_become_numeric_columns(vector, tmp_path):
    jnp = pytest.importorskip("jax.numpy")
    info = {
        "scalar": jnp.float32(0.5),
        "half": jnp.bfloat16(0.5),
        "nested": {"flag": jnp.array(True), "vector": jnp.arange(2)},
        "listed": [jnp.float32(1), jnp.float32(2)],
    }
    batch = sample(lambda step: {**info, "rare": jnp.int32(3)} if step == 1 else info, 4, vector)
    assert {path[-1]: leaf.dtype.name for path, leaf in columns.leaves(batch.env_infos)} == {
        **dict.fromkeys(["scalar", "half", "listed"], "float32"),
        **dict.fromkeys(["vector", "rare"], "int32"),
        **dict.fromkeys(["flag", "_rare"], "bool"),
    }
    assert batch.env_infos["half"].tolist() == [0.5] * 4
    assert saved_and_loaded(batch, tmp_path) == batch
