"""Keeping account of open episodes, to give the trajectory that ends each its `episode_totals`."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trajkit._state import State
from trajkit.data._shared import TERMINAL, InfoMapping, Totals, columns, logged, totals

KEPT_REWARDS = 2**15
"""Of each episode's rewards, so many are kept one by one. The later ones are only summed."""

# For each figure: its value where nothing was reported, and how a later fragment's is added to it.
_FIGURES: dict[str, tuple[object, Callable[[np.ndarray, np.ndarray], np.ndarray]]] = {
    "later_rewards": (0.0, np.add),
    "is_lost": (False, np.logical_or),
    "success": (False, np.logical_or),
    "score": (np.nan, np.add),
    "task_name": (None, logged.first_known),
    "task_id": (None, logged.first_known),
}
_RARE_FIGURES = ("later_rewards", "is_lost")
_FEW = 32  # endings in a tick, which are quicker to take one by one
_CUT_CODE = 255  # the loop's -1, as a byte
_LOGGED = frozenset(logged.STEP_KEYS)


class Fragments(NamedTuple):
    """N trajectories with S steps, as a Ledger takes them.

    Attributes:
        slots: `[N]`: where each one's episode is kept, such as its lane. A slot has at most one
            that continues an episode, and one that is cut.
        start_steps, lengths: `[N]`.
        end_types: `[N]`: TERMINAL, TIMEOUT, or anything less for a cut.
        rewards: `[S, ...]`.
        env_infos: `[S, ...]`. Only those that logs read are fetched from a device.
    """

    slots: np.ndarray
    start_steps: np.ndarray
    lengths: np.ndarray
    end_types: np.ndarray
    rewards: np.ndarray
    env_infos: InfoMapping


