"""from_unity, on a scripted BaseEnv with ML-Agents' own steps and specs. No Unity build runs."""

import functools

import numpy as np
import pytest
from gymnasium import spaces

from trajkit import StepType
from trajkit.envs import from_unity
from trajkit.policies import PerAgentPolicy, RandomPolicy
from trajkit.sampler import LocalSampler, MultiAgentWorker, MultiprocessingSampler, WorkerFactory
from trajkit.spaces import to_gymnasium
from trajkit.testing import assert_batches_equal

unity = pytest.importorskip("mlagents_envs.base_env")
pytestmark = pytest.mark.outside

FIRST, MID, TERMINAL, TIMEOUT = StepType


def behavior(shapes=((2,),), n_continuous=1, branches=()):
    sensors = [
        unity.ObservationSpec(
            shape, (unity.DimensionProperty.NONE,) * len(shape), unity.ObservationType.DEFAULT, "s"
        )
        for shape in shapes
    ]
    return unity.BehaviorSpec(sensors, unity.ActionSpec(n_continuous, branches))


class Scene(unity.BaseEnv):
    """Each id's script has a letter a tick, and then repeats.

    `d` it decides, `T` it terminates, `I` it is interrupted, `B` it terminates and decides, and `.`
    it says nothing. A sensor is full of `100 * id + tick`, and half more at an ending. A decision
    is paid the tick and an ending ten times that; the group gets minus the tick. Each branch
    forbids the action `tick % size`. The order of the ids changes from tick to tick.
    """

    def __init__(self, **behaviors):
        self._behaviors = behaviors
        self._tick = None
        self.received, self.n_resets, self.is_closed = {}, 0, False

    @property
    def behavior_specs(self):
        known = {} if self._tick is None else self._behaviors
        return unity.BehaviorMapping({name: spec for name, (spec, _) in known.items()})

    def reset(self):
        self._tick = 0
        self.n_resets += 1

    def step(self):
        for name in self._behaviors:
            assert all((id_, self._tick) in self.received for id_ in self._ids(name, "dB"))
        self._tick += 1

    def close(self):
        self.is_closed = True

    def set_actions(self, behavior_name, action):
        ids = self._ids(behavior_name, "dB")
        spec = self._behaviors[behavior_name][0].action_spec
        spec._validate_action(action, len(ids), behavior_name)
        assert (action.continuous.dtype, action.discrete.dtype) == (np.float32, np.int32)
        for row, id_ in enumerate(ids):
            self.received[id_, self._tick] = [*action.continuous[row], *action.discrete[row]]

    def set_action_for_agent(self, behavior_name, agent_id, action):
        raise AssertionError("one call for each behaviour is enough")

    def get_steps(self, behavior_name):
        spec, tick = self._behaviors[behavior_name][0], self._tick

        def fields(ids, offset, reward):
            return {
                "obs": [
                    np.add.outer(100 * ids + tick + offset, np.zeros(each.shape)).astype(np.float32)
                    for each in spec.observation_specs
                ],
                "reward": np.full(len(ids), reward, np.float32),
                "agent_id": ids,
                "group_id": ids % 2 + 1,
                "group_reward": np.full(len(ids), -tick, np.float32),
            }

        deciding, ending = self._ids(behavior_name, "dB"), self._ids(behavior_name, "TIB")
        masks = [
            np.tile(np.arange(size) == tick % size, (len(deciding), 1))
            for size in spec.action_spec.discrete_branches
        ]
        interrupted = np.isin(ending, self._ids(behavior_name, "I"))
        return (
            unity.DecisionSteps(**fields(deciding, 0, tick), action_mask=masks or None),
            unity.TerminalSteps(**fields(ending, 0.5, 10 * tick), interrupted=interrupted),
        )

    def _ids(self, name, letters):
        scripts = self._behaviors[name][1]
        ids = [id_ for id_, own in scripts.items() if own[self._tick % len(own)] in letters]
        return np.array(ids[:: (-1) ** self._tick], np.int32)


def factory(n_ticks, limit=None, n_workers=1):
    return WorkerFactory(
        seed=0,
        n_workers=n_workers,
        max_episode_length=limit,
        worker_class=MultiAgentWorker,
        worker_args={"timesteps_per_call": n_ticks},
    )


def random_policies(scene):
    game = from_unity(scene)
    teams = game.agents_by_behavior
    return PerAgentPolicy({name: RandomPolicy(game.action_space(teams[name][0])) for name in teams})


def sample(scene, n_ticks, **options):
    make = functools.partial(from_unity, scene, **options)
    with LocalSampler(factory(n_ticks), random_policies(scene), make) as sampler:
        return sampler.obtain_samples(0, 1, None)


def of_id(batch, id_):
    return batch[batch.episode_infos["agent_id"] == id_]


@pytest.mark.parametrize(
    ("script", "seen", "lasts", "rewards", "step_types"),
    [
        ("d.d.d..", [0, 2], [4], [2, 4], [FIRST, MID]),
        ("..dd.I.", [2, 3], [5.5], [3, 50], [FIRST, TIMEOUT]),
        ("d..T.dd", [0, 5], [3.5, 6], [30, 6], [TERMINAL, FIRST]),
        ("ddBBd..", [0, 1, 2, 3], [2.5, 3.5, 4], [1, 20, 30, 4], [FIRST, *[TERMINAL] * 2, FIRST]),
        (".TddTT.", [2, 3], [4.5], [3, 40], [FIRST, TERMINAL]),
    ],
    ids=["waits", "comes and is interrupted", "ends between", "in both lists", "ends unasked"],
)
def test_an_agents_steps(script, seen, lasts, rewards, step_types):
    scene = Scene(walker=(behavior(), {5: "dddTddd", 7: script, 9: ".d.d.dI"}))
    batch = of_id(sample(scene, 6)["walker"], 7)
    assert (batch.observations[:, 0] - 700).tolist() == seen
    assert (batch.last_observations[:, 0] - 700).tolist() == lasts
    assert batch.rewards.tolist() == rewards
    assert batch.step_types.tolist() == step_types
    assert batch.actions.tolist() == [scene.received[7, tick] for tick in seen]


