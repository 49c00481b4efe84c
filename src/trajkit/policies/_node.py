"""One object in the picture of a policy."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from trajkit._live.kinds.origins import origin
from trajkit._state import cached, is_ours
from trajkit.policies._assignments import Claim
from trajkit.policies._changes import Path
from trajkit.policies._parts import Kind, Parts
from trajkit.policies._tables import Table


@dataclasses.dataclass(slots=True, eq=False)
class Node:
    """An object in a policy that is not plain.

    Attributes:
        value: The object itself, which may have changed since.
        cls: Its class.
        kind: How it is looked at.
        parent: The first holder that it was found in, or None.
        path: Leads to it through that holder.
        parts: What it held.
        form: As `form_of` gave.
        content: An array's or a table's bytes, or a digest of what only its pickle shows.
        table: A table, as it was.
        is_held_twice: Whether it was found in more places than one.
        claims: On its floats.
        hidden: The attributes that a policy's own way of pickling leaves out or converts.
        parameters: As `pickled_parameters` gave, for a policy with that method of its own.
    """

    value: Any
    cls: type
    kind: Kind
    parent: "Node | None"
    path: Path
    parts: Parts
    form: Any
    content: bytes | None = None
    table: Table | None = None
    is_held_twice: bool = False
    claims: list[Claim] | None = None
    hidden: Parts = dataclasses.field(default_factory=dict)
    parameters: object = None

    @property
    def name(self) -> str:
        return ".".join(["policy", *(str(key).lstrip(".") for key in self.path)])

    @property
    def shows_assignments(self) -> bool:
        """Whether a part that is another object than before has been assigned by the user."""
        return (self.kind is Kind.DICT or self.kind is Kind.OBJECT) and _is_the_users(self.cls)

    def holders(self) -> Iterator["Node"]:
        """Its parent, and so on up to the policy."""
        node = self.parent
        while node is not None:
            yield node
            node = node.parent


@cached
def _is_the_users(cls: type) -> bool:
    return origin(cls)[0] != "torch" and not is_ours(cls)
