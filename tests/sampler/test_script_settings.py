"""Envs in other processes follow the script's settings, as those in this process do."""

import pytest

from tests.sampler.faults import output_of

PARTS = """
import argparse, os, warnings, gymnasium, numpy as np, psutil, trajkit
from trajkit.sampler import *

LEVEL, RANGE, TABLE, N_STEPS = 0, (0, 0), {"low": 0}, 0
config = argparse.Namespace(bonus=0, lr=1.0, other=object())

def offset():
    return RANGE[1] + sum(TABLE.values())

class Shaped(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1e9, 1e9, (5,), np.float64)
    action_space = gymnasium.spaces.Box(-1e9, 1e9, (1,), np.float64)
    scale = 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(5), {}

    def step(self, action):
        global N_STEPS
        N_STEPS += 1
        seen = np.array([LEVEL, config.bonus, self.scale, offset(), N_STEPS], float)
        return seen, 0.0, False, False, {"pid": os.getpid()}

def policy(observations):
    return observations[:, :1] * 0 + sum(TABLE.values())

def collector_of(env, kind):
    return trajkit.Collector(env, policy, steps=2, n_envs=2, n_workers=2, sampler_class=kind)

def change(value):
    global LEVEL, RANGE
    LEVEL = config.bonus = Shaped.scale = value
    RANGE = 0, value
    TABLE.clear()
    TABLE[f"key{value}"] = value

def check(batch, value):
    assert batch.last_observations[:, :4].tolist() == [[value, value, value, 2 * value]] * 2
    assert batch.actions.tolist() == [[value]] * 2
"""

FOLLOWING = """
gymnasium.register("Shaped-v0", Shaped, disable_env_checker=True)
for env in Shaped(), "Shaped-v0", lambda: gymnasium.make("Shaped-v0"):
    change(0)
    with collector_of(env, KIND) as collector:
        for step, value in enumerate([0, 1, 2, 2, 0, 3]):
            change(value)
            check(batch := collector.collect(), value)
            assert batch.provenance["start_step"].tolist() == [step] * 2

        children = {child.pid: child for child in psutil.Process().children(recursive=True)}
        children[batch.env_infos["pid"][0]].kill()
        with warnings.catch_warnings(record=True):
            check(collector.collect(), 3)
        check(collector.collect(env), 3)
        change(4)
        check(collector.collect(env), 4)
print("done")
"""


@pytest.mark.parametrize(
    "kind", ["MultiprocessingSampler", pytest.param("CentralSampler", marks=pytest.mark.slow)]
)
def test_envs_follow_them_also_in_new_workers_and_new_envs(launch, kind):
    assert output_of(launch(PARTS + FOLLOWING.replace("KIND", kind))) == "done\n"


COUNTING = """
with collector_of(lambda: Shaped(), MultiprocessingSampler) as collector:
    for count in 1, 2, 3:
        assert collector.collect().last_observations[:, 4].tolist() == [count] * 2
        for _ in range(10):
            Shaped().step(None)  # as an evaluation in this process does
print("done")
"""


@pytest.mark.slow
def test_a_count_that_the_envs_keep_stays_theirs(launch):
    assert output_of(launch(PARTS + COUNTING)) == "done\n"


RESUMED = """
if Path("run.ckpt").exists():
    collector = trajkit.load_checkpoint("run.ckpt")["collector"]
else:
    collector = collector_of(Shaped, KIND)
while LEVEL < 4:
    LEVEL += 1
    config.bonus += 10
    print(collector.collect().last_observations[:, :2].tolist())
    if LEVEL == 2:
        trajkit.save_checkpoint("run.ckpt", collector=collector)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["MultiprocessingSampler", "CentralSampler"])
def test_a_resumed_curriculum_goes_on(launch, kind):
    program = PARTS + RESUMED.replace("KIND", kind)
    unbroken, resumed = (output_of(launch(program)).splitlines() for _ in range(2))
    assert unbroken == [str([[1.0 * level, 10.0 * level]] * 2) for level in (1, 2, 3, 4)]
    assert resumed == unbroken[2:]
