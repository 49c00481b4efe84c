"""Adding an attribute to a released class, whose users may already have one of that name."""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    overridable_property = property
else:

    class overridable_property(functools.cached_property):
        """A property that gives way to an instance's own attribute. It caches nothing.

        trajkit itself must not read it, since the value may be the user's.
        """

        def __get__(self, instance: object, owner: type | None = None) -> object:
            return self if instance is None else self.func(instance)
