"""For each pickle: what makes its object, and how to go on with it once it is opened."""

from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces

import trajkit
from tests.pickles_0_1 import parts
from tests.pickles_0_1.cases import vector_env
from tests.stored import uses
from trajkit import envs, performance, policies, replay, sampler
from trajkit.evaluation import MetaEvaluator
from trajkit.io import Dataset, FormatError
from trajkit.returns import RewardScaler
from trajkit.spaces import to_akro
from trajkit.testing import probes

SPEC = envs.spec_of(parts.Walk())
CHOICES = trajkit.EnvSpec(SPEC.observation_space, spaces.Discrete(3))
GOALS = [partial(envs.PointEnv, goal=(goal, 1)) for goal in range(4)]
CASES = {}


def case(name, use, make, *args, **keywords):
    CASES[name] = partial(make, *args, **keywords), use


def used(name, use, make, *args, **keywords):
    """A case whose object is used once before it is pickled."""

    def make_and_use():
        use(value := make(*args, **keywords))
        return value

    case(name, use, make_and_use)


def factory(worker_class=sampler.DefaultWorker, n_workers=1, **worker_args):
    return sampler.WorkerFactory(
        seed=1, n_workers=n_workers, worker_class=worker_class, worker_args=worker_args
    )


def stacking():
    return policies.FrameStack(policies.GaussianNoise(parts.homeward, SPEC, seed=0), 2)


def fragments(index=0):
    worker = factory(sampler.FragmentWorker, n_envs=2, timesteps_per_call=4)(0)
    worker.update_agent(stacking())
    worker.update_env(parts.Walk)
    return [worker.rollout() for _ in range(index + 1)][-1]


def fed(method, make, *args, **keywords):
    """An object that has taken one batch, with the batch that continues its open episodes."""
    value = make(*args, **keywords)
    getattr(value, method)(fragments())
    return value, fragments(1)


# Data


def time_step():
    return trajkit.TimeStep(
        SPEC, *uses.ROWS[:2], 1.5, uses.ROWS[2], {"a": 1}, {"b": 2.0}, trajkit.StepType.TIMEOUT
    )


def akro_space():
    pair = spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])
    return to_akro(spaces.Dict(box=spaces.Box(0, 2, (2,)), pair=pair))


def tensors():
    from trajkit.torch import to_torch

    return to_torch(fragments())


def prioritized():
    buffer, batch = fed("add", replay.PrioritizedReplayBuffer, SPEC, 12, n_step=2, seed=0)
    buffer.update_priorities(buffer.sample(3).indices, np.array([1.0, 5.0, 9.0]))
    return buffer, batch


def buffer():
    options = {"frame_stack": 2, "keep_prev": True, "seed": 0}
    return fed("add", replay.ReplayBuffer, SPEC, 12, **options)


case("EnvSpec", uses.itself, trajkit.EnvSpec, SPEC.observation_space, spaces.Discrete(3), 7)
case("StepType", lambda kinds: [kind.name for kind in kinds], list, trajkit.StepType)
case("TimeStep", uses.itself, time_step)
case("TrajectoryBatch", lambda batch: (batch, batch.split()[-1]), fragments, 1)
case("TimeStepBatch", uses.itself, lambda: trajkit.TimeStepBatch.from_trajectory_batch(fragments()))
case("padded", uses.padded, lambda: fragments().to_padded(advantages=np.arange(8.0)))
case("time_major", uses.padded, lambda: fragments().to_time_major(advantages=np.arange(8.0)))
case("akro_spaces", uses.flatten_rows, akro_space)
case("ReplayBuffer", uses.add_and_sample, buffer)
case("PrioritizedReplayBuffer", uses.add_and_sample, prioritized)
case("ReplaySample", uses.itself, lambda: buffer()[0].sample(3))
case("SequenceSample", uses.itself, lambda: buffer()[0].sample_sequences(2, 2))
case("RewardScaler", uses.scale, fed, "update", RewardScaler, 0.9)
case("EpisodeTracker", uses.track, fed, "update", performance.EpisodeTracker, 0.9)
case("EpisodeStatistics", uses.itself, lambda: uses.track(CASES["EpisodeTracker"][0]()))
case("torch_tensors", uses.tensors, tensors)
case("WorkerError", str, sampler.WorkerError, "Worker 1 was lost")
case("FormatError", str, FormatError, "Not a trajkit file")


# Objects that hold a path. They are made and used in a directory of their own.


def dataset():
    made = Dataset("dataset.traj", "a")
    made.append(fragments())
    return made, fragments(1)


def csv_output():
    output = performance.CsvOutput("log.csv")
    uses.record(output, {"a": 1})
    return output


case("Dataset", uses.append, dataset)
case("CsvOutput", lambda output: uses.record(output, {"a": 2, "b": 3}), csv_output)
FILES = {"Dataset": "dataset.traj", "CsvOutput": "log.csv"}


# Policies


