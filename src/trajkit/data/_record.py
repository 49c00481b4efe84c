"""What the three immutable data classes share."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn, TypeVar

from trajkit.data import _columns as columns
from trajkit.data._spec import EnvSpec

R = TypeVar("R", bound="Record")


class Record:
    """An `env_spec` and named fields that cannot be set, with read-only arrays."""

    _FIELDS: ClassVar[tuple[str, ...]]
    env_spec: EnvSpec

    @classmethod
    def _trusted(cls: type[R], env_spec: EnvSpec, **fields: object) -> R:
        """Build from all of `_FIELDS`, known to be valid and never to be written again."""
        self = object.__new__(cls)
        freeze = columns.freeze
        attributes = self.__dict__
        attributes["env_spec"] = env_spec
        for name, value in fields.items():
            attributes[name] = freeze(value)
        return self

    def _split(self: R, count: int, bounds: Mapping[str, Sequence[slice]]) -> list[R]:
        """`count` records of views: the slices in `bounds`, and one row of the other fields."""
        # These objects form no cycles, yet the collections that they set off take 40% of the time.
        collecting = gc.isenabled()
        gc.disable()
        try:
            records = [object.__new__(type(self)) for _ in range(count)]
            attributes = [record.__dict__ for record in records]
            for attribute in attributes:
                attribute["env_spec"] = self.env_spec
            for name, value in self._fields().items():
                views = columns.slices(columns.freeze(value), bounds.get(name, count))
                for attribute, view in zip(attributes, views):
                    attribute[name] = view
            return records
        finally:
            if collecting:
                gc.enable()

    def _adopt(self, env_spec: EnvSpec, fields: Mapping[str, object]) -> None:
        """Take the caller's checked objects themselves, and mark their arrays read-only."""
        for value in fields.values():
            columns.freeze(value)
        self.__dict__.update(fields, env_spec=env_spec)

    def _fields(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self._FIELDS}

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable: cannot set {name!r}")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable: cannot delete {name!r}")

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (type(self), self.env_spec, self._fields())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Record) or other._FIELDS != self._FIELDS:
            return NotImplemented
        return self.env_spec == other.env_spec and columns.equal(
            self._compared(), other._compared()
        )

    def _compared(self) -> dict[str, object]:
        """The fields that `==` looks at."""
        return self._fields()


def _restore(cls: type[R], env_spec: EnvSpec, fields: Mapping[str, object]) -> R:
    """Unpickle. Stored pickles name this function, so it keeps its name and place."""
    return cls._trusted(env_spec, **fields)


def check_batches(cls: type, batches: Sequence[object]) -> None:
    """Check the arguments of `concatenate`."""
    if not batches:
        raise ValueError(f"Give at least one {cls.__name__} to concatenate")
    for kind in set(map(type, batches)):
        if not issubclass(kind, cls):
            hint = ": write concatenate(*batches)" if kind in (list, tuple) else ""
            raise TypeError(
                f"Expected each to be a {cls.__name__}, but got a {kind.__name__}{hint}"
            )
