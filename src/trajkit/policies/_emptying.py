"""Whether the program has code, besides acting, that empties a name.

What nothing empties would go on in a loop written by hand, however like a cache it looks.
"""

import dis
import inspect
import sys
import types
from collections.abc import Collection, Iterable, Iterator

from trajkit._live.variables import is_users_module
from trajkit._state import cached
from trajkit.policies._effects import with_inner
from trajkit.policies._reach import methods_of

_CLEARING = frozenset({"clear", "cache_clear"})
_BY_TEXT = frozenset({"setattr", "delattr", "vars", "__dict__"})


def emptied_by(
    codes: Iterable[types.CodeType], names: set[str], *, are_its_methods: bool
) -> set[str]:
    """The `names` that they assign, delete or clear. Another class's `self` is not the policy."""
    found = set[str]()
    for code in codes:
        # Reading the instructions of all of a large program would take seconds.
        texts = (each for each in code.co_consts if type(each) is str)
        if not names.isdisjoint((*code.co_names, *code.co_cellvars, *code.co_freevars, *texts)):
            found |= _emptied(code, are_its_methods)
    return found & names


def program_codes(acting: Collection[types.CodeType]) -> list[types.CodeType]:
    """Those of the functions and methods in the user's modules, but for `acting`."""
    found = list[types.CodeType]()
    for name, module in list(sys.modules.items()):
        is_users = is_users_module(name.partition(".")[0])
        for value in list(getattr(module, "__dict__", {}).values()) if is_users else ():
            if issubclass(type(value), type) and getattr(value, "__module__", None) == name:
                found += methods_of(value)
            elif type(value) is types.FunctionType and value.__module__ == name:
                found.append(getattr(inspect.unwrap(value), "__code__", value.__code__))
    left_out = set(map(id, with_inner(acting)))
    return [code for code in with_inner(found) if id(code) not in left_out]


def calling_codes() -> Iterator[types.CodeType]:
    """The user's that are running, such as a script's own or a notebook cell's."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if is_users_module(str(frame.f_globals.get("__name__"))):
            yield frame.f_code
        frame = frame.f_back


@cached
def _emptied(code: types.CodeType, counts_self: bool) -> frozenset[str]:
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    found, defined = set[str](), set[str]()
    for before, op, after in zip(ops, ops[1:], ops[2:]):
        if not isinstance(name := op.argval, str):
            continue
        verb, _, place = op.opname.partition("_")
        owner = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
        if place.startswith("FAST") or (place == "ATTR" and owner == ("self",) and not counts_self):
            continue
        if place == "CONST":
            found.update([name] if _BY_TEXT.intersection(code.co_names) else ())
        elif verb == "DELETE" or (isinstance(after.argval, str) and after.argval in _CLEARING):
            found.add(name)
        elif verb == "STORE":  # a variable's first assignment, where it lives, only defines it
            is_home = place != "ATTR" and (code.co_name == "<module>" or name in code.co_cellvars)
            (defined if is_home and name not in defined else found).add(name)
    return frozenset(found)
