"""What a sampler adds to the batches of a worker whose rollouts are the user's own."""

import copy
import dataclasses

import numpy as np

from trajkit.data import TrajectoryBatch
from trajkit.data._shared import UNKNOWN, has_ending, starts_mid_episode

# A user's worker does not say how many lanes it has, so their numbers are 2 ** this apart.
_LANE_BITS = 20


@dataclasses.dataclass
class Numbering:
    """Gives one worker's batches a provenance that is unique in the sampler. Its fields are stored.

    Attributes:
        first_id: Is added to the worker's episode ids, and to its stream.
        stream: For batches that have none. None leaves it out.
    """

    first_id: int
    stream: int | None
    n_ids: int = 0
    gives_fragments: bool = False
    lane_steps: dict[int, int] = dataclasses.field(default_factory=dict)

    def numbered(self, batch: TrajectoryBatch, first_lane: int, version: int) -> TrajectoryBatch:
        """A copy, since the worker may reuse its arrays."""
        given = batch.provenance or self._new_provenance(batch)
        own = {key: column.astype(np.int64) for key, column in given.items()}
        provenance = {
            "episode_id": own["episode_id"] + self.first_id,
            "start_step": own["start_step"],
            "lane": first_lane + (own["lane"] << _LANE_BITS),
            "policy_version": np.full(len(batch), version),
        }
        if self.stream is not None:
            streams = own.get("stream_id", np.full(len(batch), self.stream))
            provenance["stream_id"] = streams + self.first_id
            provenance["lane_step"] = (
                own["lane_step"] if "lane_step" in own else self._count_steps(batch, own["lane"])
            )
        for column in provenance.values():
            column[(own["start_step"] < 0) & (own["lane"] < 0)] = UNKNOWN
        fields = copy.deepcopy({**batch._stored_fields(), "provenance": provenance})
        return TrajectoryBatch._trusted(batch.env_spec, **fields)

    def _new_provenance(self, batch: TrajectoryBatch) -> dict[str, np.ndarray]:
        """Each trajectory is an episode of its own, in lane 0."""
        ids = np.arange(self.n_ids, self.n_ids + len(batch))
        self.n_ids += len(batch)
        # A trajectory with no ending is taken as it is, as in garage, whose workers mark no
        # timeout. But once the worker has gone on with an episode, such a one is known to be cut.
        mid_episode = starts_mid_episode(batch)
        self.gives_fragments |= bool(mid_episode.any())
        is_unmarked = ~has_ending(batch) & (not self.gives_fragments)
        return {
            "episode_id": ids,
            "start_step": np.where(is_unmarked | mid_episode, UNKNOWN, 0),
            "lane": np.where(is_unmarked, UNKNOWN, 0),
        }

    def _count_steps(self, batch: TrajectoryBatch, lanes: np.ndarray) -> np.ndarray:
        before = []
        for lane, length in zip(lanes.tolist(), batch.lengths.tolist()):
            before.append(self.lane_steps.get(lane, 0))
            self.lane_steps[lane] = before[-1] + length
        return np.array(before)
