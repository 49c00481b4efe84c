"""The envs, the policy and the floor that the sampling benchmarks share."""

import gymnasium
import numpy as np
import torch

from benchmarks._timing import Loops


def make_env(name):
    """A Gymnasium env. "Atari" is Pong as 84x84 grey frames, 4 game frames a step."""
    if name != "Atari":
        return gymnasium.make(name)
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gymnasium.make("ALE/Pong-v5", obs_type="grayscale")
    grid = np.ix_(np.arange(84) * 210 // 84, np.arange(84) * 160 // 84)
    space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    return gymnasium.wrappers.TransformObservation(env, lambda frame: frame[grid], space)


class Mlp:
    """A stochastic 64x64 torch policy, written by hand. Every contender calls this same code."""

    def __init__(self, observation_space, action_space):
        torch.manual_seed(0)
        self.is_discrete = hasattr(action_space, "n")
        self.net = torch.nn.Sequential(
            torch.nn.Linear(int(np.prod(observation_space.shape)), 64),
            torch.nn.Tanh(),
            torch.nn.Linear(64, 64),
            torch.nn.Tanh(),
            torch.nn.Linear(64, action_space.n if self.is_discrete else action_space.shape[0]),
        )

    def act(self, inputs):
        with torch.no_grad():
            outputs = self.net(inputs.flatten(1))
            if self.is_discrete:
                return torch.multinomial(outputs.softmax(-1), 1)[:, 0]
            return outputs + 0.3 * torch.randn_like(outputs)

    def get_actions(self, observations):
        inputs = torch.as_tensor(observations, dtype=torch.float32)
        return self.act(inputs).cpu().numpy(), {}

    def get_param_values(self):
        return self.net.state_dict()

    def set_param_values(self, values):
        self.net.load_state_dict(values)


def policy_for(name):
    env = make_env(name)
    return Mlp(env.observation_space, env.action_space)


class Floor:
    """The plainest loop: it steps the envs with the policy, and records nothing."""

    def __init__(self, name, n_lanes):
        self.policy = policy_for(name)
        self.envs = [make_env(name) for _ in range(n_lanes)]
        self.observations = np.array([env.reset(seed=i)[0] for i, env in enumerate(self.envs)])

    def run(self, n_ticks):
        observations = self.observations
        for _ in range(n_ticks):
            actions, _ = self.policy.get_actions(observations)
            for lane, env in enumerate(self.envs):
                observation, _, terminated, truncated, _ = env.step(actions[lane])
                observations[lane] = env.reset()[0] if terminated or truncated else observation
        return n_ticks * len(self.envs)


def vector_floor(env, policy):
    """The same for a VectorEnv: a function of the number of ticks. Reset ticks are not steps."""
    state = [env.reset(seed=0)[0]]

    def run(n_ticks):
        observations, endings = state[0], []
        for _ in range(n_ticks):
            observations, _, terminated, truncated, _ = env.step(
                policy.get_actions(observations)[0]
            )
            endings += terminated, truncated
        state[0] = observations
        is_over = np.reshape(endings, (n_ticks, 2, -1)).any(1)
        return int(is_over.size - is_over.sum())

    return run


class FloorProcesses(Loops):
    """A Floor in each of several processes, which all run at once."""

    def __init__(self, name, n_lanes, n_workers):
        super().__init__(n_workers, _serve, name, n_lanes)


def _serve(pipe, name, n_lanes):
    floor = Floor(name, n_lanes)
    while n_ticks := pipe.recv():
        pipe.send(floor.run(n_ticks))


def start_ray(n_workers):
    """A local Ray with room for so many workers, whatever the number of cores."""
    import ray

    ray.init("local", num_cpus=n_workers, include_dashboard=False, logging_level="warning")
