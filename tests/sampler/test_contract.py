"""The promises that every sampler keeps."""

import pickle
import random
import warnings

import numpy as np
import pytest

from tests.sampler.parts import Constant, Counting, Drawing, Remembering, fragments, value
from trajkit import StepType, TrajectoryBatch
from trajkit.policies import RandomPolicy
from trajkit.sampler import (
    CentralSampler,
    DefaultWorker,
    EnvUpdate,
    ExistingEnvUpdate,
    FragmentWorker,
    LocalSampler,
    MultiprocessingSampler,
    NewEnvUpdate,
    RaySampler,
    SetTaskUpdate,
    VecSampler,
    VecWorker,
    Worker,
    WorkerError,
)
from trajkit.testing import assert_batches_equal

FIRST, MID, TERMINAL, TIMEOUT = StepType
REMOTE = [MultiprocessingSampler, pytest.param(RaySampler, marks=pytest.mark.ray)]


class Lockstep(CentralSampler):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, overlap=False, **options)


IN_PROCESS, CENTRAL = [LocalSampler, VecSampler], [CentralSampler, Lockstep]
every_sampler = pytest.mark.parametrize("kind", [*IN_PROCESS, *CENTRAL, *REMOTE], indirect=True)
two_lanes = {"n_workers": 2, "worker_class": VecWorker, "worker_args": {"n_envs": 2}}


@pytest.fixture
def kind(request):
    if request.param is RaySampler:
        request.getfixturevalue("local_ray")
    return request.param


def error_of(kind, error, in_env=False):
    """An exception comes through as it is, unless it is raised in another process."""
    return error if kind in IN_PROCESS or (kind in CENTRAL and not in_env) else WorkerError


@every_sampler
def test_endings_and_updates(kind, make_sampler):
    sampler = make_sampler(Constant(7), Counting(3), kind, n_workers=2, max_episode_length=3)
    batch = sampler.obtain_samples(0, 1, None)
    assert batch.observations.ravel().tolist() == [0, 1, 2]
    assert batch.last_observations.tolist() == [[3]]
    assert batch.step_types.tolist() == [FIRST, MID, TERMINAL]
    assert batch.actions.ravel().tolist() == [7, 7, 7]
    assert batch.env_spec == sampler.env_spec
    kept = pickle.loads(pickle.dumps(batch))

    def each_worker(agent_update=None, env_update=None):
        parts = sampler.obtain_exact_trajectories(1, agent_update, env_update)
        return [(part.actions[0, 0], part.rewards[0], part.step_types[-1]) for part in parts]

    assert each_worker(value(1), Counting(4)) == [(1, 1, TIMEOUT)] * 2
    assert each_worker(Constant(2), lambda: Counting(1, 5.0)) == [(2, 5, TERMINAL)] * 2
    tasks = [SetTaskUpdate(Counting, 6.0), None]
    assert each_worker([value(3), None], tasks) == [(3, 6, TERMINAL), (2, 5, TERMINAL)]
    envs = [NewEnvUpdate(Counting), ExistingEnvUpdate(Counting(9, 8.0))]
    assert each_worker([None, Constant(4)], envs) == [(3, 1, TERMINAL), (4, 8, TIMEOUT)]
    assert each_worker(value(5)) == [(5, 1, TERMINAL), (5, 8, TIMEOUT)]
    steps = sampler.total_env_steps
    assert steps == 3 + 6 + 2 + 2 + 6 + 6
    latest = sampler.obtain_samples(0, 6, None)
    assert set(latest.agent_infos["total"]) == {steps}
    assert set(latest.provenance["policy_version"]) == {5}
    for updates in [([value(1)], None), (None, [Counting()] * 3)]:
        with pytest.raises(ValueError, match="one entry for each of the 2 workers"):
            sampler.obtain_samples(0, 1, *updates)

    sampler.close()
    sampler.shutdown_worker()
    assert_batches_equal(batch, kept)
    with pytest.raises(ValueError, match="read-only"):
        batch.observations[0] = 9
    with pytest.raises(TypeError, match="read-only"):
        batch.agent_infos["total"] = None
    with pytest.raises(RuntimeError, match="is closed"):
        sampler.obtain_samples(0, 1, None)