def started(policy):
    policy.reset(np.ones(3, bool))
    return policy


def policy_case(name, make, *args, **keywords):
    used(name, uses.act, lambda: started(make(*args, **keywords)))


def normalizing(inner=parts.homeward):
    policy = policies.NormalizeObservations(inner, SPEC)
    policy.update(fragments())
    return policy


def nested():
    inner = parts.Momentum(policies.FrameStack(parts.Counting(), 2))
    policy = policies.OrnsteinUhlenbeckNoise(
        normalizing(inner), SPEC, policies.LinearSchedule(1, 0.1, 100), seed=0
    )
    policy.set_total_steps(30)
    return policy


def torch_policy(head, action_space=SPEC.action_space, is_recurrent=False):
    import torch

    from tests.pickles_0_1.torch_parts import Net
    from trajkit.torch import TorchPolicy

    torch.manual_seed(0)
    memory = {"initial_state": torch.ones(2), "prev_action": True, "prev_reward": True}
    return TorchPolicy(Net(head), action_space, seed=0, **(memory if is_recurrent else {}))


def per_agent():
    dice = policies.RandomPolicy(CHOICES, 0)
    greedy = policies.EpsilonGreedy(policies.RandomPolicy(CHOICES, 1), CHOICES, 0.5, seed=2)
    return policies.PerAgentPolicy({"ann": dice, "bob": greedy})


def fixed():
    policy = policies.FixedPolicy(CHOICES, [2, 1, 0, 2])
    policy.get_action(0)
    return policy


used("RandomPolicy", uses.act, policies.RandomPolicy, SPEC, 0)
policy_case("EpsilonGreedy", lambda: per_agent().policies["bob"])
policy_case("GaussianNoise", lambda: policies.GaussianNoise(parts.Counting(), SPEC, seed=0))
policy_case("OrnsteinUhlenbeckNoise", policies.OrnsteinUhlenbeckNoise, parts.homeward, SPEC, seed=0)
policy_case("FrameStack", policies.FrameStack, parts.homeward, 3)
policy_case("NormalizeObservations", normalizing)
policy_case("PolicyWrapper", lambda: policies.PolicyWrapper(parts.Counting()))
policy_case("nested_wrappers", nested)
policy_case("torch_categorical", torch_policy, "logits", spaces.Discrete(2))
policy_case("torch_multi_discrete", torch_policy, "logits", spaces.MultiDiscrete([2]))
policy_case("torch_gaussian", torch_policy, "mean")
policy_case("torch_action", torch_policy, "action")
policy_case("torch_recurrent", torch_policy, "mean", is_recurrent=True)
used("PerAgentPolicy", uses.act_per_agent, lambda: started(per_agent()))
used("ScriptedPolicy", uses.act_alone, policies.ScriptedPolicy, {1: 2, 2: 0})
case("FixedPolicy", uses.act_alone, fixed)
case("LinearSchedule", lambda line: line(25), policies.LinearSchedule, 1, 0.2, 100)


# Envs and tasks


def env_case(name, use, make, action=None):
    def make_and_step():
        env = make()
        env.reset(seed=0)
        if action is not None:
            env.step(action)
        return env

    case(name, use, make_and_step)


def named_task():
    return envs.NamedTask(envs.PointEnv(), "far", one_hot_of=["near", "far"])


def meta_evaluator():
    tasks = sampler.SetTaskSampler(envs.PointEnv)
    return MetaEvaluator(
        test_task_sampler=tasks, max_episode_length=2, n_exploration_traj=1, n_test_tasks=2, seed=0
    )


MOVE = np.array([0.5, -3], np.float32)
env_case("GridWorldEnv", uses.step_with(1), envs.GridWorldEnv, 1)
env_case("PointEnv", uses.step_with(MOVE), lambda: envs.PointEnv(max_episode_length=2), MOVE)
env_case("NamedTask", uses.step_with(MOVE), named_task, MOVE)
env_case("clipped_env", uses.step_with(MOVE), lambda: envs.bound_actions(parts.Walk()), MOVE)
env_case(
    "rescaled_env",
    uses.step_with(MOVE),
    lambda: envs.bound_actions(gymnasium.Wrapper(parts.Walk()), rescale=True),
)
env_case(
    "rescaled_vector_env",
    uses.step_with(uses.ROWS),
    lambda: envs.bound_actions(vector_env(), rescale=True),
)
case("rescaled_duck_env", uses.step_once, envs.bound_actions, parts.Echo(), rescale=True)
for kind in ("Action", "Constant", "Discount", "Memory", "Observation", "Timeout"):
    env_case(f"{kind}Probe", uses.probe, getattr(probes, f"{kind}Probe"))
env_case("continuous_probe", uses.probe, partial(probes.ActionProbe, continuous=True))

