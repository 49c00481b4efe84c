"""Guessing whether an env that declares no autoreset mode does reset in the next step."""

import warnings

import numpy as np

from trajkit.data._shared import Columns, InfoColumns, columns
from trajkit.envs._adapters.protocol import NO_LANES
from trajkit.envs._adapters.vector import Tick
from trajkit.envs._checks.base import is_same, reported_final
from trajkit.envs._checks.next_step import (
    CHECKED_RESET_TICKS,
    DECLARE_THE_MODE,
    SUSPECT_TIMES,
    ResetTicks,
)
from trajkit.envs._layers import name_of
from trajkit.envs._unsupported import self_reset_error


class UndeclaredMode(ResetTicks):
    """Also weighs the signs of same-step autoreset, and is never done."""

    _PROGRESS = (
        "_n_ticks",
        "_n_suspect",
        "_has_warned",
        "_lengths_vary",
        "_starts",
        "_start_ticks",
        "_first_lengths",
        "_jumps",
    )

    def __init__(self, env: object) -> None:
        super().__init__(env)
        self._n_ticks = self._n_suspect = 0
        self._has_warned = self._lengths_vary = False
        self._starts: Columns | None = None
        self._start_ticks = self._first_lengths = NO_LANES
        # How far observations have moved, in the steps that end episodes and in those after them.
        self._jumps = {"at_latest_ending": 0.0, "at_endings": 0.0, "after_endings": 0.0}

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        if self._has_ended and not self._n_reset_ticks:
            self._warn("no step has followed an ending, so that cannot be checked")
        if not columns.has_tensors(observations):
            self._starts = columns.snapshot(observations)
        self._start_ticks = np.full(columns.n_rows(observations), self._n_ticks)
        self._first_lengths = np.zeros(len(self._start_ticks), np.int64)
        return True

    def after_step(self, tick: Tick) -> bool:
        self._n_ticks += 1
        if self._n_reset_ticks <= CHECKED_RESET_TICKS:
            self._add_jumps(tick)
        is_first_ending = len(tick.ended) and not self._has_ended
        is_early = super().after_step(tick)
        if is_first_ending and reported_final(tick.infos):
            self._warn("its infos hold final observations")
        if len(lanes := tick.ended_before):
            self._compare_with_starts(tick, lanes)
            self._start_ticks[lanes] = self._n_ticks
        if not is_early:
            self._starts = None
        elif len(tick.ended) and not self._lengths_vary:
            self._check_lengths(tick.ended)
        return True

    def _add_jumps(self, tick: Tick) -> None:
        if columns.has_tensors((tick.before, tick.after)):
            return
        if len(tick.ended_before):
            self._jumps["at_endings"] += self._jumps["at_latest_ending"]
            self._jumps["after_endings"] += _distance(tick.before, tick.after, tick.ended_before)
        if len(tick.ended):
            self._jumps["at_latest_ending"] = _distance(tick.before, tick.after, tick.ended)

    def _report_pay(self) -> None:
        after = self._jumps["after_endings"]
        resets_here = after > 0 and after >= 2 * self._jumps["at_endings"]
        if self._rewards_tell and not resets_here:
            evidence = (
                "it declares no autoreset mode, and paid a reward in the step after an ending, "
                "which would be a reset in the next-step mode"
            )
            raise self_reset_error(self._env, evidence, DECLARE_THE_MODE)
        self._warn("it or a wrapper pays a reward in the step after an ending")

    def _compare_with_starts(self, tick: Tick, lanes: np.ndarray) -> None:
        if self._starts is not None:
            starts = columns.take(self._starts, lanes)
            before, after = columns.take((tick.before, tick.after), lanes)
            if is_same(before, starts) and not is_same(after, starts):
                self._add_evidence(len(lanes), "its episodes end on their first observation")
            else:
                self._starts = None

    def _check_lengths(self, lanes: np.ndarray) -> None:
        """Under a time limit, a step that is taken for a reset makes later episodes one shorter."""
        lengths, first = self._n_ticks - self._start_ticks[lanes], self._first_lengths[lanes]
        self._first_lengths[lanes] = np.where(first, first, lengths)
        if (later := first != 0).any():
            if (lengths[later] == first[later] - 1).all():
                evidence = "each episode after a lane's first is one step shorter than that"
                self._add_evidence(int(later.sum()) * (2 if lengths.min() >= 10 else 1), evidence)
            else:
                self._lengths_vary = True

    def _add_evidence(self, weight: int, evidence: str) -> None:
        self._n_suspect += weight
        if self._n_suspect >= SUSPECT_TIMES:
            self._warn(evidence)

    def _warn(self, evidence: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{name_of(self._env)} declares no autoreset mode and is taken to reset in the "
                f"next step, but {evidence}. It may reset in the same step. {DECLARE_THE_MODE}",
                stacklevel=1,
            )


def _distance(before: Columns, after: Columns, lanes: np.ndarray) -> float:
    """The sum of the absolute changes in those lanes' numbers."""
    pairs = zip(columns.leaves(before), columns.leaves(after))
    return sum(
        float(np.abs(new[lanes].astype(np.float64) - old[lanes]).sum())
        for (_, old), (_, new) in pairs
        if old.dtype.kind in "biuf"
    )
