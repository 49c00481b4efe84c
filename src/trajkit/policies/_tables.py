"""Containers of mere data, such as a Q-table, which are compared and sent whole, as a pickle."""

import collections
import enum
import io
import operator
import pickle
import sys
import types
from typing import Any, TypeAlias

import numpy as np

from trajkit._live.kinds.origins import origin
from trajkit._state import cached
from trajkit.policies._parts import Kind, is_immutable, is_key, kind_of_class

Table: TypeAlias = tuple[bytes, list[object]]
"""A pickle, and what it only refers to: classes, functions and immutable arrays."""

_VALUES = (np.generic, np.dtype, enum.Enum, complex, range, slice)
_LIBRARIES = ("builtins", "collections", "copyreg", "numpy", "torch")
_CONTAINERS = (collections.deque, collections.OrderedDict, collections.Counter)


def packed(value: object, *, by_value: bool = False) -> Table | None:
    """None if it holds more than data. With `by_value`, equal data gives equal bytes."""
    pickler = _Pickler(file := io.BytesIO(), 5)
    pickler.outside, pickler.factories, pickler.fast = [], set(), by_value
    try:
        pickler.dump(dict(value) if type(value) is collections.defaultdict else value)
    except Exception:
        return None
    return file.getvalue(), pickler.outside


def unpacked(table: Table) -> Any:
    """A new copy."""
    unpickler = _Unpickler(io.BytesIO(table[0]))
    unpickler.outside = table[1]
    return unpickler.load()


class _Pickler(pickle.Pickler):
    outside: list[object]
    factories: set[int]

    def reducer_override(self, value: Any) -> Any:
        """Python asks this of all but the built-in scalars and containers."""
        if (cls := type(value)) is np.ndarray or _is_data(cls) or value is operator.index:
            return NotImplemented
        if cls is collections.defaultdict:
            if not getattr(value.default_factory, "__closure__", None):
                self.factories.add(id(value.default_factory))
            return NotImplemented
        if is_key(value):  # each worker may need another
            raise pickle.PicklingError
        if is_immutable(value):
            name: object = id(value)
        elif id(value) in self.factories or _is_mere_name(value):
            name = value.__qualname__
        elif origin(cls) == ("torch", "Tensor"):  # it raises if it has a gradient or a device
            return sys.modules["torch"].from_numpy, (value.numpy(),)
        else:
            raise pickle.PicklingError
        self.outside.append(value)
        return operator.index, (len(self.outside) - 1, name)  # a stand-in for a look-up


class _Unpickler(pickle.Unpickler):
    outside: list[object]

    def find_class(self, module: str, name: str) -> object:
        outside = self.outside
        return lambda index, _: outside[index]


@cached
def _is_data(cls: type) -> bool:
    """Whether it is a value or a container of a library's, or a record with no methods."""
    if issubclass(cls, _VALUES) or cls in _CONTAINERS:
        return True
    if not issubclass(cls, tuple) and kind_of_class(cls) is not Kind.OBJECT:
        return False
    return not any(
        name == "__call__" or (isinstance(each, types.FunctionType | property) and name[0] != "_")
        for base in cls.__mro__
        for name, each in vars(base).items()
    )


def _is_mere_name(code: object) -> bool:
    """Whether it is a class of data, or code that pickling a library's data calls for."""
    if isinstance(code, type) and _is_data(code):
        return True
    is_code = isinstance(code, type | types.FunctionType | types.BuiltinFunctionType)
    return is_code and str(code.__module__).partition(".")[0] in _LIBRARIES
