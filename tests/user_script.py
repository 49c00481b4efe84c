"""A user's typed program, for `test_types.py`. It is checked and never run.

A comment gives the type that mypy must reveal on its line, or the error that it must report.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import gymnasium
import numpy as np
import torch

import trajkit
from trajkit import TimeStepBatch, TrajectoryBatch
from trajkit.envs import bound_actions, spec_of
from trajkit.policies import EpsilonGreedy, FrameStack, PerAgentPolicy, PolicyWrapper, RandomPolicy
from trajkit.replay import ReplayBuffer
from trajkit.sampler import LocalSampler, MultiAgentWorker, MultiprocessingSampler, WorkerFactory
from trajkit.testing import check_policy, make_trajectory_batch
from trajkit.torch import TorchPolicy, to_torch

if TYPE_CHECKING:
    from typing_extensions import reveal_type


class OfArrays:
    def get_actions(self, obs: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        return obs[:, 0], {}


class OfDicts:
    def get_action(self, observation: dict[str, np.ndarray]) -> tuple[int, dict[str, float]]:
        return 0, {}


class OfTensors:
    def get_actions(self, x: torch.Tensor, greedy: bool = False) -> tuple[torch.Tensor, None]:
        return x, None


class Unannotated:
    def get_action(self, observation):  # type: ignore[no-untyped-def]
        return 0, {}


class WithoutInfos:
    def get_actions(self, observations: np.ndarray) -> np.ndarray:
        return observations


class Doubled(PolicyWrapper):
    def get_actions(
        self, observations: np.ndarray, live: np.ndarray | None = None
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        actions, infos = super().get_actions(observations, live)
        return actions * 2, infos


def function(observations: np.ndarray) -> np.ndarray:
    return observations


def policies(module: torch.nn.Module) -> None:
    env = bound_actions(gymnasium.make("Pendulum-v1"))
    spec = spec_of("CartPole-v1")
    env.step(RandomPolicy(env).get_action(env.reset()[0])[0])
    EpsilonGreedy(OfArrays(), spec)
    EpsilonGreedy(OfDicts(), gymnasium.spaces.Discrete(2))
    FrameStack(OfTensors(), 4)
    FrameStack(Unannotated(), 4)
    FrameStack(Doubled(function), 4)
    FrameStack(lambda observations: observations[:, 0], 4)
    PerAgentPolicy({"red": OfArrays(), "blue": TorchPolicy(module, env, device="cpu")})
    check_policy(RandomPolicy(env.action_space), spec)
    FrameStack(WithoutInfos(), 4)  # error arg-type
    FrameStack(spec, 4)  # error arg-type
    RandomPolicy(3)  # error arg-type


def batches() -> None:
    batch = make_trajectory_batch([3, 2], ["terminal", "timeout"], rewards=[[1, 2, 3], [4, 5]])
    print(batch.rewards.sum(), batch[0].lengths, batch.to_padded().valids.shape)
    print(batch.rewardz)  # error attr-defined
    print(batch.to_padded().rewardz)  # error attr-defined
    print(batch.to_padded(advantages=batch.rewards)["advantages"].mean())


def tensors(batch: TrajectoryBatch, buffer: ReplayBuffer) -> None:
    reveal_type(to_torch(batch, "cpu", torch.float32).rewards)  # type is Tensor
    reveal_type(to_torch(TimeStepBatch.from_trajectory_batch(batch)).terminals)  # type is Tensor
    reveal_type(to_torch(buffer.sample(32)).discounts)  # type is Tensor
    reveal_type(to_torch(buffer.sample_sequences(4, 8)).loss_mask)  # type is Tensor
    reveal_type(to_torch(batch.rewards))  # type is Tensor
    padded = to_torch(batch.to_padded(advantages=batch.rewards))
    reveal_type(padded.valids)  # type is Tensor
    print((padded["advantages"] * padded.valids).sum(), to_torch(batch.observations))
    print(padded.rewardz)  # error attr-defined
    print(to_torch(batch).rewardz)  # error attr-defined
    print(to_torch(batch).valids)  # error attr-defined
    print(to_torch(buffer.sample(32)).rewardz)  # error attr-defined


def files(batch: TrajectoryBatch) -> None:
    trajkit.save(batch, "batch.traj")
    loaded = trajkit.load("batch.traj")
    if isinstance(loaded, Mapping):
        reveal_type(loaded["red"])  # type is TrajectoryBatch
    else:
        reveal_type(loaded)  # type is TrajectoryBatch | TimeStepBatch | ReplayBuffer | Dataset
    reveal_type(trajkit.io.Dataset("data.traj")[0])  # type is TrajectoryBatch
    trajkit.lod("batch.traj")  # error attr-defined


def sampling(make_game: object) -> None:
    factory = WorkerFactory(seed=0, max_episode_length=100, n_workers=2)
    with MultiprocessingSampler.from_worker_factory(factory, OfArrays(), "Pendulum-v1") as sampler:
        reveal_type(sampler.obtain_samples(0, 100, None))  # type is TrajectoryBatch
        reveal_type(sampler.obtain_exact_trajectories(1, None))  # type is TrajectoryBatch
        reveal_type(sampler.request(100, None))  # type is Future[TrajectoryBatch]
        print(sampler.obtain_samples(0, 100, function).rewardz)  # error attr-defined
    teams = WorkerFactory(seed=0, max_episode_length=100, worker_class=MultiAgentWorker)
    games = LocalSampler.from_worker_factory(teams, function, make_game)
    reveal_type(games.obtain_samples(0, 100, None))  # type is Mapping[Any, TrajectoryBatch]
    by_agent: trajkit.sampler.MultiAgentBatch = games.obtain_samples(0, 100, None)
    print(by_agent["red"].rewards.sum())
