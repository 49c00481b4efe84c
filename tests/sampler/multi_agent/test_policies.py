"""What MultiAgentWorker tells its policies, and when."""

import pickle
import warnings

import numpy as np
import pytest
from gymnasium.spaces import Discrete

pytest.importorskip("pettingzoo")

from tests.sampler.multi_agent.games import NAMES, Scripted, Tavern, classic, factory, ones, play
from trajkit.policies import (
    EpsilonGreedy,
    FixedPolicy,
    FrameStack,
    LinearSchedule,
    PerAgentPolicy,
    RandomPolicy,
)
from trajkit.sampler import LocalSampler, VecSampler

TAVERNS = [[Tavern(lane) for lane in range(4)]]
TEAMS = pytest.mark.parametrize("teams", [None, {"pair": ["ann", "cat"]}, {"all": NAMES}])


class Bookkeeper:
    """Reports its episode's steps, actions and rewards so far, and what it sees."""

    def reset(self, do_resets=None):
        if do_resets is None or do_resets.all():
            self.totals = np.zeros((1 if do_resets is None else len(do_resets), 3))
        self.totals[do_resets] = 0

    def get_actions(self, observations):
        infos = self.final_info(observations, None)
        self.totals[:, 0] += 1
        return np.random.randint(3, size=len(observations)), infos

    def observe(self, actions, rewards):
        self.totals[:, 1:] += np.column_stack([actions, rewards])

    def final_info(self, observations, mask):
        return {"totals": self.totals.copy(), "seen": observations}


class OpenBookkeeper(Bookkeeper):
    def get_state(self):
        return self.totals

    def set_state(self, state):
        self.totals = state


class LoneBookkeeper:
    """The same with `get_action` alone, and no state to show."""

    def __init__(self):
        self._books = Bookkeeper()

    def __getattr__(self, name):
        if name not in ("reset", "observe", "final_info"):
            raise AttributeError(name)
        return getattr(self._books, name)

    def get_action(self, observation):
        actions, infos = self._books.get_actions(observation[None])
        return actions[0], {key: value[0] for key, value in infos.items()}


@TEAMS
@pytest.mark.parametrize(
    "policy",
    [OpenBookkeeper(), LoneBookkeeper(), Bookkeeper(), FrameStack(Bookkeeper(), 1)],
    ids=["batched", "lone", "hidden", "wrapped"],
)
def test_a_policy_lives_through_each_agents_own_episode(policy, teams):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        batches = play(policy, TAVERNS, 10, n_envs=4, teams=teams)
    for batch in batches.values():
        assert batch.agent_infos.keys() == batch.last_agent_infos.keys() == {"totals", "seen"}
        assert (batch.agent_infos["seen"] == batch.observations).all()
        assert (batch.last_agent_infos["seen"] == batch.last_observations).all()
        for each in batch:
            totals = np.column_stack([np.ones(each.n_steps), each.actions, each.rewards]).cumsum(0)
            assert each.agent_infos["totals"].tolist() == [[0, 0, 0], *totals[:-1].tolist()]
            assert each.last_agent_infos["totals"].tolist() == totals[-1:].tolist()


@TEAMS
def test_recurrent_torch_state(teams):
    torch = pytest.importorskip("torch")
    from trajkit.torch import TorchPolicy, to_torch

    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.heads = torch.nn.GRUCell(4, 5), torch.nn.Linear(5, 4)

        def forward(self, observations, state, prev_action, prev_reward):
            inputs = torch.column_stack([observations, prev_action, prev_reward])
            state = self.cell(inputs / 10, state)
            outputs = self.heads(state)
            return {"logits": outputs[:, :3], "value": outputs[:, 3], "state": state}

    torch.manual_seed(0)
    policy = TorchPolicy(
        Recurrent(), Discrete(3), initial_state=torch.ones(5), prev_action=True, prev_reward=True
    )
    for batch in play(policy, TAVERNS, 6, n_envs=4, teams=teams).values():
        for episode in batch:
            data = to_torch(episode, dtype=torch.float32)
            values = policy.unroll(
                torch.cat([data.observations, data.last_observations])[None],
                torch.ones(1, episode.n_steps + 1, 5),
                torch.cat([torch.zeros(1), data.actions])[None],
                torch.cat([torch.zeros(1), data.rewards])[None],
            )["value"]
            recorded = torch.cat([data.agent_infos["value"], data.last_agent_infos["value"]])
            torch.testing.assert_close(recorded, values[0])


