"""Every kind of policy behind the full, batched protocol.

The stepping loop and the policy wrappers call `batched(policy)` and need no other case.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from trajkit._util.copying import deep_copy
from trajkit.data._shared import (
    Columns,
    Info,
    InfoColumns,
    columns,
    concatenate_infos,
    snapshot_columns,
    snapshot_info,
    stack_infos,
    tensors,
)
from trajkit.policies._protocol import Policy, is_policy

T = TypeVar("T")

_SPACE_METHODS = ("sample", "contains", "seed")
_STEP_METHODS = ("get_actions", "get_tensor_actions", "final_info", "observe", "reset")
_PARAMETER_METHODS = ("get_param_values", "state_dict", "parameters")


def batched(policy: Policy) -> "BatchedPolicy":
    """`policy`, which is not copied, with `get_actions` and every optional method."""
    if not is_policy(policy):
        raise TypeError(
            "A policy must be an instance with get_action or get_actions, or a function from "
            f"observations to actions, but got {policy!r}"
        )
    if inspect.ismethod(policy) and policy.__name__ in _PARAMETER_METHODS:
        raise TypeError(
            f"Got the method {policy.__name__} itself, which is neither a policy nor parameters. "
            "Send policy.get_param_values(), with the parentheses."
        )
    if hasattr(policy, "get_action") and not hasattr(policy, "get_actions"):
        return _PerLane(policy)
    return BatchedPolicy(policy)


def copy_policy(policy: T) -> T:
    """A deep copy, or an error that names the policy."""
    try:
        return deep_copy(policy)
    except Exception as error:
        if not is_policy(policy):
            raise TypeError(
                f"Cannot copy the parameters ({type(policy).__name__}): {error}. Send a dict, a "
                "tuple or an array, such as policy.get_param_values()."
            ) from error
        raise TypeError(
            f"Cannot copy the policy ({type(policy).__name__}), and each worker needs its own: "
            f"{error}"
        ) from error


def child_seeds(seed: int, count: int) -> list[int]:
    """`count` unrelated seeds from one. A larger count extends the list."""
    return (np.random.SeedSequence(seed).generate_state(count) >> 1).tolist()


class BatchedPolicy:
    """A policy with `get_actions`, or a plain function. Methods that it lacks do nothing.

    Actions and infos come back as arrays that share no memory with the policy, or from
    `get_tensor_actions` as such tensors.
    """

    given_tensors = False  # whether the last actions came from get_tensor_actions

    policy: Any  # which methods it has is found out at run time

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._is_function = not hasattr(policy, "get_actions")
        # A subclass, or a proxy, may have the flag and a get_actions of its own without `live`.
        self.uses_live = (
            not self._is_function
            and getattr(policy, "_takes_live", False)
            and "live" in inspect.signature(self.policy.get_actions).parameters
        )

    def has(self, method: str) -> bool:
        """Whether calling `method` would do anything."""
        return hasattr(self.policy, method)

    @property
    def frame_stack(self) -> int:
        return int(getattr(self.policy, "frame_stack", 1))

    @functools.cached_property
    def takes_tensors(self) -> bool:
        """Whether it can act on tensors without a fetch."""
        return _is_current(self.policy, "get_tensor_actions") and all(
            inner.takes_tensors for inner in self._wrapped()
        )

    @property
    def device(self) -> tensors.Device | None:
        """Where it takes tensors. None if it takes none, or takes them anywhere."""
        if not self.takes_tensors:
            return None
        for inner in self._wrapped():
            return inner.device
        device = getattr(self.policy, "device", None)
        return None if device is None else tensors.as_device(device)

    @property
    def is_stateless(self) -> bool:
        """Whether it is known to need no `reset` or `observe`, and `final_info` takes any rows."""
        return (
            _is_current(self.policy, "_is_stateless")
            and self.policy._is_stateless
            and all(inner.is_stateless for inner in self._wrapped())
        )

    def get_tensor_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        """`get_actions` with no wait for the device, if the policy takes tensors.

        Any other policy is shown arrays, and gives arrays. Call `check_actions` at the end.
        """
        observations = self._placed(observations)
        if self.takes_tensors:
            result = self._act_on_tensors(observations, live)
        else:
            result = self.get_actions(observations, live)
        self.given_tensors = True
        return result

    def check_actions(self) -> None:
        """Raise what `get_tensor_actions` could not raise without waiting."""
        if self.given_tensors and self.takes_tensors:
            self._call("check_actions")

    def _act_on_tensors(
        self, observations: Columns, live: np.ndarray | None
    ) -> tuple[Columns, InfoColumns]:
        device = columns.device_of(observations)
        if device is not None and self._wrapped():
            self.policy._move_state(device)
        if "live" in self._tensor_parameters:
            result = self.policy.get_tensor_actions(observations, live=live)
        else:
            result = self.policy.get_tensor_actions(observations)
        given, info = _pair(result, "get_tensor_actions")
        actions = columns.clone(given) if columns.has_tensors(given) else _snapshot_actions(given)
        if device is not None:
            actions = columns.to_device(actions, device)
        return actions, snapshot_columns(info, keep_tensors=True) if info else {}

    @functools.cached_property
    def _tensor_parameters(self) -> list[str]:
        return list(inspect.signature(self.policy.get_tensor_actions).parameters)

    def _placed(self, values: T) -> T:
        """`values` where the policy takes them."""
        if not self.takes_tensors:
            return columns.fetch(values)
        device = self.device
        return values if device is None else columns.to_device(values, device)

    def _wrapped(self) -> list["BatchedPolicy"]:
        """The policy inside, if this is a wrapper."""
        return [self.policy._inner] if hasattr(type(self.policy), "_move_state") else []

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        """`live` (bool `[lanes]`) is a hint: the other lanes' actions will not be used."""
        self.given_tensors = False
        if self._is_function:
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
            if type(actions) is tuple and len(actions) == 2 and _is_no_info(actions[1]):
                raise TypeError(
                    "A policy that is a function must return actions alone, not actions and infos"
                )
            return _snapshot_actions(actions), {}
        if self.uses_live:
            result = self.policy.get_actions(observations, live=live)
        else:
            result = self.policy.get_actions(observations)
        if type(result) is not tuple or len(result) != 2 or type(result[1]) is not dict:
            result = _pair(result, "get_actions")
        actions, info = result
        return _snapshot_actions(actions), snapshot_columns(info) if info else {}

    def reset(self, do_resets: np.ndarray | None = None) -> None:
        if not self.has("reset"):
            return
        if do_resets is None or (len(do_resets) == 1 and do_resets[0]):
            self.policy.reset()
        elif len(do_resets) > 1:
            self.policy.reset(do_resets)

    def observe(self, actions: Columns, rewards: np.ndarray) -> None:
        if self.given_tensors and self.has("observe"):
            actions, rewards = self._placed((actions, rewards))
        self._call("observe", actions, rewards)

    def final_info(self, observations: Columns, mask: np.ndarray) -> InfoColumns:
        if self.given_tensors and self.has("final_info"):
            observations = self._placed(observations)
        infos = self._call("final_info", observations, mask) or {}
        return snapshot_columns(infos, self.given_tensors)

    def get_state(self) -> Columns | None:
        """None if the policy has no state."""
        return self._call("get_state")

    def set_state(self, state: Columns | None) -> None:
        if state is not None:
            self._call("set_state", state)

    def seed(self, seed: int) -> None:
        # A policy may keep a plain number under this name.
        if callable(getattr(self.policy, "seed", None)):
            self.policy.seed(seed)
            return
        # Copies of a policy that calls `space.sample()` would otherwise all act alike.
        held = list(getattr(self.policy, "__dict__", {}).values())
        held += [each.action_space for each in held if hasattr(each, "action_space")]
        spaces = [each for each in held if all(hasattr(each, name) for name in _SPACE_METHODS)]
        for space, own in zip(spaces, child_seeds(seed, len(spaces))):
            if not isinstance(space, type):
                space.seed(own)

    def set_total_steps(self, steps: int) -> None:
        self._call("set_total_steps", steps)

    def get_param_values(self) -> object:
        """None if the policy has no parameters."""
        return self._call("get_param_values")

    def set_param_values(self, values: object) -> None:
        if not self.has("set_param_values"):
            raise TypeError(
                f"Got parameters (a {type(values).__name__}), but the policy "
                f"({type(self.policy).__name__}) has no set_param_values. Send the policy itself."
            )
        self.policy.set_param_values(values)

    def _call(self, method: str, *args: object) -> Any:
        function = getattr(self.policy, method, None)
        return None if function is None else function(*args)


