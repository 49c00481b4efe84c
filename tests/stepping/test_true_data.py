"""Mistakes that libraries have shipped, in recording what envs and policies give."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from tests.sampler.parts import Constant, Counting, OldGym, fragments
from trajkit import StepType, TrajectoryBatch
from trajkit.policies import RandomPolicy
from trajkit.sampler import ExistingEnvUpdate, VecWorker

FIRST, MID, TERMINAL, TIMEOUT = StepType
three_lanes = {"worker_class": VecWorker, "worker_args": {"n_envs": 3}}


def altered(step, reset=None):
    """A Counting env whose results pass through these functions."""

    class Altered(Counting):
        def step(self, action):
            return step(self, action, *super().step(action))

        def reset(self, **options):
            result = super().reset(**options)
            return result if reset is None else reset(self, *result)

    return Altered


@pytest.mark.parametrize(
    ("own", "given", "expected"),
    [
        (None, 2, [FIRST, TIMEOUT]),
        (2, None, [FIRST, TIMEOUT]),
        (2, 9, [FIRST, TIMEOUT]),
        (9, 1, [TIMEOUT]),
        (None, 3, [FIRST, MID, TERMINAL]),
        (3, np.inf, [FIRST, MID, TERMINAL]),
    ],
)
def test_the_smaller_limit_applies(own, given, expected, make_sampler):
    env = Counting(3) if own is None else gymnasium.wrappers.TimeLimit(Counting(3), own)
    batch = make_sampler(Constant(), env, max_episode_length=given).obtain_samples(0, 1, None)
    assert batch.step_types.tolist() == expected
    assert batch.last_observations.tolist() == [[len(expected)]]
    assert batch.env_spec.max_episode_length == len(expected)


def test_a_wrapper_may_play_several_episodes_as_one(make_sampler):
    class Trials(gymnasium.Wrapper):
        def reset(self, **options):
            self.left = 3
            return self.env.reset(**options)

        def step(self, action):
            observation, reward, _, truncated, info = self.env.step(action)
            self.left -= truncated
            return (
                self.env.reset()[0] if truncated else observation,
                reward,
                not self.left,
                False,
                info,
            )

    env = Trials(gymnasium.wrappers.TimeLimit(Counting(None), 5))
    assert make_sampler(Constant(), env).obtain_samples(0, 1, None).lengths.tolist() == [15]


def test_each_lane_has_its_own_limit(make_sampler):
    envs = [Counting(None) for _ in range(3)]
    for env, limit in zip(envs, (2, 7, 4)):
        env.max_episode_length = limit
    sampler = make_sampler(Constant(), [envs], max_episode_length=5, **three_lanes)
    assert sampler.obtain_exact_trajectories(6, None).lengths.tolist() == [2, 2, 5, 5, 4, 4]


def test_an_endless_episode_is_an_error_unless_in_fragments(make_sampler, monkeypatch):
    monkeypatch.setattr("trajkit._loop.limits.ENDLESS", 50)
    with pytest.raises(ValueError, match=r"not ended after 50 steps.*max_episode_length="):
        make_sampler(Constant(), Counting(None)).obtain_samples(0, 1, None)
    assert make_sampler(Constant(), Counting(50)).obtain_samples(0, 1, None).n_steps == 50
    batch = make_sampler(Constant(), Counting(None), **fragments(1, 80)).obtain_samples(0, 1, None)
    assert batch.last_observations.tolist() == [[80]]


@pytest.mark.parametrize(("limit", "length", "ending"), [(3, 3, TIMEOUT), (5, 5, TERMINAL)])
def test_old_gym(limit, length, ending, make_sampler):
    env = OldGym(limit)
    batch = make_sampler(RandomPolicy(env), ExistingEnvUpdate(env)).obtain_exact_trajectories(
        2, None
    )
    assert batch.observations.tolist() == list(range(length)) * 2
    assert batch.step_types[-1] == ending
    assert batch.rewards.dtype == np.float64
    assert len(env.seeds) == 1


def test_the_old_api_under_gymnasiums_base_class(make_sampler):
    class Ported(OldGym, gymnasium.Env):
        pass

    batch = make_sampler(lambda _: [0], Ported(2)).obtain_samples(0, 1, None)
    assert batch.step_types.tolist() == [FIRST, TIMEOUT]


def test_infos_may_be_none(make_sampler):
    env = altered(lambda env, _, *result: (*result[:4], None), lambda env, first, _: (first, None))
    batch = make_sampler(Constant(), env).obtain_exact_trajectories(2, None)
    assert (batch.n_steps, batch.env_infos, batch.episode_infos) == (6, {}, {})


def test_a_function_returns_actions_alone(make_sampler):
    with pytest.raises(TypeError, match="actions alone"):
        make_sampler(lambda seen: (seen, {}), Counting()).obtain_samples(0, 1, None)


def test_gyms_own_envs(make_sampler):
    from trajkit.spaces._akro_spaces import gym

    def run():
        env = gym.make("MountainCar-v0", disable_env_checker=True)
        return make_sampler(RandomPolicy(env), env).obtain_samples(0, 1, None)

    batch = run()
    assert (batch.n_steps, batch.step_types[-1], batch.env_spec.max_episode_length) == (200, 3, 200)
    assert batch == run()


@pytest.mark.parametrize("is_shared_by_lanes", [False, True])
def test_envs_may_reuse_their_buffers(is_shared_by_lanes, make_sampler):
    def buffers():
        return np.zeros(1, np.float32), np.zeros(2), {"nested": {"count": np.zeros(1)}}

    shared = buffers()

    def step(env, action, *result):
        observation, reward, info = shared if is_shared_by_lanes else env.buffers
        observation[:] = reward[:] = info["nested"]["count"][:] = env.count + 10 * env.length
        action[:] = -1
        return observation, reward, result[2], False, info

    def reset(env, *result):
        env.buffers = getattr(env, "buffers", buffers())
        observation = (shared if is_shared_by_lanes else env.buffers)[0]
        observation[:] = 10 * env.length
        return observation, {}

    envs = [[altered(step, reset)(length) for length in (2, 3)]]
    batch = make_sampler(Constant(4), envs, **fragments(2, 4)).obtain_samples(0, 1, None)
    following = [21, 22, 21, 22, 31, 32, 33, 31]
    assert batch.observations.ravel().tolist() == [20, 21, 20, 21, 30, 31, 32, 30]
    assert batch.next_observations.ravel().tolist() == following
    assert batch.rewards.T.tolist() == [following] * 2
    assert batch.env_infos["nested"]["count"].ravel().tolist() == following
    assert set(batch.actions.ravel()) == {4}


def test_policies_may_reuse_their_buffers_and_spoil_their_inputs(make_sampler):
    class Spoiler:
        buffer = np.zeros((1, 1))

        def get_actions(self, observations):
            self.buffer[:] = observations
            observations[:] = -1
            return self.buffer, {"deep": {"seen": self.buffer}}

        def observe(self, actions, rewards):
            actions[:] = rewards[:] = -1

        def final_info(self, observations, mask):
            return self.get_actions(observations)[1]

    batch = make_sampler(Spoiler(), Counting()).obtain_exact_trajectories(2, None)
    for column in batch.observations, batch.actions, batch.agent_infos["deep"]["seen"]:
        assert column.ravel().tolist() == [0, 1, 2] * 2
    assert batch.last_observations.tolist() == batch.last_agent_infos["deep"]["seen"].tolist()
    assert batch.last_observations.tolist() == [[3], [3]]
    assert set(batch.rewards) == {1}


def test_infos_and_structure_are_kept(make_sampler):
    def observe(env):
        return {"arm": {"pos": np.array([env.count / 3])}, "img": np.full((2, 2), env.count, "u1")}

    def step(env, action, *result):
        info = {"b": [0, 0.7, 0][env.count - 1], **({"late": "text"} if env.count == 3 else {})}
        return observe(env), *result[1:4], info

    env = altered(step, lambda env, *result: (observe(env), {"a": 1, "task": {"goal": 1.5}}))()
    env.observation_space = Dict(
        arm=Dict(pos=Box(0, 1, (1,), np.float64)), img=Box(0, 255, (2, 2), np.uint8)
    )
    sampler = make_sampler(RandomPolicy(env), env, **fragments(1, 2))
    batch = TrajectoryBatch.concatenate(*[sampler.obtain_samples(0, 1, None) for _ in range(2)])
    assert batch.observations["arm"]["pos"].ravel().tolist() == [0, 1 / 3, 2 / 3, 0]
    assert batch.last_observations["img"].dtype == np.uint8
    assert batch.env_infos["b"].tolist() == [0, 0.7, 0, 0]
    assert batch.env_infos["late"].tolist() == ["", "", "text", ""]
    assert batch.env_infos["_late"].tolist() == [False, False, True, False]
    assert batch.episode_infos["task"]["goal"].tolist() == [1.5] * 3
    assert batch.episode_infos.keys() == {"a", "task"}


def test_observations_are_never_rounded_to_an_earlier_dtype(make_sampler):
    env = altered(lambda env, action, *result: (np.array([env.count / 3]), *result[1:]))
    batch = make_sampler(Constant(), env, **three_lanes).obtain_exact_trajectories(4, None)
    assert batch.next_observations.ravel().tolist() == [1 / 3, 2 / 3, 1] * 4


def test_text_observations(make_sampler):
    env = altered(lambda env, _, *result: ("x" * env.count, *result[1:]), lambda *_: ("", {}))()
    env.observation_space = gymnasium.spaces.Text(9, min_length=0)
    batch = make_sampler(Constant(), env, **three_lanes).obtain_exact_trajectories(4, None)
    assert batch.next_observations.tolist() == ["x", "xx", "xxx"] * 4


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda env, _, o, *rest: (o[0], *rest), "observations must conform"),
        (lambda env, _, o, *rest: (o if env.count < 3 else o.repeat(2), *rest), "keep their shape"),
        (lambda env, _, o, r, *rest: (o, None, *rest), "reward must be a number"),
        (lambda env, _, o, r, *rest: (o, [1, 1, np.inf][env.count - 1], *rest), "lane 0, step 2"),
        (lambda env, _, *result: result[:4], "expected 5"),
    ],
)
def test_a_faulty_env_is_an_error(step, message, make_sampler):
    with pytest.raises(ValueError, match=message):
        make_sampler(Constant(), altered(step), **fragments(2, 1)).obtain_samples(0, 8, None)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((np.zeros((2, 1)), {}), "batch dimension of actions to be 3"),
        ((np.zeros(3), {}), "actions must conform to action_space"),
        ((np.zeros((3, 1)), {"value": np.zeros(2)}), r"agent_infos\['value'\]"),
    ],
)
def test_a_faulty_policy_is_an_error(result, message, make_sampler):
    class Faulty:
        def get_actions(self, observations):
            return result

    with pytest.raises(ValueError, match=message):
        make_sampler(Faulty(), Counting(), **three_lanes).obtain_samples(0, 1, None)


def test_lanes_must_have_the_same_spaces(make_sampler):
    odd = Counting()
    odd.action_space = Discrete(2)
    with pytest.raises(ValueError, match="same spaces"):
        make_sampler(Constant(), [[Counting(), odd, Counting()]], **three_lanes)
