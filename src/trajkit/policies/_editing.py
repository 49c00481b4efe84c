"""Making a Collector's changes to a worker's copies of its policy."""

import collections
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from trajkit._live import deep_copy
from trajkit._live.kinds.generators import is_private_generator
from trajkit._live.kinds.scripts import put_back
from trajkit._live.ownership import reseed
from trajkit._live.script import is_worker
from trajkit.policies._abilities import OwnPolicy
from trajkit.policies._changes import Changes, Edit, Path, copy_of
from trajkit.policies._groups import batched
from trajkit.policies._keys import reseed_keys
from trajkit.policies._parts import ABSENT, Kind, acts, defines, form_of, is_key, part_of, set_part
from trajkit.policies._picture import find_nodes
from trajkit.policies._reach import Reach, is_memoized
from trajkit.policies._resets import is_lane_state
from trajkit.policies._seeding import seed_classes
from trajkit.policies._tables import unpacked

Trail = list[Any]
"""The objects along a path, from the policy on. It is empty if the path leads nowhere."""


Copies = Sequence[tuple[object, object]]
"""Pairs of a worker's policy, or one inside it, and a further copy that the worker has made."""


def edit_policy(
    changes: Changes,
    policy: object,
    copies: Copies = (),
    widths: Mapping[int, int] = {},
    next_seed: Callable[[], int] | None = None,
) -> None:
    """Change a policy and its copies in place. All else in them stays as acting has left it.

    Args:
        changes: Their edits are made, and then their parameters are loaded.
        policy: The worker's.
        copies: Besides those that wrappers make.
        widths: By the id of each policy or copy that is in mid-episode, its number of lanes.
        next_seed: For the policies and generators that arrive. None outside a worker, where the
            classes and functions are the user's own, and what they hold is left alone.
    """

    def is_own(trail: Trail) -> bool:
        if next_seed is None and any(isinstance(each, type | types.FunctionType) for each in trail):
            return False
        return bool(trail)

    for part, _ in changes.links if next_seed is not None else ():
        if isinstance(part, type):  # it came with the whole policy, and the edits say what is new
            put_back(part)
    if edits := changes.edits:
        paths = [edit[0] for edit in edits] + [path for _, path in changes.links]
        found = list(_trails(policy, paths, copies, widths := dict(widths)))
        kept = {
            index
            for index, (_, key, _, _, mark) in enumerate(edits)
            for trails in (() if mark is None else found)
            if _width(trail := trails[index], widths)
            and is_lane_state(part_of(trail[-1], key), mark)
        }
        for trails in found:
            memo = {id(each): each for each in changes.shared}
            linked = zip(changes.links, trails[len(edits) :])
            memo |= {id(part): trail[-1] for (part, _), trail in linked if trail}
            chosen = [
                (trail, edit)
                for index, (trail, edit) in enumerate(zip(trails, edits))
                if is_own(trail) and index not in kept and not _is_the_users(changes, index, trail)
            ]
            _apply(chosen, memo, changes.shared, widths, next_seed)
    if changes.policy is not None and next_seed is not None:
        seed_classes(policy, next_seed)
    for path, _, _, values, _ in changes.parameters:
        for (trail,) in _trails(policy, [path], copies, {}):
            if is_own(trail):
                trail[-1].set_param_values(copy_of(values))


def _trails(
    policy: object, paths: Sequence[Path | None], copies: Copies, widths: dict[int, int]
) -> Iterator[list[Trail]]:
    """Where the paths lead in the policy, and in each copy. Wrappers' copies join `widths`."""
    trails = [_follow(policy, path) for path in paths]
    yield trails
    layers = {id(each): each for trail in trails for each in trail if isinstance(each, OwnPolicy)}
    if not (layers or copies):
        return
    inner = [(own._next_layer(), copy) for own in layers.values() for copy in own._copies()]
    widths |= {id(each): 1 for pair in inner for each in pair if widths}
    places: dict[int, list[Path | None]] = {}
    for original, copy in [*copies, *inner]:
        if original is policy:
            places[id(original)] = list(paths)
        elif id(original) not in places:
            nodes = find_nodes(original, with_code=False)
            ends = [nodes.get(id(trail[-1])) if trail else None for trail in trails]
            places[id(original)] = [None if end is None else end.path for end in ends]
        yield from _trails(copy, places[id(original)], (), widths)


def _width(trail: Trail, widths: Mapping[int, int]) -> int:
    return next((widths[id(each)] for each in reversed(trail) if id(each) in widths), 0)


def _follow(policy: object, path: Path | None) -> Trail:
    trail = [policy]
    for key in path or ():
        trail.append(part_of(trail[-1], key))
    is_holder = trail[-1] is not ABSENT and trail[-1] is not None
    return trail if path is not None and is_holder else []