def test_a_masking_torch_policy_never_sees_a_finished_board():
    torch = pytest.importorskip("torch")
    from trajkit.torch import TorchPolicy

    class Masked(torch.nn.Module):
        def forward(self, observations):
            assert observations["action_mask"].any(1).all()
            return observations["action_mask"].float().log()

    game = classic("tictactoe").env
    teams = {"both": ["player_1", "player_2"]}
    batch = play(TorchPolicy(Masked(), Discrete(9)), game, 10, n_envs=3, teams=teams)["both"]
    assert batch.observations["action_mask"][np.arange(batch.n_steps), batch.actions].all()
    assert np.allclose(
        np.exp(-batch.agent_infos["log_prob"]), batch.observations["action_mask"].sum(1)
    )


@TEAMS
def test_frames_are_those_of_the_agents_own_turns(teams):
    stacker = FrameStack(OpenBookkeeper(), 3)
    for batch in play(stacker, TAVERNS, 6, n_envs=4, teams=teams).values():
        assert (batch.agent_infos["seen"] == stacker.stack(batch)).all()
        assert (batch.last_agent_infos["seen"] == stacker.stack(batch, last=True)).all()


def test_a_script_advances_only_at_its_agents_turns():
    script = [0, 1, 2, 2, 1, 0] * 4
    for batch in play(FixedPolicy(None, script), TAVERNS, 6, n_envs=4).values():
        assert all(each.actions.tolist() == script[: each.n_steps] for each in batch)


def test_a_team_is_asked_once_a_tick_and_not_when_all_wait():
    sizes = []

    def counting(observations):
        sizes.append(len(observations))
        return ones(observations)

    game = Scripted(ann="awwaT", bob="aawwT")
    play(counting, game, 3, n_envs=3, teams={"both": ["ann", "bob"]})
    assert sizes == [6, 6, 6]


def test_self_play_copies_draw_apart():
    game = Scripted(ann="a" * 30 + "T", bob="a" * 30 + "T")
    with LocalSampler(factory(2), RandomPolicy(Discrete(3)), game) as sampler:
        calls = [sampler.obtain_exact_trajectories(1, None, update) for update in (None, game)]
    drawn = [tuple(each.actions) for call in calls for batch in call.values() for each in batch]
    assert len(set(drawn)) == 8


class Constant:
    def __init__(self, action):
        self.action = action

    def get_action(self, observation):
        return self.action, {}

    def get_param_values(self):
        return np.array(self.action)

    def set_param_values(self, values):
        self.action = int(values)


class BatchedConstant(Constant):
    def get_actions(self, observations):
        return np.full(len(observations), self.action), {}


def actions_of(sampler, update, env_update=None):
    batches = sampler.obtain_exact_trajectories(2, update, env_update)
    return ["".join(map(str, batch.actions)) for batch in batches.values()]


TRIO = Scripted(ann="aT", bob="aT", cat="aT")
KINDS = pytest.mark.parametrize("kind", [Constant, BatchedConstant])
SAMPLERS = pytest.mark.parametrize("sampler_class", [LocalSampler, VecSampler])


@KINDS
@SAMPLERS
def test_updates_of_one_policy_for_all(kind, sampler_class):
    with sampler_class(factory(2, n_envs=2), kind(0), TRIO) as sampler:
        assert actions_of(sampler, None) == ["0000"] * 3
        assert actions_of(sampler, np.array(1)) == ["1111"] * 3
        assert actions_of(sampler, None, TRIO) == ["1111"] * 3
        assert actions_of(sampler, [np.array(2), None]) == ["2211"] * 3
        assert actions_of(sampler, [None, kind(0)]) == ["2200"] * 3
        assert actions_of(sampler, kind(1)) == ["1111"] * 3


