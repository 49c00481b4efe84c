"""What acting works out from the rest of a policy, and keeps.

Only the workers fill such a cache. The user's own stays empty, so emptying it shows no change. The
workers therefore drop theirs whenever something that it is made from has changed. A cache is one of
functools', or a name that acting writes only where it has found it missing; and the program must
have other code that empties it. All else that acting writes is state, and goes on.
"""

import collections
import functools
import types
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from trajkit.policies._changes import Edit, copy_of
from trajkit.policies._effects import Effect, effects_of, with_inner, written_by
from trajkit.policies._emptying import calling_codes, emptied_by, program_codes
from trajkit.policies._node import Node
from trajkit.policies._parts import (
    ABSENT,
    Kind,
    code_parts,
    content_of,
    is_immutable,
    is_instance,
    is_plain,
    kind_of,
    parts_of,
)
from trajkit.policies._picture import Picture
from trajkit.policies._reach import ACTING, Reach, is_memoized, is_users, methods_of
from trajkit.policies._tables import packed

Codes = tuple[types.CodeType, ...]
_MISSES = frozenset({"KeyError", "AttributeError", "LookupError"})


class Caches:
    """Those of the policy in a picture, for as long as that is kept up to date.

    Attributes:
        sources: By the name of each, those of the attributes and variables that it is made from.
    """

    def __init__(self, picture: Picture) -> None:
        self.picture, policy = picture, picture.root.value
        reach = functools.partial(Reach, enters_packages=False, skims=True, is_narrow=True)
        acting = reach(policy, ACTING)
        program = _program(tuple(acting.codes))
        self._functions = [each for each in acting.found if isinstance(each, types.FunctionType)]
        self._memoized = {each.__wrapped__.__name__ for each in acting.found if is_memoized(each)}
        self.sources = dict(program.caches)
        for each in acting.found:
            if isinstance(each, functools.cached_property) and is_users(each.func):
                self.sources[str(each.attrname)] = program.read_for([each.func.__name__])
        self.sources |= {name: program.read_for([name]) for name in self._memoized}
        for name in program.stateful & self.sources.keys():
            del self.sources[name]
        if not self.sources:
            return
        # What `reset` empties belongs to an episode, unless the code that learns empties it too.
        reset = reach(policy, ["reset"]).codes
        for name in written_by(set(reset) - set(acting.codes)) & self.sources.keys():
            self.sources[name] = frozenset()
        classes = {node.cls for node in picture.nodes.values() if node.kind is Kind.OBJECT}
        others = {code for cls in classes for code in methods_of(cls)} - {*acting.codes}
        self._emptied = emptied_by(with_inner(others), set(self.sources), are_its_methods=True)
        if unknown := self.sources.keys() - self._emptied:
            self._emptied |= emptied_by(program_codes(acting.codes), unknown, are_its_methods=False)
        learning = _program(tuple(others))
        self._emptied_with = {name: learning.read_to_empty(name) for name in self.sources}
        for _ in self.sources:  # one may be made from another
            for name, own in self.sources.items():
                self.sources[name] = own.union(*(self.sources.get(each, ()) for each in own))

    def marks(self) -> dict[str, int]:
        """For each, a checksum of what it is made from, which a copy of the policy also gives.

        It is 0 while nothing is known to empty it.
        """
        if unknown := self.sources.keys() - self._emptied:
            self._emptied |= emptied_by(calling_codes(), unknown, are_its_methods=False)
        return {
            name: self._checksum(self._made_from(name)) if name in self._emptied else 0
            for name in self.sources
        }

    def edits(self, names: Collection[str]) -> Iterator[Edit]:
        """Those that make these the same in the workers as they are in the user's policy."""
        if self.picture.has_code and (memoized := sorted(self._memoized.intersection(names))):
            yield (), None, "forget", tuple(memoized), None
        for node in filter(_has_names, self.picture.nodes.values()):
            for name in names:
                part = node.parts.get(name, node.hidden.get(name, ABSENT))
                if part is ABSENT:
                    if node.kind is Kind.OBJECT and node.shows_assignments:
                        yield node.path, name, "delete", None, None
                elif is_plain(part) or type(part) is np.ndarray:
                    yield node.path, name, "set", copy_of(part), None
                elif isinstance(part, dict | list | set) and (table := packed(part)):
                    yield node.path, name, "fill", table, None

    def _made_from(self, name: str) -> list[object]:
        variables = self.sources[name] - self.sources.keys()
        attributes = (variables | self._emptied_with[name]) - self.sources.keys()
        holders = [node for node in self.picture.nodes.values() if node.kind is Kind.OBJECT]
        found = [
            getattr(node.value, key)
            if key not in node.parts and _has_member(node, key)
            else node.parts.get(key, node.hidden.get(key, vars(node.cls).get(key)))
            for node in holders
            for key in sorted(attributes)
        ]
        for parts in map(code_parts, filter(is_users, self._functions)):
            found += [parts[key] for key in sorted(variables & parts.keys())]
        return found

    def _checksum(self, values: list[object]) -> int:
        """A sum, so that the order in which they were found does not count."""
        total, seen = 0, dict[int, object]()
        todo: list[tuple[object, object]] = [(None, each) for each in values if each is not None]
        for place, value in todo:
            kind, node, content = kind_of(value), self.picture.nodes.get(id(value)), b""
            if isinstance(value, frozenset):
                todo += [(place, each) for each in value]
            elif kind is Kind.PLAIN:  # a function's repr has its address
                content = repr(getattr(value, "__name__", value)).encode()
            elif id(value) in seen or (node and _is_unused(node)):
                continue
            elif kind is Kind.ARRAY:
                content = content_of(value)
            elif kind is Kind.OPAQUE or is_immutable(value):
                content = self.picture.digest(value) or b""
            elif kind is Kind.SET:
                todo += [(place, each) for each in value]  # type: ignore[attr-defined]
            else:
                parts = parts_of(value, kind, with_code=False).items()
                todo += [((place, key), each) for key, each in parts if key not in self.sources]
            seen[id(value)] = value
            total += zlib.crc32(content, zlib.crc32(repr(place).encode())) if content else 0
        return total


