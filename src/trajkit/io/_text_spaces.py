"""Text spaces that files hold in place of custom spaces of text, such as MiniGrid's missions."""

import copy
import string
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trajkit.data import EnvSpec, TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import Columns, Space, kind_of

# Generous, so that files from one env nearly always have equal spaces, and can be joined.
_LENGTH = 1024
_CHARACTERS = frozenset(string.printable)


def with_text_spaces(
    env_spec: EnvSpec,
    batch: TrajectoryBatch | TimeStepBatch | None = None,
    *,
    like: EnvSpec | None = None,
) -> EnvSpec:
    """`env_spec` with a Text space in the place of each custom space of strings.

    Each is the one that `like` has in that place, or else one that holds all that `batch` does.
    """
    seen: list[Columns] = []
    actions: list[Columns] = []
    if batch is not None:
        is_flat = isinstance(batch, TimeStepBatch)
        later = getattr(batch, "next_observations" if is_flat else "last_observations")
        seen, actions = [batch.observations, later], [batch.actions]
    return EnvSpec(
        _replace(env_spec.observation_space, seen, like and like.observation_space),
        _replace(env_spec.action_space, actions, like and like.action_space),
        env_spec.max_episode_length,
    )


def _replace(space: Any, samples: Sequence[Any], model: Any) -> Space:
    kind = kind_of(space)
    if kind == "other" and _is_custom_text(space):
        return model if _is_text(model) else _text_space(samples)
    if kind not in ("dict", "tuple"):
        return space
    parts, models = _parts(space), _parts(model)
    nested = [own for own in samples if not isinstance(own, np.ndarray)]  # not in the flat form
    replaced = OrderedDict(
        (key, _replace(part, [own[key] for own in nested], models.get(key)))
        for key, part in parts.items()
    )
    if all(replaced[key] is part for key, part in parts.items()):
        return space
    space = copy.copy(space)
    space.spaces = replaced if kind == "dict" else tuple(replaced.values())
    return space


def _parts(space: object) -> Mapping[object, Space]:
    parts = getattr(space, "spaces", ())
    return parts if isinstance(parts, Mapping) else dict(enumerate(parts))


def _is_text(space: object) -> bool:
    return type(space).__name__ == "Text" and type(space).__module__.startswith("gymnasium.")


def _is_custom_text(space: Space) -> bool:
    if _is_text(space) or getattr(space, "shape", None) is not None:
        return False
    if (dtype := getattr(space, "dtype", None)) is not None and np.dtype(dtype) != object:
        return np.dtype(dtype).kind == "U"
    try:
        return isinstance(copy.deepcopy(space).sample(), str)  # leaves its generator alone
    except (NotImplementedError, AttributeError, TypeError):
        return False


def _text_space(samples: Sequence[np.ndarray]) -> Space:
    from gymnasium.spaces import Text

    texts = {text for column in samples for text in column.flat if isinstance(text, str)}
    characters = "".join(sorted(_CHARACTERS.union(*texts)))
    return Text(max([_LENGTH, *map(len, texts)]), min_length=0, charset=characters)
