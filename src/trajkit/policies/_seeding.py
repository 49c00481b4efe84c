"""Seeds for the parts of a policy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trajkit._live.kinds.envs import reachable
from trajkit._live.kinds.generators import is_private_generator
from trajkit._live.kinds.scripts import is_kept
from trajkit._live.ownership import is_space, reseed
from trajkit._live.script import is_worker
from trajkit._state import Stateful
from trajkit.data import EnvSpec
from trajkit.data._shared import columns, kind_of, map_space
from trajkit.policies._effects import with_inner
from trajkit.policies._keys import reseed_keys
from trajkit.policies._parts import Kind, acts, defines
from trajkit.policies._parts import kind_of as kind_of_part
from trajkit.policies._picture import find_nodes, is_shareable
from trajkit.policies._reach import Reach

_SPACE_METHODS = ("sample", "contains", "seed")


def child_seeds(seed: int, count: int) -> list[int]:
    """`count` unrelated seeds from one. A larger count extends the list."""
    return (np.random.SeedSequence(seed).generate_state(count) >> 1).tolist()


def seed_policy(policy: Any, seed: int) -> None:
    """Call its `seed`, and reseed what that would miss, or its copies would all draw alike."""
    has_method = callable(getattr(policy, "seed", None))  # it may keep a number under that name
    if not has_method or (isinstance(policy, Stateful) and not defines(policy, "seed")):
        nodes = [
            node
            for node in find_nodes(policy, with_code=is_worker()).values()
            if not (has_method and any(n.path and acts(n.value) for n in (node, *node.holders())))
        ]
        reseed([node.value for node in nodes if is_private_generator(node.value)], seed)
        reseed_keys(policy, nodes, seed)
    policy.seed(seed) if has_method else _seed_held_spaces(policy, seed)


def seed_classes(policy: object, next_seed: Callable[[], int]) -> None:
    """A script's class that is sent again may bring new copies of generators that it uses."""
    nodes = find_nodes(policy, with_code=True).values() if is_worker() else ()
    found = (n for n in nodes if is_private_generator(n.value) and not is_kept(n.value))
    if used := [n.value for n in found if any(isinstance(own.value, type) for own in n.holders())]:
        reseed(used, next_seed())


def _seed_held_spaces(policy: object, seed: int) -> None:
    held = list(getattr(policy, "__dict__", {}).values())
    held += [each.action_space for each in held if hasattr(each, "action_space")]
    spaces = [each for each in held if all(hasattr(each, name) for name in _SPACE_METHODS)]
    spaces += [each for each in _sampled_spaces(policy) if not any(each is own for own in spaces)]
    for space, own in zip(spaces, child_seeds(seed, len(spaces))):
        if not isinstance(space, type):
            _seed_space(space, own)


def _sampled_spaces(policy: object) -> list[object]:
    """Those that its code leads to. One that a copy shares with the user keeps a seed it has."""
    reach = Reach(policy, enters_packages=False, skims=True)
    if not any("sample" in code.co_names for code in with_inner(reach.codes)):
        return []
    specs = [each for each in reach.found if isinstance(each, EnvSpec)]
    found = {id(each): each for each in (*reach.found, *(spec.action_space for spec in specs))}
    spaces = [each for each in found.values() if is_space(type(each))]
    if is_worker() or not spaces:
        return spaces
    shared = [own for own in reach.found if is_shareable(own) or kind_of_part(own) is Kind.SAMPLER]
    held = set(map(id, reachable([policy], shared)))
    return [each for each in spaces if id(each) in held or getattr(each, "_np_random", 0) is None]


def _seed_space(space: Any, seed: int) -> None:
    try:
        space.seed(seed)
    except TypeError:
        if kind_of(space) not in ("dict", "tuple"):
            raise
        # gym's Dict and Tuple expect a list from each part's `seed`, and Gymnasium's give an int.
        parts = [part for _, part in columns.leaves(map_space(lambda leaf: leaf, space))]
        for part, own in zip(parts, child_seeds(seed, len(parts))):
            part.seed(own)
