"""The agent update that a Collector sends: what has changed on a policy."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from trajkit._live import deep_copy
from trajkit._state import Stateful
from trajkit.policies._parts import SCALARS, Kind, kind_of

Path: TypeAlias = tuple[Hashable, ...]
"""The keys that lead from a policy to one of its parts."""

Action: TypeAlias = Literal["set", "fill", "take", "delete", "forget", "parameters"]
"""What an edit does with its value.

- set: it becomes the part.
- fill: it is an array or a packed table, and is written into the one that is there.
- take: it is a copy of the holder, whose part of that name becomes the part.
- delete: nothing. The part is removed.
- forget: it names the policy's functions whose `lru_cache` is to be cleared.
- parameters: it goes to the holder's `set_param_values`.
"""

Edit: TypeAlias = tuple[Path, Hashable, Action, object, object]
"""The path of a holder, the key of its part, an action, a value, and the mark of the old part.

A worker in mid-episode keeps a part that no longer has that mark, which is as `mark_of` gives it,
or is a pair: the shapes of its arrays before and after. With None, it keeps none.
"""

_FLAT = SCALARS | {np.ndarray}


class Changes(Stateful):
    """It is never changed, so it needs no snapshot. Each worker copies what it takes from it.

    Args:
        edits: For a worker that has the policy as it was. None replaces that with `policy`.
        parameters: Edits to make after those, by their paths in the policy as it is now.
        policy: The whole policy as it is now, for a worker that has none; or None.
        links: Parts of `policy` that workers already have, each with its path there.
        shared: Objects that workers use themselves, and do not copy.
        originals: For each edit, the ids of the user's own holder and part, in this process.
    """

    _KIND = "policy changes"
    _STORED = ("edits", "parameters", "policy", "links", "shared")
    _NOT_STORED = ("originals",)
    originals: Sequence[Collection[int]] = ()

    def __init__(
        self,
        edits: Sequence[Edit] | None,
        parameters: Sequence[Edit] = (),
        policy: object = None,
        links: Sequence[tuple[object, Path]] = (),
        shared: Sequence[object] = (),
        originals: Sequence[Collection[int]] = (),
    ) -> None:
        self.edits, self.parameters, self.policy = edits, parameters, policy
        self.links, self.shared, self.originals = links, shared, originals

    def followed_by(self, edits: Sequence[Edit]) -> "Changes":
        """With more edits, whose values nothing else holds."""
        if self.edits is None:
            return self
        originals = self.originals and [*self.originals, *[(0, 0)] * len(edits)]
        rest = self.parameters, self.policy, self.links, self.shared, originals
        return Changes([*self.edits, *edits], *rest)

    @property
    def places(self) -> frozenset[object]:
        """A later update with the same makes this one needless.

        None does where it sets an object with parts, through which later edits may lead.
        """
        edits = *(self.edits or ()), *self.parameters
        return frozenset(object() if _sets_parts(edit) else edit[:3] for edit in edits)

    @property
    def are_numbers(self) -> bool:
        """Whether the edits are all of floats, arrays and tables, on which no ability depends."""
        edits = self.edits or ()
        return all(edit[2] == "fill" or type(edit[3]) in (float, np.ndarray) for edit in edits)


def _sets_parts(edit: Edit) -> bool:
    _, _, action, value, _ = edit
    return action in ("set", "take") and kind_of(value) not in (Kind.PLAIN, Kind.ARRAY, Kind.FIXED)


def copy_of(value: Any) -> object:
    """As `deep_copy`, but quick for an array, and for a flat container of arrays and numbers."""
    if (cls := type(value)) in SCALARS:
        return value
    if cls is np.ndarray and not value.dtype.hasobject:
        return value.copy("K")
    if cls is dict and _FLAT.issuperset(map(type, value.values())):
        return {key: copy_of(each) for key, each in value.items()}
    if (cls is list or cls is tuple) and _FLAT.issuperset(map(type, value)):
        return cls(map(copy_of, value))
    return deep_copy(value)