@every_sampler
def test_no_length_bias(kind, make_sampler):
    sampler = make_sampler(Constant(), [Counting(3), Counting(30)], kind, n_workers=2)
    assert sampler.obtain_exact_trajectories(5, None).lengths.tolist() == [3] * 5 + [30] * 5
    singles = [sampler.obtain_samples(0, 1, None) for _ in range(10)]
    assert [batch.lengths.tolist() for batch in singles] == [[3], [30]] * 5
    lengths = sampler.obtain_samples(0, 500, None).lengths
    assert abs((lengths == 3).sum() - (lengths == 30).sum()) <= 1


@every_sampler
def test_fragments_go_on_with_the_policys_state(kind, make_sampler):
    sampler = make_sampler(Remembering(), Counting(5), kind, n_workers=2, **fragments(2, 2))
    batches = [sampler.obtain_samples(0, 1, update) for update in (None, Remembering(), None)]
    joined = TrajectoryBatch.concatenate(*batches)
    assert joined.to_time_major().actions[:, :, 0].T.tolist() == [[0, 2, 5, 9, 14, 0]] * 4
    assert batches[1].last_agent_infos["next"].tolist() == [14] * 4
    assert batches[1].prev_actions.ravel().tolist() == [2, 5] * 4
    assert batches[1].provenance["lane"].tolist() == [0, 1, 2, 3]
    assert len(set(joined.provenance["episode_id"])) == 8
    assert sampler.obtain_samples(0, 9, None).n_steps == 16

    after_update = sampler.obtain_samples(0, 1, None, Counting(5))
    assert after_update.provenance["start_step"].tolist() == [0] * 4
    assert set(after_update.provenance["episode_id"]).isdisjoint(joined.provenance["episode_id"])
    assert sampler.obtain_exact_trajectories(3, None).lengths.tolist() == [5] * 6


@pytest.mark.slow
@every_sampler
def test_streams_differ_repeat_and_leave_the_callers_alone(kind, make_sampler):
    def draws(sampler):
        batch = sampler.obtain_exact_trajectories(2, None)
        return np.concatenate([batch.actions.ravel(), *batch.env_infos.values()]).tolist()

    def start(seed):
        return make_sampler(RandomPolicy(Drawing()), Drawing(), kind, seed=seed, **two_lanes)

    random.seed(5)
    np.random.seed(5)
    np.random.normal()  # leaves a spare one
    with start(1) as sampler:
        first = draws(sampler)
        saved = pickle.dumps(sampler)
        second = draws(sampler)
    assert random.random() == random.Random(5).random()
    assert np.random.normal(size=3).tolist() == np.random.RandomState(5).normal(size=4)[1:].tolist()
    with start(1) as sampler:
        assert draws(sampler) == first
    with pickle.loads(saved) as restored:
        everything = first + second + draws(restored)
    with start(None) as sampler:
        everything += draws(sampler)
    assert len(set(everything)) == len(everything) == 4 * 12 * 5


@every_sampler
def test_errors_are_loud_and_the_sampler_goes_on(kind, make_sampler):
    sampler = make_sampler(Constant(1), Counting(9), kind, n_workers=2, **fragments(2, 2))
    before = sampler.obtain_samples(0, 1, None)
    with pytest.raises(error_of(kind, ArithmeticError), match="the value is negative") as caught:
        sampler.obtain_samples(0, 1, [value(1), value(-1)])
    if caught.type is WorkerError:
        assert "in get_actions" in str(caught.value)
    after = sampler.obtain_samples(0, 1, value(2))
    assert after.observations.ravel().tolist() == [0, 1] * 4
    assert set(after.provenance["episode_id"]).isdisjoint(before.provenance["episode_id"])

    # An update that one worker refuses takes effect in none.
    with pytest.raises(error_of(kind, KeyError), match="value"):
        sampler.obtain_samples(0, 1, [value(3), {}])
    with pytest.raises(error_of(kind, ValueError, in_env=True), match="NoSuchEnv"):
        sampler.obtain_samples(0, 1, value(3), [Counting(9, 4.0), "NoSuchEnv-v0"])
    after = sampler.obtain_samples(0, 1, None)
    assert (set(after.actions.ravel()), set(after.rewards)) == ({2}, {1})

    where = "worker 0, lane 3" if kind is VecSampler else "worker 1, lane 1"
    with pytest.raises(error_of(kind, ValueError), match=f"nan in {where}, step 0"):
        sampler.obtain_samples(0, 1, None, [None, [None, Counting(9, np.nan)]])
    assert sampler.obtain_samples(0, 1, None, Counting()).n_steps == 8


