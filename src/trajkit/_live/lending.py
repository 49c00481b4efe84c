"""Sending a pickle from a checkpoint to another process, with the loading script's code."""

import pickle
import types

from trajkit._live.kinds.scripts import reduce_function
from trajkit._live.pickler import Pickler
from trajkit._live.reducing import Purpose
from trajkit._live.script import Script, data_in, mention, mentions_in, plain_name


def with_code_of(script: Script | None, pickled: bytes) -> bytes:
    """A pickle that opens as `pickled` would in the script's own process."""
    if script is None:
        return pickled
    mentioned, settings = mentions_in(pickled), script.unchanged_settings()
    saved_data = data_in(script.namespace).keys() & mentioned - settings.keys()
    mentioned |= {  # earlier versions gave only the names of classes
        mention(name)
        for name, value in script.namespace.items()
        if isinstance(value, type) and b"\x8c%c%b" % (len(name) % 256, name.encode()) in pickled
    }
    names = {plain_name(name).partition(".")[0] for name in mentioned - saved_data}
    definitions = {name: script.namespace[name] for name in names & script.namespace.keys()}
    # A function takes along the globals that its code reads, and they all share one namespace.
    codes = {key: script.codes[key] for key in mentioned & script.codes.keys()}
    functions = {
        key: types.FunctionType(
            code, script.namespace, closure=tuple(types.CellType() for _ in code.co_freevars)
        )
        for key, code in {**codes, "": compile("", "", "exec")}.items()
    }
    if not definitions and not codes:
        return pickled

    def without_saved_data(value: object) -> object:
        if type(value) is not types.FunctionType or value.__globals__ is not script.namespace:
            return NotImplemented
        if (reduced := reduce_function(value, pickler)) is None:
            return NotImplemented
        for name in saved_data:
            reduced[2][1]["__globals__"].pop(plain_name(name), None)
        return reduced

    pickler = Pickler(Purpose.LANE, reduce_first=without_saved_data)
    try:
        lent = pickler.dumps((definitions, functions, settings))[0]
    except Exception as error:
        raise TypeError(
            f"Cannot pickle the script's {', '.join(sorted(definitions))} to send them to the "
            f"workers of a checkpoint: {error}"
        ) from error
    return pickle.dumps(_Lent(lent, pickled))


class _Lent:
    def __init__(self, *arguments: bytes) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[object, ...]:
        return _open, self._arguments


def _open(lent: bytes, pickled: bytes) -> object:
    definitions, functions, settings = pickle.loads(lent)
    namespace = functions[""].__globals__
    namespace.update(definitions)
    codes = {key: function.__code__ for key, function in functions.items()}
    with Script(namespace, codes, settings, is_lent=True).loading():
        return pickle.loads(pickled)
