"""The edits that lead from one picture of a policy to the next."""

from collections.abc import Hashable, Iterator, Sequence

from trajkit._state import slot_names
from trajkit.policies._changes import Action, Edit, Path
from trajkit.policies._parts import (
    ABSENT,
    Kind,
    acts,
    content_of,
    defines,
    empty_hooks,
    form_of,
    is_instance,
    is_plain,
    parts_of,
)
from trajkit.policies._picture import Node, Picture, are_equal, mark_of, uses_variables


class Difference:
    """Pairs each new node with the old one that it continues, and edits the parts that differ.

    An object continues itself. Otherwise it continues one of the same form in the same place, so
    that a worker keeps what it has written there, unless it is a policy or a module.

    Args:
        old: The policy as the workers have it.
        new: The policy as it is.
        is_loaded: Whether `old` is of a copy, so that no object need be in both.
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
        is_loaded: bool = False,
        known: Sequence[tuple[object, Path]] | None = (),
    ) -> None:
        self._old, self._new = old, new
        self._is_loaded, self._pairs_policies = is_loaded, known is None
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
            for key, part in node.parts.items():
                self._pair_parts(self.pairs[node].parts.get(key, ABSENT), part)
        for node in new.nodes.values():
            if node in self.pairs:
                self._compare(self.pairs[node], node)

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

    def _pair_parts(self, old: object, new: object) -> bool:
        """Whether a worker's part can stay, so that at most its own parts or content change."""
        before, now = self._old.nodes.get(id(old)), self._new.nodes.get(id(new))
        if before is None or now is None:
            return are_equal(old, new) or (now is not None and now.kind is Kind.SAMPLER)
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
        if old.value is new.value:
            return True
        if new.kind is Kind.FROZEN:
            return all(map(self._pair_parts, old.parts.values(), new.parts.values()))
        if new.kind is Kind.CODE and not new.parts:
            return not (isinstance(new.value, type) or uses_variables(new.value))
        if new.kind is Kind.FIXED:
            is_copied = self._is_loaded and not any(new.value is own for own in self._new.shared)
            return is_copied and self._old.digest(old.value) == self._new.digest(new.value)
        return self._is_loaded or old.cls is new.cls

    def _compare(self, old: Node, new: Node) -> None:
        for key, part in new.parts.items():
            before, node = old.parts.get(key, ABSENT), self._new.nodes.get(id(part))
            if not self._pair_parts(before, part):
                self._add(old, new, key, "set", part)
            elif node and node.kind is Kind.ARRAY and node.content != self.pairs[node].content:
                self._add(old, new, key, "fill", part)
        for key, part in new.hidden.items():
            is_replaced = not self._is_loaded and not are_equal(old.hidden.get(key, ABSENT), part)
            if is_replaced or old.content != new.content:
                self._add(old, new, key, "take", new.value)
        for key in [*old.parts, *old.hidden]:
            if key not in new.parts and key not in new.hidden:
                hooks = empty_hooks(new.value).get(str(key))
                self._add(old, new, key, "delete" if hooks is None else "set", hooks)

    def _add(self, old: Node, new: Node, key: Hashable, action: Action, value: object) -> None:
        self.edits.append((old.path, key, action, value, _mark(self._old, old, key)))
        self.originals.append((id(new.value), id(value)))


def retouch(
    picture: Picture, changed: list[Node]
) -> tuple[list[Edit], list[tuple[int, int]]] | None:
    """Bring a picture up to date, if only plain values and the contents of arrays have changed.

    It gives the `edits` and `originals` that a Difference would, in a fraction of the time.
    Otherwise it gives None, and leaves the nodes as they were.
    """
    found: list[tuple[Node, Hashable, Action, object]] = []
    filled = {id(node.value): node for node in changed if node.kind is Kind.ARRAY}
    if any(node.form[0] != form_of(node.value, node.kind) for node in filled.values()):
        return None
    for node in changed:
        if node.kind is Kind.ARRAY:
            continue
        if node.kind not in (Kind.OBJECT, Kind.DICT) or node.hidden or node.content:
            return None
        parts = parts_of(node.value, node.kind, picture.has_code)
        if list(parts) != list(node.parts) or slot_names(type(node.value)):
            return None
        for (key, old), new in zip(node.parts.items(), parts.values()):
            if old is not new and not are_equal(old, new):
                if not (is_plain(old) and is_plain(new)) or callable(new):  # it may reach more
                    return None
                found.append((node, key, "set", new))
    for node in picture.nodes.values() if filled else ():
        found += [(node, key, "fill", own) for key, own in node.parts.items() if id(own) in filled]
    edits = [(node.path, key, *how, _mark(picture, node, key)) for node, key, *how in found]
    for node, key, _, value in found:
        node.parts[key] = value
    for node in filled.values():
        node.content = content_of(node.value)
    return edits, [(id(node.value), id(value)) for node, _, _, value in found]  # type: ignore[return-value]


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


def _mark(picture: Picture, holder: Node, key: Hashable) -> object:
    """That of a part, if it may be the state of episodes in a policy that does not show it."""
    if holder.path[-1:] in (("_buffers",), ("_parameters",)) or holder.kind is Kind.SCRIPTED:
        return None
    policy = next((each for each in (holder, *holder.holders()) if acts(each.value)), None)
    if not policy or not defines(policy.value, "reset"):
        return None
    if defines(policy.value, "get_state", "set_state"):
        return None
    part = holder.parts.get(key, holder.hidden.get(key, ABSENT))
    is_setting = isinstance(part, float | str) and hasattr(policy.value, "get_actions")
    if is_setting or str(key).startswith(".") or "_hooks" in str(key):
        return None
    path = *holder.path[len(policy.path) :], key
    if part is None or part is ABSENT or picture.resets(policy, path):
        return mark_of(part, picture.nodes)
    return tuple(part.shape) if hasattr(part, "shape") else None  # acting may size it for its lanes
