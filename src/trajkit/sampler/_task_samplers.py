"""Drawing tasks, as env updates."""

import abc
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from trajkit._engine.env_updates import (
    EnvUpdate,
    ExistingEnvUpdate,
    NewEnvUpdate,
    SetTaskUpdate,
    copy_env,
)
from trajkit._state import Stateful
from trajkit._util.arguments import check_count, check_seed
from trajkit._util.global_generators import GlobalStreams
from trajkit._util.seeds import seed_sequence
from trajkit.envs._shared import EnvConstructor, construct, find_attribute, is_constructor

T = TypeVar("T")


class TaskSampler(Stateful, abc.ABC):
    """Draws tasks. Give the result to a sampler as its `env_update`."""

    @abc.abstractmethod
    def sample(self, n_tasks: int, with_replacement: bool = False) -> list[EnvUpdate]:
        """An update for each of `n_tasks` tasks."""

    @property
    def n_tasks(self) -> int | None:
        """How many tasks there are, or None if there is no fixed number."""
        return None


class ConstructEnvsSampler(TaskSampler):
    """Each task is an env that the worker makes.

    Args:
        env_constructors: A callable or a Gymnasium id for each task.
        seed: By default, draws come from numpy's global generator.
    """

    _STORED = ("_updates", "_rng")

    def __init__(
        self, env_constructors: Sequence[EnvConstructor], *, seed: int | None = None
    ) -> None:
        self._updates = [NewEnvUpdate(each) for each in _non_empty(env_constructors)]
        self._rng = _generator(seed)

    @property
    def n_tasks(self) -> int:
        """The number of constructors."""
        return len(self._updates)

    def sample(self, n_tasks: int, with_replacement: bool = False) -> list[EnvUpdate]:
        """Random tasks. Without replacement, no task repeats until all have been drawn."""
        chosen = _choose(self._rng, n_tasks, self.n_tasks, with_replacement)
        return [self._updates[index] for index in chosen]


class SetTaskSampler(TaskSampler):
    """Tasks come from an env's `sample_tasks(n)`, and go to the workers' `set_task`.

    Args:
        env_constructor: A callable or a Gymnasium id.
        seed: By default, draws come from numpy's global generator.
    """

    _STORED = ("_constructor", "_env", "_rng")

    def __init__(self, env_constructor: EnvConstructor, *, seed: int | None = None) -> None:
        if not is_constructor(env_constructor):
            raise TypeError(f"Expected a callable or a Gymnasium id, but got {env_constructor!r}")
        self._constructor = env_constructor
        self._env = construct(env_constructor)
        if find_attribute(self._env, "sample_tasks") is None:
            raise TypeError(f"SetTaskSampler needs an env with sample_tasks, not {self._env!r}")
        self._rng = _generator(seed)

    @property
    def n_tasks(self) -> int | None:
        """The env's `num_tasks`, if it has one."""
        return find_attribute(self._env, "num_tasks")

    def sample(self, n_tasks: int, with_replacement: bool = False) -> list[EnvUpdate]:
        """What the env's `sample_tasks` gives. It alone decides about replacement."""
        count = check_count("n_tasks", n_tasks)
        seed = int((self._rng or np.random).choice(2**31))
        base = getattr(self._env, "unwrapped", self._env)
        if hasattr(type(base), "np_random"):
            base.np_random = np.random.default_rng(seed)  # type: ignore[attr-defined]
        sample_tasks = find_attribute(self._env, "sample_tasks")
        tasks = GlobalStreams(seed_sequence(seed)).run(lambda: list(sample_tasks(count)))
        if len(tasks) != count:
            raise ValueError(f"The env's sample_tasks({count}) gave {len(tasks)} tasks")
        return [SetTaskUpdate(self._constructor, task) for task in tasks]


class EnvPoolSampler(TaskSampler):
    """Each task is an env that exists already.

    Args:
        envs: One for each task.
        seed: By default, draws come from numpy's global generator.
    """

    _STORED = ("_envs", "_rng")

    def __init__(self, envs: Sequence[object], *, seed: int | None = None) -> None:
        self._envs = _non_empty(envs)
        if any(map(is_constructor, self._envs)):
            raise TypeError(
                "EnvPoolSampler takes envs. For constructors, use ConstructEnvsSampler."
            )
        self._rng = _generator(seed)

    @property
    def n_tasks(self) -> int:
        """The size of the pool."""
        return len(self._envs)

    def sample(self, n_tasks: int, with_replacement: bool = False) -> list[EnvUpdate]:
        """Different envs of the pool. Asking for more than it has, or for repeats, is an error."""
        if with_replacement:
            raise ValueError(
                "EnvPoolSampler cannot sample with replacement, since two lanes cannot share an "
                "env. Call grow_pool for more copies, or use ConstructEnvsSampler."
            )
        if check_count("n_tasks", n_tasks) > self.n_tasks:
            raise ValueError(
                f"Cannot sample {n_tasks} envs from a pool of {self.n_tasks}. Call grow_pool."
            )
        chosen = _choose(self._rng, n_tasks, self.n_tasks, False)
        return [ExistingEnvUpdate(self._envs[index]) for index in chosen]

    def grow_pool(self, new_size: int) -> None:
        """Add copies of the envs, in turn, until there are `new_size`."""
        known = self.n_tasks
        extra = range(check_count("new_size", new_size) - known)
        self._envs += [copy_env(self._envs[index % known]) for index in extra]


def _non_empty(tasks: Iterable[T]) -> list[T]:
    if isinstance(tasks, str) or not isinstance(tasks, Iterable) or not (tasks := list(tasks)):
        raise ValueError(f"Expected a list with at least one task, but got {tasks!r}")
    return tasks


def _generator(seed: int | None) -> np.random.Generator | None:
    return None if check_seed(seed) is None else np.random.default_rng(seed)


def _choose(
    rng: np.random.Generator | None, count: int, total: int, with_replacement: bool
) -> list[int]:
    count, source = check_count("n_tasks", count), rng or np.random
    if with_replacement:
        return source.choice(total, count).tolist()
    rounds = [source.permutation(total) for _ in range(-(-count // total))]
    return np.concatenate(rounds)[:count].tolist()
