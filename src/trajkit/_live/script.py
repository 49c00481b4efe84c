"""The script that loads a checkpoint, whose code takes the place of the code that was saved.

A class or function is found by its name. A lambda or a nested function is found by its code or, if
that was edited, by its place in the script's outline. Another process has no script, so it is lent
the parts that a pickle mentions.
"""

import argparse
import ast
import collections
import contextlib
import contextvars
import dataclasses
import enum
import hashlib
import pathlib
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias, TypeGuard

import numpy as np

Outline: TypeAlias = tuple[set[str], dict[str, list[set[str]]]]
"""The names that a script uses; and for each signature, the keys of its functions in order, each
with those of its earlier versions."""

SCRIPT_NAMES = "__main__", "__mp_main__"  # the second, in a process that multiprocessing spawned
_SCALARS = (type(None), int, float, complex, str, bytes, np.generic, pathlib.PurePath, enum.Enum)
_CONTAINERS = (dict, list, tuple, collections.deque)
_MOST_VALUES = 1000  # in a setting
_SAME_SCRIPT = 0.75  # the share of its names that an edited script still uses
_MENTION = re.compile(rb"__main__:([^;\0]+);")

resuming: contextvars.ContextVar["Script | None"] = contextvars.ContextVar("resuming", default=None)
_earlier_keys: dict[str, set[str]] = {}
_is_worker = False


def mark_as_worker() -> None:
    """Say that this process has only copies of the program's generators, as all others like it."""
    global _is_worker
    _is_worker = True


def is_worker() -> bool:
    """Whether this process has its own copies of a script's code, and of what that uses."""
    return _is_worker


class Script(NamedTuple):
    """What a checkpoint is loaded into. Names are in the form that `mention` gives.

    Attributes:
        namespace: The script's globals.
        codes: By the key of a saved function, the code that it is to run.
        settings: The fingerprint of each global and class variable that is a setting, at loading.
        is_lent: Whether the script is another process's, and this a copy of some of it.
    """

    namespace: dict[str, object]
    codes: Mapping[str, types.CodeType] = {}
    settings: Mapping[str, str] = {}
    is_lent: bool = False

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        token = resuming.set(self)
        try:
            yield
        finally:
            resuming.reset(token)

    def find(self, name: str | None) -> object:
        """The class or function of this qualified name, or None."""
        first, *rest = plain_name(name or "").split(".")
        found = self.namespace.get(first)
        for part in rest:
            found = vars(found).get(part) if isinstance(found, type) else None
        return found.__func__ if isinstance(found, classmethod | staticmethod) else found

    def unchanged_settings(self) -> dict[str, str]:
        """A setting that the script has changed since loading is a variable of the run."""
        return dict(self.settings.items() & _settings_in(self.namespace).items())


def own_script() -> Script:
    return Script(vars(sys.modules["__main__"]))


def loading_script(saved: Outline | None, pickled: bytes | memoryview) -> Script:
    """This process's script, matched with the outline of the one that saved `pickled`."""
    namespace, (names, places) = own_script().namespace, _code_in_script()
    codes = {key_of(code): code for own in places.values() for code in own}
    if saved and len(saved[0] & names) >= _SAME_SCRIPT * len(saved[0]):
        matched: dict[str, set[str]] = {}
        lost: list[tuple[str, set[str]]] = []
        for signature, versions in saved[1].items():
            own = places.get(signature, [])
            matched |= {key: keys for keys in versions for key in keys & codes.keys()}
            gone = [keys for keys in versions if keys.isdisjoint(codes)]
            if len(own) == len(versions):
                matched.update(zip([key for key in map(key_of, own) if key not in matched], gone))
            else:
                lost += [(ast.literal_eval(signature)[0], keys) for keys in gone]
        for name, keys in lost:
            new = [code for key, code in codes.items() if key not in matched]
            lines = [code.co_firstlineno for code in new if _name_of(code) == name]
            if "<" in name and lines and keys & mentions_in(pickled):
                raise ValueError(
                    f"The checkpoint holds a {name} that the script no longer has. It may have "
                    f"become that on line {' or '.join(map(str, lines))}, but an edit is followed "
                    "only if it keeps the arguments and enclosing variables, and adds or removes "
                    "no function like it. To run the saved code, put its old text back beside them."
                )
        for key, keys in matched.items():
            _earlier_keys.setdefault(key, set()).update(keys)
    earlier = {old: code for key, code in codes.items() for old in _earlier_keys.get(key, ())}
    return Script(namespace, earlier | codes, _settings_in(namespace))


