"""Bringing a picture up to date in place, after the changes that training commonly makes."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from trajkit._state import slot_names
from trajkit.policies._changes import Action, Edit, copy_of
from trajkit.policies._node import Node
from trajkit.policies._parts import (
    Kind,
    Parts,
    content_of,
    form_of,
    is_immutable,
    is_instance,
    is_plain,
    parts_of,
)
from trajkit.policies._picture import Picture, are_equal, claim
from trajkit.policies._resets import mark_for
from trajkit.policies._tables import Table, packed
from trajkit.policies._watch import Watch


class Retouch:
    """Finds edits like a Difference's, in a fraction of the time, if the graph keeps its form.

    That is, if only plain values and the contents of arrays and tables have changed, or if arrays
    and containers of them were replaced by others like them.

    Attributes:
        edits: Where workers are in this process, they hold nothing that the user can change.
        originals: As a Difference's.
    """

    def __init__(self, picture: Picture) -> None:
        self._picture = picture
        self.edits: list[Edit] = []
        self.originals: list[tuple[int, int]] = []
        self._values: dict[Node, object] = {}
        self._taken: set[int] = set()  # the ids of those values
        self._with_floats: set[Node] = set()
        self._parts: dict[Node, Parts] = {}
        self._contents: dict[Node, Table] = {}

    def run(self, changed: dict[Node, Table | None]) -> bool:
        """Take what `changed_nodes` gave. If it cannot, the nodes are left as they were."""
        for node, content in changed.items():
            if content is not None:
                self._contents.setdefault(node, content)
            elif not self._compare(node):
                return False
        for node, content in changed.items():  # it may have been changed, and then replaced
            if (node in self._values and not content) or self._values.keys() & node.holders():
                return False
        filled = {id(node.value): node for node in self._contents if node not in self._values}
        for holder in self._holders_of(list(filled.values())) if filled else ():
            for key, part in holder.parts.items():
                if own := filled.get(id(part)):
                    self._add(holder, key, "fill", part, own.table and self._contents[own])
        self._commit()
        return True

    def _holders_of(self, nodes: list[Node]) -> list[Node]:
        if any(node.is_held_twice for node in nodes):
            return list(self._picture.nodes.values())
        return list(dict.fromkeys(node.parent for node in nodes if node.parent))

    def _compare(self, node: Node) -> bool:
        if node.kind not in (Kind.OBJECT, Kind.DICT) or node.hidden or node.content:
            return False
        parts = self._parts[node] = parts_of(node.value, node.kind, self._picture.has_code)
        if list(parts) != list(node.parts) or slot_names(node.cls):
            return False
        for (key, old), new in zip(node.parts.items(), parts.values()):
            if old is new or (not node.shows_assignments and are_equal(old, new)):
                continue
            if not self._replace(old, new):
                return False
            own, table = self._picture.nodes.get(id(old)), None
            if own and own.kind is not Kind.ARRAY:
                table = self._contents.get(own) or packed(new)
                if table is None:
                    return False
            if type(new) is float and node.shows_assignments:
                self._with_floats.add(node)
            # The worker's old array may also lie in a table, which must not change with it.
            is_set = own is None or type(new) is np.ndarray
            self._add(node, key, "set" if is_set else "fill", new, table)
        return True

    def _replace(self, old: object, new: object) -> bool:
        """Whether `new` can take over the nodes of `old`. A function may reach more than it did."""
        nodes = self._picture.nodes
        if (node := nodes.get(id(old))) is None:
            return is_plain(new) and not callable(new)
        if old is new:
            return is_immutable(new) or not node.is_held_twice
        is_taken = id(new) in nodes or id(new) in self._taken
        if type(new) is not node.cls or node.is_held_twice or is_taken:
            return False
        if getattr(old, "default_factory", None) is not getattr(new, "default_factory", None):
            return False
        self._taken.add(id(new))
        self._values[node], form = new, form_of(new, node.kind)
        if node.kind is Kind.ARRAY:
            self._contents[node] = content_of(new), []
            is_moved = getattr(old, "device", None) != getattr(new, "device", None)
            return form == node.form[0] and not is_moved
        if node.kind is Kind.TABLE and (table := packed(new)):
            self._contents[node] = table
            return form == node.form
        if node.kind in (Kind.DICT, Kind.LIST) or isinstance(new, tuple):
            parts = self._parts[node] = parts_of(new, node.kind, False)
            if node.shows_assignments:
                self._with_floats.add(node)
            is_alike = list(parts) == list(node.parts)
            return is_alike and all(map(self._replace, node.parts.values(), parts.values()))
        return is_immutable(new)

    def _add(
        self, holder: Node, key: Hashable, action: Action, part: object, table: Table | None
    ) -> None:
        value = table or (part if self._picture.has_code else _snapshot(part))
        mark = mark_for(self._picture, holder, key, part)
        self.edits.append((holder.path, key, action, value, mark))
        self.originals.append((id(holder.value), id(part)))

    def _commit(self) -> None:
        nodes = self._picture.nodes
        for node, value in self._values.items():
            del nodes[id(node.value)]
            node.value, nodes[id(value)] = value, node
        for node, parts in self._parts.items():
            node.parts = parts
        for node in self._with_floats:
            claim(node)
        for node, content in self._contents.items():
            node.content, node.table = content[0], node.table and content
        if any(node in self._parts for node in self._values):
            self._picture.watch = Watch(nodes.values())
        elif self._parts:
            self._picture.watch.note_values()


def _snapshot(part: Any) -> object:
    return part.detach().clone() if is_instance(part, "torch", "Tensor") else copy_of(part)
