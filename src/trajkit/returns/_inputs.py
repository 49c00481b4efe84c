"""Checking an estimator's inputs, laying them out for the scans, and handing results back."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trajkit._util.arguments import refuse_agents
from trajkit.data._shared import (
    TERMINAL,
    Chains,
    Places,
    columns,
    follows_ending,
    from_sampler,
    tensors,
)


def as_floats(name: str, value: object) -> np.ndarray:
    """`value` as float32 or float64, which are what the scans are compiled for."""
    array = columns.as_array(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be an array or a tensor of numbers, but got {value!r:.80}")
    is_single = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    return array.astype(np.float32 if is_single else np.float64, copy=False)


def as_columns(array: np.ndarray) -> np.ndarray:
    """`[S, K]`, contiguous and read-only, so that one compiled scan serves every caller."""
    return columns.freeze(np.ascontiguousarray(array).reshape(len(array), array[:1].size))


def check_discounts(value: object, shape: tuple[int, ...]) -> np.ndarray:
    """A number from 0 to 1, or one for each element of `shape`, as flat float64."""
    array = as_floats("discount", value)
    if array.shape not in ((), shape) or not ((array >= 0) & (array <= 1)).all():
        each = f", or an array of shape {shape} of them" if shape else ""
        raise ValueError(f"discount must be a number from 0 to 1{each}, but got {value!r:.80}")
    return np.full(shape, array, np.float64).reshape(-1)


def edges_of(lengths: object, n_rows: int) -> np.ndarray:
    """`[N + 1]`: where each trajectory starts, and `n_rows`. The scans trust these."""
    lengths = columns.as_array(lengths)
    if lengths.ndim == 1 and lengths.dtype.kind in "iu":
        edges = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, dtype=np.int64, out=edges[1:])
        if edges[-1] == n_rows and (edges[1:] > edges[:-1]).all():
            return edges
    raise ValueError(
        f"lengths must be positive integers that sum to the {n_rows} rows, but got {lengths!r}"
    )


def like_inputs(result: np.ndarray, *inputs: Any) -> Any:
    """`result` as a tensor if any input is one, and in the first input's dtype if it is a float."""
    tensor = next((value for value in inputs if hasattr(value, "detach")), None)
    if tensor is None:
        is_half = getattr(inputs[0], "dtype", None) == np.float16
        return result.astype(np.float16) if is_half else result
    import torch

    keeps_dtype = tensor is inputs[0] and tensor.is_floating_point()
    dtype = tensor.dtype if keeps_dtype else tensors.held_dtype(result.dtype, tensor.device)
    return torch.from_numpy(result).to(dtype).to(tensor.device)


