"""Deterministic evaluation, through the user's own wrappers.

A policy reports the action to evaluate as its info's `mode`, or else `mean`. A wrapper that changes
actions must see that one, and then its own result is the action to evaluate.
"""

import contextvars
from typing import Any, NamedTuple

from trajkit._state import is_ours
from trajkit.data._shared import Columns, InfoColumns, columns


class Evaluation(NamedTuple):
    """One tick of it.

    Attributes:
        has_own_layers: Whether any layer of the policy is the user's.
        executed: The modes and means that have already been given as actions.
    """

    has_own_layers: bool
    executed: list[object]


EVALUATION = contextvars.ContextVar[Evaluation | None]("evaluation", default=None)


def mode_in(infos: Any, default: Any = None) -> Any:
    """The action to evaluate."""
    return infos.get("mode", infos.get("mean", default))


def for_outer_layer(actions: object, infos: object) -> tuple[Any, Any]:
    """What one of trajkit's policies returns: in an evaluation, the action to evaluate."""
    evaluation = EVALUATION.get()
    if evaluation is None or not evaluation.has_own_layers or (mode := mode_in(infos)) is None:
        return actions, infos
    evaluation.executed.append(mode)
    return columns.clone(mode), infos


def passed_on(
    policy: object, given: object, actions: Columns, infos: InfoColumns
) -> tuple[Columns, InfoColumns]:
    """A policy's copied results. If the infos `given` have an executed mode, the actions stand."""
    evaluation = EVALUATION.get()
    if evaluation and given and any(mode_in(given) is each for each in evaluation.executed):
        if not is_ours(type(policy)):
            infos = {**infos, "mode": columns.clone(actions)}
        evaluation.executed.append(mode_in(infos))
    return actions, infos
