"""A policy's `apply`, and the pure functions that act with it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from trajkit.data._shared import Space, is_float_box
from trajkit.jax._distributions import Categorical, Gaussian, by_part
from trajkit.policies._shared import Fixed, Manner, Tree, heads

Outputs: TypeAlias = dict[str, jax.Array]
Shapes: TypeAlias = dict[str, tuple[int, ...]]


class Network(Fixed):
    """An Actor whose inputs are `(params, initial_state)`. A policy's copies share one.

    Attributes:
        shapes: Those of the params, by path. None until the first are seen.
        bootstraps: Whether `apply` returns anything for `final_info`. True until it is traced.
        jitted_tick, jitted_final_info: They keep their compilations.
    """

    def __init__(self, apply: Callable[..., object], space: Space, shapes: Shapes | None) -> None:
        self.apply, self.space, self.shapes, self.bootstraps = apply, space, shapes, True
        self.jitted_tick = jax.jit(self._tick, static_argnums=4)
        self.jitted_final_info = jax.jit(self.final_info)

    def __reduce__(self) -> tuple[object, ...]:
        return tuple, ((self.apply, self.space, self.shapes),)

    def draw(self, key: jax.Array, n_lanes: int) -> Tree:
        """The noise for the space's distribution, and the key for `apply`, if each is of use."""
        key, own_key = jax.random.wrap_key_data(key, impl="threefry2x32"), None
        if self._takes_key:
            key, own_key = jax.random.split(key)
        if heads.takes_logits(self.space):
            shape = n_lanes, *self._choices.shape, self._choices.n_choices
            return jax.random.gumbel(key, shape), own_key
        if is_float_box(self.space):
            return jax.random.normal(key, (n_lanes, *(self.space.shape or ()))), own_key
        return None, own_key

    def act(
        self, inputs: Tree, observations: Tree, state: Tree, noise: Tree, manner: Manner
    ) -> tuple[Tree, Outputs, Tree]:
        outputs, next_state = self._run(inputs, observations, state, noise[1])
        distribution = None if "action" in outputs else self.distribution(outputs)
        for name, value in outputs.items():
            if any(leaf.shape[:1] != (_n_rows(observations),) for leaf in jax.tree.leaves(value)):
                raise ValueError(
                    f"apply must give a row of {name!r} for each of {_n_rows(observations)} lanes, "
                    f"but it has shape {jax.tree.map(jnp.shape, value)}"
                )
        if distribution is not None:
            actions = distribution.mode() if manner == "mode" else distribution._with(noise[0])
            return actions, outputs, next_state
        actions, outputs["action"] = outputs["action"], None
        if (
            manner != "sample"
            and outputs.get("mean", actions) is not actions
            and "mode" not in outputs
        ):
            raise ValueError(
                "apply returns its own 'action' and a 'mean', but no 'mode', so its deterministic "
                "action is not known. Also return that, as 'mode': jnp.tanh(mean) if it squashes, "
                "and otherwise mean."
            )
        return outputs.get("mode", actions) if manner == "mode" else actions, outputs, next_state

    def describe(self, actions: Tree, outputs: Outputs) -> tuple[Outputs, jax.Array]:
        infos, n_lanes = dict(outputs), _n_rows(actions)
        if "action" in infos:
            del infos["action"]
            checked = actions if is_float_box(self.space) else jnp.zeros(n_lanes)
        else:
            distribution = self.distribution(outputs)
            checked = infos["log_prob"] = distribution.log_prob(actions)
            if "logits" in infos:
                infos["mode"] = distribution.mode()
                checked = by_part(infos["logits"], self._choices).max(-1)
        return infos, jnp.isfinite(checked).reshape(n_lanes, -1).all(1)

    def final_info(self, inputs: Tree, observations: Tree, state: Tree) -> Outputs:
        infos, _ = self._run(inputs, observations, state, jax.random.key(0))
        return {
            name: value for name, value in infos.items() if name != "action" and self.bootstraps
        }

    def distribution(self, outputs: object) -> Categorical | Gaussian:
        named = self._by_name(outputs)
        if "logits" in named:
            return Categorical(_widened(named["logits"]), self._choices)
        if "mean" not in named or "log_std" not in named:
            raise ValueError(
                "Expected 'logits', or 'mean' and 'log_std' (or, to act with no distribution, "
                f"'action'), but the outputs of apply are {list(named)}"
            )
        return Gaussian(_widened(named["mean"]), _widened(named["log_std"]), self.space)

    def check_params(self, params: Tree) -> None:
        old, new = self.shapes, shapes_of(params)
        if old is not None and old != new:
            name = next(name for name in {**old, **new} if old.get(name) != new.get(name))
            raise ValueError(
                f"params must keep their shapes, but params{name} was {old.get(name, 'absent')} "
                f"and is now {new.get(name, 'absent')}. For another network, set policy.apply too."
            )

    @functools.cached_property
    def _choices(self) -> heads.Choices:
        return heads.Choices(self.space)

    @functools.cached_property
    def _takes_key(self) -> bool:
        return "key" in inspect.signature(self.apply).parameters

    def _tick(
        self, inputs: Tree, observations: Tree, state: Tree, key: jax.Array, manner: Manner
    ) -> tuple[Tree, Tree, Outputs, jax.Array]:
        noise = self.draw(key, _n_rows(observations))
        actions, outputs, next_state = self.act(inputs, observations, state, noise, manner)
        return actions, next_state, *self.describe(actions, outputs)

    def _run(
        self, inputs: Tree, observations: Tree, state: Tree, key: jax.Array | None
    ) -> tuple[Outputs, Tree]:
        """The outputs as infos, with the `state` that was given; and the next state."""
        params, initial = inputs
        self.check_params(params)
        keywords = {"key": key} if self._takes_key else {}
        if initial is not None:
            keywords["state"] = jax.tree.structure(initial).unflatten(jax.tree.leaves(state))
        try:
            outputs = self._by_name(self.apply(params, observations, **keywords))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise TypeError(
                "apply cannot be traced by jax.jit. Write it with jax.numpy, and jnp.where in "
                f"place of `if`, or give the sampler a plain function as its policy. {error}"
            ) from error
        if ("state" in outputs) != (initial is not None):
            raise ValueError(
                "A recurrent policy needs both initial_state= and an apply that returns its next "
                f"'state', but has only one. apply returned {list(outputs)}."
            )
        self.shapes, self.bootstraps = shapes_of(params), not heads.NAMES.issuperset(outputs)
        infos = jax.tree.map(_widened, as_columns(outputs))
        if getattr(infos.get("value"), "shape", ())[1:] == (1,):
            infos["value"] = infos["value"][:, 0]
        if "mean" in infos and "log_std" in infos:
            with contextlib.suppress(ValueError):  # a Gaussian says what is wrong
                infos["log_std"] = jnp.broadcast_to(infos["log_std"], infos["mean"].shape)
        if initial is None:
            return infos, None
        next_state, infos["state"] = infos["state"], state
        expected, got = (jax.tree.map(lambda leaf: str(leaf.shape), s) for s in (state, next_state))
        if got != expected:
            raise ValueError(
                f"state must be {expected}, which is {_n_rows(state)} lanes of initial_state, but "
                f"apply returned {got}"
            )
        return infos, jax.tree.map(_typed_as, next_state, state)

    def _by_name(self, outputs: object) -> Outputs:
        if isinstance(outputs, Mapping):
            return dict(outputs)
        if not hasattr(outputs, "dtype"):
            raise TypeError(
                "apply must return an array or a dict, such as {'logits': ..., 'value': ...}, but "
                f"returned a {type(outputs).__name__}"
            )
        array = jnp.asarray(outputs)
        are_logits = heads.takes_logits(self.space) and jnp.issubdtype(array.dtype, jnp.floating)
        return {"logits" if are_logits else "action": array}


