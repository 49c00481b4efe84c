"""TimeStep and TimeStepBatch: transitions, in no particular order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trajkit.data import _columns as columns
from trajkit.data import _validation as validation
from trajkit.data._immutable import Record, check_batches, stored
from trajkit.data._infos import concatenate_infos
from trajkit.data._nested import Columns, ColumnsLike, Info, InfoColumns, InfoMapping
from trajkit.data._spec import EnvSpec, common_spec
from trajkit.data._step_type import TERMINAL, StepType
from trajkit.data._trajectory_columns import TrajectoryColumns, rows_with_outcomes


class TimeStep(Record):
    """One transition. Immutable, and validated as a batch's rows are."""

    _FIELDS = (
        "observation",
        "action",
        "reward",
        "next_observation",
        "env_info",
        "agent_info",
        "step_type",
    )
    _NOT_STORED = _FIELDS
    # A sample's type depends on its space.
    observation: Any
    action: Any
    reward: float | np.ndarray
    next_observation: Any
    env_info: Info
    agent_info: Info
    step_type: StepType

    def __init__(
        self,
        env_spec: EnvSpec,
        observation: object,
        action: object,
        reward: float | np.number | np.ndarray,
        next_observation: object,
        env_info: Info,
        agent_info: Info,
        step_type: StepType,
    ) -> None:
        validation.check_spec(env_spec)
        for field, value, side in (
            ("observation", observation, "observation_space"),
            ("next_observation", next_observation, "observation_space"),
            ("action", action, "action_space"),
        ):
            validation.check_samples(field, value, env_spec, side, None)
        if not isinstance(reward, int | float | np.number | np.ndarray):
            raise ValueError(f"reward must be type float or an array [K], but got {reward!r}")
        validation.check_rewards(np.asarray(reward)[None], 1, "reward")
        for field, info in (("env_info", env_info), ("agent_info", agent_info)):
            if not isinstance(info, dict):
                raise ValueError(f"{field} must be type dict, but got {type(info).__name__}")
            validation.check_nesting(field, info)
        is_integer = isinstance(step_type, int | np.integer) and not isinstance(step_type, bool)
        if not is_integer or step_type not in list(StepType):
            raise ValueError(f"step_type must be dtype StepType, but got {step_type!r}")
        values = (observation, action, reward, next_observation, env_info, agent_info)
        self._adopt(env_spec, dict(zip(self._FIELDS, (*values, StepType(step_type)))))

    @property
    def first(self) -> bool:
        """Whether the step type is FIRST."""
        return self.step_type is StepType.FIRST

    @property
    def mid(self) -> bool:
        """Whether the step type is MID."""
        return self.step_type is StepType.MID

    @property
    def terminal(self) -> bool:
        """Whether the step type is TERMINAL."""
        return self.step_type is StepType.TERMINAL

    @property
    def timeout(self) -> bool:
        """Whether the step type is TIMEOUT."""
        return self.step_type is StepType.TIMEOUT

    @property
    def last(self) -> bool:
        """Whether the step type is TERMINAL or TIMEOUT."""
        return self.terminal or self.timeout

    def __repr__(self) -> str:
        return f"TimeStep({self.step_type.name}, action={self.action}, reward={self.reward})"


