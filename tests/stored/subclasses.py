"""Users' subclasses, with each way of pickling. Old pickles name them, so they stay as they are."""

import pickle
import threading
from functools import partial

from gymnasium.utils import EzPickle

from tests.stored import uses
from tests.stored.v0_1.pickles import cases
from trajkit.performance import EpisodeTracker
from trajkit.replay import PrioritizedReplayBuffer
from trajkit.returns import RewardScaler
from trajkit.testing.probes import MemoryProbe


class Plain(RewardScaler):
    def __init__(self, discount):
        super().__init__(discount)
        self.label = "mine"


class Slotted(RewardScaler):
    __slots__ = ("label", "never_set")

    def __init__(self, discount):
        super().__init__(discount)
        self.label = "mine"


class Locked(Plain):
    """What its subclasses must leave out."""

    def __init__(self, discount):
        super().__init__(discount)
        self.guard = threading.Lock()


class LeavesOut:
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "guard"}


class OnlyGets(Locked):
    __getstate__ = LeavesOut.__getstate__


class OnlySets(Plain):
    def __setstate__(self, state):
        vars(self).update(state)


class Relocks(LeavesOut):
    def __setstate__(self, state):
        vars(self).update(state, guard=threading.Lock())


class MixinFirst(Relocks, Locked):
    pass


class MixinLast(Locked, Relocks):
    pass


class Encodes(MixinFirst):
    """Its base has methods of the user's too, and `encoded` must not become an attribute."""

    def __getstate__(self):
        state = super().__getstate__()
        state["encoded"] = state.pop("label").encode()
        return state

    def __setstate__(self, state):
        state["label"] = state.pop("encoded").decode()
        super().__setstate__(state)


class Reduces(Plain):
    def __reduce__(self):
        return type(self), (0.5,), vars(self)


class ReducesWithSuper(Plain):
    def __reduce__(self):
        return super().__reduce__()


class Tracker(EpisodeTracker):
    def __init__(self, discount):
        super().__init__(discount)
        self.label, self.guard = "mine", threading.Lock()

    def __getstate__(self):
        state = super().__getstate__()
        del state["guard"]
        return state

    def __setstate__(self, state):
        vars(self).update(state, guard=threading.Lock())


class Buffer(PrioritizedReplayBuffer):
    def __init__(self, spec):
        super().__init__(spec, 12, n_step=2, seed=0)
        self.label = self.state = "mine"


class BufferWithSuper(Buffer):
    def __getstate__(self):
        return {**super().__getstate__(), "version": 7}

    def __setstate__(self, state):
        assert state.pop("version") == 7
        super().__setstate__(state)


# These start afresh when they are unpickled.


class Rebuilt(Locked):
    def __getstate__(self):
        return {"gamma": 0.5}

    def __setstate__(self, state):
        self.__init__(discount=state.pop("gamma"), **state)


class RebuiltFromTuple(Locked):
    def __getstate__(self):
        return 0.5, "mine"

    def __setstate__(self, state):
        self.__init__(state[0])


class ReducesToExtras(Locked):
    def __reduce__(self):
        return type(self), (0.5,), {"label": self.label}


class EzProbe(MemoryProbe, EzPickle):
    def __init__(self):
        super().__init__()
        EzPickle.__init__(self)
        self.label, self.guard = "mine", threading.Lock()


class NeverSetUp(RewardScaler):
    def __init__(self):
        self.label = "mine"


def fed(cls, *args):
    return partial(cases.fed, "add" if issubclass(cls, Buffer) else "update", cls, *args)


SCALERS = (Plain, Slotted, OnlyGets, OnlySets, MixinFirst, MixinLast, Encodes, Reduces)
# What makes each, with a batch that continues its open episodes, and how to go on with the two.
GO_ON = {
    **{cls: (fed(cls, 0.9), uses.scale) for cls in (*SCALERS, ReducesWithSuper)},
    Tracker: (fed(Tracker, 0.9), uses.track),
    Buffer: (fed(Buffer, cases.SPEC), uses.add_and_sample),
    BufferWithSuper: (fed(BufferWithSuper, cases.SPEC), uses.add_and_sample),
}
AFRESH = {
    **{cls: partial(cls, 0.9) for cls in (Rebuilt, RebuiltFromTuple, ReducesToExtras)},
    EzProbe: EzProbe,
    NeverSetUp: NeverSetUp,
}


def write(path):
    """Version 0.2 ran this once."""
    values = {cls: make() for cls, (make, _) in GO_ON.items()}
    values |= {cls: make() for cls, make in AFRESH.items()}
    with open(path, "xb") as file:
        pickle.dump({cls.__name__: pickle.dumps(each, 4) for cls, each in values.items()}, file, 4)
