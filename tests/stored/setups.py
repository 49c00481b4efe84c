"""The samplers, workers, envs and policies that the stored cases combine, by name."""

import random
import warnings
from functools import partial

import numpy as np
import torch
from gymnasium.spaces import Discrete

from tests.stored import outside_parts, parts, torch_parts
from trajkit import EnvSpec, policies, sampler
from trajkit.envs import bound_actions
from trajkit.torch import TorchPolicy

SPEC = EnvSpec(parts.PLACE, parts.MOVE)
CHOICES = EnvSpec(parts.PLACE, Discrete(3))
MODES = ("NextStep", "SameStep", "Disabled")
# For torch's distributions, Gaussian noise and physics, whose last bits depend on the processor.
ROUNDING = 1e-4

SAMPLERS = {
    "local": sampler.LocalSampler,
    "vec": sampler.VecSampler,
    "processes": sampler.MultiprocessingSampler,
    "central": partial(sampler.CentralSampler, overlap=False),
    "overlap": sampler.CentralSampler,
    "ray": sampler.RaySampler,
}
FRAGMENTS = {"n_envs": 3, "timesteps_per_call": 4}
TEAM = {"teams": {"pair": ["ann", "cat"]}, "record_state": True, "mask_from_info": True}
WORKERS = {
    "default": (sampler.DefaultWorker, {}),
    "episodes": (sampler.VecWorker, {"n_envs": 3}),
    "fragments": (sampler.FragmentWorker, FRAGMENTS),
    "ticks": (sampler.FragmentWorker, {"n_envs": 2}),
    "handmade": (parts.Handmade, {}),
    "counting_episodes": (parts.CountingEpisodes, {"n_envs": 2}),
    "counting_fragments": (parts.CountingFragments, FRAGMENTS),
    "impatient": (parts.Impatient, {}),
    "halving": (parts.Halving, FRAGMENTS),
    "games": (sampler.MultiAgentWorker, {"n_envs": 2}),
    "moves": (sampler.MultiAgentWorker, {"n_envs": 2, "timesteps_per_call": 3}),
    "team_games": (sampler.MultiAgentWorker, TEAM),
    "team_moves": (sampler.MultiAgentWorker, {"n_envs": 2, "timesteps_per_call": 3, **TEAM}),
}
ENVS = {
    "single": parts.Stroll,
    "global": parts.Gusty,
    "old_style": parts.OldStyle,
    "limited": parts.limited,
    "seeded_once": parts.SeededOnce,
    "nested": parts.Nested,
    "text": parts.Worded,
    "large": parts.Filmed,
    "two_rewards": parts.TwoRewards,
    **{f"sync_{mode}": partial(parts.synchronous, mode) for mode in MODES},
    "sync_nested": partial(parts.synchronous, "SameStep", parts.Nested),
    "sync_large": partial(parts.synchronous, "NextStep", parts.Filmed),
    **{f"native_{mode}": partial(parts.Strolls, mode) for mode in MODES},
    "undeclared": partial(parts.Strolls, "NextStep"),  # what 0.2 took it for, which it must now say
}
TENSOR_ENVS = {
    **{f"tensors_{mode}": partial(torch_parts.TensorStrolls, mode) for mode in MODES},
    "simulator": torch_parts.Simulator,
}
GAMES = {"parallel": parts.Race, "turns": parts.Turns}


def bounded(env=parts.Stroll):
    return bound_actions(env(), rescale=True)


def torch_policy(head="action", is_recurrent=False, scale=None):
    memory = {"initial_state": torch.ones(2), "prev_action": True, "prev_reward": True}
    spec = CHOICES if head == "logits" else SPEC
    module = torch_parts.Actor(head, scale)
    return TorchPolicy(module, spec, seed=0, **(memory if is_recurrent else {}))


def scripted():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit")
        return torch_policy(scale=torch.jit.script(torch_parts.Scale()))


def parametrized():
    register = torch.nn.utils.parametrize.register_parametrization
    return torch_policy(scale=register(torch_parts.Scale(), "weight", torch_parts.Doubled()))


def newest_frame(observations):
    return parts.homeward(observations.reshape(len(observations), -1, 2)[:, -1])


def chooser():
    return parts.Mindful(is_discrete=True)


def per_agent():
    greedy = policies.EpsilonGreedy(chooser(), CHOICES, policies.LinearSchedule(1, 0, 64))
    return policies.PerAgentPolicy(
        {"ann": chooser(), "bob": greedy, "cat": policies.RandomPolicy(CHOICES)}
    )


def unity_policy():
    return policies.PerAgentPolicy({"walker": parts.Mindful(), "goalie": chooser()})


POLICIES = {
    "mindful": parts.Mindful,
    "function": lambda: parts.homeward,
    "global": lambda: parts.globally_random,
    "one_by_one": parts.OneByOne,
    "random": partial(policies.RandomPolicy, SPEC),
    "stack": lambda: policies.FrameStack(newest_frame, 3),
    "normalized": lambda: policies.NormalizeObservations(parts.Mindful(), SPEC),
    "gaussian": lambda: policies.GaussianNoise(
        parts.Mindful(), SPEC, policies.LinearSchedule(1, 0, 128)
    ),
    "ornstein": lambda: policies.OrnsteinUhlenbeckNoise(parts.OneByOne(), SPEC),
    "torch": torch_policy,
    "torch_recurrent": partial(torch_policy, is_recurrent=True),
    "torch_gaussian": partial(torch_policy, "mean", True),
    "torch_scripted": scripted,
    "torch_parametrized": parametrized,
}
ROUNDED_POLICIES = ("gaussian", "ornstein", "torch_gaussian")
JAX_ENVS = {"gymnax": outside_parts.gymnax_env, "brax": outside_parts.brax_env}


def factory(worker, n_workers=2, limit=None):
    worker_class, arguments = WORKERS[worker]
    return sampler.WorkerFactory(
        seed=7,
        n_workers=n_workers,
        max_episode_length=limit,
        worker_class=worker_class,
        worker_args=arguments,
    )


def make_sampler(
    kind, worker, env=parts.Stroll, policy=parts.Mindful, n_workers=2, limit=None, **options
):
    """`policy` makes the policy, or a list with one for each worker."""
    return SAMPLERS[kind](factory(worker, n_workers, limit), policy(), env, **options)


def make_worker(worker, env=parts.Stroll, policy=parts.Mindful):
    made = factory(worker)(1)
    made.update_agent(policy())
    made.update_env(env)
    return made


def seed_globals(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draw_globals():
    return random.random(), np.random.randint(1 << 30), int(torch.randint(1 << 30, ()))
