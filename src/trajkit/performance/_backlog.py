"""Putting off the work on small batches, which is most often never needed."""

import numpy as np

from trajkit.data import TrajectoryBatch
from trajkit.data._shared import columns, concatenate_infos, logged

_MOST_BYTES = 2**23
_BYTES_OF_OBJECTS = 2**13  # a generous count of a batch's, beside its arrays' contents


class Backlog:
    """Batches of one sampler that wait to be added up, all like the `model` that came before them.

    Attributes:
        batches: In order.
        lanes: Those that they have.
    """

    def __init__(self, model: TrajectoryBatch) -> None:
        self.batches: list[TrajectoryBatch] = []
        self.lanes: set[int] = set()
        self._spec, self._n_bytes = model.env_spec, 0
        self._form = model.rewards.shape[1:], tuple(model.provenance or ())
        self._step_bytes = columns.n_bytes(model._stored_fields()) // model.n_steps
        self._place = _place(model.provenance) if model.provenance else ()

    def fits(self, batch: TrajectoryBatch) -> bool:
        """Whether it comes after the others in their run, and there is room for it on the host."""
        places, rewards = batch.provenance, batch.rewards
        return (
            places is not None
            and batch.env_spec is self._spec
            and not batch._on_device
            and (rewards.shape[1:], tuple(places)) == self._form
            and self._n_bytes + len(rewards) * self._step_bytes < _MOST_BYTES
            and _place(places) > self._place
            and min(places["start_step"].tolist()) >= 0
        )

    def add(self, batch: TrajectoryBatch) -> None:
        places = batch.provenance
        assert places is not None
        self.lanes.update(places["lane"].tolist())
        self._place = _place(places)
        self._n_bytes += _BYTES_OF_OBJECTS + len(batch.rewards) * self._step_bytes
        self.batches.append(batch)

    def clear(self) -> None:
        self.batches, self.lanes, self._n_bytes = [], set(), 0

    def joined(self) -> TrajectoryBatch:
        """The batches as one, with only what statistics need. The rest might not join."""
        batches = self.batches
        fields = dict.fromkeys(TrajectoryBatch._FIELDS) | {
            name: columns.concatenate([getattr(batch, name) for batch in batches], name)
            for name in _JOINED
        }
        infos = [logged.select(batch.env_infos, logged.READ_KEYS) for batch in batches]
        fields["env_infos"] = concatenate_infos(infos, [batch.n_steps for batch in batches])
        infos = [batch.episode_infos for batch in batches]
        fields["episode_infos"] = concatenate_infos(infos, list(map(len, batches)))
        return TrajectoryBatch._trusted(self._spec, **fields)


_JOINED = ("observations", "last_observations", "rewards", "step_types", "lengths", "provenance")


def _place(provenance: dict[str, np.ndarray]) -> tuple[int, ...]:
    """It grows from each batch of a run to the next, unless a lane has no part in one."""
    return provenance["episode_id"].item(0), provenance["start_step"].item(0)
