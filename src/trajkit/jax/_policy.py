"""JaxPolicy."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from typing_extensions import Self

from trajkit._state import State, Stateful
from trajkit.data._shared import Columns, InfoColumns, columns
from trajkit.jax._distributions import Categorical, Gaussian
from trajkit.jax._network import Network, as_columns, shapes_of
from trajkit.policies._shared import (
    EVALUATION,
    INVALID_ACTION,
    Manner,
    OwnPolicy,
    PurePolicy,
    SingleActionMixin,
    SpaceSource,
    Tree,
    check_lanes,
    for_outer_layer,
    space_of,
)


class Params(Stateful):
    """Holds a policy's params. A Collector's copies in this process share it."""

    _KIND = "jax params"
    _STORED = ("tree",)

    def __init__(self, tree: Tree) -> None:
        self.tree = tree


class JaxPolicy(SingleActionMixin, OwnPolicy, Stateful):
    """Wraps a pure JAX function as a policy. On a JAX env, its fragments are one compiled scan.

    `apply(params, observations)` gets `[lanes, ...]` arrays, in dicts and tuples if the space has
    them. It returns a dict of `[lanes, ...]` arrays, which chooses the action by one of:

    - `logits`: categorical, for Discrete or MultiDiscrete (with the parts' logits concatenated).
      A logit of -inf masks its action. For MultiBinary, each is the log-odds of a 1.
    - `mean` and `log_std`: Gaussian, for a Box. `log_std` may lack the lanes' axis.
    - `action`: taken as it is, for any space. Add `mode`, the action to take when deterministic.

    A bare array of floats is the logits where the space takes them. Any other is the action.

    `agent_infos` gets `log_prob`, a categorical's `mode`, and every output but `action`. If there
    is a `value` or any output of your own, `last_agent_infos` gets the outputs for the last
    observations. A `value` of shape `[lanes, 1]` is recorded as `[lanes]`.

    Args:
        apply: Such as a Flax module's. It is jitted, so whatever changes belongs in `params`. If it
            has a parameter named `key`, that gets a new random key in each tick.
        params: Any pytree of arrays. Not copied.
        env_spec: An EnvSpec, an env, or an action space.
        initial_state: Makes the policy recurrent: one lane's state at an episode's start, as a
            pytree. `apply` is called with `state=`, `[lanes, ...]`, and returns the next under
            `state`. `agent_infos["state"]` is the one before each step.
        deterministic: Take the most likely action. Also an attribute that can be set.
        seed: Matters only outside a sampler, since a sampler seeds each of its copies.
    """

    _STORED = ("_network", "_params", "deterministic", "_initial_state", "_state", "_rng")
    _WRITTEN_BY_ACTING = ("_state",)
    _takes_live = True

    def __init__(
        self,
        apply: Callable[..., object],
        params: Tree,
        env_spec: SpaceSource,
        *,
        initial_state: Tree = None,
        deterministic: bool = False,
        seed: int | None = None,
    ) -> None:
        space = space_of(env_spec, "action_space")
        self._network = Network(_checked(apply), space, shapes_of(params))
        self._params, self.deterministic = Params(params), deterministic
        self._initial_state = jax.tree.map(columns.snapshot, initial_state)
        self._state: Columns | None = None  # until the number of lanes is known
        self.seed(seed)

    @property
    def params(self) -> Tree:
        """Set it to update the policy, which compiles nothing."""
        return self._params.tree

    @params.setter
    def params(self, params: Tree) -> None:
        self._params.tree = params

    @property
    def apply(self) -> Callable[..., object]:
        """The function. Setting it compiles anew, and lets the params take other shapes."""
        return self._network.apply

    @apply.setter
    def apply(self, apply: Callable[..., object]) -> None:
        self._network = Network(_checked(apply), self._network.space, None)

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        """An action for each lane, and the infos, as numpy arrays, from one jitted call.

        Raises ValueError if a lane's distribution is not valid, unless `live` is False there.
        """
        state, key = self._recall(columns.n_rows(observations)), self._next_keys(1)[0]
        results = self._network.jitted_tick(
            self._inputs(), _numeric(observations), state, key, self._manner()
        )
        actions, next_state, infos, is_valid = jax.tree.map(np.array, results)
        if (is_bad := ~is_valid if live is None else ~is_valid & live).any():
            raise ValueError(f"{INVALID_ACTION} in lane {is_bad.argmax()}")
        self._state, dtype = next_state, np.dtype(getattr(self._network.space, "dtype", None))
        if isinstance(actions, np.ndarray) and actions.dtype.kind in "iu" and dtype.kind in "iu":
            actions = actions.astype(dtype)  # JAX's integers have 32 bits
        return for_outer_layer(actions, infos)

    def final_info(self, observations: Columns, mask: np.ndarray) -> InfoColumns:
        """The outputs of `apply`, such as `value`, where a trajectory stops. No state changes."""
        if not self._network.bootstraps:
            return {}
        state = self._recall(columns.n_rows(observations))
        infos = self._network.jitted_final_info(self._inputs(), _numeric(observations), state)
        return jax.tree.map(np.array, infos)

    def distribution(self, outputs: jax.Array | Mapping[str, object]) -> Categorical | Gaussian:
        """The action distribution, for a loss, from the outputs of `apply` or recorded infos.

        It has `log_prob(actions)`, `entropy()`, `kl(other)`, `sample(key)` and `mode()`. They take
        any leading axes, can be jitted and differentiated, and stay finite where logits are -inf.
        """
        return self._network.distribution(outputs)

    def reset(self, do_resets: np.ndarray | None = None) -> None:
        """Start episodes in these lanes (bool `[lanes]`), or in all."""
        if self._state is None or do_resets is None or np.all(do_resets):
            self._state = None  # the number of lanes may change
        else:
            state = columns.snapshot(self._recall(len(do_resets)))
            self._state = columns.put(state, np.asarray(do_resets, bool), self._initial_columns())

    def get_state(self) -> dict[str, Columns] | None:
        """A copy of the `[lanes, ...]` state, under `state`; or None."""
        return None if self._state is None else {"state": columns.snapshot(self._state)}

    def set_state(self, state: Columns | None) -> None:
        """Restore what `get_state` returned. One of another shape starts from `initial_state`."""
        if self._initial_state is not None and isinstance(state, dict) and "state" in state:
            own, initial = columns.snapshot(state["state"]), _repeated(self._initial_columns(), 1)
            rows = [[leaf.shape[1:] for leaf in jax.tree.leaves(each)] for each in (own, initial)]
            self._state = own if rows[0] == rows[1] else None

    def get_param_values(self) -> Tree:
        """A copy of `params`, as numpy arrays."""
        return jax.tree.map(np.array, self.params)

    def set_param_values(self, values: Tree) -> None:
        """Set `params` to a copy of these. Per-lane state is kept."""
        self._network.check_params(values)
        self.params = jax.tree.map(jnp.array, values)

    def seed(self, seed: int | None) -> None:
        """Restart the generator that the keys come from. Samplers call it."""
        self._rng = np.random.default_rng(seed)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _params=Params(self.params))
        return twin

    def __repr__(self) -> str:
        name = getattr(self.apply, "__name__", type(self.apply).__name__)
        return f"JaxPolicy({name}, {self._network.space})"

    @property
    def _is_stateless(self) -> bool:
        return self._initial_state is None

    def _as_pure(self) -> PurePolicy:
        initial = None if self._initial_state is None else self._initial_columns()
        return PurePolicy(self._network, self._inputs(), self._manner(), initial, self)

    def _set_part(self, key: str, value: Tree) -> None:
        is_unpickled = key == ".network" and isinstance(value, tuple)
        super()._set_part(key, Network(*value) if is_unpickled else value)

    def _from_state(self, state: State) -> None:
        super()._from_state(state)
        self._set_part(".network", state["network"])

    def _inputs(self) -> Tree:
        return jax.tree.map(_strongly_typed, self.params), self._initial_state

    def _manner(self) -> Manner:
        return "mode" if self.deterministic else "evaluation" if EVALUATION.get() else "sample"

    def _next_keys(self, count: int) -> np.ndarray:
        return self._rng.bit_generator.random_raw((count, 1)).view(np.uint32)

    def _initial_columns(self) -> Columns:
        return as_columns(self._initial_state)

    def _recall(self, n_lanes: int) -> Columns | None:
        if self._state is not None:
            check_lanes(self._state, n_lanes)
        elif self._initial_state is not None:
            return _repeated(self._initial_columns(), n_lanes)
        return self._state


def _checked(apply: Callable[..., object]) -> Callable[..., object]:
    if not callable(apply) or (hasattr(apply, "init") and hasattr(apply, "apply")):
        raise TypeError(
            "apply must be a function of params and observations, such as a Flax module's "
            f"`module.apply`, but got a {type(apply).__name__}"
        )
    return apply


def _repeated(row: Columns, n_lanes: int) -> Columns:
    return columns.map_leaves(lambda leaf: leaf[None].repeat(n_lanes, 0), row)


def _numeric(observations: Columns) -> Tree:
    """With None in place of text and objects, which JAX cannot take."""
    return columns.map_leaves(
        lambda leaf: None if (array := np.asarray(leaf)).dtype.kind in "OUS" else array,
        observations,
    )


def _strongly_typed(leaf: Tree) -> Tree:
    """An optimizer's first step does this to `jnp.full(3, -0.5)`, which would then compile anew."""
    return leaf.astype(leaf.dtype) if getattr(leaf, "weak_type", False) else leaf
