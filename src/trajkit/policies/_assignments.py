"""Seeing that the user has assigned a value which equals the old one.

Acting may have changed the workers' copies since, so `policy.eps = 1.0` must reach them even where
the user's copy is still 1.0. An assignment shows as another object. But a float in a loop is the
same constant each time, so it is swapped for an equal float that nothing else has. Python has only
one object for each small int, bool and None. To see those would take a hook in the user's class.
"""

import weakref
from collections.abc import Hashable
from typing import Any


class Claim:
    """While it lives, other Collectors of the policy leave its float in place."""

    def __init__(self, value: float) -> None:
        self.value = value


_claims = weakref.WeakValueDictionary[tuple[int, Hashable], Claim]()


def entries_of(holder: object) -> dict[Any, object]:
    """A dict itself, or an object's attributes."""
    return holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})


def claim_floats(holder: object) -> list[Claim]:
    """Give each of its floats an object of its own, unless it has one."""
    entries, claims = entries_of(holder), []
    for key, value in list(entries.items()) if type(entries) is dict else ():
        if type(value) is float:
            claim = _claims.get((id(entries), key))
            if claim is None or claim.value is not value:
                claim = _claims[id(entries), key] = Claim(own := value * 1.0)
                if entries[key] is value:  # no other thread can run between these two lines
                    entries[key] = own
            claims.append(claim)
    return claims
