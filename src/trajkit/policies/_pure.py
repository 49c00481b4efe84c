"""A policy as pure JAX functions, which a compiled rollout can trace. It imports no JAX."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from trajkit.data._shared import Columns

if TYPE_CHECKING:
    import jax

Tree: TypeAlias = Any
"""A JAX pytree: arrays, alone or in dicts, tuples and registered classes."""

Manner: TypeAlias = Literal["sample", "mode", "evaluation"]
"""Which action to take. In an evaluation it samples, and its infos must show the mode."""

INVALID_ACTION = (
    "Look for NaN in the policy's params or its observations. Its actions, mean and log_std must "
    "be finite, and its logits finite or -inf and not all -inf, but are not"
)


Filter: TypeAlias = Callable[[Tree, Tree], Tree]
"""From its inputs and observations to other observations. Equal ones compute the same."""


class Actor(Protocol):
    """A tick is `draw`, `act` and `describe`. Only `act` need be inside a scan, which is slow."""

    def draw(self, key: "jax.Array", n_lanes: int) -> Tree:
        """A tick's random numbers, from a uint32 `[2]` key."""

    def act(
        self, inputs: Tree, observations: Tree, state: Tree, noise: Tree, manner: Manner
    ) -> tuple[Tree, dict[str, Tree], Tree]:
        """The `[lanes, ...]` actions, outputs and next state."""

    def describe(self, actions: Tree, outputs: dict[str, Tree]) -> tuple[dict[str, Tree], Tree]:
        """The agent infos, and bool `[lanes]`: whether each action is valid."""

    def final_info(self, inputs: Tree, observations: Tree, state: Tree) -> dict[str, Tree]: ...


class Memory(Protocol):
    """What acting changes in the innermost policy."""

    def _next_keys(self, count: int) -> np.ndarray:
        """uint32 `[count, 2]`, one for each tick."""

    def _recall(self, n_lanes: int) -> Columns | None:
        """The `[lanes, ...]` state."""

    def set_state(self, state: Columns | None) -> None: ...


class PurePolicy(NamedTuple):
    """A policy as it is now.

    Attributes:
        actor: Its functions.
        inputs: Whatever they read that may change without a new compilation, such as params.
        manner: For `act`.
        initial_state: One lane's at an episode's start, or None.
        memory: Holds the state and the random numbers.
        filters: What observations pass through first, in order.
        filter_inputs: For each of those.
    """

    actor: Actor
    inputs: Tree
    manner: Manner
    initial_state: Columns | None
    memory: Memory
    filters: tuple[Filter, ...] = ()
    filter_inputs: tuple[Tree, ...] = ()


class Fixed:
    """A part of a policy that is replaced and never changed, so that copies share it."""

    def __deepcopy__(self, memo: object) -> "Fixed":
        return self
