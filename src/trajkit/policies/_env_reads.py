"""Whether a policy's acting looks into an env, as a scripted expert or an action mask does."""

import dis
import inspect
import itertools
import types
from collections.abc import Collection, Iterable, Sequence

from trajkit.policies._effects import effects_of, with_inner, written_by
from trajkit.policies._parts import code_parts
from trajkit.policies._reach import ACTING, Reach

_CONSTANT = ("_space", "spec", "metadata", "np_random", "unwrapped")


def state_read(policy: object, parts: Sequence[object]) -> str | None:
    """An attribute that acting reads of an env, and that depends on what its steps change.

    None if there is none, or if acting sets the env's state too, and so uses it as a model.

    Args:
        policy: Any policy.
        parts: The env, and those that it wraps.
    """
    reach, ids = Reach(policy, ACTING, skims=True), set(map(id, parts))
    if ids.isdisjoint(map(id, reach.found)):
        return None
    holders = {"unwrapped"}
    for each in reach.found:
        is_function = isinstance(each, types.FunctionType)
        held = code_parts(each) if is_function else getattr(each, "__dict__", {})
        holders.update(name for name, part in held.items() if id(part) in ids)
    envs_own = set(_methods(parts, {name for part in parts for name in dir(type(part))}))
    codes = [code for code in with_inner(reach.codes) if code not in envs_own]
    on_env = [each for code in codes for each in effects_of(code) if each.owner in holders]
    read = {name for each in on_env for name in each.mentions}
    if any(_passes_on(code, holders) for code in codes):
        read.update(*map(_read_of_arguments, codes))
    if "get_wrapper_attr" in read:
        read.update(*map(_strings_in, codes))
    if isinstance(policy, types.MethodType) and id(policy.__self__) in ids:
        read.add(policy.__name__)
    read = {name for name in read if not name.endswith(_CONSTANT)}
    changing = written_by(_methods(parts, ["step", "reset"])) | {"ale", "get_attr", "call"}
    if any(hasattr(getattr(part, "data", None), "qpos") for part in parts):  # MuJoCo's
        changing.add("data")
    if changing & {*(each.name for each in on_env), *written_by(_methods(parts, read - {"step"}))}:
        return None
    for name in sorted(read):
        if changing & {name, *(own for code in _methods(parts, [name]) for own in code.co_names)}:
            return name
    return None


def _passes_on(code: types.CodeType, names: Collection[str]) -> bool:
    """Whether it loads one of them for more than an attribute."""
    pairs = itertools.pairwise(effects_of(code))
    return any(not (load.mentions.isdisjoint(names) or after.owner) for load, after in pairs)


def _read_of_arguments(code: types.CodeType) -> set[str]:
    """The attributes that it loads of them, or may load with `getattr`."""
    arguments = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self"}
    return {
        after.argval
        for load, after in itertools.pairwise(dis.get_instructions(code))
        if "LOAD_FAST" in load.opname and load.argrepr.split(", ")[-1] in arguments
        if after.opname in ("LOAD_ATTR", "LOAD_METHOD")
    } | (_strings_in(code) if "getattr" in code.co_names else set())


def _strings_in(code: types.CodeType) -> set[str]:
    return {each for each in code.co_consts if isinstance(each, str)}


def _methods(owners: Sequence[object], names: Iterable[str]) -> list[types.CodeType]:
    """The code of their methods and properties of these names, and of those that it mentions."""
    codes, names = list[types.CodeType](), list(names)
    for name in names:  # which grows
        for found in (vars(base).get(name) for each in owners for base in type(each).__mro__):
            found = found.fget if isinstance(found, property) else found
            if inspect.isfunction(found) and inspect.isfunction(found := inspect.unwrap(found)):
                codes += (own := with_inner([found.__code__]))
                names += {each for code in own for each in code.co_names}.difference(names)
    return codes