def _has_names(node: Node) -> bool:
    return node.kind in (Kind.OBJECT, Kind.CODE) or node.path[-1:] == ("_buffers",)


def _has_member(node: Node, name: str) -> bool:
    """Whether it is a torch module, with a parameter, buffer or module of that name."""
    groups = (node.parts.get(key) for key in ("_parameters", "_buffers", "_modules"))
    return any(isinstance(group, dict) and name in group for group in groups)


def _is_unused(node: Node) -> bool:
    is_left_out = node.kind in (Kind.FIXED, Kind.SAMPLER) and not is_immutable(node.value)
    return is_left_out and not is_instance(node.value, "torch", "Tensor")


class _Program:
    """Functions that call one another, as far as their names show.

    Attributes:
        updated: The names that they write from their own values.
        stateful: Those, and the names of the objects in which they do so, such as a noise process.
    """

    def __init__(self, codes: Codes) -> None:
        self._effects = {code: effects_of(code) for code in with_inner(codes)}
        every = [each for effects in self._effects.values() for each in effects]
        self.updated = {each.name for each in every if each.name and each.way == "update"}
        changing = {
            code.co_name
            for code, effects in self._effects.items()
            if any(each.way == "update" for each in effects)
        }
        self.stateful = self.updated | {
            each.owner
            for each in every
            if each.owner and (each.way == "update" or each.mentions & changing)
        }
        self._by_name = collections.defaultdict[str, list[types.CodeType]](list)
        self._mentions = collections.defaultdict[str, set[str]](set)
        for code, effects in self._effects.items():
            self._by_name[code.co_name].append(code)
            if not code.co_name.startswith("<"):  # its maker mentions its names
                self._mentions[code.co_name].update(*(each.mentions for each in effects))

    def read_for(self, names: Iterable[str]) -> frozenset[str]:
        """These, and all that the functions among them mention."""
        found = set(todo := list(names))
        for name in todo:
            todo += (new := self._mentions.get(name, found) - found)
            found |= new
        return frozenset(found)

    def read_to_empty(self, name: str) -> frozenset[str]:
        """All that is mentioned by the functions which empty it, and by their callers."""
        empty = {
            code.co_name
            for code, effects in self._effects.items()
            if any(each.name == name and each.way in ("assign", "remove") for each in effects)
            or name in code.co_consts
        }
        callers = (own for own in self._mentions if self.read_for([own]) & empty)
        return self.read_for(callers)

    @functools.cached_property
    def caches(self) -> dict[str, frozenset[str]]:
        """The names that are written only where they are missing, with what they are made from."""
        every = [each for effects in self._effects.values() for each in effects]
        if not any(each.name for each in every):
            return {}
        loose = {code: set[str]() for code in self._effects}  # what a call writes in any case
        for _ in range(8):  # as deep as calls are followed
            fills, before = list[tuple[str, list[Effect]]](), dict(loose)
            for code, effects in self._effects.items():
                writes = [self._writes(each, before) for each in effects]
                own = list(_fills(effects, writes, self))
                fills += [(name, [effects[at] for at in places]) for name, places in own]
                inside = {at for _, places in own for at in places}
                loose[code] = set().union(*(w for at, w in enumerate(writes) if at not in inside))
            if loose == before:
                break
        called = set[str]().union(*(each.mentions for each in every)) - {*ACTING, "__call__"}
        rewritten = set[str]().union(*(loose[c] for c in loose if c.co_name not in called))
        updated, caches = self.updated, collections.defaultdict[str, frozenset[str]](frozenset)
        for name, effects in fills:
            for each in () if name in rewritten | updated else effects:
                if not (each.is_test or self._writes(each, loose) & (rewritten - updated)):
                    called_here = each.mentions & self._by_name.keys()
                    reads = () if each.name in updated else each.reads
                    caches[name] |= self.read_for([*reads, *called_here])
        for effects in self._effects.values():
            for name in {each.name for each in effects if each.name and each.way == "default"}:
                if name not in rewritten | updated:
                    caches[name] |= self.read_for(n for each in effects for n in each.mentions)
        return dict(caches)

    def _writes(self, effect: Effect, loose: Mapping[types.CodeType, set[str]]) -> set[str]:
        own = [effect.name] if effect.name and effect.way not in ("default", "remove") else []
        called = (code for name in effect.mentions for code in self._by_name.get(name, ()))
        return set(own).union(*map(loose.__getitem__, called))


