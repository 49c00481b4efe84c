"""Pickling a script's classes and functions, which cloudpickle sends by value.

Loading such a copy must leave the loading process's own classes alone, which cloudpickle would
write over. And in a checkpoint, the copy gives way to the loading script's definition.
"""

import functools
import pickle
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from trajkit._live.kinds.generators import is_private_generator
from trajkit._live.reducing import PicklerView, Purpose, Reduction
from trajkit._live.script import (
    SCRIPT_NAMES,
    Script,
    data_in,
    fingerprint,
    is_worker,
    key_of,
    mention,
    own_script,
    plain_name,
    resuming,
    settings_among,
)

Definition: TypeAlias = type | types.FunctionType
_State: TypeAlias = tuple[dict[str, Any], dict[str, Any]]  # cloudpickle's: attributes, and slots
_Variables: TypeAlias = Mapping[str, str | None]  # each one's fingerprint, if the script set it

# For each class that went by value: True if this process had it first, False if it is a copy.
_is_original: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()
# What a worker's process knows of the script: its copies' names, and the settings as they came.
_names: weakref.WeakKeyDictionary[Definition, str | None] = weakref.WeakKeyDictionary()
_received: dict[str, str | None] = {}
_generators: dict[tuple[str, type], object] = {}  # by name and class
_overwritten: dict[type, dict[str, object]] = {}  # what a class had before it last came again
_kept: set[int] = set()  # the ids of those that came again
_just_held: "list[tuple[_SomeSaved, str]]" = []


def name_in_script(definition: Definition) -> str | None:
    name = mention(definition.__qualname__)
    if definition.__module__ in SCRIPT_NAMES and own_script().find(name) is definition:
        return name
    return _names.get(definition)


def reduce_class(cls: type, context: PicklerView) -> Reduction:
    reduced = context.by_value(cls)
    if reduced is NotImplemented or len(reduced) < 6:
        return reduced
    if context.purpose is Purpose.DIGEST:
        reduced[2][0].pop("__slotnames__", None)  # Python adds it when it first copies an instance
        return reduced
    _is_original.setdefault(cls, True)
    make, arguments, state, *_, set_state = reduced
    # A message may have a copy of an earlier process's class, from a worker that was resumed.
    is_sent = context.purpose not in (Purpose.PLAIN, Purpose.CHECK)
    make = functools.partial(restore_script_class, make, name=name_in_script(cls), is_sent=is_sent)
    variables = _variables(data_in(state[0], f"{cls.__name__}."), _is_original[cls])
    set_state = functools.partial(restore_class_state, set_state, variables=variables)
    return make, arguments, state, None, None, set_state


def reduce_function(function: types.FunctionType, context: PicklerView) -> Reduction | None:
    name = name_in_script(function)
    if name is None and function.__globals__.get("__name__") not in SCRIPT_NAMES:
        return None
    if (reduced := context.by_value(function)) is NotImplemented:
        return None
    make, arguments, state, *_, set_state = reduced
    data = data_in(state[1]["__globals__"])
    held = [each for each, value in data.items() if context.holds(value)]
    make = functools.partial(restore_function, make, name, key_of(function.__code__), held)
    variables = _variables(data, function.__globals__ is own_script().namespace)
    set_state = functools.partial(restore_function_state, set_state, variables)
    return make, arguments, state, None, None, set_state


def _variables(data: Mapping[str, object], is_original: bool) -> _Variables:
    """A value that a worker has changed is a part of its state, and no longer the script's."""
    settings = dict.fromkeys(data) | settings_among(data)
    return {
        name: own if is_original or _received.get(name, own) == own else None
        for name, own in settings.items()
    }


def restore_script_class(
    make: Callable[..., type], *arguments: object, name: str | None = "", is_sent: bool = True
) -> type:
    cls, script = make(*arguments), resuming.get()
    if _is_original.get(cls) and not (script and name):  # a notebook may have defined it anew
        return cls
    name = mention(cls.__name__) if name == "" else name
    if script or is_sent:
        own = (script := script or own_script()).find(name)
        if isinstance(own, type) and own.__module__ in SCRIPT_NAMES:
            cls, _is_original[own] = own, not script.is_lent
    _names[cls] = name
    return cls


def restore_class_state(
    set_state: Callable[[type, _State], object],
    cls: type,
    state: _State,
    variables: _Variables = types.MappingProxyType({}),
) -> None:
    script = resuming.get()
    _keep_generators(state[0], f"{cls.__qualname__}.")
    if script and script.is_lent and script.find(_names.get(cls)) is cls:
        for name, value in data_in(state[0], f"{cls.__name__}.").items():
            if _keeps_saved(script, name, variables):
                setattr(cls, plain_name(name).partition(".")[2], value)
    elif not _is_original.get(cls):
        if cls in _is_original and is_worker():
            _overwritten[cls] = {name: own for name, own in vars(cls).items() if name in state[0]}
        _is_original[cls] = False
        set_state(cls, state)
        _received.update(variables)


