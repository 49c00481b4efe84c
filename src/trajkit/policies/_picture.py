"""What a policy held at one moment, and a quick test of whether it still does."""

import collections
import functools
import hashlib
import pickle
import sys
import types
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

from trajkit._live.kinds.origins import origin, pickling_classes
from trajkit._live.reducing import Purpose
from trajkit._state import KEY, cached, is_ours, slot_names
from trajkit.policies._assignments import claim_floats, entries_of
from trajkit.policies._changes import Path
from trajkit.policies._node import Node
from trajkit.policies._parts import (
    ABSENT,
    Kind,
    Parts,
    code_parts,
    content_of,
    contents_of,
    defines,
    form_of,
    is_fixed,
    is_instance,
    is_plain,
    kind_of,
    parts_of,
)
from trajkit.policies._reach import Reach, is_large
from trajkit.policies._tables import Table, packed
from trajkit.policies._watch import Watch

T = TypeVar("T")


def find_nodes(
    policy: object,
    with_code: bool,
    kind_of: Callable[[object], Kind] = kind_of,
    unused: Kind = Kind.FIXED,
) -> dict[int, Node]:
    """The nodes by id, nearest first. Of their content, they have only the tables.

    Bulk that acting cannot reach is of the kind `unused`, and is not looked into.
    """
    reach: Reach | None = None
    nodes: dict[int, Node] = {}
    queue: collections.deque[Node] = collections.deque()

    def add(value: object, kind: Kind, parent: Node | None, path: Path) -> None:
        is_container = kind is Kind.DICT or kind is Kind.LIST
        table = packed(value) if is_container and is_large(value) else None
        kind = Kind.TABLE if table else kind
        parts, form = parts_of(value, kind, with_code), form_of(value, kind)
        nodes[id(value)] = node = Node(value, type(value), kind, parent, path, parts, form)
        node.table, node.content = table, table and table[0]
        if kind is Kind.ARRAY:  # in another process, all are on the CPU
            node.form = node.form, None if with_code else getattr(value, "device", None)
        if kind is Kind.OBJECT and _pickles_in_its_own_way(type(value)):
            state = _pickled_state(value)
            names = [name for name in getattr(value, "__dict__", ()) if name in parts]
            node.hidden = {k: parts.pop(k) for k in names if state.get(k, ABSENT) is not parts[k]}
        queue.append(node)

    add(policy, kind_of(policy), None, ())
    while queue:
        node = queue.popleft()
        for key, value in node.parts.items():
            if id(value) in nodes:
                nodes[id(value)].is_held_twice = True
            elif is_large(value) and (reach := reach or Reach(policy)).misses(
                value, key, [each.value for each in (node, *node.holders())]
            ):
                add(value, unused, node, (*node.path, key))
            elif (kind := kind_of(value)) is not Kind.PLAIN:
                add(value, kind, node, (*node.path, key))
    return nodes


