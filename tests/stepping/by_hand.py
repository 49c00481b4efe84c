"""A loop of a user's own over the Walker envs, which records `[T, lanes]` arrays."""

import numpy as np

from tests.envs.batched import drift
from trajkit.data._shared import columns

OWN_NUMBERS = ("stream_id", "policy_version")


class HandLoop:
    def __init__(self, env, knows_finals=True):
        self.env, self.knows_finals = env, knows_finals
        self.observations = columns.snapshot(env.reset()[0])

    def block(self, n_ticks):
        ticks = []
        for _ in range(n_ticks):
            before, actions = self.observations, drift(self.observations)
            after, *results, infos = self.env.step(actions.copy())
            self.observations = following = columns.snapshot(after)
            if self.knows_finals and "final_obs" in infos:
                following = infos["final_obs"]
            ticks.append(columns.snapshot((before, actions, *results, following)))
        return columns.map_leaves(lambda *rows: np.stack(rows), *ticks)


def assert_same_episodes(batch, expected):
    """Equal in all but the numbers that tell one source from another."""
    provenance = {**batch.provenance, **{key: expected.provenance[key] for key in OWN_NUMBERS}}
    assert batch.replace(provenance=provenance) == expected
    assert columns.equal(provenance, expected.provenance)
    assert columns.equal(batch.history, expected.history)
    assert columns.equal(batch.episode_totals, expected.episode_totals)
    assert (batch.last_observation_known == expected.last_observation_known).all()
    assert batch.rewards.dtype == expected.rewards.dtype
    assert not batch.check()
