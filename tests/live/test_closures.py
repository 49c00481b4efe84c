import functools
import random

import numpy as np

from tests.live.helpers import deep_copy


class Holder:
    def __init__(self, log):
        self.weight, self.rng = np.ones(1), random.Random(0)

        def power(n):
            return self.weight[0] * power(n - 1) if n else 1

        def logged():
            log.append(self.weight[0])
            return log[-1]

        self.readers = [
            lambda: self.weight[0],
            lambda weight=self.weight: weight[0],
            lambda *, weight=self.weight: weight[0],
            functools.partial(power, 1),
            functools.partial(lambda call: call(), call=logged),
            functools.wraps(self.read)(lambda read=self.read: read()),
        ]
        self.nested = {"pair": (logged, 0)}
        self.draw, self.global_draw = self.rng.random, random.random
        self.unrelated = lambda: log

    def read(self):
        return self.weight[0]


def test_functions_in_a_copy_use_the_copy():
    original = Holder([])
    copied = deep_copy(original)
    copied.weight[0] = 2
    twice = deep_copy(copied)
    twice.weight[0] = 3
    for value, each in enumerate([original, copied, twice], 1):
        assert [read() for read in [*each.readers, each.nested["pair"][0]]] == [value] * 7
    assert copied.draw() == original.draw() == twice.draw()


def test_what_was_not_copied_stays_shared():
    original = Holder(log := [])
    copied = deep_copy(original)
    copied.nested["pair"][0]()
    assert log == [1]
    assert copied.unrelated is original.unrelated
    assert copied.global_draw is random.random