def test_agents_that_restart_at_once_keep_their_lanes_and_the_scene_runs_on():
    scene = Scene(ball=(behavior(), {1: "Bdd", 2: "Bdd", 3: "Bd"}))
    batch = sample(scene, 12)["ball"]
    grid = batch.to_time_major()
    assert grid.valids.shape == (12, 3) and grid.valids.all()
    assert np.array_equal(grid.observations[..., 0], np.add.outer(range(12), [100, 200, 300]))
    assert batch.terminals.sum() == 4 + 4 + 6
    assert scene.n_resets == 2 and scene.is_closed  # one to learn the specs, and one to start


def test_a_scene_goes_on_while_it_is_empty():
    scene = Scene(walker=(behavior(), {1: "dT....", 2: "....dT"}))
    assert sample(scene, 5)["walker"].observations[:, 0].tolist() == [100, 204]


def test_new_ids_take_the_places_of_those_that_left():
    scripts = {id_: "." * id_ + "ddT" + "." * 60 for id_ in range(50)}
    batch = sample(Scene(wave=(behavior(), scripts)), 55, max_agents=2)["wave"]
    assert sorted(batch.episode_infos["agent_id"]) == list(range(50))
    assert (batch.lengths == 2).all() and len(set(batch.provenance["lane"])) == 2
    with pytest.raises(ValueError, match="'wave' has more than 1 agents at once"):
        sample(Scene(wave=(behavior(), scripts)), 55, max_agents=1)


def test_each_behaviour_has_its_own_spaces_masks_and_actions():
    scene = Scene(
        striker=(behavior([(3,), (3, 8, 8), (2,)], 2, (3, 2)), {1: "ddddI", 2: ".d.dT"}),
        goalie=(behavior([(4,)], 0, (3,)), {3: "ddddd"}),
        fan=(behavior([(4,)], 0, (2, 4)), {4: "ddddd"}),
    )
    batches = sample(scene, 4)
    assert {name: to_gymnasium(own.env_spec.action_space) for name, own in batches.items()} == {
        "striker": spaces.Dict(
            continuous=spaces.Box(-1, 1, (2,)), discrete=spaces.MultiDiscrete([3, 2])
        ),
        "goalie": spaces.Discrete(3),
        "fan": spaces.MultiDiscrete([2, 4]),
    }
    striker = of_id(batches["striker"], 1)
    sensors = striker.observations["observation"]
    assert [each.shape for each in sensors] == [(4, 3), (4, 3, 8, 8), (4, 2)]
    assert sensors[1][:, 2, 7, 7].tolist() == [100, 101, 102, 103]
    assert striker.next_observations["action_mask"].tolist() == [
        [1, 0, 1, 1, 0],
        [1, 1, 0, 0, 1],
        [0, 1, 1, 1, 0],
        [1, 1, 1, 1, 1],  # an ending has no mask
    ]
    sent = np.column_stack([striker.actions["continuous"], striker.actions["discrete"]])
    assert sent.tolist() == [scene.received[1, tick] for tick in range(4)]
    assert batches["goalie"].actions.tolist() == [scene.received[3, tick][0] for tick in range(4)]
    assert batches["fan"].actions.tolist() == [scene.received[4, tick] for tick in range(4)]
    assert not any(batch.replace().check() for batch in batches.values())


def test_group_rewards():
    scene = Scene(team=(behavior(), {1: "dd.T"}))
    batch = sample(scene, 3)["team"]
    assert (batch.rewards.tolist(), batch.env_infos["group_reward"].tolist()) == ([1, 30], [-1, -3])
    assert batch.episode_infos["group_id"].tolist() == [2]
    assert sample(scene, 3, add_group_reward=True)["team"].rewards.tolist() == [0, 27]


def make_scene():
    return Scene(walker=(behavior(), {1: "Bd.d", 2: "d..I."}))


def test_other_processes_give_the_same_fragments():
    def make():
        return from_unity(make_scene())

    arguments = factory(3, n_workers=2), random_policies(make_scene()), make
    with LocalSampler(*arguments) as local, MultiprocessingSampler(*arguments) as remote:
        for _ in range(3):
            batches = [each.obtain_samples(0, 1, None)["walker"] for each in (local, remote)]
            assert_batches_equal(*batches, provenance=True)


def test_whole_games_need_a_limit():
    policy, game = random_policies(make_scene()), from_unity(make_scene())
    with LocalSampler(factory(None, 3), policy, game) as sampler:
        batch = sampler.obtain_exact_trajectories(2, None)["walker"]
    assert of_id(batch, 1).step_types.tolist() == [FIRST, TIMEOUT] * 2
    sampler = LocalSampler(factory(None), policy, game)
    with sampler, pytest.raises(ValueError, match="Give timesteps_per_call"):
        sampler.obtain_samples(0, 1, None)


def test_bad_scenes():
    with pytest.raises(TypeError, match="Expected an ML-Agents BaseEnv"):
        from_unity("3DBall")
    with pytest.raises(ValueError, match="no behaviour after its reset"):
        from_unity(Scene())
    scene = make_scene()
    game = from_unity(scene)
    scene._behaviors["late"] = behavior(), {}
    with pytest.raises(ValueError, match="'late' appeared after from_unity"):
        game.reset()
