"""The loop's seams: a tick in two halves, and a state that can be saved."""

import pickle

import gymnasium
import numpy as np
import pytest

from tests.sampler.parts import Remembering
from trajkit._loop.assembly import Origin
from trajkit._loop.loop import Loop
from trajkit._loop.storing import loop_states, state_of
from trajkit.envs._shared import SingleEnv, batch_singles, batch_vector
from trajkit.policies._shared import batched
from trajkit.testing import assert_batches_equal


def parts(mode, lengths=(3, 5, 4)):
    envs = [gymnasium.make("Pendulum-v1", max_episode_steps=length) for length in lengths]
    if mode == "list":
        env = batch_singles(list(map(SingleEnv, envs)), None)
    else:
        makers = [Given(each) for each in envs]
        env = batch_vector(gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode), None)
    env.seed(range(len(envs)))
    return env, batched(Remembering())


def take_results(loop):
    loop.take_results(loop.env.finish_step())


class Given:
    def __init__(self, env):
        self.env = env

    def __call__(self):
        return self.env


@pytest.mark.parametrize("mode", ["list", "NextStep", "SameStep"])
@pytest.mark.parametrize("quotas", [None, [2, 1, 3]])
def test_a_new_loop_goes_on_from_the_state_saved_at_any_half_tick(mode, quotas):
    def batches(saved_at):
        env, policy = parts(mode)
        loop, found, count = Loop(env, policy), [], 0
        for _ in range(2):
            loop.start(quotas and np.array(quotas))
            while not loop.is_done and (quotas or loop.n_ticks < 6):
                for half in Loop.choose_actions, take_results:
                    half(loop)
                    if (count := count + 1) == saved_at:
                        env, policy, state, chosen = pickle.loads(
                            pickle.dumps(
                                (env, policy, state_of([loop.state]), loop.state.chosen), 5
                            )
                        )
                        loop = Loop(env, policy, *loop_states([np.arange(3)], state))
                        loop.state.chosen = chosen
            found.append(loop.collect(Origin()))
        return found

    unbroken = batches(None)
    for saved_at in range(1, 25):
        for actual, expected in zip(batches(saved_at), unbroken):
            assert_batches_equal(actual, expected, dtypes=True, provenance=True)


def test_two_loops_interleave():
    alone = Loop(*parts("list"))
    alone.start()
    alone.run(7)
    expected = alone.collect(Origin())
    first, second = Loop(*parts("list")), Loop(*parts("list"))
    first.choose_actions()
    for tick in range(7):
        second.choose_actions()
        take_results(first)
        if tick < 6:
            first.choose_actions()
        take_results(second)
    for loop in first, second:
        assert_batches_equal(loop.collect(Origin()), expected, provenance=True)


def test_a_lane_steps_unless_it_is_idle_or_resetting():
    loop = Loop(*parts("NextStep", lengths=(2, 2, 9)))
    loop.start(np.array([1, 2, 1]))
    seen = []
    for _ in range(4):
        loop.choose_actions()
        seen.append((loop.state.stepping(loop.env.resetting).tolist(), loop.env.resetting.tolist()))
        take_results(loop)
    assert seen[1:] == [([1, 1, 1], []), ([0, 0, 1], [1]), ([0, 1, 1], [])]