def outline() -> Outline:
    """That of this process's script."""
    names, places = _code_in_script()
    return names, {
        signature: [{key, *_earlier_keys.get(key, ())} for key in map(key_of, codes)]
        for signature, codes in places.items()
    }


def mention(name: str) -> str:
    """A name in the script, in a form that can be found in a pickle without loading it."""
    return f"__main__:{name};"


def plain_name(mentioned: str) -> str:
    return mentioned.removeprefix("__main__:").removesuffix(";")


def mentions_in(pickled: bytes | memoryview) -> set[str]:
    return {mention(name.decode(errors="replace")) for name in _MENTION.findall(pickled)}


def key_of(code: types.CodeType) -> str:
    """The same for the same code, on whichever line it is."""
    constants = [key_of(each) if type(each) is types.CodeType else each for each in code.co_consts]
    constants = [sorted(map(repr, each)) if type(each) is frozenset else each for each in constants]
    text = repr((_signature(code), code.co_code, code.co_names, constants))
    return mention(hashlib.sha256(text.encode()).hexdigest()[:24])


def data_in(variables: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Those of a script's globals, or of a class's variables, that are not code."""
    return {
        mention(prefix + name): value
        for name, value in list(variables.items())
        if not (name.startswith("__") or name == "_abc_impl" or hasattr(type(value), "__get__"))
        and not issubclass(type(value), type | types.ModuleType)
    }


def settings_among(data: Mapping[str, object]) -> dict[str, str]:
    """The fingerprint of each value that is a few plain numbers or strings, as a script sets."""
    settings = {}
    for name, value in data.items():
        parts = [value]
        for index, part in enumerate(parts):
            cls = type(part)
            if dataclasses.is_dataclass(cls) or cls in (argparse.Namespace, types.SimpleNamespace):
                part = getattr(part, "__dict__", part)
            elif isinstance(part, set | frozenset) and len(part) <= _MOST_VALUES:
                part = sorted(part, key=repr)
            if isinstance(part, _CONTAINERS) and len(parts) + len(part) <= _MOST_VALUES:
                parts[index] = cls.__name__, len(part)
                parts += part.items() if isinstance(part, dict) else part
            elif isinstance(part, np.ndarray) and part.size <= _MOST_VALUES:
                parts[index] = part.dtype, part.shape, part.tobytes()
            elif not isinstance(part, _SCALARS):
                break
        else:
            settings[name] = hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
    return settings


def fingerprint(value: object) -> str | None:
    """None unless it is a few plain numbers or strings."""
    return settings_among({"": value}).get("")


def variables_in(namespace: dict[str, object]) -> dict[str, object]:
    """A script's globals and class variables."""
    data = data_in(namespace)
    for cls in list(namespace.values()):
        if _is_own_class(cls):
            data |= data_in(vars(cls), f"{cls.__name__}.")
    return data


def _is_own_class(value: object) -> TypeGuard[type]:
    return isinstance(value, type) and value.__module__ in SCRIPT_NAMES


def _settings_in(namespace: dict[str, object]) -> dict[str, str]:
    return settings_among(variables_in(namespace))


def _signature(code: types.CodeType) -> str:
    """Functions that agree in this can take over one another's closures and default arguments."""
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return repr((_name_of(code), arguments, code.co_freevars))


def _name_of(code: types.CodeType) -> str:
    return getattr(code, "co_qualname", code.co_name)


def _code_in_script() -> tuple[set[str], dict[str, list[types.CodeType]]]:
    """The names that it uses, and its functions by signature.

    They come from the frames that run it, and from what a notebook's earlier cells have defined.
    """
    namespace, found = own_script().namespace, []
    for innermost in sys._current_frames().values():
        frame: types.FrameType | None = innermost
        while frame is not None:
            if frame.f_globals is namespace and frame.f_code not in found:
                found.append(frame.f_code)
            frame = frame.f_back
    defined = list(namespace.values())
    defined += [own for each in defined if _is_own_class(each) for own in vars(each).values()]
    functions = (each for each in defined if type(each) is types.FunctionType)
    found += [each.__code__ for each in functions if each.__globals__ is namespace]
    places: dict[str, list[types.CodeType]] = {}
    for code in found:
        found += [each for each in code.co_consts if type(each) is types.CodeType]
    for code in sorted(dict.fromkeys(found), key=lambda code: code.co_firstlineno):
        places.setdefault(_signature(code), []).append(code)
    return {name for code in found for name in code.co_names}, places
