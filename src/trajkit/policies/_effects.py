"""What each instruction of a function reads and writes, by attribute or variable name."""

import collections
import dataclasses
import dis
import types
from collections.abc import Iterable
from typing import Literal, NamedTuple

from trajkit._state import cached

Way = Literal["assign", "enter", "default", "update", "remove"]
"""How a name is written: whole; an entry; one that is missing; from its own value; or emptied."""

_METHODS: dict[str, Way] = {
    **dict.fromkeys(["append", "appendleft", "extend", "insert", "update", "fill"], "enter"),
    **dict.fromkeys(["pop", "popleft", "add", "remove", "discard", "rotate"], "update"),
    **dict.fromkeys(["sort", "reverse"], "update"),
    **dict.fromkeys(["clear", "cache_clear", "popitem"], "remove"),
    "setdefault": "default",
}
_TAKING = frozenset({"pop", "popleft", "popitem", "setdefault"})
_FORM = ("shape", "dtype", "device", "ndim", "size")
_WHOLE = frozenset({"forward", "__call__", "_parameters", "_modules"})  # what a bare `self` reads
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})


@dataclasses.dataclass(slots=True)
class Effect:
    """That of one instruction.

    Attributes:
        after: The instructions that may follow it, unless it raises.
        line: Its line in the source.
        mentions: The name that it loads, or the names in the function that it makes.
        reads: The names that went into what it stores, tests or throws away.
        name: What it writes.
        way: How.
        owner: The name whose attribute it loads or writes.
        is_test: Whether it branches on something's truth or presence, and not on a comparison.
        returns: Whether it ends the call.
    """

    after: list[int]
    line: int | None
    mentions: frozenset[str] = frozenset()
    reads: frozenset[str] = frozenset()
    name: str | None = None
    way: Way | None = None
    owner: str | None = None
    is_test: bool = False
    returns: bool = False


class _Value(NamedTuple):
    """On the stack: the names that went into it, and the one that it is, or is an entry of."""

    reads: frozenset[str] = frozenset()
    name: str | None = None
    is_comparison: bool = False
    gives_entry: bool = False  # as its `get` does when called


def with_inner(codes: Iterable[types.CodeType]) -> list[types.CodeType]:
    """These, and those of the functions and comprehensions inside them."""
    found = list(dict.fromkeys(codes))
    for code in found:
        found += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return found


def written_by(codes: Iterable[types.CodeType]) -> set[str]:
    """The names that they may write, in any way."""
    return {each.name for code in with_inner(codes) for each in effects_of(code) if each.name}


def used_by(codes: Iterable[types.CodeType]) -> set[str]:
    """The names that they load for more than to add to them, as one does to a log or a count.

    Asking for a name's length, or whether it has a key, is taken to be a part of adding to it.
    """
    used = set[str]()
    for code in with_inner(codes):
        effects, ops = effects_of(code), list(dis.get_instructions(code))
        stores = collections.Counter[int | None]()  # a second one gets something from the name
        for each, op in zip(effects, ops):
            stores[each.line] += op.opname.count("STORE")
        added = {
            (each.line, each.name)
            for each in effects
            if not (each.mentions & _TAKING or (each.way == "update" and stores[each.line] > 1))
        }
        for at, (each, after) in enumerate(zip(effects, ops[1:])):
            is_measured = any("len" in own.mentions for own in effects[max(0, at - 2) : at])
            is_asked = after.opname == "CONTAINS_OP" or (is_measured and "CALL" in after.opname)
            if len(each.mentions) == 1 and not is_asked:  # an inner function has its own effects
                used.update(name for name in each.mentions if (each.line, name) not in added)
    return used


@cached
def effects_of(code: types.CodeType) -> list[Effect]:
    """One for each instruction, in order."""
    ops = list(dis.get_instructions(code))
    places = {op.offset: index for index, op in enumerate(ops)}
    machine, effects = _Machine(code), list[Effect]()
    waiting: dict[int, list[_Value]] = {}  # the stack that a jump has brought
    starts, line = dict(dis.findlinestarts(code)), None
    for index, op in enumerate(ops):
        line = starts.get(op.offset, line)
        if (brought := waiting.get(index)) is not None:
            machine.join(brought, index in effects[-1].after)
        is_jump = op.opcode in _JUMPS and not op.opname.startswith("SETUP_")
        is_last = op.opname in _ENDS or (op.opname.startswith("JUMP") and "_IF_" not in op.opname)
        effect = Effect([] if is_last else [index + 1], line, returns=op.opname in _ENDS[:2])
        if is_jump:
            effect.after.append(target := places[op.argval])
            depth = len(machine.stack) + dis.stack_effect(op.opcode, op.arg, jump=True)
            if target > index:
                waiting[target] = [*machine.stack, _Value()][:depth]
            elif ops[target].opname == "FOR_ITER":  # an inlined comprehension grows on the stack
                end = effects[target].after[-1]
                waiting[end] = [*machine.stack, _Value()][: len(waiting[end])]
        machine.run(op, effect)
        effects.append(effect)
    return effects