_program = functools.lru_cache(maxsize=64)(_Program)


def _fills(
    effects: list[Effect], writes: list[set[str]], program: _Program
) -> Iterator[tuple[str, set[int]]]:
    """Each name that a function fills in, with the instructions that run only if it is missing."""
    written = set[str]().union(*writes)
    if not written:
        return
    tests = {at: each for at, each in enumerate(effects) if each.is_test}
    for at, test in tests.items():
        for missing, present in (test.after, test.after[::-1]):
            tested = (name for own in tests.values() if missing in own.after for name in own.reads)
            for name in written & program.read_for(tested):
                writers = {place for place, own in enumerate(writes) if name in own}
                usual = _walk(effects, present, {at, *writers})
                places = _walk(effects, missing, {at, *usual})
                may_skip = _ends(effects, _walk(effects, missing, {at, *writers}), at)
                is_entry = all(effects[each].way == "enter" for each in places & writers)
                if places & writers and _ends(effects, usual, at) and (is_entry or not may_skip):
                    yield name, places
    usual = _walk(effects, 0, set())
    for at, each in enumerate(effects):
        if at not in usual and each.mentions & _MISSES:
            places = _walk(effects, at, usual)
            tried = {name for place in usual for name in effects[place].mentions}
            filled = set[str]().union(*(writes[place] for place in places))
            yield from ((name, places) for name in tried & filled)


def _walk(effects: list[Effect], start: int, stops: set[int]) -> set[int]:
    found, todo = set[int](), [start]
    for at in todo:
        if at not in found and at not in stops and at < len(effects):
            found.add(at)
            todo += effects[at].after
    return found


def _ends(effects: list[Effect], places: set[int], test: int) -> bool:
    """Whether they lead to a return, or round a loop to the test."""
    return any(effects[at].returns or test in effects[at].after for at in places)
