"""Lanes of a task, stepped together."""

import functools
import pickle
from collections.abc import Callable

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from trajkit._live import dumps
from trajkit._state import State, Stateful
from trajkit.data import EnvSpec
from trajkit.envs._jax.lanes import (
    LaneStates,
    checked_step,
    new_episodes,
    reset_where,
    step_and_reset,
    typed_like,
)
from trajkit.envs._jax.tasks import LIMIT_NAMES, Task, Tree, task_from_state
from trajkit.envs._layers import layers

_MOST_SCANS = 8


class JaxVectorEnv(Stateful, gymnasium.vector.VectorEnv):
    """Lanes of a task, with same-step autoreset and a dense `final_obs`. Gives JAX arrays.

    Lane i's first key is `fold_in(PRNGKey(seed), i)`. Each reset and each step splits the lane's
    key in two, keeps the first, and gives the second to the task.
    """

    _KIND = "jax env"
    _STORED = ("max_episode_steps",)
    _NOT_STORED = ("_task", "_params", "_lanes", "_reset_all", "_reset_some", "_step", "_scans")
    _scans: dict[object, Callable[..., Tree]]
    is_jax_env = True

    def __init__(self, task: Task, n_envs: int) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs = n_envs
        self.single_observation_space, self.single_action_space = task.spaces()
        self.observation_space = batch_space(self.single_observation_space, n_envs)
        self.action_space = batch_space(self.single_action_space, n_envs)
        self.max_episode_steps = task.max_episode_length
        self._params: Tree = None  # `[lanes, ...]`, once any has been set
        self._lanes: LaneStates | None = None
        self._compile(task)

    def reset(
        self, *, seed: int | None = None, options: dict[str, np.ndarray] | None = None
    ) -> tuple[Tree, dict[str, Tree]]:
        """Start new episodes in all lanes, or in those of `options["reset_mask"]`."""
        if options and "reset_mask" in options:
            self._lanes = self._reset_some(self._params, self._started(), options["reset_mask"])
        elif seed is None and self._lanes is not None:
            self._lanes = self._reset_all(self._params, self._lanes.keys)
        else:
            root = jax.random.PRNGKey(int(self.np_random.integers(2**31)) if seed is None else seed)
            keys = jax.vmap(jax.random.fold_in, (None, 0))(root, jnp.arange(self.num_envs))
            self._lanes = self._reset_all(self._params, keys)
        return self._lanes.observations, {}

    def step(self, actions: Tree) -> tuple[Tree, jax.Array, jax.Array, jax.Array, dict[str, Tree]]:
        """Step all lanes. The infos are the step's, also where an episode ended."""
        lanes, first = self._started(), jax.tree.leaves(actions)[0]
        if getattr(first, "committed", False) and not lanes.keys.committed:
            lanes = jax.device_put(lanes, first.sharding)  # as after a step, to save a compilation
        self._lanes, outcome, ended = self._step(self._params, lanes, actions)
        infos = {**outcome.info, "final_obs": outcome.observation, "_final_obs": ended}
        rewards, terminated, truncated = outcome[2:5]
        return self._lanes.observations, rewards, terminated, truncated, infos

    def get_attr(self, name: str) -> tuple[object, ...]:
        """Each lane's `params`, or that field of them; or else the env's attribute."""
        if not self._is_of_params(name):
            return (getattr(_holder(self._task, name), name),) * self.num_envs
        leaves, structure = jax.tree.flatten(self._params_by_lane())
        rows = [leaf.tolist() if leaf.ndim == 1 else leaf for leaf in map(np.array, leaves)]
        each = map(structure.unflatten, zip(*rows))
        return tuple(own if name == "params" else getattr(own, name) for own in each)

    def set_attr(self, name: str, values: object) -> None:
        """Set what `get_attr` gives, to one value or to a list with one for each lane.

        Params compile anew only the first time. An env's attribute does so at each change.
        """
        each = list(values) if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(each) != self.num_envs:
            raise ValueError(f"Expected one value, or {self.num_envs}, but got {len(each)}")
        if self._is_of_params(name):
            self._set_params(name, jax.tree.map(lambda *rows: np.array(rows), *each))
        elif all(value is each[0] or dumps(value) == dumps(each[0]) for value in each):
            self._change(lambda task: setattr(_holder(task, name), name, each[0]))
        else:
            raise ValueError(
                f"The lanes of a JAX env share one {name!r}, so give one value. What differs "
                "between lanes belongs in the env's state, or in gymnax's params."
            )

    def call(self, name: str, *args: object, **kwargs: object) -> tuple[object, ...]:
        """Call the env's method, once for all lanes. If that changes the env, it compiles anew."""
        if not callable((found := self.get_attr(name))[0]):
            return found
        result = self._change(lambda task: getattr(_holder(task, name), name)(*args, **kwargs))
        return (result,) * self.num_envs

    def _scan(self, rollout: Callable[..., Tree], static: tuple[object, ...], *given: Tree) -> Tree:
        """The results of `lanes, results = rollout(step, lanes, *static, *given)`, compiled."""
        lanes = self._started()
        if (key := (rollout, static)) not in self._scans:
            spec = EnvSpec(self.single_observation_space, self.single_action_space)
            step = functools.partial(checked_step, spec, self._task)

            @jax.jit
            def run(params: Tree, lanes: LaneStates, *given: Tree) -> Tree:
                return rollout(functools.partial(step, params), lanes, *static, *given)

            lanes = typed_like(lanes, run.eval_shape(self._params, lanes, *given)[0])
            self._scans = dict([*self._scans.items(), (key, run)][-_MOST_SCANS:])
        self._lanes, results = self._scans[key](self._params, lanes, *given)
        return results

    def _to_state(self) -> State:
        lanes = None if self._lanes is None else self._lanes._asdict()
        task = self._task.state() | ({} if self._params is None else {"by_lane": self._params})
        # A Brax env holds a module, which plain pickle cannot take.
        return {**super()._to_state(), "task": dumps(task), "lanes": lanes}

    def _from_state(self, state: State) -> None:
        super()._from_state(state)
        task = pickle.loads(state["task"])
        self._params = task.get("by_lane")
        self._lanes = None if state["lanes"] is None else LaneStates(**state["lanes"])
        self._compile(task_from_state(task))

    def _started(self) -> LaneStates:
        if self._lanes is None:
            raise gymnasium.error.ResetNeeded("Reset all lanes first: call reset()")
        return self._lanes

    def _compile(self, task: Task) -> None:
        def step(params: Tree, lanes: LaneStates, actions: Tree) -> Tree:
            lanes, outcome = step_and_reset(task, params, lanes, actions)
            return lanes, outcome, outcome.terminated | outcome.truncated

        self._task, self._step = task, jax.jit(step)
        self._reset_all = jax.jit(functools.partial(new_episodes, task))
        self._reset_some = jax.jit(functools.partial(reset_where, task))
        self._scans = {}

    def _change(self, change: Callable[[Task], object]) -> object:
        """Make a change to a copy of the task: JAX remembers what it has traced by identity."""
        task = task_from_state(pickle.loads(dumps(self._task.state())))
        before, result = dumps(task.state()), change(task)
        if dumps(task.state()) != before:
            self._compile(task)
        return result

    def _is_of_params(self, name: str) -> bool:
        params = self._task.params
        return params is not None and (name == "params" or hasattr(params, name))

    def _params_by_lane(self) -> Tree:
        if self._params is not None:
            return self._params
        return jax.tree.map(lambda leaf: np.array([leaf] * self.num_envs), self._task.params)

    def _set_params(self, name: str, values: Tree) -> None:
        old = self._params_by_lane()
        new = values if name == "params" else old.replace(**{name: values})
        shapes = [[np.shape(leaf) for leaf in jax.tree.leaves(each)] for each in (old, new)]
        is_static = name != "params" and np.shape(getattr(old, name)) == ()
        if is_static or type(old) is not type(new) or shapes[0] != shapes[1]:
            raise ValueError(
                f"The env's {name} can only take arrays of the shapes that it has. For any other "
                "change, give a new env as an env_update."
            )
        for limit in LIMIT_NAMES:
            if not np.array_equal(getattr(old, limit, 0), getattr(new, limit, 0)):
                raise ValueError(f"{limit} is in the spec. Give a new env as an env_update.")
        self._params = jax.tree.map(
            lambda now, was: jnp.asarray(np.asarray(now, np.result_type(now, was))), new, old
        )


def _holder(task: Task, name: str) -> object:
    """The innermost layer with that attribute. Brax's wrappers pass on reads, but not writes."""
    for layer in reversed(list(layers(task.env))):
        if hasattr(layer, name):
            return layer
    raise AttributeError(f"The JAX env has no attribute {name!r}, and nor have its params")
