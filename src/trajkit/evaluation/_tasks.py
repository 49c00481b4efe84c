"""Joining the episodes of tasks whose Boxes have different bounds."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from trajkit._engine.samples import join
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import common_spec, kind_of, same_spaces
from trajkit.spaces import to_akro, to_gymnasium


def join_tasks(batches: Sequence[TrajectoryBatch]) -> TrajectoryBatch:
    """The batches end to end, under `widest_spec`."""
    spec = widest_spec([batch.env_spec for batch in batches])
    return join(
        [
            batch
            if batch.env_spec is spec
            else TrajectoryBatch._trusted(spec, **batch._stored_fields())
            for batch in batches
        ]
    )


def widest_spec(specs: Sequence[EnvSpec]) -> EnvSpec:
    """A spec whose Boxes hold those of all `specs`. Any other difference in spaces is an error."""
    first, *others = distinct = list({id(spec): spec for spec in specs}.values())
    if all(same_spaces(first, spec) for spec in others):
        return common_spec(distinct)
    widest = first
    for spec in others:
        pair = _widened(widest, spec), _widened(spec, widest)
        if not same_spaces(*pair):
            raise ValueError(
                "The envs' spaces may differ only in the bounds of their Boxes, but got "
                f"{first} and {spec}. Evaluate them one at a time."
            )
        widest = common_spec(list(pair))
    return widest


def _widened(spec: EnvSpec, other: EnvSpec) -> EnvSpec:
    observation_space, action_space = (
        to_akro(_widen(to_gymnasium(getattr(spec, name)), getattr(other, name)))
        for name in ("observation_space", "action_space")
    )
    return EnvSpec(observation_space, action_space, spec.max_episode_length)


def _widen(space: Any, other: Any) -> Any:
    """`space`, with each Box stretched over its counterpart in `other`, where it has one."""
    kind, spaces = kind_of(space), gymnasium.spaces
    if kind != kind_of(other):
        return space
    if kind == "dict" and space.spaces.keys() == other.spaces.keys():
        return spaces.Dict([(key, _widen(own, other.spaces[key])) for key, own in space.items()])
    if kind == "tuple" and len(space.spaces) == len(other.spaces):
        return spaces.Tuple(map(_widen, space.spaces, other.spaces))
    if kind == "box" and (space.shape, space.dtype) == (other.shape, other.dtype):
        low, high = np.minimum(space.low, other.low), np.maximum(space.high, other.high)
        return spaces.Box(low, high, space.shape, space.dtype)
    return space