@KINDS
@SAMPLERS
def test_updates_by_name(kind, sampler_class):
    shared, own = kind(0), kind(1)
    policy = PerAgentPolicy({"ann": shared, "bob": own, "cat": shared})
    with sampler_class(factory(2, n_envs=2), policy, TRIO) as sampler:
        assert actions_of(sampler, None) == ["0000", "1111", "0000"]
        shared.action, own.action = 2, 0
        assert actions_of(sampler, None) == ["0000", "1111", "0000"]
        assert actions_of(sampler, policy.get_param_values()) == ["2222", "0000", "2222"]
        assert actions_of(sampler, {"cat": 1, "bob": 2}) == ["1111", "2222", "1111"]
        for update, message in [
            ({"ann": 0}, "no parameters for 'bob'"),
            ({"ann": 0, "bob": 0, "cat": 2}, "name one policy"),
            ({"ann": 0, "bob": 0, "dan": 0}, "Expected a dict of parameters"),
            (np.zeros(2), "Expected a dict of parameters"),
        ]:
            with pytest.raises(ValueError, match=message):
                actions_of(sampler, update)
        assert actions_of(sampler, None) == ["1111", "2222", "1111"]
        assert actions_of(pickle.loads(pickle.dumps(sampler)), None) == ["1111", "2222", "1111"]


def test_policies_without_parameters_need_no_update():
    policy = PerAgentPolicy({"ann": Constant(0), "bob": ones, "cat": FixedPolicy(None, [0])})
    assert list(policy.get_param_values()) == ["ann"]
    with LocalSampler(factory(), policy, TRIO) as sampler:
        assert actions_of(sampler, {"ann": 2}) == ["22", "11", "00"]


def test_schedules_follow_all_agents_steps():
    explorer = EpsilonGreedy(ones, Discrete(3), LinearSchedule(1, 0, 60))
    with LocalSampler(factory(), explorer, TRIO) as sampler:
        for expected in ({0, 1, 2}, {1}):
            batches = sampler.obtain_exact_trajectories(20, None)
            assert all(set(batch.actions) == expected for batch in batches.values())


def test_per_agent_policy_outside_a_sampler():
    policy = PerAgentPolicy({"ann": FixedPolicy(None, [2, 0]), "bob": ones})
    observations = np.zeros((1, 2))
    actions, infos = policy.get_actions({"ann": observations, "bob": observations})
    assert (actions, infos) == ({"ann": [2], "bob": [1]}, {"ann": {}, "bob": {}})
    assert policy.get_actions({"ann": observations})[0] == {"ann": [0]}
    policy.reset()
    assert policy.get_actions({"ann": observations})[0] == {"ann": [2]}


@pytest.mark.parametrize(
    ("policy", "error", "message"),
    [
        (PerAgentPolicy({"ann": ones, "Bob": ones}), ValueError, r"none for \['bob', 'cat'\]"),
        (dict.fromkeys(NAMES, ones), TypeError, r"PerAgentPolicy\(dict\)"),
        (FrameStack(PerAgentPolicy({"ann": ones}), 2), ValueError, "wrappers inside"),
        (lambda observations: observations, ValueError, r"expected shape \(1,\), but got \(1, 2\)"),
    ],
)
def test_bad_policies(policy, error, message):
    with pytest.raises(error, match=message):
        play(policy, TRIO)


def test_the_sampler_goes_on_after_a_policy_fails():
    class FailsOnce(OpenBookkeeper):
        n_calls = 0

        def get_actions(self, observations):
            self.n_calls += 1
            if self.n_calls == 2:
                raise KeyError("once")
            return super().get_actions(observations)

    layout = factory(teams={"both": ["ann", "bob"]})
    with LocalSampler(layout, FailsOnce(), Scripted(ann="aaaT", bob="awaT")) as sampler:
        with pytest.raises(KeyError, match="once"):
            sampler.obtain_samples(0, 1, None)
        batch = sampler.obtain_samples(0, 1, None)["both"]
    assert batch.agent_infos["totals"][:, 0].tolist() == [0, 1, 2, 0, 1]