class PolicyGroup(BatchedPolicy):
    """Several policies side by side, each in charge of `width` neighbouring lanes."""

    uses_live = True

    def __init__(self, members: Sequence[BatchedPolicy], width: int) -> None:
        self.policy = members[0].policy
        self.members = list(members)
        self._width = width

    def resized(self, n_lanes: int) -> "PolicyGroup":
        """The same members, sharing another number of lanes."""
        if n_lanes % len(self.members):
            raise ValueError(f"Cannot share {n_lanes} lanes among {len(self.members)} policies")
        return PolicyGroup(self.members, n_lanes // len(self.members))

    def _shares(self) -> Iterator[tuple[BatchedPolicy, slice]]:
        for member, start in zip(self.members, itertools.count(0, self._width)):
            yield member, slice(start, start + self._width)

    def has(self, method: str) -> bool:
        return any(member.has(method) for member in self.members)

    @property
    def frame_stack(self) -> int:
        return max(member.frame_stack for member in self.members)

    @functools.cached_property
    def takes_tensors(self) -> bool:
        return all(member.takes_tensors for member in self.members)

    @property
    def device(self) -> tensors.Device | None:
        return self.members[0].device if self.takes_tensors else None

    @property
    def is_stateless(self) -> bool:
        return False  # a row's lane says whose it is

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        self.given_tensors = False
        return self._act([member.get_actions for member in self.members], observations, live)

    def check_actions(self) -> None:
        errors = []
        for member, lanes in self._shares():  # all of them, so that none raises in a later call
            try:
                member.check_actions()
            except ValueError as error:
                errors.append((lanes.start, error))
        if errors:
            start, first = errors[0]
            raise ValueError(f"In the policy whose lanes start at {start}: {first}") from first

    def _act_on_tensors(
        self, observations: Columns, live: np.ndarray | None
    ) -> tuple[Columns, InfoColumns]:
        return self._act([member.get_tensor_actions for member in self.members], observations, live)

    def _act(
        self,
        methods: Sequence[Callable[..., tuple[Columns, InfoColumns]]],
        observations: Columns,
        live: np.ndarray | None,
    ) -> tuple[Columns, InfoColumns]:
        actions, info = zip(
            *[
                act(columns.take(observations, lanes), None if live is None else live[lanes])
                for act, (_, lanes) in zip(methods, self._shares())
            ]
        )
        sizes = [self._width] * len(info)
        return columns.concatenate(actions, "actions"), concatenate_infos(info, sizes)

    def reset(self, do_resets: np.ndarray | None = None) -> None:
        for member, lanes in self._shares():
            if do_resets is None:
                member.reset(np.ones(self._width, bool))
            elif do_resets[lanes].any():
                member.reset(do_resets[lanes])

    def observe(self, actions: Columns, rewards: np.ndarray) -> None:
        if self.given_tensors:
            actions, rewards = self._placed((actions, rewards))
        for member, lanes in self._shares():
            member.observe(columns.take(actions, lanes), rewards[lanes])

    def final_info(self, observations: Columns, mask: np.ndarray) -> InfoColumns:
        if self.given_tensors:
            observations = self._placed(observations)
        parts = [
            member.final_info(columns.take(observations, lanes), mask[lanes])
            if mask[lanes].any()
            else None
            for member, lanes in self._shares()
        ]
        # Rows outside the mask are never read; a placeholder keeps them from adding masks.
        stand_in = next((part for part in parts if part is not None), {})
        filled = [stand_in if part is None else part for part in parts]
        return concatenate_infos(filled, [self._width] * len(filled))

    def get_state(self) -> Columns | None:
        states = [member.get_state() for member in self.members]
        if any(state is None for state in states):
            return None
        return columns.concatenate(
            [columns.snapshot(state) for state in states], "get_state(), as [lanes, ...] arrays,"
        )

    def set_state(self, state: Columns | None) -> None:
        if state is not None:
            for member, lanes in self._shares():
                member.set_state(columns.take(state, lanes))

    def seed(self, seed: int) -> None:
        for member, own in zip(self.members, child_seeds(seed, len(self.members))):
            member.seed(own)

    def set_total_steps(self, steps: int) -> None:
        for member in self.members:
            member.set_total_steps(steps)

    def set_param_values(self, values: object) -> None:
        for member in self.members:
            member.set_param_values(values)


class _PerLane(PolicyGroup):
    """A policy with only `get_action`: itself in lane 0, and a copy in each further lane."""

    takes_tensors = False
    _spare: tuple[Columns, InfoColumns] | None = None  # the last actions and infos

    def __init__(self, policy: Policy) -> None:
        super().__init__([BatchedPolicy(policy)], 1)
        self._seed = 0

    def _fit(self, n_lanes: int) -> None:
        known = len(self.members)
        del self.members[n_lanes:]
        if n_lanes > known:
            for seed in child_seeds(self._seed, n_lanes)[known:]:
                self.members.append(BatchedPolicy(copy_policy(self.policy)))
                self.members[-1].seed(seed)

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        self.given_tensors = False
        n_lanes = columns.n_rows(observations)
        self._fit(n_lanes)
        rows: list[tuple[Columns, Info] | None] = [None] * n_lanes
        asked = range(n_lanes) if live is None else np.flatnonzero(live).tolist()
        if not asked:  # every lane is in its reset tick, and any valid actions will do
            return self._spare or self._ask_a_copy(observations)
        for lane in asked:
            result = self.members[lane].policy.get_action(columns.take(observations, lane))
            action, info = _pair(result, "get_action")
            rows[lane] = columns.snapshot(action), snapshot_info(info) if info else {}
        actions, info_rows = zip(*[row or rows[asked[0]] for row in rows])
        stacked = columns.map_leaves(lambda *values: np.array(values), *actions)
        self._spare = stacked, stack_infos(info_rows)
        return self._spare

    def _ask_a_copy(self, observations: Columns) -> tuple[Columns, InfoColumns]:
        """Actions that advance no state of the policy, when it has given none yet."""
        first_lane = np.arange(columns.n_rows(observations)) == 0
        self._spare = _PerLane(copy_policy(self.policy)).get_actions(observations, first_lane)
        return self._spare

    def reset(self, do_resets: np.ndarray | None = None) -> None:
        if do_resets is not None:
            self._fit(len(do_resets))
        super().reset(do_resets)

    def set_state(self, state: Columns | None) -> None:
        if state is not None:
            self._fit(columns.n_rows(state))
        super().set_state(state)

    def seed(self, seed: int) -> None:
        self._seed = seed
        super().seed(seed)


def _is_current(policy: object, name: str) -> bool:
    """Whether `policy` has `name`, and no subclass below that overrides a method of a step.

    A subclass with its own `get_actions` was written for arrays, and must not be bypassed.
    """
    for owner in (policy, *type(policy).__mro__):
        attributes = getattr(owner, "__dict__", {})
        if name in attributes:
            return True
        if any(method in attributes for method in _STEP_METHODS):
            return False
    return False


def _is_no_info(value: object) -> bool:
    return value is None or (isinstance(value, dict) and not value)


def _pair(result: object, method: str) -> tuple[object, Info | None]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"{method} must return a pair of action and info dict, but returned a "
            f"{type(result).__name__}"
        )
    if result[1] is not None and not hasattr(result[1], "items"):
        raise TypeError(
            f"{method} must return a dict as its info, not a {type(result[1]).__name__}"
        )
    return result[0], result[1]


def _snapshot_actions(actions: object) -> Columns:
    if type(actions) is np.ndarray and not actions.dtype.hasobject:
        return actions.copy()
    if isinstance(actions, list) and actions and isinstance(actions[0], dict | tuple):
        return columns.map_leaves(lambda *values: np.array(values), *actions)
    return columns.snapshot(actions)
