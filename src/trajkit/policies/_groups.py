"""Every kind of policy behind the full, batched protocol.

The stepping loop and the policy wrappers call `batched(policy)` and need no other case.
"""

import contextlib
import copy
import functools
import inspect
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from trajkit._live import deep_copy
from trajkit._state import State
from trajkit.data._shared import (
    Columns,
    Info,
    InfoColumns,
    columns,
    concatenate_infos,
    snapshot_info,
    stack_infos,
)
from trajkit.policies._abilities import Abilities, acts_in_one_lane
from trajkit.policies._adapted import BatchedPolicy
from trajkit.policies._calls import Calls
from trajkit.policies._protocol import Policy, is_policy
from trajkit.policies._ragged import ragged_columns, ragged_space
from trajkit.policies._results import as_pair
from trajkit.policies._seeding import child_seeds

T = TypeVar("T")
Member = TypeVar("Member", bound=Calls)

_PARAMETER_METHODS = ("get_param_values", "state_dict", "parameters")
_lent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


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
    return _PerLane([policy]) if acts_in_one_lane(policy) else BatchedPolicy({"policy": policy})


def copied_for_each_row(policy: Policy) -> BatchedPolicy:
    """`policy` in the first row and a copy in each other. Only the live rows are asked."""
    return _PerLane([policy])


def restore_policy(state: State) -> BatchedPolicy:
    """From what `BatchedPolicy.stored` gave."""
    if "lane_copies" not in state:
        return BatchedPolicy(state)
    return _PerLane([state["policy"], *state["lane_copies"]], state["seed"], state["spare"])


def lend(shared: Iterable[object]) -> None:
    """Note the objects of a user's that a Collector's workers use themselves."""
    for each in shared:
        with contextlib.suppress(TypeError):  # a list, say
            _lent[id(each)] = each


def copy_in_worker(policy: T) -> T:
    """A worker's further copy of its policy, which shares with the user what that one shares."""
    return copy_policy(policy, dict(_lent))


def copy_policy(
    policy: T, memo: dict[int, object] | None = None, skipped: Iterable[object] = ()
) -> T:
    """As `deep_copy`, with an error that names the policy."""
    try:
        return deep_copy(policy, memo, skipped)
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


class _SideBySide(Generic[Member]):
    """The Calls of several policies, each in charge of `width` neighbouring lanes."""

    def __init__(self, members: Sequence[Member], width: int) -> None:
        self.members = list(members)
        self._width = width

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        actions, infos = zip(
            *[
                member.get_actions(
                    columns.take(observations, lanes), None if live is None else live[lanes]
                )
                for member, lanes in self._members_with_lanes()
            ]
        )
        sizes = [self._width] * len(infos)
        return columns.concatenate(actions, "actions"), concatenate_infos(infos, sizes)

    def observe(self, actions: Columns, rewards: np.ndarray) -> None:
        for member, lanes in self._members_with_lanes():
            member.observe(columns.take(actions, lanes), rewards[lanes])

    def final_info(self, observations: Columns, mask: np.ndarray) -> InfoColumns:
        parts = [
            member.final_info(columns.take(observations, lanes), mask[lanes])
            if mask[lanes].any()
            else None
            for member, lanes in self._members_with_lanes()
        ]
        # Rows outside the mask are never read; a placeholder keeps them from adding masks.
        stand_in = next((part for part in parts if part is not None), {})
        filled = [stand_in if part is None else part for part in parts]
        return concatenate_infos(filled, [self._width] * len(filled))

    def check_actions(self) -> None:
        errors = []  # of all members, so that none raises in a later call
        for member, lanes in self._members_with_lanes():
            try:
                member.check_actions()
            except ValueError as error:
                errors.append((lanes.start, error))
        if errors:
            start, first = errors[0]
            raise ValueError(f"In the policy whose lanes start at {start}: {first}") from first

    def _members_with_lanes(self) -> Iterator[tuple[Member, slice]]:
        for member, start in zip(self.members, itertools.count(0, self._width)):
            yield member, slice(start, start + self._width)