def _is_the_users(changes: Changes, index: int, trail: Trail) -> bool:
    """Whether a `__deepcopy__` has left the worker with the very object that was changed."""
    if not changes.originals or changes.edits is None:
        return False
    holder, part = changes.originals[index]
    own = part_of(trail[-1], changes.edits[index][1])
    return id(trail[-1]) == holder or id(own) == part


def _apply(
    edits: list[tuple[Trail, Edit]],
    memo: dict[int, object],
    shared: Sequence[object],
    widths: Mapping[int, int],
    next_seed: Callable[[], int] | None,
) -> None:
    playing = {id(each): each for trail, _ in edits if _width(trail, widths) for each in trail}
    stateful = [own for own in playing.values() if defines(own, "get_state", "set_state")]
    states = [deep_copy(own.get_state()) for own in stateful]
    left, keys = [], set[int]()
    for trail, (_, key, action, value, _) in edits:
        if action == "forget":
            _forget(trail[-1], cast(Collection[str], value) if next_seed else ())
        elif action == "fill" and isinstance(value, tuple):
            _load(trail[-1], key, unpacked(value))
        elif action != "fill" or not _fill(trail[-1], key, value):
            left.append((trail, key, action, part_of(value, key) if action == "take" else value))
    values = [ABSENT if action == "delete" else value for _, _, action, value in left]
    arrays = [id(each) for each in values if type(each) not in (bool, int, float, str)]
    if len(set(arrays) - memo.keys()) == len(arrays) == sum(map(_is_numeric, values)):
        values = list(map(copy_of, values))
    else:
        memo[id(ABSENT)], known = ABSENT, set(memo)
        values = deep_copy(values, memo, shared)
        if next_seed is not None:
            _seed(arrivals := [each for key, each in memo.items() if key not in known], next_seed)
            keys.update(map(id, filter(is_key, arrivals)))
    for (trail, key, _, _), value in zip(left, values):
        old = part_of(trail[-1], key)
        set_part(trail[-1], key, value)
        if acts(value) and (n_lanes := _width(trail, widths)):
            _take_over(old, value, n_lanes)
        for each in () if type(value) is float else trail:
            if isinstance(each, OwnPolicy):
                each._forget()
    if keys and next_seed is not None:
        policy = edits[0][0][0]
        reseed_keys(policy, find_nodes(policy, is_worker()).values(), next_seed(), keys)
    for own, state in zip(stateful, states):
        if state is not None:
            own.set_state(state)


def _forget(policy: object, names: Collection[str]) -> None:
    for each in Reach(policy, enters_packages=False).found:
        if is_memoized(each) and each.__wrapped__.__name__ in names:
            each.cache_clear()


def _fill(holder: object, key: object, values: Any) -> bool:
    """Write into the worker's own array, if it can take them, so that all its users see them."""
    own = part_of(holder, key)
    if type(own) is not type(values) or form_of(own, Kind.ARRAY) != form_of(values, Kind.ARRAY):
        return False
    if isinstance(own, np.ndarray):
        if own.flags.writeable:
            own[...] = values
        return own.flags.writeable
    if own.layout != sys.modules["torch"].strided or own.is_inference() or 0 in own.stride():
        return False
    if own.device != values.device:
        return False
    own.detach().copy_(values.detach())
    return True


def _is_numeric(value: object) -> bool:
    return type(value) is np.ndarray and not value.dtype.hasobject


def _load(holder: object, key: object, entries: object) -> None:
    """Likewise for a container."""
    own = part_of(holder, key)
    if isinstance(own, dict) and isinstance(entries, dict):
        own.clear()
        own.update(entries)
    elif isinstance(own, list | collections.deque) and type(own) is type(entries):
        own.clear()
        own.extend(entries)
    else:
        set_part(holder, key, entries)
    if isinstance(holder, OwnPolicy):
        holder._forget()


def _seed(arrivals: list[object], next_seed: Callable[[], int]) -> None:
    """All workers get the same objects, and must not draw the same numbers from them."""
    if generators := list(filter(is_private_generator, arrivals)):
        reseed(generators, next_seed())
    for each in reversed(arrivals):
        if acts(each):
            batched(each).seed(next_seed())  # type: ignore[arg-type]


def _take_over(old: Any, new: Any, n_lanes: int) -> None:
    """Start a policy that the user's own holds, in the episodes that are open."""
    is_batched = hasattr(new, "get_actions")
    before, adapted = batched(old) if acts(old) else None, batched(new)
    state = None if before is None else before.get_state()
    adapted.reset(np.ones(n_lanes if is_batched else 1, bool))
    if before is not None and adapted.can_take_over(before, state):
        adapted.set_state(state)
