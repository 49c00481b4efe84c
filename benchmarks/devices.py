"""Sampling with `on_device`, as a share of the speed of a loop that records nothing.

A GPU, as in `--device cuda`, has rows and targets of its own. With 32 lanes a CPU is bound by the
calls of torch, as a GPU is with thousands.
"""

import contextlib
import functools
import statistics
import warnings

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from torch import nn

from benchmarks._timing import arguments, interleave, ratio, report
from trajkit.sampler import FragmentWorker, LocalSampler, WorkerFactory
from trajkit.torch import TorchPolicy, to_torch

N_TICKS = 32


class TensorEnv(gymnasium.vector.VectorEnv):
    """64 floats in and 12 out, in about 75 small kernels a step, with same-step autoreset.

    It never waits for the device. About one lane in 200 ends in each step.
    """

    def __init__(self, n_lanes, device):
        self.num_envs, self.device, self.max_episode_steps = n_lanes, device, 500
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (64,))
        self.single_action_space = gymnasium.spaces.Box(-np.inf, np.inf, (12,))
        self.observation_space = batch_space(self.single_observation_space, n_lanes)
        self.action_space = batch_space(self.single_action_space, n_lanes)
        self.sensors = torch.randn(24, 64, device=device) / 5

    def reset(self, *, seed=None, options=None):
        self.angles, self.speeds = torch.randn(2, self.num_envs, 12, device=self.device) / 10
        self.times = torch.randint(500, (self.num_envs,), device=self.device)
        return self.observe(), {}

    def observe(self):
        return torch.cat([self.angles, self.speeds], 1) @ self.sensors

    def step(self, actions):
        torques = actions.clamp(-1, 1)
        for _ in range(7):
            forces = torques - self.angles.sin() - 0.1 * self.speeds
            self.speeds = self.speeds + 0.01 * forces
            self.angles = self.angles + 0.01 * self.speeds
        self.times = self.times + 1
        rewards = -self.angles.square().sum(1)
        terminated = torch.rand_like(rewards) < 0.004
        truncated = self.times >= self.max_episode_steps
        ended, final = terminated | truncated, self.observe()
        self.angles = torch.where(ended[:, None], torch.randn_like(self.angles) / 10, self.angles)
        self.speeds = self.speeds.masked_fill(ended[:, None], 0)
        self.times = self.times.masked_fill(ended, 0)
        infos = {"final_obs": final, "_final_obs": ended}
        return self.observe(), rewards, terminated, truncated, infos


class Network(nn.Module):
    """A Gaussian or categorical policy with a value."""

    def __init__(self, env, hidden):
        super().__init__()
        space = env.single_action_space
        self.is_discrete = hasattr(space, "n")
        n_outputs = space.n if self.is_discrete else space.shape[0]
        first = nn.Linear(env.single_observation_space.shape[0], hidden[0])
        self.body = nn.Sequential(first, nn.ReLU(), nn.Linear(*hidden), nn.ReLU())
        self.head, self.value = nn.Linear(hidden[1], n_outputs), nn.Linear(hidden[1], 1)
        self.log_std = nn.Parameter(torch.zeros(n_outputs))

    def forward(self, observations):
        features = self.body(observations)
        outputs = {"value": self.value(features)[:, 0]}
        if self.is_discrete:
            return {"logits": self.head(features), **outputs}
        return {"mean": self.head(features), "log_std": self.log_std, **outputs}

    @torch.no_grad()
    def act(self, observations):
        """Actions, their log-probabilities and values, as a PPO written by hand draws them."""
        outputs = self(observations)
        if self.is_discrete:
            log_probs = outputs["logits"].log_softmax(-1)
            actions = (log_probs - torch.empty_like(log_probs).exponential_().log()).argmax(-1)
            return actions, log_probs.gather(1, actions[:, None])[:, 0], outputs["value"]
        noise = torch.randn_like(outputs["mean"])
        log_probs = (-0.5 * noise.square() - self.log_std - 0.5 * np.log(2 * np.pi)).sum(1)
        return outputs["mean"] + self.log_std.exp() * noise, log_probs, outputs["value"]


def finish(device):
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)


def floor(env, network, device):
    state = [env.reset(seed=0)[0]]

    def run_on_tensors():
        for _ in range(N_TICKS):
            state[0] = env.step(network.act(state[0])[0])[0]
        finish(device)
        return N_TICKS * env.num_envs

    def run_on_arrays():
        n_resets = 0  # with next-step autoreset, those ticks are not steps
        for _ in range(N_TICKS):
            actions = network.act(torch.as_tensor(state[0], device=device))[0].cpu().numpy()
            state[0], _, terminated, truncated, _ = env.step(actions)
            n_resets += np.count_nonzero(terminated | truncated)
        return int(N_TICKS * env.num_envs - n_resets)

    return run_on_tensors if isinstance(env, TensorEnv) else run_on_arrays