class Runs:
    """A batch as the runs of rows to sum along: trajectories, or lanes if not episodic.

    `common` holds the arguments that every scan starts with.
    """

    def __init__(
        self,
        batch: Any,
        rewards: object,
        last_values: object,
        discount: object,
        episodic: bool,
        allow_missing_final: bool = False,
        values: object = None,
    ) -> None:
        if not hasattr(batch, "lengths") or np.ndim(batch.step_types) != 1:
            refuse_agents(batch, "Give each agent's batch on its own.")
            raise TypeError(
                f"Expected a TrajectoryBatch, but got {batch!r:.80}. Compute returns before "
                "padding or shuffling, and pass them on as in batch.to_padded(returns=returns)."
            )
        step_types = columns.as_array(batch.step_types)
        edges = edges_of(batch.lengths, len(step_types))
        self._given = [batch.rewards if rewards is None else rewards, last_values, batch.lengths]
        rewards = as_floats("rewards", self._given[0])
        if rewards.ndim not in (1, 2) or len(rewards) != len(step_types):
            raise ValueError(
                f"rewards must have shape [S] or [S, K], where S is {len(step_types)}, but got "
                f"{rewards.shape}"
            )
        self.shape = rewards.shape
        tails = np.zeros((len(edges) - 1, *self.shape[1:]))
        if last_values is not None:
            tails[:] = _shaped("last_values", last_values, tails.shape, "trajectory")
        endings = step_types[edges[1:] - 1]
        known = last_values is None or getattr(batch, "last_observation_known", True)
        missing = (~columns.as_array(known)).reshape(-1).nonzero()[0]
        if len(missing) and allow_missing_final and values is not None:
            tails[missing] = _shaped("values", values, self.shape, "step")[edges[missing + 1] - 1]
        self._order: np.ndarray | None = None
        if episodic:
            tails[is_over := endings == TERMINAL] = 0
            missing = missing[~is_over[missing]] if len(missing) else missing
            if np.count_nonzero(terminals := step_types == TERMINAL) > np.count_nonzero(is_over):
                inner = np.setdiff1d(terminals.nonzero()[0] + 1, edges)  # `terminals=` allows them
                at = edges.searchsorted(inner)
                edges, tails = np.insert(edges, at, inner), np.insert(tails, at - 1, 0, 0)
        elif batch.provenance is not None:
            self._order, edges, lasts = _along_lanes(batch, edges, endings)
            tails = tails[lasts]
            missing = np.intersect1d(missing, lasts) if len(missing) else missing
        if len(missing) and not allow_missing_final:
            raise ValueError(_describe_missing(missing, has_values=values is not None))
        discounts = check_discounts(discount, self.shape[1:])
        self.common = edges, self._laid_out(rewards), as_columns(tails), discounts

    def per_step(
        self, name: str, value: object, shape: tuple[int, ...] | None = None
    ) -> np.ndarray:
        """A column of the rewards' shape, or of `shape`, ready for a scan."""
        self._given.append(value)
        return self._laid_out(_shaped(name, value, shape or self.shape, "step"))

    def output(self, dtype: DTypeLike) -> np.ndarray:
        """An empty array for a scan's result."""
        return np.empty(self.common[1].shape, dtype)

    def result(self, output: np.ndarray, like: object) -> Any:
        """A scan's result in the batch's order, as the kind of thing that the caller gave."""
        if self._order is not None:
            output[self._order] = output.copy()
        like = self._given[0] if like is None else like
        return like_inputs(output.reshape(self.shape), like, *self._given)

    def _laid_out(self, flat: np.ndarray) -> np.ndarray:
        return as_columns(flat if self._order is None else flat[self._order])


def refuse_cuts(batch: Any) -> None:
    """For an estimator that was given no last values."""
    if getattr(batch, "provenance", None) is None:
        return
    endings = columns.as_array(batch.step_types)[columns.as_array(batch.lengths).cumsum() - 1]
    if len(cut := np.flatnonzero(from_sampler(batch) & (endings < TERMINAL))):
        raise ValueError(
            f"Trajectory {cut[0]} ({len(cut)} in all) was cut in mid-episode, so its returns need "
            "last_values, the [N] values of batch.last_observations. TorchPolicy records them as "
            "batch.last_agent_infos['value']. Without a critic, collect with whole_episodes=True."
        )


def _describe_missing(missing: np.ndarray, has_values: bool) -> str:
    way = "allow_missing_final=True"
    if not has_values:
        way += (
            " and last_values=np.where(batch.last_observation_known, last_values, "
            "values[batch.lengths.cumsum() - 1])"
        )
    return (
        f"Cannot bootstrap trajectory {missing[0]} ({len(missing)} in all): the env lost its final "
        "observation, so last_observation_known is False and its last value is that of zeros. To "
        f"bootstrap from the last step's value instead, pass {way}."
    )


def _shaped(name: str, value: object, shape: tuple[int, ...], unit: str) -> np.ndarray:
    array = as_floats(name, value)
    if array.shape != shape:
        hint = ". Remove its last axis with squeeze(-1)" if array.shape == (*shape, 1) else ""
        raise ValueError(
            f"{name} must have shape {shape}, a row for each {unit}, but got {array.shape}{hint}"
        )
    return array


def _along_lanes(
    batch: Any, edges: np.ndarray, endings: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows lane by lane, the edges of their unbroken runs, and each run's last trajectory."""
    lengths, infos = np.diff(edges), batch.episode_infos
    places = Places.of(batch.provenance, len(lengths))
    if (
        "stream_id" not in batch.provenance
        and "game_id" in infos
        and hasattr(infos.get("agent"), "shape")
    ):
        # In batches without streams, a team's agents share their game's lane.
        lane_of: dict[tuple[int, str], int] = {}
        pairs = zip(places.lane.tolist(), map(repr, infos["agent"]))
        places = places._replace(
            lane=np.array([lane_of.setdefault(pair, len(lane_of)) for pair in pairs])
        )
    chains = Chains.of(follows_ending(places, lengths, endings >= TERMINAL))
    return (
        chains.rows(edges[:-1], lengths),
        np.append(0, chains.sums(lengths).cumsum()),
        chains.lasts,
    )
