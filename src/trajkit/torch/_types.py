"""The fields of `to_torch`'s results, for type checkers. No object derives from these."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import torch

from trajkit.data import EnvSpec

TensorColumns: TypeAlias = (
    torch.Tensor | np.ndarray | Mapping[Any, "TensorColumns"] | tuple["TensorColumns", ...]
)
"""A tensor, or a dict or tuple of TensorColumns. Only text and objects are still arrays."""

TensorInfos: TypeAlias = dict[Any, TensorColumns]

Extra_co = TypeVar("Extra_co", covariant=True)


class HasArray(Protocol):
    """An array of numpy, torch or JAX."""

    def __array__(self) -> np.ndarray: ...


class _Transitions(Protocol):
    observations: TensorColumns
    actions: TensorColumns
    rewards: torch.Tensor
    next_observations: TensorColumns
    terminals: torch.Tensor
    env_infos: TensorInfos
    agent_infos: TensorInfos

    def __len__(self) -> int: ...


class TimeStepTensors(_Transitions, Protocol):
    """`to_torch` of a TimeStepBatch."""

    env_spec: EnvSpec
    step_types: torch.Tensor


class _Trajectories(TimeStepTensors, Protocol):
    timeouts: torch.Tensor
    prev_actions: TensorColumns
    prev_rewards: torch.Tensor
    lengths: torch.Tensor
    last_observations: TensorColumns
    last_observation_known: torch.Tensor
    episode_infos: TensorInfos
    last_agent_infos: TensorInfos
    history: dict[str, TensorColumns] | None
    provenance: dict[str, torch.Tensor] | None


class TrajectoryTensors(_Trajectories, Protocol):
    """`to_torch` of a TrajectoryBatch."""

    n_steps: int
    is_whole: torch.Tensor
    returns: torch.Tensor


class PaddedTensors(_Trajectories, Protocol[Extra_co]):
    """`to_torch` of a padded batch. That of `to_time_major` lacks the `[N, ...]` fields."""

    valids: torch.Tensor

    def __getitem__(self, name: str, /) -> Extra_co:
        """The extra column that was given under this name."""


class ReplayTensors(_Transitions, Protocol):
    """`to_torch` of a ReplaySample."""

    discounts: torch.Tensor
    weights: torch.Tensor
    indices: np.ndarray


class SequenceTensors(ReplayTensors, Protocol):
    """`to_torch` of a SequenceSample."""

    valids: torch.Tensor
    loss_mask: torch.Tensor
    is_first: torch.Tensor
    step_ids: np.ndarray
    initial_state: TensorColumns | None
    prev_actions: TensorColumns | None
    prev_rewards: torch.Tensor | None
