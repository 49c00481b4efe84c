"""Refusing programs that take the env they gave for the one that is played, which is a copy."""

import weakref
from collections.abc import Iterator

from trajkit._engine.env_updates import ExistingEnvUpdate, is_borrowed
from trajkit.envs._shared import find_attribute, is_constructor, is_vector_env, layers, refuse
from trajkit.policies._shared import copy_policy, is_policy, state_read

_normalizers: "weakref.WeakSet[object]" = weakref.WeakSet()  # whose copies gather statistics


def check_policies_see_lanes(agents: object, envs: object, is_here: bool) -> None:
    """Raise if a policy would act on the state of an env that stands still.

    Args:
        agents: As a sampler is given them.
        envs: Likewise.
        is_here: Whether the policies and the envs are both in this process.
    """
    for policy in filter(is_policy, _entries(agents)):
        for given in _entries(envs):
            env = given() if isinstance(given, ExistingEnvUpdate) else given
            if is_constructor(env) or not hasattr(env, "step"):
                continue
            parts = [*layers(env)]
            if is_vector_env(env):
                parts += [part for own in getattr(parts[-1], "envs", ()) for part in layers(own)]
            if (name := state_read(policy, parts)) is None:
                continue
            if not (is_here and is_borrowed(given) and state_read(copy_policy(policy), parts)):
                refuse(
                    f"The policy reads `{name}` of the env, but a copy is played, so it would act "
                    "on a state that never changes. Put what it needs in the observation. Or, for "
                    "one lane in this process, give ExistingEnvUpdate(env) or a vector env, and a "
                    "plain function as the policy, since that is not copied.",
                    env,
                )


def note_normalizers(envs: object) -> None:
    """A Collector has these envs. Those that it copied will never get statistics of their own."""
    for env in _entries(envs):
        if _lacks_statistics(env) and not is_borrowed(env):
            _normalizers.add(env)


def check_normalizers(envs: object) -> None:
    """Raise for an evaluation without the statistics that the policy was trained with."""
    for env in _entries(envs):
        if _lacks_statistics(env) and env in _normalizers:
            refuse(
                "A Collector plays copies of this env, so its NormalizeObservation has none of "
                "their statistics. First do "
                "env.set_wrapper_attr('obs_rms', collector.get_attr('obs_rms')[0]).",
                env,
            )


def _lacks_statistics(env: object) -> bool:
    return getattr(find_attribute(env, "obs_rms"), "count", 1) < 1


def _entries(given: object) -> Iterator[object]:
    """Those of nested lists, each once."""
    if not isinstance(given, list | tuple):
        yield given
        return
    yield from {id(own): own for each in given for own in _entries(each)}.values()
