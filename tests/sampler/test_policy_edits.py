"""Whatever is done to the objects inside a policy, its workers' copies come to equal it."""

import collections
import copy
import pickle
import random
import types

import numpy as np
import pytest

from trajkit import Collector

SEQUENCES = (list, tuple, collections.deque)


class Reporter:
    def get_actions(self, observations):
        return np.zeros(1, int), {"report": np.array([repr(described(self))], object)}


def described(value):
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.tolist()
    if hasattr(value, "__dict__"):
        return sorted((name, described(part)) for name, part in vars(value).items())
    if isinstance(value, dict):
        return [(key, described(part)) for key, part in value.items()]
    if isinstance(value, SEQUENCES):
        return type(value), getattr(value, "maxlen", None), list(map(described, value))
    return value


def made_up(rng, depth=0):
    if rng.random() < (0.3, 0.5, 1)[depth]:
        array = np.full(rng.choice([1, 2]), rng.randrange(2), rng.choice([float, int]))
        return rng.choice([array, array, rng.choice([0, 1, 1.0, True, None, "x"])])
    parts = [
        made_up(rng, depth + 1) for _ in range(rng.choice([0, 1, 2, 2, 15, 17][: 6 - 2 * depth]))
    ]
    named = {f"k{index}": part for index, part in enumerate(parts)}
    queue = collections.deque(parts, rng.choice([None, 17]))
    holder = rng.choice([types.SimpleNamespace(), Reporter()])
    vars(holder).update(list(named.items())[:2])
    return rng.choice([parts, tuple(parts), dict(enumerate(parts)), named, queue, holder])


def parts_of(value):
    entries = getattr(value, "__dict__", value)
    return (
        entries.values() if isinstance(entries, dict) else value if type(value) in SEQUENCES else ()
    )


def somewhere_in(value, rng):
    inner = [part for part in parts_of(value) if not isinstance(part, int | float | str | None)]
    return somewhere_in(rng.choice(inner), rng) if inner and rng.random() < 0.6 else value


def holds(value, other):
    return value is other or any(holds(part, other) for part in parts_of(value))


def change(policy, rng):
    value = somewhere_in(policy, rng)
    if isinstance(value, np.ndarray):
        value += 1
    if isinstance(value, np.ndarray | tuple):
        return
    entries, way = getattr(value, "__dict__", value), rng.randrange(6)
    keys = list(entries if isinstance(entries, dict) else range(len(entries)))
    if way == 0 or not keys:
        if isinstance(entries, dict):
            entries[f"k{rng.randrange(5)}"] = made_up(rng)
        else:
            entries.append(made_up(rng, 1))
    elif way == 1:
        del entries[rng.choice(keys)]
    elif way == 2:
        entries[rng.choice(keys)] = made_up(rng)
    elif way == 3:
        if not holds(other := somewhere_in(policy, rng), value):
            entries[rng.choice(keys)] = other
    else:
        key = rng.choice(keys)
        entries[key] = copy.deepcopy(entries[key])
        if isinstance(array := somewhere_in(entries[key], rng), np.ndarray):
            array += 1


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 100), marks=pytest.mark.slow)])
def test_any_changes_arrive_also_in_a_worker_that_is_built_anew(seeds):
    for seed in seeds:
        rng, policy = random.Random(seed), Reporter()
        policy.k0, policy.k1, policy.k2 = (made_up(rng) for _ in range(3))
        collector = Collector("CartPole-v1", policy, steps=1, n_envs=1)
        for _ in range(30):
            for _ in range(rng.choice([1, 1, 2, 3])):
                change(collector.policy, rng)
            if rng.random() < 0.06:
                with collector:
                    collector = pickle.loads(pickle.dumps(collector))
            report = collector.collect().agent_infos["report"][0]
            assert report == repr(described(collector.policy)), seed
        collector.close()


def test_an_array_that_is_replaced_stays_as_it_was_in_a_memory():
    policy = Reporter()
    policy.memory = [np.zeros(1) for _ in range(20)]
    policy.latest = policy.memory[-1]
    with Collector("CartPole-v1", policy, steps=1, n_envs=1) as collector:
        collector.collect()
        policy.latest = np.ones(1)
        assert collector.collect().agent_infos["report"][0] == repr(described(policy))


def test_a_dict_may_be_changed_and_then_replaced():
    policy = Reporter()
    policy.settings = {"rate": 1}
    with Collector("CartPole-v1", policy, steps=1, n_envs=1) as collector:
        collector.collect()
        policy.settings["rate"] = 2
        policy.settings = {"rate": 3}
        assert collector.collect().agent_infos["report"][0] == repr(described(policy))