class _Machine:
    """Follows values through the stack and the local variables."""

    def __init__(self, code: types.CodeType) -> None:
        self.stack: list[_Value] = []
        self._outer = code.co_freevars
        self._locals = {"self": _Value(_WHOLE)}

    def join(self, brought: list[_Value], is_also_entered: bool) -> None:
        if is_also_entered and len(brought) == len(self.stack):
            pairs = zip(brought, self.stack)
            brought = [new._replace(reads=old.reads | new.reads) for old, new in pairs]
        self.stack = brought

    def run(self, op: dis.Instruction, effect: Effect) -> None:
        name, stack = op.opname, self.stack
        stack[:0] = [_Value()] * (8 - len(stack))  # an exception handler's is not known
        depth = len(stack) + dis.stack_effect(op.opcode, op.arg, jump=False)
        is_variable = name.endswith("_GLOBAL") or ("DEREF" in name and op.argval in self._outer)
        effect.owner = stack[-1].name if name.endswith(("_ATTR", "_METHOD")) else None
        if name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            self._load_attribute(op.argval, effect)
        elif name.startswith("LOAD") and is_variable:
            effect.mentions = frozenset({op.argval})
            stack.append(_Value(effect.mentions, op.argval))
        elif name == "LOAD_CONST" and isinstance(op.argval, str):
            stack.append(_Value(frozenset({op.argval})))
        elif name == "LOAD_CONST" and isinstance(op.argval, types.CodeType):
            effect.mentions = frozenset({op.argval.co_name, *op.argval.co_names})
            stack.append(_Value(effect.mentions))
        elif name.startswith(("STORE", "DELETE")) and (is_variable or name.endswith("_ATTR")):
            self._write(effect, op.argval, "assign", -1 if is_variable else -2, name)
        elif name in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
            place = -3 if name == "STORE_SLICE" else -2
            self._write(effect, stack[place].name, "enter", place - 1, name)
        elif "_FAST" in name or name.endswith("_DEREF"):
            self._move_locals(op)
        elif name == "POP_TOP" or "JUMP" in name:
            top = stack[-1]
            effect.is_test = "_IF_" in name and (not top.is_comparison or "len" in top.reads)
            effect.reads = top.reads if effect.is_test or name == "POP_TOP" else frozenset()
        else:
            self._compute(op, depth, effect)
        stack[:] = [*stack, *[_Value()] * (depth - len(stack))][:depth]

    def _load_attribute(self, name: str, effect: Effect) -> None:
        owner, effect.mentions = self.stack[-1], frozenset({name})
        is_in_place = name.endswith("_") and not name.startswith("_")
        if owner.name and (way := _METHODS.get(name, "enter" if is_in_place else None)):
            effect.name, effect.way = owner.name, way
        is_part = owner.reads is _WHOLE and not name.endswith(("parameters", "state_dict"))
        reads = effect.mentions if is_part else owner.reads | effect.mentions
        gives_entry = name in ("get", "setdefault")
        held = owner.name if gives_entry or name == "data" else name
        self.stack[-1] = _Value(frozenset() if name in _FORM else reads, held, False, gives_entry)

    def _write(self, effect: Effect, name: str | None, way: Way, place: int, opname: str) -> None:
        if opname.startswith("DELETE"):
            effect.name, effect.way = name, "remove"
        else:
            effect.name, effect.reads = name, self.stack[place].reads
            effect.way = "update" if name in effect.reads else way

    def _move_locals(self, op: dis.Instruction) -> None:
        """Some instructions do two of these things."""
        verbs = [word for word in op.opname.split("_") if word in ("LOAD", "STORE")]
        for verb, name in zip(verbs, op.argval if isinstance(op.argval, tuple) else [op.argval]):
            if verb == "LOAD":
                self.stack.append(self._locals.get(name, _Value()))
            else:
                self._locals[name] = self.stack.pop()

    def _compute(self, op: dis.Instruction, depth: int, effect: Effect) -> None:
        name, stack, count = op.opname, self.stack, op.arg or 1
        if name == "SWAP":
            stack[-1], stack[-count] = stack[-count], stack[-1]
        elif name in _ROTATIONS:
            stack.insert(len(stack) - _ROTATIONS[name], stack.pop())
        elif name in ("COPY", "DUP_TOP", "DUP_TOP_TWO"):
            stack += stack[-2:] if name == "DUP_TOP_TWO" else [stack[-count]]
        elif name in ("LIST_APPEND", "SET_ADD", "MAP_ADD"):  # in a comprehension
            stack[depth - count] = _Value(stack[depth - count].reads | stack[-1].reads)
        elif name.startswith(("UNPACK", "FOR_ITER")):
            stack += stack[-1:] * (depth - len(stack))
        elif 0 < depth < len(stack) and not name.startswith(("POP", "END")):
            first, *_ = taken = stack[depth - 1 :]
            is_entry = name in ("BINARY_SUBSCR", "BINARY_SLICE") or op.argrepr == "[]"
            is_in_place = name.startswith("INPLACE") or (name == "BINARY_OP" and "=" in op.argrepr)
            if is_in_place and first.name:
                effect.name, effect.way = first.name, "update"
            reads = frozenset[str]().union(*(each.reads for each in taken))
            if any(each.name and each.name.endswith("_like") for each in taken[:2]):
                reads = frozenset()
            held = first.name if is_entry or first.gives_entry else None
            is_pending = first.gives_entry and name == "PRECALL"
            stack[depth - 1] = _Value(reads, held, name == "COMPARE_OP", is_pending)