def put_back(cls: type) -> None:
    """Undo the last arrival of a class that this worker had, with its methods' own globals."""
    for name, value in _overwritten.pop(cls, {}).items():
        setattr(cls, name, value)


def restore_function(
    make: Callable[..., types.FunctionType],
    name: str | None,
    key: str,
    held: list[str],
    code: types.CodeType,
    *arguments: Any,
) -> types.FunctionType:
    """`held` are the globals that the checkpoint holds too, and that it goes on sharing."""
    script = resuming.get()
    if script and isinstance(own := script.find(name), types.FunctionType):
        function = own
    elif script and key in script.codes:
        is_apart = held and not script.is_lent
        namespace = _SomeSaved(script.namespace, held) if is_apart else script.namespace
        function = types.FunctionType(script.codes[key], namespace, *arguments[1:])
    else:
        function = make(code, *arguments)
    _names[function] = name
    return function


def restore_function_state(
    set_state: Callable[[types.FunctionType, _State], object],
    variables: _Variables,
    function: types.FunctionType,
    state: _State,
) -> None:
    script, namespace = resuming.get(), function.__globals__
    _keep_generators(state[1]["__globals__"])
    is_own = script and script.find(_names[function]) is function
    if not (script and (is_own or namespace is script.namespace or type(namespace) is _SomeSaved)):
        set_state(function, state)
        _received.update(variables)
        return
    saved, state[1]["__globals__"] = state[1]["__globals__"], {}
    for name, value in saved.items():
        if isinstance(namespace, _SomeSaved) and mention(name) in namespace.held:
            namespace.hold(name, value)
        elif (
            script.is_lent
            and mention(name) in variables
            and _keeps_saved(script, mention(name), variables)
        ):
            namespace[name] = value
        elif script.is_lent or not is_own:
            script.namespace.setdefault(name, value)
    if not is_own:
        builtins = script.namespace.get("__builtins__")
        set_state(function, state)
        script.namespace["__builtins__"] = builtins  # which cloudpickle replaces


def _keep_generators(variables: dict[str, object], prefix: str = "") -> None:
    """A worker has one generator of each name, whichever pickles bring it, and however often."""
    for name, value in variables.items() if is_worker() else ():
        if is_private_generator(value):
            key = prefix + name, type(value)
            own = value if resuming.get() else _generators.get(key, value)  # a saved one goes on
            variables[name] = _generators[key] = own
            if own is not value:
                _kept.add(id(own))


def is_kept(generator: object) -> bool:
    """Whether this worker had it already, when a pickle brought another of its name."""
    return id(generator) in _kept


def from_script(name: str, copy: bytes | None) -> object:
    """The loading script's own class or function, so that it reads that script's globals."""
    own = (resuming.get() or own_script()).find(name)
    if own is None and copy is None:
        raise AttributeError(f"the script must define {plain_name(name)} before it loads")
    return pickle.loads(copy) if own is None and copy else own


def _keeps_saved(script: Script, name: str, variables: _Variables) -> bool:
    """Whether a resumed worker has the saved value, and not the loading script's setting."""
    if variables.get(name) and name in script.settings:
        return False
    _received[name] = variables.get(name)
    return True


def end_loading() -> None:
    """From now on, a change to a config is the script's own doing."""
    while _just_held:
        namespace, name = _just_held.pop()
        namespace.note(name)


class _SomeSaved(dict[str, object]):
    """A script's globals, but for those that a function shares with the other saved objects.

    Once the script assigns to one of those, the function has the script's again. So it does while
    the script goes on changing its own config, and leaves the saved one alone.
    """

    def __init__(self, script: dict[str, object], held: list[str]) -> None:
        super().__init__(__name__=script["__name__"])
        self._script, self.held = script, held
        self._saved: dict[str, tuple[object, object]] = {}  # with the script's value at loading
        self._fingerprints: dict[str, tuple[str, str]] = {}  # of those two, if they are settings

    def hold(self, name: str, value: object) -> None:
        self._saved[name] = value, self._script.get(name)
        _just_held.append((self, name))

    def note(self, name: str) -> None:
        saved, own = map(fingerprint, self._saved[name])
        if saved and own:
            self._fingerprints[name] = saved, own

    def __missing__(self, name: str) -> object:
        if name in self._saved and self._saved[name][1] is self._script.get(name):
            saved, own = self._saved[name]
            return own if self._goes_on_with_own(name) else saved
        return self._script[name]

    def _goes_on_with_own(self, name: str) -> bool:
        if name not in self._fingerprints:
            return False
        (saved, own), at_loading = self._saved[name], self._fingerprints[name]
        if fingerprint(saved) != at_loading[0]:
            del self._fingerprints[name]
            return False
        return fingerprint(own) != at_loading[1]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._saved or name in self._script
