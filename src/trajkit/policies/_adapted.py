"""One policy behind the full, batched protocol."""

import functools
from typing import Any

import numpy as np

from trajkit._state import State
from trajkit.data._shared import Columns, InfoColumns, columns, snapshot_columns, tensors
from trajkit.policies._abilities import Abilities, abilities_of, layers_of
from trajkit.policies._calls import Calls, MovingCalls, TensorCalls
from trajkit.policies._modes import EVALUATION, passed_on
from trajkit.policies._results import as_pair, is_no_info, snapshot_actions
from trajkit.policies._seeding import seed_policy


class BatchedPolicy:
    """A policy with `get_actions`, or a plain function. Methods that it lacks do nothing.

    It is itself the policy's `Calls` for arrays, and `for_tensors` gives those for tensors.

    Nothing is read from its state before the first use. A policy that is being unpickled may be
    empty yet, and `deep_copy` ends by replacing the functions that close over what it has copied.
    """

    def __init__(self, state: State) -> None:
        self._state = state

    @functools.cached_property
    def policy(self) -> Any:
        """As the user gave it."""
        return self._state["policy"]

    @functools.cached_property
    def abilities(self) -> Abilities:
        return abilities_of(self.policy)

    @property
    def device(self) -> tensors.Device | None:
        """Where it takes tensors now. None if it takes none, or takes them anywhere."""
        if not self.abilities.takes_tensors:
            return None
        device = getattr(self._innermost, "device", None)
        return None if device is None else tensors.as_device(device)

    def for_tensors(self) -> Calls:
        """The calls for columns on any device, for as long as the policy stays where it is.

        A policy that takes no tensors is shown arrays, and gives arrays.
        """
        if not self.abilities.takes_tensors:
            return MovingCalls(self, self.abilities, columns.fetch)
        calls = self._tensor_calls()
        if (device := self.device) is None:
            return calls
        move = functools.partial(columns.to_device, device=device)
        return MovingCalls(calls, self.abilities, move)

    def actors(self) -> list[Any]:
        """The policy, and any others that act for it in further lanes."""
        return [self.policy]

    def forget(self) -> None:
        """The policy has been edited, and may have other abilities."""
        for name in ("abilities", "_innermost", "_own_tensor_calls"):
            vars(self).pop(name, None)

    def stored(self) -> State:
        """What `restore_policy` takes."""
        return {"policy": self.policy}

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        abilities = self.abilities
        if abilities.is_function:
            try:
                actions = self.policy(observations)
            except (AttributeError, TypeError) as error:
                # Not refused beforehand: a module may make tensors of arrays by itself.
                if not hasattr(self.policy, "named_modules"):
                    raise
                raise TypeError(
                    f"{type(self.policy).__name__} is a bare nn.Module, so it was called with "
                    f"numpy arrays, and failed: {error}. Use trajkit.torch.TorchPolicy(module, env)"
                    " as the policy, and its get_param_values() as the update."
                ) from error
            if type(actions) is tuple and len(actions) == 2 and is_no_info(actions[1]):
                raise TypeError(
                    "A policy that is a function must return actions alone, not actions and infos"
                )
            return snapshot_actions(actions), {}
        if abilities.takes_live:
            result = self.policy.get_actions(observations, live=live)
        else:
            result = self.policy.get_actions(observations)
        if type(result) is not tuple or len(result) != 2 or type(result[1]) is not dict:
            result = as_pair(result, "get_actions")
        actions, info = result
        copied = snapshot_actions(actions), snapshot_columns(info) if info else {}
        return copied if EVALUATION.get() is None else passed_on(self.policy, info, *copied)

    def reset(self, do_resets: np.ndarray | None = None) -> None:
        if not self.abilities.resets:
            return
        if do_resets is None or (len(do_resets) == 1 and do_resets[0]):
            self.policy.reset()
        elif len(do_resets) > 1:
            self.policy.reset(do_resets)

    def observe(self, actions: Columns, rewards: np.ndarray) -> None:
        if self.abilities.observes:
            self.policy.observe(actions, rewards)

    def final_info(self, observations: Columns, mask: np.ndarray) -> InfoColumns:
        if not self.abilities.has_final_info:
            return {}
        infos = self.policy.final_info(observations, mask)
        return snapshot_columns(infos) if infos else {}

    def check_actions(self) -> None:
        """With arrays, no check is put off."""

    def get_state(self) -> Columns | None:
        """None if the policy has no state."""
        return self._call("get_state")

    def set_state(self, state: Columns | None) -> None:
        if state is not None:
            self._call("set_state", state)

    def can_take_over(self, old: "BatchedPolicy", state: Columns | None) -> bool:
        """False where the state of `old` is plainly that of another kind of policy."""
        if state is None or type(self.policy).__qualname__ == type(old.policy).__qualname__:
            return True
        own = self.get_state()
        return own is None or columns.describe(own) == columns.describe(state)

    def seed(self, seed: int) -> None:
        seed_policy(self.policy, seed)

    def set_total_steps(self, steps: int) -> None:
        self._call("set_total_steps", steps)

    def get_param_values(self) -> object:
        """None if the policy has no parameters."""
        return self._call("get_param_values")

    def set_param_values(self, values: object) -> None:
        if not hasattr(self.policy, "set_param_values"):
            raise TypeError(
                f"Got parameters (a {type(values).__name__}), but the policy "
                f"({type(self.policy).__name__}) has no set_param_values. Send the policy itself."
            )
        self.policy.set_param_values(values)

    @functools.cached_property
    def _innermost(self) -> object:
        return [*layers_of(self.policy)][-1]

    def _tensor_calls(self) -> Calls:
        return self._own_tensor_calls

    @functools.cached_property
    def _own_tensor_calls(self) -> Calls:
        return TensorCalls(self.policy, self.abilities)

    def _call(self, method: str, *args: object) -> Any:
        function = getattr(self.policy, method, None)
        return None if function is None else function(*args)
