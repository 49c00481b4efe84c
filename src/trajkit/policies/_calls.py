"""The calls that a policy gets in each tick, and how they are made with tensors."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from trajkit.data._shared import Columns, InfoColumns, Space, columns, snapshot_columns
from trajkit.policies._abilities import Abilities, OwnPolicy
from trajkit.policies._modes import passed_on
from trajkit.policies._ragged import ragged_space
from trajkit.policies._results import as_pair, snapshot_actions


class Calls(Protocol):
    """A policy's methods, for either arrays or tensors. No result shares memory with the policy."""

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        """`live` (bool `[lanes]`) is a hint: the other lanes' actions will not be used."""

    def observe(self, actions: Columns, rewards: np.ndarray) -> None: ...

    def final_info(self, observations: Columns, mask: np.ndarray) -> InfoColumns: ...

    def check_actions(self) -> None:
        """Raise what `get_actions` could not raise without waiting for a device."""


class TensorCalls:
    """The Calls of a policy that takes tensors. Only `check_actions` waits for the device."""

    def __init__(self, policy: Any, abilities: Abilities) -> None:
        self._policy = policy
        self._abilities = abilities
        self._takes_live = "live" in inspect.signature(policy.get_tensor_actions).parameters

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        policy, device = self._policy, columns.device_of(observations)
        if device is not None and isinstance(policy, OwnPolicy):
            policy._move_state(device)
        if self._takes_live:
            result = policy.get_tensor_actions(observations, live=live)
        else:
            result = policy.get_tensor_actions(observations)
        given, info = as_pair(result, "get_tensor_actions")
        actions = columns.clone(given) if columns.has_tensors(given) else snapshot_actions(given)
        if device is not None:
            actions = columns.to_device(actions, device)
        infos = snapshot_columns(info, keep_tensors=True) if info else {}
        return passed_on(policy, info, actions, infos)

    def observe(self, actions: Columns, rewards: np.ndarray) -> None:
        if self._abilities.observes:
            self._policy.observe(actions, rewards)

    def final_info(self, observations: Columns, mask: np.ndarray) -> InfoColumns:
        if not self._abilities.has_final_info:
            return {}
        infos = self._policy.final_info(observations, mask)
        return snapshot_columns(infos or {}, keep_tensors=True)

    def check_actions(self) -> None:
        if (check := getattr(self._policy, "check_actions", None)) is not None:
            check()


class MovingCalls:
    """Calls that first `move` their columns to where the policy takes them, if it needs them."""

    def __init__(self, calls: Calls, abilities: Abilities, move: Callable[..., Any]) -> None:
        self._calls = calls
        self._abilities = abilities
        self._move = move

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        return self._calls.get_actions(self._move(observations), live)

    def observe(self, actions: Columns, rewards: np.ndarray) -> None:
        if self._abilities.observes:
            self._calls.observe(*self._move((actions, rewards)))

    def final_info(self, observations: Columns, mask: np.ndarray) -> InfoColumns:
        if not self._abilities.has_final_info:
            return {}
        return self._calls.final_info(self._move(observations), mask)

    def check_actions(self) -> None:
        self._calls.check_actions()


class RaggedCalls:
    """The Calls of a policy that acts in a space with ragged parts."""

    def __init__(self, calls: Calls, space: Space) -> None:
        self._calls, self._space = calls, space

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        token = ragged_space.set(self._space)
        try:
            return self._calls.get_actions(observations, live)
        finally:
            ragged_space.reset(token)

    def observe(self, actions: Columns, rewards: np.ndarray) -> None:
        self._calls.observe(actions, rewards)

    def final_info(self, observations: Columns, mask: np.ndarray) -> InfoColumns:
        return self._calls.final_info(observations, mask)

    def check_actions(self) -> None:
        self._calls.check_actions()