def shapes_of(params: Tree) -> Shapes:
    leaves = jax.tree_util.tree_leaves_with_path(params)
    return {jax.tree_util.keystr(path): getattr(leaf, "shape", ()) for path, leaf in leaves}


def as_columns(tree: Tree) -> Tree:
    """With the same leaves, in plain dicts and tuples."""
    if isinstance(tree, Mapping):
        return {key: as_columns(value) for key, value in tree.items() if value is not None}
    children = jax.tree.leaves(tree, lambda node: node is not tree)
    return tree if children and children[0] is tree else tuple(map(as_columns, children))


def _widened(leaf: jax.typing.ArrayLike) -> jax.Array:
    """With at least 32 bits if it has floats, or log-probabilities would be far off."""
    array = jnp.asarray(leaf)
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(jnp.float32) if is_narrow else array


def _typed_as(new: jax.Array, old: jax.Array) -> jax.Array:
    if not np.can_cast(new.dtype, old.dtype, "same_kind"):
        raise ValueError(
            f"apply returns a state of {new.dtype}, where initial_state has {old.dtype}. Give an "
            f"initial_state of {new.dtype}."
        )
    return new.astype(old.dtype)


def _n_rows(tree: Tree) -> int:
    return len(jax.tree.leaves(tree)[0])
