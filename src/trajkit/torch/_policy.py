"""TorchPolicy."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from trajkit._state import State, Stateful
from trajkit.data._shared import Columns, InfoColumns, columns, map_space
from trajkit.policies._shared import (
    EVALUATION,
    OwnPolicy,
    SingleActionMixin,
    SpaceSource,
    for_outer_layer,
    heads,
    space_of,
)
from trajkit.torch._actions import ActionChooser
from trajkit.torch._block import BlockActing, Chosen
from trajkit.torch._distributions import Categorical, Gaussian
from trajkit.torch._finite import DeferredCheck
from trajkit.torch._modules import (
    Attributes,
    attributes_of,
    first_tensor,
    flatten_rnns,
    get_values,
    is_noisy,
    set_training,
    set_values,
    tensor_in,
    without_grad,
)
from trajkit.torch._operations import ON_HOST, operations_on
from trajkit.torch._outputs import by_name, step_outputs
from trajkit.torch._recurrence import Memory
from trajkit.torch._to_torch import Device, copy_as_tensors
from trajkit.torch._types import TensorColumns
from trajkit.torch._unroll import unroll

_IS_TRAINING = operator.itemgetter("training")
_CACHES = ("_layers", "_noisy_layers", "_anchor", "_chooser", "_local_module")


def _checked(module: object) -> torch.nn.Module:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be an instance of torch.nn.Module, but got {module!r}")
    return module


class TorchPolicy(SingleActionMixin, OwnPolicy, Stateful):
    """Wraps an `nn.Module` as a policy.

    The module is called with `[lanes, ...]` observations as tensors, in dicts and tuples if the
    space has them. Floats are in the module's dtype; integers keep theirs. It returns a dict of
    `[lanes, ...]` tensors, which chooses the action by one of:

    - `logits`: categorical, for Discrete or MultiDiscrete (with the parts' logits concatenated).
      A logit of -inf masks its action. For MultiBinary, each is the log-odds of a 1.
    - `mean` and `log_std`: Gaussian, for a Box. `log_std` may lack the lanes' axis.
    - `action`: taken as it is, for any space. Add `mode`, the action to take when deterministic.

    A bare tensor of floats is the logits where the space takes them. Any other is the action.

    `agent_infos` gets `log_prob`, a categorical's `mode`, and every output but `action`. If there
    is a `value` or any output of your own, `last_agent_infos` gets the outputs for the last
    observations. A `value` of shape `[lanes, 1]` is recorded as `[lanes]`.

    Compiled, TorchScript, parametrized and DistributedDataParallel modules work, and so do autocast
    and inference mode. Acting never waits for other ranks. A worker process gets its copy on the
    CPU, and runs `module.compile()` and compiled functions uncompiled.

    Args:
        module: Not copied. Samplers make their own copies.
        env_spec: An EnvSpec, an env, or an action space.
        deterministic: Take the most likely action. Also an attribute that can be set.
        device: Move the module there. The policy follows the module wherever it is.
        initial_state: Makes the policy recurrent: one lane's state at an episode's start, as a
            tensor or a dict or tuple of them. The module is called with `state=`, `[lanes, ...]`,
            and returns the next under `state`. `agent_infos["state"]` is the one before each step.
        prev_action: Call the module with `prev_action=`, as in `batch.prev_actions`.
        prev_reward: Call the module with `prev_reward=`, as in `batch.prev_rewards`.
        reward_shape: `(K,)` if `prev_reward` is a vector.
        eval_mode: Act in eval mode, so with dropout off and batch norm frozen. A NoisyNet's layers
            keep their mode, except in deterministic evaluation. They are those with parameters of
            their own, and a method `reset_noise` or "Noisy" in their class's name.
        seed: Matters only outside a sampler, since a sampler seeds each of its copies.
    """

    _STORED = ("_module", "_space", "deterministic", "_eval_mode", "_device", "_bootstraps", "_rng")
    _NOT_STORED = ("_memory", "_deferred", "_operations", "_is_unused_copy", *_CACHES)
    _WRITTEN_BY_ACTING = ("_bootstraps",)
    _takes_live = True

    def __init__(
        self,
        module: torch.nn.Module,
        env_spec: SpaceSource,
        *,
        deterministic: bool = False,
        device: Device = None,
        initial_state: TensorColumns | None = None,
        prev_action: bool = False,
        prev_reward: bool = False,
        reward_shape: tuple[int, ...] = (),
        eval_mode: bool = True,
        seed: int | None = None,
    ) -> None:
        self._module = _checked(module) if device is None else _checked(module).to(device)
        self.deterministic = deterministic
        self._space = space = space_of(env_spec, "action_space")
        self._eval_mode = eval_mode
        self._device = torch.device("cpu" if device is None else device)  # if it has no tensors
        self._bootstraps = True
        self._deferred = DeferredCheck()
        self._operations = ON_HOST  # those of the last actions
        self._is_unused_copy = False

        initial = {} if initial_state is None else {"state": initial_state}
        if prev_action:
            initial["prev_action"] = map_space(lambda leaf: np.zeros(leaf.shape, leaf.dtype), space)
        if prev_reward:
            initial["prev_reward"] = np.zeros(reward_shape)
        self._memory = Memory(columns.snapshot(initial)) if initial else None
        self.seed(seed)

    @property
    def module(self) -> torch.nn.Module:
        """The module."""
        return self._module

    @module.setter
    def module(self, module: torch.nn.Module) -> None:
        self._module = _checked(module)
        self._forget()

    @property
    def device(self) -> torch.device:
        """The device that the module is on."""
        return self._device if self._anchor is None else tensor_in(*self._anchor).device

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        """An action for each lane, and the infos, as arrays.

        Raises ValueError if a lane's distribution is not valid, unless `live` is False there.
        """
        return self._act(observations, live, None)

    def get_tensor_actions(
        self, observations: TensorColumns, live: np.ndarray | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """`get_actions` on the module's device: it gives tensors, and never waits for the device.

        So it cannot raise for a distribution that is not valid: `check_actions` does that.
        """
        device = self.device
        return self._act(columns.to_device(observations, device), live, device)

    def check_actions(self) -> None:
        """Raise ValueError if `get_tensor_actions` met an invalid lane since the last check."""
        self._deferred.finish()

    def final_info(self, observations: Columns, mask: np.ndarray) -> InfoColumns:
        """The module's outputs, such as `value`, where a trajectory stops. No state changes.

        After `get_tensor_actions`, tensor observations give tensors.
        """
        if not self._bootstraps:
            return {}
        operations = ON_HOST
        if self._operations.device is not None and columns.has_tensors(observations):
            operations = self._operations
            if (device := self.device) != operations.device:
                operations = operations_on(device, self._deferred)
            observations = columns.to_device(observations, device)
        outputs, memory = self._run(observations)
        if "state" in memory:
            outputs["state"] = memory["state"]
        convert = operations.convert
        infos = {name: convert(value) for name, value in outputs.items() if name != "action"}
        if "mean" in infos and "log_std" in infos:
            infos["log_std"] = operations.broadcast(infos["log_std"], infos["mean"].shape)
        return infos

    def distribution(self, outputs: torch.Tensor | Mapping[str, object]) -> Categorical | Gaussian:
        """The action distribution, for a loss, from the module's outputs or recorded agent infos.

        It has `log_prob(actions)`, `entropy()` and `kl(other)`. They take any leading axes, give
        one differentiable number for each action, and stay finite where logits are -inf.
        """
        return self._chooser.distribution(by_name(outputs, self._chooser.bare_name))

    def unroll(
        self,
        observations: TensorColumns,
        state: TensorColumns | None = None,
        prev_actions: TensorColumns | None = None,
        prev_rewards: torch.Tensor | None = None,
    ) -> dict[str, Any]:
        """Run the module along sequences, with gradients. Gives its outputs as `[N, T, ...]`.

        Args:
            observations: `[N, T, ...]` tensors, as from `to_torch(batch.to_padded())`.
            state: `[N, T, ...]`, the padded `agent_infos["state"]`. Only step 0's is used, and the
                module computes the rest. In the result, too, `state` is the one before each step.
            prev_actions: `[N, T, ...]`, if the policy takes them.
            prev_rewards: `[N, T]`, if the policy takes them.
        """
        given = {"state": state, "prev_action": prev_actions, "prev_reward": prev_rewards}
        initial = self._memory.initial if self._memory else {}
        return unroll(self._module, self._chooser.bare_name, observations, given, initial)

    def reset(self, do_resets: np.ndarray | None = None) -> None:
        """Start episodes in these lanes (bool `[lanes]`), or in all."""
        if self._memory is not None:
            self._memory.reset(None if do_resets is None else np.asarray(do_resets, bool))

    def observe(self, actions: Columns, rewards: np.ndarray) -> None:
        """Store the executed actions and their rewards, for `prev_action` and `prev_reward`."""
        if self._memory is not None and self._memory.initial.keys() != {"state"}:
            if self._operations.device is None or not isinstance(rewards, torch.Tensor):
                rewards = np.asarray(rewards, np.float64)
            self._memory.keep(len(rewards), prev_action=actions, prev_reward=rewards)

    def get_state(self) -> dict[str, Columns] | None:
        """A copy of the `[lanes, ...]` state, previous action and reward, or None."""
        current = self._memory and self._memory.current
        return columns.snapshot(current) if current else None

    def set_state(self, state: Columns | None) -> None:
        """Restore what `get_state` returned. Missing parts start from their initial values."""
        if self._memory is not None and isinstance(state, dict) and state:
            self._memory.reset(None)
            self._memory.keep(columns.n_rows(state), **state)

    def get_param_values(self) -> dict[str, Any]:
        """A copy of the module's `state_dict`, parameters and buffers, as arrays."""
        return get_values(self._module)

    def set_param_values(self, values: Mapping[str, object]) -> None:
        """Load what `get_param_values` returned, or a `state_dict`. Per-lane state is kept."""
        set_values(self._module, values)

    def seed(self, seed: int | None) -> None:
        """Restart the generator that actions are sampled from. Samplers call it."""
        self._rng = np.random.default_rng(seed)

    def __repr__(self) -> str:
        return f"TorchPolicy({type(self._module).__name__}, {self._space})"

    def _to_state(self) -> State:
        return {
            **super()._to_state(),
            "memory": self._memory and self._memory.state(),
            "unchecked": self._deferred.marks(),
            "acted_on": self._operations.device,
        }

    def _from_state(self, state: State) -> None:
        super()._from_state(state)
        self._memory = state["memory"] and Memory(**state["memory"], device=state["acted_on"])
        self._deferred = DeferredCheck(state["unchecked"])
        self._operations = operations_on(state["acted_on"], self._deferred)
        self._is_unused_copy = True
        self._forget()

    def _reset_where(self, ended: torch.Tensor) -> None:
        if self._memory is not None:
            self._memory.reset_where(ended)

    @contextlib.contextmanager
    def _acting_in_block(self) -> Iterator[BlockActing]:
        """Inside it, the caller takes the place of `check_actions`, and need copy no result."""
        if (device := self.device) != self._operations.device:
            self._act_on(device)
        usual, block = self._operations, BlockActing(self._operations)
        training = self._layers_to_switch()
        try:
            self._operations = block.operations
            set_training(training, False)
            yield block
        finally:
            set_training(training, True)
            self._operations = usual

    def _act_on(self, device: torch.device | None) -> None:
        self._operations = operations_on(device, self._deferred)
        if self._memory is not None:
            self._memory.move(device)

    def _forget(self) -> None:
        for name in _CACHES:
            vars(self).pop(name, None)

    def _layers_to_switch(self) -> list[Attributes]:
        """Those that are in training mode, and must act in eval mode."""
        layers = self._layers
        if self._noisy_layers and EVALUATION.get():
            layers = layers + self._noisy_layers
        return list(filter(_IS_TRAINING, layers))

    # Never stored: a TorchScript module's copy has layers of its own, not the copies of these.
    @functools.cached_property
    def _layers(self) -> list[Attributes]:
        layers = self._module.modules() if self._eval_mode else ()
        return [attributes_of(layer) for layer in layers if not is_noisy(layer)]

    @functools.cached_property
    def _noisy_layers(self) -> list[Attributes]:
        layers = self._module.modules() if self._eval_mode else ()
        return [attributes_of(layer) for layer in layers if is_noisy(layer)]

    @functools.cached_property
    def _anchor(self) -> tuple[torch.nn.Module, str] | None:
        return first_tensor(self._module)

    @functools.cached_property
    def _local_module(self) -> torch.nn.Module:
        """Acting must not wait for other ranks, which take other numbers of ticks."""
        is_distributed = isinstance(self._module, torch.nn.parallel.DistributedDataParallel)
        return self._module.get_submodule("module") if is_distributed else self._module

    @functools.cached_property
    def _chooser(self) -> ActionChooser:
        return ActionChooser(self._space)

    @property
    def _is_stateless(self) -> bool:
        return self._memory is None

    def _act(
        self, observations: TensorColumns, live: np.ndarray | None, device: torch.device | None
    ) -> tuple[TensorColumns, dict[str, TensorColumns]]:
        """One tick, with tensors on `device`, or with arrays if it is None."""
        if device != self._operations.device:
            self._act_on(device)
        return self._choose(observations, *self._run(observations), live)

    def _actor_in_block(self, block: BlockActing, n_ticks: int) -> Callable[[Any], Chosen]:
        """`get_tensor_actions`, for a caller that reads no info before the block's end."""
        has_float32 = self._anchor and tensor_in(*self._anchor).dtype is torch.float32
        if self._memory or self.deterministic or n_ticks == 1 or not has_float32:
            return lambda observations: self._choose(observations, *self._run(observations))
        return block.actor(self._local_module, self._run, self._choose, self._rng, n_ticks)

    def _choose(
        self,
        observations: TensorColumns,
        outputs: dict[str, TensorColumns],
        memory: dict[str, Columns],
        live: np.ndarray | None = None,
    ) -> tuple[TensorColumns, dict[str, TensorColumns]]:
        self._bootstraps = not heads.NAMES.issuperset(outputs)
        n_lanes = columns.n_rows(observations)
        rng = None if self.deterministic else self._rng
        actions, infos = self._chooser.choose(outputs, n_lanes, live, rng, self._operations)
        if self._memory is not None:
            self._memory.keep(n_lanes, state=infos.get("state"), prev_action=actions)
            if "state" in memory:
                infos["state"] = memory["state"]
        return for_outer_layer(actions, infos)

    def _run(self, observations: Columns) -> tuple[dict[str, TensorColumns], dict[str, Columns]]:
        """The module's outputs, with no gradients, and the memory that it was given."""
        if self._is_unused_copy:
            self._is_unused_copy = False
            flatten_rnns(self._module)
        if self._anchor is None:
            device, dtype = self._device, torch.get_default_dtype()
        else:
            anchor = tensor_in(*self._anchor)
            device, dtype = None if anchor.is_cpu else anchor.device, anchor.dtype
        memory = self._memory.recall(columns.n_rows(observations)) if self._memory else {}
        keywords = copy_as_tensors(memory, device, dtype) if memory else memory
        training = self._layers_to_switch()
        try:
            set_training(training, False)
            outputs = without_grad(
                self._local_module, copy_as_tensors(observations, device, dtype), keywords
            )
        finally:
            set_training(training, True)
        return step_outputs(outputs, self._chooser.bare_name, "state" in memory), memory
