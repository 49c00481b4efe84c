"""Reseeding the JAX keys that a policy advances as it acts.

A key cannot change, so it is replaced in its holder. One that acting only reads is a constant of
the policy, as for fixed random features, and stays.
"""

import dis
import itertools
import sys
import types
from collections.abc import Collection, Hashable, Iterable
from typing import TYPE_CHECKING, cast

import numpy as np

from trajkit._state import cached
from trajkit.policies._effects import with_inner, written_by
from trajkit.policies._node import Node
from trajkit.policies._parts import Kind, is_key, part_of, set_part
from trajkit.policies._reach import ACTING, Reach

if TYPE_CHECKING:
    from jax import Array


def reseed_keys(
    policy: object, holders: Iterable[Node], seed: int, only: Collection[int] | None = None
) -> None:
    """Replace those among the parts of `holders`, or `only` those with these ids."""
    parts = (each for node in holders for each in _keys_in(node)) if "jax" in sys.modules else ()
    places = [(node, name) for node, name in parts if only is None or id(node.parts[name]) in only]
    if not places:
        return
    codes = with_inner(Reach(policy, (*ACTING, "reset"), enters_packages=False).codes)
    if not any({"random", "split", "fold_in"}.intersection(code.co_names) for code in codes):
        return
    for index, (node, name) in enumerate(places):
        if _is_written(node, name, codes):
            _put(node, name, _fresh(node.parts[name], np.random.SeedSequence([seed, 0, index + 1])))


def _keys_in(node: Node) -> list[tuple[Node, Hashable]]:
    return [(node, name) for name, part in node.parts.items() if is_key(part)]


def _is_written(holder: Node, name: Hashable, codes: list[types.CodeType]) -> bool:
    """By its own name; or as a field of a state that is written, as in `state._replace(key=k)`."""
    if holder.kind in (Kind.OBJECT, Kind.CODE):
        own = _methods_of(holder.value if isinstance(holder.value, type) else holder.cls)
        if name in written_by(code for code in codes if code in own or name not in _of_self(code)):
            return True
    if isinstance(name, int) and hasattr(holder.cls, "_fields"):
        name = holder.value._fields[name]
    is_set = isinstance(name, int) or any(name in _fields_set_by(code) for code in codes)
    outer = holder.parent
    return is_set and outer is not None and _is_written(outer, holder.path[-1], codes)


def _methods_of(cls: type) -> list[types.CodeType]:
    values = [each for base in cls.__mro__ for each in vars(base).values()]
    values = [each.fget if isinstance(each, property) else each for each in values]
    for each in values:  # which grows
        if isinstance(each, types.FunctionType) and hasattr(each, "__wrapped__"):
            values.append(each.__wrapped__)
    return with_inner(each.__code__ for each in values if isinstance(each, types.FunctionType))


@cached
def _of_self(code: types.CodeType) -> frozenset[str]:
    """The attributes that it assigns on `self`. Another object may have one of the same name."""
    ops = itertools.pairwise(dis.get_instructions(code))
    stores = (pair for pair in ops if pair[1].opname == "STORE_ATTR")
    return frozenset(store.argval for load, store in stores if load.argrepr.endswith("self"))


@cached
def _fields_set_by(code: types.CodeType) -> frozenset[object]:
    """The names in `x["name"] = ...`, `f(name=...)` and `{"name": ..., "other": ...}`."""
    ops = itertools.pairwise(dis.get_instructions(code))
    stored = (load.argrepr for load, store in ops if store.opname == "STORE_SUBSCR")
    names = (each for each in code.co_consts if isinstance(each, tuple))
    return frozenset[object](text.strip("'") for text in stored).union(*names)


def _fresh(key: "Array", sequence: np.random.SeedSequence) -> object:
    jax = sys.modules["jax"]
    data = jax.random.key_data(key) if (is_typed := key.dtype != np.uint32) else key
    words = jax.numpy.asarray(sequence.generate_state(data.size).reshape(data.shape))
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key)) if is_typed else words


def _put(holder: Node, name: Hashable, value: object) -> None:
    if not (isinstance(holder.value, tuple) and holder.parent):
        return set_part(holder.value, name, value)
    parts = list(part_of(holder.parent.value, holder.path[-1]))
    parts[cast(int, name)] = value
    _put(holder.parent, holder.path[-1], getattr(holder.cls, "_make", holder.cls)(parts))
