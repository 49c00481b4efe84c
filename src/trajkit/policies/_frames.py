"""FrameStack."""

from typing import Any

import numpy as np

from trajkit._util.arguments import check_count
from trajkit._util.extras import require
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import (
    Columns,
    InfoColumns,
    columns,
    frames_before,
    n_frames,
    starts_mid_episode,
    stored,
    tensors,
)
from trajkit.policies._protocol import Policy
from trajkit.policies._wrapper import Wrapper, check_lanes


class FrameStack(Wrapper):
    """Gives the policy the last `n_frames` observations, while batches store single ones.

    The policy gets `[lanes, n_frames, ...]`, oldest first, with zeros before an episode's start:
    the same stacks as a replay buffer with `frame_stack=n_frames`. `n_frames=1` adds no axis.
    Each array of a Dict or Tuple observation is stacked.
    """

    _STATE = "stacked_frames"
    _STORED = ("_n_frames",)

    def __init__(self, policy: Policy, n_frames: int) -> None:
        super().__init__(policy)
        self._n_frames = check_count("n_frames", n_frames)

    @property
    def frame_stack(self) -> int:
        """How many observations an action depends on."""
        return self._n_frames + self._inner.abilities.frame_stack - 1

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        """The wrapped policy's actions and infos for the stacks that end in `observations`."""
        if self._inner_calls is not self._inner:  # it has been acting on tensors
            self._move_state(None)
        stacks = self._ending_in(observations)
        if self._n_frames > 1:
            # A copy, since the policy may keep its input or change it.
            self._state = columns.map_leaves(lambda stack: stack[:, 1:].copy(), stacks)
        return self._inner_on_arrays().get_actions(stacks, live)

    def get_tensor_actions(
        self, observations: Any, live: np.ndarray | None = None
    ) -> tuple[Any, dict[Any, Any]]:
        """`get_actions` for tensors. The stacks stay on their device."""
        stacks = self._ending_in(observations, columns.device_of(observations))
        if self._n_frames > 1:
            self._state = columns.clone(columns.take(stacks, np.s_[:, 1:]))
        return self._inner_on_tensors().get_actions(stacks, live)

    def final_info(self, observations: Columns, mask: np.ndarray) -> InfoColumns:
        """The wrapped policy's infos where a trajectory stops. Its state does not change."""
        if not self._inner.abilities.has_final_info:
            return {}
        device = None
        if self._inner_calls is not self._inner:
            device = columns.device_of(observations)
            self._move_state(device)
        return self._inner_calls.final_info(self._ending_in(observations, device), mask)

    def set_state(self, state: Columns | None) -> None:
        """Restore what `get_state` returned, this wrapper's or the wrapped policy's."""
        super().set_state(state)
        if self._state is not None and n_frames(self._state) != self._n_frames - 1:
            depth, self._state = n_frames(self._state) + 1, None
            raise ValueError(
                f"Cannot go on with stacks of {self._n_frames} frames from stacks of {depth}. "
                "Make a new sampler."
            )

    def stack(
        self,
        batch: TrajectoryBatch,
        *,
        last: bool = False,
        device: tensors.Device | str | int | None = None,
    ) -> Columns:
        """`[S, n_frames, ...]`: what the policy saw at each step of `batch`.

        With `last`, `[N, n_frames, ...]`: the stacks that end in `batch.last_observations`.
        With a torch `device` they are tensors, stacked on it with no copy to the host.
        """

        def read(name: str) -> Any:
            if device is None:
                return getattr(batch, name)
            require("torch", "torch")
            return columns.to_device(stored(batch, name), tensors.as_device(device))

        observations, last_observations = read("observations"), read("last_observations")
        newest = last_observations if last else observations
        depth = self._n_frames - 1
        if not depth:
            return newest if device is None else columns.clone(newest)
        earlier = (read("history") or {}).get("observations")
        if earlier is not None and n_frames(earlier) >= depth:
            earlier = columns.take(earlier, np.s_[:, -depth:])
        elif (mid_episode := starts_mid_episode(batch)).any():
            raise ValueError(
                f"Trajectory {mid_episode.argmax()} starts in mid-episode, and "
                f"history['observations'] lacks the {depth} frames before it. Sample with this "
                "FrameStack as the policy."
            )
        else:
            earlier = self._blank(last_observations)
        owners = np.arange(len(batch))
        if not last:
            owners = owners.repeat(batch.lengths.astype(np.int64))
        rows = batch._stops if last else np.arange(batch.n_steps)
        before = frames_before(observations, earlier, owners, batch._starts[owners], rows)
        return columns.map_leaves(_append, before, newest)

    def _ending_in(self, observations: Columns, device: tensors.Device | None = None) -> Columns:
        if self._n_frames == 1:
            return observations
        if device is None:
            observations = columns.map_leaves(columns.as_array, observations)
        else:
            observations = columns.to_device(observations, device)
            self._move_state(device)
        earlier = self._blank(observations) if self._state is None else self._state
        check_lanes(earlier, columns.n_rows(observations))
        return columns.map_leaves(_append, earlier, observations)

    def _blank(self, observations: Columns) -> Columns:
        def blank(leaf: Any) -> object:
            shape = (len(leaf), self._n_frames - 1, *leaf.shape[1:])
            return leaf.new_zeros(shape) if tensors.is_tensor(leaf) else np.zeros(shape, leaf.dtype)

        return columns.map_leaves(blank, observations)


def _append(earlier: np.ndarray, newest: np.ndarray) -> np.ndarray:
    join = np.concatenate if isinstance(earlier, np.ndarray) else tensors.concatenate
    return join([earlier, newest[:, None]], 1)
