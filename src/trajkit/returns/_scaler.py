"""RewardScaler."""

import numpy as np

from trajkit._state import State, Stateful
from trajkit._util.running_moments import Moments
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import (
    Chains,
    Columns,
    Cuts,
    Places,
    columns,
    continued,
    has_ending,
    stored,
)
from trajkit.returns import _inputs as inputs
from trajkit.returns import _scans as scans
from trajkit.returns._types import Array, Numbers, Tensor

_MIN_SPREAD = 1e-3  # of the mean: below this, the returns count as all the same

_OpenEpisode = tuple[tuple[int | None, ...], Columns, np.ndarray]
"""For a lane in mid-episode: (stream, episode id, next step), the next observation, and G.

A stream of None is not known, and any may continue it.
"""


class RewardScaler(Stateful):
    """Divides rewards by the running standard deviation of returns, to normalise value targets.

    The standard deviation is taken over all steps so far, of each episode's running sum
    `G[t] = discount * G[t - 1] + r[t]`. No mean is subtracted, so no reward changes sign. Batches
    keep their raw rewards: pass the scaled ones to an estimator as `rewards=`. It can be pickled.

    While all sums have one nonzero value, as after a single tick, the standard deviation is 0.
    Rewards are then divided by the magnitude of that value, and clipped to `[-1, 1]`.

    Args:
        discount: From 0 to 1. It may be `[K]` for vector rewards, which are scaled part by part.
        clip: Scaled rewards are clipped to `[-clip, clip]`. None for no clipping.
        epsilon: Added to the variance, for returns that never vary.
    """

    _STORED = ("_discount", "_clip", "_epsilon", "_open")
    _NOT_STORED = ("_moments",)
    _moments: dict[int, Moments]  # one entry, in the form that `update_across_ranks` takes

    def __init__(
        self, discount: Tensor | Numbers, *, clip: float | None = 10.0, epsilon: float = 1e-8
    ) -> None:
        inputs.check_discounts(discount, columns.as_array(discount).shape[:1])
        if not (epsilon > 0 and (clip is None or clip > 0)):
            raise ValueError(f"clip and epsilon must be positive, but got {clip} and {epsilon}")
        self._discount, self._clip, self._epsilon = columns.snapshot(discount), clip, epsilon
        self._moments = {0: Moments.empty(())}
        self._open: dict[int, _OpenEpisode] = {}  # by lane

    @property
    def count(self) -> int:
        """The number of steps in the statistics."""
        return self._moments[0].n

    @property
    def std(self) -> np.ndarray:
        """The standard deviation of the returns, shaped like one reward. It starts at 1."""
        return np.sqrt(self._moments[0].variance)

    def update(self, batch: TrajectoryBatch, *, rewards: Tensor | Numbers | None = None) -> None:
        """Add a batch to the statistics. `rewards` is used instead of `batch.rewards`.

        The sum continues from the previous fragment of the same episode, which `batch.provenance`
        identifies, so give it one sampler's batches, in order. Any other trajectory starts from 0.
        Raises ValueError, and changes nothing, if a reward is not finite.
        """
        runs = inputs.Runs(batch, rewards, None, self._discount, episodic=True)
        edges, terms, _, discounts = runs.common
        shape = runs.shape[1:]
        self._check_shape(runs.shape)
        sums = runs.output(np.float64)
        scans.sum_forward(edges, terms, discounts, sums)
        still_open = self._continue_episodes(batch, edges, discounts, sums)
        moments = self._moments[0] if self.count else Moments.empty(shape)
        with np.errstate(invalid="ignore", over="ignore"):
            moments = moments.including(sums.reshape(runs.shape))
        if not np.isfinite(moments.variance).all():
            raise ValueError("rewards must be finite, and so must the squares of their sums")
        self._moments, self._open = {0: moments}, still_open

    def scale(self, rewards: Array | Numbers) -> Array:
        """`rewards / std`, clipped, with the type and shape of `rewards`."""
        array = inputs.as_floats("rewards", rewards)
        own = self._moments[0].mean.shape
        if own and array.shape[-1:] != own:
            raise ValueError(f"rewards must have shape [..., {own[0]}], but got {array.shape}")
        _, mean, variance = self._moments[0]
        scaled = array / np.sqrt(variance + self._epsilon)
        if (no_spread := self.std < _MIN_SPREAD * np.abs(mean)).any():
            by_size = array / np.sqrt(mean**2 + self._epsilon)
            scaled = np.where(no_spread, np.clip(by_size, -1, 1), scaled)
        if self._clip is not None:
            scaled = np.clip(scaled, -self._clip, self._clip)
        return inputs.like_inputs(np.asarray(scaled, array.dtype), rewards)

    def _to_state(self) -> State:
        return {**super()._to_state(), "moments": self._moments[0].state()}

    def _from_state(self, state: State) -> None:
        super()._from_state(state)
        self._moments = {0: Moments.from_state(state["moments"])}

    def _set_moments(self, moments: dict[int, Moments]) -> None:
        self._moments = moments

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        own = self._moments[0].mean.shape
        if self.count and shape[1:] != own:
            raise ValueError(f"rewards must have shape {(shape[0], *own)}, as before, not {shape}")

    def _continue_episodes(
        self, batch: TrajectoryBatch, edges: np.ndarray, discounts: np.ndarray, sums: np.ndarray
    ) -> dict[int, _OpenEpisode]:
        """Add to `sums` what earlier fragments left, and return what these leave."""
        still_open = dict(self._open)
        if batch.provenance is None:
            return still_open
        batch = getattr(batch, "_source", batch)  # what `to_torch` was given
        places = Places.of(batch.provenance, len(batch))
        streams = dict(zip(places.lane.tolist(), places.stream_id.tolist()))
        earlier, cuts = {}, None
        for lane in streams.keys() & still_open.keys():
            key, observation, total = still_open.pop(lane)
            if key[0] in (None, streams[lane]):
                earlier[(streams[lane], *key[1:])] = observation, total
        if earlier:
            model = columns.placeholders(stored(batch, "last_observations"))
            rows = [observation for observation, _ in earlier.values()]
            cuts = Cuts(np.array(list(earlier)), columns.map_leaves(_stacked, model, *rows))
        links, totals = continued(batch, cuts), [total for _, total in earlier.values()]
        order = Chains.of(np.maximum(links - len(totals), -1)).order
        for index in order[links[order] >= 0].tolist():
            link, start = links[index] - len(totals), batch._starts[index]
            stop = edges[edges.searchsorted(start, "right")]
            total = totals[link] if link < 0 else sums[batch._stops[link] - 1]
            sums[start:stop] += total * discounts ** np.arange(1, stop - start + 1)[:, None]

        latest = np.array(list(dict(zip(places.lane.tolist(), range(len(batch)))).values()))
        cut = latest[~has_ending(batch)[latest]]
        lasts = columns.fetch(columns.take(stored(batch, "last_observations"), cut))
        stops = places.keys(batch.lengths)[cut].tolist()
        for row, (index, lane) in enumerate(zip(cut.tolist(), places.lane[cut].tolist())):
            still_open[lane] = (
                tuple(stops[row]),
                columns.take(lasts, row),
                sums[batch._stops[index] - 1].copy(),
            )
        return still_open


def _stacked(model: np.ndarray, *rows: object) -> np.ndarray:
    return np.fromiter(rows, object, len(rows)) if model.dtype.hasobject else np.array(rows)