case("EnvUpdate", uses.apply, sampler.EnvUpdate)
used("NewEnvUpdate", uses.apply, sampler.NewEnvUpdate, GOALS[2])
used("SetTaskUpdate", uses.apply, sampler.SetTaskUpdate, envs.PointEnv, {"goal": np.ones(2)})
used("ExistingEnvUpdate", uses.apply, lambda: sampler.ExistingEnvUpdate(GOALS[3]()))
used("ConstructEnvsSampler", uses.draw, sampler.ConstructEnvsSampler, GOALS, seed=0)
used("SetTaskSampler", uses.draw, sampler.SetTaskSampler, envs.PointEnv, seed=0)
used("EnvPoolSampler", uses.draw, lambda: sampler.EnvPoolSampler([g() for g in GOALS], seed=0))
used("own_task_sampler", uses.draw, parts.Unchanged)
used("MetaEvaluator", uses.meta_evaluate, meta_evaluator)


# Workers


def equipped(make_factory, make_policy, make_env, by_hand=False):
    worker = make_factory()(0)
    worker.update_agent(make_policy())
    worker.update_env(make_env())
    worker.rollout()
    if by_hand:
        worker.start_rollout()
        worker.step_rollout()
        worker.step_rollout()
    return worker


def replaying():
    worker = factory(parts.Replaying)(0)
    worker.update_agent(fragments())
    return worker


FACTORIES = {
    "DefaultWorker": factory,
    "VecWorker": partial(factory, sampler.VecWorker, n_envs=2),
    "FragmentWorker": partial(factory, sampler.FragmentWorker, n_envs=2, timesteps_per_call=4),
}
for kind, make in FACTORIES.items():
    case(f"{kind}_fresh", uses.equip_and_roll, lambda make=make: make()(0))
    case(kind, uses.roll, equipped, make, stacking, parts.Walk)
    case(f"{kind}_mid_rollout", uses.finish_rollout, equipped, make, nested, parts.Walk, True)
    if kind != "DefaultWorker":
        case(f"{kind}_vector_env", uses.roll, equipped, make, stacking, vector_env)
case(
    "FragmentWorker_vector_env_mid_rollout",
    uses.finish_rollout,
    *(equipped, FACTORIES["FragmentWorker"], stacking, vector_env, True),
)
for mode in ("SameStep", "Disabled"):
    case(
        f"FragmentWorker_{mode}",
        uses.roll,
        *(equipped, FACTORIES["FragmentWorker"], stacking, partial(vector_env, mode)),
    )
DOUBLING = partial(factory, parts.Doubling, n_envs=2, timesteps_per_call=2)
case("worker_subclass", uses.roll, equipped, DOUBLING, parts.Counting, parts.Walk)
case("own_worker", uses.roll, replaying)
case(
    "WorkerFactory", lambda make: uses.equip_and_roll(make(1)), FACTORIES["VecWorker"], n_workers=2
)


# Samplers


def sampler_case(name, kind, make_factory, make_policy, env, update=None, use=uses.sample):
    def make():
        made = getattr(sampler, kind)(make_factory(), make_policy(), env)
        made.obtain_samples(0, 5, None)
        made.obtain_samples(1, 5, *(update or [None]))
        return made

    case(name, use, make)


def two_policies():
    return [stacking(), policies.FrameStack(parts.homeward, 2)]


PAIR = partial(factory, n_workers=2)
PLAYERS = partial(factory, sampler.MultiAgentWorker)
TEAM = partial(PLAYERS, teams={"both": ["ann", "bob"]})
RECURRENT = partial(torch_policy, "mean", is_recurrent=True)
UPDATES = {"gain": 0.1}, sampler.SetTaskUpdate(GOALS[1], {"goal": np.full(2, 0.2)})
LIMITED = partial(sampler.WorkerFactory, seed=1, n_workers=2, max_episode_length=3)
PROCESSES = "MultiprocessingSampler"
sampler_case("local_updated", "LocalSampler", LIMITED, parts.Counting, GOALS[0], UPDATES)
sampler_case(
    "local_fragments",
    *("LocalSampler", FACTORIES["FragmentWorker"], nested, parts.Walk),
    use=uses.sample_fragments,
)
sampler_case("local_vector_env", "LocalSampler", FACTORIES["VecWorker"], stacking, vector_env)
sampler_case("local_multi_agent", "LocalSampler", PLAYERS, per_agent, parts.Game)
sampler_case("vec_two_policies", "VecSampler", PAIR, two_policies, parts.Walk)
sampler_case("processes_updated", PROCESSES, LIMITED, parts.Counting, GOALS[0], UPDATES)
sampler_case("torch_in_processes", PROCESSES, factory, RECURRENT, parts.Walk)
sampler_case("processes_global_generator", PROCESSES, factory, parts.GlobalNoise, parts.Walk)
sampler_case("processes_team", PROCESSES, TEAM, partial(policies.RandomPolicy, CHOICES), parts.Game)
sampler_case("RaySampler", "RaySampler", LIMITED, parts.Counting, GOALS[0], UPDATES)
