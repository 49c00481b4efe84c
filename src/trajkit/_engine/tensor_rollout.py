"""A rollout in a same-step env of tensors, which waits for their device only at its end."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, cast

import numpy as np

from trajkit._loop.blocks import BadCell, Block, Roller, Rollout, take_cells
from trajkit._loop.devices import final_infos_of
from trajkit._loop.tick_table import TickTable, fetch_together, stack_ticks
from trajkit._state import is_ours
from trajkit.data._shared import (
    Columns,
    InfoColumns,
    check_infos,
    check_samples,
    columns,
    logged,
    tensors,
)
from trajkit.envs._shared import NO_LIMIT, SameStepLanes
from trajkit.policies._shared import BatchedPolicy, layers_of

if TYPE_CHECKING:
    from torch import Tensor

Chosen: TypeAlias = tuple[Columns, InfoColumns]  # actions and agent infos

# A block holds a final observation for every cell, which doubles the memory of images.
_MOST_ROW_BYTES = 1 << 13


class _Acting(Protocol):
    """What a torch policy acts with during one block."""

    def finish(self) -> tuple["Tensor", ...]: ...

    def first_fault(self) -> tuple[str, int, int]: ...


def tensor_roller(lanes: SameStepLanes, policy: BatchedPolicy, shown: Columns) -> Roller | None:
    """None unless a TorchPolicy, in trajkit's wrappers, acts where the env's observations are."""
    abilities, device = policy.abilities, columns.device_of(shown)
    if device is None or not abilities.takes_tensors or type(policy) is not BatchedPolicy:
        return None
    layers, leaves = list(layers_of(policy.policy)), [leaf for _, leaf in columns.leaves(shown)]
    fits = (
        hasattr(layers[-1], "_acting_in_block")
        and (abilities.is_stateless or all(is_ours(type(layer)) for layer in layers))
        and policy.device == device
        and all(tensors.is_tensor(leaf) and leaf.device == device for leaf in leaves)
        and sum(leaf.nbytes for leaf in leaves) <= _MOST_ROW_BYTES * len(lanes.limits)
        and lanes.limits.min() >= (lanes.description.limit or NO_LIMIT)
    )
    return _TensorRollout(lanes, policy, device).run if fits else None


class _TensorRollout:
    """It makes the stepping loop's calls in their order, so both draw the same random numbers."""

    def __init__(self, lanes: SameStepLanes, policy: BatchedPolicy, device: tensors.Device) -> None:
        self._lanes, self._n_lanes, self._device = lanes, len(lanes.limits), device
        self._calls, self._is_stateless = policy.for_tensors(), policy.abilities.is_stateless
        self._layers: list[Any] = list(layers_of(policy.policy))
        self._torch = sys.modules["torch"]
        self._may_wait = device.type == "cpu"
        # Each has an entry for each tick.
        self._chosen: list[Chosen] = []
        self._rewards: list[Tensor] = []
        self._flags: list[Tensor] = []  # terminated and truncated, end to end
        self._env_infos: list[InfoColumns] = []
        self._has_finals: list[bool] = []
        self._final_infos: dict[int, InfoColumns] = {}  # of a policy with memory

    def run(self, shown: Columns, n_ticks: int) -> Rollout:
        observations, finals = TickTable(shown, n_ticks, by_lane=True), TickTable(shown, n_ticks)
        step, get_actions = self._lanes.step_ahead, self._layers[0].get_tensor_actions
        with self._layers[-1]._acting_in_block() as acting:
            if len(self._layers) == 1:
                get_actions = self._layers[0]._actor_in_block(acting, n_ticks)
            for tick in range(n_ticks):
                acting.tick, is_last = tick, tick == n_ticks - 1
                observations.write(tick, shown)
                chosen = get_actions(shown) if tick else self._act_first(get_actions, shown)
                self._chosen.append(chosen)
                try:
                    shown, rewards, terminated, truncated, final, env_infos = step(chosen[0])
                except Exception:  # NaN actions may be the cause
                    self._check_actions(acting, columns.fetch(acting.finish()))
                    raise
                self._rewards.append(rewards.clone())
                self._flags.append(self._torch.cat((terminated, truncated)))
                self._env_infos.append(env_infos)
                self._has_finals.append(final is not None)
                final = shown if final is None else final
                if is_last or not self._is_stateless:
                    ended = terminated | truncated
                    final = columns.map_leaves(functools.partial(_where, ended), final, shown)
                    finals.write(tick, final)
                else:
                    finals.write_endings(tick, final, (terminated, truncated))
                if not self._is_stateless:
                    self._calls.observe(chosen[0], cast(np.ndarray, rewards))
                    self._end_tick(tick, is_last, final, ended)
        return self._finish(acting, observations.cells, finals.cells, shown)

    def _act_first(self, get_actions: Callable[[Columns], Chosen], shown: Columns) -> Chosen:
        before = None if self._is_stateless or self._may_wait else self._generator_states()
        self._layers[0]._move_state(self._device)
        actions, infos = chosen = get_actions(shown)
        # A module that draws numbers would draw more if it were asked for `final_info` in vain.
        self._may_wait |= before is not None and before != self._generator_states()
        spec, n_lanes = self._lanes.spec, self._n_lanes
        if getattr(actions, "shape", None) != (n_lanes, *(spec.action_space.shape or ())):
            check_samples("actions", columns.placeholders(actions), spec, "action_space", n_lanes)
        if any(getattr(info, "shape", ())[:1] != (n_lanes,) for info in infos.values()):
            check_infos("agent_infos", columns.placeholders(infos), n_lanes)
        return chosen

    def _generator_states(self) -> bytes:
        states = [self._torch.get_rng_state()]
        if self._device.type == "cuda":
            states.append(self._torch.cuda.get_rng_state(self._device))
        return b"".join(state.numpy().tobytes() for state in states)

    def _end_tick(self, tick: int, is_last: bool, final: Columns, ended: "Tensor") -> None:
        """For a policy with memory. The last tick's resets are left to the next call."""
        if self._layers[-1]._bootstraps:
            if self._may_wait and not is_last and not ended.any():
                return
            self._final_infos[tick] = self._calls.final_info(final, np.ones(self._n_lanes, bool))
        for layer in () if is_last else self._layers:
            layer._reset_where(ended)

    def _finish(
        self, acting: _Acting, observations: Columns, finals: Columns, shown: Columns
    ) -> Rollout:
        lanes, has_finals = self._lanes, np.array(self._has_finals)
        results = stack_ticks(self._rewards, self._n_lanes), self._torch.cat(self._flags)
        wanted = tuple(map(_needed_on_host, self._env_infos)) if any(self._env_infos) else ()
        marks, (rewards, flags), wanted = fetch_together(
            (acting.finish(), results, wanted), self._device
        )
        self._check_actions(acting, marks)
        actions, agent_infos = (stack_ticks(own, self._n_lanes) for own in zip(*self._chosen))
        terminated, truncated = flags.reshape(-1, 2, self._n_lanes).swapaxes(0, 1)
        ended = terminated | truncated
        if is_lost := ended[~has_finals].any():
            lanes.check_missing_finals()
        env_infos, reset_infos = [], []
        for tick, infos in enumerate(map(_updated, self._env_infos, wanted)):
            of_step, of_reset = lanes.split_infos(infos, own := np.flatnonzero(ended[tick]))
            env_infos.append(of_step)
            if of_reset:
                reset_infos.append((tick, own, of_reset))
        block = Block(
            observations,
            actions,
            rewards,
            ended if lanes.description.is_finite_horizon else terminated,
            truncated,
            finals,
            stack_ticks(env_infos or [{}], self._n_lanes),
            agent_infos,
            final_infos_of=functools.partial(self._last_agent_infos, finals),
            has_finals=has_finals if is_lost else None,
        )
        return Rollout(block, shown, reset_infos)

    def _last_agent_infos(
        self, finals: Columns, ticks: np.ndarray, lanes: np.ndarray
    ) -> InfoColumns:
        if not self._layers[-1]._bootstraps:
            return {}
        if self._is_stateless:
            return final_infos_of(self._calls, take_cells(finals, ticks, lanes), self._n_lanes)
        asked, parts = zip(*self._final_infos.items())
        rows = take_cells(stack_ticks(parts, self._n_lanes), np.searchsorted(asked, ticks), lanes)
        return cast(InfoColumns, rows)

    def _check_actions(self, acting: _Acting, marks: tuple[np.ndarray, ...]) -> None:
        if np.isnan(marks).any():
            flags = np.reshape(columns.fetch(tuple(self._flags)), (-1, 2, self._n_lanes))
            problem, tick, lane = acting.first_fault()
            raise BadCell(problem, tick, lane, flags[:, 0] | flags[:, 1])


def _where(ended: "Tensor", final: "Tensor", shown: "Tensor") -> "Tensor":
    return final.where(ended.view(-1, *[1] * (shown.ndim - 1)), shown)


def _needed_on_host(infos: InfoColumns) -> InfoColumns:
    """The masks and the logged infos, each of which would otherwise take a wait of its own."""
    needed: InfoColumns = {}
    for key, column in infos.items():
        if isinstance(column, dict):
            needed[key] = _needed_on_host(column)
        elif key in logged.STEP_KEYS or (str(key).startswith("_") and key[1:] in infos):
            needed[key] = column
    return needed


def _updated(infos: InfoColumns, new: InfoColumns) -> InfoColumns:
    return infos | {
        key: _updated(cast(InfoColumns, infos[key]), own) if isinstance(own, dict) else own
        for key, own in new.items()
    }
