"""Subclasses of the classes that sample, with their own pickling. Old pickles name them."""

import pickle
import threading

import cloudpickle

from tests.sampler.parts import Constant, Counting
from trajkit.sampler import Collector, FragmentWorker, LocalSampler, WorkerFactory


class InTuple(FragmentWorker):
    def __getstate__(self):
        return "v1", dict(vars(self))

    def __setstate__(self, state):
        vars(self).update(state[1])


class InDict(FragmentWorker):
    def __getstate__(self):
        return {"version": 1, "attributes": dict(vars(self)), "notes": {"a": 1}}

    def __setstate__(self, state):
        assert (state["version"], state["notes"]) == (1, {"a": 1})
        vars(self).update(state["attributes"])


class Agent(Constant):
    """An algorithm that is its own policy, and holds its Collector."""

    def __init__(self):
        super().__init__()
        self.collector = Collector(Counting, self, steps=2, n_envs=1, seed=0)


def of_a_script(base):
    """cloudpickle sends it by value."""

    class Relocks(base):
        def __getstate__(self):
            return {name: value for name, value in vars(self).items() if name != "guard"}

        def __setstate__(self, state):
            vars(self).update(state, guard=threading.Lock())

    return Relocks


def worker(cls):
    """One that is two steps into an episode of three."""
    made = cls(seed=0, max_episode_length=None, worker_number=0, n_envs=1, timesteps_per_call=2)
    made.update_agent(Constant())
    made.update_env(Counting())
    made.rollout()
    return made


def made():
    return {
        "in a tuple": worker(InTuple),
        "in a dict": worker(InDict),
        "a script's worker": worker(of_a_script(FragmentWorker)),
        "a script's factory": LocalSampler(
            of_a_script(WorkerFactory)(seed=0, n_workers=1), Constant(), Counting
        ),
        "agent": Agent(),
    }


def write(path):
    """Version 0.2 ran this once, on Python 3.11, whose bytecode the script's classes have."""
    with open(path, "xb") as file:
        pickle.dump({name: cloudpickle.dumps(each, 4) for name, each in made().items()}, file, 4)
