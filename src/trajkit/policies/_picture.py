"""What a policy held at one moment, and a quick test of whether it still does."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import operator
import pickle
import sys
import types
import zlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from trajkit._live.kinds.origins import origin, pickling_classes
from trajkit._live.reducing import Purpose
from trajkit._state import KEY, cached, is_ours, slot_names
from trajkit.policies._changes import Path
from trajkit.policies._parts import (
    ABSENT,
    Kind,
    Parts,
    code_parts,
    content_of,
    defines,
    empty_hooks,
    form_of,
    is_fixed,
    is_instance,
    is_plain,
    kind_of,
    parts_of,
)
from trajkit.policies._reach import Reach, is_bulk

T = TypeVar("T")

_chain = itertools.chain.from_iterable


@dataclasses.dataclass(slots=True, eq=False)
class Node:
    """An object in a policy that is not plain.

    Attributes:
        value: The object itself, which may have changed since.
        cls: Its class.
        kind: How it is looked at.
        parent: The first holder that it was found in, or None.
        path: Leads to it through that holder.
        parts: What it held.
        form: As `form_of` gave.
        content: An array's bytes, or a digest of what only its pickle shows.
        hidden: The attributes that a policy's own way of pickling leaves out or converts.
        parameters: As `pickled_parameters` gave, for a policy with that method of its own.
    """

    value: Any
    cls: type
    kind: Kind
    parent: "Node | None"
    path: Path
    parts: Parts
    form: Any
    content: bytes | None = None
    hidden: Parts = dataclasses.field(default_factory=dict)
    parameters: object = None

    @property
    def name(self) -> str:
        return ".".join(["policy", *(str(key).lstrip(".") for key in self.path)])

    def holders(self) -> Iterator["Node"]:
        """Its parent, and so on up to the policy."""
        node = self.parent
        while node is not None:
            yield node
            node = node.parent


def find_nodes(
    policy: object,
    with_code: bool,
    kind_of: Callable[[object], Kind] = kind_of,
    unused: Kind = Kind.FIXED,
) -> dict[int, Node]:
    """The nodes by id, nearest first, as yet without content.

    Bulk that acting cannot reach is of the kind `unused`, and is not looked into.
    """
    reach: Reach | None = None
    nodes: dict[int, Node] = {}
    queue: collections.deque[Node] = collections.deque()

    def add(value: object, kind: Kind, parent: Node | None, path: Path) -> None:
        parts = parts_of(value, kind, with_code)
        nodes[id(value)] = node = Node(
            value, type(value), kind, parent, path, parts, form_of(value, kind)
        )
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
                continue
            if is_bulk(value, node.value, key) and (reach := reach or Reach(policy)).misses(
                value, [each.value for each in (node, *node.holders())]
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
    """

    def __init__(self, policy: object, is_here: bool, unsent: Collection[int] = ()) -> None:
        def seen_kind(value: object) -> Kind:
            is_shared = id(value) in unsent or (is_here and _is_shareable(value))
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
        self._resets: dict[Node, Reach] = {}
        self._polls: list[tuple[Node, Callable[[], object], object]] = []
        watched = [(n, each) for n in nodes for each in self._watch(n, not is_here, not has_torch)]
        self._empty = [each for _, each in watched if not len(each)]
        self._full = [each for _, each in watched if len(each)]
        self._dicts = [each for each in self._full if isinstance(each, dict)]
        self._views = [each.values() if isinstance(each, dict) else each for each in self._full]
        self._sizes, self._keys = list(map(len, self._full)), list(_chain(self._dicts))
        self._values = list(_chain(self._views))
        self._objects = [node.value for node in nodes if node.kind is Kind.OBJECT]
        self._classes = list(map(type, self._objects))
        self._owners = list(_chain(itertools.repeat(node, len(each)) for node, each in watched))

    def changed_nodes(self) -> list[Node] | None:
        """Those that may have changed since the last call, or None if keys or classes have.

        For a small network it takes microseconds.
        """
        if (
            any(map(len, self._empty))
            or list(map(len, self._full)) != self._sizes
            or list(_chain(self._dicts)) != self._keys
            or list(map(type, self._objects)) != self._classes
        ):
            return None
        changed: list[Node] = []
        if not all(map(operator.is_, _chain(self._views), self._values)):
            old, self._values = self._values, list(_chain(self._views))
            changed += itertools.compress(self._owners, map(operator.is_not, old, self._values))
        for index, (node, read, seen) in enumerate(self._polls):
            if (now := read()) != seen:
                self._polls[index] = node, read, now
                changed.append(node)
        return changed and list(dict.fromkeys(changed))

    def largest_part(self) -> str:
        """The name of the node with the most parts, for messages."""
        return max(self.nodes.values(), key=lambda node: len(node.parts)).name

    def resets(self, policy: Node, path: Path) -> bool:
        """Whether the `reset` of a policy in it may touch what this path from there leads to."""
        if policy not in self._resets:
            self._resets[policy] = Reach(policy.value, ["reset"])
        return self._resets[policy].mentions(path)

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

    def _watch(self, node: Node, with_code: bool, asks_for_parameters: bool) -> list[Any]:
        """Note its content, and how to poll it. Returns the containers that show other changes."""
        value, kind = node.value, node.kind
        if kind is Kind.ARRAY:
            node.content = self._poll(node, content_of, value)
            self._poll(node, form_of, value, kind)
        elif kind is Kind.OPAQUE:
            node.content = self._poll(node, self.digest, value)
        has_slots = kind is Kind.OBJECT and slot_names(type(value))
        if has_slots or kind is Kind.SCRIPTED or (kind is Kind.CODE and with_code):
            read = functools.partial(parts_of, value, kind, with_code)
            self._poll(node, _has_same_parts, read, read())
        if kind is not Kind.OBJECT:
            return [value] if kind in (Kind.DICT, Kind.LIST, Kind.SET) else []
        if asks_for_parameters and defines(value, "get_param_values", "set_param_values"):
            node.parameters = self._poll(node, pickled_parameters, value)
        elif _pickles_in_its_own_way(type(value)) and _other_state(node):
            node.content = self._poll(node, lambda: self.digest(_other_state(node)))
        return [getattr(value, "__dict__", ()), *empty_hooks(value).values()]

    def _poll(self, node: Node, read: Callable[..., T], *arguments: object) -> T:
        self._polls.append((node, functools.partial(read, *arguments), seen := read(*arguments)))
        return seen