@every_sampler
def test_request_takes_a_snapshot_and_pickles_keep_the_latest(kind, make_sampler):
    class Doubling(EnvUpdate):
        def __call__(self, old_env=None):
            old_env.reward *= 2
            return old_env

    sampler = make_sampler(Constant(1), lambda: Counting(), kind, n_workers=2)
    parameters, env = value(2), Counting(3, 4.0)
    future = sampler.request(6, parameters, env)
    parameters["value"][0] = env.reward = 99
    assert future.done() or kind not in (LocalSampler, VecSampler)
    batch = future.result()
    assert (set(batch.actions.ravel()), set(batch.rewards)) == ({2}, {4})
    assert isinstance(sampler.request(1, value(-1)).exception(), error_of(kind, ArithmeticError))

    for update in (SetTaskUpdate(Counting, 9.0), SetTaskUpdate(Counting, 5.0), Doubling()):
        sampler.obtain_samples(0, 1, [value(6), value(7)], update)
    saved, steps = pickle.dumps(sampler), sampler.total_env_steps
    sampler.close()
    with pickle.loads(saved) as restored, warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert restored.total_env_steps == steps
        again = restored.obtain_exact_trajectories(1, None)
    assert again.actions.ravel().tolist() == [6] * 3 + [7] * 3
    assert set(again.rewards) == {10}
    assert set(again.provenance["episode_id"]).isdisjoint(batch.provenance["episode_id"])


class PairWorker(Worker):
    """A worker that is all its author's: two one-step episodes a rollout."""

    def update_agent(self, agent_update):
        self.reward = agent_update[0]

    def update_env(self, env_update):
        self.spec = env_update.spec

    def rollout(self):
        column = np.random.random((2, 1))
        rewards, ones = np.full(2, self.reward + self._worker_number), np.ones(2, int)
        return TrajectoryBatch(self.spec, column, column, column, rewards, {}, {}, 2 * ones, ones)


@pytest.mark.parametrize("kind", [LocalSampler, *REMOTE], indirect=True)
def test_a_users_worker_is_dealt_whole_rollouts(kind, make_sampler):
    from trajkit.envs import spec_of

    env = Counting()
    env.spec = spec_of(env)
    sampler = make_sampler((10.0,), env, kind, n_workers=2, worker_class=PairWorker)
    batch = sampler.obtain_samples(0, 5, None)
    assert sorted(batch.rewards) == [10] * 4 + [11] * 2
    exact = sampler.obtain_exact_trajectories(3, (20.0,))
    assert exact.rewards.tolist() == [20] * 3 + [21] * 3
    both = TrajectoryBatch.concatenate(batch, exact)
    assert len(set(both.provenance["episode_id"])) == len(set(both.actions.ravel())) == 12


@pytest.mark.slow
@pytest.mark.parametrize("kind", REMOTE, indirect=True)
@pytest.mark.parametrize(
    ("worker_class", "worker_args"),
    [(DefaultWorker, {}), (VecWorker, {"n_envs": 3}), (FragmentWorker, {"timesteps_per_call": 9})],
)
def test_the_same_bits_as_local_sampler(kind, worker_class, worker_args, make_sampler):
    torch = pytest.importorskip("torch")

    class Noisy:
        def __init__(self):
            self.net = torch.nn.Sequential(
                torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2)
            )

        def get_actions(self, observations):
            with torch.no_grad():
                logits = self.net(torch.as_tensor(observations))
            draws = np.random.normal(size=len(logits)) + random.random()
            return torch.multinomial(logits.softmax(-1), 1)[:, 0], {"logits": logits, "draw": draws}

        def set_param_values(self, values):
            self.net.load_state_dict(values)

    policy, weights, other = Noisy(), Noisy().net.state_dict(), Noisy()
    state, runs = torch.get_rng_state(), []
    for sampler_class in (LocalSampler, kind):
        arguments = {"n_workers": 2, "worker_class": worker_class, "worker_args": worker_args}
        with make_sampler(policy, "CartPole-v1", sampler_class, **arguments) as sampler:
            runs.append(
                [
                    sampler.obtain_samples(0, 200, None),
                    sampler.request(200, weights).result(),
                    sampler.obtain_samples(0, 50, other, "CartPole-v1"),
                    sampler.obtain_exact_trajectories(2, None),
                ]
            )
    for remote, local in zip(*runs):
        assert_batches_equal(remote, local, dtypes=True, provenance=True)
    assert torch.equal(torch.get_rng_state(), state)
