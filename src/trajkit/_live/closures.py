"""Pointing the functions in a deep copy at the copy.

`copy.deepcopy` shares functions, so one that closes over the original goes on using it. That is
what `module.forward = torch.compile(module.forward)` is, or `self.act = lambda x: self.net(x)`.
"""

import contextlib
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_METHODS = (types.MethodType, types.BuiltinMethodType)
_HOLDERS = frozenset({types.FunctionType, functools.partial, tuple, *_METHODS})


def rebind_functions(memo: dict[int, object]) -> None:
    """Given `deepcopy`'s memo, change the functions that its copies hold to use those copies.

    What a function closes over, but was not copied, stays shared. So do its globals.
    """
    rebinder = _Rebinder(memo)
    for key, copied in list(memo.items()):
        if key == id(memo) or key == id(copied):  # the originals, and what is shared on purpose
            continue
        if isinstance(copied, functools.partial):
            parts = rebinder.rebound((copied.func, copied.args))
            copied.__setstate__((*parts, copied.keywords, vars(copied)))  # type: ignore[attr-defined]
        if isinstance(copied, list):
            rebinder.change(copied, enumerate(copied))
        elif isinstance(copied, dict):
            rebinder.change(copied, dict.items(copied))
        if type(copied).__dictoffset__ and not isinstance(copied, type):
            rebinder.change(
                attributes := object.__getattribute__(copied, "__dict__"), attributes.items()
            )


class _Rebinder:
    def __init__(self, memo: dict[int, object]) -> None:
        self._copies = {key: copied for key, copied in memo.items() if key != id(copied)}
        self._originals: list[object] = []  # held, so that no other object takes one's id

    def change(self, container: Any, items: Iterable[tuple[object, object]]) -> None:
        for key, value in [item for item in items if type(item[1]) in _HOLDERS]:
            if (new := self.rebound(value)) is not value:
                container[key] = new

    def rebound(self, value: Any) -> Any:
        """`value`'s counterpart in the copy, which is itself if it uses nothing that was copied."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if not self._uses_original(value, set()):
            return value
        if isinstance(value, tuple):
            return tuple(map(self.rebound, value))
        if isinstance(value, functools.partial):
            keywords = self._entries(value.keywords)
            return functools.partial(
                self.rebound(value.func), *self.rebound(value.args), **keywords
            )
        if isinstance(value, types.MethodType):
            return types.MethodType(self.rebound(value.__func__), self.rebound(value.__self__))
        if isinstance(value, types.BuiltinMethodType):
            return getattr(self.rebound(value.__self__), value.__name__)
        return self._function(value)

    def _function(self, old: types.FunctionType) -> types.FunctionType:
        # Functions can refer to one another, so each is noted before its cells are filled.
        cells, unfilled = [], []
        for cell in old.__closure__ or ():
            if id(cell) not in self._copies and self._uses_original(cell, set()):
                unfilled.append((self._note(cell, types.CellType()), cell.cell_contents))
            cells.append(self._copies.get(id(cell), cell))
        new = types.FunctionType(old.__code__, old.__globals__, closure=tuple(cells))  # type: ignore[arg-type]
        self._note(old, new)
        for cell, contents in unfilled:
            cell.cell_contents = self.rebound(contents)
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(new, name, getattr(old, name))
        new.__defaults__ = self.rebound(old.__defaults__)
        new.__kwdefaults__ = self._entries(old.__kwdefaults__ or {})
        vars(new).update(self._entries(vars(old)))
        return new

    def _entries(self, entries: dict[str, object]) -> dict[str, object]:
        return {name: self.rebound(value) for name, value in entries.items()}

    def _note(self, original: object, copied: T) -> T:
        self._originals.append(original)
        self._copies[id(original)] = copied
        return copied

    def _uses_original(self, value: object, seen: set[int]) -> bool:
        if id(value) in self._copies:
            return True
        if id(value) in seen:
            return False
        seen.add(id(value))
        return any(self._uses_original(part, seen) for part in _parts(value))


def _parts(value: Any) -> Iterator[object]:
    """What a function, or something between it and its object, refers to."""
    kind = type(value)
    if kind is tuple:
        yield from value
    elif kind is types.CellType:
        with contextlib.suppress(ValueError):  # not assigned yet
            yield value.cell_contents
    elif kind is types.FunctionType:
        yield from value.__closure__ or ()
        yield from value.__defaults__ or ()
        yield from (value.__kwdefaults__ or {}).values()
    elif kind is functools.partial:
        yield from (value.func, *value.args, *value.keywords.values())
    elif kind in _METHODS:
        yield from (value.__self__, getattr(value, "__func__", None))
