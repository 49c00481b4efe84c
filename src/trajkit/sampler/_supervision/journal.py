"""The updates that would bring a new worker to where an old one is."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from trajkit._engine.env_updates import EnvUpdate, ExistingEnvUpdate, NewEnvUpdate, SetTaskUpdate
from trajkit._engine.protocol import Command, Packed
from trajkit.policies._shared import Changes, is_policy

# What an update does to one lane, or one policy. None is nothing, and any other value names
# something that it sets, so that a later update with an equal value makes it needless.
_REPLACES, _ADDS, _COMMAND = "replaces", "adds", "command"
Effects: TypeAlias = tuple[Hashable, ...]


class Update(NamedTuple):
    """A packed update, and its effect on each part of a worker; one effect stands for all."""

    packed: Packed
    effects: Effects


class Merged(NamedTuple):
    """Updates for a worker that stands in for several: one for each, for its `n_lanes`."""

    updates: Sequence[object]
    n_lanes: int = 1


def are_one_object(updates: Sequence[object]) -> bool:
    """Whether every worker is to get the same."""
    return all(update is updates[0] for update in updates)


def agent_effects(update: object) -> Effects:
    return tuple(map(_agent_effect, update.updates if type(update) is Merged else [update]))


def _agent_effect(update: object) -> Hashable:
    if type(update) is Changes:
        return update.places if update.policy is None else _REPLACES
    if isinstance(update, dict) and not is_policy(update):
        return "parameters", frozenset(update)  # a dict may hold only some of them
    return None if update is None else _REPLACES if is_policy(update) else "parameters"


def env_effects(update: object) -> Effects:
    if type(update) is Merged:
        parts = map(env_effects, update.updates)
        return sum((own * update.n_lanes if len(own) == 1 else own for own in parts), ())
    return tuple(map(_env_effect, update if isinstance(update, list | tuple) else [update]))


def _env_effect(update: object) -> Hashable:
    if type(update) is SetTaskUpdate:
        return "task", update._source
    if isinstance(update, EnvUpdate) and type(update) not in (NewEnvUpdate, ExistingEnvUpdate):
        return _ADDS
    return None if update is None else _REPLACES


def command_effects(command: Command) -> Effects:
    return ((_COMMAND, command.action, command.name),)


def extended(journal: list[Update], update: Update) -> list[Update]:
    """The journal with `update` at its end, and without what that makes needless."""
    effects = update.effects
    if effects.count(_REPLACES) == len(effects):
        return [update]
    # The first stays, since those after it may need something to work on. So does any update that
    # a command follows, for it may have made the env that the command was for.
    if _is_command(update):
        others = [old for old in journal if old.effects != effects]
        if len(others) < len(journal):
            journal = functools.reduce(extended, others, [])
        return [*journal, update]
    stop = len(journal)
    while stop > 1 and not _is_command(journal[stop - 1]):
        stop -= 1
    kept = [old for old in journal[stop:] if not _outdates(effects, old.effects)]
    return [*journal[:stop], *kept, update]


def for_remade_envs(journal: list[Update]) -> list[Update]:
    """What to repeat, for the sake of its commands, where a checkpoint could not hold the envs."""
    latest = itertools.takewhile(lambda old: _REPLACES not in old.effects, journal[:0:-1])
    repeatable = [old for old in latest if _ADDS not in old.effects][::-1]
    return list(itertools.dropwhile(lambda old: not _is_command(old), repeatable))


def _is_command(update: Update) -> bool:
    return type(first := update.effects[0]) is tuple and first[:1] == (_COMMAND,)


def _outdates(new: Effects, old: Effects) -> bool:
    if new == old:
        return _ADDS not in new
    width = max(len(new), len(old))
    return all(
        before is None or now == _REPLACES or (now == before != _ADDS)
        for now, before in zip(new * (width // len(new)), old * (width // len(old)))
    )
