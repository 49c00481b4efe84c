"""Workers drop what acting has worked out from old weights, and keep all else that it wrote."""

import collections
import decimal
import enum
import functools
import importlib
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.sampler.test_present_policy import Ones, actions
from trajkit import Collector, load_checkpoint, save_checkpoint
from trajkit.policies import _emptying
from trajkit.sampler import MultiprocessingSampler
from trajkit.torch import TorchPolicy


class Base:
    """Acts its weight, by way of `value`, and counts its calls."""

    def __init__(self):
        self.w, self.unit, self.cache, self.dirty = np.ones(1), None, {}, True
        self.calls = self.misses = 0

    def get_actions(self, observations):
        self.calls += 1
        chosen = np.float32([self.value(float(row[0])) for row in observations]).reshape(-1, 1)
        return chosen, {"counts": np.array([[self.calls, self.misses]] * len(chosen))}


class Lazy(Base):
    def value(self, key):
        if self.unit is None:
            self.misses += 1
            self.unit = self.w * 1
        return self.unit


class ByHelper(Base):
    def value(self, key):
        if self.unit is None:
            self.refresh()
        return self.unit

    def refresh(self):
        self.misses += 1
        self.unit = self.scaled()

    def scaled(self):
        return self.w * 1


class Dirty(Base):
    def value(self, key):
        if self.dirty:
            self.unit, self.dirty = self.w * 1, False
        return self.unit


class Either(Base):
    def value(self, key):
        with np.errstate(all="ignore"):
            if self.dirty or self.unit is None:
                self.dirty = False
                self.unit = self.w * 1
        return self.unit


class Memo(Base):
    def value(self, key):
        if key not in self.cache:
            self.cache[key] = self.w * key
        return self.cache[key]


class EarlyReturn(Base):
    def value(self, key):
        if key in self.cache:
            return self.cache[key]
        found = self.w * key
        if len(self.cache) < 100:
            self.cache[key] = found
        return found


class Getting(Base):
    def value(self, key):
        cache = self.cache
        found = cache.get(key)
        if found is None:
            found = cache[key] = np.array([each * key for each in self.w])
        return found


class Trying(Base):
    def value(self, key):
        try:
            return self.cache[key]
        except KeyError:
            self.cache[key] = self.w * key
            return self.cache[key]


class Defaulting(Base):
    def value(self, key):
        return self.cache.setdefault(key, self.w * key)


class Asking(Base):
    def value(self, key):
        if not hasattr(self, "made"):
            self.made = self.w * 1
        return self.made


class Property(Base):
    @functools.cached_property
    def made(self):
        return self.w * 1

    def value(self, key):
        return self.made


class Chained(Property):
    def value(self, key):
        if key not in self.cache:
            self.cache[key] = self.made * key
        return self.cache[key]


class Memoized(Base):
    @functools.lru_cache(maxsize=8)  # noqa: B019
    def value(self, key):
        return self.w * key


class AlsoReset(Lazy):
    def reset(self, do_resets=None):
        self.unit = None

    def learn(self):
        self.w += 1
        self.unit = None


def learn(policy):
    policy.w += 1
    policy.unit, policy.dirty = None, True
    policy.cache.clear()
    vars(policy).pop("made", None)
    Memoized.value.cache_clear()


CACHING = [Lazy, ByHelper, Dirty, Either, Memo, EarlyReturn, Getting, Trying, Defaulting, Asking]
CACHING += [Property, Chained, Memoized, AlsoReset]
PLACES = [None, pytest.param(MultiprocessingSampler, marks=pytest.mark.slow)]


