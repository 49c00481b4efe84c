"""Batched envs and wrappers go on from a state as they would have, checks included."""

import itertools
import pickle
import sys
import warnings

import cloudpickle
import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.envs.batched import IsaacLike, ManiSkillLike, WalkerVectorEnv
from tests.envs.self_resetting import Bandit, CallsReset, Drifting, Native, Turning
from trajkit.data._shared import columns
from trajkit.envs import GridWorldEnv, NamedTask, PointEnv, bound_actions
from trajkit.envs._description import describe
from trajkit.envs._shared import (
    SingleEnv,
    batch_singles,
    batch_vector,
    is_game,
    limits_of,
    restore_singles,
    restore_vector,
)


class OldGym:
    """Has gym's first API, and a `step` that is watched since it mentions `reset`."""

    observation_space = gymnasium.spaces.Box(0, 9, (1,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self):
        self.time = 0
        return np.zeros(1)

    def step(self, action):
        if self.time > 9:
            self.reset()
        self.time += 1
        self.callers = [frame.f_code.co_name for frame in frames_above(sys._getframe())]
        return np.full(1, self.time, float), 1.0, self.time == 3, {}


def frames_above(frame):
    while (frame := frame.f_back).f_globals["__name__"].startswith("trajkit."):
        yield frame


ENVS = {
    "right": lambda: [Drifting(spread=1, length=4), Drifting(length=5, spread=1)],
    "nested": lambda: [Drifting(nested=True, length=3)],
    "old gym": lambda: [OldGym(), OldGym()],
    "bandit": lambda: [Bandit(3)],
    "calls reset": lambda: [Drifting(length=3), CallsReset(spread=1, length=7)],
    "resets inline": lambda: [Drifting("inline", length=4)],
    "sub-envs": lambda: SyncVectorEnv([lambda: Drifting("inline", length=4)] * 2),
    "native": lambda: Native("next step", (3, 5), spread=1),
    "on its start": lambda: Native("same step", (4, 4), pay=0.0),
    "paid": lambda: Native("same step", (5, 7), spread=1),
    "frozen": lambda: Native("next step", (3, 5, 11), freezes=True),
    "turning": lambda: [Turning()],
    "next step": lambda: WalkerVectorEnv(3, "NextStep"),
    "same step": lambda: WalkerVectorEnv(3, "SameStep", nested=True),
    "disabled": lambda: WalkerVectorEnv(3, "Disabled"),
    "tensors": lambda: WalkerVectorEnv(3, "NextStep", "cpu"),
    "no finals": lambda: WalkerVectorEnv(3, "SameStep", "cpu", has_final=False),
    "Isaac Lab": lambda: IsaacLike(3),
    "ManiSkill": lambda: ManiSkillLike(3),
}


def start(env, on_device):
    """The SingleEnvs or the vector env, and the batched env."""
    if isinstance(env, list):
        env = list(map(SingleEnv, env))
        batched = batch_singles(env, None)
    else:
        batched = batch_vector(env, None, on_device, allow_missing_final=True)
    batched.seed(range(len(batched.limits)))
    return env, batched


def restored(env, batched):
    if not isinstance(env, list):
        env, state = pickle.loads(dumps((env, batched.state())))
        return env, restore_vector(env, state)
    singles, state = pickle.loads(dumps(([(e.env, e.state()) for e in env], batched.state())))
    singles = list(itertools.starmap(SingleEnv.from_state, singles))
    return singles, restore_singles(singles, state)


def dumps(value):
    """A pickle that names nothing private of the envs'."""
    pickled = cloudpickle.dumps(value)
    assert b"trajkit.envs._" not in pickled
    return pickled


def play(env, batched, between=lambda *both: both):
    """What each of 40 ticks gave, warned of or raised."""
    n_lanes, ticks = len(batched.limits), []
    ended, space = np.arange(n_lanes), batched.spec.action_space
    for _ in range(40):
        env, batched = between(env, batched)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                first = batched.reset(ended)
                tick = [columns.snapshot((first.observations, first.infos)), first.ready]
                batched.start_step(np.ones((n_lanes, *space.shape), space.dtype), None, False)
                step = batched.finish_step()
            except ValueError as error:
                return [*ticks, str(error)]
        ended = step.ended
        tick += [columns.snapshot((step.observations, step.rewards)), step.infos, ended]
        tick += [step.end_types, step.without_final, columns.has_tensors(step.observations)]
        ticks.append(repr([*tick, [str(each.message) for each in caught]]))
    return ticks


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("name", ENVS)
def test_a_batched_env_that_is_restored_at_each_tick_does_the_same(name, on_device):
    expected = play(*start(ENVS[name](), on_device))
    assert play(*start(ENVS[name](), on_device), restored) == expected


def test_the_state_holds_the_very_observations():
    singles, batched = start(ENVS["right"](), False)
    observations = batched.reset(np.arange(2)).observations
    assert (
        restore_singles(singles, batched.state()).reset(np.arange(1)).observations is observations
    )


def test_a_watched_old_env_is_two_frames_deep():
    singles, batched = start([OldGym()], False)
    batched.reset(np.arange(1))
    batched.start_step(np.zeros((1, 1)), None, False)
    batched.finish_step()
    assert len(singles[0].env.callers) == 2


@pytest.mark.parametrize("name", ["right", "old gym", "same step"])
def test_the_checks_come_off(name):
    env, batched = start(ENVS[name](), False)
    play(env, batched)
    assert batched.finish_step.__self__ is batched.start_step.__self__ is batched.reset.__self__


def test_later_seeds_go_to_the_resets_after_the_next():
    single = SingleEnv(Drifting(spread=1))
    single.seed(5, iter([6, 7]))
    for seed in (5, 6, 7):
        assert single.reset()[0].tolist() == Drifting(spread=1).reset(seed=seed)[0].tolist()


def test_descriptions():
    class Game:
        possible_agents = ("a",)

    class Grumpy:
        def __getattr__(self, name):
            raise RuntimeError(name)

    assert limits_of(PointEnv(max_episode_length=4)) == (4, 4)
    assert describe(Native("next step"))[:3] == (2, AutoresetMode.NEXT_STEP, None)
    assert is_game(Game())
    assert not is_game(Game)
    assert not is_game(Grumpy())


@pytest.mark.parametrize(
    ("make", "action"),
    [
        (lambda: PointEnv(max_episode_length=2), np.ones(2)),
        (lambda: GridWorldEnv(max_episode_length=2), 2),
        (lambda: NamedTask(PointEnv(), "b", one_hot_of="ab"), np.ones(2)),
        (lambda: bound_actions(PointEnv(), rescale=True), np.full(2, 0.5)),
        (lambda: bound_actions(SyncVectorEnv([PointEnv]), rescale=True), np.full((1, 2), 0.5)),
        (lambda: bound_actions(OldGym()), np.ones(1)),
    ],
)
def test_an_env_pickles_in_the_middle_of_an_episode(make, action):
    env = make()
    env.reset()
    env.step(action)
    env.note = "the user's"
    copy = pickle.loads(dumps(env))
    assert (type(copy), copy.action_space, copy.note) == (type(env), env.action_space, env.note)
    assert repr(copy.step(action)) == repr(env.step(action))