def pickled_parameters(policy: Any) -> object:
    """What stands for the result of its `get_param_values`, in comparisons."""
    if (values := policy.get_param_values()) is None:
        return None
    try:
        return pickle.dumps(values)
    except Exception:  # in this process they need only be copied
        return object()


def mark_of(value: Any, earlier: Mapping[int, Node], depth: int = 3) -> object:
    """Plain data for the numbers and arrays in a value, as they were in any `earlier` nodes."""
    node, kind = earlier.get(id(value)), kind_of(value)
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if kind is Kind.ARRAY and not _is_shareable(value):
        return zlib.crc32(node.content or b"" if node else content_of(value))
    if depth and (kind in (Kind.DICT, Kind.LIST) or isinstance(value, tuple)):
        parts = node.parts if node else dict(value if kind is Kind.DICT else enumerate(value))
        return [mark_of(each, earlier, depth - 1) for each in parts.values()]
    return "absent" if value is ABSENT else value is None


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


def _is_shareable(value: object) -> bool:
    """`isinstance` also knows the parameters that are of a subclass of Tensor."""
    if is_instance(value, "torch", "Tensor"):
        return isinstance(value, sys.modules["torch"].nn.Parameter)
    return is_instance(value, "trajkit", "ReplayBuffer") or is_instance(value, "trajkit", "Params")


@cached
def _pickles_in_its_own_way(cls: type) -> bool:
    theirs = [base for base in pickling_classes(cls) if origin(base)[0] != "torch"]
    return any(not is_ours(base) for base in theirs)


def _pickled_state(value: Any) -> dict[Any, object]:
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