def ours(env, network, device):
    """Until the learner has its tensors."""
    factory = WorkerFactory(
        seed=0,
        n_workers=1,
        worker_class=FragmentWorker,
        worker_args={"timesteps_per_call": N_TICKS},
    )
    sampler = LocalSampler(factory, TorchPolicy(network, env), env, on_device=True)

    def run():
        batch = sampler.obtain_samples(0, 1, None)
        data = to_torch(batch, device)
        _ = data.observations, data.actions, data.agent_infos  # each is made when it is first read
        finish(device)
        return batch.n_steps

    return run


def torchrl_tensor_env(env):
    """TensorEnv as TorchRL's own kind of env. It resets its lanes itself, as Isaac Lab's do."""
    from tensordict import TensorDict
    from torchrl.data import Categorical, Composite, Unbounded
    from torchrl.envs import EnvBase

    lanes = env.num_envs

    class Wrapped(EnvBase):
        def __init__(self):
            super().__init__(device=env.device, batch_size=[lanes])
            self.observation_spec = Composite(observation=Unbounded((lanes, 64)), shape=[lanes])
            self.action_spec, self.reward_spec = Unbounded((lanes, 12)), Unbounded((lanes, 1))
            flag = Categorical(2, (lanes, 1), dtype=torch.bool)
            self.done_spec = Composite(done=flag, terminated=flag, truncated=flag, shape=[lanes])
            self.latest = env.reset()[0]

        def _reset(self, tensordict):
            return TensorDict(observation=self.latest, batch_size=[lanes])

        def _step(self, tensordict):
            self.latest, rewards, terminated, truncated, infos = env.step(tensordict["action"])
            flat = {"reward": rewards, "terminated": terminated, "truncated": truncated}
            flat["done"] = infos["_final_obs"]
            columns = {name: column[:, None] for name, column in flat.items()}
            return TensorDict(observation=infos["final_obs"], **columns, batch_size=[lanes])

        def _set_seed(self, seed):
            pass

    return Wrapped()


@contextlib.contextmanager
def torchrl(env, network, device):
    """TorchRL's collector, with its policy and its storage on the device."""
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import Collector

    actor = TensorDictModule(network.act, ["observation"], ["action", "log_prob", "value"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collector = Collector(
            torchrl_tensor_env(env),
            actor,
            frames_per_batch=N_TICKS * env.num_envs,
            policy_device=device,
            storing_device=device,
        )
    batches = iter(collector)

    def run():
        count = next(batches).numel()
        finish(device)
        return int(count)

    try:
        yield run
    finally:
        collector.shutdown()


def compare(row, target, make_env, hidden, args):
    torch.manual_seed(0)
    device, env = args.device, make_env()
    network = Network(env, hidden).to(device)
    jobs = {
        "floor": floor(make_env(), network, device),
        "trajkit": ours(make_env(), network, device),
    }
    with contextlib.ExitStack() as stack:
        # TorchRL's GymWrapper fails on CartPoleVectorEnv, which has no `autoreset_mode` attribute.
        if isinstance(env, TensorEnv) and not args.no_peers:
            jobs["TorchRL"] = stack.enter_context(torchrl(env, network, device))
        seconds = interleave(jobs, args.repeats)
    for name in list(jobs)[1:]:
        report(
            f"{row}, {device}: {name}",
            ratio(seconds["floor"], seconds[name]),
            at_least=target if name == "trajkit" and not args.small else None,
            note=f"{1 / statistics.median(seconds[name]):,.0f} steps/s",
        )


def main():
    parser = arguments(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--small", action="store_true", help="a quick run, with no targets")
    parser.add_argument("--rows", nargs="+", type=int, default=[0, 1, 2], help="which to run")
    args = parser.parse_args()
    tensor_env = "Tensor env", functools.partial(TensorEnv, device=args.device), (256, 128)
    cart_pole = "CartPoleVectorEnv", functools.partial(gymnasium.make_vec, "CartPole-v1"), (64, 64)
    rows = [(tensor_env, 4096, 0.75), (tensor_env, 32768, 0.60), (cart_pole, 4096, 0.80)]
    if args.device == "cpu":
        rows = [(tensor_env, 32, 0.80), (tensor_env, 4096, 0.77), (cart_pole, 4096, None)]
    for index in args.rows:
        (name, make, hidden), n_lanes, target = rows[index]
        n_lanes = 4 + index if args.small else n_lanes * args.scale
        compare(
            f"{name}, {n_lanes:,} lanes", target, functools.partial(make, n_lanes), hidden, args
        )


if __name__ == "__main__":
    main()
