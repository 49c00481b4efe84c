"""A quick test of whether the containers in a policy still hold the same objects."""

import itertools
import operator
from collections.abc import Collection
from typing import Any

from trajkit._live.kinds.origins import origin
from trajkit.policies._node import Node
from trajkit.policies._parts import Kind, empty_hooks, is_plain

_chain = itertools.chain.from_iterable


class Watch:
    """On the attributes of the nodes' objects, and the entries of their dicts, lists and sets.

    It runs before every batch, and most of what it sees is torch's bookkeeping. That is compared
    with `==`, which is several times as fast as `is`: a stock layer with an equal part acts the
    same, until that part changes, and is then no longer equal.
    """

    def __init__(self, nodes: Collection[Node]) -> None:
        self._empty: list[Collection[object]] = []
        torchs: list[tuple[Node, dict[str, object]]] = []
        others: list[tuple[Node, Collection[object]]] = []
        for node in nodes:
            if node.kind is Kind.OBJECT:
                own: Any = getattr(node.value, "__dict__", ())
                self._empty += empty_hooks(node.value).values()
                is_torchs = origin(node.cls)[0] == "torch"
            elif node.kind in (Kind.DICT, Kind.LIST, Kind.SET):
                own, is_torchs = node.value, node.path[-1:] == ("_parameters",)
            else:
                continue
            if own:
                (torchs if is_torchs and isinstance(own, dict) else others).append((node, own))
            else:
                self._empty.append(own)
        self._layers, self._torchs = [node for node, _ in torchs], [own for _, own in torchs]
        self._copies = [own.copy() for own in self._torchs]
        self._others = [own for _, own in others]
        self._owners = [node for node, own in others for _ in own]
        self._dicts = [own for own in self._others if isinstance(own, dict)]
        self._views = [own.values() if isinstance(own, dict) else own for own in self._others]
        self._objects = [node.value for node in nodes if node.kind is Kind.OBJECT]
        self._layout = self._read_layout()
        self.note_values()

    def note_values(self) -> None:
        """Take those that the containers have now as the ones to compare with."""
        self._values = list(_chain(self._views))

    def changed_holders(self) -> dict[Node, Any] | None:
        """As keys, the nodes in which a part is another object. None if keys or classes differ."""
        if any(self._empty) or self._read_layout() != self._layout:
            return None
        changed: dict[Node, Any] = {}
        if not all(map(operator.is_, _chain(self._views), self._values)):
            is_new = map(operator.is_not, _chain(self._views), self._values)
            changed = dict.fromkeys(itertools.compress(self._owners, is_new))
        try:
            if self._torchs == self._copies:
                return changed
        except (RuntimeError, TypeError, ValueError):  # it came to two tensors
            return None
        for node, own, before in zip(self._layers, self._torchs, self._copies):
            new = [value for key, value in own.items() if before.get(key) is not value]
            if own.keys() != before.keys() or not all(map(is_plain, new)):
                return None
            if new:
                changed[node] = None
                before.update(own)
        return changed

    def _read_layout(self) -> list[object]:
        return [*map(len, self._others), *map(type, self._objects), *_chain(self._dicts)]
