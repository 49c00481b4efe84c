"""Instances of a script's classes, on their way back from a worker or from a pickle."""

import copy

import pytest

from tests.sampler.conftest import launch, local_ray  # noqa: F401
from tests.sampler.faults import Constant, Faulty, factory, output_of
from trajkit.evaluation import MetaEvaluator
from trajkit.sampler import (
    CentralSampler,
    LocalSampler,
    MultiprocessingSampler,
    RaySampler,
    SetTaskSampler,
)

RAY = pytest.param(RaySampler, marks=pytest.mark.ray)


def local_classes():
    """Classes that cannot be imported, and so go by value, as a script's do."""

    class Event:
        scale = 1

        def size(self):
            return self.scale

    class Eventful(Faulty):
        def step(self, action):
            return *super().step(action)[:4], {"event": Event()}

        def sample_tasks(self, count):
            return [0.0] * count

    return Event, Eventful


@pytest.mark.parametrize("kind", [MultiprocessingSampler, CentralSampler, RAY])
def test_an_info_leaves_its_class_as_it_is(kind, request):
    if kind is RaySampler:
        request.getfixturevalue("local_ray")
    event_class, env_class = local_classes()
    method = event_class.size
    with kind(factory(), Constant(), env_class) as sampler:
        event_class.scale = 2
        events = sampler.obtain_samples(0, 1, None).env_infos["event"]
    assert {type(event) for event in events} == {event_class}
    assert (event_class.scale, event_class.size) == (2, method)


def test_a_worker_still_gets_changes_to_a_class():
    class Scaled(Constant):
        scale = 1.0

        def get_actions(self, observations):
            return observations * 0 + self.scale, {}

    with MultiprocessingSampler(factory(), Scaled(), Faulty) as sampler:
        Scaled.scale = 2.0
        assert set(sampler.obtain_samples(0, 1, Scaled()).actions.flat) == {2.0}


def test_copying_a_sampler_or_an_evaluator_leaves_classes_as_they_are():
    event_class, env_class = local_classes()
    method = event_class.size
    with LocalSampler(factory(), Constant(), env_class) as sampler, copy.deepcopy(sampler):
        assert event_class.size is method
    tasks = SetTaskSampler(env_class)
    copy.deepcopy(MetaEvaluator(test_task_sampler=tasks, max_episode_length=5, n_test_tasks=1))
    assert event_class.size is method


@pytest.mark.slow
def test_after_a_resume_infos_are_of_the_loading_scripts_class(launch):  # noqa: F811
    script = """
        import enum, trajkit

        class Phase(enum.Enum):
            EARLY = "early"

        class Phased(Faulty):
            def step(self, action):
                return *super().step(action)[:4], {"phase": Phase.EARLY}

        if Path("run.ckpt").exists():
            sampler = trajkit.load_checkpoint("run.ckpt")["sampler"]
            print(sampler.obtain_samples(0, 1, None).env_infos["phase"][0] is Phase.EARLY)
        else:
            sampler = MultiprocessingSampler(factory(), Constant(), Phased)
            trajkit.save_checkpoint("run.ckpt", sampler=sampler)
    """
    assert [output_of(launch(script)) for _ in range(2)] == ["", "True\n"]