class Ledger:
    """The rewards and figures so far of one open episode in each of several slots."""

    def __init__(self, n_slots: int, state: State | None = None) -> None:
        self._rewards = np.zeros((n_slots, 0), np.float16)  # [slots, steps, ...]
        self._figures: Totals = {}  # [slots, ...]
        self._lives = _LifeScores()
        if state is not None:
            self._rewards, self._figures = state["rewards"], state["figures"]
            self._lives = _LifeScores(**state["lives"])

    def state(self) -> State:
        """What the constructor takes to go on from here."""
        lives = dataclasses.asdict(self._lives)
        return {"rewards": self._rewards, "figures": self._figures, "lives": lives}

    def make_room(self, n_slots: int) -> None:
        """For at least so many slots."""
        if (lacking := n_slots - len(self._rewards)) > 0:
            lacking = max(lacking, len(self._rewards))
            self._rewards, self._figures = columns.map_leaves(
                lambda old: np.concatenate([old, columns.zeros(old, lacking)]),
                (self._rewards, self._figures),
            )

    def lose(self, slots: np.ndarray | slice) -> None:
        """The episodes that are open in these slots have steps that were never added."""
        self._figures.setdefault("is_lost", np.zeros(len(self._rewards), bool))[slots] = True

    def restart(self) -> None:
        """All open episodes have been dropped."""
        self._lives.restart()

    def add_tick(
        self,
        slots: np.ndarray,
        start_steps: np.ndarray,
        end_types: np.ndarray,
        rewards: np.ndarray,
        env_infos: InfoMapping,
    ) -> Totals:
        """`add` for one step in each slot, in their order."""
        table = self._rewards
        is_plain = (
            not self._figures
            and table.dtype == rewards.dtype
            and table.shape[2:] == rewards.shape[1:]
            and _LOGGED.isdisjoint(env_infos)
        )
        if is_plain:
            try:
                if len(slots) == 1:  # several times as fast
                    table[0, start_steps.item()] = rewards[0]
                else:
                    table[slots, start_steps] = rewards
            except IndexError:
                is_plain = False
        n_ended = len(slots) - end_types.tobytes().count(_CUT_CODE)
        if not is_plain or n_ended > _FEW:
            lengths = np.ones(len(slots), np.int64)
            return self.add(Fragments(slots, start_steps, lengths, end_types, rewards, env_infos))
        closing = n_ended and (start_steps * (end_types >= TERMINAL)).nonzero()[0].tolist()
        if not closing:
            return {}
        cells, spans = np.empty(len(slots), object), np.zeros((len(slots), 2), np.int64)
        for slot in closing:
            spans[slot, 1] = length = start_steps.item(slot) + 1
            cells[slot] = columns.freeze(table[slot, :length].copy())
        cells.setflags(write=False)  # or the batch would look through its cells
        return {"rewards": cells, "span": spans}

    def add(
        self,
        new: Fragments,
        after_gaps: np.ndarray | None = None,
        *,
        lanes: np.ndarray | None = None,
        in_pieces: np.ndarray | bool = False,
    ) -> Totals:
        """Take the next trajectories, and return their totals.

        Args:
            new: Each lane's in the order played.
            after_gaps: bool `[N]`: those before which their lane's steps were lost.
            lanes: `[N]`, if they are not the slots.
            in_pieces: bool `[N]`: those that the caller has in pieces, and so needs totals for.
        """
        has_ended = new.end_types >= TERMINAL
        closing = np.flatnonzero(has_ended & ((new.start_steps > 0) | in_pieces))
        cut = np.flatnonzero(~has_ended)
        infos = logged.fetch(new.env_infos, logged.STEP_KEYS)
        if not (len(closing) or len(cut) or "reward" in infos):
            return {}
        starts = new.lengths.cumsum() - new.lengths
        figures = self._add_figures(new, starts, infos, cut)
        is_lost = figures.pop("is_lost", np.zeros(len(starts), bool))
        known = closing[~is_lost[closing]]

        result: Totals = {}
        if len(known):
            found = columns.take(figures, known) | self._read(new, starts, known)
            result = totals.put({}, len(starts), known, found)
        if len(cut):
            self._write(new, starts, cut)
        if "score" in figures:
            lost = logged.lost_lives(infos, starts + new.lengths - 1, new.end_types == TERMINAL)
            scores = np.where(is_lost, np.nan, figures["score"])
            lanes = new.slots if lanes is None else lanes
            result["score"] = self._lives.add(lanes, has_ended, lost, scores, after_gaps)
            result["has_score"] = has_ended
        return result

    def _add_figures(
        self, new: Fragments, starts: np.ndarray, infos: InfoMapping, cut: np.ndarray
    ) -> Totals:
        """`[N]`: the figures of each one's episode so far. Those of the `cut` ones are kept."""
        figures = logged.totals_of(infos, starts) if infos else {}
        if (new.start_steps + new.lengths).max() > KEPT_REWARDS:
            is_late = columns.ranges(new.start_steps, new.lengths) >= KEPT_REWARDS
            late = (new.rewards.T * is_late).T
            figures["later_rewards"] = np.add.reduceat(late, starts, dtype=np.float64)
        if not figures and not self._figures:
            return figures
        later = np.flatnonzero(new.start_steps)
        for key, model in {**figures, **self._figures}.items():
            blank, combine = _FIGURES[key]
            own, kept = (
                held[key] if key in held else np.full((count, *model.shape[1:]), blank)
                for held, count in ((figures, len(starts)), (self._figures, len(self._rewards)))
            )
            own[later] = combine(kept[new.slots[later]], own[later])
            kept[new.slots] = blank
            kept[new.slots[cut]] = own[cut]
            figures[key], self._figures[key] = own, kept
            if key in _RARE_FIGURES and not kept.any():
                del self._figures[key]
        return figures

    def _write(self, new: Fragments, starts: np.ndarray, chosen: np.ndarray) -> None:
        """Put the rewards of these trajectories in their slots."""
        steps, counts = _kept(new, chosen)
        self._widen(int((steps + counts).max()), new.rewards)
        cells = columns.ranges(new.slots[chosen] * self._rewards.shape[1] + steps, counts)
        flat = self._rewards.reshape(-1, *new.rewards.shape[1:])
        flat[cells] = new.rewards.take(columns.ranges(starts[chosen], counts), 0)

    def _read(self, new: Fragments, starts: np.ndarray, chosen: np.ndarray) -> Totals:
        """The rewards of the episodes that these trajectories end."""
        self._widen(1, new.rewards)
        (steps, counts), table = _kept(new, chosen), self._rewards
        cells = columns.ranges(new.slots[chosen] * table.shape[1], steps)
        both = np.concatenate([new.rewards, table.reshape(-1, *table.shape[2:]).take(cells, 0)])
        # Each episode's earlier rewards, and then its trajectory's.
        firsts = np.stack([len(new.rewards) + steps.cumsum() - steps, starts[chosen]], 1)
        rows = columns.ranges(firsts.ravel(), np.stack([steps, counts], 1).ravel())
        return totals.with_rewards(both.take(rows, 0), totals.spans_of(steps + counts))

    def _widen(self, width: int, rewards: np.ndarray) -> None:
        old = self._rewards
        dtype = np.result_type(old, rewards)
        if old.shape[1] and old.shape[2:] != rewards.shape[1:]:
            raise ValueError(
                f"The env's rewards must keep one shape, but got {rewards.shape[1:]} after "
                f"{old.shape[2:]}"
            )
        if width > old.shape[1] or dtype != old.dtype:
            width = max(old.shape[1], min(width * 3 // 2, KEPT_REWARDS))
            self._rewards = np.zeros((len(old), width, *rewards.shape[1:]), dtype)
            if old.size:
                self._rewards[:, : old.shape[1]] = old


def _kept(new: Fragments, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many of the rewards before each of these trajectories are kept, and of its own."""
    steps = np.minimum(new.start_steps[chosen], KEPT_REWARDS)
    return steps, np.minimum(new.lengths[chosen], KEPT_REWARDS - steps)


@dataclasses.dataclass
class _LifeScores:
    """Adds up an Atari game's score over the episodes that are its single lives."""

    so_far: dict[int, float] = dataclasses.field(default_factory=dict)  # by lane
    at_start: float = 0.0  # for the others
    has_seen_one: bool = False

    def restart(self) -> None:
        """A reset after a lost life goes on with the game, whose score so far is then unknown."""
        if self.has_seen_one:
            self.so_far, self.at_start = {}, np.nan

    def add(
        self,
        lanes: np.ndarray,
        has_ended: np.ndarray,
        lost_life: np.ndarray,
        scores: np.ndarray,
        after_gaps: np.ndarray | None,
    ) -> np.ndarray:
        """The episodes' `scores`, with the game's at its last life, and NaN at the others."""
        self.has_seen_one = self.has_seen_one or bool(lost_life.any())
        if not self.has_seen_one:
            return scores
        for index, lane in enumerate(lanes.tolist()):
            if after_gaps is not None and after_gaps[index]:
                self.so_far[lane] = np.nan
            if has_ended[index]:
                total = self.so_far.get(lane, self.at_start) + scores[index]
                scores[index] = np.nan if lost_life[index] else total
                self.so_far[lane] = total if lost_life[index] else 0
        return scores
