"""The edits that lead from one picture of a policy to the next."""

from collections.abc import Collection, Hashable, Iterator, Sequence

import numpy as np

from trajkit.policies._changes import Action, Edit, Path
from trajkit.policies._node import Node
from trajkit.policies._parts import ABSENT, Kind, acts, empty_hooks, is_instance
from trajkit.policies._picture import Picture, are_equal, uses_variables
from trajkit.policies._resets import mark_for
from trajkit.policies._tables import packed, unpacked

_CONTAINERS = (Kind.DICT, Kind.LIST, Kind.SET, Kind.TABLE)


class Difference:
    """Pairs each new node with the old one that it continues, and edits the parts that differ.

    An object continues itself. Otherwise it continues one of the same form in the same place, so
    that a worker keeps its lanes' state there, unless it is a policy, a module or a container of
    data. A part that the user has assigned is edited even if it equals the old one.

    Args:
        old: The policy as the workers have it.
        new: The policy as it is.
        assigned: If `old` is of a copy, so that no object need be in both: the path of the holder
            there, and the key, of each part that has been assigned. Otherwise None.
        known: The policies and modules in `new` that are in such a copy, with their paths there.
            With None, all are taken to be.

    Attributes:
        pairs: By new node, the old one. Without the root, the policy must be replaced.
        edits: Their values are the user's own objects.
        originals: For each edit, the ids of the holder and the part.
    """

    def __init__(
        self,
        old: Picture,
        new: Picture,
        assigned: Collection[tuple[Path, Hashable]] | None = None,
        known: Sequence[tuple[object, Path]] | None = (),
    ) -> None:
        self._old, self._new = old, new
        self._is_loaded, self._pairs_policies = assigned is not None, known is None
        self._assigned, self._replaced, self._filled = assigned or (), set[Node](), set[Node]()
        self.pairs: dict[Node, Node] = {}
        self._taken: set[Node] = set()
        self._unvisited: list[Node] = []
        self.edits: list[Edit] = []
        self.originals: list[tuple[int, int]] = []
        for same in filter(old.nodes.__contains__, new.nodes):
            self._pair(old.nodes[same], new.nodes[same])
        by_path = {node.path: node for node in old.nodes.values()} if known else {}
        for value, path in [(new.root.value, ()), *(known or ())]:
            before, now = by_path.get(path) if path else old.root, new.nodes.get(id(value))
            if before is not None and now is not None:
                self._pair(before, now)
        for node in self._unvisited:  # which grows
            for key in node.parts:
                self._stays(self.pairs[node], node, key)
        for node in new.nodes.values():
            if node in self.pairs:
                self._compare(self.pairs[node], node)
        for node, before in self.pairs.items():  # some are now held only by arrivals
            if node not in self._filled and before.parent:
                self._fill(before.parent, before.parent, before.path[-1], node)

    def arrivals(self) -> Iterator[Node]:
        """The new nodes that continue none."""
        return (node for node in self._new.nodes.values() if node not in self.pairs)

    def refers_back(self) -> bool:
        """Whether an arrival is, or may hold, an object that workers must find in their copies."""
        values = [value for _, _, action, value, _ in self.edits if action == "set"]
        for node in self.arrivals():
            if node.kind in (Kind.CODE, Kind.OPAQUE, Kind.SCRIPTED) or callable(node.value):
                return True
            values += node.parts.values()
        nodes = (self._new.nodes.get(id(value)) for value in values)
        takes = any(action == "take" for _, _, action, _, _ in self.edits)
        return takes or any(node in self.pairs for node in nodes)

    def _pair(self, old: Node, new: Node) -> bool:
        if new not in self.pairs and old not in self._taken and self._has_same_form(old, new):
            self.pairs[new] = old
            self._taken.add(old)
            self._unvisited.append(new)
        return self.pairs.get(new) is old

    def _is_assigned(self, old: Node, new: Node, key: Hashable) -> bool:
        if not new.shows_assignments or str(key).startswith("."):
            return False
        is_other = old.parts.get(key, ABSENT) is not new.parts[key]
        if new in self._replaced:
            return is_other or id(new.parts[key]) not in self._new.nodes
        return (old.path, key) in self._assigned if self._is_loaded else is_other

    def _stays(self, old: Node, new: Node, key: Hashable) -> bool:
        """As `_pair_parts`, for the part of a holder that is paired."""
        node = self._new.nodes.get(id(part := new.parts[key]))
        if self._is_assigned(old, new, key):
            if node is None or node.cls is np.ndarray or self._is_data(node):
                return False
            if node not in self.pairs:
                self._replaced.add(node)
        return self._pair_parts(old.parts.get(key, ABSENT), part)

    def _is_data(self, node: Node) -> bool:
        parts = (self._new.nodes.get(id(part)) for part in node.parts.values())
        return node.kind in _CONTAINERS and not any(
            own and own.kind is Kind.OBJECT for own in parts
        )

    def _pair_parts(self, old: object, new: object) -> bool:
        """Whether a worker's part can stay, so that at most its own parts or content change."""
        before, now = self._old.nodes.get(id(old)), self._new.nodes.get(id(new))
        if before is None or now is None:
            return are_equal(old, new) or (now is not None and now.kind is Kind.SAMPLER)
        if old is new:
            return self._pair(before, now)
        if now in self.pairs or id(old) in self._new.nodes or id(new) in self._old.nodes:
            return self.pairs.get(now) is before
        return (self._pairs_policies or not is_actor(now)) and self._pair(before, now)

    def _has_same_form(self, old: Node, new: Node) -> bool:
        names = [(node.kind, node.cls.__qualname__, node.form) for node in (old, new)]
        if names[0] != names[1]:
            return old.kind is new.kind is Kind.GENERATOR or _is_stand_in(old, new)
        if new.kind is Kind.DICT:  # edits cannot change the order of keys
            kept = [key for key in old.parts if key in new.parts]
            return kept == list(new.parts)[: len(kept)]
        if new.kind is Kind.OPAQUE:
            return old.content == new.content and (bool(new.content) or old.value is new.value)
        if new.kind is Kind.FROZEN:
            return all(map(self._pair_parts, old.parts.values(), new.parts.values()))
        if old.value is new.value:
            return True
        if new.kind is Kind.TABLE:
            return self._is_loaded
        if new.kind is Kind.CODE and not new.parts:
            return not (isinstance(new.value, type) or uses_variables(new.value))
        if new.kind is Kind.FIXED:
            is_copied = self._is_loaded and not any(new.value is own for own in self._new.shared)
            return is_copied and self._old.digest(old.value) == self._new.digest(new.value)
        return self._is_loaded or old.cls is new.cls

    def _compare(self, old: Node, new: Node) -> None:
        for key, part in new.parts.items():
            if not self._stays(old, new, key):
                self._add(old, new, key, "set", part)
            elif (node := self._new.nodes.get(id(part))) and node in self.pairs:
                self._fill(old, new, key, node)
        for key, part in new.hidden.items():
            is_replaced = not self._is_loaded and not are_equal(old.hidden.get(key, ABSENT), part)
            if is_replaced or old.content != new.content:
                self._add(old, new, key, "take", new.value)
        for key in [*old.parts, *old.hidden]:
            if key not in new.parts and key not in new.hidden:
                hooks = empty_hooks(new.value).get(str(key))
                self._add(old, new, key, "delete" if hooks is None else "set", hooks)

    def _fill(self, old: Node, new: Node, key: Hashable, part: Node) -> None:
        """Edit the content of a part that is paired, if it is an array or a table."""
        self._filled.add(part)
        before = self.pairs[part]
        if part.kind is Kind.ARRAY and (part in self._replaced or part.content != before.content):
            self._add(old, new, key, "fill", part.value)
        elif part.kind is Kind.TABLE and self._differs(before, part):
            self._add(old, new, key, "fill", part.value, part.table)

    def _differs(self, old: Node, new: Node) -> bool:
        """For tables. A copy's pickle also differs where it has one object for two equal ones."""
        if not self._is_loaded or old.content in (None, new.content) or not old.table:
            return old.content != new.content
        values = unpacked(old.table), new.value
        before, now = (packed(each, by_value=True) for each in values)
        return not before or not now or before[0] != now[0]

    def _add(
        self,
        old: Node,
        new: Node,
        key: Hashable,
        action: Action,
        value: object,
        table: object = None,
    ) -> None:
        part = new.hidden[key] if action == "take" else value
        mark = mark_for(self._old, old, key, part)
        self.edits.append((old.path, key, action, table or value, mark))
        self.originals.append((id(new.value), id(ABSENT if action == "delete" else value)))


def is_actor(node: Node) -> bool:
    """Whether it is a policy or a module, which a pickle of the whole holds as an object."""
    if node.kind not in (Kind.OBJECT, Kind.SCRIPTED) or not (
        callable(node.value) or acts(node.value)
    ):
        return False
    return not any(outer.kind in (Kind.CODE, Kind.SCRIPTED) for outer in node.holders())


def _is_stand_in(old: Node, new: Node) -> bool:
    wrapped = is_instance(new.value, "torch", "DistributedDataParallel")
    return wrapped and is_instance(old.value, "torch", "DataParallel")