@pytest.mark.parametrize(
    ("kind", "sampler_class"),
    [(kind, None) for kind in CACHING]
    + [
        pytest.param(kind, MultiprocessingSampler, marks=pytest.mark.slow)
        for kind in (Lazy, Chained, Memoized)
    ],
)
def test_a_cache_follows_the_weights_and_counters_go_on(kind, sampler_class):
    policy = kind()
    with Collector(Ones, policy, steps=2, n_envs=2, sampler_class=sampler_class) as collector:
        for itr in range(6):
            batch = collector.collect()
            assert set(batch.actions.flat) == {1 + itr // 2}
            misses = (1 + itr // 2) * isinstance(policy, Lazy | ByHelper)
            assert batch.agent_infos["counts"][0].tolist() == [itr + 1, misses]
            if itr % 2:
                learn(policy)


@pytest.mark.parametrize("is_changed", [True, False])
def test_a_checkpoint_knows_whether_a_cache_is_stale(is_changed, tmp_path):
    with Collector(Ones, policy := Lazy(), steps=1, n_envs=1) as collector:
        collector.collect()
        if is_changed:
            learn(policy)
        save_checkpoint(tmp_path / "run", collector=collector)
    with load_checkpoint(tmp_path / "run")["collector"] as loaded:
        batch = loaded.collect()
    assert batch.actions.item() == batch.agent_infos["counts"][0, 1] == 1 + is_changed


class Folded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.folded = torch.nn.Linear(1, 1), None
        torch.nn.init.ones_(self.layer.weight)

    def forward(self, observations):
        if self.folded is None:
            self.folded = self.layer.weight.clone()
        return observations @ self.folded


@pytest.mark.parametrize("sampler_class", PLACES)
def test_a_cache_follows_torch_parameters(sampler_class):
    policy = TorchPolicy(module := Folded(), Ones())
    with Collector(Ones, policy, steps=2, n_envs=2, sampler_class=sampler_class) as collector:
        for itr in range(3):
            assert actions(collector) == {1 + itr}
            module.layer.weight.data += 1
            module.folded = None


def test_a_cache_follows_a_variable():
    class Reading(Base):
        def value(self, key):
            if self.unit is None:
                self.unit = weights * 1
            return self.unit

    weights = np.ones(1)
    with Collector(Ones, policy := Reading(), steps=1, n_envs=1) as collector:
        for itr in range(3):
            assert actions(collector) == {1 + itr}
            weights += 1
            policy.unit = None


def test_a_later_notebook_cell_may_be_what_empties_a_cache():
    class Scaling(Base):
        def value(self, key):
            if not hasattr(self, "scale") or self.scale is None:
                self.scale = self.w * 1
            return self.scale

    with Collector(Ones, policy := Scaling(), steps=1, n_envs=1) as collector:
        assert actions(collector) == {1}
        cell = {"__name__": "__main__", "policy": policy, "collector": collector, "seen": []}
        step = "policy.w += 1; policy.scale = None; seen.append(collector.collect().actions.item())"
        exec(f"for _ in range(3): {step}", cell)
    assert cell["seen"] == [2, 3, 4]


class Recurrent(Base):
    def value(self, key):
        if self.unit is None:
            self.unit = self.w * 0
        new = self.unit + self.w
        self.unit = new
        return new


class InPlace(Base):
    def value(self, key):
        if self.unit is None:
            self.unit = self.w * 0
        state = self.unit
        state += self.w
        return state


class Delayed(Base):
    def value(self, key):
        last = self.w * 0 if self.unit is None else self.unit
        self.unit = self.w * key
        return last


class Walk:
    def __init__(self, like):
        self.rng, self.total = np.random.default_rng(0), like

    def sample(self):
        self.total = self.total + self.rng.normal()
        return self.total


class Noisy(Base):
    def value(self, key):
        if self.unit is None:
            self.unit = Walk(np.zeros_like(self.w) + np.zeros(self.w.shape))
        return self.w + self.unit.sample()


class Visiting(Base):
    def value(self, key):
        if key not in self.cache:
            self.cache[key] = self.w * 0
        self.cache[key] += 1
        return self.cache[key]


class Planning(Base):
    def value(self, key):
        if not self.unit:
            self.unit = collections.deque(self.w + np.arange(5))
        return self.unit.popleft()


class Starting(Base):
    def value(self, key):
        if self.dirty:
            self.dirty, self.unit = False, self.w * 1
        last, self.unit = self.unit, self.w * 7
        return last


class Latching(Base):
    def value(self, key):
        if self.dirty and self.w[0] == 1:
            self.dirty, self.unit = False, self.w * 1
        return self.w * self.dirty


class ForAnEpisode(Lazy):
    def reset(self, do_resets=None):
        self.unit = None


class Counting(Base):
    def value(self, key):
        visits = self.cache.setdefault(key, [0])
        visits[0] += 1
        return self.w * visits[0]


class Listing(Base):
    def value(self, key):
        self.cache.setdefault(key, []).append(self.w[0])
        return sum(self.cache[key])


class Accumulating(Property):
    def value(self, key):
        self.made += self.w
        return self.made


class Average:
    def __init__(self, mean):
        self.mean = mean

    def push(self, value):
        self.mean = 0.5 * self.mean + value


class Averaging(Base):
    def value(self, key):
        if self.unit is None:
            self.unit = Average(self.w * 0)
        self.unit.push(key)
        return self.unit.mean


class Adding(Base):
    def value(self, key):
        if self.unit is None:
            self.unit = Average(self.w * 0)
        self.unit.mean += key
        return self.unit.mean


class Anchored(Base):
    """It looks like Lazy, as the next two do, but nothing empties `anchor`."""

    def __init__(self):
        super().__init__()
        self.anchor = None

    def value(self, key):
        if self.anchor is None:
            self.anchor = self.w.copy()
        return self.w - self.anchor


class Chunked(Anchored):
    def value(self, key):
        if self.anchor is None:
            self.anchor = iter(list(self.w + 10 * np.arange(9)))
        return next(self.anchor)


class Summing(Anchored):
    def value(self, key):
        if self.anchor is None:
            self.anchor = self.w * 0
        return np.add(self.anchor, self.w, out=self.anchor)


STATEFUL = [Recurrent, InPlace, Delayed, Noisy, Visiting, Planning, Starting, Latching, Counting]
STATEFUL += [ForAnEpisode, Listing, Accumulating, Averaging, Adding, Anchored, Chunked, Summing]


@pytest.mark.parametrize("kind", STATEFUL)
def test_state_that_starts_out_missing_goes_on_as_in_a_loop_by_hand(kind):
    by_hand = kind()
    with Collector(Ones, policy := kind(), steps=1, n_envs=1) as collector:
        for _ in range(4):
            assert actions(collector) == set(by_hand.get_actions(np.ones((1, 1)))[0].flat)
            policy.w += 1
            by_hand.w += 1


SCRIPT = """
import functools
import numpy as np
import trajkit

w, unit, memo = np.ones(1), None, {}

def act(observations):
    global unit
    if unit is None:
        unit = w * 1
    if 0 not in memo:
        memo[0] = w * 10
    return np.tile(unit + memo[0], (len(observations), 1))

with trajkit.Collector("Pendulum-v1", act, steps=2, n_envs=2, n_workers=2) as collector:
    for itr in range(1, 4):
        assert set(collector.collect().actions.flat) == {11 * itr}
        w += 1
        unit = None
        memo.clear()
"""


@pytest.mark.slow
def test_a_script_s_global_caches_are_dropped_in_other_processes():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)


def test_code_that_never_mentions_a_cache_is_not_disassembled(monkeypatch):
    """A program may have thousands of functions."""
    read, original = set(), _emptying._emptied
    monkeypatch.setattr(
        _emptying, "_emptied", lambda code, *rest: read.add(code) or original(code, *rest)
    )
    Collector(Ones, Anchored(), steps=1, n_envs=1).close()
    assert Anchored.value.__code__.co_filename in {code.co_filename for code in read}
    assert Average.push.__code__ not in read


class Level(enum.Enum):
    LOW, MIDDLE, HIGH = 1, 2, 3


def frame(number):
    return pytest.importorskip("pandas").DataFrame({"w": [number]})


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (frame, lambda table: table.loc[0, "w"]),
        (lambda number: pytest.importorskip("scipy.stats").norm(number), lambda own: own.mean()),
        (decimal.Decimal, float),
        (Level, lambda level: level.value),
        (lambda number: frozenset({number}), max),
        (bytes, len),
        (range, len),
    ],
)
def test_a_cache_follows_a_value_of_any_type(make, read):
    class Holding(Base):
        def value(self, key):
            if self.unit is None:
                self.misses += 1
                self.unit = read(self.held)
            return self.unit

        def update(self, number):  # any large package mentions this name, and `__init__` too
            self.held, self.unit = make(number), None

    policy = Holding()
    policy.update(1)
    with Collector(Ones, policy, steps=1, n_envs=1) as collector:
        for number in (1, 2, 3):
            policy.update(number)
            for batch in (collector.collect(), collector.collect()):
                assert batch.actions.item() == batch.agent_infos["counts"][0, 1] == number


PACKAGE = """
import numpy as np

class Model:
    def __init__(self):
        self.w, self.unit = 1.0, None

    def act(self, observations):
        if self.unit is None:
            self.unit = np.full((1, 1), self.w)
        return self.unit

    def learn(self):
        self.w, self.unit = self.w + 1, None
"""


def test_a_cache_in_an_installed_package_follows_its_weights(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed_model.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(folder)
    model = importlib.import_module("installed_model").Model()
    try:
        with Collector(Ones, model.act, steps=1, n_envs=1) as collector:
            for itr in range(3):
                assert actions(collector) == {1 + itr}
                model.learn()
    finally:
        del sys.modules["installed_model"]