class TimeStepBatch(Record):
    """S transitions, in no particular order. Every column is `[S, ...]`.

    Immutable and validated. Like TrajectoryBatch, it keeps its arguments and marks them read-only.
    """

    _FIELDS = (
        "observations",
        "actions",
        "rewards",
        "next_observations",
        "env_infos",
        "agent_infos",
        "step_types",
    )
    _NOT_STORED = (*_FIELDS, "terminals")
    observations: Columns
    actions: Columns
    rewards: np.ndarray
    next_observations: Columns
    env_infos: InfoColumns
    agent_infos: InfoColumns
    step_types: np.ndarray

    def __init__(
        self,
        env_spec: EnvSpec,
        observations: ColumnsLike,
        actions: ColumnsLike,
        rewards: ArrayLike,
        next_observations: ColumnsLike,
        env_infos: InfoMapping,
        agent_infos: InfoMapping,
        step_types: ArrayLike,
    ) -> None:
        validation.check_spec(env_spec)
        rows = _most_common_length(rewards, step_types, observations, actions, next_observations)
        fields: dict[str, Columns] = {"rewards": validation.check_rewards(rewards, rows)}
        for field, value, side in (
            ("observations", observations, "observation_space"),
            ("next_observations", next_observations, "observation_space"),
            ("actions", actions, "action_space"),
        ):
            fields[field] = validation.check_samples(field, value, env_spec, side, rows)
        validation.check_same_form(
            "next_observations", fields["next_observations"], "observations", fields["observations"]
        )
        fields["env_infos"] = validation.check_infos("env_infos", env_infos, rows)
        fields["agent_infos"] = validation.check_infos("agent_infos", agent_infos, rows)
        fields["step_types"] = validation.check_step_types(step_types, rows)
        self._adopt(env_spec, fields)

    @cached_property
    def terminals(self) -> np.ndarray:
        """bool `[S]`: the TERMINAL rows."""
        return columns.freeze(self.step_types == TERMINAL)

    @classmethod
    def concatenate(cls, *batches: TimeStepBatch) -> TimeStepBatch:
        """Join batches with equal spaces. An info key that some batches lack gets a mask."""
        check_batches(TimeStepBatch, batches)
        env_spec = common_spec([batch.env_spec for batch in batches])
        sizes = [len(batch) for batch in batches]
        fields: dict[str, Columns] = {}
        for name in cls._FIELDS:
            parts = [stored(batch, name) for batch in batches]
            if name.endswith("_infos"):
                fields[name] = concatenate_infos(parts, sizes)
            else:
                fields[name] = columns.concatenate(parts, name)
        return cls._trusted(env_spec, **fields)

    def split(self) -> list[TimeStepBatch]:
        """A one-row batch for each step. They are views of this one."""
        return self._split(len(self), {})

    def to_time_step_list(self) -> list[dict[str, Any]]:
        """A dict of one-row columns for each step, keyed as the constructor's arguments are."""
        return [step._fields() for step in self.split()]

    @classmethod
    def from_time_step_list(
        cls, env_spec: EnvSpec, ts_samples: Sequence[Mapping[str, Any]]
    ) -> TimeStepBatch:
        """The inverse of `to_time_step_list`. A dict may hold more than one row."""
        if not len(ts_samples):
            raise ValueError("Give at least one dict to from_time_step_list")
        batches = []
        for index, sample in enumerate(ts_samples):
            given = {"env_infos": {}, "agent_infos": {}, **sample}
            if missing := [name for name in cls._FIELDS if name not in given]:
                raise ValueError(f"ts_samples[{index}] lacks {', '.join(missing)}")
            batches.append(cls(env_spec, *[columns.copy_arrays(given[key]) for key in cls._FIELDS]))
        return cls.concatenate(*batches)

    @classmethod
    def from_trajectory_batch(cls, batch: TrajectoryColumns) -> TimeStepBatch:
        """The steps of a TrajectoryBatch, in its order.

        A step is left out if its next observation was lost, unless it is TERMINAL.
        """
        fields = {name: stored(batch, name) for name in cls._FIELDS}
        if (usable := rows_with_outcomes(batch)) is not None:
            if not len(usable):
                raise ValueError(
                    "Every step lacks its next observation: see last_observation_known"
                )
            fields = columns.take(fields, usable)
        return cls._trusted(batch.env_spec, **fields)

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return f"TimeStepBatch({len(self)} steps, {np.count_nonzero(self.terminals)} terminal)"


def _most_common_length(*fields: Any) -> int:
    """The row count that most fields have, so that an error names the odd one."""
    lengths = []
    for field in fields:
        try:
            lengths.append(columns.n_rows(field))
        except (TypeError, ValueError):
            continue
    return max(filter(None, lengths), key=lengths.count, default=1)