class Picture:
    """A policy as it was when this was made.

    Args:
        policy: Any.
        is_here: Whether its copies are in this process. They then share its torch parameters and
            replay buffers, the bulk that acting cannot reach, and its classes and the variables
            that its functions use.
        unsent: The ids of objects that cannot be copied, and so are shared or left out.

    Attributes:
        nodes: By the id of their value.
        root: That of the policy.
        has_code: Whether the nodes' parts are those `with_code`.
        shared: The objects that copies are to use themselves.
        may_change_unseen: Whether it depends on something that it shares with its copies.
        watch: On its containers.
        reset_codes: By policy, the code that its `reset` leads to, once that has been needed.
    """

    def __init__(self, policy: object, is_here: bool, unsent: Collection[int] = ()) -> None:
        def seen_kind(value: object) -> Kind:
            is_shared = id(value) in unsent or (is_here and is_shareable(value))
            return unseen if is_shared else kind_of(value)

        unseen = Kind.FIXED if is_here else Kind.SAMPLER
        self.nodes = find_nodes(policy, not is_here, seen_kind, unseen)
        nodes = self.nodes.values()
        self.has_code = not is_here
        self.root = self.nodes[id(policy)]
        self.shared = [n.value for n in nodes if n.kind is Kind.FIXED and not is_fixed(n.value)]
        functions = (node.value for node in nodes if is_here and node.kind is Kind.CODE)
        self.may_change_unseen = bool(self.shared) or any(map(uses_variables, functions))
        # Loading parameters into a copy would write to those that it shares.
        has_torch = any(is_instance(node.value, "torch", "Parameter") for node in nodes)
        self.reset_codes: dict[Node, list[types.CodeType]] = {}
        self._polls: list[tuple[Node, functools.partial[Any], object]] = []
        self._arrays = [node for node in nodes if node.kind in (Kind.ARRAY, Kind.TABLE)]
        self._by_device: dict[object, list[Node]] = {}
        for node in self._arrays:
            if str(device := getattr(node.value, "device", "cpu")) != "cpu":
                self._by_device.setdefault(device, []).append(node)
        for node in nodes:
            self._note(node, not is_here, not has_torch)
        self.watch = Watch(nodes)

    def changed_nodes(self) -> dict[Node, Table | None] | None:
        """Those that may have changed, with the content of arrays and tables as it is now.

        It is None if keys or classes have changed. For a small network it takes microseconds.
        """
        if (changed := self.watch.changed_holders()) is None:
            return None
        fetched: dict[Node, bytes] = {}
        for node in self._arrays:
            if node.kind is Kind.ARRAY and node.form[0] != form_of(node.value, node.kind):
                return None
        for nodes in self._by_device.values():
            fetched.update(zip(nodes, contents_of([node.value for node in nodes])))
        for node in self._arrays:
            if node.kind is Kind.TABLE:
                now = packed(node.value)
            else:
                now = fetched[node] if node in fetched else content_of(node.value), []
            if now is None or now[0] != node.content:
                changed[node] = now
        for index, (node, poll, seen) in enumerate(self._polls):
            if (found := poll()) != seen:
                self._polls[index] = node, poll, found
                changed[node] = None
        return changed

    def take_parameters(self, changed: Collection[Node]) -> list[Node]:
        """Those of the nodes that have parameters, which are noted as they were last polled."""
        for node, poll, seen in self._polls:
            if poll.func is pickled_parameters:
                node.parameters = seen
        return [node for node in changed if node.parameters]

    def largest_part(self) -> str:
        """The name of the node with the most parts, for messages."""
        return max(self.nodes.values(), key=lambda node: len(node.parts)).name

    def digest(self, value: object) -> bytes | None:
        """Of its pickle, in which other nodes count only by their paths. None if it has none."""
        from trajkit._live.pickler import Pickler  # which imports cloudpickle

        def stand_in(part: object) -> str | None:
            node = self.nodes.get(id(part))
            if node is not None and part is not value and node.kind is not Kind.GENERATOR:
                return repr(node.path)
            is_unseen = type(part) is not tuple and kind_of(part) in (Kind.GENERATOR, Kind.SAMPLER)
            return "" if is_unseen else None

        try:
            pickled, _ = Pickler(Purpose.DIGEST, persistent_id=stand_in).dumps(value)  # type: ignore[arg-type]
        except Exception:
            return None
        return hashlib.sha256(pickled).digest()

    def _note(self, node: Node, with_code: bool, asks_for_parameters: bool) -> None:
        """Its content, and how to poll what no container shows."""
        value, kind = node.value, node.kind
        if node.shows_assignments:
            claim(node)
        if kind is Kind.ARRAY:
            node.content = content_of(value)
        elif kind is Kind.OPAQUE:
            node.content = self._poll(node, self.digest, value)
        has_slots = kind is Kind.OBJECT and slot_names(type(value))
        if has_slots or kind is Kind.SCRIPTED or (kind is Kind.CODE and with_code):
            look = functools.partial(parts_of, value, kind, with_code)
            self._poll(node, _has_same_parts, look, look())
        if kind is not Kind.OBJECT:
            return
        if asks_for_parameters and defines(value, "get_param_values", "set_param_values"):
            node.parameters = self._poll(node, pickled_parameters, value)
        elif _pickles_in_its_own_way(type(value)) and _other_state(node):
            node.content = self._poll(node, lambda: self.digest(_other_state(node)))

    def _poll(self, node: Node, read: Callable[..., T], *arguments: object) -> T:
        self._polls.append((node, functools.partial(read, *arguments), seen := read(*arguments)))
        return seen


def claim(node: Node) -> None:
    """Make it so that the next assignment to one of its floats shows."""
    node.claims, entries = claim_floats(node.value), entries_of(node.value)
    for key, own in entries.items() if node.claims else ():
        if type(own) is float and type(old := node.parts.get(key)) is float and are_equal(old, own):
            node.parts[key] = own


def pickled_parameters(policy: Any) -> object:
    """What stands for the result of its `get_param_values`, in comparisons."""
    if (values := policy.get_param_values()) is None:
        return None
    try:
        return pickle.dumps(values)
    except Exception:  # in this process they need only be copied
        return object()


def are_equal(old: object, new: object) -> bool:
    """For values of which at least one is plain."""
    if old is new or type(old) is not type(new) or not (is_plain(old) and is_plain(new)):
        return old is new
    return bool(old == new) or (old != old and new != new)


def uses_variables(code: object) -> bool:
    """Whether it is a function that reads more than its arguments and what can be imported."""
    if not isinstance(code, types.FunctionType):
        return False
    used = (each for key, each in code_parts(code).items() if key != ".defaults" or each)
    return bool(code.__closure__) or not all(is_plain(each) and _is_code(each) for each in used)


def _is_code(value: object) -> bool:
    return callable(value) or isinstance(value, types.ModuleType)


def _has_same_parts(read: Callable[[], Parts], old: Parts) -> bool:
    new = read()
    return new.keys() == old.keys() and all(map(are_equal, old.values(), new.values()))


def is_shareable(value: object) -> bool:
    """`isinstance` also knows the parameters that are of a subclass of Tensor."""
    if is_instance(value, "torch", "Tensor"):
        return isinstance(value, sys.modules["torch"].nn.Parameter)
    return is_instance(value, "trajkit", "ReplayBuffer") or is_instance(value, "trajkit", "Params")


@cached
def _pickles_in_its_own_way(cls: type) -> bool:
    theirs = [base for base in pickling_classes(cls) if origin(base)[0] != "torch"]
    return any(not is_ours(base) for base in theirs)


def _pickled_state(value: object) -> dict[Any, object]:
    """Its attributes as it pickles them. Anything else that it pickles is under other keys."""
    try:
        reduced: tuple[Any, ...] = *value.__reduce_ex__(4), None
    except Exception:  # in this process it need only be copied
        return vars(value)
    _, arguments, state, *_ = reduced
    others: dict[Any, object] = dict(
        enumerate(each for each in arguments if each is not type(value))
    )
    return {**others, **(state if isinstance(state, dict) else {".state": state})}


def _other_state(node: Node) -> list[tuple[Hashable, object]]:
    """What it pickles besides its parts."""
    items = _pickled_state(node.value).items()
    return [(key, each) for key, each in items if key not in node.parts and key != KEY]