class PolicyGroup(_SideBySide[BatchedPolicy], BatchedPolicy):
    """Several policies side by side. It has no state, so it is the members that are stored."""

    @functools.cached_property
    def policy(self) -> Any:
        return self.members[0].policy

    @functools.cached_property
    def abilities(self) -> Abilities:
        each = [member.abilities for member in self.members]
        return Abilities._make(map(max, zip(*each)))._replace(
            takes_live=True,
            takes_tensors=all(own.takes_tensors for own in each),
            is_stateless=False,  # a row's lane says whose it is
        )

    def actors(self) -> list[Any]:
        return [member.policy for member in self.members]

    def forget(self) -> None:
        super().forget()
        for member in self.members:
            member.forget()

    def check_actions(self) -> None:
        """With arrays, no check is put off."""

    def _tensor_calls(self) -> Calls:
        return _SideBySide([member.for_tensors() for member in self.members], self._width)

    def reset(self, do_resets: np.ndarray | None = None) -> None:
        for member, lanes in self._members_with_lanes():
            if do_resets is None:
                member.reset(np.ones(self._width, bool))
            elif do_resets[lanes].any():
                member.reset(do_resets[lanes])

    def get_state(self) -> Columns | None:
        states = [member.get_state() for member in self.members]
        if any(state is None for state in states):
            return None
        return columns.concatenate(
            [columns.snapshot(state) for state in states], "get_state(), as [lanes, ...] arrays,"
        )

    def set_state(self, state: Columns | None) -> None:
        if state is not None:
            for member, lanes in self._members_with_lanes():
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
    """A policy that acts in one lane: itself in lane 0, and a copy in each further lane."""

    def __init__(
        self,
        policies: Sequence[Policy],
        seed: int = 0,
        spare: tuple[Columns, InfoColumns] | None = None,
    ) -> None:
        super().__init__([BatchedPolicy({"policy": policy}) for policy in policies], 1)
        self._seed = seed
        self._spare = spare  # the last actions and infos

    def stored(self) -> State:
        copies = [member.policy for member in self.members[1:]]
        return {**super().stored(), "lane_copies": copies, "seed": self._seed, "spare": self._spare}

    def _resize(self, n_lanes: int) -> None:
        known = len(self.members)
        del self.members[n_lanes:]
        if n_lanes > known:
            for seed in child_seeds(self._seed, n_lanes)[known:]:
                self.members.append(BatchedPolicy({"policy": copy_in_worker(self.policy)}))
                self.members[-1].seed(seed)

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        n_lanes = columns.n_rows(observations)
        self._resize(n_lanes)
        rows: list[tuple[object, Info] | None] = [None] * n_lanes
        asked = range(n_lanes) if live is None else np.flatnonzero(live).tolist()
        if not asked:  # every lane is in its reset tick, and any valid actions will do
            return self._spare or self._act_with_a_copy(observations)
        space = ragged_space.get()
        is_single = acts_in_one_lane(self.policy)
        for lane in asked:
            if is_single:
                result = self.members[lane].policy.get_action(columns.take(observations, lane))
            else:
                row = columns.take(observations, slice(lane, lane + 1))
                result = columns.take(self.members[lane].get_actions(row), 0)
            action, info = as_pair(result, "get_action")
            action = columns.snapshot(action) if space is None else copy.deepcopy(action)
            rows[lane] = action, snapshot_info(info) if info else {}
        actions, info_rows = zip(*[row or rows[asked[0]] for row in rows])
        if space is None:
            stacked = columns.map_leaves(lambda *values: np.array(values), *actions)
        else:
            stacked = ragged_columns(space, list(actions))
        self._spare = stacked, stack_infos(info_rows)
        return self._spare

    def _act_with_a_copy(self, observations: Columns) -> tuple[Columns, InfoColumns]:
        """Actions that advance no state of the policy, when it has given none yet."""
        first_lane = np.arange(columns.n_rows(observations)) == 0
        self._spare = _PerLane([copy_policy(self.policy)]).get_actions(observations, first_lane)
        return self._spare

    def reset(self, do_resets: np.ndarray | None = None) -> None:
        if do_resets is not None:
            self._resize(len(do_resets))
        if do_resets is None or acts_in_one_lane(self.policy):
            return super().reset(do_resets)
        for member in itertools.compress(self.members, do_resets):
            if member.abilities.resets:
                member.policy.reset(np.ones(1, bool))

    def set_state(self, state: Columns | None) -> None:
        if state is not None:
            self._resize(columns.n_rows(state))
        super().set_state(state)

    def seed(self, seed: int) -> None:
        self._seed = seed
        super().seed(seed)
