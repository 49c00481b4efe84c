"""What the three immutable data classes share."""

import gc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Protocol, TypeVar

from numpy import ndarray

from trajkit._state import State, Stateful
from trajkit.data import _columns as columns
from trajkit.data._columns import FrozenDict
from trajkit.data._nested import Columns
from trajkit.data._spec import EnvSpec

R = TypeVar("R", bound="Record")

_ALWAYS_ON_HOST = ("provenance", "episode_totals")


class Record(Stateful):
    """An `env_spec` and named fields that cannot be set, with read-only arrays.

    A field that holds tensors is kept in `_on_device`. It becomes an attribute, as arrays, when it
    is first read.
    """

    _FIELDS: ClassVar[tuple[str, ...]]
    _OPTIONAL_FIELDS: ClassVar[tuple[str, ...]] = ()  # kept only where they were given
    _NOT_STORED: ClassVar[tuple[str, ...]] = ("env_spec", "_on_device")
    _on_device: Mapping[str, Columns] = columns.EMPTY
    env_spec: EnvSpec

    @classmethod
    def _trusted(cls: type[R], env_spec: EnvSpec, **fields: object) -> R:
        """Build from all of `_FIELDS`, known to be valid and never to be written again."""
        self = object.__new__(cls)
        attributes = self.__dict__
        attributes.update(fields)
        attributes["env_spec"] = env_spec
        # Plain arrays, and flat dicts of them, are frozen here, since calls would double the time.
        for name, value in fields.items():
            if type(value) is ndarray and not value.dtype.hasobject:
                value.setflags(False)  # type: ignore[call-arg]
                continue
            if type(value) is dict:
                for leaf in value.values():
                    if type(leaf) is not ndarray or leaf.dtype.hasobject:
                        break
                    leaf.setflags(False)  # type: ignore[call-arg]
                else:
                    attributes[name] = FrozenDict(value) if value else columns.EMPTY
                    continue
            if name not in _ALWAYS_ON_HOST and columns.has_tensors(value):
                attributes.setdefault("_on_device", {})[name] = columns.freeze(attributes.pop(name))
            else:
                attributes[name] = columns.freeze(value)
        return self

    @classmethod
    def _of_frozen(cls: type[R], attributes: dict[str, object]) -> R:
        """As `_trusted`, from `env_spec` and fields that are on the host and read-only already."""
        self = object.__new__(cls)
        object.__setattr__(self, "__dict__", attributes)
        return self

    def _split(self: R, count: int, bounds: Mapping[str, Sequence[slice]]) -> list[R]:
        """`count` records of views: the slices in `bounds`, and one row of the other fields."""
        # These objects form no cycles, yet garbage collection would take 40% of the time.
        collecting = gc.isenabled()
        gc.disable()
        try:
            records = [object.__new__(type(self)) for _ in range(count)]
            attributes = [record.__dict__ for record in records]
            for attribute in attributes:
                attribute["env_spec"] = self.env_spec
            on_device = []
            if self._on_device:
                on_device = [attribute.setdefault("_on_device", {}) for attribute in attributes]
            for name, value in self._stored_fields().items():
                views = columns.slices(columns.freeze(value), bounds.get(name, count))
                for holder, view in zip(
                    on_device if name in self._on_device else attributes, views
                ):
                    holder[name] = view
            return records
        finally:
            if collecting:
                gc.enable()

    def _adopt(self, env_spec: EnvSpec, fields: Mapping[str, object]) -> None:
        """Keep the caller's checked objects, but no view of writable memory, and mark the arrays.

        The fields that `replace` names in `_inherited` are another record's, and so are safe.
        """
        inherited = self.__dict__.pop("_inherited", ())
        for name, value in fields.items():
            own = value if name in inherited else columns.without_views(value)
            frozen = columns.freeze(own)
            self.__dict__[name] = value if own is value else frozen
        self.__dict__["env_spec"] = env_spec

    def _fields(self) -> dict[str, Any]:
        """The fields as arrays, fetched if need be."""
        fields = self._stored_fields()
        for name in self._on_device:
            fields[name] = getattr(self, name)
        return fields

    def _stored_fields(self) -> dict[str, Any]:
        """The fields where they are kept, with no fetch."""
        held = {**self.__dict__, **self._on_device} if self._on_device else self.__dict__
        fields = {name: held[name] for name in self._FIELDS}
        for name in self._OPTIONAL_FIELDS:
            if name in held:
                fields[name] = held[name]
        return fields

    def _stored(self, name: str) -> object:
        return self._on_device[name] if name in self._on_device else getattr(self, name)

    def _fetch(self, name: str) -> Columns:
        if name not in self._on_device:
            message = f"{type(self).__name__!r} object has no attribute {name!r}"
            raise AttributeError(message, name=name, obj=self)
        fetched = columns.freeze(columns.fetch(self._on_device[name]))
        return self.__dict__.setdefault(name, fetched)

    if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name
        __getattr__ = _fetch

    def __dir__(self) -> list[str]:
        return list({*super().__dir__(), *self._on_device})

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable: cannot set {name!r}")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable: cannot delete {name!r}")

    def _to_state(self) -> State:
        state = self._fields()
        for name, value in state.items():
            if type(value) is FrozenDict:
                state[name] = value.copy()  # an ordinary dict pickles much faster
        state["env_spec"] = self.env_spec
        return state

    def _from_state(self, state: State) -> None:
        self.__dict__.update(self._trusted(**state).__dict__)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Record) or other._FIELDS != self._FIELDS:
            return NotImplemented
        return self.env_spec == other.env_spec and columns.equal(
            self._compared(), other._compared()
        )

    def _compared(self) -> dict[str, object]:
        """The fields that `==` looks at."""
        return self._fields()


class HasStored(Protocol):
    """A batch or a padded batch."""

    def _stored(self, name: str) -> object: ...


def stored(batch: HasStored, name: str) -> Any:
    """A batch's attribute with no fetch: it may hold tensors, which must not be written to."""
    return batch._stored(name)


def check_batches(cls: type, batches: Sequence[object], name: str = "batches") -> None:
    """Check the arguments of `cls.concatenate(*name)`."""
    if not batches:
        raise ValueError(f"Give at least one {cls.__name__} to concatenate")
    for kind in set(map(type, batches)):
        if not issubclass(kind, cls):
            hint = f": write concatenate(*{name})" if kind in (list, tuple) else ""
            raise TypeError(
                f"Expected each to be a {cls.__name__}, but got a {kind.__name__}{hint}"
            )
