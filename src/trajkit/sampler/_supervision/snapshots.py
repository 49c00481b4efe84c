"""The forms in which an update waits for a worker, and is stored."""

import copy
from typing import Literal

from trajkit._engine.agent_updates import ByWorker
from trajkit._engine.env_updates import EnvUpdate, copy_env, is_borrowed
from trajkit._engine.protocol import Command, Packed
from trajkit._live import Pickled, deep_copy
from trajkit._state import State
from trajkit.envs._shared import is_constructor
from trajkit.policies._shared import Changes, copy_policy

Kind = Literal["policy", "env", "worker factory", "value"]


class Copied:
    """A snapshot that stays in this process.

    Attributes:
        value: Nothing else changes it, unless it is an env that is used as given.
    """

    def __init__(self, value: object, kind: Kind) -> None:
        self.value, self.kind = value, kind

    def open(self) -> object:
        return copy_of(self.value, self.kind)


def copy_of(value: object, kind: Kind) -> object:
    """A copy, of all but constructors and the envs that are used as given."""
    if kind == "policy":
        return value if type(value) is Changes else copy_policy(value)
    if kind != "env":
        return deep_copy(value) if kind == "value" else copy.copy(value)
    if isinstance(value, list | tuple):
        return [copy_of(each, kind) for each in value]
    is_shared = is_borrowed(value) or (is_constructor(value) and not isinstance(value, EnvUpdate))
    return value if is_shared else copy_env(value)


def state_of(packed: Packed) -> State:
    """What `from_state` takes."""
    if isinstance(packed, ByWorker):
        return {"by_worker": [part and state_of(part) for part in packed.parts]}
    if isinstance(packed, Command):
        values = [each and state_of(each) for each in packed.values]
        state = {"action": packed.action, "attribute": packed.name, "values": values}
        return {**state, "gave_results": packed.gave_results}
    if isinstance(packed, Copied):
        return {"value": packed.value, "kind": packed.kind}
    assert isinstance(packed, Pickled)
    return packed.state()


def from_state(state: State) -> Packed:
    """The snapshot again."""
    if "by_worker" in state:
        return ByWorker([part and from_state(part) for part in state["by_worker"]])
    if "action" in state:
        values, gave_results = list(map(from_state, state["values"])), state["gave_results"]
        return Command(state["action"], state["attribute"], values, gave_results=gave_results)
    return Copied(state["value"], state["kind"]) if "value" in state else Pickled.from_state(state)
